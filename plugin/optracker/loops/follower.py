"""The one live follower: it finds a loop's steps, times the plain ones and tracks the chosen."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Protocol

import torch

from optracker.capture.backend import backend_of
from optracker.capture.observers import Observer
from optracker.capture.session import Session, profiler_is_running
from optracker.errors import describe, forgiving
from optracker.loops.batches import BatchShapes, elements_of, loader_sizes
from optracker.loops.kept_steps import KeptSteps, Tracked
from optracker.loops.loader_clock import LoaderClock
from optracker.loops.memory_watch import MemoryWatch
from optracker.loops.mix import Mix, level_of
from optracker.loops.readings import Reading
from optracker.loops.schedule import StepSchedule
from optracker.loops.step_clock import StepClock
from optracker.loops.validation import ValidationTracker
from optracker.settings import Settings
from optracker.signals import deferred
from optracker.trace import Trace


class Source(Protocol):
    """What a follower may ask of the source of its events."""

    def optimizers(self) -> Sequence[torch.optim.Optimizer]: ...

    def batches_per_step(self) -> int:
        """How many batches arrive in a whole step."""

    def is_last_batch(self) -> bool:
        """Whether the batch that has just arrived is known to end its epoch."""

    def may_end_after(self, step: int) -> bool:
        """Whether the run may end with this step, which is about to begin."""

    def set_tracking(self, is_tracking: bool) -> None:
        """Told when the profiler starts and stops, for hooks that an untracked step can spare."""

    def completed(self, trace: Trace, step_count: int) -> Trace:
        """The trace with the facts and notes that only the source knows."""

    def remove(self) -> None:
        """Remove every hook. No more events are wanted."""


class _Batch(Enum):
    """The state of the loop's latest batch. A batch is over when the next is asked for."""

    NONE = auto()
    ARRIVED = auto()
    TRAINED = auto()
    UPDATED = auto()  # it has been trained, and ends its step


@dataclass
class _Step:
    """The step that is going on.

    Attributes:
        is_steady: False for one that stands for no other. It is neither timed nor tracked.
        elements: The count of the numbers in its batches so far.
        tracked: Its batches, if it is being tracked.
    """

    is_steady: bool
    elements: int = 0
    tracked: Tracked | None = None


