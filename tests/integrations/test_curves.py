"""The run's curves in MLflow, and answers that come more than once."""

import itertools
import tracemalloc
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import pytorch_lightning as pl

from lightning_jobs import Net, at_step, broken_server, fit, loader, our_warnings, runs, wait_until
from lightning_jobs import store as store
from optracker import OpTrackerCallback, load_trace
from optracker.capture.backend import AllocatorTotals
from optracker.cli import main
from optracker.integrations import early_answer, publishing
from optracker.integrations.curves import Curves
from optracker.integrations.mlflow import curve_file
from optracker.integrations.news import has_changed, has_news
from optracker.loops.readings import Reading
from optracker.trace import RunFacts, Step, Trace
from optracker.trace.timings import OccasionalCost, Rank, StepPart

GIB = 2**30


def curve(store, key="curves/step_ms"):
    history = (m for run in runs(store) for m in store.get_metric_history(run.info.run_id, key))
    return sorted((metric.step, metric.value) for metric in history)


def saved():
    (path,) = Path("out").glob(".curves-*")
    return curve_file.read(Path("out"), path.stem.removeprefix(".curves-"))


def part(kind, ms, name=None):
    return StepPart(kind, ms, 0.9 * ms, 1.1 * ms, name)


def test_a_million_steps_make_few_points_that_lose_no_time():
    curves, memory = Curves(), AllocatorTotals(GIB, 4 * GIB, 3 * GIB, 5 * GIB)
    tracemalloc.start()
    for number in range(1, 20_001):
        loader_ms = 30.0 * (number % 2)
        parts = part("operators", 10.0), part("loader", loader_ms)
        step_ms = 10 + loader_ms
        curves.add(Reading(50 * number, 50, step_ms, parts, 8000 / step_ms, memory), 0)
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    curves.close(curve_file.path_in(Path(), "a"))

    points = curve_file.read(Path(), "a")
    assert len(points) < 2000 and kept_bytes < 2**19 and points[-1].step == 10**6
    spans = [(b.step - a.step, b.metrics) for a, b in itertools.pairwise(points)]
    total_ms = 50 * 40 + sum(steps * metrics["curves/step_ms"] for steps, metrics in spans)
    assert total_ms == pytest.approx(25e6, rel=1e-5)
    last = points[-1].metrics
    assert last["curves_split_ms/loader"] + 10 == pytest.approx(last["curves/step_ms"], rel=1e-4)
    assert last["curves/samples_per_s"] == pytest.approx(8000 / last["curves/step_ms"], rel=1e-4)
    sizes = [last[f"curves/{name}_gib"] for name in ("memory", "peak_allocated", "reserved")]
    assert sizes == [1, 3, 4]


def test_two_fits_of_one_trainer_continue_the_curves_in_its_loggers_run(store):
    logger = pl.loggers.MLFlowLogger("mine", tracking_uri=store.tracking_uri)
    trainer = pl.Trainer(
        accelerator="cpu",
        logger=logger,
        max_epochs=1,
        callbacks=[OpTrackerCallback(targets=[])],
        enable_checkpointing=False,
    )
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(Net(), loader())
    steps = [step for step, _ in curve(store)]
    assert len(runs(store)) == 1 and len(set(steps)) == len(steps) and {2, 9, 12, 19} <= set(steps)
    assert all(0.05 < gib < 64 for _, gib in curve(store, "curves/memory_gib"))
    owners = "operators loader callback logger gc compile python checkpoint epoch validation"
    assert {key for key in runs(store)[0].data.metrics if key.startswith("curves")} == {
        *("curves/step_ms", "curves/samples_per_s", "curves/memory_gib"),
        *(f"curves_split_ms/{owner}" for owner in (*owners.split(), "unexplained")),
    }


def test_curves_that_mlflow_missed_are_uploaded_once(store, monkeypatch, capsys):
    monkeypatch.setattr(publishing, "UPLOAD_LIMIT_S", 0.3)
    with broken_server("hanging") as address, our_warnings() as messages:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        fit([OpTrackerCallback(targets=[], output_dir="out")])
    assert "optracker upload" in messages[0]
    command = ["upload", "out", "--tracking-uri", store.tracking_uri]
    assert (main(command), main(command)) == (0, 0)
    assert curve(store) == [(p.step, p.metrics["curves/step_ms"]) for p in saved()] != []

    (path,) = Path("out").glob(".curves-*")
    path.write_text(path.read_text() + "\n12,oops")
    assert main(command) == 2 and "damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_curves_and_a_second_answer_reach_mlflow_during_training(store, monkeypatch, capsys):
    for name, seconds in (("START_DELAY_S", 0), ("UPLOAD_DELAY_S", 0), ("CURVES_EVERY_S", 0.1)):
        monkeypatch.setattr(early_answer, name, seconds)
    callback, printed = OpTrackerCallback(targets=[], output_dir="out"), []

    def helpers():
        running = [p for p in psutil.Process().children() if p.status() != psutil.STATUS_ZOMBIE]
        return [p for p in running if early_answer.__name__ in p.cmdline()]

    def has_printed(words):
        assert len(helpers()) <= 1
        printed.append(capsys.readouterr().out)
        return words in " ".join("".join(printed).split())

    def look():
        wait_until(lambda: has_printed("Files:") and curve(store))
        run = callback._fit
        run.note_reading(Reading(1000, 992, 5.0, (), None, None))
        wait_until(lambda: curve(store)[-1] == (1000, 5.0))

        cost = OccasionalCost("checkpoint", 900.0, 1, 10.0)
        run.trace = replace(run.trace, facts=replace(run.trace.facts, occasional_costs=(cost,)))
        run.publish(None, "RUNNING")
        assert load_trace("out/trace.json.gz").facts.occasional_costs == (cost,)
        wait_until(lambda: has_printed("a checkpoint takes 900 ms"))

    with our_warnings() as messages:
        fit([callback], at_step(9, look))
    steps = [step for step, _ in curve(store)]
    assert (messages, helpers(), len(runs(store))) == ([], [], 1) and len(set(steps)) == len(steps)


def timed(scale=1.0, logger_ms=20.0, costs=(), loader_ms=1.0):
    """A trace whose noisy facts are all off by this factor."""
    ranks = (Rank(n, 9, 100.0, ms * scale, scale) for n, ms in enumerate((1.0, loader_ms)))
    facts = RunFacts(
        plain_step_ms=100.0,
        plain_steps=round(40 * scale),
        plain_step_low_ms=90 * scale,
        plain_step_high_ms=110 * scale,
        step_parts=(part("logger", logger_ms * scale, "Remote"), part("gc", 0.3 * scale**4)),
        occasional_costs=(OccasionalCost("epoch", 500 * scale, round(9 * scale), 50.0), *costs),
        ranks=tuple(ranks),
    )
    return Trace((Step(0, ()),), facts=facts)


def test_noise_is_no_news_but_a_new_cost_or_slow_rank_is():
    assert not has_changed(timed(), timed(1.2))
    checkpoint = OccasionalCost("checkpoint", 400.0, 1, 100.0)
    for new in (timed(logger_ms=40.0), timed(costs=[checkpoint]), timed(loader_ms=30.0)):
        assert has_changed(timed(), new) and has_news(timed().facts, new.facts)
    slight = timed(costs=[checkpoint._replace(every_steps=10_000.0)])
    assert has_changed(timed(), slight) and not has_news(timed().facts, slight.facts)
