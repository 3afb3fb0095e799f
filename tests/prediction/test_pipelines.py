"""Pipelines against torch's schedules, the known bubble, and stages that are written by hand."""

import pickle
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.pipelining import Schedule1F1B, ScheduleInterleaved1F1B

import what_if_models as models
from dry_models import Lit
from optracker import OpTrackerError, diagnose, dry_run, load_trace, predict
from optracker.prediction import pipeline
from optracker.prediction.pipeline import folded_graphs
from optracker.prediction.simulate import pipeline as replaying
from optracker.prediction.simulate.schedules import Schedule
from optracker.trace import Kernel

STORED = Path(__file__).parents[2] / "benchmarks" / "timings" / "traces"
WIDTH, BATCH, LENGTH = 1024, 8, 512
BLOCK_ELEMENTS = 8 * WIDTH**2
HIDDEN_BYTES = BATCH * LENGTH * WIDTH * 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def network(depth, first=True, last=True, tied=False):
    stem = nn.Embedding(2048, WIDTH) if first else nn.Identity()
    head = nn.Linear(WIDTH, 2048, bias=False) if last else nn.Identity()
    if tied:
        head.weight = stem.weight
    return models.Net(stem, [Block() for _ in range(depth)], head)


@cache
def traced(depth, tied=False):
    make = partial(network, depth, tied=tied)
    return dry_run(lambda: Lit(make(), models.loss), partial(models.tokens, BATCH, LENGTH))


@cache
def stored(name):
    return load_trace(STORED / f"{name}.json.gz")


def with_facts(trace, **facts):
    return replace(trace, facts=replace(trace.facts, **facts))


def piped(trace, stages=4, **what_ifs):
    what_ifs = {"gpus": stages, "accumulation": 8, **what_ifs}
    return predict(trace, "H100", pipeline_parallel=stages, **what_ifs)


def stages_of(prediction):
    return prediction.timed_steps[0].pipeline


def collectives(stage):
    sizes = Counter()
    for node in stage.graph.nodes:
        if each := node.action.collective:
            sizes[each.kind] += each.size_bytes * stage.graph.copies_of(node)
    return sizes


def torch_stage(index, schedule, turns):
    stage = mock.MagicMock(stage_index=index, num_stages=schedule.stages, is_last=False)
    stage.group_size, stage.group_rank = schedule.ranks, index % schedule.ranks
    stage.forward_one_chunk = lambda batch, *_, **__: turns.append((index, False, batch))
    stage.backward_one_chunk = lambda batch, **_: turns.append((index, True, batch))
    for name in ("fwd_recv", "fwd_send", "bwd_recv", "bwd_send"):
        setattr(stage, f"get_{name}_ops", lambda _: [])
    return stage


@pytest.mark.parametrize(("ranks", "batches"), [(2, 2), (4, 4), (4, 9), (3, 16)])
def test_the_order_is_that_in_which_torch_runs_1f1b(ranks, batches):
    schedule = Schedule(ranks, 1, batches)
    for rank in range(ranks):
        turns = []
        theirs = Schedule1F1B(torch_stage(rank, schedule, turns), batches)
        with mock.patch.object(theirs, "_initialize_stage"):
            theirs._step_microbatches()
        assert schedule.turns_of(rank) == turns


@pytest.mark.parametrize("schedule", [(2, 2, 4), (4, 2, 10), (4, 3, 3), (3, 4, 12)])
def test_the_interleaved_order_is_torchs(schedule):
    schedule = Schedule(*schedule)
    own = [torch_stage(n, schedule, []) for n in range(0, schedule.stages, schedule.ranks)]
    for rank, actions in ScheduleInterleaved1F1B(own, schedule.batches).pipeline_order.items():
        turns = [(a[0], a[1].name != "FORWARD", a[2]) for a in filter(None, actions)]
        assert schedule.turns_of(rank) == turns


@cache
def only_blocks():
    def loss(net, _):
        return net(torch.empty(BATCH, LENGTH, WIDTH, requires_grad=True)).sum()

    return dry_run(lambda: Lit(network(12, False, False), loss), partial(torch.empty, BATCH))


