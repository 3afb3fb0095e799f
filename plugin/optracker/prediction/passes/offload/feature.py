"""Which library offloads a job, what it refuses, and how a trace shows that it did."""

from collections import Counter
from typing import Any

from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.options import Options
from optracker.prediction.passes.offload.paging import page_state
from optracker.prediction.passes.offload.rewrite import offload
from optracker.prediction.passes.offload.state import Library, Offloading, count_recorded
from optracker.prediction.passes.parallel.layout import ZERO_STAGES, adds_deepspeed, gather_dtype
from optracker.prediction.result import Prediction
from optracker.trace import RunFacts, Trace
from optracker.trace.caching import computed_once

_FSDP = "CPUOffloadPolicy() for fully_shard, or cpu_offload=True for FSDP1"
_INSTRUCTIONS = {
    "none": "Remove DeepSpeed's offload_optimizer and offload_param, or FSDP's CPU offload.",
    "optimizer": 'Use DeepSpeed with "offload_optimizer": {"device": "cpu"} and DeepSpeedCPUAdam.',
    "weights": f"Use DeepSpeed's third stage with offload_optimizer and offload_param, {_FSDP}.",
}


class Offload(Feature):
    name = "offload"
    needs = "storages"
    reorders = True
    moves = (
        Move("none", "no offload"),
        Move("optimizer", "optimizer offloaded", "common", effort=2, frees_memory=True),
        Move("weights", "weights offloaded", "common", effort=2, frees_memory=True),
    )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        return {self.name: _recorded(trace)}

    def can_change(self, trace: Trace) -> bool:
        is_plain = _recorded(trace) == "none" and not _ran_under_deepspeed(trace.facts)
        return super().can_change(trace) and is_plain

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        if refusal := _refusal(trace, options, recorded):
            raise OpTrackerError(f"offload={options.offload} {refusal}")

    def apply(self, step: Rewrite) -> None:
        options = step.options
        if step.recorded.offload != "none":
            step.apply(count_recorded, _bytes_on_host(step.trace).total())
        elif options.offload != "none":
            step.apply(offload, _offloading(step))
        elif options.optimizer in ("paged", "paged_8bit"):
            step.apply(page_state, options.gpus_per_node)

    def phrase(self, options: Options) -> str | None:
        return None if options.offload == "none" else self.label(options.offload)

    def instruction(self, value: str) -> str:
        return _INSTRUCTIONS[value]

    def applies(self, move: Move, trace: Trace, step: Prediction) -> bool:
        return self.can_change(trace) and super().applies(move, trace, step)


def library_of(facts: RunFacts, options: Options) -> Library:
    """FSDP has no switch for the optimizer alone. That is always DeepSpeed's."""
    if facts.deepspeed or options.offload == "optimizer":
        return "deepspeed"
    takes_first = has_only_fsdp1(facts) and options.is_sharded
    return "fsdp1" if facts.fsdp_version == 1 or takes_first else "fsdp2"


def has_only_fsdp1(facts: RunFacts) -> bool:
    """Whether it is a script with Lightning's Trainer, which cannot offload with FSDP2."""
    return facts.framework == "lightning" and bool(facts.sites) and not facts.fsdp_version


def _offloading(step: Rewrite) -> Offloading:
    options, facts = step.options, step.trace.facts
    stage = ZERO_STAGES.get(options.strategy, 2)
    library = library_of(facts, options)
    if options.pipeline_parallel > 1:  # Weights and gradients stay whole between micro-batches.
        stage = 1
    elif options.offload == "weights" and not options.is_sharded:
        # On one GPU, FSDP1 cannot free the weights that autograd has saved.
        stage = 2 if library == "fsdp1" and options.checkpointing == "none" else 3
    return Offloading(
        library=library,
        weights=options.offload == "weights",
        stage=stage,
        shards=options.mesh.shard,
        ranks=options.gpus_per_node,
        batches=options.accumulation,
        dtype=gather_dtype(step),
        has_masters=adds_deepspeed(step.trace),
        defers=bool(facts.defers_reduction and options.is_sharded and library != "deepspeed"),
    )


def _refusal(trace: Trace, options: Options, recorded: Options) -> str | None:
    facts, strategy = trace.facts, options.strategy
    if recorded.offload != "none":
        return (
            f"cannot be told from a step that ran with offload={recorded.offload}, since its "
            "copies and its update are in the trace. A dry run of the job can."
        )
    if _ran_under_deepspeed(facts):
        return "cannot tell DeepSpeed's buffers apart in a live trace. A dry run of the job can."
    if options.offload == "optimizer" and not facts.optimizers:
        return "needs a step that updates the weights. For inference, use offload=weights."
    if "8bit" in (options.optimizer or ""):
        return (
            f"updates the weights on the CPU, and optimizer={options.optimizer} is for a GPU. "
            "Set optimizer=fused, or offload=none."
        )
    if options.replicas == 1 and not facts.deepspeed:
        return None
    if options.offload == "optimizer" and strategy == "ddp":
        return "is DeepSpeed's, and needs a stage of ZeRO. Set strategy to zero1, zero2 or fsdp."
    if options.offload == "weights" and facts.deepspeed and ZERO_STAGES.get(strategy) != 3:
        return "needs DeepSpeed's third stage. Set strategy=fsdp, or offload=optimizer."
    if options.offload == "weights" and strategy in ("ddp", "zero1"):
        return f"needs sharded weights, which strategy={strategy} lacks. Set strategy=fsdp."
    return None


def _ran_under_deepspeed(facts: RunFacts) -> bool:
    return bool(facts.deepspeed) and facts.origin != "dry"


@computed_once
def _recorded(trace: Trace) -> str:
    """What the job says that its operations show, or else where a GPU's trace has the state."""
    if said := (trace.facts.traced_what_ifs or {}).get("offload"):
        return str(said)
    # Paged state looks like the host's.
    if not trace.ran_on_gpu or any(".Paged" in each.name for each in trace.facts.optimizers):
        return "none"
    on_host, on_gpu = _bytes_on_host(trace), Counter[str]()
    for storage in trace.records[0].storages:
        on_gpu[storage.role] += storage.size_bytes * (storage.device != "cpu")
    if on_host["optimizer_state"] <= on_gpu["optimizer_state"] + on_gpu["parameter"] / 1000:
        return "none"
    return "optimizer" if on_gpu["parameter"] else "weights"


@computed_once
def _bytes_on_host(trace: Trace) -> Counter[str]:
    sizes = Counter[str]()
    for storage in trace.records[0].storages:
        if storage.device == "cpu" and storage.role in ("parameter", "gradient", "optimizer_state"):
            sizes[storage.role] += storage.size_bytes
    return sizes
