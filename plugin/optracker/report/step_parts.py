"""Where the measured time went, in words and cells."""

from optracker.analysis import units
from optracker.analysis.owners import owner_of
from optracker.trace import Trace
from optracker.trace.timings import OccasionalCost

HEADER = ("owner", "ms", "quartiles")

_MOST_SHOWN = 5
_DISAGREEING, _DISAGREEING_MS = 1.3, 2.0


def sentences(trace: Trace) -> list[str]:
    return list(filter(None, [_split(trace), _disagreement(trace), _occasional(trace)]))


def rows(trace: Trace) -> list[tuple[str, str, str]]:
    return [
        (owner_of(part), units.figure(part.time_ms), units.span(part.low_ms, part.high_ms))
        for part in trace.facts.step_parts or ()
    ]


def _split(trace: Trace) -> str | None:
    if not (parts := trace.facts.step_parts):
        return None
    total_ms = sum(part.time_ms for part in parts)
    owned = [part for part in parts if part.kind != "unexplained" and part.time_ms]
    owned.sort(key=lambda part: -part.time_ms)
    shares = [f"{units.figure(part.time_ms, 2)} ms in {owner_of(part)}" for part in owned]
    rest = 1 - sum(part.time_ms for part in owned) / total_ms if total_ms else 0.0
    return (
        f"It spends {units.listed(shares, _MOST_SHOWN) or 'no time that we know'}; "
        f"{max(rest, 0):.0%} is unexplained."
    )


def _disagreement(trace: Trace) -> str | None:
    facts = trace.facts
    low_ms, high_ms = facts.plain_step_low_ms, facts.plain_step_high_ms
    if not low_ms or not high_ms or high_ms < max(_DISAGREEING * low_ms, low_ms + _DISAGREEING_MS):
        return None
    return (
        f"The {facts.plain_steps} plain steps disagree: their middle half took "
        f"{units.span(low_ms, high_ms)} ms, so this machine may have been busy."
    )


def _occasional(trace: Trace) -> str | None:
    costs, has_workers = trace.facts.occasional_costs or (), bool(trace.facts.loader_workers)
    told = [_cost(cost, has_workers) for cost in costs[:_MOST_SHOWN]]
    return f"Now and then: {'; '.join(told)}." if told else None


def _cost(cost: OccasionalCost, has_workers: bool) -> str:
    time = f"{units.figure(cost.time_ms, 2)} ms"
    if cost.time_ms >= 1000:
        time = units.duration(cost.time_ms / 3_600_000)
    took = f"{owner_of(cost)} takes {time}"
    if cost.every_steps is None:
        return f"{took}, {'once' if cost.occurrences == 1 else f'{cost.occurrences:,} times'}"
    if cost.kind == "epoch":
        cure = " (persistent_workers=True keeps its workers)" if has_workers else ""
        return f"{took} in each epoch{cure}"
    left_out = " (not in the run's time)" if cost.kind == "unexplained" else ""
    return f"{took} every {units.counted(cost.every_steps, 'step')}{left_out}"
