"""Which steps the callback tracks, what it leaves behind, and how it takes its settings."""

import gc
import inspect
import pickle
import random
import time
import weakref
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.nn.modules import module as torch_module
from torch.utils.data import DataLoader

from lightning_jobs import (
    FILES,
    Net,
    at_step,
    fit,
    loader,
    operations,
    run_folders,
    runs,
    tracked,
    wait_until,
)
from lightning_jobs import store as store
from optracker import Observer, OpTrackerCallback, OpTrackerError, get_device, load_trace, predict
from optracker.integrations import early_answer
from optracker.integrations.lightning import trainer_state
from optracker.loops.schedule import MAX_KEPT_STEPS
from optracker.settings import Settings

pytestmark = pytest.mark.usefixtures("store")


@pytest.mark.parametrize(
    ("settings", "job", "steps"),
    [
        ({}, {"max_steps": 7}, [5, 6]),
        ({}, {"max_steps": 4}, [3]),
        ({}, {"max_epochs": 2, "limit_train_batches": 2}, [3]),
        ({}, {"max_epochs": 3, "limit_train_batches": 3, "accumulate_grad_batches": 2}, [5]),
        ({"steps": [0, 9, 99]}, {}, [0, 9]),
        ({"every_n_steps": 4}, {}, [4, 8]),
        ({"every_n_steps": 1}, {"max_steps": 2}, [0, 1]),
        ({"sample_probability": 1}, {"max_steps": 2}, [0, 1]),
    ],
)
def test_which_steps_are_tracked(settings, job, steps):
    assert tracked(settings, **job).trace.steps == steps


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"steps": [50]}, "before step 50"),
        ({"every_n_steps": 50}, "every_n_steps=50"),
        ({"sample_probability": 0}, "drew none"),
    ],
)
def test_a_fit_without_a_chosen_step_says_why(settings, reason, store):
    callback = tracked(settings, warns=reason)
    assert (callback.trace, runs(store)) == (None, [])
    with pytest.raises(KeyError, match="no fit has tracked a step"):
        callback.predictions["H100"]


def test_sampling_and_logging_leave_the_users_generators_alone():
    def states():
        return random.getstate(), torch.get_rng_state().tolist()

    fit([callback := OpTrackerCallback(sample_probability=0.5, targets=[])])
    ours = states()
    fit([])
    assert ours == states()
    assert 0 < len(callback.trace.steps) < 10


def test_the_files_the_summary_and_the_predictions(capsys, tmp_path):
    (tmp_path / "mine.yaml").write_text("name: Mine\nextends: L4\n")
    callback = tracked({"device": "A100", "targets": ["H100", "T4", "mine.yaml"], "tf32": True})
    (folder,) = run_folders()
    assert {path.name for path in folder.iterdir()} >= FILES
    assert load_trace(folder / "trace.json.gz") == callback.trace
    assert str(folder) in capsys.readouterr().out

    predictions = callback.predictions
    assert list(predictions) == ["A100-SXM-80GB", "H100-SXM", "Mine"]
    for name in ("h100", "NVIDIA H100 80GB HBM3", get_device("H100")):
        assert predictions[name] is predictions["H100-SXM"]
    assert predictions["mine"] is predictions["mine.yaml"]
    assert predictions["H100"].run_time_ms == predict(callback.trace, "H100", tf32=True).run_time_ms
    assert "L4" not in predictions and "no such GPU" not in predictions
    with pytest.raises(KeyError, match="no TF32"):
        predictions["T4"]


@pytest.mark.parametrize("bar", [pl.callbacks.TQDMProgressBar, pl.callbacks.RichProgressBar])
def test_the_progress_bar_does_not_cut_into_the_summary(bar, capsys, monkeypatch):
    monkeypatch.setattr(early_answer, "START_DELAY_S", 0)
    folder = "a_folder_with_a_name_so_long_that_it_would_be_wrapped_" * 2
    callback = OpTrackerCallback(targets=[], output_dir=folder)
    shown, show = [], trainer_state.show_above_progress_bar
    monkeypatch.setattr(trainer_state, "show_above_progress_bar", lambda *a: shown.append(show(*a)))
    waiting = at_step(8, lambda: wait_until(lambda: shown))
    fit([callback, bar()], waiting, enable_progress_bar=True)
    before, _, rest = capsys.readouterr().out.partition("\noptracker:")
    summary, files, after = rest.partition(f"Files:  {folder}\n")
    assert files and "Epoch" not in summary and "10/10" in after and "10/10" not in before


