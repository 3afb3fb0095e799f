"""Tells a collective's waiting from its transfer, by its length on each rank.

The last rank to join a collective waits for nobody, so the shortest duration is the transfer. No
clock is compared with another, and so the hosts' clocks need not agree.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from optracker.capture.chrome.assemble import Imported
from optracker.capture.chrome.reader import Collective
from optracker.trace.kernel_names import names_collective
from optracker.trace.stretches import Span, Stretches

_POINT_TO_POINT = re.compile(r"(gloo:|mpi:)?(send|recv)")

Collectives = dict[int, dict[str, list[Span]]]
"""One rank's, by step and key, in order. Times are milliseconds from the start of the step."""


class Communication(NamedTuple):
    """One rank's time in a step. Collectives that overlap count once.

    Attributes:
        unmatched_ms: In collectives for which no other rank shows a counterpart.
    """

    waiting_ms: float | None
    transfer_ms: float | None
    unmatched_ms: float


def collectives_of(imported: Imported) -> Collectives:
    trace, profile, windows = imported
    found: list[list[Collective]] = [
        [
            Collective(
                profile.groups.get(e.correlation, e.name), e.start_ns, e.start_ns + e.duration_ns
            )
            for e in window.device_events
            if e.correlation in launched and names_collective(e.name)
        ]
        for window in windows
        for launched in [{call.correlation for call in window.calls}]
    ]
    starts_ns = [window.start_ns for window in windows]
    for each in profile.host_collectives:
        at = bisect_right(starts_ns, each.start_ns) - 1
        if at >= 0 and each.start_ns <= windows[at].end_ns:
            found[at].append(each)
    by_step: Collectives = {}
    for step, zero_ns, collectives in zip(trace.records, starts_ns, found, strict=True):
        if step.weight:
            by_key = by_step[step.index] = defaultdict(list)
            for key, start_ns, end_ns in sorted(collectives):
                by_key[key].append(((start_ns - zero_ns) / 1e6, (end_ns - zero_ns) / 1e6))
    return by_step


def communication(ranks: Sequence[Collectives]) -> list[Communication]:
    """Each rank's mean over the steps that it shares with another rank."""
    shortest_ms: dict[tuple[int, str, int], list[float]] = {}
    members: Counter[tuple[int, str, int]] = Counter()
    for steps in ranks:
        for index, by_key in steps.items():
            for key, spans in by_key.items():
                # With another number of them, a rank's collectives cannot be paired by their order.
                match, lengths_ms = (index, key, len(spans)), [end - start for start, end in spans]
                shortest_ms[match] = list(map(min, lengths_ms, shortest_ms.get(match, lengths_ms)))
                members[match] += not _POINT_TO_POINT.match(key)
    shared = Counter(index for steps in ranks for index in steps)

    def matched(index: int, by_key: dict[str, list[Span]]) -> Iterator[tuple[Span, float]]:
        for key, spans in by_key.items():
            if members[match := (index, key, len(spans))] > 1:
                yield from zip(spans, shortest_ms[match], strict=True)

    def in_step(index: int, by_key: dict[str, list[Span]]) -> tuple[float, float, float]:
        pairs = list(matched(index, by_key))
        all_ms = Stretches(span for spans in by_key.values() for span in spans).length
        matched_ms = Stretches(span for span, _ in pairs).length
        transfer_ms = Stretches((end - ms, end) for (_, end), ms in pairs).length
        return max(matched_ms - transfer_ms, 0.0), transfer_ms, max(all_ms - matched_ms, 0.0)

    def of_rank(steps: Collectives) -> Communication:
        rows = [in_step(*step) for step in steps.items() if shared[step[0]] > 1]
        waiting_ms, transfer_ms, unmatched_ms = map(fmean, zip(*rows or [(0, 0, 0)], strict=True))
        if not transfer_ms:
            return Communication(None, None, unmatched_ms)
        return Communication(waiting_ms, transfer_ms, unmatched_ms)

    return list(map(of_rank, ranks))
