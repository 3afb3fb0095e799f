"""Following any loop through a dry run: Fabric's, the Hugging Face Trainer's, or a plain one."""

import sys
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import Module
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

from optracker.capture.fake.tensor import hollow, layout_of, tensors_of
from optracker.dryrun.follower import DryFollower
from optracker.dryrun.patches import Patches
from optracker.dryrun.state import DryState
from optracker.dryrun.threads import in_dry_run
from optracker.errors import OpTrackerError
from optracker.loops.discovery import discover
from optracker.loops.step_detector import StepDetector, has_weights

_PATIENCE = 12  # steps, within which every optimizer has updated


class DryTorchSource:
    """Follows a plain loop. Of a step's accumulated batches, it records only the first."""

    def __init__(self, dry: DryState, steps: DryFollower) -> None:
        self.detector = StepDetector()
        self._dry, self._steps = dry, steps
        self._depth = 0
        self._backwards: list[Hashable] = []  # of this step, each by the lines that led to it
        self._accumulation = 1
        self._known_calls: dict[Hashable, Any] = {}  # the results of those that need no repeating
        self._open_calls: dict[Hashable, Any] = {}  # which will need none after backward

    def install(self, patches: Patches) -> None:
        patches.wrap(Module, "_call_impl")(self._call)
        patches.wrap(torch.autograd, "backward")(self._backward)
        patches.callback(register_optimizer_step_post_hook(self._after_update).remove)
        patches.set(self._dry, "on_compiled_call", self._before_compiled_call)

    def _before_compiled_call(self, batch: Any) -> None:
        if not self._depth and tensors_of([batch]):
            self._reach(None, batch)

    def _call(self, original: Any, module: Module, *args: Any, **kwargs: Any) -> Any:
        if self._depth or not has_weights(module):
            return original(module, *args, **kwargs)
        self._reach(module, (args, kwargs))
        inputs = tensors_of([args, kwargs])
        key = None
        if not (self._is_recorded or any(tensor.requires_grad for tensor in inputs)):
            key = (_site(), id(module), torch.is_grad_enabled(), *map(layout_of, inputs))
        if key in self._known_calls:
            return _blank(self._known_calls[key])
        self._depth += 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
        if key is not None and not _keeps_results(module):
            calls = self._open_calls if torch.is_grad_enabled() else self._known_calls
            with self._dry.mode.unrecorded():
                calls[key] = _blank(result)
        return result

    @property
    def _is_recorded(self) -> bool:
        return self._steps.is_recording and not self._dry.mode.storages.is_muted

    def _reach(self, module: Module | None, batch: Any) -> None:
        detector, mode = self.detector, self._dry.mode
        mode.computes_data = False
        mode.is_after_backward &= not torch.is_grad_enabled()
        if not detector.is_between_steps:
            return
        self._steps.end(batch)
        if detector.step > 2 * _PATIENCE:
            raise OpTrackerError(
                f"The number of batches changed in each of the first {2 * _PATIENCE} steps, "
                'so none is a steady one. Track real ones with "optracker run".'
            )
        is_steady = detector.begins_with(module)
        is_complete = len(detector.optimizers) >= self._dry.optimizers
        if is_steady and (is_complete or detector.step >= _PATIENCE):
            self._steps.begin(
                lambda: discover(detector.optimizers).model, detector.optimizers, batch
            )

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._depth += 1  # checkpointing calls modules, and backward, inside it
        try:
            original(*args, **kwargs)
        finally:
            self._depth -= 1
        if self._depth:
            return
        self._dry.mode.is_after_backward = True
        self._known_calls |= self._open_calls
        self._backwards.append(_site())
        batches = self._batches()
        if not self._steps.is_recording:
            return
        if batches > self._accumulation:  # the last step was a short one
            self._steps.discard()
        elif self._accumulation > 1:
            self._record(batches == self._accumulation)

    def _batches(self) -> int:
        """Backward passes from different lines are different work, as in a GAN."""
        is_repeated = len(set(self._backwards)) == 1 and len(self.detector.optimizers) <= 1
        return len(self._backwards) if is_repeated else 1

    def _record(self, is_on: bool) -> None:
        assert self._steps.session is not None
        self._dry.mode.storages.is_muted = not is_on
        self._steps.session.resume() if is_on else self._steps.session.pause()

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not in_dry_run():  # torch's hook is one for the whole process
            return
        self.detector.note_update(optimizer)
        if self._steps.is_recording and not self._is_recorded:  # fewer batches than the step before
            self._steps.discard()
        if self._backwards:
            self._accumulation = self._batches()
        if self._steps.is_recording and self._accumulation > 1:
            self._dry.ask(accumulation=self._accumulation)
        self._backwards, self._open_calls, self._known_calls = [], {}, {}


def _site() -> Hashable:
    frame: Any = sys._getframe(2)
    lines = []
    while frame := frame.f_back:
        lines.append((frame.f_code, frame.f_lineno))
    return tuple(lines)


def _blank(result: Any) -> Any:
    def blank(tensor: torch.Tensor) -> torch.Tensor:
        return hollow(layout_of(tensor)).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, blank, result)


def _keeps_results(model: Module) -> bool:
    """Such as a router's loss, which the loop collects after each call."""
    kept = (value for m in model.modules() for k, value in vars(m).items() if k[0] != "_")
    return any(tensor.grad_fn is not None for tensor in tensors_of(kept))
