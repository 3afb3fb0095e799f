"""The recipes that a search may try. None of them changes the step's arithmetic."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from optracker.devices import Device
from optracker.prediction.features import FEATURES
from optracker.prediction.options import Options
from optracker.prediction.resolving import resolve_options
from optracker.trace import Trace

Alternatives = Mapping[str, Sequence[Any]]


def _searched(*depths: str) -> Alternatives:
    values = {
        name: [move.value for move in feature.moves if move.search in depths]
        for name, feature in FEATURES.items()
    }
    return {name: each for name, each in values.items() if each}


COMMON, EVERYTHING = _searched("common"), _searched("common", "thorough")

RECOMPUTED = {"none": 0, "selective": 1, "full": 2}

_MOVES = {(name, move.value): move for name in FEATURES for move in FEATURES[name].moves}
_MOST_DIVISOR = 4096
_BATCH_SPACING = 1.5  # the least ratio between two batch sizes that are tried


class Choice(NamedTuple):
    """A GPU, and the what-ifs that are settled: `gpus`, `nodes` and those that the user gave."""

    device: Device
    what_if: dict[str, Any]
    usd_per_hour: float | None = None


class Recipe(NamedTuple):
    """The what-ifs that a search sets. `batch_size` is 1 where the trace does not tell it."""

    compile: bool | str
    optimizer: str | None
    tensor_parallel: int
    checkpointing: str
    batch_size: int
    accumulation: int
    strategy: str

    @classmethod
    def of(cls, options: Options) -> "Recipe":
        recipe = cls(*(getattr(options, name) for name in cls._fields))
        return recipe._replace(batch_size=options.batch_size or 1)

    @classmethod
    def of_job(cls, trace: Trace) -> "Recipe":
        return cls.of(resolve_options(trace))

    def changes(self, job: "Recipe") -> dict[str, Any]:
        pairs = zip(self._fields, self, job, strict=True)
        return {name: value for name, value, own in pairs if value != own}

    def effort(self, job: "Recipe", gpus: int) -> int:
        """How much the user must change. The accumulation goes with the batch size."""
        changes = self.changes(job)
        changes.pop("accumulation", None)
        if gpus == self.tensor_parallel:
            changes.pop("strategy", None)
        if self.tensor_parallel == 1:
            changes.pop("tensor_parallel", None)
        return sum(_MOVES[each].effort if each in _MOVES else 1 for each in changes.items())

    def global_batch(self, gpus: int) -> int:
        return self.batch_size * self.accumulation * max(gpus // self.tensor_parallel, 1)


def described(recipe: Recipe, job: Recipe, gpus: int, sized: bool) -> list[str]:
    """What differs from the job, and the strategy. `sized`: the batch size is known."""
    changes, words = recipe.changes(job), []
    if gpus > recipe.tensor_parallel:
        words.append(FEATURES["strategy"].label(recipe.strategy))
    if recipe.tensor_parallel > 1:
        words.append(FEATURES["tensor_parallel"].label(recipe.tensor_parallel))
    if changes.keys() & {"batch_size", "accumulation"}:
        cycle = f" x {recipe.accumulation}" if recipe.accumulation > 1 or not sized else ""
        words.append(f"batch {recipe.batch_size if sized else 'as traced'}{cycle}")
    others = ("checkpointing", "compile", "optimizer")
    return words + [FEATURES[name].label(changes[name]) for name in others if name in changes]


class Space:
    """What could be changed about a `job` on so many `gpus`, by default the one that was traced."""

    def __init__(
        self,
        trace: Trace,
        alternatives: Alternatives = EVERYTHING,
        job: Recipe | None = None,
        gpus: int | None = None,
    ) -> None:
        self.why_not_resized: str | None = None  # the walk finds out
        self.traced = Recipe.of_job(trace)
        self.job = job = job or self.traced
        self.global_batch = job.global_batch(gpus or trace.facts.world_size or 1)
        has_inputs = any(each.role == "input" for step in trace.records for each in step.storages)
        self._resizable = bool(trace.facts.batch_size) and has_inputs
        self._knows_memory = all(step.storages for step in trace.records)
        self._values = {
            name: list(dict.fromkeys([getattr(job, name), *alternatives.get(name, ())]))
            for name in EVERYTHING
        }
        for name in self._values:
            own = _MOVES.get((name, getattr(job, name)))
            if (own and own.changes_arithmetic) or not FEATURES[name].can_change(trace):
                self._values[name] = [getattr(job, name)]

    def recipes(self, given: Mapping[str, Any], linked: bool, resize: bool = True) -> list[Recipe]:
        """The recipes that agree with the what-ifs in `given`.

        Args:
            linked: Whether the GPUs have a link that is fast enough for tensor parallelism.
            resize: Whether the batch may change, so as to keep the global batch.
        """
        values = {name: [given[name]] if name in given else v for name, v in self._values.items()}
        gpus, nodes = given["gpus"], given["nodes"]
        if "tensor_parallel" not in given:
            sizes = (n for n in values["tensor_parallel"] if gpus % (nodes * n) == 0 and linked)
            values["tensor_parallel"] = sorted({1, *sizes})
        found = []
        for combination in product(*values.values()):
            chosen = dict(zip(values, combination, strict=True))
            ranks = max(gpus // chosen["tensor_parallel"], 1)
            if ranks == 1 and "strategy" not in given:
                chosen["strategy"] = "ddp"
            for size, count in self._batches(given, ranks, resize):
                found.append(Recipe(**chosen, batch_size=size, accumulation=count))
        found = list(dict.fromkeys(found))
        return [recipe for recipe in found if _is_practical(recipe, gpus, nodes)] or found

    def is_refinement(self, recipe: Recipe) -> bool:
        """True for a secondary recipe, which is skipped for a GPU that is already beaten."""
        values, job = self._values, self.job
        return (
            (recipe.compile is not True and True in values["compile"])
            or recipe.optimizer != values["optimizer"][-1]
            or recipe.tensor_parallel not in (1, job.tensor_parallel)
            or recipe.checkpointing not in (job.checkpointing, *COMMON["checkpointing"])
            or recipe.strategy not in (job.strategy, "hsdp", *COMMON["strategy"])
        )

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


def _is_practical(recipe: Recipe, gpus: int, nodes: int) -> bool:
    """Whether Lightning can run it, and it differs from a simpler one."""
    if recipe.compile == "reduce-overhead" and (
        recipe.accumulation > 1 or recipe.strategy != "ddp" or recipe.tensor_parallel > 1
    ):
        return False
    if 1 < recipe.tensor_parallel < gpus:  # ModelParallelStrategy shards what remains
        return recipe.strategy == "fsdp"
    if recipe.strategy == "zero1":  # which takes DeepSpeed
        return not recipe.compile
    return recipe.strategy != "hsdp" or 1 < nodes < gpus
