"""Another batch size: what derives from the batch grows with it, and the weights' part stays."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs import Work
from optracker.costs.work import Matmul, Rows
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN, Feature, Rewrite
from optracker.prediction.graph import UNKNOWN, Action, Draft, Graph, Node
from optracker.prediction.graph.axes import name_axes, values_with
from optracker.prediction.graph.layout import factors
from optracker.prediction.options import Options
from optracker.prediction.passes.resizing import resized, with_lookup_launches
from optracker.trace import Trace, tensors_in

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
            if not any(value.axes for value in step.graph.values):  # as a new length leaves them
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
    powers = [value.axes.count("batch") for value in graph.values]
    for value in batched:
        draft.values[value] = graph.values[value].scaled(ratio ** powers[value])
    scaled = cache(scaled_with_batch)
    for at, node in enumerate(graph.nodes):
        if not node.action.works or batched.isdisjoint(used := node.reads + node.writes):
            continue
        if any(powers[value] > 1 for value in used):
            draft.nodes[at] = node.doing(_scaled_with_pairs(graph, node, ratio, powers))
        else:
            draft.nodes[at] = node.doing(
                scaled(node.action, ratio, *fixed_sizes(graph, node, batched))
            )
        if any("sequence" in graph.values[value].axes for value in node.reads[:1]):
            draft.nodes[at] = node.doing(with_lookup_launches(draft.nodes[at].action))
    apart = [node for node in graph.nodes if batched.isdisjoint(node.reads + node.writes)]
    fixed = _product_flops(graph, apart) / (_product_flops(graph, graph.nodes) or 1)
    if fixed < _NOTABLE_SHARE:
        return draft.finish(doubt=0.02)
    note = f"{fixed:.0%} of the products' FLOPs were not seen to derive from the batch, and stay."
    return draft.finish(note, doubt=min(abs(math.log(ratio / (fixed + ratio * (1 - fixed)))), 1.0))


def _scaled_with_pairs(graph: Graph, node: Node, ratio: float, powers: Sequence[int]) -> Action:
    """The kernels of a node that reads or writes a value with several batch axes."""
    call, values = node.action.call, graph.values
    # A view, such as a diagonal, may have fewer of those axes than its value.
    by_size: dict[float, int] = {
        spec.numel: min(powers[value], 1)
        for value, spec in zip(node.reads, tensors_in(call.inputs), strict=False)
        if spec.numel**2 <= values[value].elements
    }
    for value in sorted(node.reads + node.writes, key=powers.__getitem__):
        by_size[values[value].elements] = powers[value]

    def scaled(work: Work) -> Work:
        if isinstance(work.shape, Matmul) and node.writes and (pair := factors(call)):
            left, right = (powers[node.reads[at]] for at, _ in pair)
            result = max(powers[value] for value in node.writes)
            # Each side of a product is an axis of two of its three matrices.
            for side, lacking in (("m", right), ("n", left), ("k", result)):
                work = resized(work, ratio ** ((left + right + result) / 2 - lacking), side)
            return work
        # A nested kernel's tensor is no value, so it grows as one of which it is a multiple.
        multiples = (power for size, power in by_size.items() if size and not work.elements % size)
        power = by_size.get(work.elements, max([1, *multiples]))
        if work.kind == "unknown":  # which is costed by the bytes of its inputs
            power = max((powers[value] for value in node.reads), default=power)
        if isinstance(work.shape, Rows) and power > 1:
            return resized(resized(work, ratio ** (power - 1)), ratio, "length")
        return resized(work, ratio**power)

    return replace(node.action, works=tuple(map(scaled, node.action.works)))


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
