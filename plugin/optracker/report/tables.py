"""operations.csv and predictions.csv."""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial

from optracker.analysis import Assessment, Estimate, units
from optracker.analysis.labels import PerCall, arguments
from optracker.analysis.measured import has_possible_rates
from optracker.devices import find_device
from optracker.report import text
from optracker.report.figures import UNSUPPORTED, fit

OPERATION_COLUMNS = (
    "step",
    "name",
    "phase",
    "module",
    "source",
    "inputs",
    "measured_ms",
    "predicted_ms",
    "predicted_on",
    "modelled",
    "flops",
    "bytes",
    "intensity",
    "measured_flops_per_s",
    "measured_bytes_per_s",
    "predicted_flops_per_s",
    "predicted_bytes_per_s",
    "caller",
    "recomputed",
    "added",
)
PREDICTION_COLUMNS = ("gpu", "step_ms", "fits", "low_ms", "high_ms", "cost_usd")


def operations_csv(assessment: Assessment) -> str:
    step = assessment.headline.prediction
    gpu = _text(step.device.name)
    inputs = PerCall(lambda call: _text(arguments(call)))
    is_possible = partial(has_possible_rates, device=find_device(assessment.trace.facts.gpu or ""))
    rows = []
    for predicted in step.operations:
        op, figures = predicted.recorded, predicted.metrics
        measured = op.metrics if is_possible(op) else {}
        rows.append(
            (
                op.step,
                _text(op.call.name),
                op.phase,
                _text(op.module),
                _text(op.source),
                inputs(op.call),
                _number(op.run_time_ms),
                _number(predicted.run_time_ms),
                gpu,
                "yes" if predicted.modelled else "no",
                _count(figures.get("flops")),
                _count(figures.get("bytes")),
                _number(figures.get("intensity")),
                _number(measured.get("flops_per_s")),
                _number(measured.get("bytes_per_s")),
                _number(figures.get("flops_per_s")),
                _number(figures.get("bytes_per_s")),
                _text(op.caller),
                "yes" if op.recomputed else "no",
                "yes" if predicted.added else "no",
            )
        )
    return _csv(OPERATION_COLUMNS, rows)


def predictions_csv(assessment: Assessment) -> str:
    """Few columns, the weightiest first: MLflow's compare page shows about three per run."""
    unsupported = [(_text(name), "", UNSUPPORTED, "", "", "") for name in assessment.unsupported]
    return _csv(PREDICTION_COLUMNS, [*map(_prediction_row, assessment.estimates), *unsupported])


def _prediction_row(estimate: Estimate) -> tuple[str, ...]:
    step = estimate.prediction
    return (
        _text(estimate.name),
        _brief(step.run_time_ms),
        fit(step.fits, near_limit=step.near_limit).lower(),
        *map(_brief, (step.low_ms, step.high_ms, estimate.cost_usd)),
    )


def _csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    return file.getvalue()


@lru_cache(maxsize=4096)
def _text(value: str | None) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    cell = text.plain(value or "")
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.6g}"


def _count(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}"


def _brief(value: float | None) -> str:
    return "" if value is None else units.figure(value, 4).replace(",", "")
