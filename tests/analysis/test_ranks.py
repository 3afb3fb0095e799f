"""Which rank is named, from figures whose answer is known."""

import pytest

from optracker.analysis.ranks import slow_rank
from optracker.report import measurements, ranks
from optracker.trace import RunFacts, Step, Trace
from optracker.trace.timings import Rank, StepPart

GIB = 2**30
USUAL = {"last_step": 50, "data_wait_ms": 1.0, "host_work_ms": 0.5, "computing_ms": 60.0}


def job(*changes, step_ms=100.0, hardware="cuda"):
    found = (Rank(n, **USUAL | {"step_ms": step_ms} | own) for n, own in enumerate(changes))
    facts = RunFacts(hardware=hardware, plain_step_ms=step_ms, ranks=tuple(found))
    return Trace((Step(0, ()),), facts=facts)


def said(trace):
    return " ".join(ranks.sentences(trace))


def test_a_slow_loader_is_named_priced_and_missed_by_the_predictions():
    trace = job({}, {}, {"data_wait_ms": 31.0}, {})
    assert measurements.sentences(trace, None)[-2:] == [
        "The other ranks wait for rank 2: its loader takes 31 ms against their 1.0. "
        "That costs 30 ms a step, 30% of the run.",
        "The predictions carry the traced rank's loader and host work. Another rank's take "
        "30 ms more, which the range includes.",
    ]
    header, rows = ranks.table(trace)
    assert header == ["rank", "step ms", "loader ms", "host work ms", "computing ms"]
    assert [row[0] for row in rows] == ["2", "0", "1", "3"] and rows[0][2] == "31.0"


def test_rank_0s_host_work_has_its_owner_and_is_in_the_predictions_already():
    logger = StepPart("logger", 20.0, 19.0, 21.0, "Remote", "train.py:12")
    text = said(job({"host_work_ms": 20.5, "host_work": logger}, {}))
    assert "rank 0: its host work" in text and "the logger Remote at train.py:12" in text
    assert "20 ms a step" in text and "predictions" not in text


def test_a_slow_node_is_named_by_all_its_ranks():
    text = said(job({}, {}, {"computing_ms": 70.0}, {"computing_ms": 72.0}))
    assert "rank 3: its computing takes 72 ms against their 60" in text
    assert text.endswith("12 ms a step, 12% of the run. The same holds for rank 2.")


@pytest.mark.parametrize(
    "trace",
    [
        job({}),
        job({}, {}),
        job({}, {"data_wait_ms": 2.5}),
        job({}, {"computing_ms": 80.0}, hardware="cpu"),
        job({"data_wait_ms": 20.0}, {"data_wait_ms": 27.0}),
        job({"data_wait_ms": 21.0}, {"host_work_ms": 20.5}),
        job({"computing_ms": None}, {}),
        job({"peak_bytes": 10 * GIB}, {"peak_bytes": int(10.5 * GIB)}),
    ],
)
def test_balance_and_noise_name_nobody(trace):
    assert said(trace) == ""


def test_loading_that_kernels_hide_costs_nothing_here_but_may_on_a_faster_gpu():
    trace = job({}, {"data_wait_ms": 31.0}, step_ms=61.0)
    assert slow_rank(trace.facts) is None and "30 ms more" in said(trace)


def test_the_collectives_waiting_names_a_rank_without_a_known_cause():
    waits = ({"waiting_ms": ms, "transfer_ms": 8.0} for ms in (25.0, 1.0, 25.0))
    text = said(job(*waits))
    assert "rank 1: it joins the collectives last" in text and "24 ms a step" in text
    assert "wait 17 ms a step for the last rank, and transfer for 8.0 ms" in text


def test_the_fullest_rank_and_a_silent_one():
    assert said(job({"peak_bytes": 10 * GIB}, {"peak_bytes": 14 * GIB}, {"last_step": 12})) == (
        "Rank 1 needs the most memory: 14.0 GiB against the others' 10.0. "
        "No report came from rank 2 after step 12."
    )
