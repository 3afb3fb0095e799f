"""What a plan saves against the job as it is, and what it could save beyond that."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from optracker.analysis import units
from optracker.analysis.edits.support import has_switch
from optracker.analysis.mixing import mixing
from optracker.analysis.planning import Lists, Plan, search
from optracker.analysis.recipe import DEGREES
from optracker.analysis.rows import Row
from optracker.analysis.search.space import COMMON
from optracker.analysis.search.walk import Progress
from optracker.analysis.verdict import WORTHWHILE_GAIN, memory_need
from optracker.errors import OpTrackerError
from optracker.prediction.features import moves_for

_BY_COUNT = {"nodes", "batch_size", "accumulation", *DEGREES}


class Saving(NamedTuple):
    """A row that the plan holds back for a `reason`. `share` is None if no other row will do."""

    reason: str
    row: Row
    share: float | None
    measure: str

    def __str__(self) -> str:
        gain = (
            "do"
            if self.share is None
            else f"save {units.percent(self.share)} of the {self.measure}"
        )
        return (
            f"{self.reason}, so it is planned only if you ask. "
            f"It would {gain}: {self.row.name}, {self.row.time_and_cost()}."
        )


def against_baseline(plan: Plan) -> str:
    """The job as it is, and what the recommended row makes of its cost and time."""
    own, best = plan.baseline, plan.best
    if own is None:
        return ""
    step = own.prediction
    differs = step.options.precision != plan.listed[0].prediction.options.precision
    precision = f" in its own {step.options.precision}" if differs else ""
    job = f"The job as it is, on {own.name}{precision},"
    if step.overflows:
        doubt = "does" if step.fits is False else "may"
        return f"{job} {doubt} not fit: it needs {memory_need(step)}."
    sentence = f"{job} takes {own.time_and_cost()}{own.fit_remark}."
    if best is None:
        return sentence
    old, new = own.with_length(), best.with_length()
    changes = [
        _change(old.cost_usd, new.cost_usd, units.dollars, "costs {} more"),
        _change(old.hours, new.hours, units.duration, "takes {} longer"),
    ]
    outcome = " and ".join(filter(None, changes)) or "saves nothing"
    if all(change.startswith("saves") for change in changes):
        outcome = outcome.replace("and saves", "and")
    return f"{sentence} Against that, the recommended run {outcome}."


def _change(old: float | None, new: float | None, words: Callable[[float], str], worse: str) -> str:
    if not old or new is None or math.isclose(old, new, rel_tol=1e-3):
        return ""
    amount = f"{words(abs(old - new))} ({units.percent(abs(1 - new / old))})"
    return f"saves {amount}" if new < old else worse.format(amount)


def best_saving(plan: Plan, progress: Progress[Any] = iter) -> Saving | None:
    """Try each change of arithmetic on the best row and, if it frees memory, on half the GPUs."""
    if (best := plan.best) is None:
        return None
    found = []
    settings = replace(plan.settings, device=best.prediction.device, targets=())
    recipe = {name: value for name, value in best.recipe._asdict().items() if value is not None}
    if not best.trace.facts.batch_size:
        del recipe["batch_size"]
    same = recipe | best.what_ifs
    fewer = {name: same[name] for name in same.keys() - _BY_COUNT} | {"gpus": best.gpus // 2}
    can_halve = _by_cost(plan, best) and best.gpus > 1 and settings.gpus is None
    can_halve &= settings.split_batch or not mixing(plan.trace)

    moves = moves_for(best.trace, best.prediction)
    for feature, move in progress([each for each in moves if each[1].changes_arithmetic]):
        name, value = feature.name, move.value
        for what_ifs in (same, fewer) if move.frees_memory and can_halve else (same,):
            lists = {key: [each] for key, each in (what_ifs | {name: value}).items()}
            with suppress(OpTrackerError):
                for row in search(plan.trace, settings, lists, COMMON).allowed:
                    found.append(_saving(plan, f"{name}={value} changes the arithmetic", row))
    return _largest(found)


def other_framework(plan: Plan, lists: Lists, progress: Progress[Any] = iter) -> Saving | None:
    """Search the leading row's GPUs again, with the layouts that the job's framework lacks."""
    trace, leading = plan.trace, plan.listed[0]
    if leading.gpus == 1 and plan.best:
        return None
    settings = replace(plan.settings, device=leading.prediction.device, targets=())
    given = {*lists, *settings.what_ifs}
    found = []
    if plan.best and "gpus" not in given and not mixing(trace):
        lists = {**lists, "gpus": [leading.gpus]}
    with suppress(OpTrackerError):
        row = search(trace, settings, lists, progress=progress, any_framework=True).best
        if row is not None:
            degrees = {name: getattr(row.recipe, name) for name in DEGREES if name not in given}
            lacking = [f"{n}={v}" for n, v in degrees.items() if not has_switch(trace, n, v)]
            reason = f"{' with '.join(lacking)} needs another framework, such as torchtitan"
            found = [_saving(plan, reason, row)] if lacking else []
    return _largest(found)


def _by_cost(plan: Plan, row: Row) -> bool:
    return plan.settings.rank_by == "cost" and bool(row.price_per_hour)


def _saving(plan: Plan, reason: str, row: Row) -> Saving:
    by_cost = _by_cost(plan, plan.best or row)

    def amount(of: Row) -> float:
        run = of.with_length()
        return (run.cost_usd if by_cost else run.hours) or math.inf

    share = None if plan.best is None else 1 - amount(row) / amount(plan.best)
    return Saving(reason, row, share, "cost" if by_cost else "time")


def _largest(found: list[Saving]) -> Saving | None:
    worthwhile = (each for each in found if each.share is None or each.share >= WORTHWHILE_GAIN)
    return max(worthwhile, key=lambda saving: saving.share or 0, default=None)
