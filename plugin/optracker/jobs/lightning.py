"""The reader of Lightning's Trainer and Fabric, of either package."""

import math
import re
from dataclasses import replace
from typing import Any

from optracker.jobs.accounting import OptionTable
from optracker.jobs.ddp import from_ddp
from optracker.jobs.deepspeed import from_deepspeed
from optracker.jobs.fsdp import from_fsdp1
from optracker.jobs.spec import JobSpec, is_kind, run_length
from optracker.parsing import PRECISIONS

# Fabric's arguments are among the Trainer's.
TRAINER = OptionTable(
    read="""
        strategy devices num_nodes precision plugins max_epochs max_steps max_time fast_dev_run
        accumulate_grad_batches limit_*_batches overfit_batches val_check_interval benchmark
        check_val_every_n_epoch
    """,
    harmless="""
        accelerator callbacks gradient_clip_* inference_mode use_distributed_sampler min_epochs
        min_steps num_sanity_val_steps reload_dataloaders_every_n_epochs logger loggers profiler
        log_every_n_steps enable_checkpointing enable_progress_bar enable_model_summary barebones
        enable_autolog_hparams default_root_dir model_registry
    """,
    unmodelled="sync_batchnorm deterministic detect_anomaly",
)
_PLACING = """
    accelerator device parallel_devices cluster_environment checkpoint_io process_group_backend
    timeout precision precision_plugin
"""
STRATEGIES = {
    "SingleDeviceStrategy": OptionTable(harmless=_PLACING),
    "DDPStrategy": OptionTable(
        harmless=f"{_PLACING} start_method ddp_comm_state ddp_comm_wrapper",
        unmodelled="ddp_comm_hook model_averaging_period",
    ),
    "FSDPStrategy": OptionTable(
        "sharding_strategy cpu_offload mixed_precision auto_wrap_policy activation_checkpointing*",
        f"{_PLACING} state_dict_type device_mesh",
    ),
    "ModelParallelStrategy": OptionTable(
        "parallelize_fn data_parallel_size tensor_parallel_size",
        f"{_PLACING} save_distributed_checkpoint",
    ),
    "DeepSpeedStrategy": OptionTable(
        read="""
            config zero_optimization stage offload_* sub_group_size contiguous_gradients
            overlap_comm reduce_bucket_size cpu_checkpointing
        """,
        harmless=f"""{_PLACING}
            remote_device nvme_path *_buffer_count params_buffer_size max_in_cpu block_size
            queue_depth single_submit overlap_events thread_count pin_memory allgather_*
            reduce_scatter zero_allow_untested_optimizer logging_* *loss_scale* hysteresis
            initial_scale_power partition_activations contiguous_memory_optimization
            synchronize_checkpoint_boundary load_full_weights exclude_frozen_parameters
        """,
    ),
}
PRECISION_PLUGIN = OptionTable(
    read="precision mode dtype ignore_modules weights_dtype recipe",
    harmless="device scaler fallback_compute_dtype",
    unmodelled="replace_layers",
)
_AVERAGES = ("WeightAveraging", "StochasticWeightAveraging")
_PACKAGE = re.compile(r"(lightning\.(pytorch|fabric)|pytorch_lightning|lightning_fabric)\b")


def from_strategy(strategy: Any, precision: str, default_policy: Any = None) -> JobSpec:
    """The strategy need not have been set up.

    Args:
        default_policy: The `MixedPrecision` that Lightning gives FSDP for `precision`.
    """
    if strategy is None:
        return JobSpec()
    # DeepSpeed's strategy is a kind of DDP's, so the nearest class counts.
    kinds = (kind.__name__ for kind in type(strategy).__mro__ if kind.__name__ in STRATEGIES)
    if (kind := next(kinds, None)) is None:
        return JobSpec(unmodelled=(type(strategy).__name__,))
    spec = STRATEGIES[kind].left_in(strategy, kind)
    if kind == "FSDPStrategy":
        return spec | _from_fsdp(strategy, precision, default_policy)
    if kind == "DeepSpeedStrategy":
        return spec | from_deepspeed(strategy.config, precision)
    if kind == "DDPStrategy":
        return spec | JobSpec(strategy="ddp") | from_ddp(strategy._ddp_kwargs)
    return spec  # under ModelParallelStrategy, the model shards itself


