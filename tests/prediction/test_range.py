"""Each case in which a prediction is not to be trusted shows in its own range and notes."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from optracker import Trace, get_device, predict
from optracker.devices import Calibration, Timing
from optracker.trace import Call, Operation, RunFacts, Step, TensorSpec
from tracing import Function, track


def step_of(name, *inputs, repeats=4, **fields):
    operations = [Operation(Call(name, inputs), 0, "forward", **fields) for _ in range(repeats)]
    return Trace((Step(0, tuple(operations)),), facts=RunFacts(origin="dry", data_wait_ms=0))


def matmuls(dtype, side=8192, **options):
    return step_of("aten::mm", *[TensorSpec((side, side), dtype)] * 2, **options)


def convolutions(rank):
    x = TensorSpec((8, 256, *[{2: 256, 3: 40}[rank]] * rank), "float16")
    ones = (1,) * rank
    geometry = (ones, ones, ones, False, (0,) * rank, 1)
    return step_of(
        "aten::convolution", x, TensorSpec((256, 256, *[3] * rank), "float16"), None, *geometry
    )


def lstm():
    x, state = TensorSpec((8, 8192, 8), "float16"), TensorSpec((1, 8192, 4096), "float16")
    return step_of("aten::lstm", x, (state, state), None)


def width(prediction):
    return prediction.high_ms / prediction.low_ms


def with_host(layer_launch_us, *timings):
    return Calibration(timings, layer_launch_us, {})


@pytest.mark.parametrize(
    ("trace", "gpu", "named"),
    [
        (matmuls("float16"), "T4", "16-bit matmuls"),
        (matmuls("bfloat16"), "L4", "16-bit matmuls"),
        (matmuls("bfloat16"), "A10", "16-bit matmuls"),
        (matmuls("bfloat16"), "MI300X", "16-bit matmuls"),
        (matmuls("float64"), "H100", "fp64 matmuls"),
        (step_of("aten::_int_mm", *[TensorSpec((16384, 16384), "int8")] * 2), "H100", "int8"),
        (convolutions(3), "H100", "3-D convolutions"),
        (lstm(), "H100", "RNNs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kernels_with_few_timings_widen_the_range_and_are_named(trace, gpu, named):
    usual, thin = predict(matmuls("bfloat16"), "H100"), predict(trace, gpu)

    assert width(thin) > 1.3 * width(usual)
    assert any(f"few timings of {named}" in note for note in thin.notes)


@pytest.mark.parametrize("trace", [matmuls("float16"), matmuls("float32"), convolutions(2)])
@pytest.mark.parametrize("gpu", ["H100", "A100", "RTX-4090"])
def test_kernels_with_many_timings_get_a_narrow_range_and_no_note(trace, gpu):
    prediction = predict(trace, gpu)

    assert not any("few timings" in note for note in prediction.notes)
    assert width(prediction) < 1.6


def test_a_calibration_is_evidence_for_the_kernels_that_it_timed():
    sizes = {"batch": 1, "m": 8192, "n": 8192, "k": 8192}
    timed = replace(
        get_device("T4"), calibration=with_host(0, Timing("matmul", "float16", sizes, 35))
    )

    products, others = predict(matmuls("float16"), timed), predict(convolutions(2), timed)

    assert width(products) < 1.3 < 1.6 < width(others)
    assert not products.notes


def test_a_step_that_waits_for_an_unknown_host_reaches_a_fast_desktop_and_says_so():
    trace = matmuls("bfloat16", side=64, repeats=500)
    unknown = predict(trace, "H100")
    known = predict(trace, replace(get_device("H100"), calibration=with_host(200)))

    assert unknown.low_ms < 0.57 * unknown.run_time_ms < unknown.high_ms / 2.5
    assert any("optracker calibrate" in note for note in unknown.notes)
    assert width(known) < 0.6 * width(unknown)
    assert not known.notes


def test_a_step_without_a_loader_says_that_it_is_taken_to_be_fed():
    trace = replace(matmuls("bfloat16"), facts=RunFacts(origin="dry"))

    assert "always fed" in predict(trace, "H100").notes[0]
    assert not predict(trace, "H100", data_wait_ms=0).notes


def test_lines_of_python_cost_the_host_until_they_are_a_stretch_that_is_measured():
    thin, thick, loop, longer = (
        predict(matmuls("bfloat16", side=64, repeats=500, python_lines=lines), "H100").run_time_ms
        for lines in (0, 100, 10**4, 10**6)
    )

    assert 0.2e-3 < (thick - thin) / (500 * 100) < 1e-3
    assert loop == longer


def test_the_lines_between_two_operators_are_counted():
    def forward(x, rounds):
        y = x.relu()
        for _ in range(rounds):
            rounds += 1
        return y.tanh()

    def lines_before_tanh(rounds):
        trace = track(Function(lambda x: forward(x, rounds)), torch.ones(2, requires_grad=True))
        return next(op for op in trace.operations if op.name == "aten::tanh").python_lines

    assert lines_before_tanh(0) == 2
    assert lines_before_tanh(50) == 2 + 2 * 50


def test_autocast_over_a_models_own_functions_is_in_doubt():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x @ x

        @staticmethod
        def backward(_, gradient):
            return gradient

    x = torch.ones(4, 4, requires_grad=True)
    own, plain = (
        predict(track(model, x), "H100", precision="bf16-mixed")
        for model in (Function(Product.apply), nn.Linear(4, 4))
    )

    assert width(own) > width(plain)
    assert [any("without autocast" in note for note in p.notes) for p in (own, plain)] == [
        True,
        False,
    ]
