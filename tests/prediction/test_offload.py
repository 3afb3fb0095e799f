"""Offload and paged optimizers, against bytes worked out by hand and DeepSpeed's estimators."""

import ast
import importlib.util
from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from dry_models import Lit
from optracker import OpTrackerError, diagnose, dry_run, get_device, predict, summarize
from optracker.analysis.breakdown import step_split_ms
from optracker.analysis.verdict import verdict
from optracker.prediction import pipeline
from optracker.prediction.simulate.memory import WORKSPACE_BYTES
from optracker.prediction.simulate.modelled import _schedule
from optracker.trace.facts import DeepSpeed

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS, WIDTH, GPUS, GIB = 8, 16384, 8, 2**30
LAYER = WIDTH**2
ALL = LAYERS * LAYER
SHARD = ALL // GPUS
NO_BUFFERS = DeepSpeed(0, True, 0, 10**12)
FSDP = {"gpus": GPUS, "strategy": "fsdp", "offload": "weights"}
ZERO2 = {"gpus": GPUS, "strategy": "deepspeed_stage_2_offload"}
INSTANCES = ("g6e.xlarge", "g6e.4xlarge")
ZERO3 = {"gpus": GPUS, "strategy": "deepspeed_stage_3_offload"}

near = partial(pytest.approx, rel=0.005)


@cache
def plain(frozen=0):
    def make():
        layers = (nn.Linear(WIDTH, WIDTH, False, dtype=torch.bfloat16) for _ in range(LAYERS))
        net = nn.Sequential(*layers)
        net[LAYERS - frozen :].requires_grad_(False)
        return Lit(net, optimizer=partial(torch.optim.AdamW, fused=True))

    return job(
        dry_run(make, lambda: torch.randn(4, WIDTH, dtype=torch.bfloat16)), framework="torch"
    )


def job(trace, **facts):
    return replace(trace, facts=replace(trace.facts, **facts))


@cache
def deepspeed(frozen=0):
    return job(plain(frozen), deepspeed=NO_BUFFERS)


def moved_bytes(step):
    found = Counter()
    for issued, times in _schedule(step.timed_steps[0].graph).collectives:
        found[issued.collective.kind] += issued.collective.size_bytes * times
    return [found[kind] for kind in ("to_gpu", "to_host", "cpu")]


# The bytes for each weight of a shard: to the GPU, to the host, through the CPU, and kept there.
@pytest.mark.parametrize(
    ("make", "what_ifs", "by_hand"),
    [
        # bf16 weights come for forward and backward. Fused AdamW makes 7 passes over 4 tensors.
        (plain, FSDP, (4, 2, 14, 8)),
        (plain, FSDP | {"strategy": "zero2"}, (2, 2, 14, 8)),
        (plain, FSDP | {"precision": "bf16-mixed"}, (8, 4, 28, 16)),
        (plain, FSDP | {"checkpointing": "full", "compile": True}, (4, 2, 14, 8)),
        (plain, FSDP | {"accumulation": 4}, (16, 8, 14 + 3 * 6, 8)),
        (plain, FSDP | {"gpus": 1}, (4 * GPUS, 2 * GPUS, 14 * GPUS, 8)),
        # Gradients leave in fp32. The CPU scales (8), updates (28), casts (6) and clears (4).
        (deepspeed, ZERO2, (2, 4, 46, 18)),
        (plain, ZERO2, (2, 4, 46, 18)),
        (deepspeed, ZERO2 | {"accumulation": 4}, (2 + 3 * 2, 4 * 2 + 4, 46, 20)),
        (deepspeed, ZERO2 | {"strategy": "deepspeed_stage_1_offload"}, (2, 4, 46, 18)),
        (deepspeed, ZERO3, (4 + 2, 2 + 4, 30, 20)),
        (deepspeed, ZERO3 | {"offload": "optimizer"}, (2 + 2, 2 + 4, 30, 18)),
    ],
)
def test_the_bytes_are_those_worked_out_by_hand(make, what_ifs, by_hand):
    step = predict(make(), "H100", **what_ifs)

    assert moved_bytes(step) == near([each * SHARD for each in by_hand[:3]])
    assert step.host_memory_bytes == near(by_hand[3] * ALL)
    assert step.memory.optimizer_bytes == 0


