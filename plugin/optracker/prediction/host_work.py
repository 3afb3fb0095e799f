"""The time of loggers, callbacks, garbage collection and Python, which no GPU shortens."""

from typing import NamedTuple

from optracker.prediction.simulate.replay import Replay
from optracker.trace import RunFacts
from optracker.trace.timings import HOST_WORK

_PER_BATCH = ("callback", "python", "gc")
_NOTABLE_UNEXPLAINED = 0.05


class HostWork(NamedTuple):
    """The host work of one step, as it was measured on the traced machine.

    Attributes:
        least_ms, most_ms: What the range must reach.
        is_exposed: Whether it was measured as time in which the GPU stood still.
    """

    time_ms: float = 0.0
    least_ms: float = 0.0
    most_ms: float = 0.0
    is_exposed: bool = False

    @classmethod
    def of(cls, facts: RunFacts, batches_ratio: float = 1, samples_ratio: float = 1) -> "HostWork":
        """The ratios are of a predicted step to a recorded one.

        Work is taken to come with each batch. It may come with each sample or each step instead,
        so the range covers those.
        """
        time_ms = least_ms = most_ms = 0.0
        parts = facts.step_parts or ()
        for part in parts:
            if part.kind in HOST_WORK:
                ratios = (batches_ratio, samples_ratio, 1) if part.kind in _PER_BATCH else (1,)
                time_ms += part.time_ms * ratios[0]
                least_ms += part.low_ms * min(ratios)
                most_ms += part.high_ms * max(ratios)
        unexplained_ms = sum(part.time_ms for part in parts if part.kind == "unexplained")
        if unexplained_ms > _NOTABLE_UNEXPLAINED * sum(part.time_ms for part in parts):
            most_ms += unexplained_ms
        return cls(time_ms, least_ms, most_ms, is_exposed=facts.origin == "imported")

    def step_ms(self, replay: Replay, wait_ms: float, communicates: bool = True) -> float:
        """Queued kernels hide the work, unless the host waits for them in the step."""
        if self.is_exposed or replay.syncs:
            return replay.time_ms(wait_ms, communicates) + self.time_ms
        return replay.time_ms(wait_ms + self.time_ms, communicates)
