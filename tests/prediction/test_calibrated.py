import csv
import gzip
import random
from collections import defaultdict
from dataclasses import replace
from statistics import fmean, median

import pytest

from optracker import OpTrackerError, Trace, get_device, predict
from optracker.devices import Calibration, Timing
from optracker.prediction.timing import coefficients
from optracker.prediction.timing.coefficients import Coefficients
from optracker.trace import Call, Operation, Step, TensorSpec

A100 = get_device("A100")


def step(name, *shapes, dtype="float32", more=()):
    call = Call(f"aten::{name}", (*(TensorSpec(shape, dtype) for shape in shapes), *more))
    return Trace((Step(0, (Operation(call, 0, "forward"),)),))


def matmul(batch, m, n, k, dtype="float32"):
    return step("bmm", (batch, m, k), (batch, k, n), dtype=dtype)


def device_ms(trace, device):
    return predict(trace, device, tf32=False).device_time_ms


def calibrated(device, timings, layer_launch_us=None):
    return replace(device, calibration=Calibration(tuple(timings), layer_launch_us, {}))


def slower_matmul(times, dtype, side=2048):
    ms = times * device_ms(matmul(1, side, side, side, dtype), A100)
    return Timing("matmul", dtype, {"batch": 1, "m": side, "n": side, "k": side}, ms)


def change(trace, device):
    return device_ms(trace, device) / device_ms(trace, A100)


def test_a_timing_corrects_its_family_and_format_only():
    device = calibrated(A100, [slower_matmul(2, "float16")])
    assert change(matmul(4, 512, 768, 1024, "float16"), device) == pytest.approx(2)
    assert change(matmul(4, 512, 768, 1024, "bfloat16"), device) == pytest.approx(2)
    assert change(matmul(4, 512, 768, 1024), device) == 1
    assert change(step("relu", (4096, 4096), dtype="float16"), device) == 1


def test_memory_bound_kernels_without_a_timing_follow_the_addition():
    shape = (8192, 8192)
    ms = 3 * device_ms(step("add", shape, shape), A100)
    device = calibrated(A100, [Timing("add", "float32", {"rows": 8192, "length": 8192}, ms)])
    assert change(step("_softmax", shape, more=(-1,)), device) == pytest.approx(3)


def test_one_disturbed_timing_changes_nothing():
    timings = [slower_matmul(t, "float32", side) for t, side in ((2, 512), (50, 1024), (2, 2048))]
    assert change(matmul(1, 640, 640, 640), calibrated(A100, timings)) == pytest.approx(2)


def test_timings_hold_when_the_model_is_refitted():
    timing = slower_matmul(2, "float32")
    with coefficients.using(Coefficients({"launch floor": 100, "fp32 power": 9})):
        ms = device_ms(matmul(1, 2048, 2048, 2048), calibrated(A100, [timing]))
    assert ms == pytest.approx(timing.ms)


def test_the_hosts_time_follows_the_measured_launch_cost():
    trace = matmul(1, 8, 8, 8)
    fast, slow = (predict(trace, calibrated(A100, [], us)) for us in (50, 200))
    assert slow.host_time_ms == pytest.approx(4 * fast.host_time_ms)
    assert slow.device_time_ms == fast.device_time_ms


def test_an_operator_of_a_later_release_is_passed_over_and_wrong_sizes_are_named():
    trace = matmul(1, 64, 64, 64)
    assert change(trace, calibrated(A100, [Timing("fft", "float32", {"n": 8}, 1)])) == 1
    with pytest.raises(OpTrackerError, match=r"timing of matmul whose sizes .*'m': 8"):
        predict(trace, calibrated(A100, [Timing("matmul", "float32", {"m": 8}, 1)]))


def published(measurements):
    """The rows of each operator on each GPU that are long enough to hide their launch."""
    groups = defaultdict(list)
    for table, column in (("gemm", "ms"), ("memory_bound", "forward_ms")):
        with gzip.open(measurements / "ops" / f"{table}.csv.gz", "rt") as file:
            header, *lines = file
        for row in csv.DictReader([header, *lines[::5]]):
            if float(row[column]) > 0.3 and (timing := as_timing(row, float(row[column]))):
                groups[row["gpu"], timing.operator, timing.dtype].append(timing)
    return {key: timings for key, timings in groups.items() if len(timings) >= 37}


def as_timing(row, ms):
    dtype = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}[row["dtype"]]
    if row["op"] in ("add", "softmax", "layer_norm"):
        return Timing(row["op"], dtype, {"rows": int(row["rows"]), "length": int(row["cols"])}, ms)
    if "k" in row and min(int(row[size]) for size in "mnk") >= 256:
        return Timing("matmul", dtype, {size: int(row[size]) for size in ("batch", *"mnk")}, ms)
    return None


def median_error(timings, device):
    errors = []
    for operator, dtype, sizes, ms in timings:
        shape = tuple(sizes.values())
        if operator == "matmul":
            trace = matmul(*shape, dtype)
        else:
            name = {"softmax": "_softmax", "layer_norm": "native_layer_norm"}.get(operator, "add")
            trace = step(name, *[shape] * (2 if name == "add" else 1), dtype=dtype)
        errors.append(abs(device_ms(trace, device) / ms - 1))
    return median(errors)


def test_seven_published_timings_cut_the_error_on_thirty_others(measurements):
    errors = defaultdict(list)
    with coefficients.using(Coefficients()):  # the shipped ones have seen these rows
        for (gpu, *_), timings in published(measurements).items():
            sample = random.Random(0).sample(timings, 37)
            for sheet, device in (("own", get_device(gpu)), ("an A100's", A100)):
                errors[sheet].append(median_error(sample[7:], device))
                errors[sheet, "timed"].append(
                    median_error(sample[7:], calibrated(device, sample[:7]))
                )
    mean = {key: fmean(values) for key, values in errors.items()}
    print(mean)  # docs/devices.md quotes these
    assert len(errors["own"]) > 25
    assert mean["own", "timed"] < 0.9 * mean["own"]
    assert mean["an A100's", "timed"] < 0.4 * mean["an A100's"]
