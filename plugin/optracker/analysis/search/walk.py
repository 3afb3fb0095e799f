"""One walk over all recipes, which predicts only those that the bounds leave a chance."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar

from optracker.analysis import units
from optracker.analysis.recipe import Recipe
from optracker.analysis.search.bounds import ALONE, Least, Shards, alone
from optracker.analysis.search.cell import Cell, Fitting, Trial, cells_of, given_of
from optracker.analysis.search.space import COMPILED, FUSED, RECOMPUTED, Choice, Space
from optracker.errors import OpTrackerError
from optracker.prediction import Prediction, predict
from optracker.prediction.result import sure_host_bytes
from optracker.trace import Trace
from optracker.trace.collector import collector_paused

T = TypeVar("T")
Progress = Callable[[Sequence[T]], Iterable[T]]

MARGIN = 0.03
"""How much slower than the fastest recipe a simpler one may be, however many changes it saves."""

TIGHT_PENALTY = 1.06
"""A recipe that fits with under 10% to spare counts as this much slower."""

_TIGHT_EFFORT = 3


@collector_paused()
def best_recipes(
    trace: Trace,
    choices: Iterable[Choice],
    space: Space,
    *,
    margin: float = MARGIN,
    nearest: bool = True,
    refine_beaten: bool = False,
    progress: Progress[Any] = iter,
) -> list[Trial | OpTrackerError]:
    """Find each choice's simplest recipe within `margin` of the fastest that fits.

    Args:
        nearest: Whether a choice for which none fits gets the most frugal one.
        refine_beaten: Whether a choice that another is sure to beat in both time and cost gets
            more than the common recipes. No other choice's recipe depends on it.
    """
    walk, cells = _Walk(trace, space, margin), cells_of(trace, choices)
    for resize in (True, False):  # a trace that cannot be resized runs its own batch on each GPU
        unsolved = [cell for cell in cells if cell.outcome is None]
        walk.run(unsolved, progress if resize else iter, resize)
        if refine_beaten:
            walk.revisit(unsolved, refine_beaten)
        walk.climb(unsolved, resize, refine_beaten)
        for cell in unsolved if nearest else ():
            walk.settle(cell)
    return [cell.outcome or OpTrackerError("No recipe fits.") for cell in cells]


def _order(recipe: Recipe, choice: Choice) -> tuple[Any, ...]:
    """The quickest first, as they bound the rest; and together those that share their graphs."""
    gpus = choice.what_if["gpus"]
    return (
        *(given_of(choice), recipe.offload != "none", -FUSED[recipe.fused_kernels]),
        -COMPILED[alone(recipe).compile],
        *(recipe.optimizer != "fused", recipe.gpus_per_rank, RECOMPUTED[recipe.checkpointing]),
        *(-recipe.batch_size, gpus, Shards.of(recipe, gpus), recipe.strategy),
        COMPILED[recipe.compile],
    )


def _frugality(recipe: Recipe, gpus: int) -> tuple[Any, ...]:
    """A layout that was tried and did not help is not worth showing in the nearest row."""
    return (
        *(Shards.of(recipe, gpus), -recipe.tensor_parallel, recipe.strategy == "fsdp"),
        *(-recipe.context_parallel, -recipe.pipeline_parallel, FUSED[recipe.fused_kernels]),
        *(RECOMPUTED[recipe.checkpointing], -recipe.batch_size),
        *(
            recipe.optimizer == "fused",
            recipe.compile != "reduce-overhead" and COMPILED[recipe.compile],
        ),
    )


def _most_frugal(cell: Cell) -> list[Recipe]:
    gpus = cell.choice.what_if["gpus"]
    return sorted(cell.recipes, key=lambda recipe: _frugality(recipe, gpus), reverse=True)


class _Walk:
    def __init__(self, trace: Trace, space: Space, margin: float) -> None:
        self._trace, self._space, self._margin = trace, space, margin
        self._solved: set[Cell] = set()
        self._refines_beaten = False
        self._effort = cache(lambda recipe, gpus: recipe.effort(space.job, gpus))

    def run(self, cells: Sequence[Cell], progress: Progress[Any], resize: bool) -> None:
        for cell in cells:
            cell.recipes = []
        self._offer(cells, lambda cell: self._space.recipes(cell.choice, resize), progress)
        self.revisit(cells, refine_beaten=False)

    def climb(self, cells: Sequence[Cell], resize: bool, refine_beaten: bool) -> None:
        """Change one stepwise what-if of each leader, for as long as that finds a better one."""
        space, starts = self._space, dict[Cell, Recipe]()
        self._refines_beaten = True  # or the first that fits would stay, however slow it is
        lost = [cell for cell in cells if cell.outcome is None and cell.recipes]
        self._offer(lost, lambda cell: space.frugal(cell.choice, _most_frugal(cell)[0], resize))
        self._refines_beaten = refine_beaten
        while moved := [c for c in cells if c.leader and starts.get(c) != c.leader.trial.recipe]:
            starts.update({cell: cell.leader.trial.recipe for cell in moved if cell.leader})
            self._offer(moved, lambda cell: space.steps(cell.choice, starts[cell], resize))
        self.revisit(cells, refine_beaten)

    def _offer(
        self,
        cells: Sequence[Cell],
        recipes_of: Callable[[Cell], list[Recipe]],
        progress: Progress[Any] = iter,
    ) -> None:
        """Visit the recipes that are new to each cell. Cells that are alike list them once."""
        alike: dict[Hashable, list[Cell]] = defaultdict(list)
        for cell in cells:
            device, given, _ = cell.choice
            traits = device.interconnect, device.architecture, "bfloat16" in device.peak_tflops
            alike[repr(given), traits, cell.leader and cell.leader.trial.recipe].append(cell)
        stops = []
        for group in alike.values():
            recipes = recipes_of(group[0])
            for cell in group:
                new = set(recipes).difference(cell.recipes)
                stops += [(recipe, cell) for recipe in recipes if recipe in new]
                cell.recipes += [recipe for recipe in recipes if recipe in new]
        stops.sort(key=lambda stop: _order(stop[0], stop[1].choice))
        for recipe, cell in progress(stops):
            self._visit(cell, recipe)

    def revisit(self, cells: Sequence[Cell], refine_beaten: bool) -> None:
        """A recipe that was put off may have a chance against a simpler one that now leads."""
        self._refines_beaten = refine_beaten
        for cell in cells:
            while wanted := [r for r, least in cell.put_off.items() if self._wants(cell, r, least)]:
                for recipe in wanted:
                    self._visit(cell, recipe)
        self._refines_beaten = False

    def settle(self, cell: Cell) -> None:
        """If nothing fits, predict the most frugal recipe, which tells by how much it misses."""
        for recipe in _most_frugal(cell):
            if cell.outcome is not None:
                return
            least_bytes = cell.memory.least_host_bytes(recipe, cell.choice.what_if["nodes"])
            if self._lacks_host(cell, recipe, least_bytes):
                continue
            trial = self._predicted(cell, recipe)
            if trial and not self._lacks_host(cell, recipe, trial.prediction.host_memory_bytes):
                cell.outcome = trial

    def _lacks_host(self, cell: Cell, recipe: Recipe, size_bytes: float) -> bool:
        """Offload that the search itself brings in needs a host that is known to have room."""
        device, given, _ = cell.choice
        if "offload" in given or recipe.offload == self._space.job.offload:
            return False
        return size_bytes > sure_host_bytes(device, math.ceil(given["gpus"] / given["nodes"]))

    def _visit(self, cell: Cell, recipe: Recipe) -> None:
        """Learn more about a recipe, by the cheapest means first, while it has a chance."""
        gpus = cell.choice.what_if["gpus"]

        def is_put_off() -> bool:
            cell.put_off[recipe] = least = cell.time.least(recipe, gpus)
            if self._wants(cell, recipe, least):
                del cell.put_off[recipe]
            return recipe in cell.put_off

        if is_put_off():
            return
        if cell.memory.least_bytes(recipe, gpus) > cell.choice.device.memory_gib * units.GIB:
            return
        nodes = cell.choice.what_if["nodes"]
        if self._lacks_host(cell, recipe, cell.memory.least_host_bytes(recipe, nodes)):
            return
        if self._probed(cell, recipe) and is_put_off():
            return
        if (trial := self._predicted(cell, recipe)) is None:
            return
        step = trial.prediction
        cell.time.learn(recipe, gpus, step)
        cell.memory.learn_host(recipe, step)
        if is_put_off():  # so its memory need not be counted
            return
        if step.memory is not None:
            cell.memory.learn(recipe, gpus, step.memory)
        lacks_host = self._lacks_host(cell, recipe, step.host_memory_bytes)
        if not (step.peak_overflows or lacks_host):  # no recipe cures growth
            effort = self._effort(recipe, gpus) + _TIGHT_EFFORT * step.tight
            weight = (TIGHT_PENALTY if step.tight else 1) / recipe.global_batch(gpus)
            times_ms = step.fed_step_ms * weight, step.run_time_ms * weight
            cell.add(Fitting(effort, *times_ms, trial), self._margin)
            self._solved.add(cell)

    def _wants(self, cell: Cell, recipe: Recipe, least: Least) -> bool:
        """Whether a recipe that takes at least this long could unseat the cell's leader."""
        if (leader := cell.leader) is None:
            return True
        gpus = cell.choice.what_if["gpus"]
        samples, own = recipe.global_batch(gpus), leader.trial.recipe
        least_ms = least_run_ms = least.step_ms / samples
        # The host also waits for the loader, so fewer launches help, as do more ranks to load.
        if recipe.gpus_per_rank >= own.gpus_per_rank:
            led = leader.trial.prediction
            own_host_ms = (led.host_time_ms + led.host_work_ms) / own.global_batch(gpus)
            least_run_ms = max(least_ms, leader.run_ms - own_host_ms + least.host_ms / samples)
        slack = 1 + self._margin
        is_faster = least_ms * slack < leader.fed_ms or least_run_ms * slack < leader.run_ms
        is_simpler = least_ms <= cell.most_fed_ms and (
            (self._effort(recipe, gpus), least_ms * (1 + MARGIN)) < (leader.effort, leader.fed_ms)
        )
        if is_faster and self._refines_beaten:
            return True
        return (is_faster or is_simpler) and not (
            self._space.is_refinement(recipe) and self._is_beaten(cell, least_ms)
        )

    def _is_beaten(self, cell: Cell, least_ms: float) -> bool:
        """Whether another choice is faster and cheaper than this time per sample."""
        price = cell.choice.usd_per_hour
        least_usd = math.inf if price is None else least_ms * price
        return any(
            other.most_run_ms < least_ms
            and (other_price := other.choice.usd_per_hour) is not None
            and other.most_run_ms * other_price <= least_usd
            for other in self._solved
        )

    def _probed(self, cell: Cell, recipe: Recipe) -> bool:
        """Time one batch on one GPU, which bounds every count and strategy. True if that is new."""
        device, given, _ = cell.choice
        probe = alone(recipe)
        if probe in cell.time.probed or (probe == recipe and given["gpus"] == 1):
            return False
        cell.time.probed.add(probe)
        single = {"gpus": 1, "nodes": 1, **ALONE}
        step = self._attempt(Choice(device, given | probe.changes(self._space.traced) | single))
        if isinstance(step, Prediction):
            cell.time.learn(probe, 1, step)
        return isinstance(step, Prediction)

    def _predicted(self, cell: Cell, recipe: Recipe) -> Trial | None:
        """Predict a recipe. If it is refused, note which change is to blame and return None."""
        device, given, _ = cell.choice
        changes = recipe.changes(self._space.traced) | {"strategy": recipe.strategy}
        if isinstance(cell.outcome, OpTrackerError) or any(map(cell.refused.get, changes.items())):
            return None
        what_if = given | changes
        step = self._attempt(Choice(device, what_if))
        if isinstance(step, Prediction):
            return Trial(recipe, what_if, step)
        plain = {"tensor_parallel": 1} | given
        if cell.outcome is None and not isinstance(
            refusal := self._attempt(Choice(device, plain)), Prediction
        ):
            cell.outcome = refusal
            return None
        for name, value in changes.items() - cell.refused.keys():
            alone = self._attempt(Choice(device, plain | {name: value}))
            cell.refused[name, value] = isinstance(alone, OpTrackerError)
            if cell.refused[name, value] and name == "batch_size":
                self._space.why_not_resized = str(alone)
        return None

    def _attempt(self, choice: Choice) -> Prediction | OpTrackerError:
        try:
            return predict(self._trace, choice.device, **choice.what_if)
        except OpTrackerError as error:
            return error