def test_the_wait_for_data_is_measured_on_plain_steps():
    class Slow(list):
        def __getitem__(self, index):
            time.sleep(0.02)
            return super().__getitem__(index)

    callback = tracked(data=lambda: DataLoader(Slow(loader(6)), batch_size=None))
    facts = callback.trace.facts
    assert facts.plain_step_ms > facts.data_wait_ms >= 20
    assert callback.predictions["H100"].bound_by == "data"


@pytest.mark.parametrize(
    ("job", "planned"),
    [({"max_epochs": 2}, (20, True)), ({"max_epochs": -1, "max_steps": 6}, (6, False))],
)
def test_the_planned_length(job, planned):
    facts = tracked(**job).trace.facts
    assert (facts.planned_steps, facts.steps_follow_epochs) == planned


def test_overrides_hold_for_one_fit(monkeypatch):
    callback = OpTrackerCallback([1], device="T4", targets=[], output_dir="out")
    monkeypatch.setenv("OPTRACKER_OVERRIDES", "steps=[3, 4] device=L4")
    fit([callback])
    assert (callback.trace.steps, list(callback.predictions)) == ([3, 4], ["L4"])
    monkeypatch.delenv("OPTRACKER_OVERRIDES")
    assert list(callback.predictions) == ["L4"]
    fit([callback])
    assert (callback.trace.steps, list(callback.predictions)) == ([1], ["T4"])
    assert load_trace("out/trace.json.gz").steps == [1]


def test_switched_off_it_leaves_nothing(monkeypatch, store, capsys):
    monkeypatch.setenv("OPTRACKER_OVERRIDES", "enabled=false")
    assert tracked().trace is None
    assert (runs(store), capsys.readouterr().out) == ([], "")
    assert not Path("optracker_runs").exists()


def test_a_wrong_override_fails_before_the_first_step(monkeypatch):
    class Untouched(Net):
        def training_step(self, batch, batch_idx):
            pytest.fail("training started")

    monkeypatch.setenv("OPTRACKER_OVERRIDES", "device=T4")
    with pytest.raises(OpTrackerError, match="T4 has no bf16"):
        fit([OpTrackerCallback(precision="bf16-mixed")], Untouched)


@pytest.mark.parametrize(
    "settings", [{"precision": "fp17"}, {"gpus": 1, "nodes": 2}, {"observers": [print]}]
)
def test_the_constructor_refuses_what_would_fail_after_training(settings):
    with pytest.raises(OpTrackerError, match=next(iter(settings)).rstrip("s")):
        OpTrackerCallback(**settings)


def test_the_constructor_takes_every_setting_with_its_default():
    parameters = dict(inspect.signature(OpTrackerCallback).parameters)
    del parameters["observers"]
    assert {name: p.default for name, p in parameters.items()} == vars(Settings())


def test_observers_and_the_blacklist_reach_the_trace():
    class Names(Observer):
        def __init__(self):
            self.seen = set()

        def on_start(self, op):
            self.seen.add((op.step, op.name))

    names = Names()
    callback = tracked({"observers": [names], "steps": 2, "blacklist": {"modules": "body"}})
    assert (2, "aten::addmm") in names.seen
    assert [op.module for op in operations(callback.trace, "aten::linear")] == ["head"]


def test_a_used_callback_can_be_pickled():
    copy = pickle.loads(pickle.dumps(tracked({"steps": 1})))
    fit([copy])
    assert copy.trace.steps == [1]


def test_an_untracked_step_has_no_hook_in_torch():
    hooked = []

    class Watching(Net):
        def training_step(self, batch, batch_idx):
            hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
            hooked.append(bool(hooks) or torch.autograd._profiler_enabled())
            return self.loss(batch)

    fit([OpTrackerCallback([1, 3], targets=[])], Watching, max_steps=5)
    assert hooked == [False, True, False, True, False]


def test_an_interval_keeps_the_newest_steps_and_no_tensor():
    batches = []

    class Remembering(pl.Callback):
        def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
            batches.append(weakref.ref(batch[0]))

    callback = OpTrackerCallback(every_n_steps=1, targets=[])
    model = fit([callback, Remembering()], data=lambda: loader(MAX_KEPT_STEPS + 3))
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert callback.trace.steps == list(range(3, MAX_KEPT_STEPS + 3))
    assert weight() is None
    assert not any(batch() is not None for batch in batches)