@pytest.mark.parametrize(("make", "what_ifs", "state"), [(plain, FSDP, 6), (deepspeed, ZERO3, 18)])
def test_frozen_weights_have_no_state_on_the_host(make, what_ifs, state):
    step = predict(make(frozen=6), "H100", **what_ifs)
    assert step.host_memory_bytes == near(2 * ALL + state * 2 * LAYER)


def test_a_node_holds_only_its_own_gpus_shards():
    sharded, hybrid = (
        predict(plain(), "H100", **FSDP | {"gpus": 16, "nodes": 2, "strategy": strategy})
        for strategy in ("fsdp", "hsdp")
    )
    assert (sharded.host_memory_bytes, hybrid.host_memory_bytes) == near((4 * ALL, 8 * ALL))


def test_one_gpu_holds_two_layers_and_a_gradient():
    step = predict(plain(), "H100", offload="weights")
    assert step.memory.allocated_bytes - WORKSPACE_BYTES == near(3 * 2 * LAYER)
    # FSDP1 keeps the saved weights, and each gradient until backward ends.
    first = predict(job(plain(), fsdp_version=1), "H100", offload="weights")
    assert first.memory.allocated_bytes - WORKSPACE_BYTES == near(2 * ALL + 2 * LAYER)


@pytest.mark.trainers
def test_deepspeeds_estimators_leave_out_one_buffer():
    if (spec := importlib.util.find_spec("deepspeed")) is None:
        pytest.skip("DeepSpeed is not installed.")
    known = {}
    for name in ("stage_1_and_2.py", "stage3.py"):  # Importing DeepSpeed takes many seconds.
        tree = ast.parse((Path(spec.origin).parent / "runtime" / "zero" / name).read_text())
        tree.body = [f for f in tree.body if getattr(f, "name", "").endswith("states_mem_needs")]
        exec(compile(tree, name, "exec"), known)
    given = {"num_gpus_per_node": 4, "additional_buffer_factor": 1}
    host2, gpu2 = known["estimate_zero2_model_states_mem_needs"](ALL, **given)
    host3, *_ = known["estimate_zero3_model_states_mem_needs"](ALL, LAYER, **given)
    second, third = (predict(deepspeed(), "H100", **each | {"gpus": 4}) for each in (ZERO2, ZERO3))

    assert second.memory.weights_bytes == near(gpu2)
    assert (second.host_memory_bytes, third.host_memory_bytes) == near(
        (host2 + 2 * ALL, host3 + 2 * ALL)
    )


def test_the_gpu_waits_for_the_cpus_of_the_instance():
    small, large = (predict(deepspeed(), name, **ZERO2 | {"gpus": 1}) for name in INSTANCES)
    # 2 cores reach 20 GB/s, and 8 the 60 GB/s of the memory.
    assert small.run_time_ms - large.run_time_ms == near(46 * ALL * (1 / 20 - 1 / 60) / 1e6)
    assert (large.bound_by, large.communication_ms) == ("offload", 0)
    assert step_split_ms(large)["offload"] > 0.9 * large.run_time_ms
    assert large.high_ms > 1.7 * large.run_time_ms > 2.8 * large.low_ms


def test_copies_hide_behind_long_kernels():
    step = predict(plain(), "H100", offload="weights", batch_size=2**17)
    # Only the first layer's weights, the last gradient and the update are waited for.
    assert step.exposed_offload_ms == near((2 * 2 * LAYER / 50 + 14 * ALL / 60) / 1e6)
    assert step.bound_by == "compute"


def test_copies_queue_with_collectives_only_on_pcie():
    def added_ms(interconnect):
        device = replace(get_device("L40S"), interconnect=interconnect, interconnect_gb_per_s=32.0)
        step = predict(plain(), device, **FSDP | {"gpus": 4})
        return step.exposed_offload_ms - 14 * ALL / 128 / 1e6

    copies_ms = 6 * ALL / 4 / 25 / 1e6
    assert 0.85 * copies_ms < added_ms("pcie") <= copies_ms  # The link idles now and then.
    assert added_ms("nvlink") < copies_ms / 5


@pytest.mark.parametrize("what_ifs", [FSDP, ZERO2 | {"strategy": "zero1", "offload": "optimizer"}])
def test_each_stage_of_a_pipeline_offloads_its_own_blocks(what_ifs):
    given = what_ifs | {"pipeline_parallel": 4, "accumulation": 8}
    step, flat = predict(plain(), "H100", **given), predict(plain(), "H100", **what_ifs)
    without = predict(plain(), "H100", **given | {"offload": "none"})

    assert step.host_memory_bytes == near(flat.host_memory_bytes)
    assert (step.memory.optimizer_bytes, step.bound_by) == (0, "offload")
    assert step.run_time_ms - without.run_time_ms == near(step.exposed_offload_ms, rel=0.05)
    assert step.exposed_communication_ms <= without.exposed_communication_ms


