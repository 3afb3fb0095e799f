"""Finds where a Trainer's output goes: its progress bar, and its MLflow run."""

from typing import Any

from tqdm import tqdm

from optracker.integrations.lightning.packages import lightning_classes
from optracker.integrations.mlflow.runs import Destination
from optracker.report import terminal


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
