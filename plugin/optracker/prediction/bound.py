"""What limits a predicted step."""

from optracker.prediction.result import BoundBy
from optracker.prediction.simulate.totals import Totals


def bound_by(
    totals: Totals,
    host_work_ms: float,
    run_time_ms: float,
    data_wait_ms: float,
    exposed_ms: float,
    idle_ms: float,
) -> BoundBy:
    """What keeps the GPU idle, if it idles much; else what fills its time."""
    if exposed_ms > max(0.3 * run_time_ms, idle_ms):
        return "communication"
    host_ms = totals.host_ms + host_work_ms
    is_host_busy = host_ms + data_wait_ms >= 0.9 * run_time_ms
    if idle_ms >= (0.1 if is_host_busy else 0.2) * run_time_ms:
        return "data" if data_wait_ms > host_ms else "host"
    return "compute" if totals.compute_ms >= totals.device_ms / 2 else "bandwidth"
