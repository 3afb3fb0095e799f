"""Megatron's recipe, against its bytes worked out by hand."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from unittest import mock

import pytest

import moe_models
import what_if_models as models
from dry_models import Lit
from optracker import dry_run, get_device, predict
from optracker.jobs import JobSpec
from optracker.prediction import pipeline
from optracker.prediction.graph.unfold import collectives_of
from optracker.prediction.resolving import resolve_options

WIDTH, DEPTH, VOCABULARY, TOKENS = 1024, 5, 2048, (2, 1024)
RECIPE = {"precision": "bf16-mixed", "optimizer": "fused", "gpus": 4}


@cache
def plain():
    make = partial(models.transformer, None, WIDTH, DEPTH, VOCABULARY)
    return dry_run(lambda: Lit(make(), models.loss), partial(models.tokens, *TOKENS))


@cache
def megatron(**changes):
    job = JobSpec(gradient_dtype="float32", overlaps_reduction=False) | JobSpec(**changes)
    return replace(plain(), facts=replace(plain().facts, **job.facts(is_dry=True)))


def weights():
    return sum(math.prod(parameter.shape) for parameter in plain().parameters)


def collectives(trace, **what_ifs):
    options = resolve_options(trace, **RECIPE | what_ifs)
    graph = pipeline.graph_after(trace, 0, options, get_device("H100"), "strategy")
    return [issued.collective for issued in collectives_of(graph)]


@pytest.mark.parametrize(
    ("what_ifs", "state_bytes"),
    [
        ({"gpus": 1}, 12),
        ({"strategy": "ddp"}, 12),
        ({"strategy": "zero1", "accumulation": 4}, 3),
        ({"strategy": "zero1", "precision": "bf16-true"}, 3),
    ],
)
def test_a_weight_takes_6_bytes_and_its_share_of_12(what_ifs, state_bytes):
    memory = predict(megatron(), "H100", **RECIPE | what_ifs).memory
    one_of_each_shape = WIDTH * (WIDTH + 2 * 3 * WIDTH + VOCABULARY)
    assert memory.weights_bytes == 2 * (weights() + one_of_each_shape)
    assert memory.gradients_bytes == 4 * weights()
    assert memory.optimizer_bytes == pytest.approx(state_bytes * weights(), rel=1e-3)


@pytest.mark.parametrize(
    ("framework", "reduction"), [("megatron", "reduce_scatter"), ("nanotron", "all_reduce")]
)
def test_gradients_are_sent_in_fp32_and_weights_in_half(framework, reduction):
    sent = Counter()
    for each in collectives(megatron(framework=framework), strategy="zero1"):
        sent[each.kind] += each.size_bytes
    assert sent == {reduction: 4 * weights(), "all_gather": 2 * weights()}


def test_a_shard_of_the_update_needs_fewer_launches():
    def launches(gpus):
        step = predict(plain(), "H100", gpus=gpus, strategy="zero1", optimizer="fused")
        return sum(op.kernel_count for op in step.operations if op.name == "fused update")

    assert launches(1) >= weights() // (320 * 65536) > launches(4) == 1


@pytest.mark.parametrize("strategy", ["ddp", "zero1"])
def test_without_overlap_all_communication_is_exposed(strategy):
    late, early = (
        predict(
            megatron(overlaps_reduction=overlaps),
            "H100",
            **RECIPE,
            strategy=strategy,
            batch_size=32,
        )
        for overlaps in (False, True)
    )
    assert late.communication_ms == pytest.approx(early.communication_ms)
    assert late.exposed_communication_ms == pytest.approx(late.communication_ms, rel=0.01)
    assert early.exposed_communication_ms < late.exposed_communication_ms / 2


def test_nanotron_holds_half_gradients_until_backward_ends():
    step = predict(
        megatron(framework="nanotron"), "H100", **RECIPE, batch_size=1, checkpointing="full"
    )
    assert step.memory.weights_bytes == 2 * weights()
    roles = {holder.role: holder.size_bytes for holder in step.memory.holders}
    assert roles["communication"] == 2 * weights()  # DDP's buckets
    assert 2 * weights() < step.memory.activations_bytes < 3 * weights()


def test_nanotron_on_an_old_torch_caches_the_partial_sums_of_a_forward_pass():
    asked = RECIPE | {"tensor_parallel": 4, "batch_size": 16}
    old, new = (
        predict(megatron(framework="nanotron"), "H100", **asked, torch_version=version).memory
        for version in ("2.7", "2.8")
    )
    sum_bytes, sums = 2 * 16 * TOKENS[1] * WIDTH, 2 * DEPTH + 1  # with the embedding's
    assert old.allocated_bytes == new.allocated_bytes
    assert old.cache_bytes - new.cache_bytes == pytest.approx(sums * sum_bytes, rel=0.02)


def test_tensor_parallel_layers_gather_their_input_again_and_do_not_keep_it():
    asked = RECIPE | {"tensor_parallel": 4, "precision": "bf16-true", "batch_size": 16}
    input_bytes, pairs = 2 * 16 * TOKENS[1] * WIDTH, 2 * DEPTH + 1  # with the output layer
    ours, torchs = (Counter(c[:2] for c in collectives(t, **asked)) for t in (megatron(), plain()))
    assert ours - torchs == {("all_gather", input_bytes): pairs}
    assert not torchs - ours
    ours, torchs = (predict(t, "H100", **asked).memory for t in (megatron(), plain()))
    saved_bytes = torchs.activations_bytes - ours.activations_bytes
    assert saved_bytes == pytest.approx(pairs * input_bytes * 3 / 4, abs=2 * input_bytes)


@pytest.mark.parametrize("framework", ["megatron", "nanotron"])
@pytest.mark.parametrize(
    "what_ifs",
    [
        {"strategy": "zero1", "tensor_parallel": 2, "accumulation": 4, "checkpointing": "full"},
        {"strategy": "ddp", "compile": True, "optimizer": "loop"},
    ],
)
def test_a_folded_graph_predicts_what_the_whole_one_does(framework, what_ifs):
    folded = megatron(framework=framework)
    whole = replace(folded)
    with mock.patch.object(pipeline, "fold_blocks", lambda graph: graph):
        expected = predict(whole, "H100", **RECIPE | what_ifs)
    step = predict(folded, "H100", **RECIPE | what_ifs)
    assert step.run_time_ms == pytest.approx(expected.run_time_ms, rel=0.01)
    assert step.memory.peak_bytes == pytest.approx(expected.memory.peak_bytes, rel=0.01)


def test_experts_that_are_divided_stay_whole_and_their_gradients_are_summed():
    options = resolve_options(moe_models.mixture(), gpus=8, tensor_parallel=2, expert_parallel=4)
    graph = pipeline.graph_after(
        moe_models.mixture(), 0, options, get_device("H100"), "tensor_parallel"
    )
    own_bytes = 2 * (8 // 4) * 2 * 2 * moe_models.WIDTH * moe_models.INNER  # of both blocks
    held = (v for v in graph.values if v.role == "parameter" and v.expert_gpus > 1)
    sums = (c for c, *_ in collectives_of(graph) if c.kind == "all_reduce" and c.group.gpus == 2)
    assert sum(v.size_bytes for v in held) == sum(c.size_bytes for c in sums) == own_bytes
