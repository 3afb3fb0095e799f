import io
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from chrome_files import small_step
from optracker import get_device, load_trace, predict
from optracker.analysis import assess
from optracker.cli import main
from optracker.prediction.features import FEATURES
from optracker.report import logged, terminal, text
from optracker.report.sweep import Job, sweep_table
from optracker.settings import Settings
from optracker.trace import Call, Listing, Operation, Storage, TensorSpec
from report_traces import gpt, linear, made_trace, matmuls, tower


def summary(trace, **settings):
    return terminal.summary(assess(trace, Settings(**settings)))


def row_of(report, start):
    return next(line for line in report.splitlines() if line.startswith(f"{start} ")).split()


def flowing(report):
    return " ".join(report.split())


def test_a_row_holds_the_prediction_its_range_and_the_runs_cost():
    report = summary(matmuls(), total_steps=10**6, prices={"L4": 1.0})
    step = predict(matmuls(), "L4")
    _, step_ms, span, gib, _, capacity, fits, hours, unit, cost, *_ = row_of(report, "L4")
    assert float(step_ms) == pytest.approx(step.run_time_ms, rel=0.006)
    assert list(map(float, span.split("-"))) == pytest.approx([step.low_ms, step.high_ms], rel=0.05)
    assert (capacity, fits, unit) == ("22", "yes", "h")
    assert float(gib) == pytest.approx(step.peak_memory_bytes / 2**30, abs=0.05)
    assert float(hours) == pytest.approx(step.run_time_ms / 3.6, rel=0.05)
    assert float(cost.removeprefix("$")) == pytest.approx(step.run_time_ms / 3.6, abs=0.005)
    assert "1,000,000 steps, without validation, checkpoints" in flowing(report)


def test_fit_is_yes_no_or_unknown_and_a_missing_format_is_shown():
    report = summary(matmuls(weights_gib=30), precision="bf16-mixed")
    assert "NO" in row_of(report, "L4")
    assert "yes" in row_of(report, "H200")
    assert row_of(report, "T4") == ["T4", "unsupported"]
    assert "unknown" in row_of(summary(small_step().load()), "L4")


def test_measured_and_predicted_are_told_apart():
    assert "Measured on the CPU" in summary(tower())
    assert "dry run" in summary(matmuls()) and "Measured" not in summary(matmuls())
    report = summary(small_step().load())
    assert "1.00 ms per step, under the profiler" in flowing(report)
    assert "busy for 0.700 ms and idle for 0.300 ms" in flowing(report)
    # 2 * 2048**3 FLOPs in 0.4 ms, of the H100's 66.9 TFLOP/s
    assert row_of(report, "aten::mm")[1:5] == ["0.400", "42.9", "TFLOP/s", "64%"]


def test_unmodelled_work_is_named_with_its_share():
    mystery = Operation(Call("mine::warp", (TensorSpec((2**20,), "float32"),)), 0, "forward")
    report = flowing(summary(made_trace([mystery])))
    assert "Unmodelled, 100% of the device time" in report
    assert "moved: mine::warp" in report


def test_blacklisted_work_is_one_line_and_changes_no_time():
    hidden = replace(tower(), listing=Listing(blacklist_ops=("aten::relu", "aten::linear")))
    report = summary(hidden)
    assert "aten::linear" not in report
    assert report.count("(blacklisted)") == 1
    assert row_of(report, "T4") == row_of(summary(tower()), "T4")


def test_the_summary_is_one_screen_with_the_first_findings_and_what_they_save_together():
    assessment = assess(gpt(), Settings(total_steps=100_000))
    report = terminal.summary(assessment)
    assert len(report.splitlines()) <= 28
    for number, finding in enumerate(assessment.findings[:3], 1):
        assert f"{number}. " in report and finding.gain in report
    assert f"Together: {assessment.diagnosis.together(assessment.findings[:3])}." in flowing(report)
    assert "Memory peaks" in report and report.count("cheapest") == 1


def test_a_note_with_other_figures_for_each_gpu_is_said_once():
    facts = replace(matmuls().facts, loader_workers=1, loader_ms=0.0, loader_slowest_ms=10_000.0)
    assert summary(replace(matmuls(), facts=facts)).count("The loader must feed") == 1


def test_an_update_holds_only_what_has_changed():
    def items(**facts):
        trace = replace(matmuls(), facts=replace(matmuls().facts, planned_steps=1000, **facts))
        return terminal.items_of(assess(trace, Settings(targets=[])))

    assert terminal.update(items(data_wait_ms=500.0), items(data_wait_ms=505.0)) == ""
    update = terminal.update(items(), items(data_wait_ms=500.0))
    assert "H100-SXM" in update and "num_workers" in update
    assert "Memory peaks" not in update and "Run: 1,000 steps" not in update


