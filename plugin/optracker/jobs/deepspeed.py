"""The reader of DeepSpeed's config, which every framework passes on in the same form."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optracker.errors import OpTrackerError
from optracker.jobs.accounting import OptionTable, is_off
from optracker.jobs.mesh import parallel, ulysses
from optracker.jobs.spec import JobSpec
from optracker.trace.facts import DeepSpeed

CONFIG = OptionTable(
    read="""
        zero_optimization bf16 bfloat16 fp16 optimizer communication_data_type data_types
        activation_checkpointing gradient_accumulation_steps pipeline expert_parallel
        sequence_parallel_size
    """,
    harmless="""
        train_batch_size train_micro_batch_size_per_gpu managed_gradient_accumulation scheduler
        gradient_clipping prescale_gradients gradient_predivide_factor gradient_allreduce_op
        zero_allow_untested_optimizer zero_force_ds_cpu_optimizer disable_allgather aio checkpoint
        steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers
        flops_profiler comms_logger tensorboard wandb comet csv_monitor disable_python_gc
        dataloader_drop_last data_parallel_size use_data_before_expert_parallelism
        seq_parallel_communication_data_type
    """,
)
ZERO = OptionTable(
    read="""
        stage offload_* cpu_offload* contiguous_gradients overlap_comm reduce_bucket_size
        sub_group_size prefetch_bucket_size max_live_parameters max_reuse_distance
        param_persistence_threshold
    """,
    harmless="""
        allgather_* reduce_scatter use_multi_rank_bucket_allreduce round_robin_gradients
        gather_*_weights_on_model_save load_from_fp32_weights elastic_checkpoint compute_grad_norm
        model_persistence_threshold module_granularity_threshold leaf_module parameter_alignment
        ignore_unused_parameters memory_efficient_linear pipeline_loading_checkpoint
        override_module_apply log_trace_cache_warnings enable_sanity_checks
    """,
    unmodelled="""
        zero_hpz_partition_size zero_quantized_weights zero_quantized_nontrainable_weights
        zero_quantized_gradients zenflow reflow legacy_stage1 use_all_reduce_for_fetch_params
        retain_gpu_grad_partition_until_step save_muon_momentum_buffer_in_memory
    """,
    defaults={"zero_hpz_partition_size": 1, "mics_shard_size": -1},
)
# The sections "bf16", "fp16", "data_types" and "activation_checkpointing".
SECTIONS = OptionTable(
    read="enabled",
    harmless="""
        auto_cast *loss_scale* initial_scale_power *hysteresis check_grad_overflow buffer_dtype
        immediate_grad_update contiguous_memory_optimization number_checkpoints profile
        synchronize_checkpoint_boundary partition_activations
    """,
    unmodelled="""
        fp16_master_weights_and_grads bf16_master_weights_and_grads bf16_optimizer_states
        grad_accum_dtype cpu_checkpointing
    """,
)
# The sections "offload_optimizer" and "offload_param".
OFFLOAD_SECTIONS = OptionTable(
    read="device ratio",
    harmless="pin_memory nvme_path buffer_* max_in_cpu pipeline_* fast_init cpuadam_cores_perc",
    unmodelled="super_offload",
)
PIPELINE = OptionTable(
    read="activation_checkpoint_interval",
    harmless="stages partition seed_layers *_partitioned use_reentrant",
)
EXPERT_PARALLEL = OptionTable(
    read="enabled autoep_size",
    harmless="preset_model *_pattern *_attr expert_w? route* score_* top_k load_balance_coeff",
    defaults={"expert_tensor_parallel_size": 1, "use_grouped_mm": True, "comm_backend": "comm"},
)

_STRATEGIES = ("ddp", "zero1", "zero2", "fsdp")
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "bfp16": "bfloat16"}
_COUNTS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_ELEMENTS = {
    "reduce_bucket_size": 5e8,
    "prefetch_bucket_size": 5e7,
    "max_live_parameters": 1e9,
    "max_reuse_distance": 1e9,
    "sub_group_size": 1e9,
    "param_persistence_threshold": 1e5,
}
# For "auto", transformers makes a bucket of the hidden size squared. This is a typical one.
_AUTO_BUCKET_ELEMENTS = 4096**2
_SMALL_WEIGHT_ELEMENTS = 1e6  # the weights up to this size are a negligible part of a large model


def from_deepspeed(config: Any, precision: str | None = None) -> JobSpec:
    """`precision` is the framework's. It counts where the config is silent or says "auto"."""
    config = loaded(config, "DeepSpeed's config")
    try:
        spec = _from_zero(config.get("zero_optimization") or {}) | CONFIG.left_of(config)
        for name in ("bf16", "bfloat16", "fp16", "data_types", "activation_checkpointing"):
            spec |= SECTIONS.left_of(config.get(name) or {})
        spec |= PIPELINE.left_of(config.get("pipeline") or {})
        if (experts := config.get("expert_parallel") or {}).get("enabled"):
            spec |= parallel("expert_parallel", int(experts.get("autoep_size", 1)))
            spec |= EXPERT_PARALLEL.left_of(experts)
        spec |= ulysses(int(config.get("sequence_parallel_size") or 1))
        kind = (config.get("optimizer") or {}).get("type", "")
        if kind.lower() in ("adam", "adamw"):
            spec |= JobSpec(what_ifs={"optimizer": "fused"})
        elif kind:
            spec |= JobSpec(unmodelled=(f"DeepSpeed's {kind} optimizer",))
        counts = {name: config[name] for name in _COUNTS if type(config.get(name)) is int}
        spec |= JobSpec(arguments=counts)
        reduce_dtype = _DTYPES.get(config.get("communication_data_type", ""))
        return spec | JobSpec(precision=_precision(config, precision), reduce_dtype=reduce_dtype)
    except (AttributeError, TypeError, ValueError, OverflowError) as error:
        raise OpTrackerError(f"DeepSpeed's config has a wrong value: {error}") from None


