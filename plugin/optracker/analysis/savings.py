"""What a plan would save by changing the arithmetic, which it does only when asked to."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from optracker.analysis import units
from optracker.analysis.planning import Plan, search
from optracker.analysis.rows import Row
from optracker.analysis.search.space import COMMON
from optracker.analysis.search.walk import Progress
from optracker.analysis.verdict import WORTHWHILE_GAIN
from optracker.errors import OpTrackerError
from optracker.prediction.features import moves_for

_BY_COUNT = {"nodes", "batch_size", "accumulation", "tensor_parallel"}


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


def best_saving(plan: Plan, progress: Progress[Any] = iter) -> Saving | None:
    """Try each change of arithmetic on the best row and, if it frees memory, on half the GPUs."""
    if not plan.allowed:
        return None
    best, found = plan.allowed[0], []
    settings = replace(plan.settings, device=best.prediction.device, targets=())
    by_cost = settings.rank_by == "cost" and bool(best.price_per_hour)
    recipe = {name: value for name, value in best.recipe._asdict().items() if value is not None}
    if not best.trace.facts.batch_size:
        del recipe["batch_size"]
    same = recipe | best.what_ifs
    fewer = {name: same[name] for name in same.keys() - _BY_COUNT} | {"gpus": best.gpus // 2}
    can_halve = by_cost and best.gpus > 1 and settings.gpus is None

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
