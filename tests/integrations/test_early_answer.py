"""The answer while training runs, and what is left of it when a run ends badly."""

import json
import os
import signal
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from hydra import compose, initialize
from hydra.core.hydra_config import HydraConfig

from lightning_jobs import (
    FILES,
    Net,
    artifacts,
    at_step,
    broken_server,
    fit,
    loader,
    our_warnings,
    runs,
    same_weights,
    wait_until,
)
from lightning_jobs import store as store
from optracker import OpTrackerCallback, load_trace
from optracker.integrations import answer, early_answer, run_folder
from optracker.integrations.hydra.logger import impatient_logger
from optracker.integrations.mlflow.manifest import Manifest
from optracker.integrations.mlflow.runs import Destination, LoggedRun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("store")]


@pytest.fixture
def ctrl_c():
    """Presses Ctrl-C. Lightning ignores it from then on, which is undone afterwards."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_the_trace_is_saved_at_once_and_another_process_does_the_rest(store, capsys, monkeypatch):
    monkeypatch.setattr(early_answer, "START_DELAY_S", 0)
    monkeypatch.setattr(early_answer, "UPLOAD_DELAY_S", 0)
    callback, printed, assessed = OpTrackerCallback(targets=[], output_dir="out"), [], []
    assess = answer.assess
    monkeypatch.setattr(answer, "assess", lambda *a: assessed.append(1) or assess(*a))

    def look():
        assert load_trace("out/trace.json.gz") == callback.trace and "H100" in callback.predictions
        wait_until(
            lambda: printed.append(capsys.readouterr().out) or "MLflow: " in "".join(printed)
        )
        assert "Files:  out" in "".join(printed) and not assessed
        assert {path.name for path in Path("out").iterdir()} >= FILES
        (run,) = runs(store)
        assert run.info.status == "RUNNING" and artifacts(store, run) >= FILES
        assert run.data.metrics["predicted_step_ms"] == callback.predictions["H100"].run_time_ms
        store.log_text(run.info.run_id, "mine", "predictions.csv")
        Path("out/predictions.csv").write_text("mine")

    with our_warnings() as messages:
        model = fit([callback], at_step(8, look))
    (run,) = runs(store)
    assert (messages, run.info.status) == ([], "FINISHED") and same_weights(model, fit([]))
    assert "MLflow: " not in capsys.readouterr().out
    for folder in (Path("out"), Path(store.download_artifacts(run.info.run_id, ""))):
        assert (folder / "predictions.csv").read_text() == "mine"
        assert (folder / "optracker-predictions.csv").read_text().startswith("gpu,")


def test_a_short_fit_starts_no_process_although_it_was_planned_to_be_long(store, monkeypatch):
    class Stopping(Net):
        def on_train_epoch_end(self):
            self.trainer.should_stop = True

    started, popen = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: started.append(a) or popen(*a, **k))
    monkeypatch.setattr(early_answer, "START_DELAY_S", 300)
    fit([OpTrackerCallback(targets=[])], Stopping, max_epochs=10**6)
    assert "optracker" not in str(started)
    assert "optracker-answer" not in [thread.name for thread in threading.enumerate()]
    assert [run.info.status for run in runs(store)] == ["FINISHED"]


@pytest.mark.parametrize("moment", ["packed", "assess"])
def test_ctrl_c_again_and_again_keeps_the_trace_and_ends_the_run(
    moment, ctrl_c, store, monkeypatch
):
    work = getattr(answer, moment)
    monkeypatch.setattr(answer, moment, lambda *a: (ctrl_c(), ctrl_c(), work(*a))[-1])
    with pytest.raises(SystemExit):
        fit([OpTrackerCallback(targets=[], output_dir="out")])
    assert load_trace("out/trace.json.gz").steps == [5, 6, 7]
    (run,) = runs(store)
    assert run.info.status == "KILLED" and artifacts(store, run) >= FILES


def test_nothing_needs_the_temporary_folder(store, monkeypatch):
    def lose_it():
        monkeypatch.setattr(tempfile, "tempdir", str(Path("gone").absolute()))

    with our_warnings() as messages:
        fit([OpTrackerCallback(targets=[], output_dir="out")], at_step(1, lose_it))
    assert not messages and artifacts(store, *runs(store)) >= FILES
    assert {path.name for path in Path("out").iterdir()} >= FILES and not [
        *Path().rglob("*.partial")
    ]


def test_the_end_brings_the_answer_up_to_date(store, capsys, monkeypatch):
    monkeypatch.setattr(early_answer, "START_DELAY_S", 0)

    def growing():
        return torch.utils.data.DataLoader([*loader(9), *loader(1, 4000)], None)

    waiting = at_step(8, lambda: wait_until(lambda: "Files:" in capsys.readouterr().out))
    fit([callback := OpTrackerCallback(targets=[], output_dir="out")], waiting, growing)
    assert load_trace("out/trace.json.gz").steps == callback.trace.steps == [5, 6, 7, 9]
    assert capsys.readouterr().out.count("what has changed since the summary") == 1
    (run,) = runs(store)
    assert run.data.metrics["predicted_step_ms"] == callback.predictions["H100"].run_time_ms


@pytest.mark.parametrize(
    ("error", "advice"),
    [(torch.OutOfMemoryError(), "optracker dry-run"), (KeyboardInterrupt(), "Set steps=[2]")],
)
def test_an_end_before_the_tracked_steps_says_what_to_do(error, advice, monkeypatch):
    def fail():
        raise error

    monkeypatch.setattr("signal.signal", lambda *arguments: None)  # Lightning ignores Ctrl-C after
    with our_warnings() as messages, pytest.raises((torch.OutOfMemoryError, SystemExit)):
        fit([OpTrackerCallback()], at_step(3, fail))
    assert len(messages) == 1 and advice in messages[0]


def write_run(name, revision=0):
    manifest = Manifest(id=name, revision=revision, time_ms=0, destination=Destination(""))
    run_folder.write(
        Path("out"), manifest, dict.fromkeys(FILES, f"{name}{revision or ''}".encode())
    )


def runs_in(folder):
    files = [folder / name for name in FILES if (folder / name).exists()]
    ids = [json.loads(path.read_text())["id"] for path in folder.glob("mlflow.json")]
    return [*(path.read_text() for path in files), *ids]


def die_after(moves, monkeypatch):
    left = iter(range(moves))

    def dying(move):
        def attempt(*paths):
            if next(left, None) is None:
                raise InterruptedError
            move(*paths)

        return attempt

    monkeypatch.setattr(os, "replace", dying(os.replace))
    monkeypatch.setattr(run_folder, "place_new", dying(run_folder.place_new))


@pytest.mark.parametrize("moves", range(len(FILES) + 2))
def test_a_death_during_an_update_leaves_every_file_ours(moves, monkeypatch):
    write_run("run", 1)
    with monkeypatch.context() as patch, pytest.raises(InterruptedError):
        die_after(moves, patch)
        write_run("run", 2)
    _, files, replaced = run_folder.read(Path("out"))
    assert (files.keys(), replaced) == (FILES, [])


def test_a_late_early_answer_does_not_replace_the_last():
    write_run("run", 4)
    write_run("run", 3)
    assert Path("out/trace.json.gz").read_text() == "run4"


@pytest.mark.parametrize("moves", range(len(FILES) + 1))
def test_a_death_at_any_moment_leaves_no_mix_of_two_runs(moves, monkeypatch):
    write_run("old")
    folder = Path("out")
    (folder / "mine.txt").write_text("the user's")
    die_after(moves, monkeypatch)
    with pytest.raises(InterruptedError):
        write_run("new")
    assert runs_in(folder) == (["new"] * moves or ["old"])
    assert not (folder / "trace.json.gz").exists() and (folder / "mine.txt").exists()


def test_of_many_writers_one_has_the_folder():
    threads = [threading.Thread(target=write_run, args=[f"run{number}"]) for number in range(8)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    found = runs_in(Path("out"))
    assert len(found) == len(FILES) + 1 and len(set(found)) == 1


def test_mlflow_gets_its_own_files_when_another_run_has_taken_the_folder(store):
    taking_over = at_step(9, lambda: write_run("other"))
    fit([callback := OpTrackerCallback(targets=[], output_dir="out")], taking_over)
    logged = store.download_artifacts(runs(store)[0].info.run_id, "trace.json.gz")
    assert load_trace(logged) == load_trace("out/trace.json.gz") == callback.trace


def test_a_job_of_the_users_own_sweep_is_named_by_its_overrides(store, monkeypatch):
    with initialize(version_base=None):
        config = compose(overrides=["+lr=0.1", "+db=//"], return_hydra_config=True)
    config.hydra.overrides.task[1] = "+db=https://me:secret@host"
    monkeypatch.setattr(HydraConfig.instance(), "cfg", config)
    fit([OpTrackerCallback(targets=[])], max_steps=2)
    (run,) = runs(store)
    assert run.info.run_name == "Net +lr=0.1 +db=https://host"
    assert (run.data.params["hydra/lr"], run.data.params["hydra/db"]) == ("0.1", "https://host")


def test_the_commands_logger_gives_a_dead_server_one_chance():
    with broken_server("hanging") as address, our_warnings() as messages:
        logger = impatient_logger(pl, LoggedRun(address, "0", "a" * 32), limit_s=0.2)

        class Logging(Net):
            def training_step(self, batch, batch_idx):
                self.log("loss", loss := self.loss(batch))
                return loss

        trainer = pl.Trainer(
            accelerator="cpu",
            logger=logger,
            max_steps=3,
            log_every_n_steps=1,
            enable_checkpointing=False,
        )
        trainer.fit(Logging(), loader())
    assert trainer.global_step == 3
    assert len(messages) == 1 and "no longer logged" in messages[0]
