"""Works out the figures by which this process is compared with the job's other ranks."""

from collections import deque
from collections.abc import Collection
from statistics import median_low

from optracker.loops.readings import Reading
from optracker.prediction.anchor.names import is_collective
from optracker.trace import Operation, Trace
from optracker.trace.timings import HOST_WORK, Rank, TimeKind

_FEWEST_READINGS, _MOST_READINGS = 3, 15
_COLLECTIVES = ("c10d", "gloo:", "nccl:", "record_param_comms")


class OwnRank:
    """Times are medians of the latest readings, so that a busy moment does not single it out."""

    def __init__(self) -> None:
        self.figures = Rank(0)  # The exchange knows its number.
        self._readings: deque[Reading] = deque(maxlen=_MOST_READINGS)

    def note_reading(self, reading: Reading, resident_bytes: int) -> None:
        self._readings.append(reading)
        used_bytes = reading.memory.peak_allocated_bytes if reading.memory else resident_bytes
        peak_bytes = max(self.figures.peak_bytes or 0, used_bytes)
        self.figures = self.figures._replace(last_step=reading.step, peak_bytes=peak_bytes)
        if len(self._readings) >= _FEWEST_READINGS:
            work = [part for part in reading.parts if part.kind in HOST_WORK]
            self.figures = self.figures._replace(
                step_ms=median_low(each.step_ms for each in self._readings),
                data_wait_ms=self._usual_ms({"loader"}),
                host_work_ms=self._usual_ms(HOST_WORK),
                host_work=max(work, key=lambda part: part.time_ms, default=None),
            )

    def note_trace(self, trace: Trace) -> None:
        self.figures = self.figures._replace(computing_ms=_computing_ms(trace))

    def _usual_ms(self, kinds: Collection[TimeKind]) -> float:
        return median_low(
            sum((part.time_ms for part in reading.parts if part.kind in kinds), 0.0)
            for reading in self._readings
        )


def _computing_ms(trace: Trace) -> float | None:
    """The sum of each operation's shortest time, which a busy machine hardly lengthens.

    It is unknown where batches vary, since each rank then tracks other sizes.
    """
    steps = [[_own_ms(op, trace.ran_on_gpu) for op in step.operations] for step in trace.records]
    alike = [step for step in steps if len(step) == len(steps[-1])]
    if len(alike) < 2 or trace.facts.batches_seen:
        return None
    return sum(map(min, zip(*alike, strict=True)))


def _own_ms(op: Operation, ran_on_gpu: bool) -> float:
    """The operation's time without collectives, in which it may wait for other ranks."""
    if ran_on_gpu:
        return sum(k.duration_us for k in op.kernels if not is_collective(k)) / 1e3
    communicates = any(word in call.name for call in op.call.walk() for word in _COLLECTIVES)
    return 0.0 if communicates else op.run_time_ms or 0.0
