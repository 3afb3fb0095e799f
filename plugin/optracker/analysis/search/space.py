"""The recipes that a search may try. None of them changes the step's arithmetic."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from optracker.devices import Device
from optracker.prediction.options import Options, resolve_options
from optracker.trace import Trace

Alternatives = Mapping[str, Sequence[Any]]

EVERYTHING: Alternatives = {
    "compile": (True, "reduce-overhead"),
    "optimizer": ("fused",),
    "tensor_parallel": (1, 2, 4, 8),
    "checkpointing": ("none", "selective", "full"),
    "strategy": ("ddp", "zero2", "fsdp", "hsdp"),
}
COMMON: Alternatives = {
    "compile": (True,),
    "optimizer": ("fused",),
    "checkpointing": ("none", "full"),
    "strategy": ("ddp", "fsdp"),
}

RECOMPUTED = {"none": 0, "selective": 1, "full": 2}

# A change counts as 1, but for those that take more than a line to make or that often break.
_EFFORTS = {("compile", "reduce-overhead"): 2, ("checkpointing", "selective"): 2}
_TENSOR_PARALLEL_EFFORT = 4
_FUSABLE = {"Adam", "AdamW", "SGD"}
_MOST_DIVISOR = 4096
# Each recipe costs a pass over all operations, so a larger trace gets fewer.
_FINE_BATCHES_UP_TO = 5_000
_EVERYTHING_UP_TO = 12_000
_STRATEGIES = {"zero1": "ZeRO-1", "zero2": "ZeRO-2"}
_COMPILES = {False: "no compile", True: "compile", "reduce-overhead": "compile with CUDA graphs"}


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
        return cls.of(resolve_options(trace, strategy=trace.facts.strategy))

    def changes(self, job: "Recipe") -> dict[str, Any]:
        pairs = zip(self._fields, self, job, strict=True)
        return {name: value for name, value, own in pairs if value != own}

    def effort(self, job: "Recipe", gpus: int) -> int:
        """How much the user must change. The accumulation goes with the batch size."""
        changes = self.changes(job)
        changes.pop("accumulation", None)
        if gpus == self.tensor_parallel:
            changes.pop("strategy", None)
        if changes.pop("tensor_parallel", 1) > 1:
            return _TENSOR_PARALLEL_EFFORT + sum(_EFFORTS.get(c, 1) for c in changes.items())
        return sum(_EFFORTS.get(change, 1) for change in changes.items())

    def global_batch(self, gpus: int) -> int:
        return self.batch_size * self.accumulation * max(gpus // self.tensor_parallel, 1)


def described(recipe: Recipe, job: Recipe, gpus: int, sized: bool) -> list[str]:
    """What differs from the job, and the strategy. `sized`: the batch size is known."""
    changes, words = recipe.changes(job), []
    if gpus > recipe.tensor_parallel:
        words.append(_STRATEGIES.get(recipe.strategy, recipe.strategy.upper()))
    if recipe.tensor_parallel > 1:
        words.append(f"tensor parallel {recipe.tensor_parallel}")
    if changes.keys() & {"batch_size", "accumulation"}:
        cycle = f" x {recipe.accumulation}" if recipe.accumulation > 1 or not sized else ""
        words.append(f"batch {recipe.batch_size if sized else 'as traced'}{cycle}")
    if "checkpointing" in changes:
        words.append(f"{recipe.checkpointing.replace('none', 'no')} checkpointing")
    if "compile" in changes:
        words.append(_COMPILES[recipe.compile])
    if "optimizer" in changes:
        words.append(f"{recipe.optimizer} optimizer")
    return words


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
        operations = sum(len(step.operations) for step in trace.records)
        self._batch_spacing = 1.5 if operations <= _FINE_BATCHES_UP_TO else 4
        self.is_cut = alternatives is EVERYTHING and operations > _EVERYTHING_UP_TO
        alternatives = COMMON if self.is_cut else alternatives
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
        optimizers = {each.name.rpartition(".")[2] for each in trace.facts.optimizers}
        if not optimizers or optimizers - _FUSABLE or job.optimizer == "8bit":
            self._values["optimizer"] = [job.optimizer]
        if not self._knows_memory:
            self._values["checkpointing"] = [job.checkpointing]

    def recipes(self, given: Mapping[str, Any], linked: bool, resize: bool = True) -> list[Recipe]:
        """All that agree with what is `given`.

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
        for compiled, optimizer, sharing, checkpointing, strategy in product(*values.values()):
            ranks = max(gpus // sharing, 1)
            strategy = "ddp" if ranks == 1 and "strategy" not in given else strategy
            for batch in self._batches(given, ranks, resize):
                found.append(Recipe(compiled, optimizer, sharing, checkpointing, *batch, strategy))
        found = list(dict.fromkeys(found))
        return [recipe for recipe in found if _is_practical(recipe, gpus, nodes)] or found

    def is_fine(self, recipe: Recipe) -> bool:
        """Whether it only refines the recipes that matter most, with all speed-ups switched on."""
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
                if size * self._batch_spacing <= last or size in (1, job.batch_size):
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
