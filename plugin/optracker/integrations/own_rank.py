"""Works out the figures by which this process is compared with the job's other ranks."""

import math
from collections import deque
from collections.abc import Collection
from functools import partial
from statistics import median_low

from optracker.loops.readings import Reading
from optracker.prediction.anchor.names import is_collective
from optracker.trace import Operation, Trace
from optracker.trace.timings import HOST_WORK, Rank, TimeKind

_FEWEST_READINGS, _MOST_READINGS = 3, 15
_LATEST_STEPS = 3
_COLLECTIVES = ("c10d", "gloo:", "nccl:", "record_param_comms")


class OwnRank:
    """A busy machine only adds time. So the lower quartile of the latest readings counts."""

    def __init__(self) -> None:
        self.figures = Rank(0)  # The exchange knows its number.
        self.tracked_step: int | None = None
        self._readings: deque[Reading] = deque(maxlen=_MOST_READINGS)

    def note_reading(self, reading: Reading, resident_bytes: int) -> None:
        self._readings.append(reading)
        used_bytes = reading.memory.peak_allocated_bytes if reading.memory else resident_bytes
        peak_bytes = max(self.figures.peak_bytes or 0, used_bytes)
        self.figures = self.figures._replace(last_step=reading.step, peak_bytes=peak_bytes)
        if len(self._readings) >= _FEWEST_READINGS:
            loading, working = self._usual({"loader"}), self._usual(HOST_WORK)
            work = [part for part in working.parts if part.kind in HOST_WORK]
            self.figures = self.figures._replace(
                step_ms=median_low(each.step_ms for each in self._readings),
                data_wait_ms=_time_ms({"loader"}, loading),
                host_work_ms=_time_ms(HOST_WORK, working),
                host_work=max(work, key=lambda part: part.time_ms, default=None),
            )

    def note_trace(self, trace: Trace) -> None:
        self.figures = self.figures._replace(computing_ms=_computing_ms(trace))
        self.tracked_step = max(trace.steps, default=None)

    def _usual(self, kinds: Collection[TimeKind]) -> Reading:
        return sorted(self._readings, key=partial(_time_ms, kinds))[len(self._readings) // 4]


def _time_ms(kinds: Collection[TimeKind], reading: Reading) -> float:
    return sum((part.time_ms for part in reading.parts if part.kind in kinds), 0.0)


def _computing_ms(trace: Trace) -> float | None:
    """The sum of each operation's shortest time, which a busy machine hardly lengthens.

    It is unknown where batches vary, since each rank then tracks other sizes.
    """
    latest = trace.records[-_LATEST_STEPS:]
    steps = [[_own_ms(op, trace.ran_on_gpu) for op in step.operations] for step in latest]
    alike = [step for step in steps if len(step) == len(steps[-1])]
    if len(alike) < 2 or trace.facts.batches_seen:
        return None
    return sum(map(min, zip(*alike, strict=True)))


def _own_ms(op: Operation, ran_on_gpu: bool) -> float:
    """The operation's time without collectives, which wait for others, and without Python."""
    if ran_on_gpu:
        return sum(k.duration_us for k in op.kernels if not is_collective(k)) / 1e3
    names = [call.name for call in op.call.walk()]
    if any(word in name for name in names for word in _COLLECTIVES):
        return 0.0
    times_us = (op.start_us, op.end_us, *op.child_spans_us)
    total_us, reached_us = 0.0, -math.inf
    for name, start_us, end_us in zip(names, times_us[::2], times_us[1::2], strict=False):
        if name.startswith("aten::") and start_us >= reached_us:
            total_us, reached_us = total_us + end_us - start_us, end_us
    return total_us / 1e3
