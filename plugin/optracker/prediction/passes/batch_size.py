"""Another batch size: what derives from the batch grows with it, and the weights' part stays."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs import Work
from optracker.costs.work import Matmul
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN, Feature, Rewrite
from optracker.prediction.graph import UNKNOWN, Action, Draft, Graph, Node
from optracker.prediction.graph.axes import name_axes, values_with
from optracker.prediction.options import Options
from optracker.prediction.passes.resizing import resized
from optracker.trace import Trace

_NOTABLE_SHARE = 0.01


class BatchSize(Feature):
    name = "batch_size"
    needs = "dataflow"

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        if recorded.batch_size is None:
            raise OpTrackerError(
                "The trace does not tell which axis of its tensors is the batch, so batch_size "
                f"cannot be changed. {TRACK_AGAIN}, with a DataLoader that has a batch_size."
            )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        return {self.name: trace.facts.batch_size or None}

    def apply(self, step: Rewrite) -> None:
        """Validation keeps its own batch."""
        if step.changes(self.name) and (step.trains or not step.trace.validation):
            ratio = (step.options.batch_size or 1) / (step.recorded.batch_size or 1)
            step.apply(name_axes)
            step.apply(change_batch_size, ratio)

    def phrase(self, options: Options) -> str | None:
        if not options.asked & {self.name, "accumulation"}:
            return None
        cycle = f" x {options.accumulation}" if options.accumulation > 1 else ""
        size = options.batch_size
        return f"batch {size}{cycle}" if size else f"accumulation {options.accumulation}"


def change_batch_size(graph: Graph, ratio: float) -> Graph:
    draft, batched = Draft(graph), values_with(graph, "batch")
    if not batched:
        raise OpTrackerError(
            f"batch_size needs to see the batch, and the trace shows none. {TRACK_AGAIN}."
        )
    for value in batched:
        draft.values[value] = graph.values[value].scaled(ratio)
    scaled = cache(scaled_with_batch)
    for at, node in enumerate(graph.nodes):
        if node.action.works and not batched.isdisjoint(node.reads + node.writes):
            draft.nodes[at] = node.doing(
                scaled(node.action, ratio, *fixed_sizes(graph, node, batched))
            )
    old, new = (_product_flops(graph, nodes) for nodes in (graph.nodes, draft.nodes))
    fixed = (ratio - new / old) / (ratio - 1) if old else 0.0
    if fixed < _NOTABLE_SHARE:
        return draft.finish(doubt=0.02)
    note = f"{fixed:.0%} of the products' FLOPs were not seen to derive from the batch, and stay."
    return draft.finish(note, doubt=min(abs(math.log(ratio * old / new)), 1.0))


def _product_flops(graph: Graph, nodes: list[Node]) -> float:
    works = ((work, node) for node in nodes for work in node.action.works)
    return sum(work.flops * graph.copies_of(node) for work, node in works if work.is_product)


def fixed_sizes(graph: Graph, node: Node, batched: set[int]) -> tuple[frozenset[float], ...]:
    """The elements of the values without a batch that the node reads, and that it writes."""
    return tuple(
        frozenset([graph.values[v].elements for v in ids if v not in batched and v != UNKNOWN])
        for ids in (node.reads, node.writes + node.updates)
    )


def scaled_with_batch(
    action: Action, ratio: float, read: Collection[float], written: Collection[float]
) -> Action:
    def scaled(work: Work) -> Work:
        if isinstance(work.shape, Matmul):
            return resized(work, ratio, _side_with_batch(work.shape, read, written))
        return work if work.kind == "fill" and work.elements in written else resized(work, ratio)

    return replace(action, works=tuple(map(scaled, action.works)))


def _side_with_batch(shape: Matmul, read: Collection[float], written: Collection[float]) -> str:
    """The matmul's side that has the batch: the one that the weight, or its gradient, lacks."""
    batch, m, n, k, _ = shape
    for side, elements, sizes in (("k", m * n, written), ("m", k * n, read), ("n", m * k, read)):
        if batch * elements in sizes or elements in sizes:
            return side
    return "batch" if batch > 1 else "k" if k > max(m, n) else "m"