@pytest.mark.parametrize("make", [plain, deepspeed])
def test_a_folded_graph_predicts_what_the_whole_one_does(make):
    whole = replace(make())
    with mock.patch.object(pipeline, "fold_blocks", lambda graph: graph):
        assert not pipeline.folded_graphs(whole)[0].folds
    for what_ifs in (ZERO2, ZERO3, ZERO3 | {"gpus": 1, "checkpointing": "full"}):
        given = what_ifs | {"accumulation": 3, "batch_size": 4096}
        found, expected = (predict(each, "L40S", **given) for each in (make(), whole))
        for figure in ("run_time_ms", "peak_memory_bytes", "host_memory_bytes"):
            assert getattr(found, figure) == near(getattr(expected, figure))


def test_the_host_must_have_room():
    small, large = (predict(deepspeed(), name, **ZERO2 | {"gpus": 1}) for name in INSTANCES)
    assert (small.fits, small.peak_overflows, small.gpu_overflows) == (False, True, False)
    assert large.fits
    assert "Offload needs 36.0 GiB of the host's memory" in verdict(deepspeed(), large, {})
    summary = summarize(deepspeed(), device=INSTANCES[0], targets=[], **ZERO2 | {"gpus": 1})
    assert "36.0 GiB of the host's memory, which has 32" in " ".join(str(summary).split())


@pytest.mark.parametrize(
    ("make", "what_ifs", "cure"),
    [
        (plain, {"gpus": 2, "offload": "optimizer"}, "zero1, zero2 or fsdp"),
        (plain, {"gpus": 2, "offload": "weights", "strategy": "zero1"}, "Set strategy=fsdp"),
        (deepspeed, {"offload": "weights", "strategy": "zero2"}, "third stage"),
        (plain, {"offload": "weights", "optimizer": "8bit"}, "optimizer=fused"),
        (plain, ZERO2 | {"offload": "none"}, "contradicts"),
    ],
)
def test_what_no_library_does_is_refused(make, what_ifs, cure):
    with pytest.raises(OpTrackerError, match=cure):
        predict(make(), "H100", **what_ifs)


@pytest.mark.parametrize(("optimizer", "state"), [("paged", 8), ("paged_8bit", 2 + 8 / 256)])
def test_paged_state_moves_only_without_room(optimizer, state):
    roomy = predict(plain(), "H100", optimizer=optimizer)
    full = replace(roomy.device, memory_gib=roomy.peak_memory_bytes / GIB + 1)
    short = predict(plain(), full, optimizer=optimizer)

    assert (roomy.memory.optimizer_bytes < LAYER, roomy.host_memory_bytes) == (True, 0)
    assert not short.overflows
    assert short.host_memory_bytes == near(state * ALL)
    assert short.run_time_ms - roomy.run_time_ms == near(state * ALL / 50 / 1e6)


def test_a_step_that_offloaded_on_a_gpu_is_not_charged_twice():
    def placed(storage):
        return storage._replace(device="cpu" if storage.role == "optimizer_state" else "cuda")

    steps = [replace(s, storages=tuple(map(placed, s.storages))) for s in plain().records]
    trace = job(replace(plain(), records=tuple(steps)), hardware="cuda", origin="live")
    step = predict(trace, "H100")

    assert (step.options.offload, moved_bytes(step)) == ("optimizer", [0, 0, 0])
    assert step.host_memory_bytes == near(4 * ALL)
    with pytest.raises(OpTrackerError, match="dry run"):
        predict(trace, "H100", offload="none")


def test_offload_is_a_finding_only_where_the_job_fits_without():
    trace = job(plain(), what_ifs={"offload": "weights"})

    def found(device):
        return [each for each in diagnose(trace, device) if each.kind == "needless_offload"]

    with_it, without = (predict(trace, "H100", offload=each) for each in ("weights", "none"))
    assert [each.saved_ms for each in found("H100")] == near(
        [with_it.run_time_ms - without.run_time_ms]
    )
    assert not found("T4")
