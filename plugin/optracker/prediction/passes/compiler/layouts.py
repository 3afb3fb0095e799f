"""Inductor's choice of layouts: whether convolutions turn channels-last, and matmuls are padded."""

from typing import NamedTuple

from optracker.costs import Work
from optracker.costs.work import Convolution, Matmul
from optracker.prediction.feature import Rewrite
from optracker.prediction.graph import Action, Graph
from optracker.trace import tensors_in


class Layouts(NamedTuple):
    """What the target's Inductor may do. The defaults are those of today's, in training.

    Attributes:
        weighs_flops: Whether it weighs the convolutions by their FLOPs, as it does in inference.
            Otherwise a single convolution that may get slower keeps them all as they are.
    """

    pads: bool = True
    converts: bool = True
    weighs_flops: bool = False

    @classmethod
    def of(cls, step: Rewrite) -> "Layouts":
        has_torch = step.options.has_torch
        is_rocm = not step.libraries.cudnn.channels_last_dtypes
        return cls(
            has_torch(2, 1), has_torch(2, 1) and not is_rocm, has_torch(2, 2) and not step.trains
        )

    def decided(self, graph: Graph, scope: set[int | None]) -> "Layouts":
        """`converts` stays on only if these convolutions are likely to gain by it."""
        found = [
            (work.shape, work.flops * graph.copies_of(node))
            for node in graph.nodes
            if node.stage == "forward" and node.forward_id in scope
            for work in node.action.works
            if isinstance(work.shape, Convolution)
        ]
        if self.weighs_flops:
            gains = sum(flops * (_relative_time(shape) - 1) for shape, flops in found) <= 0
        else:
            may_lose = any(_is_grouped(shape) or _narrows(shape) for shape, _ in found)
            gains = not (may_lose or all(_is_small(shape) for shape, _ in found))
        return self._replace(converts=self.converts and gains)

    def laid_out(self, work: Work, action: Action) -> Work:
        if isinstance(work.shape, Convolution) and self.converts and _has_images(action):
            return work._replace(shape=work.shape._replace(channels_last=True))
        if isinstance(work.shape, Matmul) and self.pads:
            return work._replace(shape=work.shape._replace(aligned=True))
        return work


def _has_images(action: Action) -> bool:
    """Sequences and volumes keep their layout."""
    return any(len(spec.shape) == 4 for spec in tensors_in(action.call.inputs))


def _is_grouped(shape: Convolution) -> bool:
    return shape.groups > 1 and shape.in_channels > 1


def _is_small(shape: Convolution) -> bool:
    return max(shape.in_channels, shape.groups * shape.out_channels) <= 64


def _narrows(shape: Convolution) -> bool:
    return shape.taps > 1 and 2 * shape.groups * shape.out_channels <= shape.in_channels


def _relative_time(shape: Convolution) -> float:
    """Inductor's own estimate of the time in channels-last, against channels-first."""
    if _is_grouped(shape):
        return 1.358
    if _is_small(shape):
        return 0.783
    return 0.725 if _narrows(shape) else 0.823
