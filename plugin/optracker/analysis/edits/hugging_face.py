"""The writers for the Hugging Face Trainer and for accelerate, on which that runs."""

from typing import Any

import yaml

from optracker.analysis.edits import deepspeed, expert_parallel, launch, liger, loop, model, offload
from optracker.analysis.edits.change import BY_VERSION, FSDP1_NAMES, NEEDS_GPU, Change
from optracker.analysis.edits.sheet import UNKNOWN, Code
from optracker.prediction.options import Options

_NEW_CONFIG = "fsdp_plan.yaml"
_PARALLELISM = "parallelism_config.parallelism_config"
_MIXED = {"bf16-mixed": "bf16", "16-mixed": "fp16", "32-true": "no"}
_OPTIMS = {
    "fused": "adamw_torch_fused",
    "8bit": "adamw_bnb_8bit",
    "paged": "paged_adamw_32bit",
    "paged_8bit": "paged_adamw_8bit",
}


def write_trainer(change: Change) -> None:
    def set_to(name: str, new: Any, old: Any = UNKNOWN, untested: str = "") -> None:
        if "from_flags" in change.arguments:
            change.sheet.flag(name, new, old, untested)
        else:
            change.sheet.argument("settings", "TrainingArguments", name, new, old, untested)

    set_to("per_device_train_batch_size", *change.values("batch_size"))
    set_to("gradient_accumulation_steps", *change.values("accumulation"))
    if change.steps is not None:
        by_steps = change.facts.steps_follow_epochs is False
        set_to("max_steps", change.steps, change.facts.planned_steps if by_steps else UNKNOWN)
    for flag, prefix in (("bf16", "bf16"), ("fp16", "16")):
        is_on, was_on = (each.startswith(prefix) for each in change.values("precision"))
        set_to(flag, is_on, was_on, change.untested_precision)
    _advise_on_weights(change)
    if optim := _optim(change):
        untested = "" if "fused" in optim else NEEDS_GPU
        set_to("optim", optim, change.arguments.get("optim", UNKNOWN), untested)
    else:
        model.set_optimizer(change)
    if "checkpointing" in change.names and change.differs("checkpointing"):
        for switch in (name for name in change.arguments if name.endswith("_checkpointing")):
            set_to(switch, change.new.checkpointing == "full", change.arguments[switch])
    if liger.is_patched(change):
        new, old = change.values("fused_kernels")
        set_to("use_liger_kernel", bool(new), True if old and not new else UNKNOWN, NEEDS_GPU)
        if new == "loss" or (new and old):
            _choose_kernels(change)
    loads_shards = expert_parallel.is_used(change)
    if change.arguments.get("fsdp") and (loads_shards or not change.shards):
        set_to("fsdp", "", untested=BY_VERSION)
    if loads_shards and not change.is_loaded_in_shards:
        set_to("save_only_model", True)
    _average_loss(change)
    if change.starts_sharding:
        change.sheet.advise("Save only through trainer.save_model: state_dict() now holds shards.")
    model.add_function(change, model.model_lines(change, has_switch=True), "the call of train")
    if loads_shards:
        expert_parallel.write(change)
    else:
        _distribute(change)


def write_accelerate(change: Change) -> None:
    sheet = change.sheet
    if "accumulate" in change.arguments:
        batches = change.values("accumulation")
        sheet.argument("accelerator", "Accelerator", "gradient_accumulation_steps", *batches)
        if batches[1] == 1 < batches[0]:
            sheet.advise(
                "Call zero_grad after the update. Clip, count steps and step a scheduler that is "
                "not prepared only if accelerator.sync_gradients is set."
            )
    elif change.sharder == "deepspeed" and change.differs("accumulation"):
        sheet.advise(f"Accumulate {change.new.accumulation} batches with accelerator.accumulate.")
    if change.differs("precision") and change.new.precision in _MIXED:
        new, old = (_MIXED.get(each, "no") for each in change.values("precision"))
        sheet.argument(
            "accelerator", "Accelerator", "mixed_precision", new, old, change.untested_precision
        )
    _advise_on_weights(change)
    if change.differs("gpus") and "scheduler" in change.arguments:
        sheet.advise(
            "A prepared scheduler takes a step for each process. Its length must be the run's "
            "updates times accelerator.num_processes."
        )
    if change.starts_spreading and not change.shards and change.leaves_weights_unused:
        sheet.advise("Pass DistributedDataParallelKwargs(find_unused_parameters=True).")
    if change.starts_sharding:
        sheet.advise("Save only through accelerator.get_state_dict: state_dict() now holds shards.")
    loop.write_loop(change)
    model.set_optimizer(change)
    model.add_function(change, model.model_lines(change), "the call of prepare")
    _distribute(change)


