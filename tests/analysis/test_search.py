"""The search for recipes, against trying them all."""

import random
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from torch import nn

from dry_models import dry
from optracker import OpTrackerError, get_device, load_trace, plan, predict
from optracker.analysis.planning import search
from optracker.analysis.recipe import Recipe
from optracker.analysis.search import Choice, walk
from optracker.analysis.search.space import Space
from optracker.devices.prices import price_per_hour
from optracker.settings import Settings
from report_traces import gpt, with_facts

FIXTURES = Path(__file__).parents[1] / "fixtures" / "traces"


def small(gpu, memory_gib):
    return replace(
        get_device(gpu),
        name=f"{gpu}-{memory_gib}",
        extends=get_device(gpu).name,
        memory_gib=memory_gib,
    )


@cache
def every_recipe(device, gpus):
    """The whole space, which a global batch of 4 keeps small."""
    recipes = Space(gpt()).recipes(Choice(device, {"gpus": gpus, "nodes": 1}))
    assert {(r.batch_size, r.accumulation) for r in recipes if r.tensor_parallel == 1} == {
        (size, 4 // size // gpus) for size in (1, 2, 4) if size * gpus <= 4
    }
    return [(r, predict(gpt(), device, gpus=gpus, **r._asdict())) for r in recipes]


def test_the_search_finds_what_trying_everything_does_with_far_fewer_predictions(monkeypatch):
    devices = [
        small("H100", 80),
        small("H100", 4.5),
        small("L4", 5),
        small("L4", 3.9),
        small("T4", 1),
    ]
    asked = []
    monkeypatch.setattr(walk, "predict", lambda *a, **k: asked.append(k) or predict(*a, **k))
    settings = Settings(device=devices[0], targets=devices)
    # Where no GPU has a price, no row is beaten, so that each must be the best.
    unpriced = search(gpt(), replace(settings, cloud="hotaisle"), {"gpus": [1, 2]})
    job, winners, tried = Recipe.of_job(gpt()), {}, 0
    for row in unpriced.estimates:
        everything = every_recipe(row.prediction.device, row.gpus)
        times_ms = {r: step.run_time_ms * 1.06**step.tight for r, step in everything if step.fits}
        assert row.prediction.fits == bool(times_ms), row
        if times_ms:
            efforts = {r: r.effort(job, row.gpus) + 3 * step.tight for r, step in everything}
            close = [r for r, ms in times_ms.items() if ms <= 1.03 * min(times_ms.values())]
            assert row.recipe in close, row
            assert efforts[row.recipe] == min(map(efforts.get, close)), row
        winners[row.name] = row
        tried += len(everything)
    assert len(winners) == 10
    assert len({row.recipe for row in winners.values()}) >= 5
    assert len(asked) < tried / 3

    def point(row):
        hours = row.with_length().hours
        return hours, hours * row.gpus * price_per_hour(row.prediction.device)

    fitting = [row for row in winners.values() if row.prediction.fits]
    unbeaten = {
        row.name: row.recipe
        for row in fitting
        if not any(all(map(float.__lt__, point(other), point(row))) for other in fitting)
    }
    priced = search(gpt(), settings, {"gpus": [1, 2]})
    assert {row.name: row.recipe for row in priced.shortlist}.items() <= unbeaten.items()


def test_a_model_too_large_for_eight_gpus_is_sharded_over_as_many_as_it_takes():
    trace = dry(lambda: nn.Sequential(*(nn.Linear(2**14, 2**14) for _ in range(48))), 1, 2**14)
    best = plan(trace, "L4")[0]  # 192 GiB of weights, gradients and state, on 22 GiB each
    assert best.gpus == 16
    assert (best.what_ifs["strategy"], best.trainer_args["num_nodes"]) == ("fsdp", 2)


def test_the_samples_and_the_global_batch_stay_unless_it_must_grow():
    trace = with_facts(gpt(), planned_steps=1000, steps_follow_epochs=False)
    rows = {row.gpus: row for row in plan(trace, "L4", gpus=[1, 2, 3, 8])}
    for gpus, (global_batch, steps) in {
        1: (4, 1000),
        2: (4, 1000),
        3: (6, 667),
        8: (8, 500),
    }.items():
        row = rows[gpus]
        assert (row.prediction.samples_per_step, row.steps) == (global_batch, steps)
        assert row.trainer_args["max_steps"] == steps
        assert row.cautions == [f"the global batch grows from 4 to {global_batch}"] * (steps < 1000)
        again = predict(trace, row.prediction.device, **row.what_ifs)
        assert again.run_time_ms == row.prediction.run_time_ms


def test_a_job_for_eight_gpus_keeps_its_global_batch_on_one():
    trace = with_facts(gpt(), world_size=8, planned_steps=100, steps_follow_epochs=True)
    (row,) = plan(trace, "H100", gpus=1)
    assert (row.prediction.samples_per_step, row.steps, row.cautions) == (32, 100, [])
    assert "max_steps" not in row.trainer_args


def cached_when_small():
    """A few of its 64 images fit an L4's cache, so that a split batch is faster per sample."""
    sizes = [(3, 64, 2), (64, 128, 2), (128, 128, 1)]

    def block(inputs, outputs, stride):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(8, outputs))

    return dry(lambda: nn.Sequential(*(block(*each) for each in sizes)), 64, 3, 224, 224)


