"""The measured workloads are built as their sources describe them."""

import gzip
import math

import pytest

from optracker import get_device, predict
from optracker.prediction import check_options
from workloads import cache_path, rows, trace_of


def test_every_row_can_be_asked_of_its_gpu(measurements, tmp_path):
    found = rows(measurements)

    tables = [*measurements.glob("steps/*.csv"), measurements / "recipes" / "milabench.csv"]
    lines = sum(len(path.read_text().splitlines()) - 1 for path in tables)
    others = gzip.decompress((measurements / "recipes" / "other_jobs.csv.gz").read_bytes())
    assert len(found) == lines + len(others.splitlines()) - 1
    for row in found:
        check_options(get_device(row.gpu), **row.options)
    workloads = {row.workload for row in found}
    assert len({cache_path(workload, tmp_path) for workload in workloads}) == len(workloads)


def test_a_workload_is_traced_once_and_fits_the_gpu_that_ran_it(measurements, tmp_path):
    pytest.importorskip("transformers")
    row = max(
        (r for r in rows(measurements) if "distilroberta" in r.model), key=lambda r: r.measured_ms
    )

    trace = trace_of(row.workload, tmp_path)

    assert sum(math.prod(p.shape) for p in trace.parameters) == 82_119_938  # as published
    assert trace_of(row.workload, tmp_path) == trace
    assert predict(trace, row.gpu, **row.options).fits
