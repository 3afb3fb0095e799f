"""Finding the steps of a loop that does not announce them."""

import torch
from torch.nn import Module


class StepDetector:
    """A step ends with the update of the last optimizer, and the next begins with a model's call.

    Attributes:
        step: The number of the step that is running, or is about to begin.
        is_between_steps: Whether the next call of a model begins that step.
    """

    def __init__(self) -> None:
        self.optimizers: list[torch.optim.Optimizer] = []
        self.step = 0
        self.is_between_steps = False
        self._evaluated_in: int | None = None

    def note_update(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.append(optimizer)
            self.step, self.is_between_steps = max(self.step, 1), True
        elif optimizer is self.optimizers[-1]:
            self.step, self.is_between_steps = self.step + 1, True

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


def has_weights(module: Module) -> bool:
    """A loss and a transform of the data are modules too, and begin no step."""
    return next(module.parameters(), None) is not None
