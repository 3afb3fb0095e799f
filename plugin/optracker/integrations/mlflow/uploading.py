"""Logging a run to MLflow, at the end of `fit` or any time later, once."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from optracker.errors import OpTrackerError
from optracker.errors.redaction import redact_config
from optracker.integrations.mlflow import curve_file
from optracker.integrations.mlflow.artifacts import log_files
from optracker.integrations.mlflow.manifest import RUNNING, Manifest
from optracker.integrations.mlflow.runs import LoggedRun, experiment_of, find_run
from optracker.integrations.mlflow.store import Connection, ui_address, with_store
from optracker.integrations.ownership import REPORT_FILE

if TYPE_CHECKING:
    from mlflow.entities import Run

_ORIGIN_TAG = "optracker.origin"  # on a run that we created: the manifest that it was made for
_UPLOADED_TAG = "optracker.uploaded"  # set last: the manifest that the run holds in full
_DESCRIPTION_TAG = "mlflow.note.content"
_OURS_FROM_HERE = "<!-- optracker -->"
_VALUE_LENGTH = 5000
_METRICS_PER_BATCH = 800


def upload(
    manifest: Manifest, files: Mapping[str, bytes], folder: Path, limit_s: float
) -> LoggedRun:
    """Logs these files, by their usual names, and the curves. `folder` is the run's own."""
    points = curve_file.read(folder, manifest.id)

    def log(connection: Connection) -> LoggedRun:
        run = _log(connection, manifest, files, Path(scratch))
        curve_file.log(run.run_id, manifest.id, points, connection)
        return run

    with _scratch(folder) as scratch:
        return with_store(manifest.destination.tracking_uri, log, limit_s)


def _scratch(folder: Path) -> tempfile.TemporaryDirectory[str]:
    """MLflow logs only from disk. The temporary folder may be full, so it is the second choice."""
    for parent in (folder, None):
        try:
            return tempfile.TemporaryDirectory(".partial", ".", parent, ignore_cleanup_errors=True)
        except OSError as error:
            reason = error.strerror
    raise OpTrackerError(f'Cannot write in "{folder}" or in the temporary folder: {reason}')


def _log(
    connection: Connection, manifest: Manifest, files: Mapping[str, bytes], scratch: Path
) -> LoggedRun:
    """Every step can be repeated, so an upload that broke off is finished by the next."""
    run = _run_for(connection, manifest)
    run_id = run.info.run_id
    content = f"{manifest.id}-{manifest.revision}" if manifest.revision else manifest.id
    try:
        if run.data.tags.get(_UPLOADED_TAG) != content:
            _log_figures(connection, run, manifest)
        names = log_files(connection, run, files, scratch)
        run = connection.client.get_run(run_id)  # The user may have described it meanwhile.
        ours = manifest.description.replace(REPORT_FILE, names.get(REPORT_FILE, REPORT_FILE))
        for key, value in (_description(run, ours) | {_UPLOADED_TAG: content}).items():
            if run.data.tags.get(key) != value:
                connection.client.set_tag(run_id, key, value, synchronous=True)
    finally:
        is_ours = run.data.tags.get(_ORIGIN_TAG) == manifest.id
        if is_ours and manifest.status not in (RUNNING, run.info.status):
            connection.client.set_terminated(run_id, manifest.status)
    ui = ui_address(connection.uri)
    return LoggedRun(connection.uri, run.info.experiment_id, run_id, ui, names)


def _run_for(connection: Connection, manifest: Manifest) -> "Run":
    destination = manifest.destination
    if destination.run_id and (run := find_run(connection, destination.run_id)):
        return run
    experiment_id = experiment_of(connection, destination)
    made_before = f"tags.`{_ORIGIN_TAG}` = '{manifest.id}'"
    runs: list[Run] = connection.client.search_runs([experiment_id], made_before, max_results=1)
    if runs:
        return runs[0]
    return connection.client.create_run(
        experiment_id, tags={_ORIGIN_TAG: manifest.id}, run_name=destination.run_name
    )


def _log_figures(connection: Connection, run: "Run", manifest: Manifest) -> None:
    from mlflow.entities import Metric, Param, RunTag

    logged = run.data.params
    # A folder that an old version wrote may hold secrets.
    params = {key: value[:_VALUE_LENGTH] for key, value in redact_config(manifest.params).items()}
    # A param cannot change, so a later fit's new value goes in a tag of the same name.
    changed = {
        key: value
        for key, value in params.items()
        if logged.get(key, value) != value or key in run.data.tags
    }
    tags = manifest.tags | changed
    connection.client.log_batch(
        run.info.run_id,
        params=[Param(key, value) for key, value in params.items() if key not in logged],
        tags=[RunTag(key, value) for key, value in tags.items()],
        synchronous=True,
    )
    # With the manifest's own time, a store knows a repeated metric for the one that it has.
    metrics = [Metric(key, value, manifest.time_ms, 0) for key, value in manifest.metrics.items()]
    for start in range(0, len(metrics), _METRICS_PER_BATCH):
        batch = metrics[start : start + _METRICS_PER_BATCH]
        connection.client.log_batch(run.info.run_id, metrics=batch, synchronous=True)


def _description(run: "Run", ours: str) -> dict[str, str]:
    """The user's own words stay, above ours."""
    theirs = run.data.tags.get(_DESCRIPTION_TAG, "").partition(_OURS_FROM_HERE)[0].rstrip()
    text = f"{theirs}\n\n{_OURS_FROM_HERE}\n\n{ours}".lstrip()
    return {_DESCRIPTION_TAG: text} if ours and (not theirs or len(text) <= _VALUE_LENGTH) else {}
