"""What limits a predicted step."""

from optracker.prediction.result import BoundBy
from optracker.prediction.simulate.totals import Totals
from optracker.trace import RunFacts

_ALWAYS = 0.95


def was_always_busy(facts: RunFacts) -> bool:
    """Whether a profile shows that its GPU hardly idled, however busy its host was."""
    parts = (facts.step_parts or ()) if facts.origin == "imported" else ()
    busy_ms = sum(part.time_ms for part in parts if part.kind == "operators")
    return busy_ms > _ALWAYS * sum(part.time_ms for part in parts)


def bound_by(
    totals: Totals,
    host_work_ms: float,
    run_time_ms: float,
    data_wait_ms: float,
    exposed_ms: float,
    idle_ms: float,
    was_busy: bool,
) -> BoundBy:
    """What keeps the GPU idle, if it idles much; else what fills its time.

    Args:
        was_busy: Whether this very GPU was measured to be busy throughout.
    """
    if exposed_ms > max(0.3 * run_time_ms, idle_ms):
        return "communication"
    host_ms = totals.host_ms + host_work_ms
    is_host_busy = host_ms + data_wait_ms >= 0.9 * run_time_ms
    if idle_ms >= (0.1 if is_host_busy else 0.2) * run_time_ms:
        # Measured collectives are among the kernels, and may fill the time that looks idle.
        is_full = was_busy or totals.device_ms >= 0.98 * run_time_ms
        if is_full and (exposed_ms > 0.02 * run_time_ms or idle_ms > run_time_ms / 2):
            return "communication"
        # The loader may be shorter than the launches, and still be why the GPU idles.
        is_starved = data_wait_ms > min(host_ms, max(idle_ms / 2, host_work_ms))
        if not was_busy:
            return "data" if is_starved else "host"
    return "compute" if totals.compute_ms >= totals.device_ms / 2 else "bandwidth"
