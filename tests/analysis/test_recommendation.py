"""Which row a plan recommends, what it says of the job as it is, and what it leaves alone."""

import html
import json
import re
from dataclasses import replace
from functools import cache

import pytest
from torch import nn

from chrome_files import small_step
from dry_models import dry
from optracker import OpTrackerError, get_device, plan, predict
from optracker.analysis import assess
from optracker.analysis.planning import search
from optracker.analysis.savings import against_baseline
from optracker.cli import main
from optracker.report.page import report_html
from optracker.settings import Settings
from report_traces import matmuls, with_facts

KEPT = r"mixes samples, by batch norm at \w+\.py:\d+, so .*split_batch \(--split-batch\)"


def shortlist(rank_by, *runs):
    """Each run is its hours and its cost."""
    row = plan(matmuls(), "L4", gpus=1, total_steps=1000)[0]
    rows = {
        replace(
            row,
            prediction=replace(row.prediction, run_time_ms=hours * 3600),
            rent=row.rent._replace(usd_per_hour=usd / hours),
        ): (hours, usd)
        for hours, usd in runs
    }
    found = search(matmuls(), Settings(device="L4", targets=[], rank_by=rank_by), {"gpus": [1]})
    return [rows[each] for each in found.goal.shortlist(rows)]


def test_the_fastest_within_5_percent_of_the_cheapest_leads():
    runs = [(5.7, 39.26), (0.73, 40.18), (0.6, 41.3), (2, 50)]
    assert shortlist("cost", *runs) == [(0.73, 40.18), (0.6, 41.3)]


def test_a_row_that_costs_more_for_under_5_percent_less_time_is_left_out():
    runs = [(51, 7.59), (50.9, 15.16), (49, 30.31)]
    assert shortlist("cost", *runs) == shortlist("time", *runs) == [(51, 7.59)]
    assert shortlist("time", *runs, (48, 60)) == [(48, 60), (51, 7.59)]


def test_every_output_leads_with_the_same_row_and_pythons_list_stays_ranked(capsys):
    trace = matmuls(planned_steps=100_000, steps_follow_epochs=True)
    trace.save("trace.json.gz")
    slow, fast = (predict(trace, gpu).run_time_ms for gpu in ("L4", "H100"))
    prices = {"L4": 1, "H100": round(1.02 * slow / fast, 3)}
    rows = plan(trace, ["L4", "H100"], gpus=1, prices=prices)
    assert [(row.name, row.recommended) for row in rows] == [("L4", False), ("H100-SXM", True)]

    def run(*more):
        flags = ["--device", "L4,H100", "--gpus", "1", "--prices", f"L4=1,H100={prices['H100']}"]
        main(["plan", "trace.json.gz", *flags, *more])
        return capsys.readouterr().out

    for out in (run(), run("--top", "2")):
        assert re.search(r"^GPUs .*\n(\S+)", out, re.MULTILINE)[1] == "H100-SXM"
        assert "Recommended: H100-SXM" in out
        assert "To run on H100-SXM" in out
    found = json.loads(run("--json"))
    assert found["best"] == found["options"][0]
    assert found["best"]["device"] == "H100-SXM"
    assert found["baseline"]["cost_usd"] == pytest.approx(slow * 100_000 / 3.6e6)
    page = report_html(assess(trace, Settings(device="L4", targets="H100", gpus=1, prices=prices)))
    assert "Recommended by the plan</h3><strong>H100-SXM<" in page
    assert "Cheapest, as the job is</h3><strong>L4<" in page
    assert "Your settings pin gpus=1" in page


def test_the_baseline_is_the_job_unchanged_on_its_own_gpus():
    trace = matmuls(world_size=2, planned_steps=360_000, steps_follow_epochs=True)
    settings = Settings(device="L4", targets=[], prices={"L4": 1}, precision="bf16-true", gpus=1)
    found = search(trace, settings, {})
    old_usd, new_usd = predict(trace, "L4").run_time_ms / 5, found.best.cost_usd
    sentence = against_baseline(found)
    assert sentence.startswith("The job as it is, on 2 x L4 in its own 32-true, takes")
    assert f"for ${old_usd:.2f}. " in sentence
    assert f"saves ${old_usd - new_usd:.2f} ({1 - new_usd / old_usd:.0%})" in sentence
    large = search(matmuls(weights_gib=30), Settings(device="L4", targets="H100"), {"gpus": [1]})
    assert "The job as it is, on L4, does not fit: it needs 3" in against_baseline(large)


def test_a_page_says_why_its_plan_never_compiles_an_imported_profile():
    page = html.unescape(report_html(assess(small_step().load(), Settings(targets=[]))))
    assert re.search(r"lacks the dataflow, so the plan leaves compile, ", page)


@cache
def normalized():
    """It keeps 16 GiB for backward."""
    return dry(lambda: nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)), 16, 8, 2**24)


def batches(rows):
    return {(row.gpus, row.recipe.batch_size, row.recipe.accumulation) for row in rows}


def test_a_step_that_mixes_samples_keeps_its_batch_and_its_ranks(capsys):
    trace = with_facts(normalized(), world_size=2)
    rows = plan(trace, ["H100", "H200"], cloud="aws")
    assert batches(rows) == {(2, 16, 1)}
    assert [row.cautions for row in rows] == [[], []]
    with pytest.raises(OpTrackerError, match=KEPT):
        plan(trace, "T4")
    trace.save("trace.json.gz")
    assert main(["plan", "trace.json.gz", "--device", "T4"]) == 1
    assert re.search(KEPT, " ".join(capsys.readouterr().out.split()))
    assert main(["plan", "trace.json.gz", "--device", "T4", "--split-batch"]) == 0
    assert re.search(r"batch norm at \S+ sees \d samples?, not 16", capsys.readouterr().out)


def test_a_given_count_or_batch_allows_that_change_and_no_other():
    trace = with_facts(normalized(), world_size=2)
    one, two, eight = sorted(plan(trace, "H200", gpus=[1, 2, 8]), key=lambda row: row.gpus)
    assert batches([one, two, eight]) == {(1, 16, 2), (2, 16, 1), (8, 4, 1)}
    assert one.cautions[0].endswith("runs on 1 rank, not 2")
    assert eight.cautions[0].endswith("sees 4 samples, not 16")
    (row,) = plan(trace, "H200", batch_size=8)
    assert batches([row]) == {(2, 8, 2)}
    assert row.cautions[0].endswith("sees 8 samples, not 16")


def test_the_verdict_splits_or_joins_such_a_batch_only_if_allowed():
    def verdict(trace, **settings):
        return assess(trace, Settings(targets=[], **settings)).verdict

    device = replace(get_device("L4"), memory_gib=12)
    assert re.search(KEPT, verdict(normalized(), device=device))
    assert re.search(r"With batch \d x \d", verdict(normalized(), device=device, split_batch=True))
    tiny = dry(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), 4, 8)
    for split_batch in (False, True):
        settings = Settings(targets=[], accumulation=16, split_batch=split_batch)
        kinds = [finding.kind for finding in assess(tiny, settings).findings]
        assert ("accumulation" in kinds) == split_batch
