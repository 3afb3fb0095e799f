"""The steps that we timed ourselves. Each folder with a steps.csv is one machine.

PYTHONPATH=benchmarks python -m timings.steps MACHINE_FOLDER RESULTS...   # writes its steps.csv
"""

import argparse
import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from optracker import Trace, load_trace
from real.jobs import Job, dry_trace

_HOST_BOUND_BELOW = 0.9  # of the step in kernels


class TimedStep(NamedTuple):
    """The times and sizes are those of `Measurement`. `kernel_ms` sums a tracked step's kernels."""

    job: Job
    gpu: str
    torch_version: str
    layer_launch_us: float
    ms: float
    burst_ms: float
    launch_ms: float
    allocated_bytes: int
    reserved_bytes: int
    driver_bytes: int | None
    clock_mhz: int
    power_w: int
    kernels: int | None
    kernel_ms: float | None

    @property
    def is_bound_by_gpu(self) -> bool:
        if self.kernel_ms is None:
            return self.launch_ms < _HOST_BOUND_BELOW * self.burst_ms
        return self.kernel_ms >= _HOST_BOUND_BELOW * self.ms


_MEASURED = TimedStep._fields[4:]


def read_steps() -> list[TimedStep]:
    steps = []
    for path in sorted(Path(__file__).parent.glob("*/steps.csv")):
        machine = json.loads(path.with_name("machine.json").read_text())
        setting = machine["gpu"], machine["torch"], machine["layer_launch_us"]
        with path.open(newline="") as file:
            for record in csv.DictReader(file):
                job = Job(*(_value(record[name]) for name in Job._fields))
                steps.append(TimedStep(job, *setting, *(_value(record[n]) for n in _MEASURED)))
    return steps


def _value(cell: str) -> Any:
    try:
        return json.loads(cell.lower())
    except ValueError:
        return cell or None


def trace_of(job: Job) -> Trace:
    """The traces are kept, since a later version of a library may build another model."""
    path = Path(__file__).with_name("traces") / f"{job.traced.name}.json.gz"
    if not path.exists():
        dry_trace(job).save(path)
    return load_trace(path)


def _rows(results: Path) -> Iterator[dict[str, Any]]:
    for row in map(json.loads, (results / "steps.jsonl").read_text().splitlines()):
        path = results / f"{Job(*map(row.get, Job._fields)).name}.json.gz"
        if path.exists():
            kernels = [k for op in load_trace(path).records[0].operations for k in op.kernels]
            row.update(kernels=len(kernels), kernel_ms=sum(k.duration_us for k in kernels) / 1e3)
        yield {key: round(cell, 2) if type(cell) is float else cell for key, cell in row.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make one table of what take.py wrote.")
    parser.add_argument("machine", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    args = parser.parse_args()
    with (args.machine / "steps.csv").open("w", newline="") as table:
        writer = csv.DictWriter(table, [*Job._fields, *_MEASURED], lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for results in args.results for row in _rows(results))