def loaded(config: Any, title: str) -> Mapping[str, Any]:
    """A config that is given as a mapping, as JSON text or as the path of a JSON file."""
    if isinstance(config, Mapping) or not config:
        return config or {}
    try:
        is_text = str(config).lstrip().startswith("{")
        found: Mapping[str, Any] = json.loads(config if is_text else Path(config).read_bytes())
    except (OSError, ValueError) as error:
        raise OpTrackerError(f"{title} {config} cannot be read: {error}") from None
    return found


def _precision(config: Mapping[str, Any], asked: str | None) -> str:
    """DeepSpeed casts the model to half precision, and uses no autocast."""
    sections = {"bf16": config.get("bf16") or config.get("bfloat16"), "16": config.get("fp16")}
    says = {half: (each or {}).get("enabled", "auto") for half, each in sections.items()}
    chosen = [half for half in says if not is_off(says[half])]
    chosen += [half for half in says if says[half] == "auto" and str(asked).startswith(half)]
    return f"{chosen[0]}-true" if chosen else "32-true"


def _from_zero(section: Any) -> JobSpec:
    section = {"stage": 1} if section is True else section
    zero = {name.removeprefix("stage3_"): value for name, value in section.items()}
    stage = zero.get("stage", 0)
    stage = 2 if stage == "auto" else int(stage)  # accelerate's default
    if stage not in range(len(_STRATEGIES)):
        raise ValueError(f"ZeRO has no stage {stage}.")
    unmodelled = []
    if stage == 3 and _elements(zero, "param_persistence_threshold") > _SMALL_WEIGHT_ELEMENTS:
        unmodelled.append("param_persistence_threshold")
    # A weight stays gathered if the rest of forward and backward reach it within the distance.
    kept = _elements(zero, "max_reuse_distance") // 2
    room = max(_elements(zero, "max_live_parameters") - kept, 0)
    has_bucket = zero.get("contiguous_gradients", True)
    buffers = DeepSpeed(
        bucket_elements=_elements(zero, "reduce_bucket_size") if has_bucket else 0,
        overlaps=not is_off(zero.get("overlap_comm")),
        live_elements=kept + min(_elements(zero, "prefetch_bucket_size"), room),
        sub_group_elements=_elements(zero, "sub_group_size"),
    )
    spec = JobSpec(strategy=_STRATEGIES[stage], deepspeed=buffers, unmodelled=tuple(unmodelled))
    return spec | _from_offload(zero, stage) | ZERO.left_of(zero)


def _from_offload(zero: Mapping[str, Any], stage: int) -> JobSpec:
    """Every stage of ZeRO can offload the optimizer, and only the third the weights."""
    spec, moved = JobSpec(), []
    for what, name, old_name, first_stage in (
        ("optimizer", "offload_optimizer", "cpu_offload", 1),
        ("weights", "offload_param", "cpu_offload_param", 3),
    ):
        section = zero.get(name) or {"device": "cpu" if zero.get(old_name) else None}
        if stage < first_stage or is_off(device := section.get("device")):
            continue
        moved.append(what)
        spec |= JobSpec(what_ifs={"offload": what}) | OFFLOAD_SECTIONS.left_of(section)
        if getattr(device, "value", device) == "nvme":
            spec |= JobSpec(unmodelled=("offload to NVMe (predicted as to the host's memory)",))
        if (ratio := float(section.get("ratio", 1))) < 1:
            spec |= JobSpec(unmodelled=(f"a partial offload (ratio={ratio:g})",))
    if moved == ["weights"]:
        spec |= JobSpec(unmodelled=("a partial offload (offload_param without offload_optimizer)",))
    return spec


def _elements(zero: Mapping[str, Any], name: str) -> int:
    value = zero.get(name, _ELEMENTS[name])
    if value == "auto":
        value = _AUTO_BUCKET_ELEMENTS if "bucket" in name else _ELEMENTS[name]
    if not 0 <= float(value) < 2**53:
        raise ValueError(f"{name} cannot be {value}.")
    return int(float(value))
