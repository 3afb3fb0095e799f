"""What follows from the batch is computed, and other values get stand-ins that are named."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from dry_models import Lit, dry
from dry_scripts import calls, traced
from optracker import OpTrackerError, dry_run, predict
from optracker.capture.fake import FakeMode

SIDE = 300  # a square of floats of this side is too large to be computed at once
STEPS = [
    lambda x: x.t() * 2 - 1,
    lambda x: x.flip(0).add_(3),
    lambda x: x.cumsum(1) % 7,
    lambda x: x.sort(1).values,
    lambda x: x.masked_fill_(x > 4, -2),
    lambda x: x[x[:, 0].argsort(stable=True)],
    lambda x: torch.cat([x[1:], x[:1]]),
    lambda x: (x[2:5].mul_(2), x)[1],
    lambda x: x.index_put_((x[:, 1] > 2,), x[0, 0].clone()),
    lambda x: x.double().float(),
]

SETUP = """
    model = nn.Linear(8, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    fixed = torch.randn(4, 8, device="cuda")
"""
LOOP = """
    for step in range(30):
        y = model(torch.randn(2, 8, device="cuda"))
        {}
        y.sum().backward()
        optimizer.step()
        {}
"""


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(STEPS), max_size=6), st.sampled_from(["cpu", "cpu:0"]))
def test_a_replay_gives_the_true_values(steps, device):
    def compute(device):
        x = (torch.arange(SIDE**2, device=device) % 11).float().view(SIDE, SIDE)
        first = x + 0
        for step in steps:
            x = step(x)
        return (x + first).tolist(), (x > 3).nonzero().shape

    expected = compute("cpu")
    with FakeMode() as mode:
        assert compute(device) == expected
    assert not mode.assumptions.moments


def test_a_selection_by_a_large_batch_is_the_true_one_and_needs_no_note():
    batch = torch.randn(2**14, 64, generator=torch.Generator().manual_seed(1))

    def loss(net, x):
        return net(x[(x * x).sum(1) > 70]).sum()

    trace = dry_run(lambda: Lit(nn.Linear(64, 4), loss), lambda: batch)

    selected = int(((batch * batch).sum(1) > 70).sum())
    assert calls(trace, "aten::linear")[0].inputs[0].shape == (selected, 64)
    assert not trace.notes


@pytest.mark.parametrize(
    "ask",
    [
        lambda y: y[y > 0].sum(),
        lambda y: y.sum() if y.sum() > 0 else y.mean(),
        lambda y: y.sum() if y.sum().item() / 2 > 0 else y.mean(),
        lambda y: y.sum() * y.tolist()[0][0],
        lambda y: y[y.detach().cpu().numpy()[:, 0].argsort()].sum(),
        lambda y: y.sum() * len(y.argmax(1).unique()),
    ],
)
def test_a_selection_goes_on_and_its_line_is_named(ask):
    trace = dry(lambda: nn.Linear(4, 4), 16, 4, loss=lambda net, x: ask(net(x)))

    (note,) = trace.notes
    assert f"{__file__}:{ask.__code__.co_firstlineno}." in note


def test_a_count_for_the_log_needs_no_note_unless_work_follows():
    def logged(net, x):
        y = net(x)
        print((y.argmax(1) == 0).sum().item())
        return y.sum()

    def used(net, x):
        return net(x[: 1 + int((net(x).argmax(1) == 0).sum())]).sum()

    assert [len(dry(lambda: nn.Linear(4, 4), 16, 4, loss=f).notes) for f in (logged, used)] == [
        0,
        1,
    ]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(1024, 8)
        self.experts = nn.ModuleList(nn.Linear(1024, 1024) for _ in range(8))

    def forward(self, x):
        chosen, y = self.router(x).softmax(-1).topk(2).indices, torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (chosen == number).any():
                rows, _ = torch.where(chosen == number)
                y.index_add_(0, rows, expert(x[rows]))
        return y


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_routing_sends_every_token_to_its_experts_about_evenly(is_checkpointed):
    def loss(net, x):
        return (checkpoint(net, x, use_reentrant=False) if is_checkpointed else net(x)).sum()

    trace = dry(Experts, 8192, 1024, loss=loss)

    linears = [op for op in calls(trace, "aten::linear") if not op.recomputed]
    rows = [op.inputs[0].shape[0] for op in linears[1:]]
    assert sum(rows) == 2 * 8192
    assert rows == pytest.approx([2048] * 8, rel=0.1)


def test_the_range_widens_by_the_share_of_the_work_that_depends_on_a_selection():
    def spread(dense_layers):
        def make():
            return nn.Sequential(Experts(), *(nn.Linear(1024, 1024) for _ in range(dense_layers)))

        step = predict(dry(make, 2**16, 1024), "T4")
        return math.log(step.run_time_ms / step.low_ms)

    # Two experts for each token are all of the products, or a tenth of them.
    assert math.log(1.5) < spread(0) < math.log(2)
    assert spread(18) < spread(0) / 3


def test_a_detector_is_traced_through_its_matching():
    transformers = pytest.importorskip("transformers", "5")
    backbone = transformers.ResNetConfig(depths=[1] * 4, out_features=["stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, encoder_layers=1, decoder_layers=1)

    def make_batch():
        boxes = torch.tensor([[0.5, 0.5, 0.2, 0.2], [0.3, 0.3, 0.1, 0.4]])
        labels = [{"class_labels": torch.tensor([0, 1]), "boxes": boxes}] * 2
        return {"pixel_values": torch.randn(2, 3, 256, 256), "labels": labels}

    def make_module():
        return Lit(transformers.DetrForObjectDetection(config), lambda net, x: net(**x).loss)

    trace = dry_run(make_module, make_batch)

    assert calls(trace, "aten::l1_loss")[0].inputs[0].shape == (4, 4)  # a match for each box
    assert "stand-ins" in trace.notes[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("print(model(fixed).detach().cpu().numpy().argsort().shape)\n", ""),
        ("", "if step % 100 == 0: model(fixed).detach().cpu().numpy()"),
    ],
    ids=["an evaluation before training", "pictures after the first update"],
)
def test_reads_outside_the_steady_step_are_answered_and_their_work_is_named(before, after):
    trace = traced(SETUP, before, LOOP.format("", after))

    assert [op.inputs[0].shape for op in trace.operations if op.name == "aten::linear"] == [(2, 8)]
    (note,) = trace.notes
    assert "outside its steady steps" in note


@pytest.mark.parametrize(
    "line",
    [
        "try: y = y + y.to_sparse().sum()\n        except Exception: pass",
        "try: y = model(y[:, :3])\n        except RuntimeError: pass",
    ],
)
def test_a_step_that_swallows_an_error_gives_no_trace(line):
    with pytest.raises(OpTrackerError, match=r"train.py:\d+ raised .* lacks a part of its work"):
        traced(SETUP, LOOP.format(line, ""))


def test_a_step_may_catch_what_it_would_on_a_gpu():
    line = "try: next(iter(()))\n        except StopIteration: pass"

    assert calls(traced(SETUP, LOOP.format(line, "")), "aten::linear")


@pytest.mark.parametrize(
    "line", ["torch.cuda.CUDAGraph()", "torch.cuda.current_stream().cuda_stream"]
)
def test_a_failure_of_the_pretending_is_told_as_ours(line, capsys):
    if torch.version.cuda and "Graph" in line:
        pytest.skip("this build has the class")
    with pytest.raises(OpTrackerError, match=r"(?s)train.py:\d+ led to .*no bug of the job's"):
        traced(SETUP, LOOP.format(line, ""))

    assert "Traceback" not in capsys.readouterr().err


def test_any_other_failure_says_that_a_stand_in_may_have_caused_it(capsys):
    with pytest.raises(SystemExit):
        traced(SETUP, LOOP.format("{}[y.argmax().item()]", ""))

    number = Path("train.py").read_text().splitlines().index("    {}[y.argmax().item()]") + 1
    assert f"train.py:{number} was given made-up ones" in capsys.readouterr().err


def test_a_missing_package_is_not_blamed_on_the_dry_run(capsys):
    with pytest.raises(SystemExit):
        traced(SETUP, LOOP.format("import a_package_that_is_missing", ""))

    *_, error, hint = capsys.readouterr().err.splitlines()
    assert error == "ModuleNotFoundError: No module named 'a_package_that_is_missing'"
    assert hint.startswith("optracker: Install what the script imports")


def test_threads_that_read_values_meanwhile_leave_the_step_whole():
    plots = """
        import threading
        def plot():
            while not done:
                model.weight.detach().cpu().numpy()
        done, threads = [], [threading.Thread(target=plot) for _ in range(3)]
        [thread.start() for thread in threads]
        sys.setswitchinterval(1e-5)
        try:
            for step in range(30):
                model(torch.randn(2, 8, device="cuda")).sum().backward()
                optimizer.step()
        finally:
            done.append(sys.setswitchinterval(0.005))
            [thread.join() for thread in threads]
    """

    trace, plain = traced(SETUP, plots), traced(SETUP, LOOP.format("", ""))

    assert [op.name for op in trace.operations] == [op.name for op in plain.operations]
    assert not trace.notes
