"""What a plan saves against the job as it is, and what other arithmetic would save beyond that."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from optracker.analysis import units
from optracker.analysis.mixing import mixing
from optracker.analysis.planning import Plan, search
from optracker.analysis.recipe import DEGREES
from optracker.analysis.rows import Row
from optracker.analysis.search.space import COMMON
from optracker.analysis.search.walk import Progress
from optracker.analysis.verdict import WORTHWHILE_GAIN, memory_need
from optracker.errors import OpTrackerError
from optracker.prediction.features import moves_for

_BY_COUNT = {"nodes", "batch_size", "accumulation", *DEGREES}


class Saving(NamedTuple):
    name: str
    value: Any
    row: Row
    share: float
    measure: str

    def __str__(self) -> str:
        return (
            f"{self.name}={self.value} changes the arithmetic, so it is planned only if you ask. "
            f"It would save {units.percent(self.share)} of the {self.measure}: "
            f"{self.row.name}, {self.row.time_and_cost()}."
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
    sentence = f"{job} takes {own.time_and_cost()}{', fit unknown' if step.fits is None else ''}."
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
    by_cost = settings.rank_by == "cost" and bool(best.price_per_hour)
    recipe = {name: value for name, value in best.recipe._asdict().items() if value is not None}
    if not best.trace.facts.batch_size:
        del recipe["batch_size"]
    same = recipe | best.what_ifs
    fewer = {name: same[name] for name in same.keys() - _BY_COUNT} | {"gpus": best.gpus // 2}
    can_halve = by_cost and best.gpus > 1 and settings.gpus is None
    can_halve &= settings.split_batch or not mixing(plan.trace)

    def amount(row: Row) -> float:
        run = row.with_length()
        return (run.cost_usd if by_cost else run.hours) or math.inf

    moves = moves_for(best.trace, best.prediction)
    for feature, move in progress([each for each in moves if each[1].changes_arithmetic]):
        name, value = feature.name, move.value
        for what_ifs in (same, fewer) if move.frees_memory and can_halve else (same,):
            lists = {key: [each] for key, each in (what_ifs | {name: value}).items()}
            with suppress(OpTrackerError):
                for row in search(plan.trace, settings, lists, COMMON).allowed:
                    share = 1 - amount(row) / amount(best)
                    found.append(Saving(name, value, row, share, "cost" if by_cost else "time"))
    worthwhile = (saving for saving in found if saving.share >= WORTHWHILE_GAIN)
    return max(worthwhile, key=lambda saving: saving.share, default=None)
