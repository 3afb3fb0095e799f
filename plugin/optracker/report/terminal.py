"""The summary at the end of a run: plain text in 80 columns, the same on a screen and in a log."""

import os
import sys
from collections.abc import Iterable

from optracker.analysis import Assessment, units
from optracker.analysis.breakdown import costliest, layer_label
from optracker.analysis.labels import Origins
from optracker.prediction.operations import BLACKLISTED
from optracker.report import figures, measurements, text, wording

_COSTLIEST = 5
_NOTES = 5
_NOTABLE_WAIT = 1.03
_LEFT_CELLS, _RIGHT_CELLS = 39, 41


def summary(assessment: Assessment, *, folder: str | os.PathLike[str] | None = None) -> str:
    trace = assessment.trace
    found = [
        *measurements.sentences(trace, assessment.measured),
        measurements.self_check(assessment),
    ]
    return paragraphs(
        [
            *text.wrapped(f"optracker: {wording.subject(trace)}"),
            *text.wrapped(" ".join(filter(None, found))),
        ],
        _achieved(assessment),
        _gpus(assessment),
        _costliest(assessment),
        [*text.wrapped(assessment.verdict), *text.wrapped(assessment.recommendation)],
        notes(wording.caveats(assessment), _NOTES),
        # Never wrapped, so that it can be copied and clicked.
        [f"Files:  {text.plain(os.fspath(folder))}"] if folder else [],
    )


def show(report: str) -> None:
    """Print it whole, also where the stream cannot encode a user's name."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(report.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def paragraphs(*blocks: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, blocks)))


def notes(sentences: list[str], most: int | None = None) -> list[str]:
    if most is not None and len(sentences) > most + 1:
        sentences = [*sentences[:most], f"{len(sentences) - most} more notes are in the report."]
    return [line for sentence in sentences for line in text.wrapped(f"- {sentence}", "  ")]


def _achieved(assessment: Assessment) -> list[str]:
    rows = measurements.achieved_rows(assessment.measured)[:_COSTLIEST]
    return text.table([measurements.ACHIEVED_HEADER, *rows]) if rows else []


def _gpus(assessment: Assessment) -> list[str]:
    headline = assessment.headline
    headings, fed = list(figures.SUMMARY), []
    steps = assessment.predictions.values()
    if any(step.run_time_ms > _NOTABLE_WAIT * step.fed_step_ms for step in steps):
        headings.insert(headings.index("bound by"), "fed ms")
        fed = text.wrapped(wording.FED)
    return [
        *text.wrapped(f"Predicted in {wording.scenario(headline.prediction)}:"),
        *figures.table(headings, wording.gpu_rows(assessment)),
        *fed,
        *_filled(assessment),
        *text.wrapped(wording.run_scope(assessment.estimates)),
        *text.wrapped(wording.throughput(headline) or ""),
    ]


def _filled(assessment: Assessment) -> list[str]:
    steps = assessment.predictions.items()
    full = [f"{step.out_of_memory_step:,} on {name}" for name, step in steps if step.fills_up]
    return text.wrapped(f"Growth fills the memory near step {', '.join(full)}.") if full else []


def _costliest(assessment: Assessment) -> list[str]:
    step, trace = assessment.headline.prediction, assessment.trace
    layers, origin_of = assessment.layers, Origins(trace)
    modules = costliest(step, trace, lambda op: layer_label(op, layers))
    operators = costliest(step, trace, lambda op: origin_of(op).name)
    if not operators:
        return []
    name, total = text.plain(step.device.name), units.figure(step.device_time_ms)
    return [
        *text.wrapped(f"Costliest, of {total} ms of predicted device time on {name}:"),
        *text.side_by_side(
            _ranking("module", modules, step.device_time_ms, _LEFT_CELLS - 3),
            _ranking("operator, with its backward", operators, step.device_time_ms, _RIGHT_CELLS),
            _LEFT_CELLS,
        ),
    ]


def _ranking(
    title: str, times_ms: list[tuple[str, float]], total_ms: float, cells: int
) -> list[str]:
    blacklisted = [row for row in times_ms[_COSTLIEST:] if row[0] == BLACKLISTED]
    rows = [
        (text.ending(name, cells - len("  share")), units.percent(ms / total_ms))
        for name, ms in times_ms[:_COSTLIEST] + blacklisted
    ]
    return text.table([(title, "share"), *rows], cells=cells)
