"""Makes sure that a SQLite store is whole before MLflow opens it.

MLflow creates a store in place, by migrations that take seconds. An interruption, or a second
client in those seconds, breaks the store for good. So we build ours in memory and then link it in.
"""

import glob
import sqlite3
import threading
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

from optracker.errors import OpTrackerError
from optracker.files import place_new

QUIET_S = 10.0
"""An unfinished store that has not changed for this long is no longer being created."""

_building = threading.Lock()  # Alembic, which runs the migrations, keeps its state in globals.


def is_ready(path: Path) -> bool:
    """Creates the store if there is none. Returns False while someone else is creating it."""
    with _building:
        if not path.exists():
            _create(path)
    tables, has_experiment, version = _inspect(path)
    if has_experiment:  # MLflow adds the default experiment last.
        return True
    if _was_just_changed(path):
        return False
    if not tables:
        with _building, closing(_built_in_memory()) as built:
            if _inspect(path)[0] or _was_just_changed(path):
                return False
            _copy(built, path)  # This is one transaction, into the file that is there.
    elif "experiments" in tables and version != _latest_version():
        raise OpTrackerError(
            f'its creation was interrupted, so it holds no runs. Delete or rename "{path}", and a '
            "new store will be made"
        )
    return True


def _create(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(_built_in_memory()) as built:
        try:
            _copy(built, partial := path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial"))
            place_new(partial, path)
        except (OSError, sqlite3.Error):
            if not path.exists():  # Otherwise someone else was quicker, and their store stays.
                raise
        finally:
            # Once the store exists, nobody needs a copy, and one may be a killed process's.
            copies = f".{glob.escape(path.name)}.{'?' * 32}.partial*"
            for copy in path.parent.glob(copies) if path.exists() else [partial]:
                copy.unlink(missing_ok=True)


def _built_in_memory() -> sqlite3.Connection:
    from mlflow import MlflowClient

    name = f"file:{uuid.uuid4().hex}?cache=shared"
    built = sqlite3.connect(f"{name}&mode=memory", uri=True)
    # SQLAlchemy would choose a deprecated pool for "memory". Only SQLite decodes this escaped "y".
    MlflowClient(f"sqlite:///{name}&mode=memor%2579&uri=true").get_experiment("0")
    return built


def _copy(built: sqlite3.Connection, path: Path) -> None:
    with closing(sqlite3.connect(path)) as target:
        built.backup(target)


def _inspect(path: Path) -> tuple[set[str], bool, str | None]:
    """Returns the store's tables, whether it has an experiment, and its schema's version."""
    with closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as store:

        def first(table: str, column: str) -> str | None:
            row = table in tables and store.execute(f"select {column} from {table}").fetchone()
            return str(row[0]) if row else None

        try:
            tables = {name for (name,) in store.execute("select tbl_name from sqlite_master")}
        except sqlite3.DatabaseError as error:
            if "not a database" in str(error):  # MLflow would retry such a file for minutes.
                raise OpTrackerError("the file is not a SQLite database") from None
            raise
        return tables, bool(first("experiments", "1")), first("alembic_version", "version_num")


def _was_just_changed(path: Path) -> bool:
    for file in (path, Path(f"{path}-journal"), Path(f"{path}-wal")):
        with suppress(FileNotFoundError):
            if abs(time.time() - file.stat().st_mtime) < QUIET_S:
                return True
    return False


def _latest_version() -> str:
    from mlflow.store.db.utils import _get_latest_schema_revision

    return str(_get_latest_schema_revision())
