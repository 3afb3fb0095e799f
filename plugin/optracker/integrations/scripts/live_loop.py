"""Tracking a real loop that is not Lightning's, through torch's global hooks alone."""

import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from statistics import fmean, median
from typing import Any

import torch
from torch import distributed
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from optracker.capture.session import Session, profiler_is_running
from optracker.errors import describe, forgiving, warn
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.publishing import Publisher, deferred_for_end
from optracker.integrations.scripts import factory
from optracker.integrations.scripts.rhythm import Rhythm, has_weights
from optracker.integrations.signals import deferred
from optracker.integrations.steps.batches import batch_size_of, elements_of
from optracker.integrations.steps.kept_steps import KeptSteps, Tracked
from optracker.integrations.steps.mix import Mix, level_of
from optracker.integrations.steps.schedule import StepSchedule
from optracker.settings import Settings
from optracker.trace import Step, Trace

_STEPS_TO_VARY = 100  # if these all have batches of one size, no later one is looked at
_LOADER = "enumerate(DataLoader)#"
_HOOK_WARNING = "Using `torch.compile.module.` when there are global hooks"


class LiveLoop:
    """A hook on modules exists only from an update to the next call, which shows the batch."""

    def __init__(self, settings: Settings, destination: Callable[[], Destination | None]) -> None:
        self._settings, self._destination = settings, destination
        self._schedule, self._rhythm, self._mix = StepSchedule(settings), Rhythm(), Mix()
        # A run that ends before the default steps has its second one to show.
        self._next: float = 1 if self._schedule.is_default else self._schedule.next_from(1)
        self._session: Session | None = None
        self._kept = KeptSteps([], self._mix)
        self._tracked: Tracked | None = None
        self._plain_steps_s: list[float] = []
        self._updated_s: float | None = None
        self._is_done = False
        self._published: tuple[Publisher, Trace] | None = None
        self._process = os.getpid()
        self._rank, self._world_size = 0, 1
        self._call_hook: RemovableHandle | None = None
        self._update_hook = register_optimizer_step_post_hook(self._after_update)
        warnings.filterwarnings("ignore", _HOOK_WARNING)

    def finish(self, status: str) -> bool:
        """Whether the script trained at all. If Ctrl-C interrupts this, it may be called again."""
        with deferred_for_end(status), forgiving("The results were not all delivered"):
            with deferred():
                self._take_last_trace()
                if self._published is not None:
                    self._published[0].save(self._published[1], status)
            if self._published is not None:
                self._published[0].finish(self._published[1], status)
                self._published = None
        return bool(self._rhythm.step)

    def _take_last_trace(self) -> None:
        if not (self._is_done or factory.has_trainer) and self._rhythm.step:
            with self._guarded():
                if self._rhythm.is_between_steps and not (self._session and self._session.steps):
                    self._keep_step()  # with all that the script did after its last update
                self._stop()
                if self._published is None or self._mix.varies or self._schedule.open_ended:
                    self._deliver(is_training=False)

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if self._is_done or factory.has_trainer or torch.compiler.is_compiling():
            return
        rhythm, step = self._rhythm, self._rhythm.step
        rhythm.note_update(optimizer)
        if rhythm.step > step:
            now_s = time.perf_counter()
            if self._updated_s is not None and len(self._plain_steps_s) < 100:
                self._plain_steps_s.append(now_s - self._updated_s)
            self._updated_s = now_s
        may_vary = self._mix.varies or rhythm.step < _STEPS_TO_VARY
        is_wanted = self._tracked or rhythm.step >= self._next or may_vary
        if is_wanted and self._call_hook is None and os.getpid() == self._process:
            self._call_hook = register_module_forward_pre_hook(self._before_call)

    def _before_call(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not has_weights(module) or os.getpid() != self._process:
            return
        if self._rhythm.is_between_steps:
            with self._guarded():
                self._unhook()
                self._turn(module, args or _keywords_of_call())

    def _turn(self, module: torch.nn.Module, batch: Any) -> None:
        if self._tracked is not None:
            self._keep_step()
            if self._next == math.inf and self._published is None:
                self._deliver(is_training=True)
            self._updated_s = None  # this step pays for ours
        if not self._rhythm.begins_with(module):
            return
        mix, elements = self._mix, elements_of(batch)
        level, is_chosen = level_of(elements), self._rhythm.step >= self._next
        is_unlike = self._schedule.is_default and (
            mix.matters_for_time(level) or mix.matters_for_memory(level, is_last=False)
        )
        if (is_chosen or is_unlike) and not profiler_is_running():
            self._start_step(batch, elements, is_chosen)
        mix.see(level)
        mix.steps[level] += 1

    def _start_step(self, batch: Any, elements: int, is_chosen: bool) -> None:
        rhythm, schedule, session = self._rhythm, self._schedule, self._session
        if session is None:
            listing, most = self._settings.listing, schedule.max_kept
            session = self._session = Session(rhythm.find_model(), listing=listing, max_steps=most)
            self._kept = KeptSteps(session.steps, self._mix)
            if distributed.is_initialized():  # the script may have left its group by the end
                self._rank, self._world_size = distributed.get_rank(), distributed.get_world_size()
        is_stand_in = is_chosen and schedule.only_if_last(rhythm.step)
        self._tracked = Tracked(True, is_stand_in, [batch_size_of(batch)], [elements])
        self._updated_s = None
        if not is_stand_in:
            self._mix.note_tracked(level_of(elements), leads_step=True)
        if is_chosen:
            step = rhythm.step + 1
            while schedule.only_if_last(step):
                step += 1
            self._next = schedule.next_from(step)
        session.start(rhythm.step)
        session.note_optimizers(rhythm.optimizers)
        session.note_batch(batch)
        session.hint("forward")

    @deferred()
    def _keep_step(self) -> None:
        tracked, self._tracked = self._tracked, None
        if tracked and self._session and (step := self._session.stop()):
            self._kept.add(step.index, tracked, thin_out=self._schedule.is_default)

    @deferred()
    def _deliver(self, is_training: bool) -> None:
        if self._rank:
            return
        if self._session is None or not self._session.steps:
            warn(
                f"No step was tracked among the script's {self._rhythm.step}. One begins when a "
                "module is called after an update, outside compiled code and other profilers."
            )
            return
        publisher, _ = self._published or (Publisher(self._settings, self._destination()), None)
        self._published = publisher, (trace := self._trace(self._session))
        if is_training:
            publisher.begin(trace)

    def _trace(self, session: Session) -> Trace:
        has_one_optimizer = len(self._rhythm.optimizers) == 1
        batches = [_number_batches(step) if has_one_optimizer else 1 for step in session.steps]
        waits_us = [
            sum(
                span.end_us - span.start_us for span in step.ranges if span.name.startswith(_LOADER)
            )
            for step in session.steps
        ]
        kinds = " ".join(session.trace().modules.values())
        is_sharded = "FSDP" in kinds or "FullySharded" in kinds
        varies, plain_s = self._mix.varies, self._plain_steps_s
        trace = session.trace(
            batch_size=self._kept.batch_size(),
            accumulation=max(batches),
            world_size=self._world_size,
            strategy=("fsdp" if is_sharded else "ddp") if self._world_size > 1 else None,
            batches_seen=self._mix.batches.total() if varies else None,
            plain_step_ms=1000 * (fmean if varies else median)(plain_s) if plain_s else None,
            data_wait_ms=fmean(waits_us) / 1000,
        )
        notes = (*trace.notes, *self._kept.notes(full_cycle=1))
        return replace(trace, records=self._kept.weighted(), notes=notes)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """No fault of ours reaches the script."""
        try:
            yield
        except Exception as error:
            self._stop()
            warn(f"Tracking failed and was stopped: {describe(error)}")

    def _stop(self) -> None:
        self._is_done = True
        self._unhook()
        self._update_hook.remove()
        if self._session is not None:
            self._session.discard()

    def _unhook(self) -> None:
        hook, self._call_hook = self._call_hook, None
        if hook is not None:
            hook.remove()


def _keywords_of_call() -> Any:
    """torch shows a global hook no keyword arguments, and transformers' models get only those."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame and frame.f_locals.get("kwargs")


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
