"""Batches of many sizes: which are worth tracking, and how much of the run each stands for.

A size is a count of numbers, kept as a level: its logarithm in steps of 1%.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence

# Between tracked sizes this far apart, a straight line is within 2% of even a quadratic cost.
_FAR = 26  # 30%
_COMMON_SHARE = 0.02
_COMMON_COUNT = 3
_MAX_KEPT = 16


def level_of(elements: int) -> int:
    return round(100 * math.log(elements)) if elements else 0


class Mix:
    """The sizes of the batches that a loop has seen.

    Attributes:
        batches, steps: How many were seen, by level.
        settled: Levels that are no reason to track a step.
        largest_tracked: The level of the largest batch in any tracked step.
    """

    def __init__(self) -> None:
        self.batches: Counter[int] = Counter()
        self.steps: Counter[int] = Counter()
        self.largest_tracked: int | None = None
        self.settled: set[int] = set()
        self._count = 0
        self._largest = 0
        self._leading: list[int] = []  # the first batches of the steps that were tracked whole
        self._covered: set[int] = set()
        self._close_calls = 0

    @property
    def varies(self) -> bool:
        return len(self.batches) > 1

    def see(self, level: int) -> None:
        self.batches[level] += 1
        self._count += 1
        if level > self._largest:
            self._largest = level

    def note_tracked(self, level: int, leads_step: bool) -> None:
        self.largest_tracked = max(level, self.largest_tracked or 0)
        if leads_step:
            self._leading.append(level)
            self._covered.update(range(level - _FAR, level + _FAR + 1))
        self.settled |= {covered for covered in self._covered if covered <= self.largest_tracked}

    def forget_tracked(self) -> None:
        self.largest_tracked, self.settled, self._leading, self._covered = None, set(), [], set()

    def matters_for_time(self, level: int) -> bool:
        """Whether a step that starts with this batch is unlike the tracked. Ask before `see`."""
        if level in self._covered or not self._count:
            return False
        if not self._leading:
            return level > self._largest + _FAR
        if level > max(self._leading):
            return True
        alike = sum(n for seen, n in self.batches.items() if abs(seen - level) <= _FAR)
        return alike + 1 >= max(_COMMON_COUNT, _COMMON_SHARE * self._count)

    def matters_for_memory(self, level: int, is_last: bool) -> bool:
        """A record by a little is tracked only now and then, or sorted data would be throughout."""
        if self.largest_tracked is None or level <= self.largest_tracked:
            return False
        if level > self.largest_tracked + _FAR or is_last:
            return True
        if self._close_calls < 4 + self._count // 100:
            self._close_calls += 1
            return True
        return False

    def missed_growth(self) -> float:
        """How much the largest batch exceeded the largest tracked one: 0.1 is 10%."""
        return math.expm1(max(self._largest - (self.largest_tracked or 0), 0) / 100)


def step_weights(levels: Sequence[int], seen: Mapping[int, int]) -> list[float]:
    """The share of `seen` that each of `levels` stands for, if cost is linear between them."""
    points = sorted(set(levels))
    sizes = [math.exp(point / 100) for point in points]
    counts = dict.fromkeys(points, 0.0)
    for level, count in (seen or Counter(levels)).items():
        above = min(bisect_left(points, level), len(points) - 1)
        part = 1.0
        if above and level < points[above]:
            part = (math.exp(level / 100) - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
            counts[points[above - 1]] += count * (1 - part)
        counts[points[above]] += count * part
    total, alike = sum(counts.values()), Counter(levels)
    return [counts[level] / alike[level] / total for level in levels]


def redundant(levels: Sequence[int]) -> int | None:
    """Once there are too many, the position of the one that its neighbours best stand in for."""
    if len(levels) <= _MAX_KEPT:
        return None
    order = sorted(range(len(levels)), key=levels.__getitem__)
    spans = zip(order, order[1:], order[2:], strict=False)
    return min(spans, key=lambda span: levels[span[2]] - levels[span[0]])[1]
