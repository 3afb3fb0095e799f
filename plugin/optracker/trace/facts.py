"""What a trace knows about the run besides its operations. None always means unknown."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from optracker.trace.growth import Growth
from optracker.trace.timings import OccasionalCost, Rank, StepPart


class Parameter(NamedTuple):
    name: str
    module: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool


class Optimizer(NamedTuple):
    """The flags are as the user passed them: None leaves the choice to torch."""

    name: str  # the class, with its module: "torch.optim.adamw.AdamW"
    foreach: bool | None = None
    fused: bool | None = None


class DeepSpeed(NamedTuple):
    """The sizes of DeepSpeed's buffers.

    Attributes:
        bucket_elements: Of the bucket in which gradients are reduced.
        overlaps: Whether ZeRO's first two stages fill a second bucket meanwhile.
        live_elements: Of the weights that the third stage keeps gathered or fetches ahead.
        sub_group_elements: Of the weights that the third stage updates at once.
    """

    bucket_elements: int
    overlaps: bool
    live_elements: int
    sub_group_elements: int


@dataclass(frozen=True, slots=True)
class RunFacts:
    """The hardware, software and schedule of the traced run.

    Attributes:
        hardware: What really ran the step. A dry run has "cpu".
        gpu: The name that the driver reports.
        precision: The one that was asked for, by Lightning's name.
        attention_backends: Those that torch was allowed to choose from.
        batch_size: Samples in one batch on one process.
        planned_steps: Optimizer iterations of the whole run, at `world_size`.
        steps_follow_epochs: Whether epochs set the run's length, so more GPUs mean fewer steps.
        plain_step_ms: An untracked step, with its wait for data.
        plain_steps: How many were timed. The middle half of those of one size took from
            `plain_step_low_ms` to `plain_step_high_ms`.
        step_after_tracking_ms: A plain step on a GPU, after the profiler has run.
        step_parts: The owners of the measured step's time.
        occasional_costs: Those that only some steps have, the largest over the run first.
        loader_pins_memory: Whether the training loader has `pin_memory`.
        token_share: The share of the batches' token positions that are not padding.
        trimmed_share: The share that would be left, were each batch cut to its longest sample.
        idle_checkpointed_modules: Those that have checkpointing on, and skip it in eval mode.
        ranks: What each process of the job measured.
        data_wait_ms: The loader's work in the training process itself, in a step.
        loader_workers: The processes that load batches alongside training.
        loader_ms, loader_slowest_ms: The least and the most that they can need for a step's
            batches. The two are equal if training had to wait for them.
        batches_seen: Those whose sizes gave the steps their weights.
        validation_batches_per_step: On one process, over the whole run.
        validation_follows_epochs: Whether it comes so many times an epoch, not every so many
            batches.
        what_ifs: What the job asks for and the recorded operations do not show, as keywords of
            `predict`. They stand wherever a what-if is left at None.
        traced_what_ifs: Those that the recorded operations already show, and that no pass can take
            out again. Under any parallelism among them, the trace is one GPU's part of a batch.
        sharded_modules: Those that FSDP gathers as units of their own, besides the whole model.
        checkpointed_modules, compiled_modules: Where `what_ifs` apply, if the job chose.
        gather_dtype, reduce_dtype: In which FSDP moves weights and gradients, if the job chose.
        gradient_dtype: In which whole gradients add up beside half-precision weights, as they do
            in Megatron. The master weights then belong to the optimizer's state.
        overlaps_reduction: False if gradients are reduced only when backward has ended.
        fp8_library: "transformer_engine", if fp8 is not torchao's.
        stages_per_rank: Those of an interleaved pipeline schedule.
        balanced_routing: Whether each expert is forced to get as many tokens as the others.
        upcasts_weights: Whether the framework turns trainable weights into fp32 when it shards
            them under mixed precision, as accelerate does.
        defers_reduction: Whether all batches of a step but the last run under `no_sync`.
        gradient_as_bucket_view: Whether DDP keeps the gradients in its buckets.
        deepspeed: Its buffers, if DeepSpeed runs the job.
        unmodelled_settings: Those of the job that no prediction can follow.
        peak_allocated_bytes: Measured on the GPU, by its allocator.
        graphed_reserved_bytes: If the step replayed CUDA graphs, whose tensors no storage shows:
            all that the allocator had reserved, with the graphs' pools.
        growth: What builds up from step to step.
        gpu_properties: What a profile says of its GPU, by the profiler's own keys.
        accelerator: torch's name for "other" hardware, such as "mps".
        coarse_dataflow: Whether the trace tells what each autograd node read, but not which of
            the node's operators did.
        framework: What sets the job up: "lightning", "fabric", "transformers" (its Trainer),
            "accelerate", or "torch" for none of them.
        fsdp_version: 1 or 2, if the job shards with FSDP.
        transformers_models: The modules that are models of transformers, which have switches of
            their own.
        embedding_modules: Their input and output embeddings, unless those share their weight.
        arguments: Those of the framework's arguments that a plan must mind, by their own names.
        sites: The "file:line" of each part of the script that a plan may change, by its role.
        names: What the script calls its model, its optimizer and the like, by the same roles.
    """

    origin: Literal["live", "dry", "imported"] = "live"
    hardware: Literal["cpu", "cuda", "rocm", "other"] = "cpu"
    gpu: str | None = None
    model: str | None = None
    torch_version: str | None = None
    precision: str | None = None
    matmul_tf32: bool | None = None
    cudnn_tf32: bool | None = None
    cudnn_benchmark: bool | None = None
    attention_backends: tuple[str, ...] | None = None
    optimizers: tuple[Optimizer, ...] = ()
    batch_size: int | None = None
    accumulation: int | None = None
    world_size: int | None = None
    nodes: int | None = None
    strategy: str | None = None
    planned_steps: int | None = None
    steps_follow_epochs: bool | None = None
    plain_step_ms: float | None = None
    data_wait_ms: float | None = None
    what_ifs: Mapping[str, str | bool | int] | None = field(default=None, hash=False)
    sharded_modules: tuple[str, ...] | None = None
    checkpointed_modules: tuple[str, ...] | None = None
    compiled_modules: tuple[str, ...] | None = None
    gather_dtype: str | None = None
    reduce_dtype: str | None = None
    unmodelled_settings: tuple[str, ...] | None = None
    peak_allocated_bytes: int | None = None
    gpu_properties: Mapping[str, float] | None = field(default=None, hash=False)
    accelerator: str | None = None
    loader_workers: int | None = None
    loader_ms: float | None = None
    loader_slowest_ms: float | None = None
    batches_seen: int | None = None
    validation_batches_per_step: float | None = None
    validation_follows_epochs: bool | None = None
    coarse_dataflow: bool | None = None
    upcasts_weights: bool | None = None
    defers_reduction: bool | None = None
    gradient_as_bucket_view: bool | None = None
    deepspeed: DeepSpeed | None = None
    framework: str | None = None
    fsdp_version: int | None = None
    transformers_models: tuple[str, ...] | None = None
    embedding_modules: tuple[str, ...] | None = None
    arguments: Mapping[str, str | bool | int] | None = field(default=None, hash=False)
    sites: Mapping[str, str] | None = field(default=None, hash=False)
    names: Mapping[str, str] | None = field(default=None, hash=False)
    plain_steps: int | None = None
    plain_step_low_ms: float | None = None
    plain_step_high_ms: float | None = None
    step_after_tracking_ms: float | None = None
    step_parts: tuple[StepPart, ...] | None = None
    occasional_costs: tuple[OccasionalCost, ...] | None = None
    ranks: tuple[Rank, ...] | None = None
    loader_pins_memory: bool | None = None
    token_share: float | None = None
    trimmed_share: float | None = None
    idle_checkpointed_modules: tuple[str, ...] | None = None
    growth: tuple[Growth, ...] | None = None
    graphed_reserved_bytes: int | None = None
    gradient_dtype: str | None = None
    overlaps_reduction: bool | None = None
    fp8_library: str | None = None
    stages_per_rank: int | None = None
    balanced_routing: bool | None = None
    traced_what_ifs: Mapping[str, str | bool | int] | None = field(default=None, hash=False)
