"""A kernel on more or fewer elements: a larger batch, or one GPU's share of a tensor."""

from dataclasses import replace
from typing import Any

from optracker.costs import Work
from optracker.costs.convolution import convolve
from optracker.costs.work import Attention, Convolution, Matmul, Rows
from optracker.prediction.graph import Action
from optracker.trace import tensors_in


def resized(work: Work, ratio: float, side: str = "batch") -> Work:
    """`side` names the field of a matmul's shape, or of its rows, that changes."""

    def times(size: int) -> int:
        return max(round(size * ratio), 1)

    shape, traffic = work.shape, ratio
    if isinstance(shape, Convolution):
        shape = shape._replace(in_pixels=times(shape.in_pixels), out_pixels=times(shape.out_pixels))
        return convolve(shape, work.dtype)
    if isinstance(shape, Matmul):
        change: dict[str, Any] = {side: times(getattr(shape, side))}
        new = shape._replace(**change)
        shape, traffic = new, _operands(new) / (_operands(shape) or 1)
    elif isinstance(shape, Attention):
        shape = shape._replace(heads=times(shape.heads), kv_heads=times(shape.kv_heads))
    elif isinstance(shape, Rows) and (side == "length" or "batch_norm" in work.kind):
        shape = Rows(shape.count, times(shape.length))  # a row of batch norm is a channel
    elif isinstance(shape, Rows):
        shape = Rows(times(shape.count), shape.length)
    sizes = work.flops * ratio, work.moved_bytes * traffic, work.elements * ratio
    return Work(work.kind, work.dtype, *sizes, shape, work.launches)


def resized_action(action: Action, ratio: float) -> Action:
    return replace(action, works=tuple(resized(work, ratio) for work in action.works))


def with_lookup_launches(action: Action) -> Action:
    """An embedding's backward sorts its indices only if they are many, as they may now be."""
    if "embedding" not in action.call.name or [w.kind for w in action.works] != ["fill", "scatter"]:
        return action
    fill, sums = action.works
    indices = sums.elements / tensors_in(action.call.inputs)[0].shape[-1]
    return replace(action, works=(fill, sums._replace(launches=1 if indices <= 3072 else 10)))


def _operands(shape: Matmul) -> int:
    return shape.batch * (shape.m * shape.k + shape.k * shape.n + shape.m * shape.n)