def _choose_kernels(change: Change) -> None:
    """No flag takes this setting. The Trainer reads it when training starts."""
    kernels = liger.ONLY_THE_LOSS if change.new.fused_kernels == "loss" else ""
    line = f"{_trainer(change)}.args.liger_kernel_config = dict(\n    {kernels}\n)"
    change.sheet.edit("model", "add before this line", line, elsewhere="add before train")


def _trainer(change: Change) -> str:
    return change.names.get("model", "trainer").removesuffix(".model")


def _average_loss(change: Change) -> None:
    """The Trainer adds up the losses of a model that takes `num_items_in_batch` and ignores it."""
    new, old = (each.accumulation * each.ranks for each in (change.new, change.job))
    if new == old or "ignores_num_items" not in change.arguments:
        return
    line = f"{_trainer(change)}.model_accepts_loss_kwargs = False  # or the batches' losses add up"
    change.sheet.edit("model", "add before this line", line, elsewhere="add before train")
    if old > 1:
        change.sheet.advise(f"Until now, the job's gradients were {old} times too large.")


def _optim(change: Change) -> str | None:
    """The Trainer's name for the new optimizer, if it makes that itself."""
    is_adamw = all("AdamW" in each.name for each in change.facts.optimizers)
    if not (is_adamw and change.differs("optimizer")) or "optimizer" in change.sites:
        return None
    return _OPTIMS.get(str(change.new.optimizer))


def _advise_on_weights(change: Change) -> None:
    is_true = any(each not in _MIXED for each in change.values("precision"))
    if change.differs("precision") and is_true and change.sharder != "deepspeed":
        change.sheet.advise(f"Load the model's weights in the dtype of {change.new.precision}.")


def _distribute(change: Change) -> None:
    """Sharding goes into the config of `accelerate launch`, unless the job sets it elsewhere."""
    sheet, new, file = change.sheet, change.new, change.sites.get("launch_config")
    if change.starts_sharding and file is None:
        keys = {"distributed_type": "FSDP", "mixed_precision": _MIXED.get(new.precision, "no")}
        sheet.new_file(file := _NEW_CONFIG, *_as_yaml(keys | _fsdp_keys(change)))
    elif change.starts_sharding:
        for name, value in ({"distributed_type": "FSDP"} | _fsdp_keys(change)).items():
            sheet.key(str(file), name, value)
    elif change.sharder == "deepspeed":
        _change_deepspeed(change, file)
    elif change.sharder:
        _change_fsdp(change, file)
        _change_parallelism(change, file)
    elif file and (new.gpus > 1) != (change.job.gpus > 1):
        sheet.key(file, "distributed_type", "MULTI_GPU" if new.gpus > 1 else "NO")
    if file:
        launch.accelerate_launch(change, file)
    elif new.gpus > 1 or change.sharder == "deepspeed" or change.shards:
        launch.torchrun(change)


def _fsdp_keys(change: Change) -> dict[str, Any]:
    options = {
        "version": 2,
        "reshard_after_forward": change.new.strategy != "zero2",
        "state_dict_type": "FULL_STATE_DICT",
        "cpu_ram_efficient_loading": False,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "transformer_layer_cls_to_wrap": ",".join(change.block_classes),
    }
    if change.new.offload != "none":
        options["offload_params"] = True
    keys = {f"fsdp_config.fsdp_{name}": value for name, value in options.items() if value != ""}
    if change.new.strategy == "hsdp" or change.new.context_parallel > 1:
        keys |= {f"{_PARALLELISM}_{name}": size for name, size in _sizes(change.new).items()}
    return keys


