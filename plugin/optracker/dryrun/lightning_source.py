"""Following a Trainer through a dry run, to the second batch of each phase."""

import sys
from typing import Any

from optracker.dryrun.follower import DryFollower, Traced
from optracker.dryrun.phases import Phases
from optracker.dryrun.state import DryState
from optracker.jobs import lightning
from optracker.loops.memory_watch import periods_of

_NO_UPDATE = "an optimizer that does not update in every batch"
_MOST_EPOCHS = 8


def follow(trainer: Any, dry: DryState, steps: DryFollower) -> None:
    package = trainer._hardware.package
    fit = _Fit(trainer, dry, steps)
    hooks = package.callbacks.LambdaCallback(
        on_train_start=lambda *_: fit.start(),
        on_train_batch_start=lambda _, __, batch, ___: fit.reach(batch),
        on_predict_batch_start=lambda _, __, batch, ___: fit.reach(batch),
        on_train_epoch_end=lambda *_: fit.end_epoch(),
        on_validation_batch_start=lambda _, __, batch, *___: steps.begin_validation(batch),
        on_validation_batch_end=lambda *_: steps.end(),
        on_predict_batch_end=lambda *_: fit.end_step(),
    )
    trainer.callbacks.insert(0, hooks)


class _Fit:
    """A step lasts until the next batch begins, so that it holds the work of every hook."""

    def __init__(self, trainer: Any, dry: DryState, steps: DryFollower) -> None:
        self._trainer, self._dry, self._steps = trainer, dry, steps
        self._is_warm = False
        self._updates = self._epochs = 0
        self._phases: Phases | None = None

    def start(self) -> None:
        """Read the run's length, and then leave out all but two plain steps."""
        trainer, dry = self._trainer, self._dry
        is_automatic = trainer.lightning_module.automatic_optimization
        updates_per_step = 1 if is_automatic else len(trainer.optimizers) or 1
        dry.spec |= lightning.from_schedule(trainer, updates_per_step)
        dry.spec |= lightning.from_trainer(trainer)
        if trainer.enable_validation and trainer.val_dataloaders is None:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.setup_data()
            trainer.training = True
        dry.validation_facts = lightning.validation_facts(trainer, dry.spec.planned_steps)
        self._steps.periods = periods_of(trainer, step_batches=1)
        self._phases = Phases(trainer, dry)
        trainer.check_val_every_n_epoch = sys.maxsize
        trainer.fit_loop.max_epochs = trainer.fit_loop.epoch_loop.max_steps = -1

    def reach(self, batch: Any) -> None:
        trainer, dry = self._trainer, self._dry
        dry.mode.computes_data = False
        if trainer.training and (batches := lightning.batches_per_step(trainer)) > 1:
            dry.ask(accumulation=batches)
            trainer.accumulate_grad_batches = 1
        self.end_step(batch)
        if self._is_warm:
            self._updates = trainer.global_step
            self._steps.begin(lambda: trainer.lightning_module, trainer.optimizers, batch)
        else:
            self._steps.report("running a first step")
        self._is_warm = True

    def end_step(self, next_batch: Any = None) -> None:
        trainer = self._trainer
        is_manual = not trainer.lightning_module.automatic_optimization and trainer.optimizers
        updates = trainer.global_step - self._updates
        if is_manual and self._steps.is_recording and updates < len(trainer.optimizers):
            self._dry.cannot_model(_NO_UPDATE)
        try:
            self._steps.end(next_batch)
        except Traced:
            if not self._begins_another_phase():
                self._validate()
                raise

    def end_epoch(self) -> None:
        """The epochs that pass meanwhile do not start anew, so the phase stays the same."""
        self._trainer.fit_loop.on_advance_start = lambda: None
        self.end_step()
        self._epochs += 1
        if self._epochs > _MOST_EPOCHS:  # it skips all its batches
            self._trainer.should_stop = True

    def _begins_another_phase(self) -> bool:
        phases, module = self._phases, self._trainer.lightning_module
        if phases is None or not self._steps.is_done or (epoch := phases.advance()) is None:
            return False
        trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
        self._dry.notes.append(
            f"From epoch {epoch} of {phases.epochs} on, weights are frozen or unfrozen, and "
            f"{trained:,} train. The step is the mean over the run, and the memory its highest."
        )
        self._steps.next_phase(epoch / phases.epochs)
        self._is_warm, self._epochs = False, 0
        return True

    def _validate(self) -> None:
        trainer = self._trainer
        if trainer.training and trainer.enable_validation and self._steps.is_done:
            trainer.validating = True
            with self._steps.trying_validation():
                trainer.fit_loop.epoch_loop.val_loop.run()
