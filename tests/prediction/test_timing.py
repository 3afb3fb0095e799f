"""The time model with its shipped coefficients, against datasheets and published timings."""

import json
from statistics import fmean

import pytest

from fitting import own_kernels
from optracker import get_device
from optracker.costs import Work
from optracker.costs.attention import attend
from optracker.costs.convolution import convolve
from optracker.costs.matmul import gemm
from optracker.costs.work import Attention, Convolution, Matmul, streaming
from optracker.devices.builtin import catalogue
from optracker.prediction.timing import coefficients
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.factors import STREAMING
from optracker.prediction.timing.hardware import SHARED_HEADS, attention_refusal
from optracker.prediction.timing.host import Launch, time_host
from optracker.prediction.timing.kernels import time_kernel
from optracker.prediction.timing.terms import target_of

LARGE = Matmul(1, 8192, 8192, 8192)


def on(gpu, torch_version=None):
    return target_of(get_device(gpu), torch_version)


def ms(work, gpu="H100"):
    return time_kernel(work, on(gpu), coefficients.current()).ms


@pytest.mark.parametrize(
    "key",
    ["lanch floor", "issue @ hoper", "tensor power @ H100-SXM", "host launch @ hopper", "softmax"],
)
def test_a_coefficient_that_no_factor_would_read_is_refused(key):
    with pytest.raises(ValueError, match=key):
        Coefficients({key: 1.1})


def test_a_file_that_lacks_a_factor_is_refused(tmp_path):
    stored = json.loads(coefficients.PATH.read_text())
    del stored["factors"]["tensor power"]
    (tmp_path / "some.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="lacks tensor power"):
        coefficients.load(tmp_path / "some.json")


def test_a_kernel_of_an_undeclared_kind_is_refused():
    with pytest.raises(KeyError, match="sofmax"):
        ms(streaming("sofmax", 1e6, "float32", 2))


def test_a_factors_scopes_multiply_and_leave_other_gpus_alone():
    product = gemm(LARGE, "bfloat16")
    slow = Coefficients({"tensor power": 10})
    slower = Coefficients(
        {"tensor power": 20, "tensor power @ hopper": 3, "tensor power @ hopper at 700 W": 5}
    )
    for gpu, expected in (("A100", 2), ("H100-PCIe", 6), ("H200", 30)):
        before, after = (time_kernel(product, on(gpu), c).ms for c in (slow, slower))
        assert after / before == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("device", catalogue(), ids=lambda device: device.name)
def test_no_gpu_is_far_from_its_datasheet(device):
    add = streaming("elementwise", 2**30, "float32", 3)
    assert 0.6 < add.moved_bytes / ms(add, device) / 1e6 / device.bandwidth_gb_per_s <= 1
    most = 1.2 if on(device).grade == "geforce" else 1.02  # it runs above its rated clock
    for name, peak in device.peak_tflops.items():
        work = gemm(LARGE, "float8_e4m3fn" if name == "float8" else name)
        assert 0.25 < work.flops / ms(work, device) / 1e9 / peak < most, name


@pytest.mark.parametrize("gpu", ["H100", "B200", "L40S"])
@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "int8"])
def test_a_product_of_bytes_is_nearly_twice_as_fast_as_one_of_halves(gpu, dtype):
    assert 1.5 < ms(gemm(LARGE, "bfloat16"), gpu) / ms(gemm(LARGE, dtype), gpu) < 2.2


def test_a_copy_from_the_host_takes_what_its_link_allows():
    pinned, pageable = (Work(kind, "float32", 0, 1e9) for kind in ("transfer", "transfer_pageable"))
    for gpu, gb_per_s in (("V100", 16), ("A100", 32), ("H100", 64)):  # 16 lanes of PCIe 3, 4, 5
        assert 0.7 < 1e3 / ms(pinned, gpu) / gb_per_s < 0.9
        assert ms(pageable, gpu) > ms(pinned, gpu)


def test_a_graphed_launch_is_nearly_free():
    works = (streaming("fused", 1e3, "float32", 2),)
    eager, compiled, graphed = (
        time_host(Launch(works, dispatch), on("H100"), coefficients.current())
        for dispatch in ("operator", "compiled", "graphed")
    )
    assert min(eager, compiled) > 10 * graphed


def test_no_kind_of_kernel_beats_the_memorys_bandwidth():
    for kind in STREAMING.keys() - {kind for kind in STREAMING if "1x1" in kind} - {"batch_norm"}:
        assert ms(streaming(kind, 2**30, "bfloat16", 2)) > 0.95 * 2**32 / 3350e6, kind


HEADS = Attention(False, 32, 32, 512, 512, 64, False, False, False)


@pytest.mark.parametrize(
    ("backend", "change", "before_2_14", "since"),
    [
        ("efficient", {"kv_heads": 8}, SHARED_HEADS, None),
        ("flash", {"kv_heads": 8}, None, None),
        ("flash", {"rank": 3}, "dimension", None),
        ("efficient", {"rank": 5}, "dimension", "dimension"),
        ("efficient", {"head_dim": 20}, "16 bytes", "16 bytes"),
        ("flash", {"head_dim": 20}, None, None),
        ("flash", {"causal": True, "keys": 1024}, "causal", "causal"),
    ],
)
def test_attentions_refusals_follow_the_version_of_torch(backend, change, before_2_14, since):
    for version, expected in (((2, 13), before_2_14), ((2, 14), since), (None, since)):
        refusal = attention_refusal(backend, HEADS._replace(**change), "bfloat16", version)
        assert refusal is None if expected is None else expected in refusal


def test_cudnn_attention_takes_its_published_time():
    """NVIDIA's figures for an H200: 64 causal heads of 128 over 8,192 tokens."""
    shape = Attention(False, 64, 8, 8192, 8192, 128, True, False, False, "cudnn")
    for backward, measured_ms in ((False, 1.708), (True, 5.083)):
        work = attend(shape._replace(backward=backward), "bfloat16")
        assert ms(work, "H200") == pytest.approx(measured_ms, rel=0.15)


def test_the_shipped_factors_still_describe_the_kernels_that_they_were_fitted_on():
    """It fails if they are erased, or if the model changes and is not refitted."""
    timed = list(own_kernels.read())
    errors = [
        abs(
            sum(n * ms(work, "H200") for work, n in each.stretches[0].kernels.items()) / each.ms - 1
        )
        for each in timed
    ]
    assert fmean(errors, [each.weight for each in timed]) < 0.17


def test_an_fp32_depthwise_gradient_is_slow_only_when_channels_last():
    """ConvNeXt-B's third stage at batch 64 took 1.93 ms on an H200."""
    shape = Convolution("weight_grad", 512, 1, 1, 12544, 12544, 49, channels_last=True)
    assert ms(convolve(shape, "float32"), "H200") == pytest.approx(1.93, rel=0.25)
    assert ms(convolve(shape, "bfloat16"), "H200") < 0.2
    assert ms(convolve(shape._replace(channels_last=False), "float32"), "H200") < 0.6