def all_pairs():
    """Its memory falls with the square of the batch."""
    return dry(lambda: nn.Linear(64, 64), 2**15, 64, loss=lambda f, x: (f(x) @ f(x).T).exp().sum())


def waits_for_its_loader():
    return with_facts(load_trace(FIXTURES / "accumulated.json.gz"), data_wait_ms=20.0)


@pytest.mark.parametrize(
    ("make_trace", "gpus"),
    [
        (cached_when_small, ["L4", "RTX 4090"]),
        (all_pairs, [small("T4", 3), "H100"]),
        (waits_for_its_loader, ["T4", "A100"]),
        (lambda: load_trace(FIXTURES / "checkpointed.json.gz"), ["L40S", "MI300X"]),
    ],
)
def test_no_random_recipe_of_the_space_beats_a_row_by_more_than_the_margin(make_trace, gpus):
    trace, draw = make_trace(), random.Random(0)
    rows = plan(trace, gpus, gpus=[1, 4], precision="16-mixed", split_batch=True)
    assert len(rows) == 4
    for row in rows:
        device, given = row.prediction.device, {"gpus": row.gpus, "nodes": 1}
        given["precision"] = "16-mixed"
        recipes = Space(trace).recipes(Choice(device, given))
        # Those that differ from the row in one thing are the likeliest to beat it.
        near = [r for r in recipes if len(r.changes(row.recipe).keys() - {"accumulation"}) == 1]
        for recipe in {*near, *draw.sample(recipes, 12)}:
            with suppress(OpTrackerError):
                other = predict(trace, device, **given, **recipe._asdict())
                speed = other.samples_per_step / other.run_time_ms * 1000
                most = row.samples_per_s * 1.03 * 1.06**other.tight
                assert speed <= most or not other.fits, (row, row.recipe, recipe)


def test_what_is_given_is_fixed_or_listed_and_the_arithmetic_stays():
    rows = plan(gpt(), "H100", gpus=2, strategy=["ddp", "FSDP"], compile=False, batch_size=1)
    assert sorted(row.prediction.options.strategy for row in rows) == ["ddp", "fsdp"]
    for options in (row.prediction.options for row in rows):
        assert (options.compile, options.batch_size, options.accumulation) == (False, 1, 2)
        assert (options.precision, options.fp8, options.quantize) == ("32-true", None, None)
    with pytest.raises(OpTrackerError, match="does not divide the 8 key and value heads"):
        plan(gpt(), "H100", gpus=6, tensor_parallel=[1, 3])


def test_what_one_gpu_cannot_do_is_left_out_for_it_alone():
    rows = {row.name: row for row in plan(gpt(), ["P100", "H100"], gpus=1, precision="16-mixed")}
    assert not rows["P100"].prediction.options.compile
    assert rows["H100-SXM"].prediction.options.compile
