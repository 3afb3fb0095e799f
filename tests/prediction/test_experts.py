import json
import random
from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch import nn

from dry_models import Lit
from dry_scripts import dry_run_script
from lightning_jobs import ROOT
from moe_models import INNER, TOKENS, TOP_K, WIDTH, mixture, mlp
from optracker import OpTrackerError, dry_run, get_device, predict
from optracker.capture.fake import stand_ins
from optracker.costs import count
from optracker.prediction import pipeline
from optracker.prediction.graph import Group, build
from optracker.prediction.graph.unfold import collectives_of
from optracker.prediction.passes.parallel.experts import expert_count, imbalance
from optracker.trace import Call, TensorSpec

H100 = get_device("H100")
STYLES = ["grouped", "batched", "gathered", "sliced", "modules"]
MLP_BYTES = 2 * 2 * WIDTH * INNER
DENSE_BYTES, EXPERTS_BYTES = MLP_BYTES + 2 * 8 * WIDTH, 8 * MLP_BYTES  # of one block
SENT_BYTES = 2 * TOKENS * TOP_K * WIDTH


def graph(trace, **what_ifs):
    options = predict(trace, H100, **what_ifs).options
    return pipeline.graph_after(trace, 0, options, H100, "data_wait_ms")


def sent(trace, **what_ifs):
    """The bytes of each kind of collective in each group."""
    totals = Counter()
    for (kind, size_bytes, group, _), *_ in collectives_of(graph(trace, **what_ifs)):
        totals[kind, group] += size_bytes
    return totals


def all_to_alls(trace, **what_ifs):
    issued = (each.collective for each in collectives_of(graph(trace, **what_ifs)))
    return Counter(each.size_bytes for each in issued if each.kind == "all_to_all")


def matmuls(trace, **what_ifs):
    """Those of the experts. The router's have the number of experts as a side."""
    works = (work for node in graph(trace, **what_ifs).nodes for work in node.action.works)
    return Counter(w.shape for w in works if w.is_product and not {2, 8} & set(w.shape[1:4]))


@pytest.mark.parametrize("style", STYLES)
def test_each_gpu_has_its_part_of_the_experts_and_each_token_travels_four_times(style):
    trace, layout = mixture(style), {"gpus": 8, "expert_parallel": 4}
    assert expert_count(trace) == 8
    memory = predict(trace, H100, **layout).memory
    assert memory.weights_bytes == 2 * (DENSE_BYTES + EXPERTS_BYTES / 4)
    assert all_to_alls(trace, **layout) == {SENT_BYTES: 2 * 4, 8 * 8: 2}
    assert sum(node.action.syncs for node in graph(trace, **layout).nodes) == 2
    reduced = sent(trace, **layout)
    assert reduced["all_reduce", Group(8)] == 2 * DENSE_BYTES
    assert reduced["all_reduce", Group(2)] == 2 * EXPERTS_BYTES / 4


@pytest.mark.parametrize("style", ["grouped", "modules"])
def test_a_gpu_works_as_if_the_model_had_only_its_experts(style):
    layout = {"gpus": 4, "expert_parallel": 4}
    assert matmuls(mixture(style), **layout) == matmuls(mixture(style, experts=2))
    divided, few = predict(mixture(style), H100, **layout), predict(mixture(style, experts=2), H100)
    assert divided.memory.optimizer_bytes == pytest.approx(few.memory.optimizer_bytes, rel=0.01)
    assert divided.memory.activations_bytes == pytest.approx(few.memory.activations_bytes, rel=0.15)


def test_fsdp_shards_the_experts_over_the_gpus_that_hold_the_same_ones():
    layout = {"gpus": 16, "nodes": 2, "strategy": "fsdp", "expert_parallel": 4}
    totals = sent(mixture(), **layout)
    del totals["all_to_all", Group(4)]
    assert totals == {
        ("all_gather", Group(16, 2)): 4 * DENSE_BYTES,
        ("reduce_scatter", Group(16, 2)): 2 * DENSE_BYTES,
        ("all_gather", Group(4, 2, sharers=4)): 4 * EXPERTS_BYTES / 4,
        ("reduce_scatter", Group(4, 2, sharers=4)): 2 * EXPERTS_BYTES / 4,
    }
    weights_bytes = predict(mixture(), H100, **layout).memory.weights_bytes
    assert weights_bytes == 2 * (DENSE_BYTES + EXPERTS_BYTES) / 16


