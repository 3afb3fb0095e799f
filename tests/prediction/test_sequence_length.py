"""Another sequence length, against a trace at that length."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import sequence_models as models
from dry_models import Lit, dry
from optracker import OpTrackerError, dry_run, predict
from optracker.prediction import pipeline
from optracker.prediction.resolving import recorded_options
from sequence_models import POSITIONS, VOCABULARY, WIDTH, traced

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")
BATCH, LENGTH = 3, 1536


def assert_alike(changed, expected, rel=0.03):
    for figure in ("run_time_ms", "device_time_ms", "model_flops", "tokens_per_step"):
        assert getattr(changed, figure) == pytest.approx(getattr(expected, figure), rel=rel)
    assert changed.memory.allocated_bytes == pytest.approx(expected.memory.allocated_bytes, rel=rel)


@pytest.mark.parametrize(
    ("model", "batch", "length"),
    [
        *((model, 4, WIDTH) for model in models.MODELS if model != "deep"),
        ("by hand", 64, 64),  # the batch, the length and the size of a head
        ("gpt", 1, VOCABULARY),
    ],
)
def test_a_length_that_equals_another_size_is_resized_with_the_batch(model, batch, length):
    source, real = traced(model, batch, length), traced(model, BATCH, LENGTH)
    assert recorded_options(source).sequence_length == length
    sizes = {"batch_size": BATCH, "sequence_length": LENGTH}
    changed = predict(source, "H100", precision="bf16-mixed", **sizes)
    assert_alike(changed, predict(real, "H100", precision="bf16-mixed"))


@pytest.mark.parametrize("model", ["by hand", "flash"])
def test_a_shorter_length(model):
    changed = predict(traced(model, BATCH, LENGTH), "H100", batch_size=4, sequence_length=WIDTH)
    assert_alike(changed, predict(traced(model, 4, WIDTH), "H100"))


def test_batches_that_vary_all_get_the_new_length():
    short, long = traced("gpt", 4, WIDTH), traced("gpt", 4, 3 * WIDTH)
    both = replace(short, records=(*short.records, *long.records))
    assert recorded_options(both).sequence_length == 2 * WIDTH
    assert_alike(predict(both, "H100", sequence_length=3 * WIDTH), predict(long, "H100"), 0.01)


def test_folded_blocks_are_resized_and_split_as_whole_ones_are(monkeypatch):
    trace = traced("deep", 4, WIDTH)
    what_ifs = {"sequence_length": 8192, "context_parallel": 2, "gpus": 2, "precision": "bf16-true"}
    folded = predict(trace, "H100", **what_ifs)
    assert folded.timed_steps[0].graph.folds
    monkeypatch.setattr(pipeline, "fold_blocks", lambda graph: graph)
    assert_alike(folded, predict(replace(trace), "H100", **what_ifs), 1e-6)


def notes_at(trace, length):
    (step,) = predict(trace, "H100", sequence_length=length).timed_steps
    return " ".join(step.graph.notes)


@pytest.mark.parametrize(("model", "place"), [("gpt", "places"), ("bert", "bert.embeddings")])
def test_a_table_of_positions_that_is_too_short_is_named(model, place):
    assert notes_at(traced(model, 4, WIDTH), POSITIONS) == ""
    assert f"in net.{place} holds 4,096" in notes_at(traced(model, 4, WIDTH), POSITIONS + 1)


def test_a_window_that_the_trace_does_not_show_widens_the_range():
    assert "computes all scores" in notes_at(traced("mistral", 4, WIDTH), 4096)
    assert notes_at(traced("llama", 4, WIDTH), 4096) == ""
    unseen = predict(traced("mistral", 4, 32), "H100", sequence_length=4096)
    real = predict(traced("mistral", 4, WIDTH), "H100", sequence_length=4096)
    assert "too short to show it" in " ".join(unseen.notes)
    assert unseen.low_ms < real.run_time_ms < unseen.high_ms


def test_packed_documents_keep_their_lengths():
    def positions(ids):
        return (torch.arange(ids.size(1)) % 32).expand_as(ids).clone()

    trace = models.trace_of(models.MODELS["flash"], 1, 128, position_ids=positions)
    short, long = (predict(trace, "H100", sequence_length=n) for n in (128, 4096))
    assert long.model_flops == pytest.approx(32 * short.model_flops)
    assert "Packed documents" in " ".join(long.notes)


def test_two_lengths_change_in_proportion():
    def loss(words, batch):
        source, target = map(words, batch)
        return (target @ source.mT).sum()

    trace = dry_run(
        lambda: Lit(nn.Embedding(64, 64), loss),
        lambda: (torch.ones(2, 64, dtype=torch.long), torch.ones(2, 16, dtype=torch.long)),
    )
    step = predict(trace, "H100", sequence_length=128)
    assert step.model_flops == 3 * 2 * (2 * 32 * 128 * 64)
    assert "sequences of 64 and of 16 tokens" in " ".join(step.notes)


def test_images_and_weights_for_one_length_are_refused():
    with pytest.raises(OpTrackerError, match="Trace images at the size"):
        predict(dry(lambda: nn.Conv2d(3, 8, 3), 2, 3, 16, 16), "H100", sequence_length=64)
    trace = dry_run(
        lambda: Lit(nn.Sequential(nn.Embedding(9, 8), nn.Flatten(), nn.Linear(16 * 8, 4))),
        lambda: torch.ones(2, 16, dtype=torch.long),
    )
    with pytest.raises(OpTrackerError, match=r"net\.2 are made for the traced length"):
        predict(trace, "H100", sequence_length=64)
