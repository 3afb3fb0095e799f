"""How the ranks of a job differ, in words and cells."""

from collections.abc import Sequence

from optracker.analysis import ranks, units
from optracker.analysis.owners import owner_of
from optracker.prediction.host_work import uncarried_ms
from optracker.report.figures import NONE
from optracker.trace import RunFacts, Trace
from optracker.trace.timings import Rank

_TIMES = {
    "step ms": "step_ms",
    "loader ms": "data_wait_ms",
    "host work ms": "host_work_ms",
    "computing ms": "computing_ms",
    "waiting ms": "waiting_ms",
    "transfer ms": "transfer_ms",
}
_CAUSES = {
    "data_wait_ms": "its loader",
    "host_work_ms": "its host work",
    "computing_ms": "its computing",
}


def sentences(trace: Trace) -> list[str]:
    writers = _slow, _uncarried, _collectives, _fullest, _silent
    return list(filter(None, (write(trace.facts) for write in writers)))


def table(trace: Trace) -> tuple[list[str], list[list[str]]]:
    """The header and a row for each rank. A slow rank comes first, since a long table is cut."""
    slow = ranks.slow_rank(trace.facts)
    ordered = sorted(trace.facts.ranks or (), key=lambda rank: not slow or rank != slow.rank)
    cells = list(map(_cells, ordered))
    header = [name for name in _cells(Rank(0)) if any(row[name] != NONE for row in cells)]
    return header, [[row[name] for name in header] for row in cells]


def _cells(rank: Rank) -> dict[str, str]:
    times_ms = {name: getattr(rank, field) for name, field in _TIMES.items()}
    return {
        "rank": str(rank.rank),
        **{name: NONE if ms is None else units.figure(ms) for name, ms in times_ms.items()},
        "peak GiB": units.figure(rank.peak_bytes / units.GIB) if rank.peak_bytes else NONE,
    }


def _slow(facts: RunFacts) -> str | None:
    if (slow := ranks.slow_rank(facts)) is None:
        return None
    why = "it joins the collectives last, and its own figures do not say why"
    if slow.cause is not None:
        own, usual = units.figure(getattr(slow.rank, slow.cause), 2), units.figure(slow.usual_ms, 2)
        why = f"{_CAUSES[slow.cause]} takes {own} ms against their {usual}"
        if slow.cause == "host_work_ms" and slow.rank.host_work:
            why += f", led by {owner_of(slow.rank.host_work)}"
    alike = f" The same holds for {_named(slow.alike)}." if slow.alike else ""
    return (
        f"The other ranks wait for rank {slow.rank.rank}: {why}. That costs "
        f"{units.figure(slow.cost_ms, 2)} ms a step, {units.percent(slow.share)} of the run.{alike}"
    )


def _uncarried(facts: RunFacts) -> str | None:
    if not (extra_ms := uncarried_ms(facts)):
        return None
    return (
        "The predictions carry the traced rank's loader and host work. Another rank's take "
        f"{units.figure(extra_ms, 2)} ms more, which the range includes."
    )


def _collectives(facts: RunFacts) -> str | None:
    if (times_ms := ranks.collectives_ms(facts)) is None:
        return None
    waiting, transfer = (units.figure(ms, 2) for ms in times_ms)
    return (
        f"On average a rank's collectives wait {waiting} ms a step for the last rank, and "
        f"transfer for {transfer} ms."
    )


def _fullest(facts: RunFacts) -> str | None:
    if (found := ranks.fullest_rank(facts)) is None:
        return None
    rank, usual_bytes = found
    kind = "memory" if facts.hardware in ("cuda", "rocm") else "resident memory"
    return (
        f"Rank {rank.rank} needs the most {kind}: {units.gib(rank.peak_bytes or 0)} GiB against "
        f"the others' {units.gib(usual_bytes)}."
    )


def _silent(facts: RunFacts) -> str | None:
    if not (silent := ranks.silent_ranks(facts)):
        return None
    steps = [rank.last_step for rank in silent if rank.last_step is not None]
    since = f" after step {max(steps):,}" if steps else ""
    return f"No report came from {_named([rank.rank for rank in silent])}{since}."


def _named(numbers: Sequence[int]) -> str:
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {units.listed(list(map(str, numbers)))}"
