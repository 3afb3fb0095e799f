"""Where the samples lie in a tensor, and where an operator puts them in its result.

A place is given in a storage's elements, so every view of the storage finds its own dimension
by its strides. No dimension is taken for the batch because of its size, except in the inputs.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from optracker.costs import count
from optracker.costs.arguments import integers
from optracker.trace import Call, TensorSpec, tensors_in

_PRODUCTS = {f"aten::{name}" for name in ("mm", "bmm", "matmul", "addmm", "baddbmm", "linear")}
_DISTANCES = ("aten::cdist", "aten::_cdist_forward", "aten::_euclidean_dist")
_ALL_PAIRS = ("aten::pdist", "aten::outer")
_BROADCASTING_REDUCTIONS = ("aten::cosine_similarity", "aten::pairwise_distance")


class Place(NamedTuple):
    """An axis of a storage, along which `samples` samples lie `stride` elements apart."""

    stride: float
    samples: float


class Seen(NamedTuple):
    """A place as a tensor sees it: along `dim`, with `inner` positions for each sample."""

    dim: int
    inner: float
    samples: float


class Operand(NamedTuple):
    value: int
    spec: TensorSpec
    axes: tuple[Seen, ...]


def seen_in(spec: TensorSpec, places: Iterable[Place]) -> tuple[Seen, ...]:
    """The dimension that spans most of each place. A view of one sample has none."""
    found = []
    for stride, samples in places:
        spans = [
            (min(step * size, stride * samples) / max(step, stride), -dim, step)
            for dim, (size, step) in enumerate(zip(spec.shape, strides_of(spec), strict=True))
            if step
        ]
        spanned, dim, step = max(spans, default=(0, 0, 1))
        if spanned >= max(2, samples / 2):
            found.append(Seen(-dim, max(stride / step, 1), spanned))
    return tuple(found)


def places_of(spec: TensorSpec, axes: Iterable[Seen]) -> tuple[Place, ...]:
    strides = strides_of(spec)
    return tuple(Place(strides[dim] * inner, samples) for dim, inner, samples in axes)


def first_places(spec: TensorSpec, batch_size: int) -> tuple[Place, ...]:
    """An input's samples lie along its first dimension of that size, or else along its rows."""
    if batch_size in spec.shape[:2]:
        return places_of(spec, [Seen(spec.shape.index(batch_size), 1, batch_size)])
    if spec.shape and spec.shape[0] % batch_size == 0:
        return places_of(spec, [Seen(0, spec.shape[0] / batch_size, batch_size)])
    return ()


def flat_places(elements: float, samples: float, axes: int) -> tuple[Place, ...]:
    """Places for a flat list of pairs, from the outermost axis to the innermost."""
    outermost = max(elements / samples, 1)
    return tuple(Place(outermost ** (1 - at / max(axes - 1, 1)), samples) for at in range(axes))


def factors(call: Call) -> tuple[tuple[int, TensorSpec], tuple[int, TensorSpec]] | None:
    """The two matrices of a product, as `[..., m, k]` and `[..., k, n]`, after their positions."""
    specs = list(enumerate(tensors_in(call.inputs)))
    if call.name == "aten::einsum":  # whose equation is not recorded
        inner = [each for each in call.walk() if each.name == "aten::bmm"]
        specs = list(enumerate(tensors_in(inner[0].inputs))) if inner and len(specs) == 2 else []
    elif call.name not in _PRODUCTS and call.name not in _DISTANCES:
        return None
    matrices = specs[1:3] if "add" in call.name else specs[:2]
    if len(matrices) < 2 or any(len(spec.shape) < 2 for _, spec in matrices):
        return None
    left, (at, right) = matrices
    if call.name == "aten::linear" or call.name in _DISTANCES:
        shape, strides = (
            (*each[:-2], each[-1], each[-2]) for each in (right.shape, strides_of(right))
        )
        right = right._replace(shape=shape, strides=strides)
    return left, (at, right)


