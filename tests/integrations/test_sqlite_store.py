"""A SQLite store appears whole or not at all, whoever else creates it."""

import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from lightning_jobs import new_store, wait_until
from optracker import OpTrackerError
from optracker.integrations.mlflow import sqlite_store
from optracker.integrations.mlflow.store import tracking_uri, with_store


def new_run():
    return with_store(tracking_uri(), lambda store: store.client.create_run("0"), 1).info.run_id


def names():
    return {path.name for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def quick_build(tmp_path, monkeypatch):
    """A ready store stands in for the migrations."""
    new_store("ready")
    monkeypatch.setattr(
        sqlite_store, "_built_in_memory", lambda: sqlite3.connect("ready/mlflow.db")
    )


def test_a_process_killed_in_the_migrations_leaves_nothing():
    program = """
import os, alembic.op
from optracker.integrations.mlflow.store import tracking_uri, with_store
alembic.op.create_table = lambda *arguments, **keywords: os._exit(9)
with_store(tracking_uri(), lambda store: store.client, 1)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 9
    assert names() == set()
    assert new_run()
    assert names() == {"mlflow.db"}


@pytest.mark.usefixtures("quick_build")
def test_a_store_that_the_user_made_meanwhile_is_the_one_that_stays(monkeypatch):
    build, theirs = sqlite_store._built_in_memory, []

    def slow_build():
        theirs.append(MlflowClient(new_store(".")).create_run("0").info.run_id)
        return build()

    monkeypatch.setattr(sqlite_store, "_built_in_memory", slow_build)
    ours = new_run()
    found = MlflowClient(tracking_uri()).search_runs(["0"])
    assert {run.info.run_id for run in found} == {ours, *theirs} and names() == {"mlflow.db"}


def test_a_store_that_the_user_is_creating_is_waited_for(monkeypatch):
    monkeypatch.setattr(sqlite_store, "QUIET_S", 300)
    users = threading.Thread(target=MlflowClient, args=[tracking_uri()])
    users.start()
    wait_until(Path("mlflow.db").exists)
    assert not sqlite_store.is_ready(Path("mlflow.db").resolve())
    run_id = new_run()
    users.join()
    assert MlflowClient(tracking_uri()).get_run(run_id).info.experiment_id == "0"


@pytest.mark.usefixtures("quick_build")
def test_an_empty_file_becomes_the_store():
    Path("mlflow.db").touch()
    os.utime("mlflow.db", (0, 0))
    run_id = new_run()
    assert MlflowClient(tracking_uri()).get_run(run_id).info.experiment_id == "0"


def test_a_half_made_store_is_explained_and_kept():
    with closing(sqlite3.connect("mlflow.db")) as store:
        store.execute("create table experiments (experiment_id)")
    os.utime("mlflow.db", (0, 0))
    before = Path("mlflow.db").read_bytes()
    with pytest.raises(OpTrackerError, match=r"was interrupted.*Delete or rename"):
        new_run()
    assert Path("mlflow.db").read_bytes() == before
