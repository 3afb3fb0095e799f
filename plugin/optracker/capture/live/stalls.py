"""Which of the user's lines spend their time outside operators, by the tracked steps."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from itertools import accumulate

from optracker.capture.events import Event
from optracker.capture.live.lines import History, Line
from optracker.trace.calls import only_delegates

_LONG_NS = 500_000  # Ordinary Python reaches its next operator sooner, also under the profiler.


class LineUse(IntEnum):
    """What a line does with its time. Of several steps, the highest counts."""

    STALLS = 0  # It spends most of it in long gaps between operators.
    QUICK = 1
    OPERATORS = 2


class LineUses(dict[Line, LineUse]):
    """`is_outdated` has the next step replace all that the earlier ones showed."""

    is_outdated = False

    def learn(
        self, lines: History[Line], events: Iterable[Event], stretches_ns: Sequence[tuple[int, int]]
    ) -> None:
        if self.is_outdated:
            self.clear()
            self.is_outdated = False
        spans_ns = sorted(_operator_spans(events))
        with_operators = {lines.at((first_ns + last_ns) // 2) for first_ns, last_ns in spans_ns}
        stalling = _stalling(lines, spans_ns, stretches_ns[0][0], stretches_ns[-1][1])
        for line in set(lines.values):
            use = LineUse.OPERATORS if line in with_operators else LineUse.QUICK
            use = LineUse.STALLS if line in stalling else use
            self[line] = max(use, self.get(line, use))


def _stalling(
    lines: History[Line], spans_ns: list[tuple[int, int]], start_ns: int, end_ns: int
) -> set[Line]:
    """The lines that spend a long time, and most of their time, in long gaps between the spans."""
    starts_ns, lengths_ns, reached_ns = [start_ns], [0], start_ns
    for first_ns, last_ns in (*spans_ns, (end_ns, end_ns)):
        if first_ns - reached_ns >= _LONG_NS:
            starts_ns.append(reached_ns)
            lengths_ns.append(first_ns - reached_ns)
        reached_ns = max(reached_ns, last_ns)
    totals_ns = list(accumulate(lengths_ns, initial=0))

    in_gaps_ns: Counter[Line] = Counter()
    spent_ns: Counter[Line] = Counter()
    later_ns, later_gaps_ns = end_ns, totals_ns[-1]
    for line, time_ns in zip(reversed(lines.values), reversed(lines.times_ns), strict=True):
        time_ns = max(time_ns, start_ns)
        at = bisect_right(starts_ns, time_ns) - 1
        gaps_ns = totals_ns[at] + min(time_ns - starts_ns[at], lengths_ns[at])
        in_gaps_ns[line] += later_gaps_ns - gaps_ns
        spent_ns[line] += later_ns - time_ns
        later_ns, later_gaps_ns = time_ns, gaps_ns
    return {line for line, ns in in_gaps_ns.items() if 2 * ns > max(spent_ns[line], _LONG_NS)}


def _operator_spans(events: Iterable[Event]) -> Iterator[tuple[int, int]]:
    for event in events:
        if event.is_range or only_delegates(event.name):
            yield from _operator_spans(event.children)
        else:
            yield event.start_ns, event.end_ns