class LiveFollower:
    """Send each event through `tell`, so that no fault of ours reaches the loop.

    Args:
        on_answer: Called between two steps, once, when enough is tracked for a first answer.
        first_step: The number of the first step that the source reports.

    Attributes:
        is_stopped: Whether tracking has ended.
        problem: Why steps that were chosen are missing, once there is a reason.
        step_count: The number of the step that is going on, or of the next.
    """

    def __init__(
        self,
        source: Source,
        model: torch.nn.Module,
        device: torch.device,
        settings: Settings,
        observers: Sequence[Observer],
        on_answer: Callable[[], None],
        on_reading: Callable[[Reading], None],
        first_step: int = 0,
    ) -> None:
        self.is_stopped, self.step_count = False, first_step
        self.problem: str | None = None
        self._source = source
        self._on_answer: Callable[[], None] | None = on_answer
        self._schedule = schedule = StepSchedule(settings)
        self.session = Session(
            model,
            listing=settings.listing,
            observers=observers,
            max_steps=schedule.max_kept,
            reuse=schedule.open_ended,
        )
        self._mix = Mix()
        self._kept = KeptSteps(self.session.steps, self._mix)
        self._validation = ValidationTracker(self.session)
        self._clock, self._loader = StepClock(device), LoaderClock(None, 0.0)
        self._memory = MemoryWatch(self.session, backend_of(device))
        self._on_reading = on_reading
        self._loader_sizes: list[int] = []
        self._batch = _Batch.NONE
        self._step: _Step | None = None
        self._next_candidate = schedule.next_from(first_step)
        self._is_answer_due = False
        self._was_displaced = False  # the session stepped aside, and has warned

    @property
    def is_tracking(self) -> bool:
        """Whether a training step is being tracked."""
        return self._step is not None and self._step.tracked is not None

    @property
    def is_in_tracked_batch(self) -> bool:
        """Whether a training or validation batch is being tracked right now."""
        return self._validation.tracking or (self.is_tracking and self._batch is not _Batch.NONE)

    @property
    def has_open_batch(self) -> bool:
        """Whether a training batch has arrived, and has not been trained yet."""
        return self._batch is _Batch.ARRIVED

    def tell(self, event: Callable[..., None], *arguments: Any) -> None:
        if not self.is_stopped:
            try:
                event(*arguments)
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        with forgiving("Tracking did not stop cleanly"):
            self.give_up(f"tracking failed and was stopped ({describe(error)}).")

    def give_up(self, problem: str | None = None) -> None:
        self.is_stopped, self.problem = True, self.problem or problem
        self._source.remove()
        self.step_dropped()

    # The events.

    def loader_started(self, loaders: Any, started_s: float) -> None:
        self._loader = LoaderClock(loaders, started_s)
        self._loader_sizes = list(loader_sizes(loaders))

    def fetch_started(self, ends_batch: bool = True) -> None:
        was_tracking = self.is_tracking
        if ends_batch:
            self._close_batch()
        self._loader.start_fetch(is_cold=was_tracking)

    def fetch_ended(self) -> None:
        self._loader.end_fetch()

    def batch_arrived(self, batch: Any, is_steady: bool = True) -> None:
        self._close_batch()
        if self.is_stopped:
            return
        elements, leads_step = elements_of(batch), self._step is None
        level, step = level_of(elements), self._step or _Step(is_steady)
        self._step, self._batch = step, _Batch.ARRIVED
        self._loader.note_batch()
        is_worth_a_look = self.step_count >= self._next_candidate or level not in self._mix.settled
        if step.tracked is not None:
            self.session.resume()
        elif is_worth_a_look and is_steady and (tracked := self._choose(level, leads_step)):
            self._start_tracking(step, tracked)
        self._mix.see(level)
        step.elements += elements
        if step.tracked is not None:
            step.tracked.batches.append(BatchShapes.of(batch, self._loader_sizes))
            step.tracked.elements.append(elements)
            self._mix.note_tracked(level, leads_step)
            self.session.note_batch(batch)
            self.session.hint("other")
            return
        if leads_step and is_steady and self.step_count:  # step 0 warms up
            self._clock.start_step(level)
        if self._clock.timing:
            self._clock.start_batch()

    def batch_trained(self, ends_step: bool) -> None:
        """`ends_step` if the weights were updated with it."""
        if self._batch is _Batch.ARRIVED:
            self._batch = _Batch.UPDATED if ends_step else _Batch.TRAINED

    def validation_batch_arrived(self, batch: Any, is_sanity_check: bool = False) -> None:
        self.validation_batch_ended()
        self._validation.arrive(batch, is_sanity_check)
        if self._validation.tracking:
            self._source.set_tracking(True)

    def validation_batch_ended(self) -> None:
        if self._validation.tracking:
            self._source.set_tracking(False)
            self._validation.end_batch()

    def interrupted(self) -> None:
        """Validation or a new epoch begins. A batch that is still open was skipped."""
        self.validation_batch_ended()
        if self._batch is _Batch.ARRIVED:
            self.step_dropped()
        self._close_batch(may_answer=False)
        if self.is_tracking:
            self.session.pause()
        self._clock.interrupt()
        self._loader.interrupt()

    def epoch_ended(self) -> None:
        self.interrupted()
        self._loader.end_epoch()

    def loader_ended(self) -> None:
        """The loader has run out. Unlike `epoch_ended`, this may come in the middle of a step."""
        self._clock.interrupt()
        self._loader.interrupt()
        self._loader.end_epoch()

    def step_dropped(self) -> None:
        self._batch, self._step, self._validation.tracking = _Batch.NONE, None, False
        self._source.set_tracking(False)
        self._clock.drop_step()
        self.session.discard()

    # The results.

    def finish(self) -> Trace | None:
        try:
            self.tell(self._close_batch, False)
        finally:
            self.give_up()
        is_counted = self.problem is None and not self._was_displaced
        if not self.session.steps:
            self.problem = self._schedule.why_none(self.step_count) if is_counted else self.problem
            return None
        if is_counted and (unreached := self._schedule.unreached(self.step_count)):
            self.session.notes.append(f"The fit ended before step {unreached[0]}.")
        return self.trace()

    def trace(self) -> Trace:
        steps, accumulation = self._kept.weighted(), self._kept.accumulation()
        trace = self.session.trace(
            batch_size=self._kept.batch_size(),
            accumulation=accumulation,
            batches_seen=self._mix.batches.total() if self._mix.varies else None,
            plain_step_ms=self._clock.step_ms(self._mix.steps),
            **self._loader.facts(accumulation * self._loader.fetches_per_batch),
        )
        validation, notes = self._validation.steps(steps[-1]), (*trace.notes, *self._kept.notes())
        trace = replace(trace, records=steps, validation=validation, notes=notes)
        return self._memory.completed(self._source.completed(trace, self.step_count))

    def _close_batch(self, may_answer: bool = True) -> None:
        if self._step is not None and self._batch in (_Batch.TRAINED, _Batch.UPDATED):
            ends_step, self._batch = self._batch is _Batch.UPDATED, _Batch.NONE
            if self._clock.timing:
                self._clock.end_batch()
            if ends_step:
                self._close_step(self._step)
            elif self.is_tracking:
                self.session.mute()
        if self._is_answer_due and may_answer and self._step is None and self._on_answer:
            on_answer, self._on_answer, self._is_answer_due = self._on_answer, None, False
            on_answer()
            self._clock.interrupt()

    def _close_step(self, step: _Step) -> None:
        level = level_of(step.elements)
        self._mix.steps[level] += 1
        if self._clock.timing:
            self._clock.end_step(level)
        self._step = None
        self.step_count += 1
        if self.step_count > self._next_candidate and step.is_steady:
            self._next_candidate = self._schedule.next_from(self.step_count)
        if step.tracked is not None:
            self._keep(step.tracked)
        self._memory.step_ended(self.step_count - 1, step.tracked is not None)

    def _choose(self, level: int, leads_step: bool) -> Tracked | None:
        mix, number = self._mix, self.step_count
        is_candidate = leads_step and number >= self._next_candidate
        if is_candidate and not self._schedule.only_if_last(number):
            return Tracked()
        if not self._schedule.is_default:
            mix.settled.add(level)
        elif (leads_step and mix.matters_for_time(level)) or mix.matters_for_memory(
            level, self._source.is_last_batch()
        ):
            return Tracked(is_whole=leads_step)
        if is_candidate and self._source.may_end_after(number):
            return Tracked(is_stand_in=True)
        return None

    def _start_tracking(self, step: _Step, tracked: Tracked) -> None:
        if profiler_is_running():
            self.problem = "another profiler was running, and torch runs one at a time."
            return
        self._clock.drop_step()
        self._clock.has_tracked |= not self._schedule.only_if_last(self.step_count)
        tracked.full_cycle = self._source.batches_per_step()  # a callback may change it
        self.session.note_optimizers(self._source.optimizers())
        step.tracked = tracked
        self._source.set_tracking(True)
        self.session.start(self.step_count)

    @deferred()
    def _keep(self, tracked: Tracked) -> None:
        self._source.set_tracking(False)
        if (step := self.session.stop()) is None:
            self._was_displaced = True
            self.give_up()
            return
        self._kept.add(step.index, tracked, thin_out=self._schedule.is_default)
        self._is_answer_due = self._on_answer is not None and self._schedule.answers_after(
            step.index, len(self.session.steps), self._next_candidate
        )
