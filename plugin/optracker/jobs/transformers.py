"""The reader of the Hugging Face Trainer. Its precision and compiling go through accelerate."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from optracker.jobs.accelerate import from_fsdp_plugin
from optracker.jobs.accounting import OptionTable, is_off
from optracker.jobs.deepspeed import from_deepspeed, loaded
from optracker.jobs.mesh import parallel
from optracker.jobs.spec import JobSpec, is_kind, run_length

# The lists also hold the options of version 4.
TRAINING_ARGUMENTS = OptionTable(
    read="""
        num_train_epochs max_steps gradient_accumulation_steps bf16 fp16 tf32 torch_compile*
        fsdp fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap deepspeed
        accelerator_config parallelism_config use_liger_kernel liger_kernel_config
    """,
    harmless="""
        per_*_batch_size optim optim_args optim_target_modules adafactor max_grad_norm use_cache
        *_checkpointing *_checkpointing_kwargs label_smoothing_factor neftune_noise_alpha debug
        full_determinism average_tokens_across_devices dataloader_* label_names
        remove_unused_columns train_sampling_strategy group_by_length length_column_name
        learning_rate lr_scheduler_* warmup_* weight_decay adam_* seed data_seed past_index
        eval_* evaluation_strategy *_full_eval prediction_loss_only batch_eval_metrics include_*
        metric_for_best_model greater_is_better load_best_model_at_end do_* use_legacy_*
        output_dir overwrite_output_dir save_* enable_jit_checkpoint resume_from_checkpoint
        ignore_data_skip restore_callback_states_from_checkpoint push_to_hub* hub_* log_* logging_*
        disable_tqdm report_to run_name project trackio_* skip_memory_metrics ray_scope _n_gpu
        use_cpu no_cuda use_mps_device local_rank half_precision_backend fp16_backend fp16_opt_level
        ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        ddp_backend ddp_timeout jit_mode_eval tpu_* mp_parameters torchdynamo
    """,
    unmodelled="auto_find_batch_size torch_empty_cache_steps",
)
DISTRIBUTED_CONFIG = OptionTable(
    read="""
        tp_size tp_plan fsdp_size dp_replicate_size fsdp_cpu_offload fsdp_mixed_precision pp_size
        ep_size enable_expert_parallel
    """,
    harmless="enable_sequence_parallel",
    unmodelled="fsdp_plan ep_plan ep_implementation",
    defaults={"ep_implementation": "all_to_all"},
)
# The keys of `fsdp_config` that accelerate's plugin has under another name.
_PLUGIN_NAMES = {
    "version": "fsdp_version",
    "offload_params": "cpu_offload",
    "transformer_layer_cls_to_wrap": "transformer_cls_names_to_wrap",
    "backward_prefetch_policy": "backward_prefetch",
}
_SWITCH, _NEW_SWITCH = "gradient_checkpointing", "activation_checkpointing"
_SHARDING = re.compile(r"hybrid_shard_zero2|hybrid_shard|shard_grad_op|no_shard")


def from_training_arguments(arguments: Any) -> JobSpec:
    """`arguments` is a `TrainingArguments`, after its `__post_init__` or before."""
    config = arguments.accelerator_config
    config = vars(config) if hasattr(config, "to_dict") else loaded(config, "accelerator_config")
    syncs = (config.get("gradient_accumulation_kwargs") or {}).get("sync_each_batch")
    optim = str(getattr(arguments.optim, "value", arguments.optim))
    is_renamed = getattr(arguments, _NEW_SWITCH, None) is not None  # it then beats the old name
    switch = _NEW_SWITCH if is_renamed or not hasattr(arguments, _SWITCH) else _SWITCH
    given = {"optim": optim, "fsdp": bool(arguments.fsdp), switch: bool(getattr(arguments, switch))}
    if arguments.max_steps <= 0 and arguments.num_train_epochs <= 1:
        given["has_one_epoch"] = True
    spec = JobSpec(defers_reduction=not syncs, arguments=given)
    if arguments.deepspeed:
        precision = "bf16-mixed" if arguments.bf16 else "16-mixed" if arguments.fp16 else None
        spec |= from_deepspeed(arguments.deepspeed, precision)
    if arguments.fsdp:
        spec |= _from_fsdp(str(arguments.fsdp).lower(), arguments.fsdp_config)
    if arguments.tf32 is not None:
        spec |= JobSpec(what_ifs={"tf32": arguments.tf32})
    return spec | TRAINING_ARGUMENTS.left_in(arguments, "TrainingArguments")


def from_distributed_config(config: Mapping[str, Any], world_size: int) -> JobSpec:
    """`config` has the fields of the `DistributedConfig` with which a model is loaded."""
    replicas, shards, stages = (
        config.get(f"{axis}_size") or 1 for axis in ("dp_replicate", "fsdp", "pp")
    )
    spans_all = config.get("tp_plan") is not None or config.get("enable_expert_parallel")
    tensor = (
        config.get("tp_size") or (spans_all and world_size // (replicas * shards * stages)) or 1
    )
    experts = config.get("ep_size") or (tensor if config.get("enable_expert_parallel") else 1)
    spec = DISTRIBUTED_CONFIG.left_of(config) | parallel("expert_parallel", experts // tensor)
    if (gpus := replicas * shards * stages * tensor) > 1:
        spec |= JobSpec(world_size=gpus, upcasts_weights=False)
    if tensor > 1:
        spec |= JobSpec(tensor_parallel=tensor, what_ifs={"sequence_parallel": False})
    if min(tensor, experts) > 1:
        spec |= JobSpec(unmodelled=("whole experts on the ranks of tensor parallelism",))
    if stages > 1:
        spec |= parallel("pipeline_parallel", stages)
        spec |= JobSpec(unmodelled=("transformers' pipeline (predicted as 1F1B)",))
    if replicas * shards > 1:
        strategy = "fsdp" if replicas == 1 else "hsdp" if shards > 1 else "ddp"
        what_ifs = {"offload": "weights"} if config.get("fsdp_cpu_offload") else {}
        spec |= JobSpec(strategy=strategy, fsdp_version=2, what_ifs=what_ifs)
        if config.get("fsdp_mixed_precision"):
            spec |= JobSpec(gather_dtype="bfloat16", reduce_dtype="float32")
    return spec


def from_schedule(arguments: Any, batches_per_epoch: float) -> JobSpec:
    """The run's length and its accumulation. `max_steps` beats the epochs, if it is set."""
    accumulation, by_steps = arguments.gradient_accumulation_steps, arguments.max_steps > 0
    spec = run_length(
        max_steps=arguments.max_steps if by_steps else math.inf,
        max_epochs=math.inf if by_steps else arguments.num_train_epochs,
        batches_per_epoch=batches_per_epoch,
        accumulation=accumulation,
    )
    return spec | JobSpec(what_ifs={"accumulation": accumulation} if accumulation > 1 else {})


