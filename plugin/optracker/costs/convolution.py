"""Convolutions of any rank: dense, grouped, depthwise and transposed."""

import math
from itertools import compress

from optracker.costs.arguments import (
    has_tensor,
    integer,
    integers,
    is_channels_last,
    is_dense,
    per_dimension,
    tensor,
    window_positions,
)
from optracker.costs.registry import rule
from optracker.costs.work import Convolution, Work, streaming
from optracker.trace import Call, TensorSpec, dtype_bytes

_TRANSPOSED = {"forward": "input_grad", "input_grad": "forward", "weight_grad": "weight_grad"}


def convolve(shape: Convolution, dtype: str) -> Work:
    weights = shape.groups * shape.in_channels * shape.out_channels * shape.taps
    # A strided 1x1 convolution skips pixels, but its input gradient fills them all.
    skips = shape.direction != "input_grad"
    in_pixels = min(shape.in_pixels, shape.out_pixels * shape.taps) if skips else shape.in_pixels
    inputs = shape.groups * shape.in_channels * in_pixels
    outputs = shape.groups * shape.out_channels * shape.out_pixels
    moved_bytes = (inputs + weights + outputs) * dtype_bytes(dtype)
    kind = "depthwise" if shape.in_channels == 1 and shape.groups > 1 else "convolution"
    return Work(kind, dtype, 2 * weights * shape.out_pixels, moved_bytes, outputs, shape)


def _passes(
    directions: list[str],
    x: TensorSpec,
    weight: TensorSpec,
    output_shape: tuple[int, ...],
    transposed: bool,
) -> list[Work]:
    """A transposed convolution is the input gradient of a plain one from its output."""
    wide, narrow = (output_shape, x.shape) if transposed else (x.shape, output_shape)
    groups = wide[1] // weight.shape[1]
    shape = Convolution(
        direction="forward",
        groups=groups,
        in_channels=weight.shape[1],
        out_channels=weight.shape[0] // groups,
        in_pixels=wide[0] * math.prod(wide[2:]),
        out_pixels=narrow[0] * math.prod(narrow[2:]),
        taps=math.prod(weight.shape[2:]),
        channels_last=is_channels_last(x) or is_channels_last(weight),
        aligned=math.prod(wide[2:]) * dtype_bytes(x.dtype) % 16 == 0,
        dimensions=len(weight.shape) - 2,
    )
    works = [
        convolve(shape._replace(direction=_TRANSPOSED[d] if transposed else d), x.dtype)
        for d in directions
    ]
    return _made_contiguous(x, shape.channels_last) + works


def _made_contiguous(x: TensorSpec, channels_last: bool) -> list[Work]:
    if channels_last != is_channels_last(x) and math.prod(x.shape[2:]) > 1 and x.shape[1] > 1:
        return [streaming("transpose", x.numel, x.dtype, passes=2)]
    return [] if is_dense(x) else [streaming("strided", x.numel, x.dtype, passes=2)]


@rule("convolution _convolution")
def convolution(call: Call) -> list[Work]:
    x, weight = tensor(call, 0), tensor(call, 1)
    window = weight.shape[2:]
    rank = len(window)
    transposed = bool(integer(call, 6, 0))
    geometry = zip(
        x.shape[2:],
        window,
        per_dimension(call, 3, rank, 1),
        per_dimension(call, 4, rank, window[0] // 2),
        per_dimension(call, 5, rank, 1),
        strict=True,
    )
    if transposed:
        extra = per_dimension(call, 7, rank, 0)
        sizes = [
            max((size - 1) * stride - 2 * padding + dilation * (taps - 1) + more + 1, 0)
            for (size, taps, stride, padding, dilation), more in zip(geometry, extra, strict=True)
        ]
        channels = weight.shape[1] * max(integer(call, 8, 1), 1)
    else:
        sizes, channels = [window_positions(*dimension) for dimension in geometry], weight.shape[0]
    output_shape = (x.shape[0], channels, *sizes)
    works = _passes(["forward"], x, weight, output_shape, transposed)
    if has_tensor(call, 2):  # cuDNN leaves the bias to a kernel of its own
        works.append(streaming("strided", math.prod(output_shape), x.dtype, passes=2))
    return works


@rule("convolution_backward")
def convolution_backward(call: Call) -> list[Work]:
    grad, x, weight = tensor(call, 0), tensor(call, 1), tensor(call, 2)
    for_input, for_weight, for_bias = integers(call, 10) or (True, True, False)
    directions = list(compress(("input_grad", "weight_grad"), (for_input, for_weight)))
    works = _made_contiguous(grad, is_channels_last(x) or is_channels_last(weight))
    works += _passes(directions, x, weight, grad.shape, bool(integer(call, 7, 0)))
    if for_bias:
        works.append(streaming("reduction", grad.numel, grad.dtype, passes=1))
    return works


@rule("cudnn_convolution_backward")
def convolution_backward_of_torch_1(call: Call) -> list[Work]:
    x, grad, weight = tensor(call, 0), tensor(call, 1), tensor(call, 2)
    nested = " ".join(child.name for child in call.walk())
    directions = [f"{part}_grad" for part in ("input", "weight") if f"backward_{part}" in nested]
    return _passes(directions or ["input_grad", "weight_grad"], x, weight, grad.shape, False)
