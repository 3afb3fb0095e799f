"""One table across the jobs of a sweep."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from optracker.analysis import units
from optracker.report import figures, terminal, text

_COLUMNS = ("job", "GPU", "fed ms", *figures.SUMMARY[1:])


class Job(NamedTuple):
    """`metrics` and `tags` are as `report.logged` gives them, and empty without a result."""

    name: str
    metrics: Mapping[str, float]
    tags: Mapping[str, str]


def sweep_table(jobs: Sequence[Job], compare_url: str | None = None) -> str:
    """The fastest first, by the fed step: the loader's time is this machine's, and is noisy."""
    jobs = sorted(jobs, key=lambda job: job.metrics.get("predicted_fed_step_ms", math.inf))
    gpus = {job.tags["optracker.device"] for job in jobs if "optracker.device" in job.tags}
    title = f"optracker: {units.counted(len(jobs), 'job')}, predicted"
    title += f" on {gpus.pop()}" if (same_gpu := len(gpus) == 1) else ""
    names = [text.plain(job.name) for job in jobs]
    lines, key = _table(names, jobs, same_gpu, elastic=0), []
    # Cutting a name could remove what tells it from the others, so long ones get a number.
    if not all(map(str.startswith, lines[1:], names)):
        numbers = [f"#{number}" for number in range(len(jobs))]
        lines = _table(numbers, jobs, same_gpu, elastic=1)
        pairs = zip(numbers, names, strict=True)
        key = [line for pair in pairs for line in text.wrapped(" ".join(pair), "   ")]
    return terminal.paragraphs(
        [*text.wrapped(title), *lines, "Ranked by the fed step, which never waits for data."],
        key,
        [f"Compare: {text.plain(compare_url)}"] if compare_url else [],
    )


def _table(names: Sequence[str], jobs: Sequence[Job], same_gpu: bool, elastic: int) -> list[str]:
    # With a column of GPUs there is no room for what bounds the step.
    header = [column for column in _COLUMNS if column != ("GPU" if same_gpu else "bound by")]
    cells = [{"job": name, **_cells(job)} for name, job in zip(names, jobs, strict=True)]
    return figures.table(header, cells, elastic)


def _cells(job: Job) -> dict[str, str]:
    found = figures.from_metrics(job.metrics, "predicted_")
    if found["run_time_ms"] is None:
        return {"80% range": "no result"}
    words = {name: job.tags.get(f"optracker.{name}") for name in ("device", "bound_by")}
    return figures.cells_from(found | words)
