"""The recipes that a search may try. None of them changes the step's arithmetic."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from optracker.analysis.edits.support import as_run, has_switch, obstacles
from optracker.analysis.recipe import DEGREES, MOVES, Recipe
from optracker.devices import Device
from optracker.prediction.features import FEATURES
from optracker.prediction.options import Options
from optracker.prediction.resolving import resolve_options
from optracker.trace import Trace
from optracker.what_ifs import gpus_per_rank

Alternatives = Mapping[str, Sequence[Any]]


def _searched(*depths: str) -> Alternatives:
    values = {
        name: [move.value for move in feature.moves if move.search in depths]
        for name, feature in FEATURES.items()
    }
    return {name: each for name, each in values.items() if each}


COMMON, EVERYTHING = _searched("common"), _searched("common", "thorough")

STEPWISE = ("fused_kernels", "expert_parallel", "context_parallel", "pipeline_parallel", "offload")
"""These would multiply the recipes by a thousand, so a search changes one of them at a time."""

FUSED = {False: 0, "loss": 1, True: 2}
RECOMPUTED = {"none": 0, "selective": 1, "full": 2}
COMPILED = {False: 0, "blocks": 1, True: 2, "reduce-overhead": 3}

_CONSTRAINING = ("gpus", "nodes", "precision", "quantize", "sequence_parallel", "sequence_length")
_STEPWISE_DEGREES = ("expert_parallel", "context_parallel", "pipeline_parallel")
_FOLLOWING = ("checkpointing", "strategy")  # what freed memory may let a job do without
_MOST_DIVISOR = 4096
_BATCH_SPACING = 1.5  # the least ratio between two batch sizes that are tried


class Choice(NamedTuple):
    """A GPU, and the what-ifs that are settled: `gpus`, `nodes` and those that the user gave."""

    device: Device
    what_if: dict[str, Any]
    usd_per_hour: float | None = None


class Space:
    """What could be changed about a `job` on so many `gpus`, by default the one that was traced.

    Under `keeps_batch`, a rank's batch stays unless a choice sets it or has too many GPUs for it.
    Under `any_framework`, the layouts that the job's framework lacks are tried too.
    """

    def __init__(
        self,
        trace: Trace,
        alternatives: Alternatives = EVERYTHING,
        job: Recipe | None = None,
        gpus: int | None = None,
        *,
        keeps_batch: bool = False,
        any_framework: bool = False,
    ) -> None:
        self.why_not_resized: str | None = None  # the walk finds out
        self._trace, self._keeps_batch = trace, keeps_batch
        self.traced = Recipe.of_job(trace)
        self.job = job = job or self.traced
        self._gpus = gpus or trace.facts.world_size or 1
        self.global_batch = job.global_batch(self._gpus)
        has_inputs = any(each.role == "input" for step in trace.records for each in step.storages)
        self._resizable = bool(trace.facts.batch_size) and has_inputs
        self._knows_memory = all(step.storages for step in trace.records)
        self._knows_memory &= trace.facts.graphed_reserved_bytes is None
        self._values = {
            name: list(dict.fromkeys([getattr(job, name), *alternatives.get(name, ())]))
            for name in dict.fromkeys([*EVERYTHING, *STEPWISE])
        }
        for name in self._values:
            own = MOVES.get((name, getattr(job, name)))
            if (own and own.changes_arithmetic) or not FEATURES[name].can_change(trace):
                self._values[name] = [getattr(job, name)]
        self._ported: set[tuple[str, Any]] = set()
        for name in STEPWISE:
            own, *others = self._values[name]
            lacking = [value for value in others if not has_switch(trace, name, value)]
            if any_framework and name in DEGREES:
                self._ported.update((name, value) for value in lacking)
            else:
                self._values[name] = [own, *(value for value in others if value not in lacking)]
        for name in ("context_parallel", "pipeline_parallel") if keeps_batch else ():
            self._values[name] = [getattr(job, name)]

    def recipes(self, choice: Choice, resize: bool = True) -> list[Recipe]:
        """The recipes that agree with the choice, with the job's own values of `STEPWISE`.

        Args:
            resize: Whether the batch may change, so as to keep the global batch.
        """
        values = self._open(choice)
        own = values | {name: values[name][:1] for name in STEPWISE}
        unmet = self._combined(choice, own, resize) or self._combined(
            choice, own | {name: [min(values[name])] for name in _STEPWISE_DEGREES}, resize
        )
        fewest = min(unmet.values(), default=0)
        return [recipe for recipe, count in unmet.items() if count == fewest]

    def steps(self, choice: Choice, start: Recipe, resize: bool) -> list[Recipe]:
        """The recipes with at most one of `STEPWISE` changed, and what that may allow.

        A change may double the batch. The step after it tries every batch.
        """
        values = self._open(choice)
        near = self._near(values, start)
        changed = (near | {name: [value]} for name in STEPWISE for value in values[name])

        def is_worth_trying(recipe: Recipe) -> bool:
            if recipe.context_parallel > start.context_parallel:  # or a smaller batch would do
                return recipe.batch_size == start.batch_size == 1
            is_same = all(getattr(recipe, name) == getattr(start, name) for name in STEPWISE)
            return is_same or recipe.batch_size <= 2 * start.batch_size

        return list(filter(is_worth_trying, self._no_harder(choice, changed, start, resize)))

    def frugal(self, choice: Choice, start: Recipe, resize: bool) -> list[Recipe]:
        """Recipes that take several of `STEPWISE` as far as they go. `start` does not fit."""
        values, gpus = self._open(choice), choice.what_if["gpus"]
        fused = max(values["fused_kernels"], key=FUSED.__getitem__)
        near = self._near(values, start) | {"fused_kernels": [fused], "offload": values["offload"]}
        near["checkpointing"] = [start.checkpointing]
        splits = [
            {name: [max((n for n in values[name] if gpus % n == 0), default=1)]}
            for name in ("context_parallel", "pipeline_parallel")
        ]
        found = self._no_harder(choice, (near | split for split in ({}, *splits)), start, resize)
        least_size = min((recipe.batch_size for recipe in found), default=1)
        return [recipe for recipe in found if recipe.batch_size == least_size]

    def _open(self, choice: Choice) -> dict[str, Sequence[Any]]:
        """The values of each what-if that the choice leaves to be tried, the job's own first."""
        given, linked = choice.what_if, choice.device.interconnect != "pcie"
        values: dict[str, Sequence[Any]] = dict(self._values)
        gpus, nodes = given["gpus"], given["nodes"]
        sizes = (n for n in values["tensor_parallel"] if gpus % (nodes * n) == 0 and linked)
        values["tensor_parallel"] = sorted({1, *sizes})
        if self._keeps_batch:
            values["tensor_parallel"] = self._keeping_ranks(values["tensor_parallel"], gpus)
        for name in _STEPWISE_DEGREES:
            values[name] = [n for n in dict.fromkeys([*values[name], 1]) if gpus % n == 0]
        return {name: [given[name]] if name in given else each for name, each in values.items()}

    def _near(self, values: Alternatives, start: Recipe) -> dict[str, Sequence[Any]]:
        near: dict[str, Sequence[Any]] = {name: [getattr(start, name)] for name in values}
        for name in values.keys() - STEPWISE:
            others = [getattr(self.job, name), *(COMMON[name] if name in _FOLLOWING else ())]
            allowed = (value for value in others if value in values[name])
            near[name] = list(dict.fromkeys([*near[name], *allowed]))
        return near

    def _no_harder(
        self, choice: Choice, spaces: Iterable[Alternatives], start: Recipe, resize: bool
    ) -> list[Recipe]:
        """The recipes of these spaces that have no more obstacles than `start`."""
        most = self._obstacles(start, self._base(choice), choice.device)
        unmet: dict[Recipe, int] = {}
        for values in {repr(each): each for each in spaces}.values():
            unmet |= self._combined(choice, values, resize)
        return [recipe for recipe, count in unmet.items() if count <= most]

    def _combined(self, choice: Choice, values: Alternatives, resize: bool) -> dict[Recipe, int]:
        """Every combination that the GPUs can hold, with its number of obstacles."""
        given, found = choice.what_if, []
        gpus, nodes = given["gpus"], given["nodes"]
        for combination in product(*values.values()):
            chosen = dict(zip(values, combination, strict=True))
            ranks, rest = divmod(gpus, gpus_per_rank(chosen))
            replicas = ranks * chosen["context_parallel"]
            is_ours = any(chosen[name] > 1 and name not in given for name in DEGREES)
            if is_ours and (rest or replicas % chosen["expert_parallel"]):
                continue
            if replicas <= 1 and "strategy" not in given and chosen["offload"] == "none":
                chosen["strategy"] = "ddp"
            for size, count in self._batches(given, max(ranks, 1), resize):
                if count >= chosen["pipeline_parallel"] or "pipeline_parallel" in given:
                    found.append(Recipe(**chosen, batch_size=size, accumulation=count))
        base = self._base(choice)
        found = list(dict.fromkeys(as_run(self._trace, recipe, base) for recipe in found))
        found = [r for r in found if r.strategy != "hsdp" or 1 < nodes < gpus] or found
        return {recipe: self._obstacles(recipe, base, choice.device) for recipe in found}

    def _obstacles(self, recipe: Recipe, base: Options, device: Device) -> int:
        """A ported job has none of this framework's obstacles, but DDP never has offload."""
        if any(getattr(recipe, name) == value for name, value in self._ported):
            is_whole = recipe.strategy == "ddp" and recipe.replicas(base.gpus) > 1
            return int(is_whole and recipe.offload != "none")
        return len(obstacles(self._trace, recipe, base, device))

    def _base(self, choice: Choice) -> Options:
        given = choice.what_if
        return resolve_options(self._trace, **{name: given.get(name) for name in _CONSTRAINING})

    def is_refinement(self, recipe: Recipe) -> bool:
        """True for a secondary recipe, which is skipped for a GPU that is already beaten."""
        values, job = self._values, self.job
        return (
            (not recipe.compile and any(values["compile"]))
            or recipe.compile == "reduce-overhead"
            or any(getattr(recipe, name) != getattr(job, name) for name in STEPWISE)
            or recipe.optimizer != values["optimizer"][-1]
            or recipe.tensor_parallel not in (1, job.tensor_parallel)
            or recipe.checkpointing not in (job.checkpointing, *COMMON["checkpointing"])
            or recipe.strategy not in (job.strategy, "hsdp", *COMMON["strategy"])
        )

    def _keeping_ranks(self, sizes: Sequence[int], gpus: int) -> list[int]:
        """The degrees of tensor parallelism that keep the job's ranks, or 1 on another count."""
        if gpus == self._gpus:
            return [self.job.tensor_parallel]
        return [n for n in sizes if n == 1 or gpus * self.job.tensor_parallel == n * self._gpus]

    def _batches(
        self, given: Mapping[str, Any], ranks: int, resize: bool
    ) -> Iterator[tuple[int, int]]:
        """Sizes with their accumulation: the job's global batch, or else the next larger one."""
        job, size, count = self.job, given.get("batch_size"), given.get("accumulation")
        samples = math.ceil(self.global_batch / ranks)
        if not resize:
            yield size or job.batch_size, count or job.accumulation
        elif size or not self._resizable:
            size = size or job.batch_size
            yield size, count or math.ceil(samples / size)
        elif self._keeps_batch:
            size = min(job.batch_size, samples)
            yield size, count or math.ceil(samples / size)
        elif count:
            yield math.ceil(samples / count), count
        else:
            most = samples if self._knows_memory else job.batch_size
            small = range(1, min(math.isqrt(samples), _MOST_DIVISOR) + 1)
            divisors = {d for n in small if samples % n == 0 for d in (n, samples // n)}
            last = math.inf
            for size in sorted((d for d in divisors if d <= most), reverse=True):
                if size * _BATCH_SPACING <= last or size in (1, job.batch_size):
                    yield size, samples // size
                    last = size
