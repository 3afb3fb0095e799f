"""What a Trainer's public members say about its run."""

import math
from typing import Any

from tqdm import tqdm

from optracker.integrations.lightning.packages import lightning_classes
from optracker.integrations.lightning.strategies import strategy_facts
from optracker.integrations.mlflow.runs import Destination
from optracker.report import terminal


def batches_per_step(trainer: Any) -> int:
    automatic = trainer.lightning_module.automatic_optimization
    return int(trainer.accumulate_grad_batches) if automatic else 1


def may_be_last(trainer: Any, batch_idx: int, updates_per_step: float) -> bool:
    """Whether the fit ends, or is checked for an early stop, after the step that starts here."""
    if trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step + updates_per_step:
        return True
    if trainer.early_stopping_callbacks:
        return _ends_epoch(trainer, batch_idx) or _validates_next(trainer, batch_idx)
    return trainer.current_epoch + 1 == trainer.max_epochs and _ends_epoch(trainer, batch_idx)


def _validates_next(trainer: Any, batch_idx: int) -> bool:
    interval: Any = trainer.val_check_batch if trainer.enable_validation else 0
    batches_done = range(batch_idx + 1, batch_idx + 1 + batches_per_step(trainer))
    return bool(interval) and any(done % interval == 0 for done in batches_done)


def _ends_epoch(trainer: Any, batch_idx: int) -> bool:
    remaining = trainer.num_training_batches - batch_idx
    return bool(trainer.is_last_batch or remaining <= batches_per_step(trainer))


def runs_torch_profiler(trainer: Any) -> bool:
    """Between its scheduled steps torch shows no sign of it, and yet a second one would crash."""
    return isinstance(trainer.profiler, lightning_classes("profilers.PyTorchProfiler"))


def may_hide_fp16(trainer: Any) -> bool:
    """On a CPU the Trainer turns 16-mixed into bf16-mixed, and keeps no record of it."""
    return bool(trainer.precision == "bf16-mixed" and trainer.strategy.root_device.type == "cpu")


def run_facts(trainer: Any, updates_per_step: float) -> dict[str, Any]:
    return {
        "precision": str(trainer.precision),
        "world_size": trainer.world_size,
        "nodes": trainer.num_nodes,
        **strategy_facts(trainer.strategy),
        **planned_length(trainer, updates_per_step),
    }


def planned_length(trainer: Any, updates_per_step: float) -> dict[str, Any]:
    """In our steps: `max_steps` counts each optimizer's update, so a GAN's twice."""
    if trainer.fast_dev_run:
        return {}
    by_steps = by_epochs = math.inf
    if trainer.max_steps >= 0:
        by_steps = math.ceil(trainer.max_steps / updates_per_step)
    if (trainer.max_epochs or 0) > 0 and math.isfinite(trainer.num_training_batches):
        per_epoch = math.ceil(trainer.num_training_batches / batches_per_step(trainer))
        by_epochs = per_epoch * trainer.max_epochs
    if math.isinf(min(by_steps, by_epochs)):
        return {}
    return {"planned_steps": min(by_steps, by_epochs), "steps_follow_epochs": by_epochs <= by_steps}


def validation_facts(trainer: Any, planned_steps: int | None = None) -> dict[str, Any]:
    """Nothing if the schedule is not known ahead: it goes by time, or a loader has no length."""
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


def show_above_progress_bar(trainer: Any, text: str) -> None:
    bar = trainer.progress_bar_callback
    live = bar.progress if isinstance(bar, lightning_classes("callbacks.RichProgressBar")) else None
    if live is not None and live.live.is_started:
        live.console.out(text, highlight=False)  # `print` would rewrap it
    else:
        with tqdm.external_write_mode():
            terminal.show(text)


def logger_destination(trainer: Any) -> Destination | None:
    """The run of the Trainer's MLflow logger. Only rank 0 has one."""
    for logger in trainer.loggers:
        if isinstance(logger, lightning_classes("loggers.MLFlowLogger")) and logger.run_id:
            return Destination(logger.experiment.tracking_uri, logger.run_id)
    return None
