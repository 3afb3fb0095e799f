"""What becomes of a tensor's views when its storage is laid out in another order."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from optracker.costs.arguments import argument, dimension_order, integer, integers, is_dense, tensor
from optracker.prediction.passes.autocast import CASTS
from optracker.trace import Argument, Call, TensorSpec, tensors_in

COPYING_IF_NEEDED = ("aten::contiguous", "aten::reshape", "aten::flatten")
_CHANNELS_LAST = (2, 3)  # torch's memory formats

_Strides = dict[tuple[tuple[int, ...], tuple[int, ...]], tuple[int, ...]]
"""A tensor's new strides, by its shape and its recorded ones."""


class Relayout(NamedTuple):
    """A storage that held a dense tensor of `shape` with the `old` strides now has the `new`."""

    shape: tuple[int, ...]
    old: tuple[int, ...]
    new: tuple[int, ...]

    def of(self, view: TensorSpec) -> TensorSpec:
        """Each dimension of the view takes the new stride of the one along which it steps."""
        if (view.shape, strides_of(view)) == self[:2]:
            return view._replace(strides=self.new)
        steps = [(old, new) for size, old, new in zip(*self, strict=True) if size > 1]

        def moved(stride: int) -> int:
            old, new = max((step for step in steps if 0 < step[0] <= stride), default=(1, 1))
            return stride // old * new

        return view._replace(strides=tuple(map(moved, strides_of(view))))


def strides_of(spec: TensorSpec) -> tuple[int, ...]:
    is_known = spec.strides is not None and len(spec.strides) == len(spec.shape)
    return spec.strides if spec.strides and is_known else in_format(spec.shape, False)


def in_order(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a dense tensor. `order` starts with the innermost dimension."""
    strides, stride = [1] * len(shape), 1
    for dimension in order:
        strides[dimension] = stride
        stride *= shape[dimension]
    return tuple(strides)


def in_format(shape: tuple[int, ...], channels_last: bool) -> tuple[int, ...]:
    inner = tuple(range(len(shape) - 1, 1, -1))
    if channels_last and len(shape) > 3:
        return in_order(shape, (1, *inner, 0))
    return in_order(shape, tuple(reversed(range(len(shape)))))


def ordered_like(spec: TensorSpec) -> tuple[int, ...]:
    """The strides of an elementwise operator's result."""
    return in_order(spec.shape, dimension_order(spec))


def can_view(spec: TensorSpec, shape: tuple[int, ...]) -> bool:
    """torch's rule: dimensions can be joined only where one ends as the next begins."""
    ends, elements = set(accumulate(reversed(shape), mul)), 1
    dimensions = [each for each in zip(spec.shape, strides_of(spec), strict=True) if each[0] > 1]
    for (size, stride), (_, outer_stride) in pairwise(reversed(dimensions)):
        elements *= size
        if outer_stride != size * stride and elements not in ends:
            return False
    return True


def asked_shape(call: Call, spec: TensorSpec) -> tuple[int, ...]:
    """The shape that a `view`, `reshape` or `flatten` gives its input. Flat, if not recorded."""
    if call.name == "aten::flatten":
        rank = len(spec.shape) or 1
        first, last = integer(call, 1, 0) % rank, integer(call, 2, -1) % rank + 1
        return (*spec.shape[:first], math.prod(spec.shape[first:last]), *spec.shape[last:])
    sizes = integers(call, 1)
    rest = spec.numel // (abs(math.prod(sizes)) or 1)
    return tuple(rest if size < 0 else size for size in sizes) or (spec.numel,)


def is_failing_view(call: Call, source: TensorSpec | None = None) -> bool:
    if call.name != "aten::view":
        return False
    source = source or tensor(call, 0)
    return not can_view(source, asked_shape(call, source))


def asks_for_channels_last(call: Call) -> bool:
    return call.name in (*CASTS, "aten::contiguous") and argument(call, -1) in _CHANNELS_LAST


def restrided(call: Call, strides: _Strides) -> Call:
    """The call on tensors with other strides. A nested copy takes its source out of `strides`."""

    def moved(spec: TensorSpec) -> TensorSpec:
        return spec._replace(strides=strides.get((spec.shape, strides_of(spec)), spec.strides))

    new = call._replace(inputs=mapped(call.inputs, moved))
    if call.name not in COPYING_IF_NEEDED or not (specs := tensors_in(new.inputs)):
        return new._replace(children=tuple(restrided(each, strides) for each in call.children))
    source = specs[0]
    target = source._replace(strides=in_format(source.shape, asks_for_channels_last(call)))
    if call.name == "aten::contiguous":
        copies = not is_dense(source) or ordered_like(source) != ordered_like(target)
    else:
        copies = not can_view(source, asked_shape(call, source))
    if copies:
        strides.pop((source.shape, strides_of(target)), None)
    return new._replace(children=(Call("aten::copy_", (target, source)),) if copies else ())


def mapped(
    values: tuple[Argument, ...], change: Callable[[TensorSpec], TensorSpec]
) -> tuple[Argument, ...]:
    return tuple(
        change(v) if isinstance(v, TensorSpec) else mapped(v, change) if isinstance(v, tuple) else v
        for v in values
    )