def from_models(model: Any) -> JobSpec:
    """The outermost models of transformers in `model`, and the name of their checkpointing switch.

    The switch does nothing in eval mode, in which `from_pretrained` leaves a model.
    """
    found = _outermost(model, lambda module: is_kind(module, "PreTrainedModel"))
    has_switch = [m.supports_gradient_checkpointing and m.training for m in found.values()]
    names = {}
    if found and all(has_switch):
        has_old_name = all(hasattr(each, f"{_SWITCH}_enable") for each in found.values())
        names["checkpointing"] = _SWITCH if has_old_name else _NEW_SWITCH
    if len(kinds := {str(each.config.model_type) for each in found.values()}) == 1:
        names["model_type"] = kinds.pop()
    ends = [end for each in found.values() for end in untied_embeddings(each)]
    return JobSpec(
        transformers_models=tuple(found) or None,
        embedding_modules=tuple(path for path, m in model.named_modules() if m in ends) or None,
        idle_checkpointed_modules=tuple(_outermost(model, _skips_checkpointing)) or None,
        names=names,
    )


def _outermost(model: Any, is_wanted: Callable[[Any], bool]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, module in model.named_modules():
        is_inside = any(not outer or path.startswith(f"{outer}.") for outer in found)
        if not is_inside and is_wanted(module):
            found[path] = module
    return found


def _skips_checkpointing(module: Any) -> bool:
    is_on = any(vars(module).get(name) is True for name in (_SWITCH, _NEW_SWITCH))
    return is_on and not module.training


def untied_embeddings(model: Any) -> list[Any]:
    """The ends of a model of transformers, which are units of accelerate's FSDP2."""
    try:
        ends = model.get_input_embeddings(), model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return []
    is_untied = len({id(getattr(end, "weight", None)) for end in ends}) == 2
    return [end for end in ends if end is not None and is_untied]


def _from_fsdp(words: str, config: Any) -> JobSpec:
    given = {k.removeprefix("fsdp_"): v for k, v in loaded(config, "fsdp_config").items()}
    options = {_PLUGIN_NAMES.get(key, key): value for key, value in given.items()}
    if named := _SHARDING.search(words):
        options["reshard_after_forward"] = named[0]
    options["cpu_offload"] = "offload" in words or not is_off(options.get("cpu_offload"))
    return from_fsdp_plugin(options)
