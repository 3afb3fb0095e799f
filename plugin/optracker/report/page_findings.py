"""The findings on the page, each with its source and the operators that it is about."""

from collections import defaultdict
from typing import NamedTuple

from optracker.analysis import Assessment, Finding
from optracker.analysis.breakdown import layer_label
from optracker.errors import forgiving
from optracker.prediction import Prediction
from optracker.prediction.predictor import predict_fixed
from optracker.report import source_lines, wording
from optracker.trace import Operation

_LEAST_CHANGE = 0.05

RowKey = tuple[str, str, str, str, str]
"""An operator's folded module, name, phase, line and caller."""


class PageFinding(NamedTuple):
    finding: Finding
    place: str
    quote: source_lines.Quote
    operators: set[RowKey]


def page_findings(assessment: Assessment, traced_s: float | None) -> list[PageFinding]:
    return [
        PageFinding(
            finding,
            source_lines.place(finding.source or ""),
            source_lines.quote(finding.source, traced_s),
            _at_its_lines(assessment, finding) or _sped_up(assessment, finding),
        )
        for finding in assessment.findings[: wording.MOST_FINDINGS]
    ]


def _key(assessment: Assessment, op: Operation) -> RowKey:
    return layer_label(op, assessment.layers), op.name, op.phase, op.source or "", op.caller or ""


def _at_its_lines(assessment: Assessment, finding: Finding) -> set[RowKey]:
    """One line may run a whole model, so the finding's module narrows it where it ran there."""
    lines, layer = set(finding.lines), assessment.layers.get(finding.module or "")
    keys = {
        _key(assessment, op.recorded)
        for op in assessment.headline.prediction.operations
        if not lines or op.source in lines or op.caller in lines
    }
    inside = {key for key in keys if layer and f"{key[0]}.".startswith(f"{layer.path}.")}
    return inside or (keys if lines else set())


def _sped_up(assessment: Assessment, finding: Finding) -> set[RowKey]:
    """A setting has no operators of its own, so it gets those whose time its fix cuts."""

    def times_ms(step: Prediction) -> dict[RowKey, float]:
        totals_ms: dict[RowKey, float] = defaultdict(float)
        for op in step.operations:
            totals_ms[_key(assessment, op.recorded)] += op.run_time_ms
        return totals_ms

    run, fix, keys = assessment.headline, finding.lead.fix, set()
    if fix.what_ifs or fix.passes:
        with forgiving(f"The finding {finding.kind} is not linked to its operators"):
            step, what_if = run.prediction, {k: v for k, v in run.what_if.items() if k != "anchor"}
            after = times_ms(predict_fixed(run.trace, step.device, fix, step.anchored, what_if))
            keys = {k for k, ms in times_ms(step).items() if after[k] < ms * (1 - _LEAST_CHANGE)}
    return keys
