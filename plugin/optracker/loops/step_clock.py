"""The time of a plain step, with its wait for data."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from optracker.capture.backend import Backend, CpuBackend, Mark
from optracker.loops.ledger.ledger import FINE_STEPS
from optracker.loops.ledger.parts import quartiles
from optracker.loops.mix import step_weights

_MAX_BATCHES = 2000
_FIRST_STEPS = 50  # A CPU, on which timing costs nothing, has as many as are sampled finely.
_STEPS_PER_SIZE = 3
_LEVELS_PER_SIZE = 15
_STEPS_TO_COMPARE = 10

_Batch = tuple[Mark | None, Mark, Mark]  # the end of the one before, its start and its end


@dataclass(slots=True)
class _Timed:
    level: int
    is_after_profiler: bool
    is_steady: bool = True
    batches: list[_Batch] = field(default_factory=list)


class StepClock:
    """Times the first steps, and later a few of each new size.

    A profiler can leave CUDA slower than it found it, so on a GPU the steps after it count only
    for the sizes that had not come before.
    """

    def __init__(self, backend: Backend) -> None:
        self.timing = False
        self.has_profiled = False
        self._backend = backend
        self._first_steps = FINE_STEPS if isinstance(backend, CpuBackend) else _FIRST_STEPS
        self._steps: list[_Timed] = []
        self._step = _Timed(0, False)
        self._batch_count = 0
        self._by_size: Counter[int] = Counter()
        self._start: Mark = (0.0, None)
        self._end: Mark | None = None

    @property
    def has_first_steps(self) -> bool:
        return len(self._steps) >= self._first_steps or self._batch_count >= _MAX_BATCHES

    def start_step(self, level: int) -> None:
        """`level` is that of its first batch."""
        size = level // _LEVELS_PER_SIZE
        is_wanted = len(self._steps) < self._first_steps or self._by_size[size] < _STEPS_PER_SIZE
        self.timing = is_wanted and self._batch_count < _MAX_BATCHES
        if self.timing:
            self._by_size[size] += 1
            self._step = _Timed(level, self.has_profiled and self._backend.is_slowed_by_profiler)
        else:
            self._end = None

    def start_batch(self) -> None:
        self._start = self._backend.mark()

    def end_batch(self) -> None:
        previous_end, self._end = self._end, self._backend.mark()
        self._step.batches.append((previous_end, self._start, self._end))
        self._batch_count += 1

    def end_step(self, level: int, is_steady: bool = True) -> None:
        """A step that is not steady, such as one that compiled, counts only if no other does."""
        self._step.level, self._step.is_steady, self.timing = level, is_steady, False
        self._steps.append(self._step)

    def interrupt(self) -> None:
        """What comes before the next batch is not a wait for data."""
        self._end = None

    def drop_step(self) -> None:
        self._end, self.timing = None, False

    def restart(self) -> None:
        """The steps so far stand for no later one."""
        self._steps = self._counted()[-_STEPS_PER_SIZE:]
        self._by_size, self._batch_count = Counter(), 0
        for step in self._steps:
            step.is_steady = False

    def facts(self, seen: Mapping[int, int]) -> dict[str, Any]:
        """The step over the sizes `seen`: the median work, and the mean of the bursty waits."""
        if not (steps := self._counted()):
            return {}
        by_level = self._work_ms(steps)
        weighted = zip(step_weights(list(by_level), seen), by_level.values(), strict=True)
        work_ms = sum(share * median(times_ms) for share, times_ms in weighted)
        elapsed_ms = self._backend.elapsed_ms
        gaps_ms = [elapsed_ms(end, start) for s in steps for end, start, _ in s.batches if end]
        wait_ms = fmean(gaps_ms or [0.0]) * len(steps[0].batches)
        ratios = [ms / (median(alike) or 1) for alike in by_level.values() for ms in alike]
        low, _, high = quartiles(ratios)
        slowdown = self.slowdown()
        return {
            "plain_step_ms": work_ms + wait_ms,
            "plain_steps": len(steps),
            "plain_step_low_ms": low * work_ms + wait_ms,
            "plain_step_high_ms": high * work_ms + wait_ms,
            "step_after_tracking_ms": slowdown and slowdown * work_ms + wait_ms,
        }

    def slowdown(self) -> float | None:
        """A step after the profiler over one before it, or 1 if they differ by only noise."""
        before, after = (
            self._work_ms([s for s in self._whole() if s.is_steady and s.is_after_profiler is flag])
            for flag in (False, True)
        )
        ratios = [
            [ms / (median(before[level]) or 1) for level in before for ms in side.get(level, ())]
            for side in (before, after)
        ]
        if len(ratios[0]) < 2 or len(ratios[1]) < _STEPS_TO_COMPARE:
            return None
        (first_low, _, first_high), (low, middle, high) = map(quartiles, ratios)
        return middle if low > first_high or high < first_low else 1.0

    def _whole(self) -> list[_Timed]:
        """An epoch may end in a shorter accumulation cycle."""
        steps = [step for step in self._steps if step.is_steady] or self._steps
        batches = max((len(step.batches) for step in steps), default=0)
        return [step for step in steps if len(step.batches) == batches]

    def _counted(self) -> list[_Timed]:
        steps = self._whole()
        sizes = {step.level // _LEVELS_PER_SIZE for step in steps if not step.is_after_profiler}
        return [
            step
            for step in steps
            if not step.is_after_profiler or step.level // _LEVELS_PER_SIZE not in sizes
        ]

    def _work_ms(self, steps: list[_Timed]) -> dict[int, list[float]]:
        by_level, elapsed_ms = defaultdict(list), self._backend.elapsed_ms
        for step in steps:
            by_level[step.level].append(sum(elapsed_ms(a, b) for _, a, b in step.batches))
        return dict(by_level)
