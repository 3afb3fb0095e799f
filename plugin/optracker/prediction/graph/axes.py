"""Naming the axes with which each value grows, by following them through the dataflow."""

from dataclasses import replace

from optracker.costs.arguments import integers
from optracker.prediction.graph.ir import ACCUMULATE_GRAD, UNKNOWN, Axis, Graph, Node
from optracker.prediction.graph.samples import Samples
from optracker.trace import tensors_in

_BATCH: tuple[Axis, ...] = ("batch",)
_FACTORIES = ("aten::zeros", "aten::ones", "aten::full", "aten::rand", "aten::randn", "aten::empty")
_REPEATS = ("aten::expand", "aten::repeat")


def name_axes(graph: Graph, by_position: frozenset[int] = frozenset()) -> Graph:
    """Name the batch. A pass that resizes runs right after it, so that no value lacks it.

    A value that has the sequence was named before that was resized, and stays as it is.

    Args:
        by_position: The values whose rows are known to be positions, and so no samples.
    """
    batched = _batched_values(graph, by_position)
    powers = dict.fromkeys(batched, 1) | Samples(graph, batched).powers
    values = [
        value._replace(axes=_BATCH * powers[at])
        if at in powers and "sequence" not in value.axes
        else value
        for at, value in enumerate(graph.values)
    ]
    return replace(graph, values=values)


def follow_samples(graph: Graph) -> Samples:
    return Samples(graph, _batched_values(graph))


def values_with(graph: Graph, axis: Axis) -> set[int]:
    return {at for at, value in enumerate(graph.values) if axis in value.axes}


def _batched_values(graph: Graph, by_position: frozenset[int] = frozenset()) -> set[int]:
    """The values that hold something for each sample."""
    values = graph.values
    batched = {
        at for at, value in enumerate(values) if value.role == "input" and value.elements > 1
    }
    derived, forward_ids = set(batched), set[int | None]()
    picked: dict[int, int | None] = {}
    for node in graph.nodes:
        if node.stage == "optimizer" or node.action.call.name == ACCUMULATE_GRAD:
            continue
        if node.stage == "backward":
            is_batched = node.forward_id in forward_ids
        else:
            is_batched = not derived.isdisjoint(node.reads) or (
                by_position.isdisjoint(node.writes) and _makes_batch(graph, node)
            )
            if node.action.call.name == "aten::index":
                picked |= dict.fromkeys(node.writes, node.forward_id)
            # A trace hides an index's indices. What it picks for each token is added to those.
            for value in picked.keys() & node.reads if is_batched else ():
                if len({each.shape for each in tensors_in(node.action.call.inputs)}) == 1:
                    derived.add(value)
                    forward_ids.add(picked[value])
        if is_batched:
            forward_ids.add(node.forward_id)
            derived.update(node.writes + node.updates)
    batched = {
        v for v in derived if values[v].role in ("activation", "input") and values[v].elements > 1
    }
    batched -= {at for at in batched if values[at].parameter is not None}
    # Backward sums over the batch on its way to whatever forward used for all samples.
    certain = _certain_values(graph, forward_ids) & batched
    for node in (node for node in reversed(graph.nodes) if node.stage == "backward"):
        results, is_shared = node.writes + node.updates, node.forward_id not in forward_ids
        if node.action.call.name == ACCUMULATE_GRAD or (
            is_shared and node.forward_id is not None and node.action.works
        ):
            batched -= set(node.reads) - certain
        elif results and batched.isdisjoint(results) and not node.action.has_product:
            sizes = {values[value].elements for value in results}
            batched -= {v for v in node.reads if values[v].elements in sizes} - certain
    return batched - {UNKNOWN}


def _certain_values(graph: Graph, forward_ids: set[int | None]) -> set[int]:
    """What keeps the batch although it is as large as something without, as in a batch of one."""
    certain: set[int] = set()
    for node in graph.nodes:
        if node.stage != "backward":
            certain.update(node.writes)
        elif node.forward_id in forward_ids and "embedding" in node.action.call.name:
            certain.update(node.reads)
    return certain


def _makes_batch(graph: Graph, node: Node) -> bool:
    """Whether it gives each sample a row: of a mask, of a first state or of a class token."""
    call, size = node.action.call, graph.facts.batch_size
    if call.name == "aten::repeat" and size != 1 and integers(call, 1) == (size, 1, 1):
        return True
    if call.name in _REPEATS:
        sizes, shapes = integers(call, 1), (tensor.shape for tensor in tensors_in(call.inputs))
        is_one_row = all(shape[:1] == (1,) or len(shape) < len(sizes) for shape in shapes)
        return is_one_row and size != 1 and sizes[:1] == (size,)
    expanded = (t for t in tensors_in(call.inputs) if t.strides and not t.strides[0])
    if size != 1 and any(len(each.shape) > 1 and each.shape[0] == size for each in expanded):
        return True
    return call.name in _FACTORIES and size != 1 and integers(call, 0)[:1] == (size,)
