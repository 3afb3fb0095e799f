"""The reader of Lightning's Trainer and Fabric, of either package."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from optracker.jobs.deepspeed import from_deepspeed
from optracker.jobs.fsdp import from_fsdp1
from optracker.jobs.spec import JobSpec, is_kind, run_length
from optracker.parsing import PRECISIONS

_UNMODELLED_SWITCHES = ("sync_batchnorm", "deterministic", "detect_anomaly")


def from_strategy(strategy: Any, precision: str, default_policy: Any = None) -> JobSpec:
    """The strategy need not have been set up.

    Args:
        default_policy: The `MixedPrecision` that Lightning gives FSDP for `precision`.
    """
    if is_kind(strategy, "FSDPStrategy"):
        options = {key: getattr(strategy, key) for key in ("sharding_strategy", "cpu_offload")}
        spec = from_fsdp1(options | {"mixed_precision": strategy.mixed_precision or default_policy})
        weights, autocast = PRECISIONS.get(precision, (None, None))
        if not strategy.mixed_precision and spec.gather_dtype == (autocast or weights):
            return replace(spec, gather_dtype=None, reduce_dtype=None)  # they follow the precision
        return spec
    if is_kind(strategy, "DeepSpeedStrategy"):
        return from_deepspeed(strategy.config)
    if is_kind(strategy, "DDPStrategy"):
        has_hook = getattr(strategy, "_ddp_comm_hook", None) is not None
        return JobSpec(strategy="ddp", unmodelled=("ddp_comm_hook",) if has_hook else ())
    if strategy is None or is_kind(strategy, "SingleDeviceStrategy", "ModelParallelStrategy"):
        return JobSpec()  # under the last, the model shards itself
    return JobSpec(unmodelled=(type(strategy).__name__,))


def from_switches(arguments: Mapping[str, Any]) -> JobSpec:
    """`arguments` are keywords of the Trainer. Any loop can have these three."""
    return JobSpec(unmodelled=tuple(name for name in _UNMODELLED_SWITCHES if arguments.get(name)))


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
