"""Real processes: DDP on gloo, and a parallel sweep."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient

from lightning_jobs import FILES, TINY_GPT, artifacts, run_folders, runs
from lightning_jobs import store as store

pytestmark = pytest.mark.slow


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=600,
        env=os.environ | environment,
    )
    assert done.returncode == 0, done.stderr
    # The status is only the first process's.
    assert "Traceback" not in done.stderr and "OpTrackerWarning" not in done.stderr, done.stderr
    return done.stdout


def test_ddp_and_ddp_spawn(store, tmp_path):
    (tmp_path / "temporary").mkdir()
    printed = python(
        Path(__file__).with_name("two_process_job.py"),
        MLFLOW_TRACKING_URI=store.tracking_uri,
        TMPDIR=str(tmp_path / "temporary"),
    )
    untracked = json.loads(Path("untracked-0.json").read_text())
    results = [json.loads(Path(f"{n}.json").read_text()) for n in ("ddp_spawn-0", "ddp-0", "ddp-1")]
    for result in results:
        assert result["weights"] == untracked["weights"]
        assert (result["steps"], result["facts"]) == ([5, 6, 7], [2, "ddp", 9])

    spawned, launched = runs(store)
    assert spawned.info.run_name == "spawned"
    for run, result in zip((spawned, launched), results, strict=False):
        assert run.data.metrics["step_ms/L4"] == pytest.approx(result["step_ms"])
        assert artifacts(store, run) >= FILES
    assert len(set(re.findall("Files:.*", printed))) == len(run_folders()) == 2
    assert not list(tmp_path.glob("temporary/optracker-*"))


def test_a_sweep_gives_ddps_children_one_job(store):
    python(
        *("-m", "optracker", "train", "-m", *TINY_GPT),
        *("trainer.devices=2,1", "trainer.accelerator=cpu", "trainer.max_steps=2"),
    )
    names = [run.info.run_name for run in runs(store) if "predicted_step_ms" in run.data.metrics]
    assert names == ["gpt trainer.devices=2", "gpt trainer.devices=1"]
    assert len(runs(store)) == len(run_folders()) == 2


def test_a_parallel_sweep_into_a_new_store_loses_no_run(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    printed = python(
        *("-m", "optracker", "train", "-m", *TINY_GPT, "seed=1,2,3", "trainer.max_steps=2"),
        *("hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.job.chdir=true"),
    )
    client = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
    found = runs(client)
    assert sorted(run.info.run_name for run in found) == [f"gpt seed={n}" for n in (1, 2, 3)]
    for run in found:
        assert run.info.status == "FINISHED" and artifacts(client, run) >= FILES
        assert run.info.run_id in printed.rpartition("Compare:")[2]
