"""The file in a run's folder that holds its curves, and the logging of what is new in it."""

import csv
from pathlib import Path
from typing import NamedTuple

from optracker.errors import OpTrackerError
from optracker.integrations.mlflow.store import Connection

_LOGGED_TAG = "optracker-curves"  # This holds a manifest's id and its last step that is logged.
_POINTS_PER_BATCH = 50  # MLflow takes 1,000 metrics at once.


class Point(NamedTuple):
    step: int
    time_ms: int
    metrics: dict[str, float]


def path_in(folder: Path, manifest_id: str) -> Path:
    """The id is random, so no file of the user's has this name."""
    return folder / f".curves-{manifest_id}.csv"


def read(folder: Path, manifest_id: str) -> list[Point]:
    """The columns are the step, the time and the metrics. An empty cell is unknown."""
    path = path_in(folder, manifest_id)
    try:
        (_, _, *keys), *rows = csv.reader(path.read_text("ascii").splitlines())
        return [
            Point(int(step), int(ms), {k: float(c) for k, c in zip(keys, cells, strict=True) if c})
            for step, ms, *cells in rows
        ]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, csv.Error) as error:
        raise OpTrackerError(
            f'"{path}" is damaged ({error}). Copy it again, or delete it'
        ) from None


def log(run_id: str, manifest_id: str, points: list[Point], connection: Connection) -> None:
    """Logs the points that the run lacks. One that is sent again is equal, so a store drops it."""
    from mlflow.entities import Metric, RunTag

    tags = connection.client.get_run(run_id).data.tags if points else {}
    logged_id, _, logged_step = tags.get(_LOGGED_TAG, "").partition(":")
    if logged_id == manifest_id:
        points = [point for point in points if point.step > int(logged_step)]
    for start in range(0, len(points), _POINTS_PER_BATCH):
        batch = points[start : start + _POINTS_PER_BATCH]
        connection.client.log_batch(
            run_id,
            metrics=[Metric(*item, p.time_ms, p.step) for p in batch for item in p.metrics.items()],
            tags=[RunTag(_LOGGED_TAG, f"{manifest_id}:{batch[-1].step}")],
            synchronous=True,
        )