@pytest.mark.parametrize(
    ("ranks", "per_rank", "batches"), [(2, 1, 2), (4, 1, 8), (6, 1, 300), (4, 1, 1), (3, 2, 6)]
)
def test_equal_stages_have_the_known_bubble(ranks, per_rank, batches):
    trace = with_facts(only_blocks(), stages_per_rank=per_rank)
    whole = predict(trace, "H100", accumulation=batches)
    cut = piped(trace, ranks, accumulation=batches)
    share = (ranks - 1) / (per_rank * batches)
    assert cut.run_time_ms == pytest.approx(whole.run_time_ms / ranks * (1 + share), rel=0.03)
    assert cut.device_time_ms == pytest.approx(whole.device_time_ms / ranks)
    assert cut.model_flops == pytest.approx(whole.model_flops / ranks)
    assert cut.samples_per_step == whole.samples_per_step
    told = next(note for note in cut.notes if "bubble takes" in note)
    assert float(told.split()[4][:-1]) / 100 == pytest.approx(share / (1 + share), 0.03, 0.01)
    assert (cut.bound_by == "communication") == (share > 0.45)


@pytest.mark.parametrize("per_rank", [1, 2])
def test_a_long_schedule_takes_as_long_as_if_every_turn_were_replayed(per_rank):
    trace = with_facts(traced(12), stages_per_rank=per_rank)
    run = partial(piped, trace, 5, accumulation=100, gpus=10, nodes=5, precision="bf16-true")
    with mock.patch.object(replaying, "_EXACT_ROUNDS", 100):
        exact_ms = run().run_time_ms
    assert run().run_time_ms == pytest.approx(exact_ms, rel=0.01)


class Rank(Lit):
    """One rank's step, written by hand. `nets` maps each stage's number to its network."""

    def __init__(self, nets, turns):
        super().__init__(nn.ModuleDict({str(number): net() for number, net in nets.items()}))
        self.turns, self.automatic_optimization = turns, False

    def training_step(self, batch):
        results = defaultdict(deque)
        self.optimizers().zero_grad()
        for number, is_backward, _ in self.turns:
            if is_backward:
                gradient = torch.empty_like(results[number][0])
                self.manual_backward(results[number].popleft(), gradient)
                del gradient
            else:
                results[number].append(self.forward_of(self.net[str(number)], *batch))
        self.optimizers().step()

    def forward_of(self, net, x, targets):
        if not isinstance(net.stem, nn.Embedding):
            x = torch.empty(BATCH, LENGTH, WIDTH, requires_grad=True)
        return models.loss(net, (x, targets)) if isinstance(net.head, nn.Linear) else net(x)


@pytest.mark.parametrize(
    ("depth", "ranks", "per_rank", "batches"),
    [(12, 3, 1, 4), (4, 2, 1, 2), (4, 2, 2, 4), (4, 4, 1, 1)],
)
def test_the_fullest_rank_holds_what_its_own_trace_does(depth, ranks, per_rank, batches):
    cut = piped(with_facts(traced(depth), stages_per_rank=per_rank), ranks, accumulation=batches)
    schedule, blocks, *_ = stages_of(cut)
    own = range(cut.memory.rank, len(blocks), ranks)
    nets = {n: partial(network, len(blocks[n]), n == 0, n == len(blocks) - 1) for n in own}
    rank = partial(Rank, nets, schedule.turns_of(cut.memory.rank))
    real = predict(dry_run(rank, partial(models.tokens, BATCH, LENGTH)), "H100").memory
    assert cut.memory.allocated_bytes == pytest.approx(real.allocated_bytes, rel=0.03)
    assert cut.memory.weights_bytes == real.weights_bytes
    assert cut.memory.optimizer_bytes == pytest.approx(real.optimizer_bytes, rel=1e-3)
    held = {name.split(".")[2] for name in cut.memory.module_bytes if ".blocks." in name}
    assert held == {block.split(".")[2] for n in own for block in blocks[n]}
    cache_bytes = sum(h.size_bytes for h in cut.memory.holders if h.role == "cache")
    slack_bytes = cut.memory.reserved_bytes - cut.memory.allocated_bytes
    assert cache_bytes == pytest.approx(slack_bytes, abs=1000)
    assert max(m.size_bytes for m in cut.memory.course) == pytest.approx(cut.peak_memory_bytes)


