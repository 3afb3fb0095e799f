"""The one live follower: it finds a loop's steps, times the plain ones and tracks the chosen."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from optracker.capture.backend import backend_of
from optracker.capture.observers import Observer
from optracker.capture.session import Session, profiler_is_running
from optracker.errors import describe, forgiving
from optracker.loops.batches import BatchShapes, elements_of, loader_sizes, pins_memory
from optracker.loops.changes import ChangeWatch
from optracker.loops.kept_steps import Tracked
from optracker.loops.ledger.occasional import BEFORE_THE_RUN
from optracker.loops.loader_clock import LoaderClock
from optracker.loops.measurements import Measurements
from optracker.loops.mix import level_of
from optracker.loops.plain_steps import PlainSteps
from optracker.loops.readings import Reading
from optracker.loops.schedule import DEFAULT_STEPS, StepSchedule
from optracker.loops.source import Source
from optracker.loops.step_choice import StepChoice
from optracker.settings import Settings
from optracker.signals import deferred
from optracker.trace import Trace

_REFRESH_S, _REFRESH_RATIO = 60.0, 4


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
        skipped: How many iterations without an update it holds, besides its own.
    """

    is_steady: bool
    elements: int = 0
    tracked: Tracked | None = None
    skipped: int = 0


class LiveFollower:
    """Send each event through `tell`, so that no fault of ours reaches the loop.

    Args:
        on_answer: Called between two steps, when enough is tracked for a first answer. It is
            called again when the work has changed, and ever more rarely in a long run.
        first_step: The number of the first step that the source reports.
        started_s: The wall-clock time at which the run began.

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
        started_s: float = 0.0,
    ) -> None:
        self.is_stopped, self.step_count = False, first_step
        self.problem: str | None = None
        self._source, self._on_answer = source, on_answer
        self._schedule = schedule = StepSchedule(settings)
        self.backend = backend_of(device)
        self.session = Session(
            model,
            listing=settings.listing,
            observers=observers,
            max_steps=schedule.max_kept,
            reuse=schedule.open_ended,
        )
        changes, uses = ChangeWatch(source.optimizers), self.session.line_uses
        self._plain = PlainSteps(self.backend, uses, changes, on_reading, started_s)
        self._clock, self._ledger = self._plain.clock, self._plain.ledger
        self._measured = measured = Measurements(
            source, self.session, self.backend, schedule, self._plain, settings.total_steps
        )
        self._mix, self._validation = measured.mix, measured.validation
        self._rounds = measured.rounds
        self._choice = StepChoice(schedule, measured.mix, source, first_step)
        self._began_s, self._refresh_s = time.monotonic(), _REFRESH_S
        self._loader_sizes: list[int] = []
        self._batch = _Batch.NONE
        self._step: _Step | None = None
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

    @property
    def largest_elements(self) -> float:
        """The count of the numbers in the largest training batch so far."""
        return math.exp(max(self._mix.batches, default=0) / 100)

    def tell(self, event: Callable[..., None], *arguments: Any) -> None:
        """An event during the capture of a CUDA graph is dropped: it could lead to a sync."""
        if not self.is_stopped:
            try:
                if self.backend.is_capturing():
                    self._measured.has_met_capture = True
                    self._clock.drop_step()
                    self._ledger.drop()
                else:
                    event(*arguments)
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        with forgiving("Tracking did not stop cleanly"):
            self.give_up(f"tracking failed and was stopped ({describe(error)}).")

    def give_up(self, problem: str | None = None) -> None:
        self.is_stopped, self.problem = True, self.problem or problem
        self._ledger.sampler.close()
        self._source.remove()
        self.step_dropped()

    # The events.

    def loader_started(self, loaders: Any, started_s: float) -> None:
        self._measured.loader = LoaderClock(loaders, started_s)
        self._loader_sizes = list(loader_sizes(loaders))
        self._measured.pins_memory = pins_memory(loaders)
        if not self.step_count:
            self._ledger.counts_first_start = self._measured.loader.restarts_workers
            self._ledger.begin(BEFORE_THE_RUN)

    def fetch_started(self, ends_batch: bool = True) -> None:
        was_tracking = self.is_tracking
        if ends_batch:
            self._close_batch()
        self._measured.loader.start_fetch(is_cold=was_tracking)

    def fetch_ended(self) -> None:
        self._measured.loader.end_fetch()

    def batch_arrived(self, batch: Any, is_steady: bool = True) -> None:
        self._close_batch()
        if self.is_stopped:
            return
        elements, leads_step = elements_of(batch), self._step is None
        level, step = level_of(elements), self._step or _Step(is_steady)
        self._step, self._batch = step, _Batch.ARRIVED
        self._measured.loader.note_batch()
        is_worth_a_look = (
            self.step_count >= self._choice.next_candidate or level not in self._mix.settled
        )
        tracked = None
        if step.tracked is not None:
            self.session.resume()
        elif is_worth_a_look and is_steady:
            tracked = self._choice.choose(self.step_count, level, leads_step)
        self._ledger.sampler.is_validating = False
        if leads_step:  # step 0 warms up
            self._plain.begin_step(self.step_count, level, is_steady and self.step_count > 0)
        if tracked is not None:
            self._measured.padding.note(batch)
            self._start_tracking(step, tracked)
        self._mix.see(level)
        step.elements += elements
        if step.tracked is not None:
            step.tracked.batches.append(BatchShapes.of(batch, self._loader_sizes))
            step.tracked.elements.append(elements)
            self._mix.note_tracked(level, leads_step)
            self.session.note_batch(batch)
            self.session.hint("other")
        elif self._clock.timing:
            self._clock.start_batch()

    def batch_trained(self, ends_step: bool, skipped: int = 0) -> None:
        """`ends_step` if the weights were updated with it, after so many `skipped` updates."""
        if self._step is not None and self._batch is _Batch.ARRIVED:
            self._step.skipped = skipped
            self._batch = _Batch.UPDATED if ends_step else _Batch.TRAINED

    def validation_batch_arrived(self, batch: Any) -> None:
        self.validation_batch_ended()
        self._ledger.sampler.is_validating = True
        # No profiler may run before the first plain steps have been timed.
        if self.session.steps or self.step_count >= DEFAULT_STEPS[0]:
            self._validation.arrive(batch)
        if self._validation.tracking:
            self._ledger.pause()
            self._clock.has_profiled = True
            self._source.set_tracking(True)

    def validation_batch_ended(self) -> None:
        if self._validation.tracking:
            self._source.set_tracking(False)
            self._validation.end_batch()
            self._ledger.resume()

    def interrupted(self) -> None:
        """Validation or a new epoch begins. A batch that is still open was skipped."""
        self.validation_batch_ended()
        if self._batch is _Batch.ARRIVED:
            self.step_dropped()
        self._close_batch(may_answer=False)
        if self.is_tracking:
            self.session.pause()
        self._clock.interrupt()
        self._measured.loader.interrupt()

    def epoch_ended(self) -> None:
        self.interrupted()
        self._measured.loader.end_epoch()
        self._ledger.ends_epoch = True

    def loader_ended(self) -> None:
        """The loader has run out. Unlike `epoch_ended`, this may come in the middle of a step."""
        self._clock.interrupt()
        self._measured.loader.interrupt()
        self._measured.loader.end_epoch()
        self._ledger.end_first_epoch()

    def step_dropped(self) -> None:
        self._batch, self._step, self._validation.tracking = _Batch.NONE, None, False
        self._source.set_tracking(False)
        self._clock.drop_step()
        self._ledger.drop()
        self.session.discard()

    # The results.

    def finish(self) -> Trace | None:
        try:
            self.tell(self._close_batch, False)
            self.tell(self._plain.finish)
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
        return self._measured.trace(self.step_count)

    def _close_batch(self, may_answer: bool = True) -> None:
        if self._step is not None and self._batch in (_Batch.TRAINED, _Batch.UPDATED):
            ends_step, self._batch = self._batch is _Batch.UPDATED, _Batch.NONE
            if self._clock.timing:
                self._clock.end_batch()
            if ends_step:
                self._close_step(self._step)
            elif self.is_tracking:
                self.session.mute()
        if self._is_answer_due and may_answer and self._step is None:
            self._answer()

    def _answer(self) -> None:
        self._is_answer_due = False
        self._ledger.pause()
        facts = self.trace().facts
        samples = facts.batch_size and facts.batch_size * (facts.accumulation or 1)
        self._plain.readings.samples_per_step = samples
        self._plain.readings.tell()
        self._on_answer()
        self._clock.interrupt()
        self._ledger.resume()

    def _close_step(self, step: _Step) -> None:
        level, number, plain = level_of(step.elements), self.step_count, self._plain
        self._mix.steps[level] += 1
        plain.end_step(number, level, is_steady=not step.skipped)
        self._step = None
        self.step_count += 1 + step.skipped
        if step.skipped:
            self._schedule.delay(number + 1, step.skipped)
        if step.tracked is not None:
            step.tracked.was_skipped = step.skipped > 0
            self._keep(step.tracked)
            self._ledger.resume()
        elif self.step_count > self._choice.next_candidate and step.is_steady:
            self._choice.look_ahead(self.step_count)
        self._measured.memory.step_ended(number, step.tracked is not None)
        if plain.change is not None:
            change, plain.change = plain.change, None
            self._is_answer_due |= self._rounds.meet(change, self.step_count)
            if change.kind == "host" and self._rounds.awaits_answer:
                self._measured.loader.forget_fetches()
            if self._schedule.is_default:
                self._choice.look_ahead(self.step_count)
        if not self._rounds.awaits_answer:
            elapsed_s = time.monotonic() - self._began_s
            if plain.is_slowed or elapsed_s > self._refresh_s:
                self._is_answer_due, plain.is_slowed = True, False
                self._refresh_s = max(self._refresh_s, elapsed_s * _REFRESH_RATIO)

    def _start_tracking(self, step: _Step, tracked: Tracked) -> None:
        if profiler_is_running():
            self.problem = "another profiler was running, and torch runs one at a time."
            return
        self._clock.drop_step()
        self._clock.has_profiled = True
        self._ledger.pause()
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
        schedule, rounds = self._schedule, self._rounds
        tracked.was_skipped |= self._source.skipped_update(step)
        rounds.keep(step, tracked, self.session.has_compiled, self.step_count)
        if self.step_count > self._choice.next_candidate or not schedule.open_ended:
            self._choice.look_ahead(self.step_count)
        if rounds.awaits_answer and self._measured.kept.has_steady:
            kept = len(self.session.steps)
            self._is_answer_due = schedule.answers_after(
                step.index, kept, self._choice.next_candidate
            )
            rounds.awaits_answer = not self._is_answer_due
            elapsed_s = time.monotonic() - self._began_s
            self._refresh_s = max(self._refresh_s, elapsed_s * _REFRESH_RATIO)
