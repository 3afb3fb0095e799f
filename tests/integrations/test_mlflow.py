"""Which run is logged to and what it holds, read back through MLflow's own client."""

import csv
import json
import sqlite3
import threading
from pathlib import Path

import mlflow
import pytest
from mlflow import MlflowClient

from lightning_jobs import FILES, QUIET, Net, artifacts, fit, loader, new_store, run_folders, runs
from lightning_jobs import store as store
from optracker import OpTrackerCallback, OpTrackerError, load_trace
from optracker.cli import main
from optracker.integrations.mlflow import store as mlflow_store
from optracker.integrations.mlflow.runs import LoggedRun, compare_address, download_trace

pytestmark = pytest.mark.usefixtures("store")


def log(trainer=None, **settings):
    fit([callback := OpTrackerCallback(**{"targets": [], "steps": 1} | settings)], **trainer or {})
    return callback


def test_a_new_run_in_the_working_folder(store, capsys):
    callback = log(steps=None, device="L4", targets="T4", blacklist={"ops": "aten::relu"})
    (run,) = runs(store)
    assert (run.info.status, mlflow.active_run()) == ("FINISHED", None)
    assert store.get_experiment(run.info.experiment_id).name == "optracker"
    assert f"/#/experiments/1/runs/{run.info.run_id}" in capsys.readouterr().out

    metrics, params = run.data.metrics, run.data.params
    assert metrics["measured_step_ms"] == callback.trace.run_time_ms
    assert metrics["predicted_step_ms"] == metrics["step_ms/L4"]
    assert metrics["step_ms/T4"] == callback.predictions["T4"].run_time_ms
    assert (params["optracker/device"], params["optracker/targets"]) == ("L4", "[T4]")
    assert params["optracker/blacklist.ops"] == "[aten::relu]"
    assert "L4" in run.data.tags["mlflow.note.content"]

    assert artifacts(store, run) >= FILES
    with Path(store.download_artifacts(run.info.run_id, "operations.csv")).open() as file:
        rows = {(row["name"], row["phase"], row["module"]) for row in csv.DictReader(file)}
    assert ("aten::linear", "forward", "head") in rows
    assert load_trace(download_trace(run.info.run_id, "down")) == callback.trace


def test_runs_with_other_settings_have_the_same_keys(store):
    log(device="L4", targets="T4")
    log(device="T4", targets="L4", precision="16-mixed", blacklist={"modules": "head"})
    one, other = (run.data for run in runs(store))
    assert (one.params.keys(), one.metrics.keys()) == (other.params.keys(), other.metrics.keys())


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_the_loggers_run_comes_first(package, store):
    lightning = pytest.importorskip(package)
    elsewhere = MlflowClient(new_store("elsewhere"))
    logger = lightning.loggers.MLFlowLogger("mine", tracking_uri=elsewhere.tracking_uri)
    mlflow.set_tracking_uri(store.tracking_uri)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = Net().body

        def training_step(self, batch, batch_idx):
            return self.layers(batch[0]).sum()

        configure_optimizers = Net.configure_optimizers

    with mlflow.start_run(experiment_id="0"):
        arguments = QUIET | {"logger": logger, "callbacks": [OpTrackerCallback(targets=[])]}
        lightning.Trainer(**arguments, max_steps=2).fit(Model(), loader())
        mlflow.set_tracking_uri(store.tracking_uri)  # the logger has changed it
    (run,) = runs(elsewhere)
    assert run.info.run_id == logger.run_id and artifacts(elsewhere, run) >= FILES
    assert not runs(store)[0].data.metrics


def test_two_fits_in_the_active_run_keep_it_open_and_keep_its_description(store):
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run(experiment_id="0", description="My notes"):
        log(device="L4")
        second = log(device="T4")
        (run,) = runs(store)
    assert run.info.status == "RUNNING"
    assert run.data.metrics["predicted_step_ms"] == second.predictions["T4"].run_time_ms
    assert (run.data.params["optracker/device"], run.data.tags["optracker/device"]) == ("L4", "T4")
    description = run.data.tags["mlflow.note.content"]
    assert description.startswith("My notes") and "T4" in description and "L4" not in description


