"""Sets of stretches of time, and the ranges that mark what is in no operator's stretch."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

LOADING_RANGE = "enumerate(DataLoader)"
HOST_WORK_RANGE, COMPILING_RANGE = "(host work)", "(compiling)"
"""An imported step has these where its GPU stood still for the parts of that kind."""
NOT_LAUNCHING_RANGE = "(not launching)"
"""It has this where kernels hid the host's work, or the host waited for a mostly idle GPU."""

Span = tuple[float, float]


class Stretches:
    """The union of some spans. All times are in one unit, which the caller chooses."""

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(span for span in spans if span[0] < span[1]):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        self._totals = list(accumulate(end - start for start, end in self))

    def __iter__(self) -> Iterator[Span]:
        return zip(self._starts, self._ends, strict=True)

    @property
    def length(self) -> float:
        return self._totals[-1] if self._totals else 0.0

    def before(self, time: float) -> float:
        """How much of the union lies before `time`."""
        index = bisect_right(self._starts, time) - 1
        return self._totals[index] - max(self._ends[index] - time, 0) if index >= 0 else 0.0

    def gaps(self, start: float, end: float, shortest: float = 0.0) -> Iterator[Span]:
        """The spans from `start` to `end` that the union leaves free."""
        index = bisect_right(self._ends, start)
        while start < end:
            is_last = index == len(self._starts)
            until = end if is_last else min(self._starts[index], end)
            if until > start and until - start >= shortest:
                yield start, until
            start, index = end if is_last else self._ends[index], index + 1

    def __sub__(self, other: "Stretches") -> "Stretches":
        return Stretches(gap for span in self for gap in other.gaps(*span))

    def __and__(self, other: "Stretches") -> "Stretches":
        return self - (self - other)