def test_a_heavy_output_layer_takes_the_place_of_blocks():
    cut = piped(stored("gpt2-8-1024-32-true"))
    assert "4 stages of 4, 4, 4, 0 blocks" in "".join(cut.notes)
    assert [len(each) for each in stages_of(piped(traced(12), 5)).blocks] == [3, 3, 2, 2, 2]


def test_the_stages_hold_each_weight_once_and_a_tied_one_twice():
    cut = stages_of(piped(traced(4, tied=True)))
    table_bytes = 2048 * WIDTH * 4
    for stage, tables in zip(cut.stages, (1, 0, 0, 1), strict=True):
        sizes = Counter()
        for value in stage.graph.values:
            sizes[value.role] += value.size_bytes * value.after
        weights_bytes = 4 * BLOCK_ELEMENTS + tables * table_bytes
        assert sizes["parameter"] == sizes["gradient"] == weights_bytes
        assert collectives(stage) == Counter(all_reduce=tables * table_bytes)
    assert [each.size_bytes for each in cut.messages] == [HIDDEN_BYTES] * 3


def test_an_encoders_result_is_sent_along_and_masks_are_not():
    cut = stages_of(piped(stored("t5_small-32-512-32-true"), 12, compile=True))
    hidden_bytes, bias_bytes = 32 * 512 * 512 * 4, 8 * 512 * 512 * 4
    sent_bytes = {
        blocks[0].split(".", 1)[1]: message.size_bytes
        for blocks, message in zip(cut.blocks[1:], cut.messages, strict=True)
        if blocks
    }
    assert sent_bytes["encoder.block.3"] == hidden_bytes + bias_bytes
    assert sent_bytes["decoder.block.3"] == 2 * (hidden_bytes + bias_bytes)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("ddp", {"all_reduce": 4}),
        ("fsdp", {"all_gather": 2, "reduce_scatter": 2}),
        ("zero2", {"all_gather": 2, "reduce_scatter": 2}),
        ("hsdp", {"all_gather": 2, "reduce_scatter": 2, "all_reduce": 1}),
    ],
)
def test_a_stage_gathers_and_reduces_once_a_step(strategy, expected):
    cut = piped(traced(12), gpus=16, nodes=8, strategy=strategy, precision="bf16-mixed")
    _, blocks, stages, _ = stages_of(cut)
    elements = len(blocks[1]) * BLOCK_ELEMENTS
    assert collectives(stages[1]) == {kind: n * elements for kind, n in expected.items()}


def test_only_messages_between_nodes_take_the_network():
    messages = stages_of(piped(traced(12), gpus=8, nodes=2)).messages
    assert [each.group.link for each in messages] == ["node", "network", "node"]


def test_the_host_of_each_stage_launches_only_its_own_kernels():
    trace = stored("llama_1b-1-128-bf16-true")
    whole, cut = predict(trace, "H100", accumulation=32), piped(trace, 2, accumulation=32)
    assert whole.bound_by == cut.bound_by == "host"
    assert cut.host_time_ms == pytest.approx(whole.host_time_ms / 2, rel=0.05)
    assert cut.host_time_ms < cut.run_time_ms < 0.7 * whole.run_time_ms


@cache
def unfolded(name):
    whole = replace(stored(name))
    with mock.patch.object(pipeline, "fold_blocks", lambda graph: graph):
        assert not folded_graphs(whole)[0].folds
    return whole


@pytest.mark.parametrize(
    ("stages", "what_ifs"),
    [
        (2, {"gpus": 8, "strategy": "fsdp", "tensor_parallel": 2, "optimizer": "fused"}),
        (3, {"gpus": 6, "checkpointing": "full", "compile": True, "precision": "bf16-mixed"}),
        (7, {"accumulation": 3}),
    ],
)
def test_folded_blocks_are_cut_as_whole_ones_are(stages, what_ifs):
    name = "llama_130m-16-1024-32-true"
    folded, whole = (piped(each, stages, **what_ifs) for each in (stored(name), unfolded(name)))
    assert stages_of(folded).blocks == stages_of(whole).blocks
    assert stages_of(folded).messages == stages_of(whole).messages
    assert folded.run_time_ms == pytest.approx(whole.run_time_ms, rel=0.01)
    assert folded.peak_memory_bytes == pytest.approx(whole.peak_memory_bytes, rel=0.01)
    listed_ms = sum(op.run_time_ms for op in folded.operations)
    assert listed_ms == pytest.approx(folded.device_time_ms)


