"""The Lightning callback."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from optracker.analysis import Finding, assess
from optracker.capture.observers import Observer, ObserverStack
from optracker.declarations import documented, takes
from optracker.errors import OpTrackerError, forgiving
from optracker.integrations import signal_watch
from optracker.integrations.folders import hydra_overrides
from optracker.integrations.lightning import trainer_state
from optracker.integrations.lightning.fit import Fit
from optracker.integrations.lightning.handover import Handover, Parcel
from optracker.integrations.lightning.packages import lightning_classes
from optracker.integrations.lightning.predictions import Predictions
from optracker.integrations.mlflow.manifest import KILLED, RUNNING
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.publishing import Publisher, deferred_for_end
from optracker.loops.lightning_source import LightningSource
from optracker.prediction import Prediction, check_options
from optracker.settings import OVERRIDES_VARIABLE, SETTINGS, Settings
from optracker.signals import deferred
from optracker.trace import Trace

if TYPE_CHECKING:
    from pytorch_lightning import Callback as LightningCallback
else:

    class LightningCallback(*lightning_classes("Callback")):
        """A callback for the Trainers of both of Lightning's packages."""


class OpTrackerCallback(LightningCallback):
    """Tracks a few steps of each `fit`, predicts them on other GPUs and logs that to MLflow.

    Example::

        callback = OpTrackerCallback(targets=["L4", "H100"], precision="bf16-mixed")
        Trainer(callbacks=[callback]).fit(model, data)
        print(callback.predictions["H100"].run_time_ms)

    Training is left as it is. A wrong setting raises before it starts; after that, a fault of
    ours is a warning. The trace is saved as soon as the steps are tracked, and the answer follows
    while training goes on. The end of `fit` brings it up to date. The batches seen so far are
    assumed to stand for the rest of the run.

    Args:
        observers: Each is told of every call in a tracked step.
    """

    __doc__ = f"{(__doc__ or '').rstrip()}\n{documented(SETTINGS)}"

    @takes(SETTINGS)
    def __init__(
        self,
        steps: int | Sequence[int] | None = None,
        *,
        observers: Sequence[Observer] = (),
        **settings: Any,
    ) -> None:
        self._coded = Settings(steps=steps, **settings)  # type: ignore[arg-type]
        _check_what_ifs(self._coded)
        self._observers = tuple(observers) if isinstance(observers, Iterable) else (observers,)
        ObserverStack(self._observers)  # checks them
        self._handover = Handover()
        self._parents_run: Destination | None = None
        self._parents_overrides: list[str] = []
        self._fit = Fit(self._coded)

    @property
    def trace(self) -> Trace | None:
        """The trace of this `fit`, once it has a first answer, or of the last one. Else None."""
        if (parcel := self._handover.receive()) is not None:
            self._fit = Fit(self._coded.with_overrides(parcel.overrides), trace=parcel.trace)
        return self._fit.trace

    @property
    def predictions(self) -> Mapping[str, Prediction]:
        """The predictions of `trace` for `device` and `targets`, by any name of the GPU."""
        if (trace := self.trace) is None:
            return Predictions({})
        assessment = self._fit.assessment or assess(trace, self._fit.settings)
        self._fit.assessment = assessment
        return Predictions(assessment.predictions, assessment.unsupported)

    @property
    def findings(self) -> list[Finding]:
        """What to fix for `device`, the most valuable first. Empty while there is no trace."""
        return self._fit.assessment.findings if self.predictions and self._fit.assessment else []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._handover.receive()  # an earlier fit's, which nobody asked for
            overrides = os.environ.get(OVERRIDES_VARIABLE, "")
            settings = self._coded.with_overrides(overrides)
            _check_what_ifs(settings, trainer.strategy.root_device)
            self._fit = Fit(settings, overrides)
            self._fit.is_open = settings.enabled
            signal_watch.before_dying(partial(_kill, weakref.ref(self), weakref.ref(trainer)))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.note_loader(trainer)

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer)

    def on_sanity_check_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.note_loader(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._start(trainer)
        self._fit.tell(LightningSource.start_training, self._fit.loader_started_s)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._fit.tell(LightningSource.start_batch, batch)

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._fit.tell(LightningSource.end_batch, batch_idx)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._fit.tell(LightningSource.start_validation)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.tell(LightningSource.end_epoch)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._fit.stop()  # now, while the model is still on its device

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        self._close(trainer, "FINISHED")

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._close(trainer, "FAILED" if isinstance(exception, Exception) else KILLED, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._fit.stop()
        self._fit.is_open = False  # the Tuner ends its fits without `on_fit_end`
        # Lightning lends each callback these methods of the model, which would keep it alive.
        for method in ("log", "log_dict"):
            vars(self).pop(method, None)

    def on_init_end(self, *arguments: Any, **keywords: Any) -> None:
        """The first hook that transformers' Trainer calls, and none of Lightning's."""
        raise OpTrackerError(
            "OpTrackerCallback is for Lightning's Trainer. Take it out, and start the script with "
            '"optracker run train.py", which tracks any training loop.'
        )

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker gets the settings, and the MLflow run and Hydra job of this process."""
        parents = {"_parents_run": Destination.active(), "_parents_overrides": hydra_overrides()}
        return vars(self) | parents | {"_fit": Fit(self._coded)}

    def _start(self, trainer: Any) -> None:
        self._fit.start(trainer, self._observers, partial(self._answer, trainer))

    def _answer(self, trainer: Any) -> None:
        with deferred(), forgiving("There is no answer before the end of the fit"):
            self._fit.take_trace()
            if trainer.is_global_zero:
                self._deliver(trainer, RUNNING)

    def _close(self, trainer: Any, status: str, exception: BaseException | None = None) -> None:
        """End the fit. If Ctrl-C interrupts this, `on_exception` comes back here."""
        fit = self._fit
        # A script's own handler may have stopped the fit in an orderly way.
        if trainer.received_sigterm or signal_watch.arrived_since(fit.started_s):
            status = KILLED
        with deferred_for_end(status):
            with forgiving("The results were not all delivered"):
                with deferred():
                    fit.stop(exception)
                    if fit.is_open and trainer.is_global_zero:
                        fit.warn_of_problem()
                        self._deliver(trainer, status)
                fit.finish(status)
            fit.is_open = False

    def _deliver(self, trainer: Any, status: str) -> None:
        self._fit.publish(partial(self._publisher, trainer), status)
        if self._handover.in_worker and status != RUNNING:
            with forgiving("The trace will not reach the main process"):
                self._handover.send(Parcel(self._fit.trace, self._fit.overrides))

    def _publisher(self, trainer: Any) -> Publisher:
        destination = None
        with forgiving("The logger's MLflow run was not found"):
            destination = self._destination(trainer)
        return Publisher(
            self._fit.settings,
            destination,
            partial(trainer_state.show_above_progress_bar, trainer),
            self._parents_overrides if self._handover.in_worker else None,
        )

    def _destination(self, trainer: Any) -> Destination | None:
        inherited = self._parents_run if self._handover.in_worker else None
        return trainer_state.logger_destination(trainer) or inherited


def _kill(callback: "weakref.ref[OpTrackerCallback]", trainer: "weakref.ref[Any]") -> None:
    """Ends an open fit's run, when a signal is about to end the process without any hook."""
    if (alive := callback()) is not None and trainer() is not None:
        alive._close(trainer(), KILLED)


def _check_what_ifs(settings: Settings, hardware: torch.device | None = None) -> None:
    if settings.enabled:
        on_gpu = hardware is not None and hardware.type == "cuda"
        gpu = torch.cuda.get_device_name(hardware) if on_gpu else None
        check_options(settings.main_device(gpu), **settings.what_ifs)