def _sizes(options: Options) -> dict[str, int]:
    """Those of accelerate's `ParallelismConfig`. It shards over the last two together."""
    mesh = options.mesh
    shards = max(mesh.shard // mesh.context, 1)
    return {"dp_replicate_size": mesh.data, "dp_shard_size": shards, "cp_size": mesh.context}


def _change_parallelism(change: Change, file: str | None) -> None:
    sheet, new, old = change.sheet, _sizes(change.new), _sizes(change.job)
    if new == old or new["cp_size"] == old["cp_size"] == 1:
        return
    if file:
        for name, size in new.items():
            sheet.key(file, f"{_PARALLELISM}_{name}", size)
        sheet.advise("A ParallelismConfig that the script makes must have the same sizes.")
        return
    made = Code.call("ParallelismConfig", *(f"{name}={size}" for name, size in new.items()))
    role, callee = "accelerator", "Accelerator"
    if change.facts.framework == "transformers":
        role, callee = "settings", "TrainingArguments"
    sheet.define(role, "from accelerate import ParallelismConfig")
    sheet.argument(role, callee, "parallelism_config", made, untested=NEEDS_GPU)


def _as_yaml(keys: dict[str, Any]) -> list[str]:
    sections: dict[str, Any] = {}
    for path, value in keys.items():
        section, _, name = path.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[name] = value
    return yaml.safe_dump(sections, sort_keys=False).splitlines()


def _change_deepspeed(change: Change, file: str | None) -> None:
    new, old = deepspeed.stages(change)
    deepspeed.set_counts(change)
    deepspeed.set_optimizer(change)
    if not change.arguments.get("takes_stage"):
        deepspeed.set_stage(change)
        deepspeed.set_offload(change)
        return
    values: dict[str, Any] = {"zero_stage": (new, old)}
    values["zero3_save_16bit_model"] = new == 3, old == 3
    for part, pair in deepspeed.offloads(change).items():
        values[f"offload_{part}_device"] = deepspeed.devices(pair)
    for name, pair in values.items():
        if file and "strategy" not in change.sites:
            change.sheet.key(file, f"deepspeed_config.{name}", *pair)
        else:
            change.sheet.argument("strategy", "DeepSpeedPlugin", name, *pair)


def _change_fsdp(change: Change, file: str | None) -> None:
    sheet, new = change.sheet, change.new
    is_in_file = file and "strategy" not in change.sites and not change.arguments.get("fsdp")
    if not change.shards:
        if file and is_in_file:
            sheet.key(file, "distributed_type", "MULTI_GPU" if new.gpus > 1 else "NO", "FSDP")
        elif not change.arguments.get("fsdp"):
            sheet.advise("Give the Accelerator no fsdp_plugin.")
        if change.facts.checkpointed_modules and new.checkpointing != "none":
            sheet.advise("FSDP checkpointed the blocks. Use the model's own switch in its place.")
        return
    if change.differs("offload"):
        _change_fsdp_offload(change, file if is_in_file else None)
    if change.differs("strategy"):
        is_second = change.sharder == "fsdp2"
        name = "reshard_after_forward" if is_second else "sharding_strategy"
        strategies = change.values("strategy")
        value, old = (s != "zero2" if is_second else FSDP1_NAMES.get(s) for s in strategies)
        if file and is_in_file:
            sheet.key(file, f"fsdp_config.fsdp_{name}", value, old)
        else:
            sheet.advise(f"Set {name} to {value} in the job's settings for FSDP.")


def _change_fsdp_offload(change: Change, file: str | None) -> None:
    sheet, (is_on, was_on) = change.sheet, deepspeed.offloads(change)["param"]
    if file:
        sheet.key(file, "fsdp_config.fsdp_offload_params", is_on, was_on)
        return
    if change.arguments.get("fsdp"):
        sheet.advise(
            f'Set "cpu_offload" to {is_on} in fsdp_config. Older versions of transformers take '
            'the word "offload" in the argument fsdp for it.'
        )
    else:
        plugin = "FullyShardedDataParallelPlugin"
        sheet.argument("strategy", plugin, "cpu_offload", is_on, was_on, NEEDS_GPU)
    if is_on and change.clips:
        sheet.advise(
            f'First of all call torch.distributed.init_process_group("{offload.BACKENDS}"), or '
            "clipping fails."
        )
