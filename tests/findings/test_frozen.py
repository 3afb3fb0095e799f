"""A frozen part's saving is that of a twin that is handed its outputs."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

from dry_models import Lit, dry, live
from optracker import diagnose, predict

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


def found(trace, **what_ifs):
    return [each for each in diagnose(trace, "A100", **what_ifs) if each.kind == "frozen_outputs"]


def mlp(depth=4, between=nn.ReLU, width=2048):
    block = lambda: nn.Sequential(nn.Linear(width, width), between())  # noqa: E731
    return nn.Sequential(*(block() for _ in range(depth)))


def with_head(backbone, width=2048):
    return nn.ModuleDict({"backbone": backbone, "head": mlp(1, width=width)})


def frozen(**options):
    return with_head(mlp(**options).requires_grad_(False), options.get("width", 2048))


def plainly(net, x):
    return net.head(net.backbone(x)).mean()


def without_gradients(net, x):
    with torch.no_grad():
        features = net.backbone(x)
    return net.head(features + torch.randn_like(features)).mean()


@cache
def traced(make=frozen, loss=plainly):
    return dry(make, 4096, 2048, loss=loss)


@pytest.mark.parametrize(
    ("make", "loss"), [(frozen, plainly), (lambda: with_head(mlp(6)), without_gradients)]
)
def test_a_frozen_backbone(make, loss):
    mistake, twin = traced(make, loss), traced(lambda: with_head(nn.Identity()), loss)
    (finding,) = found(mistake)
    saved_ms = predict(mistake, "A100").run_time_ms - predict(twin, "A100").run_time_ms
    assert finding.saved_ms == pytest.approx(saved_ms, rel=0.1)
    assert finding.module == "net.backbone"
    assert finding.source in {f"{__file__}:{line}" for *_, line in loss.__code__.co_lines()}
    assert "unaugmented" in finding.message
    assert found(twin) == []


def test_the_lower_layers_of_one_stack():
    def make():
        net = mlp(8)
        net[:5].requires_grad_(False)
        return net

    (finding,) = found(dry(make, 4096, 2048))
    assert "from net.0 to net.4" in finding.message


def averaging(update):
    def loss(net, x):
        with torch.no_grad():
            target = net.backbone(x)
            for teacher, student in zip(
                net.backbone.parameters(), net.head.parameters(), strict=True
            ):
                update(teacher, student)
        return (net.head(x) - target).square().mean()

    return traced(lambda: frozen(depth=1), loss)


def swap(teacher, student):
    teacher.data = teacher.data * 0.99 + student.data * 0.01


def test_a_teacher_is_cached_only_if_it_never_changes():
    assert found(averaging(lambda *_: None))
    assert found(averaging(lambda teacher, student: teacher.lerp_(student, 0.01))) == []
    assert found(averaging(swap)) == []


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda: frozen(between=nn.Dropout), plainly),
        (lambda: frozen(between=lambda: nn.BatchNorm1d(2048)), plainly),
        (frozen, lambda net, x: plainly(net, x + torch.randn_like(x))),
        (frozen, lambda net, x: net.backbone(net.head(x)).mean()),
    ],
    ids=["dropout", "batch statistics", "noisy input", "gradient through it"],
)
def test_outputs_that_differ_between_epochs(make, loss):
    assert found(traced(make, loss)) == []


def test_a_live_run_needs_a_second_epoch():
    make = lambda: Lit(frozen(width=256, depth=8), plainly)  # noqa: E731
    trace = live(make, lambda: torch.randn(4, 256), max_epochs=2)
    assert found(trace, data_wait_ms=0)
    once = replace(trace.facts, arguments={"max_epochs": 1})
    assert found(replace(trace, facts=once), data_wait_ms=0) == []
