"""Which offload a job can have. DeepSpeed has both kinds, and FSDP only that of the weights."""

from collections.abc import Iterator

from optracker.analysis.edits.change import Change

BACKENDS = "cuda:nccl,cpu:gloo"
"""The norm of offloaded gradients is summed on the CPUs, which NCCL cannot do."""

_ON_CPUS = (None, "loop", "foreach", "fused")


def is_unmodelled(change: Change) -> bool:
    return any("offload" in each.lower() for each in change.facts.unmodelled_settings or ())


def missing(change: Change) -> str | None:
    """Why no switch gives this job the row's offload."""
    facts, new = change.facts, change.new.offload
    if is_unmodelled(change):
        return "the job has an offload of another kind"
    if new == "none":
        return None
    if change.sharder == "deepspeed":
        is_adam = all(each.name.endswith(("Adam", "AdamW")) for each in facts.optimizers)
        return None if is_adam else "DeepSpeed would update the weights with Adam on the CPU"
    if new == "optimizer":
        return "FSDP offloads the optimizer only with the weights, and the job has no DeepSpeed"
    if facts.framework == "lightning" and change.sharder == "fsdp2":
        return "Lightning's ModelParallelStrategy moves the shards back to the GPU"
    return None


def obstacles(change: Change) -> Iterator[str]:
    new, is_new = change.new, change.differs("offload")
    if is_new or change.differs("strategy"):
        yield from _of_strategy(change)
    if (is_new or change.differs("optimizer")) and new.optimizer not in _ON_CPUS:
        yield "bitsandbytes' optimizers keep their state for the GPU"
    if is_new and new.quantize:
        yield "quantized weights are not offloaded"
    if new.compile == "reduce-overhead":
        yield "CUDA graphs capture no offload"
    if change.sharder == "deepspeed":
        return
    if new.optimizer == "fused" and not new.has_torch(2, 4):
        yield "torch has no fused optimizer for the CPU before 2.4"
    is_first = change.sharder == "fsdp1" or change.takes_fsdp1
    accumulates = new.accumulation > 1 and (is_new or change.differs("accumulation"))
    if is_first and accumulates and not change.facts.defers_reduction:
        yield "under offload, FSDP1 accumulates gradients only inside no_sync"
    if change.takes_fsdp1 and new.replicas == 1 and new.checkpointing == "none":
        yield "on one GPU, FSDP1 frees a block's weights only under checkpointing"
    if is_new and new.precision == "16-mixed" and not is_first:
        yield "a GradScaler does not unscale FSDP2's offloaded gradients"
    if new.tensor_parallel > 1 and (is_new or change.splits_layers):
        yield "offload is not known to work with tensor parallelism"


def _of_strategy(change: Change) -> Iterator[str]:
    new = change.new
    if change.sharder == "deepspeed" and new.offload == "weights":
        if new.strategy not in ("fsdp", "hsdp"):
            yield "DeepSpeed offloads the weights only in its third stage"
    elif new.strategy == "ddp" and (new.replicas > 1 or change.sharder == "deepspeed"):
        yield "DDP has no offload"
