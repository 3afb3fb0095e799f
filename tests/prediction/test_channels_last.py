"""The what-if `channels_last`, against dry runs of the same model in the other format."""

from dataclasses import replace
from functools import cache
from itertools import permutations, product

import pytest
import torch
from torch import nn
from torch.nn import functional

from dry_models import Apply, dry
from optracker import diagnose, plan, predict
from optracker.prediction.passes.strides import can_view
from optracker.trace import TensorSpec

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")


class Block(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.Sequential(*layers)

    def forward(self, x):
        return self.function(x, self.layers)


def residual():
    layers = nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(inplace=True)
    return Block(lambda x, layers: (x + layers(x)).relu(), *layers)


def permuting(x, layers):
    return x + layers[1:](layers[0](x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def skipping(x, layers):
    larger = functional.interpolate(functional.max_pool2d(x, 2), scale_factor=2)
    return layers(torch.cat([x, larger], 1))


BODIES = {
    "residual": lambda: [residual() for _ in range(4)] + [nn.AdaptiveAvgPool2d(1)],
    "permuting": lambda: [
        Block(permuting, nn.Conv2d(64, 64, 7, 1, 3, groups=64), nn.LayerNorm(64), nn.Linear(64, 64))
    ],
    "flattening": lambda: [Block(skipping, nn.Conv2d(128, 64, 3)), nn.Flatten(), nn.Dropout()],
    "viewing": lambda: [residual(), Apply(lambda x: x.view(len(x), -1))],
}


@cache
def traced(body, channels_last=False):
    def make():
        net = nn.Sequential(nn.Conv2d(3, 64, 3, padding=1), *BODIES[body]())
        return net.to(memory_format=torch.channels_last) if channels_last else net

    return dry(make, 256, 3, 56, 56)


def found(trace, **what_ifs):
    return [each for each in diagnose(trace, "H100", **what_ifs) if each.kind == "channels_last"]


@pytest.mark.parametrize("body", ["residual", "permuting", "flattening"])
def test_each_format_is_predicted_from_the_other(body):
    for wanted, precision in product((True, False), ("32-true", "bf16-mixed")):
        changed = predict(
            traced(body, not wanted), "H100", precision=precision, channels_last=wanted
        )
        real = predict(traced(body, wanted), "H100", precision=precision)
        assert real.options.channels_last is wanted
        assert changed.run_time_ms == pytest.approx(real.run_time_ms, rel=0.03)
        assert changed.peak_memory_bytes == pytest.approx(real.peak_memory_bytes, rel=0.03)


def test_a_trace_without_dataflow_goes_by_shapes():
    def without_dataflow(trace):
        (step,) = trace.records
        bare = (replace(op, reads=(), writes=(), nested_reads=()) for op in step.operations)
        return replace(trace, records=(replace(step, operations=tuple(bare), storages=()),))

    first, last = (without_dataflow(traced("residual", each)) for each in (False, True))
    changed = predict(first, "H100", channels_last=True)
    assert changed.run_time_ms == pytest.approx(predict(last, "H100").run_time_ms, rel=0.05)
    assert found(first)
    assert found(without_dataflow(traced("viewing"))) == []


def test_it_is_advised_with_its_twins_saving():
    mistake, twin = traced("residual"), traced("residual", True)
    (finding,) = found(mistake)
    saved_ms = predict(mistake, "H100").run_time_ms - predict(twin, "H100").run_time_ms
    assert finding.saved_ms == pytest.approx(saved_ms, rel=0.05)
    assert "torch.channels_last)" in finding.message
    assert found(twin) == []


def test_it_is_not_advised_where_it_loses_or_would_fail():
    slower, faster = (predict(traced("permuting", each), "H100") for each in (True, False))
    assert slower.run_time_ms > faster.run_time_ms
    assert found(traced("permuting")) == []
    assert found(traced("residual"), gpus=2, strategy="fsdp") == []
    assert found(traced("viewing")) == []
    notes = predict(traced("viewing"), "H100", channels_last=True).notes
    assert any(f".view at {__file__}" in note for note in notes)


def test_a_plan_takes_it_and_says_how_to_get_it():
    fixed = {"gpus": 1, "batch_size": 256, "compile": False, "checkpointing": "none"}
    best = plan(traced("residual"), ["H100"], channels_last=True, **fixed)[0]
    assert best.prediction.options.channels_last is True
    assert "memory_format=torch.channels_last" in best.code


def test_the_rule_for_views_is_torchs():
    shapes = [(120,), (2, 60), (2, 3, 20), (6, 20), (2, 12, 5), (24, 5), (2, 3, 2, 2, 5), (4, 30)]
    for order, shape in product(permutations(range(4)), shapes):
        x = torch.empty([(2, 3, 4, 5)[at] for at in order]).permute(*map(order.index, range(4)))
        is_view = x.reshape(shape).data_ptr() == x.data_ptr()
        assert can_view(TensorSpec(tuple(x.shape), "float32", x.stride()), shape) == is_view
