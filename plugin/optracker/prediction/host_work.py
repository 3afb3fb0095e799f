"""The time of loggers, callbacks, garbage collection and Python, which no GPU shortens."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from optracker.prediction.options import Options
from optracker.prediction.simulate.replay import Replay, Task, Transfer
from optracker.trace import RunFacts, Trace
from optracker.trace.timings import HOST_WORK

HOST_NOISE, NOTABLE_MS = 1.5, 2.0
"""Equal work can take so many times as long on one rank by chance, and so much longer."""

_PER_BATCH = ("callback", "python", "gc")
_NOTABLE_UNEXPLAINED = 0.05
_PROFILED_PYTHON = 0.5  # Python without the profiler may take as little as this share of its time


class PausedReplay(Replay):
    """The replay of a measured step, which tells where in it the host does its work.

    Args:
        shares: The fraction of a mean step's host work that comes before the task at each place.
        kept_ms: The part of the host's time of the task at each place that is not launching.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        transfers: Sequence[Transfer],
        shares: Mapping[int, float],
        kept_ms: Mapping[int, float],
    ) -> None:
        super().__init__(tasks, transfers)
        self._shares, self._kept_ms = shares, kept_ms

    def changed(self, change: Callable[[Task], Task]) -> "PausedReplay":
        tasks = list(map(change, self.tasks))
        if not any(task.host_ms for task in tasks):
            # Launches that cost nothing leave the host's other time, and its syncs, as they are.
            tasks = [
                Task(self._kept_ms.get(place, 0.0), new.device_ms, old.syncs)
                for place, (new, old) in enumerate(zip(tasks, self.tasks, strict=True))
            ]
        return PausedReplay(tasks, self.transfers, self._shares, self._kept_ms)

    def with_work(self, work_ms: float) -> Replay:
        tasks = self.tasks
        for place, share in self._shares.items():
            tasks[place] = tasks[place]._replace(host_ms=tasks[place].host_ms + share * work_ms)
        return Replay(tasks, self.transfers)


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

        Work may come with each step, each batch or each sample. The middle of the three is taken,
        and the range covers them all.
        """
        time_ms = least_ms = most_ms = 0.0
        parts = facts.step_parts or ()
        for part in parts:
            if part.kind in HOST_WORK:
                ratios = (batches_ratio, samples_ratio, 1) if part.kind in _PER_BATCH else (1,)
                time_ms += part.time_ms * median(ratios)
                # What only a few steps have puts the mean outside the quartiles.
                least_ms += min(part.low_ms, part.time_ms) * min(ratios)
                most_ms += max(part.high_ms, part.time_ms) * max(ratios)
        if facts.origin == "imported":
            return cls(time_ms, _PROFILED_PYTHON * least_ms, most_ms, facts.hardware != "cpu")
        unexplained_ms = sum(part.time_ms for part in parts if part.kind == "unexplained")
        if unexplained_ms > _NOTABLE_UNEXPLAINED * sum(part.time_ms for part in parts):
            most_ms += unexplained_ms
        return cls(time_ms, least_ms, most_ms)

    def step_ms(self, replay: Replay, wait_ms: float, communicates: bool = True) -> float:
        """Queued kernels hide the work, unless the host waits for them in the step."""
        if self.time_ms and isinstance(replay, PausedReplay):
            return replay.with_work(self.time_ms).time_ms(wait_ms, communicates)
        if self.is_exposed or replay.syncs:
            return replay.time_ms(wait_ms, communicates) + self.time_ms
        return replay.time_ms(wait_ms + self.time_ms, communicates)


def uncarried_ms(facts: RunFacts) -> float:
    """How much more loading and host work the slowest rank has than a prediction carries over.

    A prediction carries those of the traced rank. No GPU shortens the difference, so it is judged
    against the host's time, and not against a step that a slow device makes long.
    """
    ranks = facts.ranks or ()
    # A live trace is rank 0's. An imported one may be any rank's.
    traced = next((r for r in ranks if r.rank == 0 and facts.origin == "live"), None)
    parts = facts.step_parts or ()
    own_ms = (facts.data_wait_ms or 0.0) + sum(p.time_ms for p in parts if p.kind in HOST_WORK)
    own_ms = traced.host_ms if traced else own_ms
    most_ms = max((rank.host_ms for rank in ranks), default=0.0)
    return most_ms - own_ms if most_ms > max(HOST_NOISE * own_ms, own_ms + NOTABLE_MS) else 0.0


def waiting_for_ranks_ms(trace: Trace, measured: RunFacts, options: Options) -> float:
    """What a slow rank adds to the host work. A GPU's own measured step holds that wait already."""
    return uncarried_ms(measured) if options.ranks > 1 and not trace.ran_on_gpu else 0.0
