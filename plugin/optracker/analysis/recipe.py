"""The what-ifs that a search sets, as one value."""

from typing import Any, NamedTuple

from optracker.prediction.features import FEATURES
from optracker.prediction.options import Options
from optracker.prediction.resolving import resolve_options
from optracker.trace import Trace
from optracker.what_ifs import MODEL_PARALLEL

DEGREES = (*MODEL_PARALLEL, "expert_parallel")
MOVES = {(name, move.value): move for name in FEATURES for move in FEATURES[name].moves}


class Recipe(NamedTuple):
    """The what-ifs that a search sets. `batch_size` is 1 where the trace does not tell it."""

    compile: bool | str
    optimizer: str | None
    tensor_parallel: int
    checkpointing: str
    batch_size: int
    accumulation: int
    strategy: str
    sequence_parallel: bool = True
    fused_kernels: bool | str = False
    offload: str = "none"
    context_parallel: int = 1
    expert_parallel: int = 1
    pipeline_parallel: int = 1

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
        changes.pop("sequence_parallel", None)
        if self.replicas(gpus) == 1:
            changes.pop("strategy", None)
        for name in (name for name in DEGREES if getattr(self, name) == 1):
            changes.pop(name, None)
        return sum(MOVES[each].effort if each in MOVES else 1 for each in changes.items())

    def global_batch(self, gpus: int) -> int:
        return self.batch_size * self.accumulation * self.ranks(gpus)

    @property
    def gpus_per_rank(self) -> int:
        return self.tensor_parallel * self.context_parallel * self.pipeline_parallel

    def ranks(self, gpus: int) -> int:
        return max(gpus // self.gpus_per_rank, 1)

    def replicas(self, gpus: int) -> int:
        return self.ranks(gpus) * self.context_parallel


def described(recipe: Recipe, job: Recipe, gpus: int, sized: bool) -> list[str]:
    """What differs from the job, and the strategy. `sized`: the batch size is known."""
    changes, words = recipe.changes(job), []
    if recipe.replicas(gpus) > 1:
        words.append(FEATURES["strategy"].label(recipe.strategy))
    degrees = ((name, getattr(recipe, name)) for name in DEGREES)
    words += [FEATURES[name].label(degree) for name, degree in degrees if degree > 1]
    if changes.keys() & {"batch_size", "accumulation"}:
        cycle = f" x {recipe.accumulation}" if recipe.accumulation > 1 or not sized else ""
        words.append(f"batch {recipe.batch_size if sized else 'as traced'}{cycle}")
    others = ("checkpointing", "fused_kernels", "compile", "optimizer", "offload")
    return words + [FEATURES[name].label(changes[name]) for name in others if name in changes]
