"""Following any loop through a dry run: Fabric's, the Hugging Face Trainer's, or a plain one."""

import sys
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch.nn import Module, ModuleDict
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_map_only

from optracker.capture.clock import now_ns
from optracker.capture.fake.memory import layout_of, tensors_of
from optracker.capture.fake.tensor import hollow_like
from optracker.capture.fake.values import users_line
from optracker.dryrun.cycle import Cycle
from optracker.dryrun.follower import DryFollower, Traced
from optracker.dryrun.loop_sites import LoopSites
from optracker.dryrun.patches import Patches
from optracker.dryrun.remarks import listed
from optracker.dryrun.state import DryState
from optracker.dryrun.threads import in_dry_run
from optracker.errors import OpTrackerError
from optracker.jobs import JobSpec
from optracker.loops.discovery import discover, from_the_outside
from optracker.loops.step_detector import StepDetector, has_weights

_PATIENCE = 12  # steps, within which every optimizer has updated
_NOTABLE_SHARE, _NOTABLE_ELEMENTS = 0.02, 2**20


class UpdateByHand(torch.optim.Optimizer):
    """Stands for the lines with which a loop changes its weights itself."""


@dataclass
class _Batch:
    """What a loop has done for one batch, up to the end of its backward pass.

    Attributes:
        calls: Its outermost calls of modules.
        start: The mode's count of elements as it began.
        inside, outside: The elements that its modules and its backward pass read, and the rest.
    """

    start: int
    calls: list[Hashable] = field(default_factory=list)
    inside: int = 0
    outside: int = 0

    def is_like(self, first: "_Batch") -> bool:
        margin = max(_NOTABLE_SHARE * first.inside, _NOTABLE_ELEMENTS)
        return self.calls == first.calls and abs(self.outside - first.outside) <= margin


