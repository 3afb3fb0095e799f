"""`predict`'s options, and properties that hold for every shape and GPU."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from optracker import OperationTracker, OpTrackerError, Trace, get_device, predict
from optracker.devices import catalogue
from optracker.prediction.pipeline import folded_graphs
from optracker.prediction.timing.hardware import grade
from optracker.trace import Call, Listing, Operation, RunFacts, Step, TensorSpec
from tracing import track

GPUS = st.sampled_from(catalogue())
SIZES = st.one_of(st.integers(0, 9), st.integers(1, 3000))
DTYPES = st.sampled_from(["float32", "float16"])


def step_of(batch, rows, width, dtype):
    """One operator of each family."""

    def t(*shape):
        return TensorSpec(shape, dtype)

    x, image, heads = t(batch * rows, width), t(batch, width, rows, 7), t(batch, 4, rows, 64)
    geometry = ((1, 1), (1, 1), (1, 1), False, (0, 0))
    calls = [
        Call("aten::mm", (x, t(width, width))),
        Call("aten::bmm", (t(batch, rows, width), t(batch, width, rows))),
        Call("aten::convolution", (image, t(32, width, 3, 3), None, *geometry, 1)),
        Call("aten::convolution", (image, t(width, 1, 3, 3), None, *geometry, width)),
        Call("aten::convolution_backward", (image, image, t(width, width, 3, 3))),
        Call("aten::scaled_dot_product_attention", (heads, heads, heads, None, 0.0, True)),
        Call("aten::lstm", (t(rows, batch, width), (t(1, batch, 32),) * 2, None)),
        Call("aten::native_layer_norm", (x, (width,))),
        Call("aten::batch_norm", (image, None, None, None, None, True)),
        Call("aten::_softmax", (x, -1)),
        Call("aten::avg_pool2d", (image, (2, 2))),
        Call("aten::add", (x, t(width))),
        Call("aten::sum", (x, (0,))),
        Call("custom::kernel", (x,)),
    ]
    return Trace((Step(0, tuple(Operation(call, 0, "forward") for call in calls)),))


def times(trace, gpu):
    return [op.run_time_ms for op in predict(trace, gpu).operations]


@given(GPUS, SIZES, SIZES, SIZES, DTYPES)
def test_times_are_finite_and_positive_for_any_shape(gpu, batch, rows, width, dtype):
    prediction = predict(step_of(batch, rows, width, dtype), gpu)
    assert 0 < prediction.low_ms < prediction.run_time_ms < prediction.high_ms < math.inf
    assert all(0 < op.run_time_ms < math.inf for op in prediction.operations)


@given(GPUS, SIZES, SIZES, SIZES, DTYPES, st.lists(st.floats(1, 4), min_size=10, max_size=10))
def test_a_gpu_that_is_better_in_every_figure_is_never_slower(
    gpu, batch, rows, width, dtype, gains
):
    figures = ("sm_count", "clock_mhz", "bandwidth_gb_per_s", "l2_mib", "power_w")
    better = {name: getattr(gpu, name) * gain for name, gain in zip(figures, gains, strict=False)}
    better["sm_count"] = math.ceil(better["sm_count"])
    peaks = zip(gpu.peak_tflops.items(), gains[5:], strict=False)
    faster = replace(gpu, **better, peak_tflops={name: peak * gain for (name, peak), gain in peaks})
    trace = step_of(batch, rows, width, dtype)
    for before, after in zip(times(trace, gpu), times(trace, faster), strict=True):
        assert after <= before * (1 + 1e-9)


@given(GPUS, st.integers(1, 300), SIZES, SIZES, DTYPES)
def test_ten_times_the_batch_is_never_faster(gpu, batch, rows, width, dtype):
    small, large = (times(step_of(size, rows, width, dtype), gpu) for size in (batch, 10 * batch))
    assert all(after >= before * (1 - 1e-9) for before, after in zip(small, large, strict=True))


@given(
    st.lists(st.sampled_from(["aten::mm", "aten::*norm", "*", "custom::*"]), max_size=2),
    st.floats(0, 5),
)
def test_the_blacklist_and_the_threshold_change_no_time(patterns, threshold_ms):
    trace = step_of(8, 128, 256, "float32")
    listing = Listing(metrics_threshold_ms=threshold_ms, blacklist_ops=tuple(patterns))
    plain, filtered = predict(trace, "T4"), predict(replace(trace, listing=listing), "T4")
    assert filtered.run_time_ms == plain.run_time_ms
    assert sum(op.run_time_ms for op in filtered.operations) == pytest.approx(plain.device_time_ms)
    for op in filtered.operations:
        assert bool(op.metrics) == (op.run_time_ms > threshold_ms and op.name != "(blacklisted)")


@pytest.mark.parametrize("gpu", catalogue(), ids=lambda gpu: gpu.name)
def test_large_kernels_stay_between_the_datasheet_and_a_fifth_of_it(gpu):
    boost = 1.1 if grade(gpu) == "geforce" else 1
    for dtype in ("float32", "float16"):
        x = TensorSpec((8192, 8192), dtype)
        calls = Call("aten::mm", (x, x)), Call("aten::relu", (x._replace(shape=(2**29,)),))
        operations = tuple(Operation(call, 0, "forward") for call in calls)
        matmul, relu = predict(Trace((Step(0, operations),)), gpu).operations
        assert 0.2 < matmul.metrics["flops_per_s"] / (gpu.peak_tflops[dtype] * 1e12) < boost
        assert 0.5 < relu.metrics["bytes_per_s"] / (gpu.bandwidth_gb_per_s * 1e9) < 1


def test_several_steps_are_averaged():
    small, large = (step_of(batch, 128, 256, "float32") for batch in (8, 64))
    both = predict(Trace(small.records + large.records), "L4")
    apart = [predict(trace, "L4").run_time_ms for trace in (small, large)]
    assert both.run_time_ms == pytest.approx(sum(apart) / 2)


def test_the_range_is_wider_without_timings_and_with_unmodelled_work():
    def width(trace, gpu):
        prediction = predict(trace, gpu)
        return prediction.high_ms / prediction.low_ms

    x = TensorSpec((8192, 8192), "float32")
    known, unknown = (
        Trace((Step(0, (Operation(Call(name, (x, x)), 0, "forward"),)),))
        for name in ("aten::mm", "custom::kernel")
    )
    assert width(known, "H100") < width(known, "A10G") < width(unknown, "A10G")


def test_a_cpus_times_never_reach_a_prediction():
    model = nn.Linear(64, 64)
    first, second = (track(model, torch.randn(8, 64)) for _ in range(2))
    assert first.run_time_ms != second.run_time_ms
    assert predict(first, "T4").run_time_ms == predict(second, "T4").run_time_ms


def test_recorded_bf16_is_predicted_as_fp16_on_a_gpu_without_it():
    trace = track(nn.Linear(64, 64).bfloat16(), torch.randn(8, 64).bfloat16())
    prediction = predict(trace, "T4")
    assert prediction.options.precision == "16-true"
    assert "T4 has no bf16" in prediction.notes[0]


@pytest.mark.parametrize(
    ("gpu", "options", "message"),
    [
        ("T4", {"precision": "bf16-mixed"}, "T4 has no bf16. Use precision=16-mixed"),
        ("T4", {"tf32": True}, "T4 has no TF32"),
        ("V100", {"attention": "flash"}, "has no flash attention. It has efficient, math"),
        ("A100", {"attention": "flash", "torch_version": "1.13"}, "under torch 1.13"),
        ("A100", {"precision": "bf16-mix"}, "Did you mean bf16-mixed"),
        ("A100", {"tf32": "often"}, "expected true or false"),
        ("A100", {"torch_version": 2.1}, "may be 2.1 or 2.10"),
        ("A100", {"gpus": 0}, "gpus.*a whole number from 1"),
        ("A100", {"gpus": 1, "nodes": 2}, "cannot fill"),
        ("A100", {"strategy": "zero"}, "The choices are ddp, zero1"),
    ],
)
def test_a_wrong_option_names_its_cause(gpu, options, message):
    with pytest.raises(OpTrackerError, match=message):
        predict(step_of(1, 1, 1, "float32"), get_device(gpu), **options)


def test_a_prediction_can_be_sent_to_another_process():
    prediction = predict(track(nn.Linear(8, 8), torch.randn(4, 8)), "T4")
    copy = pickle.loads(pickle.dumps(prediction))
    assert (repr(copy), copy.operations) == (repr(prediction), prediction.operations)


def test_a_wait_for_data_does_not_hide_the_hosts_uncertainty():
    trace = step_of(1, 1, 1, "float32")
    alone = predict(trace, "H100")
    waiting = predict(replace(trace, facts=RunFacts(data_wait_ms=alone.run_time_ms / 2)), "H100")
    assert waiting.bound_by == "host"
    assert waiting.high_ms - waiting.low_ms > 0.9 * (alone.high_ms - alone.low_ms)


def repeated(call):
    return Trace((Step(0, tuple(Operation(call, 0, "forward") for _ in range(200))),))


def test_the_range_reaches_a_slower_host_before_the_gpu_waits_for_this_one():
    def of_size(elements):
        return predict(repeated(Call("aten::relu", (TensorSpec((elements,), "float32"),))), "H200")

    steps = map(of_size, range(2**20, 2**26, 2**20))
    busy = next(step for step in steps if step.device_time_ms > step.host_time_ms)
    assert busy.run_time_ms == pytest.approx(busy.device_time_ms, rel=0.01)
    assert busy.high_ms > 1.4 * busy.host_time_ms
    assert busy.low_ms > busy.run_time_ms / 1.2
    assert (far := of_size(2**28)).high_ms < 1.2 * far.run_time_ms


def test_the_range_is_wider_for_grouped_convolutions():
    def width(groups):
        image, filters = (64, 256, 56, 56), (256, 256 // groups, 3, 3)
        tensors = (TensorSpec(shape, "float32") for shape in (image, filters))
        arguments = (*tensors, None, (1, 1), (1, 1), (1, 1), False, (0, 0), groups)
        step = predict(repeated(Call("aten::convolution", arguments)), "H200", tf32=False)
        return step.high_ms / step.low_ms

    assert min(width(32), width(256)) > 1.5 * width(1)


def test_equal_steps_share_a_graph_and_keep_their_own_rows():
    model, tracker = nn.Linear(8, 8), OperationTracker()
    for rows in (4, 4, 4, 400):
        model.zero_grad()
        x = torch.ones(rows, 8)
        with tracker.track():
            model(x).sum().backward()
    trace = tracker.get_tracked_trace()
    linears = [op for op in predict(trace, "T4").operations if op.name == "aten::linear"]
    assert [(op.step, op.flops) for op in linears] == [(0, 512), (1, 512), (2, 512), (3, 51200)]
    graphs = folded_graphs(trace)
    assert [graphs.index(graph) for graph in graphs] == [0, 0, 0, 3]
