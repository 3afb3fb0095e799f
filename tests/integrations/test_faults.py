"""Whatever breaks, training goes on and what was tracked is kept."""

import errno
import shlex
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

from lightning_jobs import (
    FILES,
    Net,
    artifacts,
    broken_server,
    fit,
    our_warnings,
    run_folders,
    runs,
    tracked,
)
from lightning_jobs import store as store
from optracker import OpTrackerCallback, OpTrackerWarning, load_trace
from optracker.capture.session import Session
from optracker.cli import main
from optracker.integrations import answer, publishing
from optracker.integrations.hydra import job

pytestmark = pytest.mark.usefixtures("store")


@pytest.mark.parametrize("kind", ["down", "hanging", "failing"])
def test_a_broken_server_leaves_the_files_and_a_command_that_logs_them(kind, store, monkeypatch):
    assert publishing.UPLOAD_LIMIT_S + job._OPEN_LIMIT_S < 15
    monkeypatch.setattr(publishing, "UPLOAD_LIMIT_S", 0.5)
    with broken_server(kind) as address, our_warnings() as messages:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address.replace("//", "//me:secret@"))
        fit([callback := OpTrackerCallback(targets=[], output_dir="my files")])
    (message,) = messages
    assert address in message and "H100" in callback.predictions
    assert "secret" not in message + Path("my files/mlflow.json").read_text()

    program, *command = shlex.split(message.rpartition("run: ")[2])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.tracking_uri)
    assert (program, main(command), main(command)) == ("optracker", 0, 0)
    (run,) = runs(store)
    assert run.info.status == "FINISHED"
    assert artifacts(store, run) >= FILES
    assert len(store.get_metric_history(run.info.run_id, "predicted_step_ms")) == 1


def test_a_store_that_is_no_database_is_a_warning(monkeypatch):
    Path("notes.db").write_text("my notes")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///notes.db")
    tracked(warns="not a SQLite database")
    assert Path("notes.db").read_text() == "my notes"


def test_without_mlflow_and_hydra_the_files_are_on_disk(monkeypatch):
    for name in ("mlflow", "hydra", "hydra.core.hydra_config"):
        monkeypatch.setitem(sys.modules, name, None)
    tracked(warns="pip install mlflow")
    assert {path.name for path in run_folders()[0].iterdir()} >= FILES


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError("mine"), "FAILED"), (KeyboardInterrupt(), "KILLED")]
)
def test_an_exception_in_a_tracked_step_keeps_the_steps_before_it(
    error, status, store, monkeypatch
):
    class Failing(Net):
        def training_step(self, batch, batch_idx):
            if batch_idx == 7:
                raise error
            return self.loss(batch)

    monkeypatch.setattr("signal.signal", lambda *arguments: None)  # Lightning ignores Ctrl-C after
    with pytest.raises((ValueError, SystemExit)) as raised, our_warnings():
        fit([OpTrackerCallback(targets=[])], Failing)
    assert error in (raised.value, raised.value.__context__)  # Lightning exits on Ctrl-C
    assert not torch.autograd._profiler_enabled()
    assert load_trace(run_folders()[0] / "trace.json.gz").steps == [5, 6]
    assert [run.info.status for run in runs(store)] == [status]


def test_a_folder_that_cannot_be_written_is_a_warning_and_mlflow_gets_the_files(
    store, tmp_path, monkeypatch
):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("taken").write_text("a file")
    tracked({"output_dir": "taken/out"}, warns="The files are in")
    assert artifacts(store, *runs(store)) >= FILES


def test_a_full_disk_is_a_warning_and_leaves_no_half_file(tmp_path, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert "H100" in tracked(warns="No space left").predictions
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["mlflow.db"]


def test_a_fault_in_capture_stops_tracking_and_keeps_the_steps_before_it(monkeypatch):
    build = Session._build

    def fail_the_second(session, recorder):
        return 1 / 0 if session.steps else build(session, recorder)

    monkeypatch.setattr(Session, "_build", fail_the_second)
    assert tracked(warns="ZeroDivisionError").trace.steps == [5]
    assert not torch.autograd._profiler_enabled()


def test_a_fault_in_prediction_still_logs_the_trace(store, monkeypatch):
    monkeypatch.setattr(answer, "assess", lambda *arguments: 1 / 0)
    tracked(warns="There are no predictions")
    assert artifacts(store, *runs(store)) == {"trace.json.gz"}


def test_warnings_as_errors_do_not_end_the_run(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error", OpTrackerWarning)
        fit([OpTrackerCallback([50])])
    assert "There is no trace" in capsys.readouterr().err
