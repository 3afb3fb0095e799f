"""A peak within the memory's error of the limit gets no confident answer, in any output."""

from dataclasses import replace
from functools import cache

import pytest
from torch import nn

from dry_models import dry
from optracker import compare, get_device, plan, predict
from optracker.analysis import assess
from optracker.report import figures, logged
from optracker.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore")


@cache
def job(batch_size=2**15):
    """Each activation takes 2 GiB."""
    return dry(lambda: nn.Sequential(nn.Linear(64, 2**14), nn.GELU()), batch_size, 64)


def card(size_bytes):
    return replace(get_device("L4"), name="Snug", aliases=(), memory_gib=size_bytes / 2**30)


def peak_bytes():
    return predict(job(), "L4").peak_memory_bytes


def test_the_doubt_reaches_from_the_peak_down_to_what_is_needed_without_the_cache():
    memory = predict(job(), "L4").memory
    needed_bytes = memory.peak_bytes - (memory.reserved_bytes - memory.allocated_bytes)
    assert needed_bytes < 0.92 * memory.peak_bytes

    sizes = [memory.peak_bytes * share for share in (1.06, 1.04, 0.99)]
    sizes += [needed_bytes * share for share in (0.96, 0.94)]
    steps = [predict(job(), card(size)) for size in sizes]

    assert [step.fits for step in steps] == [True, None, None, None, False]
    assert [step.near_limit for step in steps] == [False, True, True, True, False]
    assert "may not fit" in repr(steps[1])


def test_a_summary_picks_what_is_sure_to_fit_and_names_what_may():
    snug = card(peak_bytes())
    settings = Settings(device=snug, targets=["H100"], prices={"Snug": 0.01}, total_steps=10**5)
    found = assess(job(), settings)
    metrics = logged.metrics(found)

    assert found.best.prediction.device.name == "H100-SXM"
    assert "Cheaper, but may not fit: " in found.recommendation
    assert "may not fit: it needs about" in found.verdict
    assert figures.cells_of(found.headline)["fits"] == "maybe"
    assert {k: v for k, v in metrics.items() if k.startswith(("fits/", "near_limit/"))} == {
        "fits/H100-SXM": 1,
        "near_limit/Snug": 1,
    }
    assert "is not sure to fit" in assess(job(), Settings(device=snug, targets=[])).recommendation


def test_a_plan_changes_the_recipe_until_it_is_sure_to_fit():
    (row,) = plan(job(), [card(1.02 * peak_bytes())], gpus=1, total_steps=1000)

    assert row.prediction.fits
    assert row.changes


def test_a_comparison_tells_each_step_towards_too_much():
    def said(before, after):
        return " ".join(str(compare(job(before), job(after), card(peak_bytes()))).split())

    assert "B may no longer fit" in said(2**14, 2**15)
    assert "B no longer fits" in said(2**15, 2**16)
    assert "B may not fit" in said(2**16, 2**15)


def test_a_job_that_has_run_on_the_gpu_fits_it_until_something_changes():
    dry_trace = job(52_000)
    ran = replace(dry_trace, facts=replace(dry_trace.facts, hardware="cuda", gpu="NVIDIA L4"))

    step = predict(ran, "L4")

    assert predict(dry_trace, "L4").peak_memory_bytes > step.peak_memory_bytes
    assert step.peak_memory_bytes <= step.device.memory_gib * 2**30
    assert step.fits
    assert predict(ran, "L4", batch_size=52_001).fits is None
    assert predict(ran, "L4", gpus=2).fits is None