def multiplied(left: Operand, right: Operand) -> tuple[Place, ...]:
    """The places in a product. Those along `k` are summed away."""
    (*_, m, _), n = left.spec.shape, right.spec.shape[-1]
    stacks = common_shape([left.spec.shape[:-2], right.spec.shape[:-2]]) or ()
    result = TensorSpec((*stacks, m, n), left.spec.dtype)
    kept = [
        [axis for axis in _from_the_right(operand) if axis.dim != summed]
        for operand, summed in ((left, -1), (right, -2))
    ]
    # A stack of products, such as attention's heads, never pairs rows with columns.
    is_stacked = any(axis.dim < -2 for axes in kept for axis in axes) or all(
        math.prod(each.spec.shape[:-2]) > 1 for each in (left, right)
    )
    if is_stacked and not _are_apart(left, right):
        return places_of(result, kept[0] or kept[1])
    return places_of(result, {axis.dim: axis for axes in kept for axis in axes}.values())


def broadcast(call: Call, operands: Sequence[Operand], result: TensorSpec) -> list[Seen] | None:
    """The axes of a result that has the operands' common shape. None for any other result."""
    shape = common_shape([each.spec.shape for each in operands])
    if shape is None or (shape != result.shape and call.name not in _BROADCASTING_REDUCTIONS):
        return None
    widest, *others = sorted(operands, key=lambda each: (-len(each.axes), -each.spec.numel))
    axes = _from_the_right(widest)
    for other in others:
        if widest.axes and _are_apart(widest, other):
            axes += [new for new in _from_the_right(other) if all(new.dim != a.dim for a in axes)]
    moved = (axis._replace(dim=axis.dim + len(shape)) for axis in axes)
    return [axis for axis in moved if result.shape[axis.dim :][:1] == (shape[axis.dim],)]


def carried(call: Call, operand: Operand, result: TensorSpec) -> tuple[Place, ...]:
    """The places that any other operator keeps, as far as the two shapes tell."""
    old, new = operand.spec.shape, result.shape
    if call.name in _ALL_PAIRS and operand.axes:
        return flat_places(result.numel, operand.axes[0].samples, 2)
    if any(word in call.name for word in ("reshape", "flatten")):
        return places_of(operand.spec._replace(strides=None), operand.axes)
    reduced, found = reduced_dims(call, len(old)), []
    for axis in operand.axes:
        dim, size = axis.dim, old[axis.dim]
        equal = [at for at, each in enumerate(new) if each == size]
        if reduced:
            dropped = sum(each < dim for each in reduced) if len(new) < len(old) else 0
            landed = [] if dim in reduced else [dim - dropped]
        elif call.name == "aten::stack":
            landed = [dim + (sum(integers(call, 1)) % len(new) <= dim)]
        elif dim in equal and (len(old) == len(new) or old[:dim] == new[:dim]):
            landed = [dim]
        elif len(old) == len(new) and new[dim] > size and not call.name.endswith(("lstm", "gru")):
            landed = [dim]  # it was joined, padded or repeated
        else:
            landed = equal if len(equal) == 1 else []
        found += [axis._replace(dim=at) for at in landed if at < len(new)]
    return places_of(result, found)


def reduced_dims(call: Call, rank: int) -> set[int]:
    works = count(call)
    if not rank or not any(work.kind == "reduction" for work in works):
        return set()
    return {dim % rank for dim in integers(call, 2 if "norm" in call.name else 1)}


def is_spread_over(operand: Operand, other: Operand) -> bool:
    """Whether `operand` is the same all along one of the other's batch axes."""
    shape, strides = operand.spec.shape, strides_of(operand.spec)
    return any(
        -dim > len(shape) or shape[dim] == 1 or not strides[dim]
        for dim, _, _ in _from_the_right(other)
    )


def _are_apart(first: Operand, second: Operand) -> bool:
    return is_spread_over(first, second) and is_spread_over(second, first)


def _from_the_right(operand: Operand) -> list[Seen]:
    return [axis._replace(dim=axis.dim - len(operand.spec.shape)) for axis in operand.axes]


def common_shape(shapes: Iterable[tuple[int, ...]]) -> tuple[int, ...] | None:
    columns = [set(sizes) - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in columns):
        return None
    return tuple(max(sizes, default=1) for sizes in reversed(columns))


def strides_of(spec: TensorSpec) -> tuple[int, ...]:
    if spec.strides is not None and len(spec.strides) == len(spec.shape):
        return spec.strides
    return tuple(math.prod(spec.shape[dim + 1 :]) for dim in range(len(spec.shape)))
