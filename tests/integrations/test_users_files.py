"""A file that we did not write is never replaced, in a folder or in an MLflow run."""

import json
import os
import shutil
from pathlib import Path

import mlflow
import pytest

from lightning_jobs import FILES, ROOT, artifacts, fit, runs
from lightning_jobs import store as store
from optracker import OpTrackerCallback, load_trace
from optracker.cli import main
from optracker.integrations.mlflow.runs import download_trace

pytestmark = pytest.mark.usefixtures("store")

LOGGED = FILES | {"report.html"}
RELEASED = ROOT / "tests" / "released" / "0.1.0" / "run"


def log(**settings):
    fit([callback := OpTrackerCallback(1, targets=[], output_dir="out", **settings)], max_steps=2)
    return callback


def listing():
    return {path.name for path in Path("out").glob("[!.]*")}


def logged_text(store, run_id, name):
    return Path(store.download_artifacts(run_id, name)).read_text("utf-8")


@pytest.mark.parametrize("kind", ["file", "folder", "link", "broken link"])
def test_whatever_has_one_of_our_names_in_the_folder_stays(kind, store, capsys):
    names = LOGGED | {"mlflow.json"}
    Path("out").mkdir()
    Path("target").write_text("mine")
    for path in (Path("out", name) for name in names):
        if kind == "file":
            path.write_text('{"version": 1}')
        elif kind == "folder":
            path.mkdir()
        else:
            path.symlink_to("../target" if kind == "link" else "../nothing")

    def identities():
        return [(s.st_ino, s.st_mtime_ns) for s in (os.lstat(f"out/{name}") for name in names)]

    before = identities()
    log()
    second = log(device="T4")

    assert identities() == before and Path("target").read_text() == "mine"
    assert listing() == names | {f"optracker-{name}" for name in names}
    assert load_trace("out/optracker-trace.json.gz") == second.trace
    assert "ours is optracker-report.html" in capsys.readouterr().out
    assert main(["upload", "out"]) == 0
    assert [artifacts(store, run) for run in runs(store)] == [LOGGED, LOGGED]


def test_a_file_of_ours_that_the_user_has_edited_is_theirs(capsys):
    log()
    edited = Path("out/predictions.csv").read_text().replace("H100", "mine")
    Path("out/predictions.csv").write_text(edited)
    assert main(["upload", "out"]) == 0
    assert "predictions.csv has changed" in capsys.readouterr().out
    log()
    assert Path("out/predictions.csv").read_text() == edited
    assert listing() == LOGGED | {"mlflow.json", "optracker-predictions.csv"}


def test_the_users_artifacts_stay_and_links_and_readers_follow_ours(store, capsys):
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run(experiment_id="0") as active:
        run_id = active.info.run_id
        mine = [*(LOGGED - {"summary.svg"}), "summary.svg/inside", "optracker-report.html"]
        for name in mine:
            mlflow.log_text("mine", name)
        log()
        second = log(device="T4")
    assert main(["upload", "out"]) == 0

    (run,) = runs(store)
    assert {logged_text(store, run_id, name) for name in mine} == {"mine"}
    assert len(artifacts(store, run)) == 2 * len(LOGGED) + 1
    assert "T4" in logged_text(store, run_id, "optracker-predictions.csv")
    assert f"{run_id}/artifacts/optracker-2-report.html" in capsys.readouterr().out
    assert "optracker-2-report.html" in run.data.tags["mlflow.note.content"]
    assert load_trace(download_trace(run_id, "down")) == second.trace
    assert main(["compare", run_id, "out/trace.json.gz"]) == 0


def test_an_artifact_that_the_user_logs_during_our_upload_stays(store, monkeypatch):
    log_artifact = mlflow.MlflowClient.log_artifact

    def log_theirs_too(client, run_id, path, *folder):
        log_artifact(client, run_id, path, *folder)
        if path.endswith("trace.json.gz"):
            store.log_text(run_id, "mine", "report.html")

    monkeypatch.setattr(mlflow.MlflowClient, "log_artifact", log_theirs_too)
    log()
    (run,) = runs(store)
    assert logged_text(store, run.info.run_id, "report.html") == "mine"
    assert artifacts(store, run) == LOGGED | {"optracker-report.html"}


def test_a_releases_files_are_replaced_but_not_the_users_among_them(store):
    shutil.copytree(RELEASED, "out", copy_function=shutil.copyfile)
    mine = {"operations.csv", "findings.md"}  # That release wrote no findings.md.
    for name in mine:
        Path("out", name).write_text("mine")
    mlflow.set_tracking_uri(store.tracking_uri)
    with mlflow.start_run(experiment_id="0") as active:
        mlflow.log_params(json.loads(Path("out/mlflow.json").read_text())["params"])
        for name in LOGGED:
            mlflow.log_artifact(f"out/{name}")
        callback = log()

    (run,) = runs(store)
    assert (
        artifacts(store, run)
        == listing() - {"mlflow.json"}
        == LOGGED | {f"optracker-{name}" for name in mine}
    )
    assert {Path("out", name).read_text() for name in mine} == {"mine"}
    assert {logged_text(store, active.info.run_id, name) for name in mine} == {"mine"}
    assert load_trace(download_trace(active.info.run_id, "down")) == callback.trace


def test_the_report_command_replaces_only_its_own_unchanged_report(capsys):
    command = ["report", str(RELEASED / "trace.json.gz")]
    assert (main(command), main(command)) == (0, 0)
    assert [path.name for path in Path().glob("*.html")] == ["report.html"]
    edited = Path("report.html").read_text("utf-8").replace("Classifier", "Mine")
    Path("report.html").write_text(edited, "utf-8")
    assert main(command) == 0
    assert Path("report.html").read_text("utf-8") == edited
    assert "Wrote optracker-report.html" in capsys.readouterr().out
