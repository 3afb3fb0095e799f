"""The 80% range around a predicted iteration time, and the notes that explain a wide one."""

import math
from collections.abc import Iterable, Iterator

from optracker.prediction.simulate.totals import Totals

# Judged, not fitted: no measurements tell how far these can be off.
_UNMODELLED_SPREAD = math.log(3)
_COMMUNICATION_SPREAD = math.log(1.5)
UNMODELLED_SETTING_SPREAD = math.log(2)
# Published runs that split the model over GPUs are off by this much more than other runs.
_SPLIT_MODEL_SPREAD = math.log(1.2)

_NOTABLE_SHARE = 0.15  # of a step

HOST_NOTE = (
    "The GPU waits for its host, whose speed is unknown, so the range is wide. "
    '"optracker calibrate" on that machine narrows it.'
)


def range_ms(run_time_ms: float, spread: float, *cases_ms: Iterable[float]) -> tuple[float, float]:
    """The range. Each of `cases_ms` has the step under the extremes of something else unknown."""
    if not run_time_ms:
        return 0.0, 0.0
    logs = [[0.0, *(math.log(ms / run_time_ms) for ms in each if ms)] for each in cases_ms]
    below, above = (math.hypot(spread, *map(end, logs)) for end in (min, max))
    return run_time_ms / math.exp(below), run_time_ms * math.exp(above)


def spread(totals: Totals, *, splits_model: bool, run_time_ms: float, exposed_ms: float) -> float:
    """The logarithm of high over middle that the kernels and the collectives account for."""
    longer_ms = max(totals.device_ms, run_time_ms)
    return math.hypot(
        totals.spread_ms / longer_ms,
        _SPLIT_MODEL_SPREAD * totals.device_ms / longer_ms if splits_model else 0.0,
        _UNMODELLED_SPREAD * sum(totals.unmodelled_ms.values()) / run_time_ms,
        _COMMUNICATION_SPREAD * exposed_ms / run_time_ms,
    )


def is_notable(part_ms: float, run_time_ms: float) -> bool:
    return part_ms > _NOTABLE_SHARE * run_time_ms


def evidence_notes(totals: Totals, run_time_ms: float) -> Iterator[str]:
    if is_notable(sum(totals.thin_ms.values()), run_time_ms):
        largest = max(totals.thin_ms, key=totals.thin_ms.__getitem__)
        yield f"We have few timings of {largest} on such a GPU, so the range is wider."
