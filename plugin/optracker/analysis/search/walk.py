"""One walk over all recipes, which predicts only those that the bounds leave a chance."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

from optracker.analysis import units
from optracker.analysis.mixing import batch_power
from optracker.analysis.recipe import Recipe
from optracker.analysis.search.bounds import Least, MemoryBound, Shards, TimeBound, alone
from optracker.analysis.search.space import COMPILED, RECOMPUTED, Choice, Space
from optracker.errors import OpTrackerError
from optracker.prediction import Prediction, predict
from optracker.prediction.timing.hardware import attention_backends
from optracker.trace import Trace
from optracker.trace.collector import collector_paused

T = TypeVar("T")
Progress = Callable[[Sequence[T]], Iterable[T]]

MARGIN = 0.03
"""How much slower than the fastest recipe a simpler one may be, however many changes it saves."""

TIGHT_PENALTY = 1.06
"""A recipe that fits with under 10% to spare counts as this much slower."""

_TIGHT_EFFORT = 3


class Trial(NamedTuple):
    recipe: Recipe
    what_if: dict[str, Any]
    prediction: Prediction


class _Fitting(NamedTuple):
    """A recipe that fits. Its times are per sample, and include the penalty of a tight fit."""

    effort: int
    fed_ms: float
    run_ms: float
    trial: Trial


@dataclass(eq=False)
class _Cell:
    """The search for one choice. It shares its bounds, and what was refused, with its kin.

    Attributes:
        put_off: The recipes that had no chance so far, each with the least that its step takes.
    """

    choice: Choice
    time: TimeBound
    memory: MemoryBound
    refused: dict[tuple[str, Any], bool]
    outcome: Trial | OpTrackerError | None = None
    recipes: list[Recipe] = field(default_factory=list)
    put_off: dict[Recipe, Least] = field(default_factory=dict)
    fitting: list[_Fitting] = field(default_factory=list)
    leader: _Fitting | None = None
    most_fed_ms: float = math.inf  # per sample: the final recipe will be no slower
    most_run_ms: float = math.inf

    def add(self, found: _Fitting, margin: float) -> None:
        """A slow loader hides what a recipe gains, so the margin holds with it and without it."""
        self.fitting.append(found)
        self.most_run_ms = min(self.most_run_ms, found.run_ms * (1 + margin))
        close = [each for each in self.fitting if each.run_ms <= self.most_run_ms]
        self.most_fed_ms = min(each.fed_ms for each in close) * (1 + margin)
        close = [each for each in close if each.fed_ms <= self.most_fed_ms]
        self.leader = min(close, key=lambda each: (each.effort, each.fed_ms))
        self.outcome = self.leader.trial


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
    walk, cells = _Walk(trace, space, margin), _cells(trace, choices)
    for resize in (True, False):  # a trace that cannot be resized runs its own batch on each GPU
        unsolved = [cell for cell in cells if cell.outcome is None]
        walk.run(unsolved, progress if resize else iter, resize)
        if refine_beaten:
            walk.revisit(unsolved, refine_beaten)
        for cell in unsolved if nearest else ():
            walk.settle(cell)
    return [cell.outcome or OpTrackerError("No recipe fits.") for cell in cells]


def _cells(trace: Trace, choices: Iterable[Choice]) -> list[_Cell]:
    elements = [(math.prod(each.shape), each.trainable) for each in trace.parameters]
    trained = sum(n for n, trainable in elements if trainable) / (sum(n for n, _ in elements) or 1)
    trained *= any(op.phase == "backward" for op in trace.records[0].operations)
    times: dict[Hashable, TimeBound] = defaultdict(TimeBound)
    memories: dict[Hashable, MemoryBound] = defaultdict(
        partial(MemoryBound, trained, batch_power(trace))
    )
    refusals: dict[Hashable, dict[tuple[str, Any], bool]] = defaultdict(dict)
    cells = []
    for choice in choices:
        device, given = choice.device, _given(choice)
        memory = memories[attention_backends(device, None), given]
        cells.append(
            _Cell(choice, times[device.name, given], memory, refusals[device.architecture, given])
        )
    return cells


def _given(choice: Choice) -> str:
    return repr(sorted(pair for pair in choice.what_if.items() if pair[0] not in ("gpus", "nodes")))


def _order(recipe: Recipe, choice: Choice) -> tuple[Any, ...]:
    """The quickest first, as they bound the rest; and together those that share their graphs."""
    gpus = choice.what_if["gpus"]
    return (
        *(_given(choice), -COMPILED[alone(recipe).compile]),
        *(recipe.optimizer != "fused", recipe.tensor_parallel, RECOMPUTED[recipe.checkpointing]),
        *(-recipe.batch_size, gpus, Shards.of(recipe, gpus), recipe.strategy),
        COMPILED[recipe.compile],
    )


def _frugality(recipe: Recipe, gpus: int) -> tuple[Any, ...]:
    return (
        *(Shards.of(recipe, gpus), -recipe.tensor_parallel, recipe.strategy == "fsdp"),
        *(RECOMPUTED[recipe.checkpointing], -recipe.batch_size),
        *(
            recipe.optimizer == "fused",
            recipe.compile != "reduce-overhead" and COMPILED[recipe.compile],
        ),
    )


class _Walk:
    def __init__(self, trace: Trace, space: Space, margin: float) -> None:
        self._trace, self._space, self._margin = trace, space, margin
        self._solved: set[_Cell] = set()
        self._refines_beaten = False
        self._effort = cache(lambda recipe, gpus: recipe.effort(space.job, gpus))

    def run(self, cells: Sequence[_Cell], progress: Progress[Any], resize: bool) -> None:
        alike: dict[Hashable, list[_Cell]] = defaultdict(list)
        for cell in cells:
            device, given, _ = cell.choice
            traits = device.interconnect, device.architecture, "bfloat16" in device.peak_tflops
            alike[repr(given), traits].append(cell)
        stops = []
        for group in alike.values():
            recipes = self._space.recipes(group[0].choice, resize)
            stops += [(recipe, group) for recipe in recipes]
            for cell in group:
                cell.recipes = recipes
        stops.sort(key=lambda stop: _order(stop[0], stop[1][0].choice))
        for recipe, group in progress(stops):
            for cell in group:
                self._visit(cell, recipe)
        self.revisit(cells, refine_beaten=False)

    def revisit(self, cells: Sequence[_Cell], refine_beaten: bool) -> None:
        """A recipe that was put off may have a chance against a simpler one that now leads."""
        self._refines_beaten = refine_beaten
        for cell in cells:
            while wanted := [r for r, least in cell.put_off.items() if self._wants(cell, r, least)]:
                for recipe in wanted:
                    self._visit(cell, recipe)
        self._refines_beaten = False

    def settle(self, cell: _Cell) -> None:
        """If nothing fits, predict the most frugal recipe, which tells by how much it misses."""
        gpus = cell.choice.what_if["gpus"]
        for recipe in sorted(cell.recipes, key=lambda r: _frugality(r, gpus), reverse=True):
            if cell.outcome is not None:
                return
            if trial := self._predicted(cell, recipe):
                cell.outcome = trial

    def _visit(self, cell: _Cell, recipe: Recipe) -> None:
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
        if self._probed(cell, recipe) and is_put_off():
            return
        if (trial := self._predicted(cell, recipe)) is None:
            return
        step = trial.prediction
        cell.time.learn(recipe, gpus, step)
        if is_put_off():  # so its memory need not be counted
            return
        if step.memory is not None:
            cell.memory.learn(recipe, gpus, step.memory)
        if not step.peak_overflows:  # no recipe cures growth
            effort = self._effort(recipe, gpus) + _TIGHT_EFFORT * step.tight
            weight = (TIGHT_PENALTY if step.tight else 1) / recipe.global_batch(gpus)
            times_ms = step.fed_step_ms * weight, step.run_time_ms * weight
            cell.add(_Fitting(effort, *times_ms, trial), self._margin)
            self._solved.add(cell)

    def _wants(self, cell: _Cell, recipe: Recipe, least: Least) -> bool:
        """Whether a recipe that takes at least this long could unseat the cell's leader."""
        if (leader := cell.leader) is None:
            return True
        gpus = cell.choice.what_if["gpus"]
        samples, own = recipe.global_batch(gpus), leader.trial.recipe
        least_ms = least_run_ms = least.step_ms / samples
        # The host also waits for the loader, so fewer launches help, as do more ranks to load.
        if recipe.tensor_parallel >= own.tensor_parallel:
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

    def _is_beaten(self, cell: _Cell, least_ms: float) -> bool:
        """Whether another choice is faster and cheaper than this time per sample."""
        price = cell.choice.usd_per_hour
        least_usd = math.inf if price is None else least_ms * price
        return any(
            other.most_run_ms < least_ms
            and (other_price := other.choice.usd_per_hour) is not None
            and other.most_run_ms * other_price <= least_usd
            for other in self._solved
        )

    def _probed(self, cell: _Cell, recipe: Recipe) -> bool:
        """Time one batch on one GPU, which bounds every count and strategy. True if that is new."""
        device, given, _ = cell.choice
        probe = alone(recipe)
        if probe in cell.time.probed or (probe == recipe and given["gpus"] == 1):
            return False
        cell.time.probed.add(probe)
        single = {"gpus": 1, "nodes": 1, "tensor_parallel": 1, "accumulation": 1, "strategy": "ddp"}
        step = self._attempt(Choice(device, given | probe.changes(self._space.traced) | single))
        if isinstance(step, Prediction):
            cell.time.learn(probe, 1, step)
        return isinstance(step, Prediction)

    def _predicted(self, cell: _Cell, recipe: Recipe) -> Trial | None:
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
