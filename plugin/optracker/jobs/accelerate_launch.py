"""The reader of the config file that `accelerate launch` turns into environment variables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from optracker.errors import OpTrackerError
from optracker.jobs.accounting import OptionTable
from optracker.jobs.spec import JobSpec

FILE_VARIABLE = "OPTRACKER_ACCELERATE_CONFIG"

# The keys of the file and of its sections. Those that are read become variables.
LAUNCH = OptionTable(
    read="""
        distributed_type num_processes num_machines mixed_precision deepspeed_config fsdp_config
        dynamo_config parallelism_config parallelism_config_* deepspeed_config_file zero_stage
        offload_* gradient_accumulation_steps dynamo_backend dynamo_mode fsdp_version
        fsdp_sharding_strategy fsdp_reshard_after_forward fsdp_offload_params fsdp_min_num_params
        fsdp_auto_wrap_policy fsdp_transformer_layer_cls_to_wrap fsdp_activation_checkpointing*
        fsdp_ignored_modules fp8_config fp8_backend fp8_use_mxfp8_block_scaling
    """,
    harmless="""
        compute_environment use_cpu debug machine_rank gpu_ids main_* rdzv_* same_network tpu_*
        enable_cpu_affinity mpirun_config downcast_bf16 command_file commands
        gradient_clipping zero3_* deepspeed_hostfile deepspeed_*_filter dynamo_use_*
        deepspeed_multinode_launcher deepspeed_moe_layer_cls_names fsdp_*_prefetch*
        fsdp_state_dict_type fsdp_use_orig_params fsdp_sync_module_states
        fsdp_cpu_ram_efficient_loading fp8_amax_* fp8_format fp8_interval fp8_margin fp8_opt_level
        fp8_use_autocast_during_eval fp8_pad_inner_dim fp8_enable_fsdp_float8_all_gather
    """,
    unmodelled="megatron_lm_config fp8_override_linear_precision",
)
# Each section, with the prefix of its keys and that of its variables.
_SECTIONS = {
    "fsdp_config": ("fsdp_", ""),
    "deepspeed_config": ("", "ACCELERATE_DEEPSPEED_"),
    "dynamo_config": ("dynamo_", "ACCELERATE_"),
    "parallelism_config": ("", ""),
    "fp8_config": ("fp8_", "ACCELERATE_"),
}
_IRREGULAR_VARIABLES = {
    "fsdp_transformer_layer_cls_to_wrap": "FSDP_TRANSFORMER_CLS_TO_WRAP",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
}


def config_file() -> Path | None:
    """The file that the user names, or else the one that `accelerate config` wrote."""
    if (named := os.environ.get(FILE_VARIABLE)) is not None:
        return Path(named).expanduser() if named else None
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    path = Path(os.environ.get("HF_HOME", cache), "accelerate", "default_config.yaml").expanduser()
    return path if path.is_file() else None


def from_config_file(path: Path) -> tuple[JobSpec, dict[str, str]]:
    """What the file says of the processes, and the variables that give accelerate the rest."""
    try:
        return _from_config(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        raise OpTrackerError(
            f"accelerate's config {path} cannot be read: {error}. "
            f"Set {FILE_VARIABLE} to another file, or to nothing."
        ) from None


def _from_config(config: Mapping[str, Any]) -> tuple[JobSpec, dict[str, str]]:
    kind = str(config.get("distributed_type") or "NO")
    counts = [int(config.get(name, 1)) for name in ("num_processes", "num_machines")]
    spec = LAUNCH.left_of(config)
    if kind != "NO" and min(counts) > 0:
        spec |= JobSpec(world_size=counts[0], nodes=counts[1])
    variables = {"ACCELERATE_MIXED_PRECISION": config.get("mixed_precision") or "no"}
    if kind in ("FSDP", "DEEPSPEED"):
        variables[f"ACCELERATE_USE_{kind}"] = "true"
    if config.get("parallelism_config"):
        variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    for section, (key_prefix, prefix) in _SECTIONS.items():
        given = (config.get(section) or {}).items()
        options = {key_prefix + key.removeprefix(key_prefix): value for key, value in given}
        spec |= LAUNCH.left_of(options)
        for key in (key for key in options if LAUNCH.reads(key)):
            variables[_IRREGULAR_VARIABLES.get(key, prefix + key.upper())] = options[key]
    return spec, {name: str(value) for name, value in variables.items() if value is not None}
