"""The difference between the job and a row of its plan, as the writers ask about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from optracker.analysis.edits.sheet import Sheet
from optracker.parsing import PRECISIONS
from optracker.prediction.graph.blocks import blocks_of
from optracker.prediction.options import Options
from optracker.prediction.pipeline import folded_graphs
from optracker.trace import RunFacts, Trace
from optracker.trace.caching import computed_once

NEEDS_GPU = "it needs a GPU"
BY_VERSION = "its form depends on the version"
LIGHTNING = ("lightning", "fabric")
_SHARDING_SITES = {"launch_config", "strategy", "fully_shard"}
FSDP1_NAMES = {
    "ddp": "NO_SHARD",
    "zero2": "SHARD_GRAD_OP",
    "fsdp": "FULL_SHARD",
    "hsdp": "HYBRID_SHARD",
}


@dataclass(frozen=True)
class Change:
    """The job's options, and the row's.

    Attributes:
        steps: The run's length, if the script must be told it anew.
    """

    trace: Trace
    job: Options
    new: Options
    steps: int | None = None

    @cached_property
    def sheet(self) -> Sheet:
        return Sheet(self.sites, self.names)

    @property
    def facts(self) -> RunFacts:
        return self.trace.facts

    @property
    def sites(self) -> Mapping[str, str]:
        return self.facts.sites or {}

    @property
    def names(self) -> Mapping[str, str]:
        return self.facts.names or {}

    @property
    def arguments(self) -> Mapping[str, Any]:
        return self.facts.arguments or {}

    def differs(self, name: str) -> bool:
        return bool(getattr(self.new, name) != getattr(self.job, name))

    def values(self, name: str) -> tuple[Any, Any]:
        """The new value of an option, and the old."""
        return getattr(self.new, name), getattr(self.job, name)

    @property
    def sharder(self) -> str | None:
        """The library that shards the job already: "deepspeed", "fsdp1" or "fsdp2"."""
        if self.facts.deepspeed:
            return "deepspeed"
        return f"fsdp{self.facts.fsdp_version}" if self.facts.fsdp_version else None

    @property
    def is_hugging_face(self) -> bool:
        return self.facts.framework in ("transformers", "accelerate")

    @property
    def has_own_layout(self) -> bool:
        """Whether code of the script's own gives its GPUs stages, experts or parts of sequences."""
        job = self.job
        has_experts = job.expert_parallel > 1 and self.facts.framework != "transformers"
        has_parts = job.context_parallel > 1 and not self.is_hugging_face
        return job.pipeline_parallel > 1 or has_experts or has_parts

    @property
    def is_loaded_in_shards(self) -> bool:
        """Whether the Trainer's model has a `DistributedConfig`, as no other setting shards it."""
        if self.facts.framework != "transformers" or self.job.expert_parallel > 1:
            return self.facts.framework == "transformers"
        has_other = self.arguments.get("fsdp") or self.sites.keys() & _SHARDING_SITES
        return self.sharder == "fsdp2" and self.facts.origin == "dry" and not has_other

    @property
    def shards(self) -> bool:
        """Offload needs FSDP or DeepSpeed, also on one GPU."""
        return self.new.is_sharded or self.new.offload != "none"

    @property
    def splits_layers(self) -> bool:
        return self.new.tensor_parallel > 1 and self.job.tensor_parallel == 1

    @property
    def can_split_layers(self) -> bool:
        is_ours = self.facts.framework in (*LIGHTNING, "torch") and self.sharder is None
        return is_ours and self.new.precision != "16-mixed"

    @property
    def starts_sharding(self) -> bool:
        return self.sharder is None and (self.shards or self.splits_layers)

    @property
    def takes_fsdp1(self) -> bool:
        """Lightning's strategy for FSDP2 refuses fp16, and its Trainer undoes an offload."""
        new, framework = self.new, self.facts.framework
        offloads = framework == "lightning" and new.offload != "none"
        is_fp16 = framework in LIGHTNING and new.precision == "16-mixed"
        return self.starts_sharding and (is_fp16 or offloads)

    @property
    def block_classes(self) -> list[str]:
        return _block_classes(self.trace)

    @property
    def starts_spreading(self) -> bool:
        return self.new.replicas > 1 and self.job.replicas == 1

    @property
    def autocast_dtype(self) -> str | None:
        return PRECISIONS[self.new.precision][1]

    @property
    def untested_precision(self) -> str:
        """A CPU trains in bf16 as a GPU does. The other precisions also ask more of the script."""
        is_plain = self.values("precision") == ("bf16-mixed", "32-true") and not self.sharder
        return "" if is_plain else "the script's own dtypes must follow"

    @property
    def clips(self) -> bool:
        return "gradient_clip_val" in self.arguments or _takes_norms(self.trace)

    @property
    def leaves_weights_unused(self) -> bool:
        """Whether a backward pass leaves a trained weight without a gradient, which DDP refuses."""
        return len(self.facts.optimizers) > 1 or _lacks_gradients(self.trace)


@computed_once
def _block_classes(trace: Trace) -> list[str]:
    return sorted(set(filter(None, map(trace.modules.get, blocks_of(trace.parameters)))))


@computed_once
def _takes_norms(trace: Trace) -> bool:
    norms = ("aten::_foreach_norm", "aten::linalg_vector_norm")
    return any(op.name in norms and op.module is None for op in trace.records[0].operations)


@computed_once
def _lacks_gradients(trace: Trace) -> bool:
    values = folded_graphs(trace)[0].values
    weights, gradients = (
        {value.parameter for value in values if value.role == role and value.parameter is not None}
        for role in ("parameter", "gradient")
    )
    return bool(gradients) and any(trace.parameters[at].trainable for at in weights - gradients)