def test_hsdp_reduces_whole_experts_only_across_nodes():
    totals = sent(mixture(), gpus=16, nodes=2, strategy="hsdp", expert_parallel=8)
    assert totals["all_gather", Group(8)] == 4 * DENSE_BYTES
    assert totals["reduce_scatter", Group(8)] == 2 * DENSE_BYTES
    assert totals["all_reduce", Group(2, 2, 8)] == 2 * (DENSE_BYTES + EXPERTS_BYTES) / 8
    assert len(totals) == 4


@pytest.mark.parametrize("compile", [False, "blocks"])
def test_a_rerun_sends_the_tokens_again(compile):
    layout = {"gpus": 8, "expert_parallel": 8, "compile": compile}
    asked = all_to_alls(mixture(), checkpointing="full", **layout)
    assert asked == all_to_alls(mixture(checkpointed=True), **layout)
    assert asked == {SENT_BYTES: 2 * 6, 8 * 8: 2 * 2}


def test_the_bytes_follow_the_batch_and_the_tensor_parallel_split():
    layout = {"gpus": 8, "expert_parallel": 4}
    assert all_to_alls(mixture(), batch_size=3 * TOKENS, **layout)[3 * SENT_BYTES] == 8
    assert all_to_alls(mixture(), tensor_parallel=2, **layout)[SENT_BYTES / 2] == 8


def test_the_weights_that_each_token_picks_grow_with_the_batch():
    memory = predict(mixture("gathered"), H100, batch_size=3 * TOKENS).memory
    # Both blocks keep a copy of an expert for each visit, and backward makes one matrix's gradient.
    assert memory.activations_bytes == pytest.approx(2.5 * 3 * TOKENS * TOP_K * MLP_BYTES, rel=0.03)


def test_grouped_matmuls_run_in_the_dtype_in_which_fsdp_gathers_their_weights():
    def dtypes(strategy):
        nodes = graph(mixture(), gpus=8, strategy=strategy, precision="bf16-mixed").nodes
        return {w.dtype for n in nodes for w in n.action.works if "grouped" in n.action.call.name}

    assert (dtypes("fsdp"), dtypes("ddp")) == ({"bfloat16"}, {"float32"})


@pytest.mark.parametrize(("experts", "gpus"), [(8, 8), (128, 8), (64, 32)])
def test_the_imbalance_is_that_of_the_fullest_gpu_under_random_loads(experts, gpus):
    draw = random.Random(0).gauss
    fullest = (
        max(fmean(draw(1, 0.3) for _ in range(experts // gpus)) for _ in range(gpus))
        for _ in range(400)
    )
    assert imbalance(experts, gpus) == pytest.approx(fmean(fullest), rel=0.02)


def test_uneven_routing_is_stated_and_the_range_covers_even_routing():
    layout = {"gpus": 8, "expert_parallel": 8, "batch_size": 16 * TOKENS}
    even = predict(mixture(), H100, **layout)
    uneven = predict(mixture(even=False), H100, **layout)
    assert any("43% more tokens" in note for note in uneven.notes)
    assert not any("more tokens" in note for note in even.notes)
    assert uneven.low_ms < even.run_time_ms < uneven.run_time_ms / 1.1
    assert even.peak_memory_bytes < uneven.peak_memory_bytes


def test_blocks_under_a_load_balancing_loss_fold_and_predict_as_whole_ones(monkeypatch):
    trace = mixture(depth=6, even=False)
    divided = {"gpus": 8, "expert_parallel": 4, "batch_size": 8 * TOKENS}
    recipes = [{}, divided, {**divided, "strategy": "fsdp", "checkpointing": "full"}]
    assert graph(trace).folds
    folded = [predict(trace, H100, **what_ifs) for what_ifs in recipes]
    monkeypatch.setattr(pipeline, "fold_blocks", lambda graph: graph)
    monkeypatch.setattr(build, "with_routing", lambda graph: graph)
    trace = replace(trace)
    assert not graph(trace).folds
    for what_ifs, step in zip(recipes, folded, strict=True):
        whole = predict(trace, H100, **what_ifs)
        assert step.run_time_ms == pytest.approx(whole.run_time_ms, rel=0.005)
        assert step.peak_memory_bytes == pytest.approx(whole.peak_memory_bytes, rel=0.005)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"gpus": 6, "expert_parallel": 3}, "does not divide this model's 8 experts"),
        ({"gpus": 4, "tensor_parallel": 2, "expert_parallel": 4}, "Set gpus to a multiple of 8"),
    ],
)
def test_a_degree_that_does_not_divide_is_refused(layout, message):
    with pytest.raises(OpTrackerError, match=message):
        predict(mixture(), H100, **layout)


