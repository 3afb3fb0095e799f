"""The profiler's clock, on which we note modules, lines and sightings.

That is `time.time_ns()`, except that on Windows before Python 3.13 it ticks every 15.6 ms.
"""

import time
from collections.abc import Callable

import torch

_MARKS = 20

_read_ns: Callable[[], int] = time.time_ns
_offset_ns = 0


def now_ns() -> int:
    return _read_ns() + _offset_ns


def align(record: Callable[[Callable[[], None]], list[tuple[int, int]]]) -> None:
    """Fit the performance counter to the profiler's clock, if the wall clock is coarse.

    `record` runs a function under the profiler, and gives the start and end of each event.
    """
    global _read_ns, _offset_ns
    if len({time.time_ns() for _ in range(200)}) > 3:
        _read_ns, _offset_ns = time.time_ns, 0
        return
    around_ns = []

    def mark() -> None:
        for _ in range(_MARKS):
            event = torch._C._profiler._RecordFunctionFast("mark")
            before_ns = time.perf_counter_ns()
            with event:
                pass
            around_ns.append((before_ns, time.perf_counter_ns()))

    # Each event lies between two readings of the counter, which bounds the offset from both sides.
    pairs = list(zip(record(mark), around_ns, strict=True))
    least_ns = max(end_ns - after_ns for (_, end_ns), (_, after_ns) in pairs)
    most_ns = min(start_ns - before_ns for (start_ns, _), (before_ns, _) in pairs)
    _read_ns, _offset_ns = time.perf_counter_ns, (least_ns + most_ns) // 2
