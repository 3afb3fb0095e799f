import io
import json
import sys

import pytest

from dry_scripts import write
from optracker import OpTrackerError, plan, predict
from optracker.analysis.planning import at_largest_batches
from optracker.cli import main
from optracker.integrations.scripts.dry import DryJob
from optracker.report import logged
from optracker.report.ranking import plan_table
from report_traces import matmuls

GPUS = ["T4", "L4", "H100"]


@pytest.fixture
def run_plan(capsys):
    matmuls(planned_steps=100_000, steps_follow_epochs=True).save("trace.json.gz")

    def run(*arguments):
        status = main(["plan", *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out, " ".join(err.split())

    return run


def test_rows_are_predictions_ranked_by_cost_or_time():
    trace = matmuls()
    by_cost = plan(trace, GPUS, gpus=[1, 4], precision=["32-true", "16-mixed"], total_steps=1000)
    assert len(by_cost) == 12
    assert [row.cost_usd for row in by_cost] == sorted(row.cost_usd for row in by_cost)
    fastest = plan(trace, GPUS, gpus=[1, 4], precision=["32-true", "16-mixed"], rank_by="time")[0]
    expected = predict(trace, "H100", **fastest.what_ifs)
    assert fastest.prediction.run_time_ms == expected.run_time_ms
    assert "4 x H100-SXM, 16-mixed" in repr(fastest)


def test_limits_hold_for_every_row():
    everything = plan(matmuls(), GPUS, total_steps=10**6)
    hours = sorted(row.hours for row in everything)[6]
    usd = sorted(row.cost_usd for row in everything)[8]
    kept = plan(matmuls(), GPUS, total_steps=10**6, deadline_hours=hours, budget_usd=usd)
    wanted = [row.name for row in everything if row.hours <= hours and row.cost_usd <= usd]
    assert [row.name for row in kept] == wanted != []


def test_a_gpu_without_a_price_ranks_last_and_meets_no_budget():
    arguments = {"devices": ["RTX 3080", "T4"], "gpus": 1, "total_steps": 100}
    assert [row.name for row in plan(matmuls(), **arguments)] == ["T4", "RTX-3080"]
    assert [row.name for row in plan(matmuls(), **arguments, budget_usd=100)] == ["T4"]


@pytest.mark.parametrize(("gpus", "nodes"), [(32, 4), (9, 2), (20, 3)])
def test_a_count_beyond_one_node_takes_more_nodes(gpus, nodes):
    (row,) = plan(matmuls(), "H100", gpus=[gpus])
    assert row.prediction.options.nodes == nodes
    assert ("divides over" in " ".join(row.cautions)) == (gpus != 32)


def test_a_cloud_is_planned_on_its_own_instances(run_plan):
    _, out, _ = run_plan("trace.json.gz", "--cloud", "AWS", "--json")
    rows = {(row["device"], row["gpus"]): row for row in out["options"]}
    assert {gpus for device, gpus in rows if device == "H100-SXM"} == {1, 8}
    assert {gpus for device, gpus in rows if device == "A10G"} == {1, 4, 8}
    four = rows["A10G", 4]
    assert (four["instance"], four["price_date"]) == ("g5.12xlarge", "2026-07-20")
    assert four["cost_usd"] == pytest.approx(four["hours"] * 5.672)
    _, out, _ = run_plan("trace.json.gz", "--device", "g6.12xlarge")
    assert "\n4 x L4  g6.12xlarge " in out
    assert "g6.12xlarge at aws, 48 vCPUs each: $4.60 an hour as of 2026-07-20." in " ".join(
        out.split()
    )


def test_the_shortlist_has_only_what_nothing_beats_and_says_what_less_precision_would_save(
    run_plan,
):
    _, found, _ = run_plan("trace.json.gz", "--json")
    rows = found["options"]
    for row in rows:
        as_good = [o for o in rows if all(o[key] <= row[key] for key in ("hours", "cost_usd"))]
        assert as_good == [row] or not row["shortlisted"]
    assert 1 < sum(row["shortlisted"] for row in rows) < len(rows) / 3
    _, out, _ = run_plan("trace.json.gz")
    saved = 1 - found["saving"]["cost_usd"] / found["best"]["cost_usd"]
    assert "\nprecision=bf16-mixed changes the arithmetic" in out
    assert f"It would save {saved:.0%} of the cost" in " ".join(out.split())
    assert max(map(len, out.splitlines())) <= 80


def test_rows_that_do_not_fit_are_not_offered():
    assert {row.name for row in plan(matmuls(weights_gib=30), GPUS, gpus=1)} == {"H100-SXM"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gpus": 0}, "gpus.*from 1 to"),
        ({"gpus": []}, "at least one GPU count"),
        ({"devices": []}, "devices is empty"),
        ({"prices": {"L4": -1}}, "L4 cannot be negative"),
        ({"precision": ["32-true", "fp7"]}, "fp7"),
        ({"devices": "T4", "precision": "bf16-mixed"}, "T4 has no bf16"),
        ({"rank_by": "speed"}, "rank_by"),
        ({"deadline_hours": 1}, "Set total_steps"),
        ({"deadline_hours": 0.001, "total_steps": 10**6}, "Nearest: 8 x H100-SXM"),
        (
            {"budget_usd": 0.01, "total_steps": 10**6, "prices": {"T4": 0.01}},
            r"Nearest: (\d x )?T4",
        ),
    ],
)
def test_clear_messages(arguments, message):
    with pytest.raises(OpTrackerError, match=message):
        plan(matmuls(), **{"devices": GPUS, **arguments})


def test_the_table(run_plan):
    status, out, err = run_plan(
        *("trace.json.gz", "--device", "T4,L4", "H100", "--precision", "32-true", "bf16-mixed"),
        *("--deadline-hours", "1", "--top", "18"),
    )
    assert (status, err) == (0, "")
    assert max(map(len, out.splitlines())) <= 80
    assert "-- not within the deadline of 1.0 h --" in out
    assert "2 more: --top 20" in out
    assert "T4 has no bf16" in out


def test_an_impossible_deadline_fails_and_names_the_nearest(run_plan):
    status, out, err = run_plan("trace.json.gz", "--deadline-hours", "0.0001", "--json")
    fastest = min(out["options"], key=lambda option: option["hours"])
    assert (status, out["best"]) == (1, None)
    assert {option["excluded"] for option in out["options"]} == {"too slow"}
    assert f"Nearest: {fastest['gpus']} x {fastest['device']}" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give a trace"),
        (["missing.json.gz"], "Cannot read"),
        (["trace.json.gz", "model=gpt"], "either one trace"),
        (["trace.json.gz", "--config-dir", "."], "needs the model"),
        (["trace.json.gz", "--gpus", "0"], "from 1 to"),
        (["trace.json.gz", "--prices", "H100=-2"], "negative"),
    ],
)
def test_usage_errors(run_plan, arguments, message):
    status, out, err = run_plan(*arguments)
    assert (status, out) == (2, "")
    assert message in err