class DryTorchSource:
    """Follows a plain loop. Of a step's accumulated batches, it records only the first.

    If the first does other work than the rest, as when it caches features for them, it records all.
    """

    def __init__(self, dry: DryState, steps: DryFollower) -> None:
        self.detector = StepDetector()
        self._dry, self._steps = dry, steps
        self._depth, self._cycle = 0, Cycle()
        self._sites, self._called = LoopSites(), WeakSet[Module]()
        self._backwards: list[Hashable] = []  # of this step, each by the lines that led to it
        self._accumulation, self._records_all = 1, False
        self._batch = self._first_batch = _Batch(0)
        self._weights: dict[int, torch.Tensor] = {}  # those that a loop may update by hand
        self._by_hand: UpdateByHand | None = None
        self._backward_ns: int | None = None  # when the last backward pass ended
        self._known_calls: dict[Hashable, Any] = {}  # the results of those that need no repeating
        self._open_calls: dict[Hashable, Any] = {}  # which will need none after backward

    def install(self, patches: Patches) -> None:
        patches.wrap(Module, "_call_impl")(self._call)
        patches.wrap(torch.autograd, "backward")(self._backward)
        patches.wrap(torch.autograd, "grad")(self._grad)
        for owner in (Module, torch.optim.Optimizer):
            patches.wrap(owner, "zero_grad")(self._zero_grad)
        patches.callback(register_optimizer_step_post_hook(self._after_update).remove)
        patches.set(self._dry, "on_compiled_call", self._before_compiled_call)

    def end(self) -> None:
        """The script has ended, perhaps with the step that is being traced."""
        if self.detector.is_between_steps:
            self._end_step(None, None)

    def notes(self) -> Iterator[str]:
        if self._cycle.kinds > 1:
            yield f"The loop has {self._cycle.kinds} kinds of step, and this is their mean."
        if self._cycle.kinds and (lines := self._cycle.left_out()):
            yield (
                "The loop also calls a model outside its steady steps, and the time and memory of "
                f"that are left out: {listed(lines)}."
            )

    def _before_compiled_call(self, batch: Any) -> None:
        if not self._depth and tensors_of([batch]):
            self._reach(None, batch, _site())

    def _call(self, original: Any, module: Module, *args: Any, **kwargs: Any) -> Any:
        if self._depth or not has_weights(module):
            return original(module, *args, **kwargs)
        try:
            self._reach(module, (args, kwargs), site := _site())
        except Traced:
            self._note_sites()
            raise
        self._called.add(module)
        inputs = tensors_of([args, kwargs])
        key: Hashable = (site, id(module), torch.is_grad_enabled(), *map(layout_of, inputs))
        if self._steps.is_recording:
            self._batch.calls.append(site)
        if self._is_recorded or any(tensor.requires_grad for tensor in inputs):
            key = None
        if key in self._known_calls:
            return _blank(self._known_calls[key])
        result = self._inside(original, module, *args, **kwargs)
        if key is not None and not _keeps_results(module):
            calls = self._open_calls if torch.is_grad_enabled() else self._known_calls
            with self._dry.mode.unrecorded():
                calls[key] = _blank(result)
        return result

    def _note_sites(self) -> None:
        """A plan changes the model in place, which takes a loop that calls it and nothing else."""
        dry, whole = self._dry, self._steps.model
        called = {list(from_the_outside(each))[-1] for each in self._called}
        # Models that the loop never calls, such as an average of the weights, lie beside it.
        models = dict(whole.named_children()) if isinstance(whole, ModuleDict) else {}
        path = next((path for path, m in ({"": whole} | models).items() if called == {m}), None)
        if path is None:
            dry.spec |= JobSpec(arguments={"calls_parts": True})
            return
        (model,) = called
        dry.spec |= self._sites.of_batch(model, dry.drawn_at)
        dry.spec |= JobSpec(names={"part": path} if path else {})
        if dry.spec.framework is None:
            dry.spec |= self._sites.of_model(model, self.detector.optimizers)

    def _zero_grad(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._sites.note_zero_grad()
        original(*args, **kwargs)

    def _inside(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = self._dry.mode.elements
        self._depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            self._depth -= 1
            self._batch.inside += 0 if self._depth else self._dry.mode.elements - before

    @property
    def _is_recorded(self) -> bool:
        return self._steps.is_recording and not self._dry.mode.storages.is_muted

    def _reach(self, module: Module | None, batch: Any, site: Hashable) -> None:
        self._dry.mode.computes_data = False
        if self._by_hand or not self._dry.optimizers:
            self._look_for_update(module)
        if self.detector.is_between_steps:
            self._end_step(batch, site)
            self._begin_step(module, batch)
        elif self._cycle.is_spent(self._dry.mode.calls):  # in a long evaluation, for example
            self._cycle.is_open = False
            self._steps.discard()
            self._steps.want_more_kinds(False)
            self._steps.leave_if_done()
        elif self._records_all and self._backwards and not self._batch.calls:
            assert self._steps.session is not None
            self._steps.session.hint("forward")  # a further batch begins
        self._cycle.note_call(site, users_line())

    def _end_step(self, next_batch: Any, next_site: Hashable) -> None:
        cycle, steps = self._cycle, self._steps
        if cycle.is_open and not cycle.is_new:
            steps.discard()
        was_open = cycle.is_open
        cycle.end_step(steps.finish(next_batch), next_site, self._dry.mode.calls)
        if cycle.is_open != was_open:
            steps.want_more_kinds(cycle.is_open)
        if steps.is_done and self._dry.has_idle_weights(self.detector.optimizers):
            self._dry.cannot_model(f"an optimizer that made no update in {_PATIENCE} steps")
        steps.leave_if_done()

    def _begin_step(self, module: Module | None, batch: Any) -> None:
        detector = self.detector
        if detector.step > 2 * _PATIENCE and not self._steps.has_trace:
            raise OpTrackerError(
                f"The number of batches changed in each of the first {2 * _PATIENCE} steps, "
                'so none is a steady one. Track real ones with "optracker run".'
            )
        self._batch = self._first_batch = _Batch(self._dry.mode.elements)
        is_steady = detector.begins_with(module) or self._cycle.is_open
        is_complete = not self._dry.has_idle_weights(detector.optimizers)
        if is_steady and (is_complete or detector.step >= _PATIENCE):
            self._steps.begin(
                lambda: discover(detector.optimizers, is_dry=True).model, detector.optimizers, batch
            )
            if self._records_all:
                self._steps.keep_batch_size()

    def _backward(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._inside(original, *args, **kwargs)  # checkpointing calls modules and backward in it
        if self._depth:
            return
        self._after_gradients()
        self._sites.note_backward()
        self._known_calls |= self._open_calls
        self._backwards.append(_site())
        batches = self._batches()
        if not self._steps.is_recording:
            return
        ended, self._batch = self._batch, _Batch(self._dry.mode.elements)
        ended.outside = self._batch.start - ended.start - ended.inside
        if batches > self._accumulation:  # the last step was a short one
            self._steps.discard()
        elif self._accumulation > 1 and not self._records_all:
            if ended.is_like(self._first_batch):
                self._record(batches == self._accumulation)
            else:
                self._records_all = True
                self._steps.discard()

    def _grad(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        gradients = original(*args, **kwargs)
        if not self._depth:
            self._after_gradients()
        return gradients

    def _after_gradients(self) -> None:
        self._backward_ns = now_ns()
        if self._by_hand is not None and self._steps.session is not None:
            self._steps.session.note_gradients(self._by_hand)

    def _look_for_update(self, module: Module | None) -> None:
        """Without torch.optim, an update is any change to a weight after a backward pass."""
        storages, since_ns = self._dry.mode.storages, self._backward_ns
        if since_ns is not None:
            changes_ns = [storages.record(weight).changed_ns for weight in self._weights.values()]
            if (end_ns := max(changes_ns, default=0)) > since_ns:
                if self._steps.session is not None and self._steps.is_recording:
                    self._steps.session.context.optimizer_spans.append((since_ns, end_ns))
                self._by_hand = self._by_hand or UpdateByHand(list(self._weights.values()), {})
                self._after_update(self._by_hand)
            self._backward_ns = None
        for weight in module.parameters() if module and not self._by_hand else ():
            if weight.requires_grad and id(weight) not in self._weights and not is_lazy(weight):
                storages.forget([self._weights.setdefault(id(weight), weight)])

    def _batches(self) -> int:
        """Backward passes from different lines are different work, as in a GAN."""
        has_one_model = len(self.detector.optimizers) <= 1 or self._dry.micro_batches > 1
        is_repeated = len(set(self._backwards)) == 1 and has_one_model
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
        if self._steps.is_recording and self._accumulation > 1 and not self._records_all:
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
        return hollow_like(tensor).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, blank, result)


def _keeps_results(model: Module) -> bool:
    """Such as a router's loss, which the loop collects after each call."""
    kept = (value for m in model.modules() for k, value in vars(m).items() if k[0] != "_")
    return any(tensor.grad_fn is not None for tensor in tensors_of(kept))
