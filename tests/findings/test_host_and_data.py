"""Each mistake is found at its line, saves what its mended twin gains, and is not in the twin."""

import inspect
from dataclasses import replace

import pytest
import torch
from torch import nn

from dry_models import Lit, dry, live
from dry_scripts import traced
from optracker import diagnose, predict
from optracker.analysis import assess
from optracker.loops.padding import Padding
from optracker.settings import Settings
from optracker.trace.timings import OccasionalCost, Rank, StepPart

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def found(trace, kind, **what_ifs):
    return [each for each in diagnose(trace, "A100", **what_ifs) if each.kind == kind]


def check(kind, mistake, twin, **what_ifs):
    (finding,) = found(mistake, kind, **what_ifs)
    before_ms, after_ms = (predict(t, "A100", **what_ifs).run_time_ms for t in (mistake, twin))
    assert finding.saved_ms == pytest.approx(before_ms - after_ms, rel=0.25)
    assert found(twin, kind, **what_ifs) == []
    return finding


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if '# here' in line)}"


def layers():
    return nn.ModuleList(nn.Linear(1024, 1024) for _ in range(12))


def test_a_sync_in_each_layer():
    def loss_with(read):
        def loss(net, x):
            for layer in net:
                x = layer(x)
                read(x.detach()[0, 0])
            return x.mean()

        return dry(layers, 512, 1024, loss=loss)

    def item(value):
        return value.item()  # here

    finding = check("sync", loss_with(item), loss_with(id))
    assert finding.source == marked_line(item)
    assert "12 times a step" in finding.message


def test_a_loop_over_samples_and_classes():
    def looped(net, x):
        p, total = net(x).softmax(1), 0
        for sample in range(8):
            for channel in range(5):
                total = total + (p[sample, channel] * x[sample, 0]).sum()  # here
        return total

    def whole(net, x):
        return (net(x).softmax(1) * x[:, :1]).sum()

    traces = (dry(lambda: nn.Conv2d(3, 5, 1), 8, 3, 64, 64, loss=f) for f in (looped, whole))
    assert check("python_loop", *traces).source == marked_line(looped)


@pytest.mark.parametrize(
    "step", [lambda net, h, x: (net(h) + x).tanh(), lambda _, h, x: h * 0.9 + x]
)
def test_a_recurrence_is_no_loop_that_could_be_batched(step):
    def recurrent(net, x):
        state = net(x[0])
        for each in x:
            state = step(net, state, each)
        return state.mean()

    assert found(dry(lambda: nn.Linear(8, 8), 40, 4, 8, loss=recurrent), "python_loop") == []


def test_anomaly_detection():
    def trace(is_on):
        job = {"detect_anomaly": is_on}
        return live(
            lambda: Lit(nn.Sequential(nn.Linear(8, 8), nn.ReLU())), lambda: torch.ones(4, 8), **job
        )

    check("anomaly_detection", trace(True), trace(False), data_wait_ms=0)
    assert found(trace(True), "sync") == []


@pytest.fixture(scope="module")
def small():
    return dry(lambda: nn.Linear(8, 8), 4, 8)


def measuring(trace, **facts):
    return replace(trace, facts=replace(trace.facts, **facts))


def test_measured_costs_are_ranked_by_their_share_of_the_run(small):
    logger = StepPart("logger", 30, 30, 30, "Remote", "train.py:12")
    plotter = OccasionalCost("callback", 500, 3, 10, name="Plotter", source="train.py:40")
    workers = OccasionalCost("epoch", 1000, 2, 100, follows_epochs=True)
    trace = measuring(
        small, step_parts=(logger,), occasional_costs=(workers, plotter), loader_workers=2
    )

    assessment = assess(
        trace, Settings(device="A100", targets=[], total_steps=36_000, prices={"A100": 2})
    )

    first = assessment.findings[:3]
    assert [(each.kind, each.source) for each in first] == [
        ("slow_callback", "train.py:40"),
        ("slow_logger", "train.py:12"),
        ("worker_restarts", None),
    ]
    assert [each.saved_ms for each in first] == pytest.approx([50, 30, 10], abs=0.1)
    assert first[0].saving.usd == pytest.approx(1.0)  # half an hour
    assert assessment.diagnosis.together(first).step_ms == pytest.approx(90, abs=0.1)


def test_fixes_together_save_less_than_their_sum(small):
    """Once the workers' pace is the limit, the logger's time is hidden."""
    logger = StepPart("logger", 30, 30, 30, "Remote")
    trace = measuring(
        small, step_parts=(logger,), loader_workers=1, loader_ms=20.0, data_wait_ms=0.0
    )
    (finding,) = found(trace, "slow_logger")
    assert finding.saved_ms == pytest.approx(predict(trace, "A100").run_time_ms - 20)


def test_recompilation_is_told_however_long_the_run(small):
    cost = OccasionalCost("compile", 200, 7, None, name="forward", source="model.py:6")
    trace = measuring(small, occasional_costs=(cost,), planned_steps=10**9)
    assert [each.source for each in found(trace, "recompilation")] == ["model.py:6"]


def test_too_few_workers(small):
    twin = measuring(small, loader_workers=8, loader_ms=5.0, data_wait_ms=0.3)
    for facts in (
        {"data_wait_ms": 40.0},
        {"loader_workers": 2, "loader_ms": 20.0, "data_wait_ms": 0.3},
    ):
        assert "num_workers=8" in check("few_workers", measuring(small, **facts), twin).message


def test_a_loader_that_only_a_larger_batch_outgrows(small):
    trace = measuring(small, data_wait_ms=1.5)
    assert found(trace, "few_workers") == []
    (finding,) = found(trace, "few_workers", batch_size=32)
    assert finding.message.startswith("The loader needs 12 ms a step")


