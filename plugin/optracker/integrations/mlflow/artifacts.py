"""Logs our files to an MLflow run and reads them back, without replacing one of the user's."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from optracker.integrations import ownership
from optracker.integrations.mlflow.store import Connection
from optracker.integrations.ownership import Fingerprints, fingerprint, usual_name

if TYPE_CHECKING:
    from mlflow.entities import Run

_FILES_TAG = "optracker-files"  # This is bookkeeping, unlike the public "optracker." tags.
_OLD_RUNS_PARAM = "optracker/device"  # Versions 0.1 and 0.2 logged it, and no tag of their files.


def log_files(
    connection: Connection, run: "Run", files: Mapping[str, bytes], scratch: Path
) -> dict[str, str]:
    """Returns the name that each file has in the run, by its usual one."""
    recorded, sizes = _recorded(run), _sizes(connection, run)
    if recorded is None and _OLD_RUNS_PARAM not in run.data.params:
        recorded = {}
    new = {usual: fingerprint(content) for usual, content in files.items()}
    ours: Fingerprints = {}
    for name, size_bytes in sizes.items():
        if not ownership.may_be_ours(name, size_bytes, recorded):
            continue
        if recorded and recorded[name] == [new.get(usual_name(name))]:
            ours[name] = recorded[name]  # It will not be replaced, so it need not be read.
            continue
        copy = connection.on_files(run, "download_artifacts", name, os.fspath(scratch))
        if ownership.is_ours(name, content := Path(copy).read_bytes(), recorded):
            ours[name] = [fingerprint(content)]

    names = {usual: ownership.choose_name(usual, ours, sizes.__contains__) for usual in files}
    changed = {
        name: [new[usual]] for usual, name in names.items() if ours.get(name) != [new[usual]]
    }
    if changed:
        _record(
            connection, run, ours | {n: known + ours.get(n, []) for n, known in changed.items()}
        )
    for name in changed:
        (scratch / name).write_bytes(files[usual_name(name)])
        # MLflow cannot log a file only if it is unchanged, so we look again at the last moment.
        if _sizes(connection, run).get(name, -1) != sizes.get(name, -1):
            return log_files(connection, connection.client.get_run(run.info.run_id), files, scratch)
        connection.on_files(run, "log_artifact", os.fspath(scratch / name))
    if changed or ours != recorded:
        _record(connection, run, ours | changed)
    return names


def find_file(connection: Connection, run: "Run", usual: str) -> str | None:
    """Returns the name that our file has in the run, if the run holds it."""
    recorded = _recorded(run)
    names = [usual] if recorded is None else [n for n in recorded if usual_name(n) == usual]
    return next(filter(_sizes(connection, run).__contains__, names), None)


def _sizes(connection: Connection, run: "Run") -> dict[str, int | None]:
    """Lists the run's root. A folder has no size."""
    listed = connection.on_files(run, "list_artifacts")
    return {file.path: None if file.is_dir else file.file_size for file in listed}


def _recorded(run: "Run") -> Fingerprints | None:
    try:
        return dict(json.loads(run.data.tags[_FILES_TAG]))
    except (KeyError, ValueError, TypeError):
        return None


def _record(connection: Connection, run: "Run", files: Fingerprints) -> None:
    connection.client.set_tag(run.info.run_id, _FILES_TAG, json.dumps(files), synchronous=True)
