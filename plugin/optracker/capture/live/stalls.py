"""Which of the user's lines spend their time outside operators, by a tracked step."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from optracker.capture.events import Event
from optracker.capture.live.lines import History, Line
from optracker.trace.calls import only_delegates

_LONG_NS = 500_000  # Ordinary Python reaches its next operator sooner, also under the profiler.


def stalling_lines(
    lines: History[Line], events: Iterable[Event], stretches_ns: Sequence[tuple[int, int]]
) -> dict[Line, bool]:
    """For each line that ran, whether it spent most of its time in long gaps between operators."""
    start_ns, end_ns = stretches_ns[0][0], stretches_ns[-1][1]
    starts_ns, lengths_ns, reached_ns = [start_ns], [0], start_ns
    for first_ns, last_ns in (*sorted(_operator_spans(events)), (end_ns, end_ns)):
        if first_ns - reached_ns >= _LONG_NS:
            starts_ns.append(reached_ns)
            lengths_ns.append(first_ns - reached_ns)
        reached_ns = max(reached_ns, last_ns)
    totals_ns = list(accumulate(lengths_ns, initial=0))

    # A line's balance is its time in gaps, less its other time.
    balances_ns: Counter[Line] = Counter()
    later_ns = 2 * totals_ns[-1] - end_ns
    for line, time_ns in zip(reversed(lines.values), reversed(lines.times_ns), strict=True):
        time_ns = max(time_ns, start_ns)
        at = bisect_right(starts_ns, time_ns) - 1
        now_ns = 2 * (totals_ns[at] + min(time_ns - starts_ns[at], lengths_ns[at])) - time_ns
        balances_ns[line] += later_ns - now_ns
        later_ns = now_ns
    return {line: balance_ns > 0 for line, balance_ns in balances_ns.items()}


def _operator_spans(events: Iterable[Event]) -> Iterator[tuple[int, int]]:
    for event in events:
        if event.is_range or only_delegates(event.name):
            yield from _operator_spans(event.children)
        else:
            yield event.start_ns, event.end_ns
