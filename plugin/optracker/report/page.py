"""report.html: one file that needs no network. assets/page.html lays it out; scripts add detail."""

from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from optracker.analysis import Assessment, units
from optracker.analysis.assessment import unmodelled_share
from optracker.analysis.rows import Row
from optracker.prediction import Prediction
from optracker.report import measurements, ranks, step_parts, text, wording
from optracker.report.page_data import page_data
from optracker.report.page_findings import page_findings
from optracker.report.page_plan import page_plan

_SCRIPTS = ("dom", "plots", "roofline", "bars", "memory", "tables", "plan", "main")
_SENTENCE_CELLS = 1500


class _Card(NamedTuple):
    title: str
    value: str
    detail: str
    kind: str = ""


def report_html(assessment: Assessment, trace_file: str | Path = "") -> str:
    """`trace_file` is given for a trace that was read from a file."""
    trace, step = assessment.trace, assessment.headline.prediction
    plan, file = page_plan(assessment), Path(trace_file)
    findings = page_findings(assessment, file.stat().st_mtime if file.is_file() else None)
    check = filter(None, [measurements.self_check(assessment)])
    return _template().render(
        style=_asset("page.css"),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
        data=page_data(assessment, plan, findings),
        findings=findings,
        no_findings=wording.no_findings(assessment),
        joint_gain=wording.joint_gain(assessment, [each.finding for each in findings]),
        assessment=assessment,
        plan=plan,
        cells_of=wording.gpu_cells,
        subject=": ".join(filter(None, [file.name, wording.subject(trace)])),
        cards=_cards(assessment, plan.best),
        scenario=wording.scenario(step),
        run_scope=wording.run_scope(assessment.estimates),
        loader=measurements.loader(trace),
        parts_header=step_parts.HEADER,
        parts_rows=step_parts.rows(trace),
        ranks_table=ranks.table(trace),
        mix=measurements.mix(trace),
        mix_rows=measurements.mix_rows(trace),
        measured=[*measurements.sentences(trace, assessment.measured), *check, *trace.notes],
        achieved_header=measurements.ACHIEVED_HEADER,
        achieved_rows=measurements.achieved_rows(assessment.measured),
        predicted=_predicted(assessment),
        **_unmodelled(step),
    )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, finalize=_shortened, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    return environment.from_string(_asset("page.html"))


def _shortened(value: Any) -> Any:
    """Any text may hold a user's name of any length. Markup is a subclass, and stays whole."""
    return text.shortened(value, _SENTENCE_CELLS) if type(value) is str else value


def _asset(name: str) -> str:
    return files(__package__).joinpath("assets").joinpath(name).read_text(encoding="utf-8")


def _cards(assessment: Assessment, planned: Row | None) -> list[_Card]:
    picks = assessment.goal.picks(assessment.estimates)
    cards = []
    if planned:
        recipe = "; ".join([", ".join(planned.changes) or "no changes", *planned.cautions])
        detail = f"{planned.time_and_cost()}, with {recipe}."
        cards.append(_Card("Recommended by the plan", planned.name, detail, "best"))
    if not picks:
        is_close = any(each.prediction.near_limit for each in assessment.estimates)
        verb = "is sure to" if is_close else "will"
        cards.append(_Card(f"As it is, no GPU {verb} do", "", assessment.recommendation, "alarm"))
    for title, pick in picks:
        steps = units.counted(pick.with_length().steps or 0, "step")
        detail = f"{steps} in {pick.time_and_cost()}{pick.fit_remark.replace(',', ';')}."
        ties = assessment.goal.ties(title, pick, assessment.estimates)
        cards.append(_Card(f"{title}, as the job is", pick.name, f"{detail} {ties}"))
    cells = wording.gpu_cells(assessment.headline)
    unfit = assessment.headline.prediction.fits is False
    detail = f"On {cells['GPU']}; 80% range {cells['80% range']} ms"
    if unfit or assessment.headline.prediction.near_limit:
        detail += assessment.headline.fit_remark.replace(",", ";")
    kind = "alarm" if unfit else ""
    cards.append(_Card("Predicted step, as the job is", f"{cells['step ms']} ms", detail, kind))
    trace = assessment.trace
    if trace.run_time_ms is not None:
        profiled = ", under the profiler" if trace.facts.plain_step_ms is None else ""
        detail = f"On {wording.hardware(trace)}{profiled}"
        cards.append(_Card("Measured step", f"{units.figure(trace.run_time_ms)} ms", detail))
    return cards


def _predicted(assessment: Assessment) -> list[str]:
    headline = assessment.headline.prediction
    basis = "the measured kernels" if headline.anchored else "operators, shapes and datasheets"
    return [
        f"Every figure that is not labelled as measured is predicted, from {basis}.",
        "A range is meant to hold the true value four times in five.",
        *assessment.goal.notes(assessment.headline),
        *headline.notes,
        *wording.target_notes(assessment),
    ]


def _unmodelled(step: Prediction) -> dict[str, Any]:
    rows = [
        (name, units.figure(ms), units.percent(ms / (step.device_time_ms or 1)))
        for name, ms in sorted(step.unmodelled_ms.items(), key=lambda item: -item[1])
    ]
    sentence = (
        f"{units.counted(len(rows), 'operator')} without a cost rule: "
        f"{units.percent(unmodelled_share(step))} of the device time on {step.device.name}."
    )
    nothing = "Nothing: every operator has a cost rule."
    return {"unmodelled": sentence if rows else nothing, "unmodelled_rows": rows}