def test_long_steps_have_separators_and_keep_the_gpus_names_whole():
    trace = made_trace(
        [linear("layer", 2**20, 2**14, 2**14)], storages=[Storage(2**35, "parameter", "float32")]
    )
    what_ifs = {"gpus": 8, "data_wait_ms": 20_000}
    report = summary(trace, device="A100", targets=["H100"], **what_ifs)
    step = predict(trace, "A100", **what_ifs)
    step_ms, span, *_ = row_of(report, "8 x A100-SXM-80GB")[3:]
    assert (step_ms, span) == (
        f"{step.run_time_ms:,.0f}",
        f"{step.low_ms:,.0f}-{step.high_ms:,.0f}",
    )
    assert "20,000 ms of waiting for data" in flowing(report)
    assert f"{step.fed_step_ms:,.0f} ms on 8 x A100-SXM-80GB." in flowing(report)


def test_a_layout_with_many_axes_reads_as_a_list():
    degrees = {"tensor_parallel": 2, "context_parallel": 2, "pipeline_parallel": 2}
    options = replace(predict(matmuls(), "H100").options, gpus=16, strategy="fsdp", **degrees)
    assert FEATURES["gpus"].phrase(options) == (
        "16 GPUs with FSDP, tensor parallelism over 2, context parallelism over 2 and "
        "pipeline parallelism over 2"
    )


def test_plain_ascii_in_80_columns_with_extreme_figures():
    gpu = replace(get_device("T4"), name="a very long name for a GPU " * 3, bandwidth_gb_per_s=10)
    for report in (
        summary(tower(), total_steps=10**9, device=gpu, prices={"T4": 999}, gpus=64, nodes=8),
        summary(matmuls(weights_gib=30_000), total_steps=1),
        summary(made_trace([])),
    ):
        assert max(map(len, report.splitlines())) <= 80
        assert all(line.isascii() and line.isprintable() for line in report.splitlines())


@given(st.text(st.sampled_from("aZ .模型ｗé\u0301\x1b\n\t"), max_size=200))
def test_tables_and_sentences_fit_whatever_the_text(name):
    lines = [*text.table([("name", "ms"), (name, "1.0")]), *text.wrapped(name)]
    assert all(line.isprintable() and cell_len(line) <= 80 for line in lines)
    assert cell_len(lines[0]) == cell_len(lines[1])


def test_a_stream_that_cannot_encode_a_name_still_gets_the_report(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stream)
    terminal.show("模型 done")
    assert stream.buffer.getvalue().strip() == rb"\u6a21\u578b done"


def test_the_sweep_table_tells_long_names_apart():
    assessment = assess(matmuls(), Settings(total_steps=1000))
    result = (logged.metrics(assessment), logged.tags(assessment))
    names = [f"model=gpt,model.width={width},trainer.precision=bf16-mixed" for width in (64, 128)]
    table = sweep_table([Job(names[0], *result), Job(names[1], {}, {})], "http://host/#/compare")
    assert row_of(table, "#0")[2:4] == row_of(terminal.summary(assessment), "H100-SXM")[1:3]
    assert "predicted on H100-SXM" in table
    assert "no result" in table
    assert f"#1 {names[1]}" in table
    assert table.endswith("Compare: http://host/#/compare")
    assert max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize(
    "arguments",
    [["t.gz", "--device", "l4", "T4"], ["--device", "L4,T4", "t.gz"]],
)
def test_the_predict_command(arguments, capsys):
    matmuls().save("t.gz")
    assert main(["predict", *arguments, "--precision", "16-mixed", "--gpus", "2", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["predictions"]
    assert [row["device"] for row in rows] == ["L4", "T4"]
    expected = predict(matmuls(), "T4", precision="16-mixed", gpus=2)
    assert (rows[1]["run_time_ms"], rows[1]["high_ms"]) == (expected.run_time_ms, expected.high_ms)


def test_a_chrome_trace_that_names_no_gpu(capsys):
    path = str(small_step(gpu=None).write())
    for flags, anchored in (([], True), (["--no-anchor"], False)):
        assert main(["predict", path, "--gpu", "L4", "--json", *flags]) == 0
        headline = json.loads(capsys.readouterr().out)["predictions"][0]
        assert (headline["device"], headline["anchored"]) == ("L4", anchored)


def test_commands_on_a_trace_import_nothing_heavy():
    matmuls().save("t.gz")
    script = """
import sys
from optracker.cli import main
for command in ("predict t.gz", "plan t.gz", "report t.gz", "compare t.gz t.gz"):
    assert main(command.split()) == 0
assert not {"torch", "mlflow", "hydra", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["a100_ddp_train_no_shapes", "mi300x_vit_infer"])
def test_real_traces_fit_80_columns(measurements, name):
    report = summary(load_trace(measurements / "traces" / f"{name}.json.gz"), targets=["L4"])
    assert max(map(len, report.splitlines())) <= 80
    assert "The GPU was busy for" in flowing(report)