def fsdp_keywords(strategy: Any) -> dict[str, Any]:
    """What an `FSDPStrategy` passes on to FSDP, besides the arguments that it names."""
    return dict(strategy._fsdp_kwargs if hasattr(strategy, "_fsdp_kwargs") else strategy.kwargs)


def _from_fsdp(strategy: Any, precision: str, default_policy: Any) -> JobSpec:
    options = {key: getattr(strategy, key) for key in ("sharding_strategy", "cpu_offload")}
    options["mixed_precision"] = strategy.mixed_precision or default_policy
    spec = from_fsdp1(fsdp_keywords(strategy) | options)
    weights, autocast = PRECISIONS.get(precision, (None, None))
    if not strategy.mixed_precision and spec.gather_dtype == (autocast or weights):
        return replace(spec, gather_dtype=None, reduce_dtype=None)  # they follow the precision
    return spec


def from_schedule(trainer: Any, updates_per_step: float) -> JobSpec:
    """The run's length. `max_steps` counts each optimizer's update, so a GAN's step twice."""
    if trainer.fast_dev_run:
        return JobSpec()
    return run_length(
        max_steps=trainer.max_steps / updates_per_step if trainer.max_steps >= 0 else math.inf,
        max_epochs=trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf,
        batches_per_epoch=trainer.num_training_batches,
        accumulation=batches_per_step(trainer),
    )


def from_trainer(trainer: Any) -> JobSpec:
    """What a plan must know to change the Trainer's arguments. A whole number counts batches."""
    counts = ("max_epochs", "limit_train_batches", "val_check_interval")
    arguments = {name: n for name in counts if type(n := getattr(trainer, name)) is int and n > 0}
    if trainer.gradient_clip_val:
        arguments["gradient_clip_val"] = True
    hooks = (
        type(each).on_train_batch_end for each in (trainer.lightning_module, *trainer.callbacks)
    )
    packages = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    if packages - {"lightning", "pytorch_lightning", "optracker"}:
        arguments["on_train_batch_end"] = True
    if any(is_kind(each, *_AVERAGES) for each in trainer.callbacks):
        arguments["copies_model"] = True
    if not trainer.lightning_module.automatic_optimization:
        arguments["automatic_optimization"] = False
    if type(trainer.lightning_module).configure_model.__qualname__ != "ModelHooks.configure_model":
        arguments["configure_model"] = True
    return JobSpec(framework="lightning", arguments=arguments) | from_package(trainer)


def from_package(made: object) -> JobSpec:
    """Which of Lightning's packages a Trainer or a Fabric is of."""
    modules = (kind.__module__ for kind in type(made).__mro__)
    found = filter(None, (_PACKAGE.match(module) for module in modules))
    return JobSpec(names={"package": next(found)[0]})


def batches_per_step(trainer: Any) -> int:
    is_automatic = trainer.lightning_module.automatic_optimization
    return int(trainer.accumulate_grad_batches) if is_automatic else 1


def validation_facts(trainer: Any, planned_steps: int | None = None) -> dict[str, Any]:
    """Keywords of `RunFacts`. There are none if it goes by time, or a loader has no length."""
    if not trainer.enable_validation:
        return {}
    per_run, interval = sum(trainer.num_val_batches), trainer.val_check_batch
    if not (interval and per_run and math.isfinite(per_run * interval)):
        return {}
    per_epoch, cycle = trainer.num_training_batches, batches_per_step(trainer)
    every_n_epochs = trainer.check_val_every_n_epoch
    if math.isinf(per_epoch):
        runs_per_step = cycle / interval
    else:
        steps_per_epoch = math.ceil(per_epoch / cycle)
        # Where the length is unknown, any long one gives the rate.
        steps = planned_steps or 1000 * steps_per_epoch * (every_n_epochs or 1)
        epochs, rest = divmod(steps, steps_per_epoch)
        if every_n_epochs is None:
            runs = (epochs * per_epoch + rest * cycle) // interval
        else:
            runs = epochs // every_n_epochs * (per_epoch // interval)
            runs += rest * cycle // interval if (epochs + 1) % every_n_epochs == 0 else 0
        runs_per_step = runs / steps
    return {
        "validation_batches_per_step": runs_per_step * per_run,
        "validation_follows_epochs": isinstance(trainer.val_check_interval, float),
    }
