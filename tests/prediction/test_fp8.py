"""The casts of mxfp8 and of TransformerEngine, against their bytes worked out by hand."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from optracker import predict
from optracker.prediction.passes.fp8 import use_fp8
from optracker.prediction.pipeline import folded_graphs
from tracing import track

ROWS, WIDTH = 512, 64
ACTIVATION, WEIGHT = ROWS * WIDTH, WIDTH * WIDTH


@pytest.fixture(scope="module")
def trace():
    """Only the first layer is converted, and both its input and its weight need a gradient."""
    layers = [nn.Linear(WIDTH, WIDTH, bias=False), nn.GELU(), nn.Linear(WIDTH, WIDTH, bias=False)]
    inputs = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    return track(nn.Sequential(*layers).bfloat16(), inputs)


def with_engine(trace, framework):
    facts = replace(trace.facts, fp8_library="transformer_engine", framework=framework)
    return replace(trace, facts=facts)


def casts_of(trace, scaling):
    graph = use_fp8(folded_graphs(trace)[0], scaling)
    graph.lint()
    return [node for node in graph.nodes if "fp8" in node.action.call.name]


def moved_bytes(nodes):
    return sum(work.moved_bytes for node in nodes for work in node.action.works)


def test_mxfp8_casts_each_tensor_in_both_orientations_without_a_pass_for_its_maximum(trace):
    casts = casts_of(trace, "mxfp8")
    each_bytes = 2 + 1 + 3 / 32  # The scales are written, and then read and written again.
    assert len(casts) == 6
    assert moved_bytes(casts) == pytest.approx(2 * (2 * ACTIVATION + WEIGHT) * each_bytes)


def test_transformer_engine_reads_each_tensor_once(trace):
    casts = casts_of(with_engine(trace, "lightning"), "tensorwise")
    assert [node.stage for node in casts] == ["forward", "forward", "backward"]
    assert moved_bytes(casts) == (2 * ACTIVATION + WEIGHT) * (2 + 1 + 1)


@pytest.mark.parametrize(("framework", "count"), [("lightning", 12), ("megatron", 9)])
def test_only_megatron_casts_a_weight_once_for_all_batches(trace, framework, count):
    step = predict(with_engine(trace, framework), "H100", fp8="tensorwise", accumulation=4)
    nodes = step.timed_steps[0].graph.nodes
    assert sum(node.times for node in nodes if node.action.call.name == "to fp8") == count