def test_equal_layers_that_follow_a_choice_of_rows_are_no_experts():
    def loss(net, x):
        return net(x[x.sum(-1).topk(4).indices]).mean()

    trace = dry_run(
        lambda: Lit(nn.Sequential(mlp(), mlp(), mlp(), mlp()), loss), lambda: torch.empty(8, WIDTH)
    )
    with pytest.raises(OpTrackerError, match="the trace shows none"):
        predict(trace, H100, gpus=2, expert_parallel=2)


def test_transformers_loop_over_experts_does_the_work_of_its_tokens(monkeypatch):
    """The loop's one-hot tensor is over the size that a dry run replays, as at 32k tokens."""
    transformers = pytest.importorskip("transformers", "5")
    monkeypatch.setattr(stand_ins, "MOST_ELEMENTS", 256 * 4 * 2)
    config = transformers.Qwen3MoeConfig(
        vocab_size=100,
        hidden_size=64,
        num_hidden_layers=1,
        head_dim=16,
        moe_intermediate_size=48,
        num_experts=4,
        num_experts_per_tok=2,
        output_router_logits=True,
    )

    def module():
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="eager"
        )
        return Lit(model, lambda net, x: net(input_ids=x, labels=x, use_cache=False).loss)

    trace = dry_run(module, lambda: torch.zeros(1, 256, dtype=torch.long))
    trace = replace(trace, facts=replace(trace.facts, balanced_routing=True))
    for layout in ({}, {"gpus": 2, "expert_parallel": 2}):
        step = graph(trace, **layout)
        own = (node for node in step.nodes if (step.module_of(node) or "").endswith(".experts"))
        flops = sum(work.flops for node in own for work in node.action.works if work.is_product)
        assert flops == pytest.approx(6 * 256 * 2 * 3 * 64 * 48, rel=0.01)


def test_the_example_has_128_experts_of_which_each_token_visits_eight(tmp_path):
    pytest.importorskip("transformers", "5")
    config = json.loads((ROOT / "examples" / "moe-30b" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))

    trace, _ = dry_run_script(str(ROOT / "examples" / "moe.py"), ["--model", str(tmp_path)])

    assert expert_count(trace) == 128
    trace = replace(trace, facts=replace(trace.facts, balanced_routing=True))
    assert all_to_alls(trace, gpus=8, accumulation=1, expert_parallel=8) == {
        32_768 * 8 * 2048 * 2: 6,
        128 * 8: 2,
    }


def test_transformers_fallback_for_a_grouped_matmul_costs_as_torchs_own():
    tokens, weights = TensorSpec((64, 16), "float32"), TensorSpec((4, 16, 32), "float32")
    inputs = (tokens, weights, TensorSpec((4,), "int32"))
    forward = count(Call("transformers::grouped_mm_fallback", inputs))
    backward = count(Call("transformers::grouped_mm_fallback_backward", inputs))
    assert [work.flops for work in (*forward, *backward)] == [2 * 64 * 16 * 32] * 3
