"""Huge temporaries, such as logits, computed in chunks that backward computes again.

A region starts where an operator makes a tensor far larger than its inputs, and ends where what
derives from that tensor has been reduced again.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

from optracker.costs.work import streaming
from optracker.prediction.graph import Action, Draft, Graph, Node
from optracker.prediction.passes.batch_size import fixed_sizes, scaled_with_batch
from optracker.trace.caching import computed_once

_LOSSES = (
    "cross_entropy",
    "log_softmax",
    "logsoftmax",
    "logsumexp",
    "nll_loss",
    "nllloss",
    "kl_div",
)
_UNSPLITTABLE = ("conv", "batch_norm", "attention", "embedding")
_LOGITS_RATIO, _HUGE_RATIO = 2, 16  # of a region's tensors to what goes in and what comes out
_ALIKE = 4  # the factor within which the sizes of a region's tensors lie


@dataclass(eq=False)
class Region:
    """The forward work on one huge temporary, or on several that meet, as in distillation.

    Attributes:
        elements: Of its first tensor.
        ratio: Of that to the largest input or result.
        starts, nodes: The positions of the nodes that start it, and of all its nodes.
        values: Its huge tensors.
        loss: The position of its first node that belongs to a loss, if those are logits.
    """

    elements: float
    ratio: float
    starts: list[int]
    nodes: list[int] = field(default_factory=list)
    values: set[int] = field(default_factory=set)
    loss: int | None = None

    def is_huge(self, elements: float) -> bool:
        return elements * _ALIKE >= self.elements


def is_loss(name: str | None) -> bool:
    """Whether an operator or an autograd node of this name works on logits."""
    return name is not None and any(word in name.lower() for word in _LOSSES)


@computed_once
def regions_of(graph: Graph) -> list[Region]:
    """The regions that the job does not already compute in chunks, or twice."""
    owners: dict[int, Region] = {}
    for at, node in enumerate(graph.nodes):
        if node.stage != "forward":
            continue
        met = list(dict.fromkeys(owners[value] for value in node.reads if value in owners))
        region = _joined(met) if met else None
        if region and not _continues(graph, region, node):
            for value in region.values:
                del owners[value]
            region = None
        if region := region or _started(graph, at):
            _extend(graph, region, at)
            owners |= dict.fromkeys(region.values, region)

    def inputs(region: Region) -> object:
        op = graph.operations[graph.nodes[region.starts[0]].op]
        return op.source, op.reads

    found = list(dict.fromkeys(owners.values()))
    calls = Counter(map(inputs, found))  # Chunks are views of one storage.
    rerun = {node.forward_id for node in graph.nodes if node.stage == "rerun"}
    return [
        region
        for region in found
        if calls[inputs(region)] == 1
        and graph.nodes[region.starts[0]].forward_id not in rerun
        and _can_be_split(graph, region)
    ]


def _started(graph: Graph, at: int) -> Region | None:
    node = graph.nodes[at]
    read, made = (_largest(graph, numbers) for numbers in (node.reads, node.writes))
    if read and made >= _LOGITS_RATIO * read and _is_splittable(node):
        return Region(made, made / read, [at])
    return None


def _largest(graph: Graph, numbers: tuple[int, ...]) -> float:
    values = map(graph.values.__getitem__, numbers)
    return max((value.elements for value in values if value.parameter is None), default=0)


def _is_splittable(node: Node) -> bool:
    names = " ".join([node.action.call.name, *(work.kind for work in node.action.works)])
    return not any(word in names for word in _UNSPLITTABLE)


def _joined(regions: list[Region]) -> Region:
    first, *others = sorted(regions, key=lambda region: -region.elements)
    for other in others:
        first.starts += other.starts
        first.nodes += other.nodes
        first.values |= other.values
        first.loss = other.loss if first.loss is None else first.loss
    return first


def _continues(graph: Graph, region: Region, node: Node) -> bool:
    """An MLP's hidden layer is no huge temporary, and attention has fused kernels."""
    made = _largest(graph, node.writes)
    if node.action.has_product:
        names = (graph.nodes[at].action.call.name for at in region.nodes)
        if region.ratio < _HUGE_RATIO or region.is_huge(made) or "softmax" in " ".join(names):
            return False
    return made <= _ALIKE * region.elements and _is_splittable(node)


