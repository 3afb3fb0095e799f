"""Finding the steps of a loop that does not announce them."""

import weakref
from collections.abc import Iterable

import torch
from torch.amp import GradScaler
from torch.nn import Module


class StepDetector:
    """A step ends with the update of the last optimizer, and the next begins with a model's call.

    Updates with no such call between them are one: DeepSpeed makes one for each group of weights.

    Attributes:
        step: The number of the step that is running, or is about to begin.
        is_between_steps: Whether the next call of a model begins that step.
        has_several: Whether the loop has had several optimizers at once.
        skipped: The iterations before the latest update whose own a GradScaler skipped.
    """

    def __init__(self) -> None:
        self.step = self.skipped = 0
        self.is_between_steps = self.has_several = False
        self._optimizers: list[weakref.ref[torch.optim.Optimizer]] = []
        self._scaler: GradScaler | None = None
        self._scaler_updates = 0
        self._evaluated_in: int | None = None

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        """One that the script has let go of is not kept alive, with all its state."""
        return [optimizer for known in self._optimizers if (optimizer := known()) is not None]

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in (optimizers := self.optimizers):
            self._optimizers = [*map(weakref.ref, optimizers), weakref.ref(optimizer)]
            self.has_several |= bool(optimizers)
            self.step, self.is_between_steps = max(self.step, 1), True
        elif optimizer is optimizers[-1] and not self.is_between_steps:
            self.skipped = self._newly_skipped(pending=1) if not self.has_several else 0
            self.step, self.is_between_steps = self.step + 1 + self.skipped, True

    def watch(self, scalers: Iterable[GradScaler]) -> None:
        """Call as step 1 begins. It is a later one if the first updates were skipped."""
        used = [scaler for scaler in scalers if getattr(scaler, "_scale", None) is not None]
        if len(used) == 1:
            self._scaler = used[0]
            self.step += self._newly_skipped(pending=0)

    def begins_with(self, module: Module | None) -> bool:
        """Begin a step, and say whether it is a steady one.

        A step that first evaluates the model is not, unless every step does that.
        """
        self.is_between_steps = False
        if torch.is_grad_enabled() or module is None:
            return True
        if not any(weight.requires_grad for weight in module.parameters()):
            return True
        before, self._evaluated_in = self._evaluated_in, self.step
        return before == self.step - 1

    def _newly_skipped(self, pending: int) -> int:
        """Each `scaler.update()` writes to the scale, whose version so counts them without a sync.

        `pending` is 1 if that of the current iteration is still to come.
        """
        if self._scaler is None or self._scaler._scale is None:
            return 0
        before, self._scaler_updates = self._scaler_updates, self._scaler._scale._version + pending
        return max(self._scaler_updates - before - 1, 0)


def has_weights(module: Module) -> bool:
    """A loss and a transform of the data are modules too, and begin no step."""
    return next(module.parameters(), None) is not None
