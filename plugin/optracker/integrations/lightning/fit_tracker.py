"""Follows one `fit` batch by batch: finds its steps, times the plain ones, tracks the chosen."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from optracker.capture.observers import Observer
from optracker.capture.session import Session, profiler_is_running
from optracker.errors import describe, forgiving
from optracker.integrations.lightning import trainer_state
from optracker.integrations.lightning.coasting import Coast
from optracker.integrations.lightning.loader_clock import LoaderClock
from optracker.integrations.lightning.step_clock import StepClock
from optracker.integrations.lightning.strategies import live_strategy_facts
from optracker.integrations.lightning.taps import Taps
from optracker.integrations.lightning.validation import ValidationTracker
from optracker.integrations.signals import deferred
from optracker.integrations.steps.batches import batch_size_of, elements_of
from optracker.integrations.steps.kept_steps import KeptSteps, Tracked
from optracker.integrations.steps.mix import Mix, level_of
from optracker.integrations.steps.schedule import StepSchedule
from optracker.settings import Settings
from optracker.trace import Trace

_BETWEEN, _ARRIVED, _TRAINED = range(3)  # where the loop is with a batch
_STEP_BEGINS = ("run_training_batch", ".validation_step")
_VALIDATION_OR_EPOCH_END = (
    ".on_validation_model_zero_grad",
    ".val_dataloader",
    ".on_validation_model_eval",
    "_epoch_end",
)


class FitTracker:
    """A batch lasts from its arrival until the loader is asked again, so it holds every hook.

    A step ends with the batch that updates the weights, or under manual optimization, with any.

    Args:
        on_answer: Called between two steps, once, when enough is tracked for a first answer.

    Attributes:
        stopped: Nothing more is tracked.
        problem: Why steps that were chosen are missing, once there is a reason.
    """

    def __init__(
        self,
        trainer: Any,
        settings: Settings,
        observers: Sequence[Observer],
        on_answer: Callable[[], None],
    ) -> None:
        module = trainer.lightning_module
        self.stopped = False
        self.problem: str | None = None
        self._trainer, self._on_answer = trainer, on_answer
        self._schedule = schedule = StepSchedule(settings)
        self._session = Session(
            module,
            listing=settings.listing,
            observers=observers,
            max_steps=schedule.max_kept,
            reuse=schedule.open_ended,
        )
        self._session.note_optimizers(trainer.optimizers)
        self._mix = Mix()
        self._kept = KeptSteps(self._session.steps, self._mix)
        self._validation = ValidationTracker(self._session)
        self._clock = StepClock(trainer.strategy.root_device)
        self._loader = LoaderClock(None, 0.0)
        self._coast = Coast()
        self._automatic: bool = module.automatic_optimization
        self._may_be_fp16 = settings.precision is None and trainer_state.may_hide_fp16(trainer)
        self._step = self._batch_idx = self._elements = 0
        self._place = _BETWEEN
        self._expects: str | None = None  # which loop's batch
        self._size = (0, 0)  # the last batch's numbers, and their level
        self._in_step = self._answer_is_due = self._has_answered = False
        self._tracked: Tracked | None = None
        self._displaced = False  # the session stepped aside, and has warned
        self._next_candidate = schedule.next_from(0)
        self._updates_per_step: float = 1 if self._automatic else len(trainer.optimizers) or 1
        self._updates_at_start: int = trainer.global_step
        self._updates_before: int | None = None  # None: the step is a single batch
        self._full_cycle = 1
        has_profiler = trainer_state.runs_torch_profiler(trainer)
        self._taps = Taps(trainer, self)
        if has_profiler:
            self.give_up(
                "the Trainer has a PyTorchProfiler, and torch runs one profiler at a time. "
                '"optracker predict" reads the Chrome trace that it writes.'
            )

    def start_training(self, loader_started_s: float) -> None:
        self._loader = LoaderClock(self._trainer.train_dataloader, loader_started_s)

    def tell(self, event: Callable[..., None], *arguments: Any) -> None:
        """Call one of our methods, and let no fault through."""
        if not self.stopped:
            try:
                event(*arguments)
            except Exception as error:
                self.fail(error)

    def fail(self, error: Exception) -> None:
        with forgiving("Tracking did not stop cleanly"):
            self.give_up(f"tracking failed and was stopped ({describe(error)}).")

    # These run in every step, so they ask the Trainer as little as they can.

    def start_fetch(self) -> None:
        was_tracking, self._expects = self._tracked is not None, "training"
        if self._place == _TRAINED:
            self._close_batch()
        if self._answer_is_due and not self._in_step:
            self._answer_is_due, self._has_answered = False, True
            self._on_answer()
            self._clock.interrupt()
        if not self.stopped:
            self._loader.start_fetch(was_tracking)

    def end_fetch(self) -> None:
        self._loader.end_fetch()

    def arrive(self, batch: Any) -> None:
        if self._coast.is_on and self._place == _TRAINED:
            if self._coast.takes(batch):
                self._place = _ARRIVED
                return
            self._stop_coasting()
            self._loader.skip(1)
            self._expects = "training"
        loop, self._expects = self._expects, None
        if loop == "training":
            if batch is not None:
                self._open_batch(batch, elements_of(batch))
                self._coast_if_steady()
        elif loop == "validation":
            self._validation.arrive(batch, self._trainer.sanity_checking)
            if self._validation.tracking:
                self._taps.watch_actions(self._around)

    def start_batch(self, batch: Any) -> None:
        if self._place != _ARRIVED:  # the step reads the loader itself
            self.tell(self._open_batch, batch, 0)
        if self._tracked is not None:
            self.tell(self._session.note_batch, batch)  # now on its device

    def end_batch(self, batch_idx: int) -> None:
        self._batch_idx = batch_idx + 1
        if self._place == _ARRIVED:  # else the loader gave None
            self._place = _TRAINED

    def start_validation_fetch(self) -> None:
        self._end_validation_batch()
        self._expects = "validation"

    def _end_validation_batch(self) -> None:
        if self._validation.tracking:
            self._taps.watch_actions(None)
            self._validation.end_batch()

    def interrupt(self) -> None:
        """Validation or a new epoch begins. A batch that is still open was skipped."""
        self._stop_coasting()
        self._end_validation_batch()
        if self._place == _TRAINED:
            self._close_batch()
        elif self._place == _ARRIVED:
            self._drop_step()
        if self._tracked is not None:
            self._session.pause()
        self._clock.interrupt()
        self._loader.interrupt()

    def end_epoch(self) -> None:
        self.interrupt()
        self._batch_idx = 0
        self._loader.end_epoch()

    def give_up(self, problem: str | None = None) -> None:
        self.stopped = True
        self.problem = self.problem or problem
        self._taps.remove()
        self._drop_step()

    def finish(self) -> Trace | None:
        try:
            self._stop_coasting()
            if self._place == _TRAINED and not self.stopped:
                self.tell(self._close_batch)
        finally:
            self.give_up()
        if self._session.steps:
            counted_to_the_end = self.problem is None and not self._displaced
            if counted_to_the_end and (unreached := self._schedule.unreached(self._step)):
                self._session.notes.append(f"The fit ended before step {unreached[0]}.")
            return self.trace()
        if self.problem is None and not self._displaced:
            self.problem = self._schedule.why_none(self._step)
        return None

    def trace(self) -> Trace:
        trainer, steps, batches = self._trainer, self._kept.weighted(), self._mix.batches.total()
        facts = trainer_state.run_facts(trainer, self._updates_per_step)
        facts |= live_strategy_facts(trainer.strategy, trainer.lightning_module)
        if validated := self._validation.mix.batches.total():
            facts["validation_batches_per_step"] = validated / max(self._step, 1)
        facts |= trainer_state.validation_facts(trainer, facts.get("planned_steps"))
        accumulation = self._kept.accumulation()
        trace = self._session.trace(
            batch_size=self._kept.batch_size(),
            accumulation=accumulation,
            batches_seen=batches if self._mix.varies else None,
            plain_step_ms=self._clock.step_ms(self._mix.steps),
            **self._loader.facts(accumulation * max(round(self._loader.fetch_count / batches), 1)),
            **facts,
        )
        validation = self._validation.steps(steps[-1])
        notes = [*trace.notes, *self._kept.notes(self._full_cycle)]
        if self._may_be_fp16:
            notes.append(
                'On a CPU, 16-mixed runs as bf16. To predict fp16, set precision="16-mixed".'
            )
        is_known = validation and trace.facts.validation_batches_per_step is not None
        if trainer.enable_validation and not is_known:
            notes.append("Validation has not run yet, so its time is left out.")
        return replace(trace, records=steps, validation=validation, notes=tuple(notes))

    def _open_batch(self, batch: Any, elements: int) -> None:
        if self._place == _TRAINED:
            self._close_batch()
        if elements != self._size[0]:
            self._size = elements, level_of(elements)
        level, leads_step = self._size[1], not self._in_step
        self._place, self._in_step = _ARRIVED, True
        if leads_step:
            accumulates = self._trainer.accumulate_grad_batches != 1 and self._automatic
            self._updates_before = self._trainer.global_step if accumulates else None
            self._elements = 0
        if self._tracked is not None:
            self._session.resume()
        elif (self._step >= self._next_candidate or level not in self._mix.settled) and (
            tracked := self._choose(level, leads_step)
        ):
            self._start_tracking(tracked)
        self._mix.see(level)
        self._elements += elements
        if self._tracked is not None:
            self._note_tracked_batch(self._tracked, batch, elements, leads_step)
            return
        if leads_step and self._step and level != self._clock.untimed_level:  # step 0 warms up
            self._clock.start_step(level)
        if self._clock.timing:
            self._clock.start_batch()

    def _close_batch(self) -> None:
        self._place = _BETWEEN
        if self._clock.timing:
            self._clock.end_batch()
        if self._updates_before is not None and self._trainer.global_step == self._updates_before:
            if self._tracked is not None:
                self._session.mute()
            return
        level = self._size[1] if self._elements == self._size[0] else level_of(self._elements)
        self._mix.steps[level] += 1
        if self._clock.timing:
            self._clock.end_step(level)
        self._in_step = False
        self._step += 1
        if self._step > self._next_candidate:
            self._next_candidate = self._schedule.next_from(self._step)
        if self._tracked is not None:
            self._keep_step(self._tracked)

    def _coast_if_steady(self) -> None:
        elements, level = self._size
        is_busy = self._tracked is not None or self._clock.timing or self._answer_is_due
        is_plain = not is_busy and self._updates_before is None and level in self._mix.settled
        if is_plain and self._coast.start(self._step, elements, self._next_candidate):
            self._taps.watch_fetches(False)

    def _stop_coasting(self) -> None:
        """Each batch that it took ended one step, and began the next."""
        if not self._coast.is_on:
            return
        self._taps.watch_fetches(True)
        sizes = self._coast.stop()
        for elements in sizes:
            self._mix.steps[self._size[1]] += 1
            self._size = elements, level_of(elements)
            self._mix.see(self._size[1])
        self._step, self._elements = self._step + len(sizes), self._size[0]
        self._loader.skip(len(sizes))

    def _choose(self, level: int, leads_step: bool) -> Tracked | None:
        is_candidate = leads_step and self._step >= self._next_candidate
        if is_candidate and not self._schedule.only_if_last(self._step):
            return Tracked()
        if not self._schedule.is_default:
            self._mix.settled.add(level)
        elif (leads_step and self._mix.matters_for_time(level)) or self._mix.matters_for_memory(
            level, self._trainer.is_last_batch
        ):
            return Tracked(is_whole=leads_step)
        if is_candidate:
            self._count_updates()
            if trainer_state.may_be_last(self._trainer, self._batch_idx, self._updates_per_step):
                return Tracked(is_stand_in=True)
        return None

    def _start_tracking(self, tracked: Tracked) -> None:
        if profiler_is_running():
            self.problem = "another profiler was running, and torch runs one at a time."
            return
        self._clock.drop_step()
        self._clock.has_tracked |= not self._schedule.only_if_last(self._step)
        self._full_cycle = trainer_state.batches_per_step(self._trainer)  # a callback may change it
        self._session.note_optimizers(self._trainer.optimizers)
        self._tracked = tracked
        self._taps.watch_actions(self._around)
        self._session.start(self._step)

    def _note_tracked_batch(
        self, tracked: Tracked, batch: Any, elements: int, leads_step: bool
    ) -> None:
        tracked.samples.append(batch_size_of(batch))
        tracked.elements.append(elements)
        self._mix.note_tracked(level_of(elements), leads_step)
        self._session.note_batch(batch)
        self._session.hint("other")

    @deferred()
    def _keep_step(self, tracked: Tracked) -> None:
        self._tracked = None
        self._taps.watch_actions(None)
        self._count_updates()
        if (step := self._session.stop()) is None:
            self._displaced = True
            self.give_up()
            return
        self._kept.add(step.index, tracked, thin_out=self._schedule.is_default)
        self._answer_is_due = not self._has_answered and self._schedule.answers_after(
            step.index, len(self._session.steps), self._next_candidate
        )

    def _drop_step(self) -> None:
        self._place, self._in_step, self._tracked = _BETWEEN, False, None
        self._validation.tracking = False
        self._taps.watch_actions(None)
        self._clock.drop_step()
        self._session.discard()

    def _count_updates(self) -> None:
        """Under manual optimization, `global_step` rises with each optimizer that steps."""
        updates = self._trainer.global_step - self._updates_at_start
        if updates and self._step and not self._automatic:
            self._updates_per_step = updates / self._step

    def _around(self, action: str, run: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
        """In a tracked step we hear of each hook before any callback does, whatever their order."""
        if action.endswith(_VALIDATION_OR_EPOCH_END):
            self.tell(self.interrupt)
        elif action.endswith(_STEP_BEGINS) and (self._validation.tracking or self._place):
            self._session.hint("forward")
        elif action == "save_checkpoint" and self._place:
            return self._paused(run)
        elif action.endswith(".on_save_checkpoint"):  # all that Lightning 2.4 shows of saving
            self.tell(self._session.pause)
        return run

    @contextmanager
    def _paused(self, run: AbstractContextManager[Any]) -> Iterator[None]:
        self.tell(self._session.pause)
        with run:
            yield
        self.tell(self._session.resume)
