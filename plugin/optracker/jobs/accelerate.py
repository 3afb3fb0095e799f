"""The reader of accelerate. The Hugging Face Trainer's FSDP options have its names too."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from optracker.jobs.accounting import OptionTable, is_off
from optracker.jobs.ddp import from_ddp
from optracker.jobs.deepspeed import from_deepspeed
from optracker.jobs.fp8 import from_torchao, from_transformer_engine
from optracker.jobs.fsdp import from_fsdp1
from optracker.jobs.mesh import from_mesh, ulysses
from optracker.jobs.spec import JobSpec, is_kind

ACCELERATOR = OptionTable(
    read="""
        mixed_precision deepspeed_plugin deepspeed_plugins fsdp_plugin parallelism_config
        dynamo_backend dynamo_plugin kwargs_handlers gradient_accumulation_plugin dataloader_config
    """,
    harmless="""
        gradient_accumulation_steps device_placement split_batches cpu rng_types log_with
        project_dir project_config step_scheduler_with_optimizer
    """,
    unmodelled="megatron_lm_plugin torch_tp_plugin",
)
FSDP_PLUGIN = OptionTable(
    read="""
        fsdp_version sharding_strategy reshard_after_forward mixed_precision_policy cpu_offload
        auto_wrap_policy transformer_cls_names_to_wrap min_num_params activation_checkpointing
    """,
    harmless="""
        *state_dict_* backward_prefetch forward_prefetch use_orig_params param_init_fn
        sync_module_states cpu_ram_efficient_loading
    """,
    unmodelled="ignored_modules limit_all_gathers activation_checkpointing_offload",
    defaults={"limit_all_gathers": True},
)
# The other plugins and handlers, by their class. DeepSpeed's plugin writes into its config.
PLUGINS = {
    "DeepSpeedPlugin": OptionTable(
        "hf_ds_config zero_stage offload_* gradient_accumulation_steps",
        "gradient_clipping is_train_batch_min zero3_* transformer_moe_cls_names",
    ),
    "TorchDynamoPlugin": OptionTable(
        "backend mode disable", "fullgraph dynamic options use_regional_compilation"
    ),
    "ParallelismConfig": OptionTable(
        "dp_replicate_size dp_shard_size tp_size cp_size sp_size", "*_backend *_handler"
    ),
    "GradientAccumulationPlugin": OptionTable(
        "sync_each_batch", "num_steps adjust_scheduler sync_with_dataloader"
    ),
    "DataLoaderConfiguration": OptionTable(
        harmless="*_batches data_seed non_blocking use_seedable_sampler use_stateful_dataloader"
    ),
    "AutocastKwargs": OptionTable(harmless="enabled cache_enabled"),
    "GradScalerKwargs": OptionTable(harmless="init_scale growth_* backoff_factor enabled"),
    "InitProcessGroupKwargs": OptionTable(harmless="backend init_method timeout"),
    "ProfileKwargs": OptionTable(harmless="*"),
    "AORecipeKwargs": OptionTable(
        "config", "module_filter_func pad_inner_dim enable_fsdp_float8_all_gather"
    ),
    "TERecipeKwargs": OptionTable(
        read="use_mxfp8_block_scaling",
        harmless="use_autocast_during_eval margin interval fp8_format amax_*",
        unmodelled="override_linear_precision",
    ),
}

_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp8": "bf16-mixed"}
_WITH_GRAPHS = ("reduce-overhead", "max-autotune")


def from_accelerator(arguments: Mapping[str, Any]) -> JobSpec:
    """`arguments` are keywords of `Accelerator`, with the plugins that its variables ask for."""
    mixed = str(arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION"))
    spec = JobSpec(precision=_PRECISIONS.get(mixed), upcasts_weights=True)
    recipes = [each for each in arguments.get("kwargs_handlers") or () if is_fp8_recipe(each)]
    if mixed == "fp8" or recipes:
        spec |= _from_fp8(next(iter(recipes), None))
    spec |= _from_dynamo(arguments.get("dynamo_plugin"), arguments.get("dynamo_backend"))
    deepspeed = arguments.get("deepspeed_plugin") or arguments.get("deepspeed_plugins")
    if isinstance(deepspeed, Mapping):  # one for each model
        spec |= JobSpec(unmodelled=("deepspeed_plugins",) if len(deepspeed) > 1 else ())
        deepspeed = next(iter(deepspeed.values()))
    if deepspeed is not None:
        spec |= from_deepspeed(deepspeed.deepspeed_config, spec.precision)
    if (fsdp := arguments.get("fsdp_plugin")) is not None:
        spec |= from_fsdp_plugin({k: v for k, v in vars(fsdp).items() if not k.startswith("_")})
    if (parallelism := arguments.get("parallelism_config")) is not None:
        replicas, shards, tensor, context, sequence = (
            getattr(parallelism, f"{axis}_size", None) or 1
            for axis in ("dp_replicate", "dp_shard", "tp", "cp", "sp")
        )
        spec |= from_mesh((tensor, context), ("tp", "cp")) | ulysses(sequence)
        spec |= JobSpec(strategy="hsdp" if min(replicas, shards * context) > 1 else None)
    for plugin in (*arguments.values(), *(arguments.get("kwargs_handlers") or ())):
        if is_kind(plugin, "DistributedDataParallelKwargs"):
            spec |= from_ddp(vars(plugin))
        elif name := next((name for name in PLUGINS if is_kind(plugin, name)), None):
            spec |= PLUGINS[name].left_in(plugin, name)
        elif is_kind(plugin, "KwargsHandler"):
            spec |= JobSpec(unmodelled=(type(plugin).__name__,))
    return spec | ACCELERATOR.left_of(arguments)


def from_fsdp_plugin(options: Mapping[str, Any]) -> JobSpec:
    """`options` are the fields of `FullyShardedDataParallelPlugin`, for either version of FSDP."""
    chosen = options.get("reshard_after_forward")
    if str(options.get("fsdp_version")) != "2":
        chosen = options.get("sharding_strategy") or chosen
    name = str(getattr(chosen, "name", chosen)).upper()
    name = {"FALSE": "SHARD_GRAD_OP", "TRUE": "FULL_SHARD", "NONE": "FULL_SHARD"}.get(name, name)
    spec = from_fsdp1(
        {
            "sharding_strategy": name,
            "cpu_offload": options.get("cpu_offload"),
            "mixed_precision": options.get("mixed_precision_policy"),
        }
    )
    if str(options.get("fsdp_version")) == "2":
        spec |= JobSpec(fsdp_version=2)
    if not is_off(options.get("activation_checkpointing")):
        spec |= JobSpec(what_ifs={"checkpointing": "full"})
    return spec | FSDP_PLUGIN.left_of(options)


def compile_mode(mode: str | None) -> bool | str:
    """The `compile` what-if for one of the modes of `torch.compile`."""
    return "reduce-overhead" if mode in _WITH_GRAPHS else True


def is_fp8_recipe(handler: Any) -> bool:
    return is_kind(handler, "TERecipeKwargs", "AORecipeKwargs")


def _from_fp8(handler: Any) -> JobSpec:
    """Unless it is told its backend, accelerate takes torchao if that is installed."""
    backend = os.environ.get("ACCELERATE_FP8_BACKEND", "NO").upper()
    if handler is not None:
        backend = "AO" if is_kind(handler, "AORecipeKwargs") else "TE"
    elif backend == "NO":
        backend = "TE" if find_spec("transformer_engine") and not find_spec("torchao") else "AO"
    if backend == "AO":
        return from_torchao(getattr(handler, "config", None))
    if backend != "TE":
        return from_torchao() | JobSpec(unmodelled=(f"the fp8 backend {backend}",))
    in_blocks = getattr(handler, "use_mxfp8_block_scaling", None)
    if in_blocks is None:
        in_blocks = not is_off(os.environ.get("ACCELERATE_FP8_USE_MXFP8_BLOCK_SCALING"))
    return from_transformer_engine() | JobSpec(what_ifs={"fp8": "mxfp8"} if in_blocks else {})


def _from_dynamo(plugin: Any, backend: Any) -> JobSpec:
    backend = getattr(plugin, "backend", backend)
    if is_off(backend) or getattr(plugin, "disable", False):
        return JobSpec()
    if backend.lower() != "inductor":
        return JobSpec(unmodelled=(f"dynamo_backend={backend.lower()}",))
    return JobSpec(what_ifs={"compile": compile_mode(getattr(plugin, "mode", None))})