def test_a_stage_of_frozen_blocks_keeps_no_activations():
    def make():
        net = network(4)
        nn.ModuleList([net.stem, *net.blocks[:3]]).requires_grad_(False)
        return Lit(net, models.loss)

    cut = piped(dry_run(make, partial(models.tokens, BATCH, LENGTH)), 2, optimizer="fused")
    assert stages_of(cut).stages[0].graph.stages.isdisjoint(["backward"])
    assert cut.memory.rank == 1


def test_findings_are_priced_on_a_pipeline():
    what_ifs = {"gpus": 4, "pipeline_parallel": 4, "accumulation": 8}
    step_ms = predict(traced(12), "H100", **what_ifs).run_time_ms
    assert 0.5 * step_ms < diagnose(traced(12), "H100", **what_ifs)[0].saved_ms < step_ms


def test_a_pipeline_is_scaled_from_the_kernels_that_a_gpu_measured():
    trace = traced(4)
    (step,) = trace.records
    operations, start_us = [], 0.0
    for op, timed in zip(
        step.operations, predict(trace, "H100").timed_steps[0].operations, strict=True
    ):
        duration_us = 2e3 * timed.task.device_ms
        kernels = (
            (Kernel("k", "kernel", 7, start_us, duration_us, start_us),) if duration_us else ()
        )
        operations.append(replace(op, kernels=kernels, start_us=start_us, end_us=start_us + 1))
        start_us += duration_us + 1
    slow = replace(trace, records=(replace(step, operations=tuple(operations)),))
    slow = with_facts(slow, hardware="cuda", gpu="H100-SXM", origin="live")
    anchored, modelled = piped(slow, 2), piped(trace, 2)
    assert anchored.anchored
    assert anchored.run_time_ms == pytest.approx(2 * modelled.run_time_ms, rel=0.03)
    listed_ms = sum(op.run_time_ms for op in anchored.operations)
    assert listed_ms == pytest.approx(2 * modelled.device_time_ms, rel=0.01)


def test_torchs_receive_buffers_leave_the_fit_open_only_if_they_have_no_room():
    few, many = (piped(traced(12), accumulation=batches) for batches in (64, 4096))
    assert few.peak_memory_bytes == many.peak_memory_bytes
    assert "2.0 GiB" in "".join(few.notes)  # 64 messages each way
    assert (few.fits, many.fits) == (True, None)


def test_a_pipelines_prediction_can_be_sent_to_another_process():
    cut = piped(replace(traced(4)), 2)
    peak_bytes, copy = cut.peak_memory_bytes, pickle.loads(pickle.dumps(cut))
    assert sum(holder.size_bytes for holder in copy.memory.holders) == peak_bytes
    assert copy.run_time_without_ms("host") == cut.run_time_without_ms("host")


def test_what_cannot_be_cut_is_refused():
    with pytest.raises(OpTrackerError, match="12 blocks into 16 stages"):
        piped(with_facts(traced(12), stages_per_rank=4))
    with pytest.raises(OpTrackerError, match="multiple of pipeline_parallel=4"):
        piped(with_facts(traced(12), stages_per_rank=2), accumulation=9)

    def twice(net, batch):
        return models.loss(net, batch) + models.loss(net, batch)

    siamese = dry_run(lambda: Lit(network(2), twice), partial(models.tokens, 1, 8))
    with pytest.raises(OpTrackerError, match=r"blocks\.0 runs again"):
        piped(siamese, 2)

    def penalized(net, x):
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        return slope.square().sum()

    critic = dry_run(lambda: Lit(network(2, False), penalized), partial(torch.empty, 1, WIDTH))
    with pytest.raises(OpTrackerError, match=r"blocks\.1 runs again"):
        piped(critic, 2)
