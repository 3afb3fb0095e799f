"""The callback that `optracker run` gives to every Lightning Trainer."""

from typing import Any

from optracker.integrations.lightning.callback import OpTrackerCallback
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.scripts import factory
from optracker.integrations.scripts.launch import unmute_warnings
from optracker.integrations.scripts.live import chosen_destination


class RunCallback(OpTrackerCallback):
    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            factory.has_fit = True
            unmute_warnings()
        first = next(c for c in trainer.callbacks if isinstance(c, OpTrackerCallback))
        has_own = any(
            isinstance(c, OpTrackerCallback) and not isinstance(c, RunCallback)
            for c in trainer.callbacks
        )
        if has_own or first is not self:  # a new list: the Trainer is going through the old one
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        else:
            super().setup(trainer, pl_module, stage)

    def _destination(self, trainer: Any) -> Destination | None:
        return chosen_destination() or super()._destination(trainer)
