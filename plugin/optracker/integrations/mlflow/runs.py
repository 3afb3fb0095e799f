"""Choosing, opening and reading MLflow runs."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote, urlencode

from optracker.errors import OpTrackerError
from optracker.errors.redaction import redact
from optracker.integrations.mlflow import artifacts, databricks
from optracker.integrations.mlflow import store as mlflow_store
from optracker.integrations.mlflow.store import Connection
from optracker.integrations.ownership import REPORT_FILE, TRACE_FILE, renaming_notes

if TYPE_CHECKING:
    from mlflow.entities import Run

DEFAULT_EXPERIMENT = "optracker"

_DOWNLOAD_LIMIT_S = 600.0


@dataclass(frozen=True)
class Destination:
    """A run that exists, or the place for a new one."""

    tracking_uri: str
    run_id: str | None = None
    run_name: str | None = None
    experiment_name: str | None = None
    experiment_id: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "run_name", self.run_name and redact(str(self.run_name)))

    @classmethod
    def default(cls, run_name: str | None = None) -> "Destination":
        """The active run, else a new one where the environment says."""
        return cls.active() or replace(cls.new(run_name), run_id=os.environ.get("MLFLOW_RUN_ID"))

    @classmethod
    def active(cls) -> "Destination | None":
        # Without an import of MLflow there is no active run, and we need not pay for one.
        mlflow = sys.modules.get("mlflow")
        if mlflow is None or (run := mlflow.active_run()) is None:
            return None
        return cls(mlflow.get_tracking_uri(), run.info.run_id)

    @classmethod
    def new(
        cls,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        experiment_name: str | None = None,
    ) -> "Destination":
        return cls(
            mlflow_store.tracking_uri(tracking_uri),
            run_name=run_name,
            experiment_name=experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME"),
            experiment_id=os.environ.get("MLFLOW_EXPERIMENT_ID"),
        )


class LoggedRun(NamedTuple):
    """A run in an MLflow store.

    Attributes:
        ui: The address of the store's pages.
        names: The name that each of our files has in the run, by its usual name.
    """

    tracking_uri: str
    experiment_id: str
    run_id: str
    ui: str = mlflow_store.LOCAL_UI
    names: Mapping[str, str] = {}

    @property
    def experiment_address(self) -> str:
        route = "ml" if databricks.is_databricks(self.tracking_uri) else "#"
        return f"{self.ui}/{route}/experiments/{self.experiment_id}"

    @property
    def address(self) -> str:
        return f"{self.experiment_address}/runs/{self.run_id}"

    @property
    def report_address(self) -> str:
        """The report's link. On Databricks it is the run's page, which MLflow itself prints."""
        if REPORT_FILE not in self.names or databricks.is_databricks(self.tracking_uri):
            return self.address
        return f"{self.address}/artifacts/{self.names[REPORT_FILE]}"

    @property
    def renaming_notes(self) -> list[str]:
        return renaming_notes(self.names, "the MLflow run")


def compare_address(runs: Sequence[LoggedRun]) -> str | None:
    """Returns the page that shows these runs side by side, if they are in one store."""
    if len({run.tracking_uri for run in runs}) != 1:
        return None
    if databricks.is_databricks(runs[0].tracking_uri):
        return runs[0].experiment_address
    experiment_ids = list(dict.fromkeys(run.experiment_id for run in runs))
    lists = {"runs": [run.run_id for run in runs], "experiments": experiment_ids}
    query = {name: json.dumps(ids, separators=(",", ":")) for name, ids in lists.items()}
    return f"{runs[0].ui}/#/compare-runs?{urlencode(query, quote_via=quote)}"


def find_run(connection: Connection, run_id: str) -> "Run | None":
    from mlflow.exceptions import MlflowException

    try:
        return connection.client.get_run(run_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def experiment_of(connection: Connection, destination: Destination) -> str:
    """The id of the destination's experiment, which is created if need be."""
    from mlflow.exceptions import MlflowException

    if destination.experiment_id and not destination.experiment_name:
        try:
            return str(connection.client.get_experiment(destination.experiment_id).experiment_id)
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    name = destination.experiment_name or DEFAULT_EXPERIMENT
    if not destination.experiment_name and databricks.is_databricks(connection.uri):
        name = databricks.experiment_path(connection.uri, name)
    experiment = connection.client.get_experiment_by_name(name)
    if experiment is None:
        return _create_experiment(connection, name)
    if experiment.lifecycle_stage == "deleted":
        raise OpTrackerError(
            f'its experiment "{name}" is deleted. Restore it, or set MLFLOW_EXPERIMENT_NAME'
        )
    return str(experiment.experiment_id)


def _create_experiment(connection: Connection, name: str) -> str:
    from mlflow.exceptions import MlflowException

    # MLflow's own choice is under the current folder, which may be one job's of a sweep.
    database = mlflow_store.sqlite_file(connection.uri)
    location = None if database is None else (database.resolve().parent / "mlartifacts").as_uri()
    client = connection.client
    try:
        return str(client.create_experiment(name, location))
    except MlflowException:
        if (created_meanwhile := client.get_experiment_by_name(name)) is None:
            raise
        return str(created_meanwhile.experiment_id)


def open_run(destination: Destination, limit_s: float) -> LoggedRun:
    """Create the destination's run. Whoever opens it ends it."""

    def create(connection: Connection) -> LoggedRun:
        experiment_id = experiment_of(connection, destination)
        run = connection.client.create_run(experiment_id, run_name=destination.run_name)
        ui = mlflow_store.ui_address(connection.uri)
        return LoggedRun(connection.uri, experiment_id, run.info.run_id, ui)

    return mlflow_store.with_store(destination.tracking_uri, create, limit_s)


def download_trace(
    run_id: str, folder: str | os.PathLike[str], tracking_uri: str | None = None
) -> Path:
    uri = mlflow_store.tracking_uri(tracking_uri)

    def download(connection: Connection) -> Path:
        database = mlflow_store.sqlite_file(uri)
        if database is not None and not database.exists():
            raise OpTrackerError("there is no such store. Set MLFLOW_TRACKING_URI")
        if (run := find_run(connection, run_id)) is None:
            raise OpTrackerError(f"it has no run {run_id}. Is MLFLOW_TRACKING_URI right?")
        if (name := artifacts.find_file(connection, run, TRACE_FILE)) is None:
            raise OpTrackerError(f"run {run_id} holds no {TRACE_FILE}")
        Path(folder).mkdir(parents=True, exist_ok=True)
        return Path(connection.on_files(run, "download_artifacts", name, os.fspath(folder)))

    return mlflow_store.with_store(uri, download, _DOWNLOAD_LIMIT_S)
