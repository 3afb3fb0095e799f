"""Tells what is new in a later trace of a run from the noise in what was timed."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any

from optracker.analysis import ranks
from optracker.prediction.host_work import uncarried_ms
from optracker.trace import RunFacts, Trace
from optracker.trace.timings import HOST_WORK

NOISE_MS = 1.0
"""A change of a carried time that a reader would not want to be told of."""

_STEP_TIMES = ("plain_step_ms", "data_wait_ms", "loader_ms", "loader_slowest_ms")
_STEP_NOISE_SHARE, _STEP_NOISE_MS = 0.05, 0.05
_TIMED = (
    *_STEP_TIMES,
    *("plain_steps", "plain_step_low_ms", "plain_step_high_ms", "step_after_tracking_ms"),
    *("step_parts", "occasional_costs", "ranks"),
)
_OWNER_NOISE_SHARE = 1 / 3
_USUAL_RUN_STEPS = 1000


def has_changed(old: Trace, new: Trace) -> bool:
    """Whether the answer must be worked out again."""

    def outline(trace: Trace) -> list[Any]:
        steps = [(step.index, step.weight) for step in trace.records + trace.validation]
        untimed: dict[str, Any] = dict.fromkeys(_TIMED)
        facts = trace.facts
        known = [(r.step_ms is None, r.computing_ms is None) for r in facts.ranks or ()]
        costs = {(cost.kind, cost.name) for cost in facts.occasional_costs or ()}
        return [steps, trace.notes, replace(facts, **untimed), known, costs]

    def is_noise(name: str) -> bool:
        a, b = (getattr(trace.facts, name) or 0.0 for trace in (old, new))
        return math.isclose(a, b, rel_tol=_STEP_NOISE_SHARE, abs_tol=_STEP_NOISE_MS)

    is_same = outline(old) == outline(new) and all(map(is_noise, _STEP_TIMES))
    return not is_same or has_news(old.facts, new.facts)


def has_news(old: RunFacts, new: RunFacts) -> bool:
    """Whether a carried cost has come, gone or clearly moved, or other ranks are named."""
    before_ms, after_ms = _carried_ms(old), _carried_ms(new)
    return named_ranks(old) != named_ranks(new) or not all(
        math.isclose(before_ms[key], after_ms[key], rel_tol=_OWNER_NOISE_SHARE, abs_tol=NOISE_MS)
        for key in {*before_ms, *after_ms}
    )


def named_ranks(facts: RunFacts) -> list[Any]:
    """What the summary says of the ranks, without its figures."""
    slow, fullest = ranks.slow_rank(facts), ranks.fullest_rank(facts)
    return [
        slow and (slow.cause, {slow.rank.rank, *slow.alike}),
        bool(uncarried_ms(facts)),
        bool(fullest),
        [rank.rank for rank in ranks.silent_ranks(facts)],
    ]


def spread_ms(facts: RunFacts) -> float:
    """How far the host work that a prediction carries varies from step to step."""
    return sum(p.high_ms - p.low_ms for p in facts.step_parts or () if p.kind in HOST_WORK)


def _carried_ms(facts: RunFacts) -> dict[tuple[str, str | None], float]:
    """What each owner adds to a step, over the whole run."""
    carried_ms: dict[tuple[str, str | None], float] = defaultdict(float)
    for part in facts.step_parts or ():
        if part.kind in HOST_WORK:
            carried_ms[part.kind, part.name] += part.time_ms
    for cost in facts.occasional_costs or ():
        steps = cost.every_steps or (facts.planned_steps or _USUAL_RUN_STEPS) / cost.occurrences
        carried_ms[cost.kind, cost.name] += cost.time_ms / steps
    return carried_ms
