"""The one description of a job."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from optracker.trace.facts import DeepSpeed
from optracker.what_ifs import MODEL_PARALLEL, gpus_per_rank

OFFLOAD = "offload to the CPU"
_PARALLEL = (*MODEL_PARALLEL, "expert_parallel")


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What one source says about a job. None means that the source does not say.

    `a | b` takes what `b` says over what `a` says, and keeps the unmodelled settings of both.
    The fields that are not described here mean what they do in `RunFacts`.

    Attributes:
        tensor_parallel: The GPUs that share each layer.
        what_ifs: The rest of the job's recipe, as keywords of `predict`.
        unmodelled: The settings that no prediction can follow.
    """

    framework: str | None = None
    world_size: int | None = None
    nodes: int | None = None
    tensor_parallel: int | None = None
    strategy: str | None = None
    precision: str | None = None
    gather_dtype: str | None = None
    reduce_dtype: str | None = None
    gradient_dtype: str | None = None
    overlaps_reduction: bool | None = None
    fp8_library: str | None = None
    stages_per_rank: int | None = None
    balanced_routing: bool | None = None
    upcasts_weights: bool | None = None
    defers_reduction: bool | None = None
    gradient_as_bucket_view: bool | None = None
    deepspeed: DeepSpeed | None = None
    fsdp_version: int | None = None
    transformers_models: tuple[str, ...] | None = None
    embedding_modules: tuple[str, ...] | None = None
    sharded_modules: tuple[str, ...] | None = None
    checkpointed_modules: tuple[str, ...] | None = None
    idle_checkpointed_modules: tuple[str, ...] | None = None
    compiled_modules: tuple[str, ...] | None = None
    planned_steps: int | None = None
    steps_follow_epochs: bool | None = None
    what_ifs: Mapping[str, Any] = field(default_factory=dict)
    traced_what_ifs: Mapping[str, Any] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    sites: Mapping[str, str] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)
    unmodelled: tuple[str, ...] = ()

    def __or__(self, other: "JobSpec") -> "JobSpec":
        merged = self._said() | other._said()
        for name in ("what_ifs", "traced_what_ifs", "arguments", "sites", "names"):
            merged[name] = {**getattr(self, name), **getattr(other, name)}
        merged["unmodelled"] = tuple(dict.fromkeys(self.unmodelled + other.unmodelled))
        return JobSpec(**merged)

    @property
    def gpus_per_rank(self) -> int:
        """The GPUs that work on one batch together."""
        tensor = {"tensor_parallel": self.tensor_parallel} if self.tensor_parallel else {}
        return gpus_per_rank({**self.what_ifs, **self.traced_what_ifs, **tensor})

    def facts(self, is_dry: bool, on_gpu: bool = False) -> dict[str, Any]:
        """Keywords of `RunFacts`.

        A live run's operations show its recipe. A dry run traces the plain model on one rank, so
        its facts must hold the recipe for `predict` to apply.
        """
        facts: dict[str, Any] = {"world_size": 1, "nodes": 1} | self._said()
        asked, traced = dict(facts.pop("what_ifs")), dict(facts.pop("traced_what_ifs"))
        unmodelled = facts.pop("unmodelled")
        if (degree := facts.pop("tensor_parallel", 1)) > 1:
            asked["tensor_parallel"] = degree
        if not is_dry:
            traced |= {name: asked[name] for name in _PARALLEL if name in asked}
            unmodelled += tuple(named(name, traced[name]) for name in _PARALLEL if name in traced)
            # On a CPU, FSDP has nothing to copy, and its operations show no offload.
            asked = {"offload": asked["offload"]} if "offload" in asked else {}
            if asked and (on_gpu or self.deepspeed):
                traced, unmodelled = traced | asked, (*unmodelled, OFFLOAD)
        asked = {name: value for name, value in asked.items() if name not in traced}
        if facts["world_size"] > 1:
            facts.setdefault("strategy", "ddp")
        facts |= {name: facts[name] or None for name in ("arguments", "sites", "names")}
        return facts | {
            "what_ifs": asked or None,
            "traced_what_ifs": traced or None,
            "unmodelled_settings": unmodelled or None,
        }

    def _said(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if value is not None}


def named(what_if: str, gpus: int) -> str:
    """The words for one kind of parallelism."""
    return f"{what_if.replace('_', ' ')}ism over {gpus} GPUs"


def run_length(
    *, max_steps: float, max_epochs: float, batches_per_epoch: float, accumulation: int
) -> JobSpec:
    """The length of a run that ends at the first of two limits. Infinity stands for none.

    Args:
        batches_per_epoch: On one rank.
    """
    by_epochs = math.inf
    if math.isfinite(max_epochs) and math.isfinite(batches_per_epoch):
        by_epochs = max_epochs * math.ceil(batches_per_epoch / accumulation)
    if math.isinf(steps := min(max_steps, by_epochs)):
        return JobSpec()
    return JobSpec(planned_steps=math.ceil(steps), steps_follow_epochs=by_epochs <= max_steps)


def is_kind(value: object, *class_names: str) -> bool:
    """Whether a value is of one of these classes, whose library may not be installed."""
    return any(kind.__name__ in class_names for kind in type(value).__mro__)
