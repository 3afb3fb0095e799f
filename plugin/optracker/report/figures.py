"""The reported figures of an estimate, each declared once. Every output picks from these tables."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from optracker.analysis import Estimate, units
from optracker.report import text

NONE = "-"
UNSUPPORTED = "unsupported"


class Figure(NamedTuple):
    """One number or word. Its value is None where it is unknown.

    Attributes:
        metric: Its name among MLflow's metrics, if it is one.
        unit: What the metric counts in, in the unit of the value.
    """

    value: Callable[[Estimate], Any]
    metric: str | None = None
    unit: float = 1


def _of_step(name: str) -> Callable[[Estimate], Any]:
    return attrgetter(f"prediction.{name}")


def _of_memory(name: str) -> Callable[[Estimate], Any]:
    return lambda estimate: getattr(estimate.prediction.memory, name, None)


_OPTIONS = (
    "gpus",
    "nodes",
    "strategy",
    "precision",
    "batch_size",
    "accumulation",
    "tensor_parallel",
)

# By their keys in JSON.
FIGURES = {
    "device": Figure(_of_step("device.name")),
    **{name: Figure(_of_step(f"options.{name}")) for name in _OPTIONS},
    "run_time_ms": Figure(_of_step("run_time_ms"), "step_ms"),
    "low_ms": Figure(_of_step("low_ms"), "step_low_ms"),
    "high_ms": Figure(_of_step("high_ms"), "step_high_ms"),
    "fed_step_ms": Figure(_of_step("fed_step_ms"), "fed_step_ms"),
    "bound_by": Figure(_of_step("bound_by")),
    "peak_memory_bytes": Figure(_of_step("peak_memory_bytes"), "memory_gib", units.GIB),
    "host_memory_bytes": Figure(_of_step("host_memory_bytes"), "host_memory_gib", units.GIB),
    "fits": Figure(_of_step("fits"), "fits"),
    "tight": Figure(_of_step("tight"), "tight"),
    "near_limit": Figure(_of_step("near_limit"), "near_limit"),
    "allocated_bytes": Figure(_of_memory("allocated_bytes"), "allocated_gib", units.GIB),
    "reserved_bytes": Figure(_of_memory("reserved_bytes"), "reserved_gib", units.GIB),
    "growth_bytes": Figure(_of_memory("growth_bytes")),
    "out_of_memory_step": Figure(_of_step("out_of_memory_step")),
    "samples_per_s": Figure(attrgetter("samples_per_s"), "samples_per_s"),
    "tokens_per_s": Figure(attrgetter("tokens_per_s"), "tokens_per_s"),
    "validation_ms_per_step": Figure(attrgetter("validation_ms")),
    "mfu": Figure(attrgetter("mfu"), "mfu"),
    "steps": Figure(attrgetter("steps")),
    "hours": Figure(attrgetter("hours"), "run_hours"),
    "price_per_hour": Figure(attrgetter("price_per_hour")),
    "cost_usd": Figure(attrgetter("cost_usd"), "cost_usd"),
}


def figures_of(estimate: Estimate) -> dict[str, Any]:
    return {key: figure.value(estimate) for key, figure in FIGURES.items()}


def as_metrics(figures: Mapping[str, Any]) -> dict[str, float]:
    """A figure that is unknown has no metric. Whether a fit is tight is unknown with the fit."""
    unknown = {"tight"} if figures["fits"] is None else set()
    if not figures["near_limit"]:  # It only tells why `fits` is absent.
        unknown.add("near_limit")
    return {
        figure.metric: figures[key] / figure.unit
        for key, figure in FIGURES.items()
        if figure.metric and figures[key] is not None and key not in unknown
    }


def from_metrics(metrics: Mapping[str, float], prefix: str) -> dict[str, Any]:
    """The figures that `as_metrics` gave, read back from keys that start with `prefix`."""
    found = {key: metrics.get(f"{prefix}{figure.metric}") for key, figure in FIGURES.items()}
    return {key: value and value * FIGURES[key].unit for key, value in found.items()}


class TableColumn(NamedTuple):
    cell: Callable[[Mapping[str, Any]], str]
    is_left: bool = False


def _shown(key: str, as_text: Callable[[Any], str]) -> Callable[[Mapping[str, Any]], str]:
    return lambda figures: NONE if figures[key] is None else as_text(figures[key])


def fit(fits: bool | None, tight: bool = False, near_limit: bool = False) -> str:
    unsure = "maybe" if near_limit else units.UNKNOWN
    return {True: "tight" if tight else "yes", False: "NO", None: unsure}[fits]


# By their headings.
COLUMNS = {
    "GPU": TableColumn(_shown("device", str), is_left=True),
    "step ms": TableColumn(_shown("run_time_ms", units.figure)),
    "80% range": TableColumn(lambda figures: units.span(figures["low_ms"], figures["high_ms"])),
    "fed ms": TableColumn(_shown("fed_step_ms", units.figure)),
    "bound by": TableColumn(_shown("bound_by", str), is_left=True),
    "GiB": TableColumn(_shown("peak_memory_bytes", units.gib)),
    "fits": TableColumn(
        lambda figures: fit(figures["fits"], figures["tight"], figures.get("near_limit", False)),
        is_left=True,
    ),
    "samples/s": TableColumn(_shown("samples_per_s", units.figure)),
    "MFU": TableColumn(_shown("mfu", units.percent)),
    "run": TableColumn(_shown("hours", units.duration)),
    "cost": TableColumn(_shown("cost_usd", units.dollars)),
}
SUMMARY = ("GPU", "step ms", "80% range", "bound by", "GiB", "fits", "run", "cost")


def cells_from(figures: Mapping[str, Any]) -> dict[str, str]:
    return {heading: column.cell(figures) for heading, column in COLUMNS.items()}


def cells_of(estimate: Estimate) -> dict[str, str]:
    """An estimate's cells by heading. A run of unknown length is given the nominal one."""
    step, run = estimate.prediction, estimate.with_length()
    ends_ms = (step.low_ms, step.high_ms)
    costs = [units.dollars(usd) for ms in ends_ms if (usd := run.cost_usd_at(ms)) is not None]
    return cells_from(figures_of(run)) | {
        "run range": units.duration_span(*(run.hours_at(ms) or 0.0 for ms in ends_ms)),
        "cost range": "-".join(dict.fromkeys(costs)),
    }


def table(
    headings: Sequence[str], rows: Iterable[Mapping[str, str]], elastic: int = 0
) -> list[str]:
    """Plain text. A heading that is no column's is of a column of names."""
    left = [at for at, name in enumerate(headings) if name not in COLUMNS or COLUMNS[name].is_left]
    lines = [[row.get(heading, "") for heading in headings] for row in rows]
    return text.table([headings, *lines], left=left, elastic=elastic)
