"""The time of a plain step, with its wait for data."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from statistics import fmean, median
from typing import Any

import torch

from optracker.capture.backend import backend_of
from optracker.loops.mix import step_weights

_MAX_BATCHES = 2000
_FIRST_STEPS = 50
_STEPS_PER_SIZE = 3
_LEVELS_PER_SIZE = 15

# Plain tuples, which cost a training step the least.
_Mark = tuple[float, Any]  # the host's time in seconds and, on a GPU, an event
_Batch = tuple[_Mark | None, _Mark, _Mark]  # the end of the one before, its start and its end


class StepClock:
    """Times the steps before the first tracked one, and later a few of each new size.

    A profiler can leave CUDA slower than it found it, so later steps are avoided where they can be.
    On a GPU it records events, and never makes the host wait. Other accelerators need a sync.
    """

    def __init__(
        self, device: torch.device, now_s: Callable[[], float] = time.perf_counter
    ) -> None:
        self.timing = False
        self.has_tracked = False
        self._device = device
        self._now_s = now_s
        self._steps: list[tuple[int, list[_Batch]]] = []
        self._batches: list[_Batch] = []
        self._batch_count = 0
        self._by_size: Counter[int] = Counter()
        self._start: _Mark = (0.0, None)
        self._end: _Mark | None = None

    def start_step(self, level: int) -> None:
        """`level` is that of its first batch."""
        size = level // _LEVELS_PER_SIZE
        is_early = not self.has_tracked and len(self._steps) < _FIRST_STEPS
        is_new = self._by_size[size] < _STEPS_PER_SIZE
        self.timing = (is_early or is_new) and self._batch_count < _MAX_BATCHES
        if self.timing:
            self._by_size[size] += 1
        else:
            self._end = None

    def start_batch(self) -> None:
        self._start = self._mark()

    def end_batch(self) -> None:
        previous_end, self._end = self._end, self._mark()
        self._batches.append((previous_end, self._start, self._end))
        self._batch_count += 1

    def end_step(self, level: int) -> None:
        self._steps.append((level, self._batches))
        self._batches, self.timing = [], False

    def interrupt(self) -> None:
        """What comes before the next batch is not a wait for data."""
        self._end = None

    def drop_step(self) -> None:
        self._batches, self._end, self.timing = [], None, False

    def step_ms(self, seen: Mapping[int, int]) -> float | None:
        """The step over the sizes `seen`: the median work, and the mean of the bursty waits."""
        if not self._steps:
            return None
        # An epoch may end in a shorter accumulation cycle.
        batches_per_step = max(len(batches) for _, batches in self._steps)
        by_level = defaultdict(list)
        for level, batches in self._steps:
            if len(batches) == batches_per_step:
                by_level[level].append(sum(_elapsed_ms(start, end) for _, start, end in batches))
        weighted = zip(step_weights(list(by_level), seen), by_level.values(), strict=True)
        work_ms = sum(share * median(times_ms) for share, times_ms in weighted)
        gaps_ms = [
            _elapsed_ms(before, start)
            for _, batches in self._steps
            for before, start, _ in batches
            if before
        ]
        return work_ms + fmean(gaps_ms or [0.0]) * batches_per_step

    def _mark(self) -> _Mark:
        event = None
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
        elif self._device.type != "cpu":
            backend_of(self._device).synchronize()
        return self._now_s(), event


def _elapsed_ms(start: _Mark, end: _Mark) -> float:
    """The time between two marks. On a GPU it is the device's, which may lag behind the host's."""
    (start_s, start_event), (end_s, end_event) = start, end
    if end_event is None:
        return (end_s - start_s) * 1000
    end_event.synchronize()
    return float(start_event.elapsed_time(end_event))