def test_the_environment_names_the_store_and_the_experiment(store, monkeypatch):
    elsewhere = MlflowClient(new_store("else where"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///else where/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "模型 'a'")
    log()
    (run,) = runs(elsewhere)
    assert elsewhere.get_experiment(run.info.experiment_id).name == "模型 'a'"
    assert artifacts(elsewhere, run) >= FILES and not runs(store)


def test_an_upload_that_broke_off_is_finished_without_duplicates(store, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="optracker upload"):
        patch.setattr(MlflowClient, "log_artifact", lambda *arguments: 1 / 0)
        log()
    assert [run.info.status for run in runs(store)] == ["FINISHED"]
    assert main(["upload", str(*run_folders())]) == 0
    (run,) = runs(store)
    assert artifacts(store, run) >= FILES
    assert len(store.get_metric_history(run.info.run_id, "predicted_step_ms")) == 1


def test_a_folder_goes_to_another_store_once(store):
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run(experiment_id="0"):
        log(output_dir="out")
    other = MlflowClient(new_store("other"))
    for _ in range(2):
        assert main(["upload", "out", "--tracking-uri", other.tracking_uri]) == 0
    assert [run.data.metrics for run in runs(other)] == [runs(store)[0].data.metrics]


def test_upload_says_what_is_wrong_with_a_folder(capsys):
    log(output_dir="out")
    manifest = Path("out/mlflow.json")
    whole = json.loads(manifest.read_text())
    for text, cause in [
        ("{", "damaged"),
        ("[]", "damaged"),
        (json.dumps(whole | {"files": ["../mlflow.db"]}), "outside its folder"),
        (json.dumps(whole | {"files": ["gone.csv"]}), "missing"),
        (json.dumps(whole | {"version": 2}), "Upgrade"),
    ]:
        manifest.write_text(text)
        assert main(["upload", "out"]) == 2
        assert cause in capsys.readouterr().err
    assert main(["upload", "nowhere"]) == 2
    assert "folder of one run" in capsys.readouterr().err


def test_download_says_what_is_missing(store):
    empty = store.create_run("0").info.run_id
    for run_id, uri, cause in [
        ("0" * 32, None, "has no run"),
        (empty, None, "holds no trace.json.gz"),
        (empty, "sqlite:///typo.db", "no such store"),
    ]:
        with pytest.raises(OpTrackerError, match=cause):
            download_trace(run_id, "down", uri)
    assert not Path("typo.db").exists()


@pytest.mark.parametrize("name", ["a b", "50%20off", "模型"])
def test_the_default_store_is_in_the_working_folder_whatever_its_name(name, tmp_path, monkeypatch):
    (tmp_path / name).mkdir()
    monkeypatch.chdir(name)
    assert mlflow_store.sqlite_file(mlflow_store.tracking_uri()) == Path.cwd() / "mlflow.db"


def test_the_compare_address_is_on_the_server_without_its_password():
    uri = "https://me:pw@ml.example/"
    address = compare_address(
        [LoggedRun(uri, "1", run, mlflow_store.ui_address(uri)) for run in "ab"]
    )
    assert address == (
        "https://ml.example/#/compare-runs?runs=%5B%22a%22%2C%22b%22%5D&experiments=%5B%221%22%5D"
    )


def test_a_locked_sqlite_store_is_waited_for(store):
    uri = f"{store.tracking_uri}?timeout=0.05"  # SQLite's own patience, 5 s by default
    MlflowClient(uri).search_experiments()
    other = sqlite3.connect("mlflow.db", isolation_level=None, check_same_thread=False)
    other.execute("begin exclusive")
    threading.Timer(1, other.close).start()
    assert mlflow_store.with_store(uri, lambda c: c.client.create_run("0"), 0.1).info.run_id
