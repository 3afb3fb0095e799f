"""What is around `training_step`: hooks, callbacks, logging, the loader and validation."""

import pickle
import time
from dataclasses import replace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.profilers import SimpleProfiler

from lightning_jobs import QUIET, Net, fit, loader, operations, silent
from optracker import predict
from optracker.analysis import assess
from optracker.settings import Settings


class Busy(pl.Callback):
    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        batch[0].erf()

    def on_train_batch_end(self, trainer, pl_module, *arguments):
        pl_module.head.weight.detach().erfc()
        time.sleep(0.02)

    def on_validation_start(self, trainer, pl_module):
        torch.ones(3).erfinv()

    on_train_epoch_end = on_validation_start


class Validated(Net):
    validated = 0

    def validation_step(self, batch, batch_idx):
        self.validated += not self.trainer.sanity_checking
        self.log("score", self(batch[0]).mean())


def names(trace):
    return [[(op.name, op.phase) for op in step.operations] for step in trace.records]


def test_the_order_of_callbacks_changes_nothing():
    job = {"data": lambda: loader(8), "validation": lambda: loader(1), "val_check_interval": 6}
    first, last = silent(), silent()
    fit([first, Busy()], Validated, **job)
    fit([Busy(), last], Validated, **job)
    assert names(first.trace) == names(last.trace)
    for step in names(first.trace):
        extra = [pair for pair in step if "erf" in pair[0]]
        assert extra == [("aten::erf", "other"), ("aten::erfc", "other")]
    # The callback's sleep is in the measured step, and is no wait for data.
    assert first.trace.facts.plain_step_ms > 20 > first.trace.facts.data_wait_ms


def test_the_batchs_transfer_and_a_logged_value_belong_to_the_step():
    class Logging(Net):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0].erf(), batch[1]

        def training_step(self, batch, batch_idx):
            self.log("loss", loss := self.loss(batch), prog_bar=True)
            return loss

    fit([plain := silent()])
    fit([logging := silent()], Logging)
    assert len(operations(logging.trace, "aten::erf")) == 1
    assert [sum(predict(c.trace, "L4").syncs.values()) for c in (plain, logging)] == [0, 1]


def test_saving_a_checkpoint_is_no_part_of_a_step():
    class Saving(Net):
        def on_save_checkpoint(self, checkpoint):
            torch.ones(1).erf()

    saver = ModelCheckpoint("saved", every_n_train_steps=7)
    fit([callback := silent(), saver], Saving, enable_checkpointing=True)
    assert callback.trace.steps == [5, 6, 7] and not operations(callback.trace, "aten::erf", 6)


def test_the_trainers_profiler_works_on_and_the_trainer_can_be_pickled():
    copies = []

    class Pickling(pl.Callback):
        def on_train_batch_end(self, trainer, *arguments):
            copies.append(pickle.loads(pickle.dumps((trainer.profiler, trainer.precision_plugin))))

    profiler = SimpleProfiler()
    trainer = pl.Trainer(**QUIET, max_steps=3, profiler=profiler, callbacks=[silent(), Pickling()])
    trainer.fit(Net(), loader())
    assert trainer.profiler is profiler and "convert_input" not in vars(trainer.precision_plugin)
    assert len(profiler.recorded_durations["[_TrainingEpochLoop].train_dataloader_next"]) == 3
    assert type(copies[0][0]) is SimpleProfiler and copies[0][1].convert_input(1) == 1


@pytest.mark.parametrize(
    "schedule",
    [
        {"max_epochs": 3, "check_val_every_n_epoch": 2},
        {"max_epochs": 2, "val_check_interval": 0.3, "accumulate_grad_batches": 2},
        {"max_epochs": -1, "max_steps": 25, "val_check_interval": 4},
        {"max_epochs": 2, "val_check_interval": 7, "check_val_every_n_epoch": None},
    ],
)
def test_the_first_answer_foresees_the_runs_validation(schedule):
    callback, early = silent(), []
    callback._deliver = lambda *_: early.append(callback.trace)
    model = fit([callback], Validated, validation=lambda: loader(3), **schedule)
    facts = early[0].facts
    assert facts.validation_batches_per_step * facts.planned_steps == pytest.approx(model.validated)

    trace = replace(callback.trace, facts=replace(facts, occasional_costs=None))
    run = assess(trace, Settings(targets=[])).headline
    step = run.prediction
    total_ms = facts.planned_steps * step.run_time_ms + model.validated * step.validation_batch_ms
    assert run.hours * 3.6e6 == pytest.approx(total_ms)

    # Twice the batch halves an epoch's steps, and leaves its validations as they are.
    larger = assess(trace, Settings(targets=[], batch_size=8)).headline
    ratio = 2 if facts.validation_follows_epochs else 1
    assert larger.validation_ms == pytest.approx(ratio * run.validation_ms)


def test_validation_counts_towards_memory_with_the_optimizers_state():
    def wide():
        return loader(1, batch_size=100_000)

    fit([callback := silent()], Validated, validation=wide, max_steps=8)  # only the sanity check
    assert predict(callback.trace, "L4").fits is None

    fit([callback := silent()], Validated, validation=wide)
    memory = predict(callback.trace, "L4").memory
    assert memory.activations_bytes > 100_000 * 12 * 4
    assert memory.optimizer_bytes >= 2 * 4 * sum(p.numel() for p in Net().parameters())


def test_validation_that_has_not_been_seen_is_named():
    job = {"validation": lambda: loader(1), "max_steps": 8, "num_sanity_val_steps": 0}
    fit([callback := silent()], Validated, **job)
    assert any(note.startswith("Validation has not run yet") for note in callback.trace.notes)
