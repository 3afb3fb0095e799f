"""The logger of `optracker train`: Lightning's own, which a server that dies cannot hold up."""

import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from optracker.errors import OpTrackerError, warn
from optracker.errors.redaction import redact_config
from optracker.integrations.mlflow.manifest import KILLED
from optracker.integrations.mlflow.runs import LoggedRun
from optracker.integrations.mlflow.store import with_store


def impatient_logger(package: ModuleType, run: LoggedRun, limit_s: float) -> Any:
    """An MLflow logger that stops logging after the first call that fails or outlasts the limit."""
    base = package.loggers.MLFlowLogger

    class MLFlowLogger(base):  # type: ignore[misc, valid-type]
        has_failed = has_asked = False

        # Lightning's own ask the server, until it has answered once.
        run_id = version = run.run_id
        experiment_id = name = run.experiment_id

        @property
        def experiment(self) -> Any:
            from mlflow import MlflowClient

            if not self.has_asked:
                self.has_asked = True
                self._attempt(base.experiment.fget, self)
            return MlflowClient(run.tracking_uri)

        def log_hyperparams(self, params: Any) -> None:
            values = vars(params) if isinstance(params, Namespace) else params
            self._attempt(super().log_hyperparams, redact_config(values))

        def log_metrics(self, metrics: Any, step: int | None = None) -> None:
            self._attempt(super().log_metrics, metrics, step)

        def finalize(self, status: str = "success") -> None:
            # Lightning says "failed" after Ctrl-C and SIGTERM too.
            was_stopped = isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit)
            self._attempt(
                super().finalize, KILLED if status == "failed" and was_stopped else status
            )

        def __reduce__(self) -> tuple[Any, ...]:
            return _unpickled, (package.__name__, run, limit_s)

        def _attempt(self, call: Callable[..., None], *arguments: Any) -> None:
            if not self.has_failed:
                try:
                    with_store(run.tracking_uri, lambda _: call(*arguments), limit_s)
                except OpTrackerError as error:
                    self.has_failed = True
                    warn(f"{error}. Training goes on, and its loss is no longer logged.")

    return MLFlowLogger(tracking_uri=run.tracking_uri, run_id=run.run_id)


def _unpickled(package: str, run: LoggedRun, limit_s: float) -> Any:
    return impatient_logger(import_module(package), run, limit_s)
