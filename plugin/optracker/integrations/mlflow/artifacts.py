"""Logs our files to an MLflow run and reads them back, without replacing one of the user's."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from optracker.errors import OpTrackerError
from optracker.integrations import ownership
from optracker.integrations.mlflow.store import Connection
from optracker.integrations.ownership import Fingerprints, fingerprint, usual_name

if TYPE_CHECKING:
    from mlflow.entities import Run

_FILES_TAG = "optracker.files"
_OLD_RUNS_PARAM = "optracker/device"  # Versions 0.1 and 0.2 logged it, and no tag of their files.


def log_files(
    connection: Connection, run: "Run", files: Mapping[str, bytes], scratch: Path
) -> dict[str, str]:
    """Returns the name that each file has in the run, by its usual one."""
    recorded, names = _recorded(run), {}
    if recorded is None:
        old = _sizes(connection, run) if _OLD_RUNS_PARAM in run.data.params else {}
        recorded = _our_files(connection, run, old, None, scratch)
    for usual, content in files.items():
        sizes, new = _sizes(connection, run), fingerprint(content)
        namesakes = {name: size for name, size in sizes.items() if usual_name(name) == usual}
        ours = _our_files(connection, run, namesakes, recorded, scratch)
        name = names[usual] = ownership.choose_name(usual, ours, sizes.__contains__)
        recorded = {other: known for other, known in recorded.items() if usual_name(other) != usual}
        if ours.get(name) != [new]:
            (scratch / name).write_bytes(content)
            _record(connection, run, recorded | {name: [*ours.get(name, []), new]})
            # MLflow cannot log a file only if it is unchanged, so we look again at the last moment.
            if _sizes(connection, run).get(name, -1) != sizes.get(name, -1):
                raise OpTrackerError(f"something else logged {name} at the same moment")
            connection.on_files(run, "log_artifact", os.fspath(scratch / name))
        recorded[name] = [new]
    _record(connection, run, recorded)
    return names


def find_file(connection: Connection, run: "Run", usual: str) -> str | None:
    """Returns the name that our file has in the run, if the run holds it."""
    recorded = _recorded(run)
    names = [usual] if recorded is None else [n for n in recorded if usual_name(n) == usual]
    return next(filter(_sizes(connection, run).__contains__, names), None)


def _our_files(
    connection: Connection,
    run: "Run",
    sizes: Mapping[str, int | None],
    recorded: Fingerprints | None,
    scratch: Path,
) -> Fingerprints:
    """Returns those of the listed files that still hold what we logged."""
    ours = {}
    for name, size_bytes in sizes.items():
        if ownership.may_be_ours(name, size_bytes, recorded):
            copy = connection.on_files(run, "download_artifacts", name, os.fspath(scratch))
            if ownership.is_ours(name, content := Path(copy).read_bytes(), recorded):
                ours[name] = [fingerprint(content)]
    return ours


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
