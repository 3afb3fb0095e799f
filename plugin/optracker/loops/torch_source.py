"""The events of any loop but Lightning's, from torch's global hooks and its loaders' iterators."""

import math
import os
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from optracker.errors import describe
from optracker.jobs import JobSpec, live
from optracker.loops.discovery import discover, keywords_of_call, running_hugging_face_trainer
from optracker.loops.follower import LiveFollower
from optracker.loops.readings import Reading
from optracker.loops.schedule import DEFAULT_STEPS
from optracker.loops.step_detector import StepDetector, has_weights
from optracker.settings import Settings
from optracker.trace import Step, Trace

_LOADER_RANGE = "enumerate(DataLoader)#"
_HOOK_WARNING = "Using `torch.compile.module.` when there are global hooks"


class TorchHooksSource:
    """A step reaches the follower as one batch: the inputs of its first call of a model.

    The hook on modules exists only from an update to that call, and during validation.

    Args:
        is_wanted: Asked at each update. The loop may turn out to be a Lightning Trainer's.

    Attributes:
        follower: None until step 1 begins. Only then is it known which model is trained.
        problem: Why there is no follower.
    """

    def __init__(
        self,
        settings: Settings,
        on_answer: Callable[[], None],
        on_reading: Callable[[Reading], None],
        is_wanted: Callable[[], bool],
    ) -> None:
        self.detector, self.rank = StepDetector(), 0
        self.follower: LiveFollower | None = None
        self.problem = (
            "a step begins when a module is called after an update, outside compiled code, and "
            "the script made no such call."
        )
        self._settings, self._on_answer, self._is_wanted = settings, on_answer, is_wanted
        self._on_reading, self._started_s = on_reading, time.time()
        self._spec, self._process_id = JobSpec(), os.getpid()
        self._evaluated: Module | None = None  # the model that is being validated
        self._validation_batches = self._first_step = 0
        self._validation_rate: float | None = None
        self._call_hook: RemovableHandle | None = None
        self._removals = ExitStack()
        self._removals.callback(register_optimizer_step_post_hook(self._after_update).remove)
        self._removals.callback(self._unhook)
        warnings.filterwarnings("ignore", _HOOK_WARNING)

    def end(self) -> None:
        """The script has ended. Its last step holds all that it did after its last update."""
        if self.follower is not None and self.follower.session.steps:
            self.follower.tell(self.follower.step_dropped)
            self.follower.step_count = self.detector.step
        self.remove()

    # torch's hooks.

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or os.getpid() != self._process_id:
            return
        if not self._is_wanted():
            return
        detector, follower = self.detector, self.follower
        is_new = optimizer not in detector.optimizers
        detector.note_update(optimizer)
        if not detector.is_between_steps:
            return
        # A new optimizer shows that the open step began in the middle of a real one.
        if follower is not None and not is_new:
            follower.tell(follower.batch_trained, True, detector.skipped)
        if self._call_hook is None and not (follower and follower.is_stopped):
            self._call_hook = register_module_forward_pre_hook(self._before_call)

    def _before_call(self, module: Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or os.getpid() != self._process_id:
            return
        if self._evaluated not in (None, module) and not torch.is_grad_enabled():
            return  # it is a part of a validation batch
        if has_weights(module) and (follower := self.follower or self._start()):
            follower.tell(self._reach, follower, module, args or keywords_of_call())

    def _start(self) -> LiveFollower | None:
        try:
            found = discover(self.detector.optimizers)
            spec = live.of_process(found.wrappers, running_hugging_face_trainer())
            spec |= live.of_layouts(found.layouts)
            self._spec = spec | live.of_model(found.model, (spec.world_size or 1) > 1)
            self.rank = distributed.get_rank() if spec.world_size else 0
            device = self.detector.optimizers[0].param_groups[0]["params"][0].device
            self.detector.watch(found.scalers)
            self._first_step = self.detector.step
            self.follower = LiveFollower(
                self,
                found.model,
                device,
                self._settings,
                (),
                self._on_answer,
                self._on_reading,
                self.detector.step,
                self._started_s,
            )
            self._tap(self.follower, list(filter(_is_in_an_epoch, found.iterators)))
        except Exception as error:
            self.problem, self.follower = f"tracking could not start ({describe(error)}).", None
            self.remove()
        return self.follower

    def _reach(self, follower: LiveFollower, module: Module, batch: Any) -> None:
        if (
            follower.has_open_batch
        ):  # not in the update's hook, during which torch's hooks must stay
            follower.step_dropped()
        is_evaluation = not (torch.is_grad_enabled() or module.training)
        is_steady = self.detector.is_between_steps and self.detector.begins_with(module)
        if is_evaluation and not is_steady:
            if self._evaluated is None:
                follower.interrupted()
            self._evaluated = module
            self._validation_batches += 1
            follower.validation_batch_arrived(batch)
            return
        if self._evaluated is not None:  # so it comes between steps, and not just after the last
            self._validation_rate = self._validation_batches / self.detector.step
            follower.validation_batch_ended()
        self._evaluated = None
        self._unhook()
        follower.batch_arrived(batch, is_steady)
        follower.session.hint("forward")

    def _unhook(self) -> None:
        hook, self._call_hook = self._call_hook, None
        if hook is not None:
            hook.remove()

    # The loaders. An iterator is never copied or pickled, so it can hold a tap.

    def _tap(self, follower: LiveFollower, iterators: list[Any]) -> None:
        pools = [
            SimpleNamespace(
                num_workers=each._num_workers,
                prefetch_factor=getattr(each, "_prefetch_factor", 0),
                batch_sampler=self._as_the_model_sees(each._index_sampler),
                # Without a GPU an iterator never pins, whatever its loader was asked for.
                pin_memory=each._pin_memory if torch.cuda.is_available() else None,
            )
            for each in iterators
        ]
        follower.loader_started(pools, started_s=-math.inf)
        for iterator in iterators:
            reference = weakref.ref(iterator)  # a cycle would keep its workers alive
            iterator._next_data = lambda reference=reference: self._fetch(follower, reference())
            self._removals.callback(_untap, reference)

    def _as_the_model_sees(self, sampler: Any) -> Any:
        """A pipeline's schedule cuts each batch into micro-batches."""
        parts, size = self._spec.arguments.get("n_microbatches"), getattr(sampler, "batch_size", 0)
        return SimpleNamespace(batch_size=size // parts) if parts and size else sampler

    def _fetch(self, follower: LiveFollower, iterator: Any) -> Any:
        if self._evaluated is not None or os.getpid() != self._process_id:
            return type(iterator)._next_data(iterator)
        # A tracked step goes on, to hold the next batch's copy to the device in place of its own.
        follower.tell(follower.fetch_started, not follower.is_tracking)
        try:
            batch = type(iterator)._next_data(iterator)
        except StopIteration:
            follower.tell(follower.loader_ended)
            raise
        follower.tell(follower.fetch_ended)
        return batch

    # The follower's questions.

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return self.detector.optimizers

    def batches_per_step(self) -> int:
        return 1

    def is_last_batch(self) -> bool:
        return False

    def may_end_after(self, step: int) -> bool:
        """A run that may be short has its second step to show.

        On a GPU it must be known to be short, since the plain steps after that one may be slower.
        """
        is_harmless = self.follower and not self.follower.backend.is_slowed_by_profiler
        planned = self._spec.planned_steps
        may_be_short = planned <= DEFAULT_STEPS[0] + 1 if planned else bool(is_harmless)
        return may_be_short and step == self._first_step

    def skipped_update(self, step: Step) -> bool:
        """A step ends only with an update here. The detector counts those that were skipped."""
        return False

    def planned_steps(self, step_count: int) -> int | None:
        return self._spec.planned_steps

    def steps_per_epoch(self) -> float | None:
        return None

    def set_tracking(self, is_tracking: bool) -> None:
        """A tracked step needs no more hooks than a plain one."""

    def completed(self, trace: Trace, step_count: int) -> Trace:
        facts, notes = self._spec.facts(is_dry=False, on_gpu=trace.ran_on_gpu), trace.notes
        if not self.detector.has_several:
            facts["accumulation"] = max(map(_number_batches, trace.records))
        elif (updates := max(map(_updates, trace.records))) > len(trace.facts.optimizers):
            notes += (
                f"A step ends with the last optimizer's update, so it holds {updates} updates.",
            )
        if trace.facts.data_wait_ms is None:  # no epoch was going on when step 1 began
            facts["data_wait_ms"] = fmean(map(_loading_ms, trace.records))
        if trace.validation and self._validation_rate is None:
            notes += ("No training has followed an evaluation, so its time is left out.",)
        facts["validation_batches_per_step"] = self._validation_rate if trace.validation else None
        return replace(trace, facts=replace(trace.facts, **facts), notes=notes)

    def remove(self) -> None:
        self._removals.close()


def _is_in_an_epoch(iterator: Any) -> bool:
    try:
        return bool(0 < iterator._num_yielded < len(iterator))
    except TypeError:  # it has no length
        return bool(iterator._num_yielded)


def _untap(reference: "weakref.ref[Any]") -> None:
    if (iterator := reference()) is not None:
        del iterator._next_data


def _updates(step: Step) -> int:
    return sum(span.name.startswith("Optimizer.step") for span in step.ranges)


def _loading_ms(step: Step) -> float:
    fetches = (span for span in step.ranges if span.name.startswith(_LOADER_RANGE))
    return sum(span.end_us - span.start_us for span in fetches) / 1000


def _number_batches(step: Step) -> int:
    """Tell each operation its batch, if the step has several backward passes that are alike."""
    runs = [list(ops) for _, ops in groupby(step.operations, lambda op: op.phase == "backward")]
    passes = [ops for ops in runs if ops[0].phase == "backward"]
    if len({sum(op.forward is not None for op in ops) for ops in passes}) != 1:
        return 1
    batch, is_after_backward = 0, False
    for op in step.operations:
        if op.phase == "forward" and is_after_backward and batch + 1 < len(passes):
            batch, is_after_backward = batch + 1, False
        is_after_backward |= op.phase == "backward"
        op.batch = op.batch if op.batch is None else batch
    return len(passes)
