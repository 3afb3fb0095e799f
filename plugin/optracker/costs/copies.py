"""Operators that move or fill memory and compute nothing."""

import math

from optracker.costs.arguments import (
    argument,
    dimension_order,
    integer,
    integers,
    is_dense,
    number,
    read_bytes,
    scalar_type,
    sized,
    tensor,
    tensor_list,
    widest,
)
from optracker.costs.elementwise import access_kind
from optracker.costs.registry import rule
from optracker.costs.work import Work, streaming
from optracker.trace import Call, TensorSpec, dtype_bytes

_ROW_MAJOR, _CHANNELS_LAST = 0, (2, 3)  # torch's memory formats


def copy(source: TensorSpec, target: TensorSpec) -> Work:
    if source.device and target.device and source.device != target.device:
        return Work("transfer", target.dtype, 0, target.size_bytes)
    moved_bytes = read_bytes(source) + target.size_bytes
    kind = access_kind([target, source])
    if kind == "cast" and source.dtype == "float32" and target.dtype in ("float16", "bfloat16"):
        kind = "downcast"  # the one conversion that has a vectorized kernel
    return Work(kind, target.dtype, 0, moved_bytes, target.numel)


def laid_out(x: TensorSpec, memory_format: object = None) -> TensorSpec:
    """A dense tensor like `x`, in the given format or else in its order of dimensions."""
    rank = len(x.shape)
    if memory_format == _ROW_MAJOR or (memory_format not in _CHANNELS_LAST and not is_dense(x)):
        order = dimension_order(x._replace(strides=None) if memory_format == _ROW_MAJOR else x)
    elif memory_format in _CHANNELS_LAST and rank > 2:
        order = (1, *range(rank - 1, 1, -1), 0)
    else:
        return x
    strides, stride = [1] * rank, 1
    for dimension in order:
        strides[dimension] = stride
        stride *= x.shape[dimension]
    return x._replace(strides=tuple(strides))


@rule("copy_")
def copy_into(call: Call) -> list[Work]:
    return [copy(tensor(call, 1), tensor(call, 0))]


@rule("clone _to_copy")
def clone(call: Call) -> list[Work]:
    for child in call.children:  # a real run shows the target; a dry run does not
        if child.name == "aten::copy_":
            return copy_into(child)
    x = tensor(call, 0)
    dtype = scalar_type(call, 1, x.dtype) if call.name == "aten::_to_copy" else x.dtype
    return [copy(x, laid_out(x, argument(call, -1))._replace(dtype=dtype))]


@rule("cat _cat stack")
def concatenate(call: Call) -> list[Work]:
    parts = tensor_list(call, 0)
    dtype = widest(parts)
    elements = sum(part.numel for part in parts)
    if all(is_dense(part) and part.dtype == dtype for part in parts):
        return [streaming("concatenate", elements, dtype, passes=2)]
    return [streaming("strided", elements, dtype, passes=2)._replace(launches=min(len(parts), 4))]


@rule("fill_ zero_ zeros_like ones_like full_like fill_diagonal_")
def fill(call: Call) -> list[Work]:
    x = tensor(call, 0)
    return [streaming("fill", 0 if x.sparse else x.numel, x.dtype, passes=1)]


# The positions of the size and of the dtype.
_FACTORIES = {
    "aten::zeros": (0, 1),
    "aten::ones": (0, 1),
    "aten::full": (0, 2),
    "aten::rand": (0, -4),
    "aten::randn": (0, -4),
    "aten::randint": (-5, -4),
    "aten::randperm": (0, -4),
    "aten::eye": (0, -4),
    "aten::linspace": (2, -4),
    "aten::scalar_tensor": (99, 1),
    "aten::new_zeros": (1, 2),
    "aten::new_ones": (1, 2),
    "aten::new_full": (1, 3),
}


@rule(" ".join(name.removeprefix("aten::") for name in _FACTORIES))
def factory(call: Call) -> list[Work]:
    for child in call.children:
        if child.name in ("aten::fill_", "aten::zero_"):
            return fill(child)
    size_at, dtype_at = _FACTORIES[call.name]
    return [streaming("fill", sized(call, size_at), scalar_type(call, dtype_at, "float32"), 1)]


@rule("arange")
def arange(call: Call) -> list[Work]:
    """The overloads take an end; a start and an end; or those and a step. Four options follow."""
    bounds = [number(call, at, 1) for at in range(max(len(call.inputs) - 4, 1))]
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_float = any(isinstance(bound, float) for bound in bounds)
    dtype = scalar_type(call, len(bounds), "float32" if is_float else "int64")
    return [streaming("fill", max(math.ceil((end - start) / step), 0), dtype, passes=1)]


@rule("slice_backward select_backward diagonal_backward as_strided_backward unfold_backward")
def view_backward(call: Call) -> list[Work]:
    grad = tensor(call, 0)
    zeros = streaming("fill", max(sized(call, 1), grad.numel), grad.dtype, passes=1)
    return [zeros, streaming("strided", grad.numel, grad.dtype, passes=2)]


@rule("constant_pad_nd")
def constant_pad(call: Call) -> list[Work]:
    x, padding = tensor(call, 0), integers(call, 1)
    shape = list(x.shape)
    for position, amount in enumerate(padding):
        shape[-1 - position // 2] += amount
    elements = math.prod(max(size, 0) for size in shape)
    inner = streaming("strided", min(x.numel, elements), x.dtype, passes=2)
    return [streaming("fill", elements, x.dtype, 1), inner] if elements > x.numel else [inner]


@rule("repeat")
def repeat(call: Call) -> list[Work]:
    x = tensor(call, 0)
    elements = x.numel * sized(call, 1)
    return [Work("strided", x.dtype, 0, x.size_bytes + elements * dtype_bytes(x.dtype), elements)]


@rule("roll")
def roll(call: Call) -> list[Work]:
    x = tensor(call, 0)
    return [streaming("strided", x.numel, x.dtype, passes=2)] * max(len(integers(call, 1)), 1)


_PADS = " ".join(
    f"{mode}_pad{rank}d{suffix}"
    for mode in ("reflection", "replication")
    for rank in (1, 2, 3)
    for suffix in ("", "_backward")
)


@rule(f"""{_PADS} flip pixel_shuffle pixel_unshuffle channel_shuffle _pack_padded_sequence
    _pad_packed_sequence _pack_padded_sequence_backward slice_scatter select_scatter diag_embed
    col2im repeat_interleave""")
def rearrange(call: Call) -> list[Work]:
    x = tensor(call, 0)
    return [streaming("strided", x.numel, x.dtype, passes=2)]


@rule("im2col")
def unfold(call: Call) -> list[Work]:
    x = tensor(call, 0)
    overlap = sized(call, 1) / max(sized(call, 4), integer(call, 4, 1))
    return [streaming("strided", x.numel * overlap, x.dtype, passes=1 + 1 / overlap)]
