"""One trace from the profiles of a job's ranks. Only one profile is in memory at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from optracker.capture.chrome.assemble import Imported
from optracker.capture.chrome.waiting import Collectives, collectives_of, communication
from optracker.errors import quoted
from optracker.trace import Step, Trace
from optracker.trace.kernel_names import names_collective
from optracker.trace.limits import BadTrace
from optracker.trace.stretches import Stretches
from optracker.trace.timings import HOST_WORK, Rank

_RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_=]?(\d{1,7})(?!\d)", re.IGNORECASE)
_CYCLE_IN_NAME = re.compile(r"\d+(?=(\.pt\.trace)?\.json(\.gz)?$)")
_MOST_LISTED = 5
_NOTABLE_MS = 0.05


class _Summary(NamedTuple):
    """What is kept of a profile. One without a rank counts as that of rank 0."""

    path: Path
    has_rank: bool
    world_size: int | None
    steps: tuple[int, ...]
    rank: Rank
    collectives: Collectives


def read_ranks(paths: Sequence[Path], read: Callable[[Path], Imported]) -> Trace:
    """The trace of the rank that waits least, with the figures of all. Raises `BadTrace`."""
    summaries, problems = [], []
    for path in paths:
        try:
            summaries.append(_summary(path, read(path)))
        except BadTrace as problem:
            problems.append(f"{quoted(path.name)} {problem}")
    if not summaries:
        raise BadTrace(f"holds no profile that can be read: {problems[0]}")
    notes = [f"{len(problems)} file(s) are left out: {problems[0]}"] if problems else []
    ranked = [each for each in summaries if each.has_rank]
    if 0 < len(ranked) < len(summaries):
        notes.append(f"{len(summaries) - len(ranked)} profile(s) name no rank, and are left out.")
    chosen = _one_cycle(ranked or summaries)
    if len(chosen) < len(ranked or summaries):
        notes.append("Of the profiler's cycles, the last that most ranks have is read.")

    times = communication([each.collectives for each in chosen])
    ranks = tuple(
        each.rank._replace(waiting_ms=time.waiting_ms, transfer_ms=time.transfer_ms)
        for each, time in zip(chosen, times, strict=True)
    )
    at = min(
        range(len(ranks)), key=lambda at: (ranks[at].waiting_ms is None, ranks[at].waiting_ms or 0)
    )
    trace = read(chosen[at].path).trace
    if ranked and chosen[at].world_size != 1:
        notes[:0] = _notes(ranks, chosen[at], ranks[at], max(time.unmatched_ms for time in times))
        trace = replace(trace, facts=replace(trace.facts, ranks=ranks))
    return replace(trace, notes=(*notes, *trace.notes))


def _summary(path: Path, imported: Imported) -> _Summary:
    trace, facts = imported.trace, imported.trace.facts
    header = imported.profile.header.get("distributedInfo")
    number = header.get("rank") if type(header) is dict else None
    if type(number) is not int or not 0 <= number < 2**24:
        named = _RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.fullmatch(path.parent.name)
        number = int(named[1]) if named else None
    work = [part for part in facts.step_parts or () if part.kind in HOST_WORK]
    rank = Rank(
        number or 0,
        last_step=trace.steps[-1],
        step_ms=trace.run_time_ms,
        data_wait_ms=facts.data_wait_ms or 0.0,
        host_work_ms=sum(part.time_ms for part in work) if facts.step_parts else None,
        host_work=max(work, key=lambda part: part.time_ms, default=None),
        computing_ms=fmean(_computing_ms(step) for step in trace.records if step.weight),
        peak_bytes=facts.peak_allocated_bytes,
    )
    steps = tuple(trace.steps)
    return _Summary(
        path, number is not None, facts.world_size, steps, rank, collectives_of(imported)
    )


def _computing_ms(step: Step) -> float:
    kernels = [kernel for op in step.operations for kernel in op.kernels]
    spans = [
        (k.start_us, k.start_us + k.duration_us) for k in kernels if not names_collective(k.name)
    ]
    if not kernels:
        spans = [(op.start_us, op.end_us) for op in step.operations if "c10d" not in op.name]
    return Stretches(spans).length / 1e3


def _one_cycle(summaries: Sequence[_Summary]) -> list[_Summary]:
    """One profile of each rank, in their order. Raises `BadTrace` if they are of several runs."""
    first = summaries[0]
    by_rank: dict[int, list[_Summary]] = defaultdict(list)
    for each in summaries:
        if each.world_size != first.world_size:
            raise _several_runs(first, each, "differ in their number of ranks")
        if not each.has_rank and _worker(each) != _worker(first):
            raise _several_runs(first, each, "name no rank")
        for other in by_rank[each.rank.rank]:
            if not set(each.steps).isdisjoint(other.steps):
                raise _several_runs(other, each, "hold the same steps of one process")
        by_rank[each.rank.rank].append(each)
    counts = Counter(each.steps for each in summaries)
    wanted = set(max(counts, key=lambda steps: (counts[steps], steps)))
    return [
        max(cycles, key=lambda each: (len(wanted.intersection(each.steps)), each.steps))
        for _, cycles in sorted(by_rank.items())
    ]


def _worker(summary: _Summary) -> Path:
    """The files of one process differ in a last number, which is a time or a step."""
    return summary.path.parent / _CYCLE_IN_NAME.sub("", summary.path.name)


def _several_runs(one: _Summary, other: _Summary, fault: str) -> BadTrace:
    first, second = (
        each.path.name
        if one.path.parent == other.path.parent
        else f"{each.path.parent.name}/{each.path.name}"
        for each in (one, other)
    )
    return BadTrace(
        f"holds the profiles of more than one run: {quoted(first)} and {quoted(second)} {fault}. "
        "Name one file, or give each run a folder of its own."
    )


def _notes(ranks: Sequence[Rank], shown: _Summary, own: Rank, unmatched_ms: float) -> Iterator[str]:
    which = (
        f"The operators and predictions are those of rank {own.rank} ({quoted(shown.path.name)})"
    )
    if own.waiting_ms is not None:
        yield f"{which}, which waits least in collectives: {own.waiting_ms:.3g} ms a step."
        if unmatched_ms > _NOTABLE_MS:
            yield (
                f"Up to {unmatched_ms:.3g} ms a step are in sends, receives or collectives without "
                "a counterpart on another rank. They count as neither waiting nor transfer."
            )
    else:
        yield f"{which}. No collective is in two profiles, so waiting is not told from transfer."
    present = {rank.rank for rank in ranks}
    missing = (number for number in range(shown.world_size or 0) if number not in present)
    if listed := ", ".join(map(str, islice(missing, _MOST_LISTED))):
        more = "" if next(missing, None) is None else " and others"
        yield (
            f"There is no profile of rank {listed}{more}. If the slowest rank is missing, the wait "
            "for it counts as transfer."
        )