def test_the_trace_may_follow_a_list(run_plan):
    _, out, _ = run_plan("--json", "--device", "L4", "--gpus", "1", "9", "trace.json.gz")
    assert sorted(row["gpus"] for row in out["options"]) == [1, 9]


def test_a_script_is_planned_from_a_dry_run_with_its_own_flags(run_plan):
    script = write(
        """
        print("the script's own line")
        model = nn.Linear(512, 512).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for batch in DataLoader(torch.ones(256, 512), batch_size=int(sys.argv[2])):
            model(batch.cuda()).sum().backward()
            optimizer.step()
        """
    )
    flags = ("--json", "--device", "L4", "--gpus", "2", "--total-steps", "50")
    _, out, err = run_plan(*flags, script, "--gpus", "24")
    assert "understood train.py as 1 GPU, 32-true, batches of 24." in err
    assert (out["best"]["batch_size"], out["best"]["gpus"], out["best"]["steps"]) == (12, 2, 50)


def test_a_terminal_gets_a_progress_bar(run_plan, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    status, out, _ = run_plan("trace.json.gz", "--json")
    assert "Planning" in terminal.getvalue()
    assert (status, len(out["options"])) == (0, 28)


def test_configs_give_the_model_and_the_settings_and_flags_beat_them(run_plan):
    overrides = ["model=gpt", "model.layers=1", "optracker.device=L4", "optracker.targets=[T4]"]
    overrides += ["optracker.total_steps=500", "optracker.gpus=2", "optracker.rank_by=cost"]
    status, out, _ = run_plan(*overrides, "--rank-by", "time", "--prices", "T4=0", "--json")
    assert status == 0
    rows = [(row["device"], row["gpus"], row["steps"], row["batch_size"]) for row in out["options"]]
    assert rows == [("L4", 2, 500, 4), ("T4", 2, 500, 4)]


def test_the_largest_batch_is_0_in_mlflow_where_none_fits():
    overrides = ["model=gpt", "model.layers=1", "model.width=8192", "model.sequence_length=4096"]
    job = DryJob.of_configs([*overrides, "optracker.device=P4", "optracker.targets=[H100]"], None)
    found = at_largest_batches(*job.trace(), {"gpus": [1]})
    metrics = logged.largest_batch_metrics(found)
    assert metrics["largest_batch/P4"] == metrics["largest_batch_samples_per_s/P4"] == 0
    step_s = found.estimates[0].prediction.run_time_ms / 1000
    batch_size = metrics["largest_batch/H100-SXM"]
    assert metrics["largest_batch_samples_per_s/H100-SXM"] == pytest.approx(batch_size / step_s)
    assert "-- out of memory --\nP4 " in plan_table(found, 2, batches=True)


def test_each_gpu_at_its_largest_batch_sees_the_same_samples(run_plan):
    overrides = ["model=gpt", "model.layers=1", "optracker.total_steps=100000"]
    _, out, _ = run_plan(
        *overrides, "--largest-batch", "--device", "T4", "L40S", "--gpus", "1", "--json"
    )
    small, large = sorted(out["options"], key=lambda row: row["batch_size"])
    assert (small["device"], small["fits"], large["fits"]) == ("T4", True, True)
    assert 2.5 < large["batch_size"] / small["batch_size"] < 3.6  # 44.5 against 14.6 GiB
    for row in (small, large):
        assert 0 <= row["steps"] * row["batch_size"] - 100_000 * 8 < row["batch_size"]
        assert row["hours"] * 3600 * row["samples_per_s"] == pytest.approx(100_000 * 8)
