"""Reaching an MLflow store: its address, and a limit on how long it may take."""

import inspect
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from optracker.errors import OpTrackerError
from optracker.errors.redaction import public_uri, without_parts_of
from optracker.files import working_folder
from optracker.integrations.mlflow import databricks, sqlite_store
from optracker.report.text import plain

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

T = TypeVar("T")

LOCAL_UI = "http://127.0.0.1:5000"

_SQLITE = "sqlite:///"
# A new file runs all of MLflow's migrations, and another process may hold the store's lock.
_SQLITE_LIMIT_S = 120.0
_IMPATIENT = {
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def tracking_uri(chosen: str | None = None) -> str:
    """`chosen`, else MLFLOW_TRACKING_URI, else mlflow.db in the working folder."""
    uri = (chosen or os.environ.get("MLFLOW_TRACKING_URI", "")).strip()
    if not uri:
        return _SQLITE + _escaped(working_folder()) + "/mlflow.db"
    path = uri.removeprefix(_SQLITE)
    if uri.startswith(_SQLITE) and not Path(path).is_absolute() and not path.startswith(":"):
        # MLflow caches a store by its URI, so a relative one would stay in the first job's folder.
        return f"{_SQLITE}{_escaped(working_folder())}/{path}"
    return uri


def _escaped(folder: Path) -> str:
    """SQLAlchemy's versions differ in how they read these characters, so let it write them."""
    path = folder.as_posix().rstrip("/")
    if not set(path) & set("%?"):
        return path
    try:
        from sqlalchemy.engine import URL
    except ImportError:
        return path
    return str(URL.create("sqlite", database=path)).removeprefix(_SQLITE)


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith(_SQLITE):
        return None
    from sqlalchemy.engine import make_url

    database = make_url(uri).database
    return Path(database) if database and not database.startswith(":") else None


def is_served(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def viewing_hint(uri: str) -> str:
    """A line, with its leading newline, that starts the UI of a store without a server."""
    if is_served(uri) or databricks.is_databricks(uri):
        return ""
    here = f"sqlite:///{Path.cwd().as_posix()}/"
    store = "sqlite:///" + uri.removeprefix(here) if uri.startswith(here) else uri
    store = shlex.quote(plain(public_uri(store)))
    return f"\n        once you run: mlflow ui --backend-store-uri {store}"


def ui_address(uri: str) -> str:
    """The address of the store's pages. For Databricks this reads the user's credentials."""
    if databricks.is_databricks(uri):
        return databricks.workspace_address(uri)
    return public_uri(uri).partition("?")[0].rstrip("/") if is_served(uri) else LOCAL_UI


class Connection:
    """A client for work that its caller may have given up on."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.abandoned = False
        self._client: MlflowClient | None = None

    @property
    def client(self) -> "MlflowClient":
        """Fetch it for each call, so that abandoned work stops at its next one."""
        if self.abandoned:
            raise TimeoutError
        if self._client is None:
            from mlflow import MlflowClient

            path = sqlite_file(self.uri)
            while path is not None and not sqlite_store.is_ready(path.resolve()):
                time.sleep(0.2)
                if self.abandoned:
                    raise TimeoutError
            self._client = MlflowClient(self.uri)
        return self._client

    def on_files(self, run: "Run", method: str, *arguments: str) -> Any:
        """Call one of the client's methods for a run's artifacts.

        MLflow 2 would look for those that a server holds at the global URI, and not at its own.
        """
        from mlflow.store.artifact.http_artifact_repo import HttpArtifactRepository
        from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository as Served

        client, location = self.client, run.info.artifact_uri
        knows_its_uri = "tracking_uri" in inspect.signature(Served).parameters
        if knows_its_uri or not location.startswith("mlflow-artifacts:"):
            return getattr(client, method)(run.info.run_id, *arguments)
        files = HttpArtifactRepository(Served.resolve_uri(location, self.uri))
        return getattr(files, method)(*arguments)


def limit_for(uri: str, server_limit_s: float) -> float:
    return _SQLITE_LIMIT_S if uri.startswith(_SQLITE) else server_limit_s


def with_store(uri: str, work: Callable[[Connection], T], limit_s: float) -> T:
    """The result of `work`, or an `OpTrackerError` if it fails or a server outlasts the limit."""
    try:
        import mlflow  # noqa: F401
    except ImportError as error:
        raise OpTrackerError(
            f'MLflow cannot be imported ({error}). Run "pip install mlflow"'
        ) from None

    connection = Connection(uri)
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(_once_unlocked(work, connection))
        except Exception as error:
            outcome.set_exception(error)

    limit_s = limit_for(uri, limit_s)
    with _environment(_IMPATIENT):
        # A daemon, so that a request that hangs cannot keep the process from ending.
        threading.Thread(target=attempt, name="optracker-mlflow", daemon=True).start()
        try:
            wait([outcome], timeout=limit_s)
        finally:
            connection.abandoned = True
    if outcome.done() and outcome.exception() is None:
        return outcome.result()
    reason = _reason(outcome.exception(), uri) if outcome.done() else f"no answer in {limit_s:g} s"
    raise OpTrackerError(f"MLflow at {public_uri(uri)} failed: {reason}")


def _once_unlocked(work: Callable[[Connection], T], connection: Connection) -> T:
    """SQLite gives up on another process's lock after 5 s. We have longer."""
    while True:
        try:
            return work(connection)
        except Exception as error:
            if connection.abandoned or "database is locked" not in str(error):
                raise
            time.sleep(0.2)


def _reason(error: BaseException | None, uri: str) -> str:
    text = " ".join(without_parts_of(uri, str(error)).split()) or type(error).__name__
    if "Connection refused" in text:
        return "the connection was refused"
    return text.rstrip(".") if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


@contextmanager
def _environment(defaults: Mapping[str, str]) -> Iterator[None]:
    """MLflow takes its retry policy from nowhere else. What the user has set stays."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
