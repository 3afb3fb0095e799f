from dataclasses import replace
from typing import NamedTuple

import pytest
import pytorch_lightning as pl
import torch
from torch import nn

from fitting.fit_collectives import read_rows
from optracker import OperationTracker, dry_run, get_device, load_trace, predict
from optracker.analysis import assess
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.graph.unfold import collectives_of, unfolded_operations
from optracker.prediction.libraries import libraries_of
from optracker.prediction.pipeline import graph_of
from optracker.prediction.resolving import resolve_options
from optracker.prediction.simulate.modelled import DRAG
from optracker.settings import Settings
from optracker.trace import Parameter
from tracing import track

MIB = 2**20
H100 = get_device("H100")


class Stack(pl.LightningModule):
    """A head of `width` weights on `depth` square layers."""

    def __init__(self, width, depth, frozen=0):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))
        self.blocks[:frozen].requires_grad_(False)
        self.head = nn.Linear(width, 1, bias=False)

    def forward(self, x):
        return self.head(self.blocks(x)).sum()

    def training_step(self, x):
        return self(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.fixture(scope="module")
def stack():
    """Ten layers of 16 MiB, the first two frozen, and a head of 8 KiB."""
    return dry_run(lambda: Stack(2048, 10, frozen=2), lambda: torch.empty(4096, 2048))


class Sent(NamedTuple):
    """A collective. A reduce-scatter's bytes count as negative. Positions are of operations."""

    size_bytes: float
    after: int
    before: int


def sent(trace, **what_ifs):
    options = resolve_options(trace, gpus=8, **what_ifs)
    graph = graph_of(trace, 0, options, libraries_of(trace, H100, options))
    ops = unfolded_operations(graph)
    return [
        Sent(
            each.size_bytes * (-1 if each.kind == "reduce_scatter" else 1),
            ops[after],
            ops[before],
        )
        for each, after, before in collectives_of(graph)
    ]


def sizes(transfers):
    return [transfer.size_bytes for transfer in transfers]


def tracked(loop):
    model = Stack(16, 4)
    optimizer = model.configure_optimizers()
    tracker = OperationTracker(model)
    with tracker.track():
        loop(lambda: model(torch.ones(2, 16)), optimizer)
    return tracker.get_tracked_trace()


SMALL_BYTES = (4 * 16 * 16 + 16) * 4


def test_buckets_fill_in_the_order_of_backward_and_leave_out_frozen_layers(stack):
    buckets = sent(stack)
    # The first bucket closes past 1 MiB and the others past 25.
    assert sizes(buckets) == [8192 + 16 * MIB, 32 * MIB, 32 * MIB, 32 * MIB, 16 * MIB]
    operations = stack.records[0].operations
    assert [operations[b.after].module for b in buckets] == [f"blocks.{n}" for n in (9, 7, 5, 3, 2)]
    update = next(at for at, op in enumerate(operations) if op.phase == "optimizer")
    assert all(buckets[-1].after <= bucket.before < update for bucket in buckets)


def test_ddp_sends_gradients_in_the_dtype_of_the_weights(stack):
    plain = sum(sizes(sent(stack)))
    assert sum(sizes(sent(stack, precision="bf16-mixed"))) == plain
    assert sum(sizes(sent(stack, precision="bf16-true"))) == plain / 2


def test_ddp_reduces_once_in_an_accumulation_cycle_and_fsdp_in_each_batch():
    def accumulate(loss, optimizer):
        for _ in range(3):
            loss().backward()
        optimizer.step()

    trace = tracked(accumulate)
    (bucket,) = sent(trace)
    assert bucket.size_bytes == SMALL_BYTES
    assert not any(
        op.phase == "backward" for op in trace.records[0].operations[bucket.before + 1 :]
    )
    assert sum(size for size in sizes(sent(trace, strategy="fsdp")) if size < 0) == -3 * SMALL_BYTES


def test_each_of_two_updates_has_its_own_all_reduce():
    def alternate(loss, optimizer):
        for _ in range(2):
            loss().backward()
            optimizer.step()

    assert sizes(sent(tracked(alternate))) == [SMALL_BYTES, SMALL_BYTES]


def test_inference_only_gathers():
    trace = tracked(lambda loss, _: torch.no_grad()(loss)())
    assert sent(trace) == []
    assert sum(sizes(sent(trace, strategy="fsdp"))) == SMALL_BYTES


def test_fsdp_gathers_each_unit_one_ahead_and_scatters_the_trainable_ones(stack):
    transfers = sent(stack, strategy="fsdp", precision="bf16-mixed")
    gathers = [transfer for transfer in transfers if transfer.size_bytes > 0]
    # The root and ten layers forward; backward ends at the frozen ones.
    assert sizes(gathers) == [4096] + [8 * MIB] * (10 + 8)
    assert [-size for size in sizes(transfers) if size < 0] == [8 * MIB] * 8 + [4096]
    operations = stack.records[0].operations
    fifth = gathers[5]
    assert (operations[fifth.after].module, operations[fifth.before].module) == (
        "blocks.3",
        "blocks.4",
    )


def test_a_container_of_most_of_the_model_is_no_unit():
    modules = ["embed", *(f"net.0.layers.{n}.mlp.0" for n in range(3)), "net.1"]
    parameters = tuple(Parameter("weight", module, (10,), "float32", True) for module in modules)
    blocks = set(map(block_finder(parameters), modules))
    assert blocks == {None, "net.1", *(f"net.0.layers.{n}" for n in range(3))}


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_large_batch_hides_most_communication_until_the_link_is_slow(stack, strategy):
    fast = predict(stack, H100, gpus=8, strategy=strategy)
    assert 0 < fast.exposed_communication_ms < (1 / 4 + DRAG) * fast.communication_ms
    assert fast.bound_by == "compute"
    for slow, nodes in (({"interconnect_gb_per_s": 1}, 1), ({"network_gb_per_s": 1}, 2)):
        step = predict(stack, replace(H100, **slow), gpus=8, nodes=nodes, strategy=strategy)
        assert step.bound_by == "communication"
        assert step.run_time_ms > 128 * MIB / 1e6


def test_bucket_copies_are_added(stack):
    one, eight = (predict(stack, H100, gpus=gpus).device_time_ms for gpus in (1, 8))
    least_ms = 4 * 128 * MIB / 3350e6
    assert 0.5 * least_ms < eight - one < 2 * least_ms


def with_norms():
    model = Stack(16, 0)
    model.blocks.extend(nn.BatchNorm1d(16) for _ in range(6))
    return model


def test_all_buffers_are_broadcast_once_a_cycle_before_forward():
    trace = dry_run(with_norms, lambda: torch.empty(2, 16))
    broadcast, *reduced = sent(trace, accumulation=3)
    assert broadcast.size_bytes == sum(buffer.nbytes for buffer in with_norms().buffers())
    assert trace.records[0].operations[broadcast.before].phase == "forward"
    assert sizes(reduced) == [sum(weight.nbytes for weight in with_norms().parameters())]


@pytest.mark.parametrize("make", [lambda: Stack(16, 4), with_norms])
def test_a_trace_taken_under_ddp_is_not_charged_twice(make):
    model = make()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        optimizer = model.configure_optimizers()
        tracker = OperationTracker(model)
        for steps in (torch.enable_grad(), torch.enable_grad(), tracker.track()):
            with steps:
                optimizer.zero_grad()
                wrapped(torch.ones(2, 16)).backward()
                optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    under_ddp = tracker.get_tracked_trace()
    model = make()
    alone = track(
        model, torch.ones(2, 16), optimizer=model.configure_optimizers(), loss=lambda y: y
    )
    calls = [call.name for op in under_ddp.records[0].operations for call in op.call.walk()]
    assert "c10d::allreduce_" in calls
    recorded, modelled = (predict(trace, H100, gpus=8) for trace in (under_ddp, alone))
    assert recorded.communication_ms == modelled.communication_ms > 0
    assert recorded.device_time_ms == pytest.approx(modelled.device_time_ms, rel=0.05)


def test_an_impossible_node_gets_a_note(stack):
    assert any("Set nodes" in note for note in predict(stack, H100, gpus=16).notes)
    assert not any("Set nodes" in note for note in predict(stack, H100, gpus=16, nodes=2).notes)


def test_collectives_overlap_the_kernels_of_a_measured_step(measurements):
    trace = load_trace(measurements / "traces" / "h100_vgg13_train.json.gz")
    slow = replace(H100, interconnect_gb_per_s=20)
    step = predict(trace, slow, gpus=8)
    assert step.anchored
    assert step.communication_ms > 2 * 7 / 8 * 133e6 * 4 / 20e6  # VGG-13 has 133M parameters
    assert 0 < step.exposed_communication_ms < (1 / 10 + DRAG) * step.communication_ms


def test_a_tiny_batch_waits_for_the_all_reduce_of_a_large_model(measurements):
    trace = dry_run(lambda: Stack(4096, 8), lambda: torch.empty(1, 4096))  # 512 MiB of gradients
    timed = [
        row
        for row in read_rows(measurements)
        if (row.collective, row.gpus, row.size_bytes) == ("all_reduce", 8, 512 * MIB)
    ]
    assert len(timed) == 6
    for row in timed:
        assessment = assess(trace, Settings(device=row.device, targets=[], gpus=8))
        assert assessment.headline.prediction.run_time_ms >= row.ms
        assert assessment.headline.prediction.bound_by == "communication"
        assert "communication" in assessment.verdict
