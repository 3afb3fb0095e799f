"""The events of a Lightning Trainer, from a callback's hooks and from two taps."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Literal

from optracker.capture.observers import Observer
from optracker.jobs import live
from optracker.jobs.lightning import batches_per_step, from_schedule, validation_facts
from optracker.jobs.spec import JobSpec, is_kind
from optracker.loops.batches import elements_of
from optracker.loops.follower import LiveFollower
from optracker.loops.lightning_taps import Taps
from optracker.loops.readings import Reading
from optracker.settings import Settings
from optracker.trace import Step, Trace

# The ends of the names under which Lightning reports its actions to its profiler.
_STEP_BEGINS = ("run_training_batch", ".validation_step")
_VALIDATION_OR_EPOCH_END = (
    ".on_validation_model_zero_grad",
    ".val_dataloader",
    ".on_validation_model_eval",
    "_epoch_end",
)
# A batch of up to so many times a training batch's size needs no more memory without gradients.
_ROOM_WITHOUT_GRADIENTS = 4
_LARGE_VALIDATION = "validation's much larger batches, which have not been tracked yet"


class LightningSource:
    """A batch lasts from its arrival until the loader is asked again, so it holds every hook.

    A step ends with the batch that updates the weights, or under manual optimization, with any.
    """

    def __init__(
        self,
        trainer: Any,
        settings: Settings,
        observers: Sequence[Observer],
        on_answer: Callable[[], None],
        on_reading: Callable[[Reading], None],
    ) -> None:
        module, device = trainer.lightning_module, trainer.strategy.root_device
        self._trainer = trainer
        self._is_automatic: bool = module.automatic_optimization
        # On a CPU the Trainer turns 16-mixed into bf16-mixed, and keeps no record of it.
        is_bf16_on_cpu = trainer.precision == "bf16-mixed" and device.type == "cpu"
        self._may_be_fp16 = settings.precision is None and is_bf16_on_cpu
        self._fetching_for: Literal["training", "validation"] | None = None
        self._batch_idx = self._validation_batches = self._sanity_elements = 0
        self._has_fetched = False
        self._first_update = self._last_update = trainer.global_step
        self.follower = LiveFollower(
            self, module, device, settings, observers, on_answer, on_reading, started_s=time.time()
        )
        # Between its scheduled steps torch shows no sign of it, and yet a second one would crash.
        has_profiler = is_kind(trainer.profiler, "PyTorchProfiler")
        self._taps = Taps(trainer, self)
        if has_profiler:
            self.follower.give_up(
                "the Trainer has a PyTorchProfiler, and torch runs one profiler at a time. "
                '"optracker predict" reads the Chrome trace that it writes.'
            )

    # The callback's hooks.

    def start_training(self, loader_started_s: float) -> None:
        self.follower.loader_started(self._trainer.train_dataloader, loader_started_s)

    def start_batch(self, batch: Any) -> None:
        if not self.follower.has_open_batch:  # the step reads the loader itself
            self.follower.batch_arrived(batch)
        if self.follower.is_tracking:
            self.follower.session.note_batch(batch)  # it is on its device now

    def end_batch(self, batch_idx: int) -> None:
        trainer, self._batch_idx = self._trainer, batch_idx + 1
        before, self._last_update = self._last_update, trainer.global_step
        accumulates = self._is_automatic and trainer.accumulate_grad_batches != 1
        self.follower.batch_trained(ends_step=not accumulates or self._last_update != before)

    def start_validation(self) -> None:
        self.follower.interrupted()

    def end_epoch(self) -> None:
        self._batch_idx = 0
        self.follower.epoch_ended()

    # The taps.

    def start_fetch(self) -> None:
        self._fetching_for, self._has_fetched = "training", True
        self.follower.fetch_started()

    def end_fetch(self) -> None:
        self.follower.fetch_ended()

    def start_validation_fetch(self) -> None:
        self._fetching_for = "validation"
        self.follower.validation_batch_ended()

    def arrive(self, batch: Any) -> None:
        loop, self._fetching_for = self._fetching_for, None
        if loop == "training" and batch is not None:
            self.follower.batch_arrived(batch)
        elif loop == "validation" and self._trainer.sanity_checking:
            self._sanity_elements = max(self._sanity_elements, elements_of(batch))
        elif loop == "validation":
            self._validation_batches += 1
            self.follower.validation_batch_arrived(batch)

    def fail(self, error: Exception) -> None:
        self.follower.fail(error)

    # The follower's questions.

    def optimizers(self) -> Any:
        return self._trainer.optimizers

    def batches_per_step(self) -> int:
        return batches_per_step(self._trainer)

    def is_last_batch(self) -> bool:
        return bool(self._trainer.is_last_batch)

    def may_end_after(self, step: int) -> bool:
        """Whether the run ends, or is checked for an early stop, after this step."""
        trainer = self._trainer
        last_update = trainer.global_step + self._updates_per_step(step)
        if trainer.should_stop or 0 <= trainer.max_steps <= last_update:
            return True
        if trainer.early_stopping_callbacks:
            return self._ends_epoch() or self._validates_next()
        return bool(trainer.current_epoch + 1 == trainer.max_epochs) and self._ends_epoch()

    def skipped_update(self, step: Step) -> bool:
        """Lightning's `global_step` rises all the same. A GradScaler shows by its operator."""
        if any(span.name.startswith("Optimizer.step") for span in step.ranges):
            return False
        is_scaled = any(op.name == "aten::_amp_update_scale_" for op in step.operations)
        return is_scaled or (self._is_automatic and str(self._trainer.precision).startswith("16"))

    def planned_steps(self, step_count: int) -> int | None:
        return from_schedule(self._trainer, self._updates_per_step(step_count)).planned_steps

    def steps_per_epoch(self) -> float | None:
        batches = self._trainer.num_training_batches
        return math.ceil(batches / self.batches_per_step()) if math.isfinite(batches) else None

    def set_tracking(self, is_tracking: bool) -> None:
        self._taps.watch_actions(self._around if is_tracking else None)

    def completed(self, trace: Trace, step_count: int) -> Trace:
        trainer, notes = self._trainer, list(trace.notes)
        spec = live.of_lightning(trainer, self._updates_per_step(step_count))
        is_large = self._sanity_elements > _ROOM_WITHOUT_GRADIENTS * self.follower.largest_elements
        if is_large and not trace.validation:
            spec |= JobSpec(unmodelled=(_LARGE_VALIDATION,))
        facts = spec.facts(is_dry=False, on_gpu=trace.ran_on_gpu)
        if self._validation_batches:
            facts["validation_batches_per_step"] = self._validation_batches / max(step_count, 1)
        facts |= validation_facts(trainer, spec.planned_steps)
        if not self._has_fetched:
            notes.append("This Lightning did not report its fetches, so the loader is not timed.")
        if self._may_be_fp16:
            notes.append(
                'On a CPU, 16-mixed runs as bf16. To predict fp16, set precision="16-mixed".'
            )
        if trainer.enable_validation and not (
            trace.validation and "validation_batches_per_step" in facts
        ):
            notes.append("Validation has not run yet, so its time and memory are left out.")
        return replace(trace, facts=replace(trace.facts, **facts), notes=tuple(notes))

    def remove(self) -> None:
        self._taps.remove()

    def _updates_per_step(self, step_count: int) -> float:
        """The rise of `global_step` in a step. Under manual optimization each optimizer adds 1."""
        if self._is_automatic:
            return 1
        updates: int = self._last_update - self._first_update
        return updates / step_count if updates and step_count else len(self.optimizers()) or 1

    def _validates_next(self) -> bool:
        interval: Any = self._trainer.val_check_batch if self._trainer.enable_validation else 0
        batches_done = range(self._batch_idx + 1, self._batch_idx + 1 + self.batches_per_step())
        return bool(interval) and any(done % interval == 0 for done in batches_done)

    def _ends_epoch(self) -> bool:
        remaining = self._trainer.num_training_batches - self._batch_idx
        return self.is_last_batch() or bool(remaining <= self.batches_per_step())

    def _around(self, action: str, run: AbstractContextManager[Any]) -> AbstractContextManager[Any]:
        """Wrap a hook, so that a tracked step hears of it before any callback does."""
        follower = self.follower
        if action.endswith(_VALIDATION_OR_EPOCH_END):
            follower.tell(follower.interrupted)
        elif action.endswith(_STEP_BEGINS) and follower.is_in_tracked_batch:
            follower.session.hint("forward")
        elif action == "save_checkpoint" and follower.is_tracking and follower.is_in_tracked_batch:
            return self._paused(run)
        elif action.endswith(".on_save_checkpoint"):  # all that Lightning 2.4 shows of saving
            follower.tell(follower.session.pause)
        return run

    @contextmanager
    def _paused(self, run: AbstractContextManager[Any]) -> Iterator[None]:
        self.follower.tell(self.follower.session.pause)
        with run:
            yield
        self.follower.tell(self.follower.session.resume)
