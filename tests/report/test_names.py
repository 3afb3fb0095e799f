"""Names that look like markup stay plain text in every format. The browser tests do the HTML."""

import csv
import io
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from mlflow.utils.validation import _validate_metric_name
from rich.cells import cell_len

from optracker import get_device
from optracker.analysis import assess
from optracker.analysis.comparison import compare_predicted
from optracker.report import logged, markdown, terminal, text
from optracker.report.changes import comparison_table
from optracker.report.svg import summary_svg
from optracker.report.sweep import Job, sweep_table
from optracker.report.tables import operations_csv, predictions_csv
from optracker.report.timeline import timeline_json
from optracker.settings import Settings
from report_traces import HOSTILE_NAMES, hostile_trace, linear, made_trace


@pytest.fixture(params=[*HOSTILE_NAMES, "../..", "- 1. # x", "12) www.example.org", "_a_ __b__"])
def name(request):
    return request.param


@pytest.fixture
def assessment(name):
    """The name is that of the model, a module, a GPU and a note."""
    trace = replace(made_trace([linear(name, 8, 8, 8, source=name)], model=name), notes=(name,))
    return assess(trace, Settings(device=replace(get_device("L4"), name=name), targets=[]))


def test_terminal(assessment, name):
    other = made_trace([linear("plain", 8, 8, 8)])
    comparison = compare_predicted(other, assessment.trace, get_device("L4"), {})
    for report in (
        terminal.summary(assessment, folder=name),
        sweep_table([Job(name, logged.metrics(assessment), logged.tags(assessment))]),
        comparison_table(comparison, (name, name), 10),
    ):
        assert text.plain(name) in report
        assert all(line.isprintable() and cell_len(line) <= 80 for line in report.split("\n"))


def test_control_characters_are_spelled_out_and_letters_kept():
    assert text.plain("\x1b[31m模型\n\u202e") == "\\x1b[31m模型\\n\\u202e"


def test_csv(assessment, name):
    shown = text.plain(name)
    expected = f"'{shown}" if name[0] in "=-" else shown
    (operation,) = csv.DictReader(io.StringIO(operations_csv(assessment)))
    (prediction,) = csv.DictReader(io.StringIO(predictions_csv(assessment)))
    assert operation["module"] == operation["source"] == prediction["gpu"] == expected


def test_svg(assessment, name):
    root = ElementTree.fromstring(summary_svg(assessment))
    assert {element.tag.rpartition("}")[2] for element in root} == {"rect", "text", "circle"}
    assert any(words.startswith(text.plain(name)[:8]) for words in root.itertext())


def test_markdown(assessment, name):
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown.description(assessment))
    kinds = [token.type for token in tokens]
    assert (kinds.count("td_open"), kinds.count("bullet_list_open")) == (8, 1)
    assert kinds.count("ordered_list_open") == bool(assessment.findings)
    assert not {"heading_open", "html_block"} & set(kinds)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert [child.content for child in inline].count(text.plain(name)) == 2  # the GPU, the note


def test_mlflow_keys(assessment):
    keys = logged.metrics(assessment)
    for key in keys:
        _validate_metric_name(key)
    assert sum(key.startswith("step_ms/") and key.count("/") == 1 for key in keys) == 1


def test_the_timeline_keeps_live_modules_and_ranges_exactly():
    events = json.loads(timeline_json(assess(hostile_trace())))["traceEvents"]
    assert set(HOSTILE_NAMES) <= {event["args"].get("module") for event in events}
    assert [event["name"] for event in events if event.get("cat") == "range"] == [HOSTILE_NAMES[0]]
