"""A folded graph against the whole one, and equal blocks against blocks that differ."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch import nn

import what_if_models as models
from dry_models import Lit, live
from optracker import OpTrackerError, dry_run, load_trace, predict
from optracker.prediction import pipeline
from optracker.prediction.pipeline import folded_graphs

STORED = Path(__file__).parents[2] / "benchmarks" / "timings" / "traces"


def stored(name):
    return load_trace(STORED / f"{name}.json.gz")


def decoder(depth=9, run=None, change=lambda net: None, optimizer=torch.optim.AdamW):
    def make():
        net = models.transformer(run, width=256, depth=depth)
        change(net)
        return Lit(net, models.loss, optimizer)

    return dry_run(make, partial(models.tokens, 4, 128))


def tracked(optimizer, **arguments):
    net = models.transformer(width=128, depth=8, vocabulary=256)
    make = partial(Lit, net, models.loss, optimizer)
    return live(make, partial(models.tokens, 2, 16), **arguments)


TRACES = {
    "llama": partial(stored, "llama_130m-16-1024-32-true"),
    "LoRA": partial(stored, "llama_130m-16-1024-bf16-true-lora_rank=16"),
    "RoBERTa": partial(stored, "roberta-32-512-32-true"),
    "T5, with two rows": partial(stored, "t5_small-32-512-32-true"),
    "ViT": partial(stored, "timm.vit_base_patch16_224-64-224-32-true"),
    "stochastic depth": partial(stored, "torchvision.convnext_base-16-224-32-true"),
    "checkpointed": partial(decoder, run=models.checkpointed),
    "reentrant": partial(decoder, run=models.reentrant),
    "foreach, clipped": partial(
        tracked, partial(torch.optim.AdamW, foreach=True), gradient_clip_val=1.0
    ),
    "one FSDP unit": lambda: with_facts(decoder(), sharded_modules=("net.blocks",)),
}


def with_facts(trace, **facts):
    return replace(trace, facts=replace(trace.facts, **facts))


@cache
def folded_and_whole(name):
    folded = TRACES[name]()
    whole = replace(folded)
    with mock.patch.object(pipeline, "fold_blocks", lambda graph: graph):
        assert not folded_graphs(whole)[0].folds
    assert folded_graphs(folded)[0].folds
    return folded, whole


def sometimes(*values):
    return st.sampled_from([None, None, *values])


RECIPES = st.fixed_dictionaries(
    {
        "precision": sometimes("bf16-mixed", "16-mixed", "bf16-true"),
        "batch_size": sometimes(1, 32),
        "accumulation": sometimes(2, 5),
        "checkpointing": sometimes("none", "full", "selective"),
        "compile": sometimes(True, "reduce-overhead"),
        "optimizer": sometimes("fused", "loop", "8bit"),
        "attention": sometimes(None, "math"),
        "fp8": sometimes(None, "rowwise"),
        "quantize": sometimes(None, None, None, "nf4"),
        "gpus": st.sampled_from([2, 8, 64]),
        "strategy": st.sampled_from(["ddp", "zero1", "zero2", "fsdp", "hsdp"]),
        "tensor_parallel": sometimes(2),
    }
)


@pytest.mark.parametrize("name", TRACES)
@settings(max_examples=6, phases=[Phase.generate])
@given(recipe=RECIPES)
def test_a_folded_graph_predicts_what_the_whole_one_does(name, recipe):
    folded, whole = folded_and_whole(name)
    recipe["nodes"] = -(-recipe["gpus"] // 8)
    try:
        expected = predict(whole, "H100", **recipe)
    except OpTrackerError:
        assume(False)
    found = predict(folded, "H100", **recipe)
    for figure in ("run_time_ms", "host_time_ms", "communication_ms", "peak_memory_bytes"):
        assert getattr(found, figure) == pytest.approx(getattr(expected, figure), rel=0.005)
    assert found.memory == pytest.approx(expected.memory, abs=0.005 * expected.peak_memory_bytes)


def test_every_operation_of_a_folded_block_has_its_own_time():
    folded, whole = (
        [op.run_time_ms for op in predict(trace, "A100", precision="bf16-mixed").operations]
        for trace in folded_and_whole("llama")
    )
    assert folded == pytest.approx(whole)


def test_the_folded_graph_does_not_grow_with_the_depth():
    shallow, deep = (folded_graphs(decoder(depth))[0] for depth in (7, 20))
    assert len(shallow.nodes) == len(deep.nodes)
    assert [fold.copies for fold in deep.folds] == [16]


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.blocks[4].a.requires_grad_(False),
        lambda net: setattr(net.blocks[4], "first", nn.LayerNorm(256)),
    ],
)
def test_a_block_that_differs_stays_whole(change):
    assert folded_graphs(decoder())[0].folds
    assert not folded_graphs(decoder(change=change))[0].folds


def test_blocks_that_the_job_treats_differently_stay_whole():
    every_second = tuple(f"net.blocks.{number}" for number in range(0, 9, 2))
    assert not folded_graphs(with_facts(decoder(), checkpointed_modules=every_second))[0].folds