def test_a_slow_rank(small):
    work = StepPart("python", 40, 40, 40, "augment", "data.py:3")
    ranks = Rank(0, 9, 50.0, 0.0, 0.0), Rank(1, 9, 50.0, 0.0, 40.0, work)
    (finding,) = found(measuring(small, ranks=ranks, world_size=2), "slow_rank")
    assert (finding.source, finding.saved_ms) == ("data.py:3", pytest.approx(40, rel=0.01))


def test_exposed_communication():
    trace = dry(lambda: nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(4))), 8, 4096)
    (finding,) = found(trace, "exposed_communication", gpus=8, strategy="fsdp")
    sharded, *others = (
        predict(trace, "A100", gpus=8, strategy=s) for s in ("fsdp", "zero2", "ddp")
    )
    assert finding.saved_ms == pytest.approx(
        sharded.run_time_ms - min(p.run_time_ms for p in others)
    )

    (finding,) = found(trace, "exposed_communication", gpus=8)
    assert "compress_hook" in finding.message and finding.changes_arithmetic
    assert finding.saved_ms == pytest.approx(others[1].communication_ms / 2, rel=0.25)


IMAGES = """
    net = nn.Conv2d(3, 8, 4, stride=4).cuda()
    optimizer = torch.optim.SGD(net.parameters())
    images = torch.zeros(1, 3, 224, 224, dtype=torch.{dtype}).expand(192, -1, -1, -1)
    for batch in DataLoader(images, 64, pin_memory={pins}):
        net(batch.cuda().float()).mean().backward()
        optimizer.step()
"""


def test_the_copy_of_the_batch():
    pageable, pinned, narrow = (
        traced(IMAGES.format(dtype=dtype, pins=pins))
        for dtype, pins in (("float32", False), ("float32", True), ("uint8", True))
    )
    assert check("unpinned_batch", pageable, pinned, data_wait_ms=0).source.endswith("train.py:8")
    assert (
        "64x3x224x224"
        in check("oversized_batch", pinned, narrow, data_wait_ms=0, precision="bf16-mixed").message
    )


TEXT = """
    embed = nn.Embedding(64, 512).cuda()
    net = nn.TransformerEncoderLayer(512, 8, batch_first=True).cuda()
    optimizer = torch.optim.SGD(net.parameters())
    rows = [torch.tensor([5] * length + [0] * ({width} - length)) for length in (128, 120) * 48]
    for batch in DataLoader(rows, 32):
        net(embed(batch.cuda())).mean().backward()
        optimizer.step()
"""


def test_padding_to_a_fixed_length():
    traces = traced(TEXT.format(width=512)), traced(TEXT.format(width=128))
    assert (
        "76% of the batch is padding"
        in check("padding", *traces, data_wait_ms=0, precision="bf16-mixed").message
    )


@pytest.mark.parametrize(
    ("batch", "shares"),
    [
        ({"attention_mask": torch.tensor([[0] * 12 + [1] * 4, [0] * 8 + [1] * 8])}, (0.375, 0.5)),
        ([torch.tensor([[3] * 4 + [9] * 12, [3] * 16, [4] * 4 + [9] * 12]), 0], (0.5, 1.0)),
        (torch.arange(64).view(2, 32), (63 / 64, 1.0)),
        (torch.tensor([[0, 1] * 8, [1, 0] * 8]), None),
        (torch.zeros(4, 32, dtype=torch.long), None),
        (torch.ones(4, 32), None),
    ],
)
def test_what_is_taken_for_padding(batch, shares):
    (padding := Padding()).note(batch)
    assert tuple(padding.facts().values()) == pytest.approx(shares or ())


def test_a_loop_that_counts_hits_after_the_update():
    script = """
        net = nn.Linear(8, 4).cuda()
        optimizer = torch.optim.SGD(net.parameters())
        for x in DataLoader(torch.ones(640, 8), 64):
            (y := net(x.cuda())).sum().backward()
            optimizer.step()
            hits = sum(int(y[row].argmax() == 0) for row in range(64))
    """
    (finding,) = found(traced(script), "python_loop", data_wait_ms=0)
    assert finding.source.endswith("train.py:10")


def test_one_batch_in_place_of_several_is_not_credited_with_host_work(small):
    trace = measuring(small, step_parts=(StepPart("gc", 400, 400, 400),), batch_size=4)
    assert predict(trace, "A100", batch_size=2, accumulation=2).host_work_ms == 400
    assert predict(trace, "A100", accumulation=2).host_work_ms == 800


def test_no_cuda_graphs_for_a_carried_state_nor_a_fused_update_for_sparse_gradients():
    script = """
        class Net(nn.Embedding):
            def forward(self, ids, state):
                for _ in range(4):
                    state = (super().forward(ids) + state).tanh()
                return state
        net, state = Net(64, 16, sparse=True).cuda(), torch.zeros(8, 16).cuda()
        optimizer = torch.optim.SGD(net.parameters())
        for _ in range(9):
            state = net(torch.zeros(8, dtype=torch.long, device="cuda"), state.detach())
            state.sum().backward()
            optimizer.step()
    """
    messages = " ".join(each.message for each in diagnose(traced(script), "A100"))
    assert "CUDA graphs" not in messages and "fused=True" not in messages


def test_a_model_that_is_itself_a_row_of_equal_blocks_has_holders():
    script = """
        blocks = (nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(8))
        net = nn.Sequential(*blocks).cuda()
        optimizer = torch.optim.Adam(net.parameters())
        for _ in range(9):
            net(torch.ones(256, 64, device="cuda")).sum().backward()
            optimizer.step()
    """
    memory = predict(traced(script), "A100").memory
    assert sum(each.size_bytes for each in memory.holders) == pytest.approx(memory.peak_bytes)