def _extend(graph: Graph, region: Region, at: int) -> None:
    node = graph.nodes[at]
    region.nodes.append(at)
    if region.loss is None and is_loss(node.action.call.name):
        region.loss = at
    for number in node.writes:
        if region.is_huge(elements := graph.values[number].elements):
            region.values.add(number)
        elif elements:
            region.ratio = min(region.ratio, region.elements / elements)


def _can_be_split(graph: Graph, region: Region) -> bool:
    """It must end in something small, and no later step may want its tensors."""
    nodes = [graph.nodes[at] for at in region.nodes]
    is_reduced = any(not region.values.issuperset(node.writes) for node in nodes)
    is_kept = any(graph.values[value].growth is not None for value in region.values)
    least_ratio = _HUGE_RATIO if region.loss is None else _LOGITS_RATIO
    return is_reduced and not is_kept and region.ratio >= least_ratio


def line_of(graph: Graph, region: Region) -> str | None:
    """The user's line of the loss, or else of the operator that starts the region."""
    op = graph.operations[
        graph.nodes[min(region.starts) if region.loss is None else region.loss].op
    ]
    return op.caller or op.source


def in_chunks(graph: Graph, chunks: int, lines: Collection[str | None] | None = None) -> Graph:
    """Split the regions at `lines`, or by default those of logits, as a checkpointed loop would."""
    draft = Draft(graph)
    for region in regions_of(graph):
        if region.loss is not None if lines is None else line_of(graph, region) in lines:
            _split(graph, draft, region, chunks)
    return draft.finish(doubt=0.02)


def _split(graph: Graph, draft: Draft, region: Region, chunks: int) -> None:
    forward, huge = sorted(region.nodes), set(region.values)
    backward = _backward(graph, region, huge)
    for value in huge:
        draft.values[value] = graph.values[value].scaled(1 / chunks)._replace(after=False)
    scaled = cache(scaled_with_batch)
    for at in forward + backward:
        node = graph.nodes[at]
        by_row = {v for v in node.reads + node.writes if not _is_of_weight(graph, node, v)}
        sizes = fixed_sizes(graph, node, by_row | huge)
        draft.nodes[at] = node.doing(scaled(node.action, 1 / chunks, *sizes))

    def again(positions: list[int]) -> list[Node]:
        """Another chunk's small results are temporaries. Its weights' gradients are added up."""
        nodes, names = [], dict[int, int]()
        for node in map(draft.nodes.__getitem__, positions):
            results = [value for value in node.writes if value not in huge]
            names |= {value: draft.add(graph.values[value].temporary()) for value in results}
            nodes.append(node._replace(holds=()).renamed(names))
            for total in (v for v in results if _is_of_weight(graph, node, v)):
                value = graph.values[total]
                work = streaming("elementwise", value.elements, value.dtype or "float32", 3, 1)
                adding = node.beside(Action.of("aten::add_", work), (total, names[total]))
                nodes.append(adding._replace(updates=(total,)))
        return nodes

    draft.after[forward[-1]] += again(forward) * (chunks - 1)
    if backward:
        learning = {graph.nodes[at].forward_id for at in backward}
        last = max(at for at in forward if graph.nodes[at].forward_id in learning)
        rerun = [node._replace(stage="rerun") for node in again([a for a in forward if a <= last])]
        draft.before[backward[0]] += rerun
        draft.after[backward[-1]] += (rerun + again(backward)) * (chunks - 1)


def _backward(graph: Graph, region: Region, huge: set[int]) -> list[int]:
    """The backward nodes that use huge tensors, to which it adds the gradients that they make."""
    forward_ids, found = {graph.nodes[at].forward_id for at in region.nodes}, []
    starts = {graph.nodes[at].forward_id for at in region.starts}
    sizes = {graph.values[value].elements for value in region.values}
    for at, node in enumerate(graph.nodes):
        is_own = node.forward_id in forward_ids or not huge.isdisjoint(node.reads)
        if node.stage == "backward" and is_own:
            if not (node.action.has_product and node.forward_id in starts):
                huge.update(value for value in node.writes if graph.values[value].elements in sizes)
            if not huge.isdisjoint(node.reads + node.writes):
                found.append(at)
    return found


def _is_of_weight(graph: Graph, node: Node, number: int) -> bool:
    """Backward's product that reads no weight makes the weight's gradient."""
    if graph.values[number].parameter is not None:
        return True
    reads_weight = any(graph.values[value].parameter is not None for value in node.reads)
    is_gradient = node.stage == "backward" and node.action.has_product and number in node.writes
    return is_gradient and not reads_weight
