import csv
import json
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from chrome_files import small_step
from optracker import OpTrackerError
from optracker.analysis import assess
from optracker.cli import main
from optracker.devices import catalogue
from optracker.report import logged, markdown, measurements, write_files
from optracker.report.page import report_html
from optracker.settings import Settings
from optracker.trace import Listing
from report_size import large_trace
from report_traces import made_trace, matmuls, tower
from syncing_job import LINE, syncing_trace


def written(trace, **settings):
    assessment = assess(trace, Settings(**settings))
    write_files(assessment, "out")
    return assessment


def rows(name):
    with Path("out", name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def timeline():
    return json.loads(Path("out/timeline.json").read_text())["traceEvents"]


def test_operations_csv_has_a_row_per_operation():
    step = written(tower(), device="L4").headline.prediction
    table = rows("operations.csv")
    listed = [(op.name, op.phase, op.module or "") for op in tower().operations]
    assert [(row["name"], row["phase"], row["module"]) for row in table] == listed
    assert sum(float(row["predicted_ms"]) for row in table) == pytest.approx(
        step.device_time_ms, 1e-4
    )
    head = next(row for row in table if (row["module"], row["name"]) == ("head", "aten::linear"))
    assert head["inputs"] == "float32[512, 256], float32[10, 256], float32[10]"
    assert int(head["flops"]) == pytest.approx(2 * 512 * 256 * 10, rel=0.01)
    assert head["predicted_on"] == "L4"
    for basis in ("measured", "predicted"):
        rate = int(head["flops"]) / float(head[f"{basis}_ms"]) * 1000
        assert float(head[f"{basis}_flops_per_s"]) == pytest.approx(rate, rel=0.01)


def test_operations_under_the_threshold_have_no_metrics_and_blacklisted_ones_one_row():
    listing = Listing(metrics_threshold_ms=0.2, blacklist_ops=("triton*",))
    trace = small_step().load()
    bare = [replace(op, metrics={}) for op in trace.operations]
    written(replace(trace, records=(replace(trace.records[0], operations=bare),), listing=listing))
    flops = {row["name"]: row["flops"] for row in rows("operations.csv")}
    assert flops == {"aten::mm": str(2 * 2048**3), "aten::add": "", "(blacklisted)": ""}


def test_a_gpu_that_does_not_fit_is_marked_in_every_file():
    assessment = written(matmuls(weights_gib=30), targets=["L4", "T4"], precision="bf16-mixed")
    fits = {row["gpu"]: row["fits"] for row in rows("predictions.csv")}
    assert fits == {"H100-SXM": "yes", "L4": "no", "T4": "unsupported"}
    words = [text.strip() for text in ElementTree.parse("out/summary.svg").getroot().itertext()]
    words = list(filter(None, words))
    assert words[words.index("L4") + 1].endswith("does not fit")
    assert re.search(
        r'L4<span class="badge alarm">does not fit', Path("out/report.html").read_text()
    )
    assert re.search(r"\| L4 \|.*\| NO \|", markdown.description(assessment))
    metrics = logged.metrics(assessment)
    assert (metrics["fits/H100-SXM"], metrics["fits/L4"]) == (1, 0)


def test_the_pictures_of_all_runs_share_one_axis():
    def drawn(trace):
        step_ms = written(trace, targets=[]).headline.prediction.run_time_ms
        root = ElementTree.parse("out/summary.svg").getroot()
        ticks = {label.text: float(label.get("x")) for label in root.findall("{*}text")}
        decades = (float(root.find("{*}circle").get("cx")) - ticks["1 ms"]) / (
            ticks["10 ms"] - ticks["1 ms"]
        )
        assert 10**decades == pytest.approx(step_ms, rel=0.02)
        return ticks["1 ms"], ticks["1 s"]

    assert drawn(tower()) == drawn(matmuls())


def test_the_timeline_of_a_cpu_run_nests_calls_in_their_operations():
    written(tower())
    spans = [event for event in timeline() if event["ph"] == "X"]
    phases = Counter(op.phase for op in tower().operations)
    assert {phase: sum(span["cat"] == phase for span in spans) for phase in phases} == phases
    outer = next(span for span in spans if span["name"] == "aten::linear")
    inner = next(span for span in spans if span["name"] == "aten::addmm")
    assert (outer["args"]["module"], outer["tid"]) == ("blocks.0.0", inner["tid"])
    assert outer["ts"] <= inner["ts"] < inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_the_timeline_of_a_gpu_run_has_streams_and_launch_arrows():
    written(small_step().load())
    events = timeline()
    kernels = [(e["name"], e["ts"], e["dur"], e["tid"]) for e in events if e.get("cat") == "kernel"]
    assert kernels[:2] == [("sgemm", 20, 400, 7), ("add_kernel", 420, 100, 7)]
    titles = {event["args"]["name"] for event in events if event["ph"] == "M"}
    assert {"stream 7", "NVIDIA H100 80GB HBM3 (measured)"} <= titles
    assert [e["ts"] for e in events if e["ph"] in "sf" and e["id"] == 2] == [40, 420]


def test_the_timeline_of_a_dry_run_says_that_it_is_predicted():
    step = written(matmuls()).headline.prediction
    title, *spans = timeline()
    assert "predicted" in title["args"]["name"]
    assert spans[-1]["ts"] + spans[-1]["dur"] == pytest.approx(step.device_time_ms * 1000)


def test_a_step_without_operations_is_still_written():
    written(made_trace([]))
    assert rows("operations.csv") == []
    assert len(timeline()) == 1


def test_metric_keys_depend_on_neither_the_model_nor_the_headline():
    first = assess(tower(), Settings(device="T4", total_steps=10))
    second = assess(matmuls(planned_steps=99), Settings(device="H100"))
    metrics = logged.metrics(first)
    assert set(metrics) - set(logged.metrics(second)) == {"measured_step_ms"}
    assert (
        metrics["predicted_step_ms"] == metrics["step_ms/T4"] == first.predictions["T4"].run_time_ms
    )
    assert metrics["measured_step_ms"] == tower().run_time_ms
    assert "cost_usd/T4" not in logged.metrics(assess(tower()))  # the run's length is unknown


def test_the_description_fits_a_tag_whatever_the_notes():
    noisy = replace(matmuls(), notes=tuple(f"note {i} " * 40 for i in range(100)))
    assessment = assess(noisy, Settings(targets=catalogue()))
    description = markdown.description(assessment)
    assert len(description) <= 5000
    assert description.count("\n| ") == len(catalogue()) + 1


def test_the_findings_are_in_the_description_and_in_a_file_with_their_source():
    assessment = written(syncing_trace(), targets=[])
    sync = next(finding for finding in assessment.findings if finding.kind == "sync")
    file, description = Path("out/findings.md").read_text(), markdown.description(assessment)
    for document in (file, description):
        page = MarkdownIt().render(document)
        assert f"job/train.py:3 - {sync.message} <strong>{sync.gain}</strong>" in page
        assert "<img" not in page
    (code,) = (token.content for token in MarkdownIt().parse(file) if token.type == "fence")
    assert code.splitlines()[2].split(None, 2) == [">", "3", LINE]


def test_a_row_for_eight_gpus_says_so():
    assessment = written(matmuls(), device="L4", targets=[], gpus=8)
    assert "| 8 x L4 |" in markdown.description(assessment)
    assert ">8 x L4</text>" in Path("out/summary.svg").read_text()
    assert '<th scope="row">8 x L4' in Path("out/report.html").read_text()


def test_a_dry_run_of_equal_batches_has_no_mix():
    assert measurements.mix(matmuls(batches_seen=50)) is None


def test_a_large_trace_is_grouped_and_says_so():
    page = report_html(assess(large_trace(4400, name_length=300), Settings(targets=["L4"])))
    assert len(page.encode()) < 2_000_000
    assert "4,400 operations in 1 step are grouped into" in page
    assert "cheapest groups are merged" in page
    assert "cheapest modules are counted in their parents" in page


def test_a_folder_that_cannot_be_written_is_a_clear_error():
    Path("out").write_text("a file")
    with pytest.raises(OpTrackerError, match=r"Cannot write .*predictions\.csv"):
        written(matmuls())


def test_the_report_command(capsys):
    matmuls().save("trace.json.gz")
    assert main(["report", "trace.json.gz", "-o", "pages/"]) == 0
    assert Path("pages/report.html").read_text().startswith("<!doctype html>")
    saved = Path("trace.json.gz").read_bytes()
    assert main(["report", "trace.json.gz", "-o", "./trace.json.gz"]) == 2
    assert Path("trace.json.gz").read_bytes() == saved
    assert "is the trace itself" in capsys.readouterr().err
