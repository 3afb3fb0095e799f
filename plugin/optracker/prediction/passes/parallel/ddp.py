"""DistributedDataParallel: buckets of gradients, all-reduced while backward goes on."""

import math
from collections import Counter, defaultdict
from dataclasses import replace
from functools import cache

from optracker.costs.work import streaming
from optracker.prediction.graph import (
    DDP_COPY,
    Action,
    CollectiveOp,
    Draft,
    Graph,
    Group,
    Node,
    Value,
)
from optracker.prediction.graph.unfold import unfolded
from optracker.prediction.passes.parallel.collectives import (
    accumulates,
    communicating,
    expert_gpus_of,
    gradient_of,
    model_passes,
    same_experts,
    waiting,
)
from optracker.prediction.passes.parallel.megatron import follows_megatron
from optracker.trace import dtype_bytes, tensors_in

_FIRST_BUCKET_BYTES = 2**20
_BUCKET_BYTES = 25 * 2**20


def without_buckets(graph: Graph) -> Graph:
    """Remove a DDP trace's own buckets, which are older than the step and are only read."""
    values = list(graph.values)
    for node in graph.nodes:
        if (
            accumulates(node)
            or "c10d" in node.action.call.name
            or "reducer" in graph.operations[node.op].name
        ):
            for value in node.reads:
                if values[value].role == "input":
                    values[value] = values[value].scaled(0)
    return replace(graph, values=values)


def all_reduce_gradients(graph: Graph, group: Group) -> Graph:
    """All-reduce each bucket once it is full. Backward ends when all are back."""
    draft, copies = Draft(graph), cache(_copies)
    nodes, copy_numbers, _ = unfolded(graph)
    sizes_bytes: dict[object, float] = {}
    passes = model_passes(graph)
    if passes and not (follows_megatron(graph.facts) or graph.facts.deepspeed):
        _broadcast_buffers(graph, draft, passes[0].positions[0], group)
    for backward in (each for each in passes if each.is_last):
        ready = [at for at in backward.positions if accumulates(graph.nodes[at])]
        gradients = {at: _gradient(graph, graph.nodes[at], group) for at in ready}
        runs = [run for run in zip(nodes, copy_numbers, strict=True) if run[0] in gradients]
        for at, copy in runs:
            if gradient := gradients[at]:
                sizes_bytes[gradient_of(graph, graph.nodes[at]), copy] = gradient.size_bytes
        for at, gradient in gradients.items():
            if gradient and not _fills_bucket(graph.nodes[at]):
                copying = copies(gradient.elements, gradient.dtype or "float32")
                draft.after[at].append(_in_last(graph.nodes[at].beside(copying, added=DDP_COPY)))
            elif gradient and not _adds(graph.nodes[at]):
                draft.nodes[at] = graph.nodes[at].doing(graph.nodes[at].action.listed_as(DDP_COPY))
        sent: list[int] = []
        for (at, size_bytes, expert_gpus), in_copies in _buckets(runs, gradients).items():
            holders = same_experts(group, expert_gpus)
            action = communicating(CollectiveOp("all_reduce", size_bytes, holders))
            action = replace(action, only_in=frozenset(in_copies))
            sent.append(draft.add(Value(0)))
            draft.after[at].append(_in_last(graph.nodes[at].beside(action, (), sent[-1:])))
        end = backward.positions[-1]
        draft.after[end].append(_in_last(waiting(graph.nodes[end], sent)))
    if graph.facts.gradient_as_bucket_view:
        draft.values = [
            v.scaled(0) if v.role == "gradient" and _is_shared(graph, v, group) else v
            for v in draft.values
        ]
    draft.add(Value(sum(sizes_bytes.values()), role="communication", before=True, after=True))
    return draft.finish()


def _broadcast_buffers(graph: Graph, draft: Draft, at: int, group: Group) -> None:
    """Forward first waits for rank 0's buffers. They travel as one, and are copied back singly."""
    buffers = [value for value in graph.values if value.role == "buffer" and value.size_bytes]
    if not buffers:
        return
    size_bytes = sum(value.size_bytes * value.copies for value in buffers)
    first, sent = graph.nodes[at], [draft.add(Value(0))]
    action = communicating(CollectiveOp("broadcast", size_bytes, group))
    nodes = [first.beside(action, (), sent), waiting(first, sent)]
    if not any(_fills_bucket(node) for node in graph.nodes if accumulates(node)):
        launches = len({value.dtype for value in buffers}) + sum(value.copies for value in buffers)
        copies = streaming("elementwise", size_bytes, "uint8", passes=4)._replace(launches=launches)
        nodes.append(first.beside(Action.of("copy of the buffers", copies), added=DDP_COPY))
    draft.before[at] += [node._replace(batches="first") for node in nodes]


def _buckets(
    runs: list[tuple[int, int]], gradients: dict[int, Value | None]
) -> dict[tuple[int, int, int], list[int]]:
    """Map the node that fills a bucket, its bytes and `expert_gpus` to the copies that do so.

    A bucket holds one dtype, and the experts have their own. It may span blocks, so the copies of
    a folded block differ.
    """
    filled_bytes: Counter[tuple[str, int]] = Counter()
    buckets: dict[tuple[int, int, int], list[int]] = defaultdict(list)
    for at, copy in runs:
        if gradient := gradients[at]:
            kind = gradient.dtype or "float32", gradient.expert_gpus
            filled_bytes[kind] += math.ceil(gradient.size_bytes)
        limit_bytes = _BUCKET_BYTES if buckets else _FIRST_BUCKET_BYTES
        for kind, size_bytes in list(filled_bytes.items()):
            if size_bytes >= limit_bytes or (size_bytes and (at, copy) == runs[-1]):
                buckets[at, filled_bytes.pop(kind), kind[1]].append(copy)
    return buckets


def _gradient(graph: Graph, node: Node, group: Group) -> Value | None:
    """A node's gradient. It may be a part of a larger value, or one GPU's part of the tensor."""
    value, specs = gradient_of(graph, node), tensors_in(node.action.call.inputs)
    if value is None or not specs or not _is_shared(graph, whole := graph.values[value], group):
        return None
    dtype = whole.dtype or specs[0].dtype
    size_bytes = min(whole.size_bytes, specs[0].numel * dtype_bytes(dtype))
    return Value(size_bytes, dtype, expert_gpus=expert_gpus_of(graph, whole))


def _is_shared(graph: Graph, gradient: Value, group: Group) -> bool:
    """Whether another GPU has a gradient of the same weight. An expert may be on only one."""
    return same_experts(group, expert_gpus_of(graph, gradient)).gpus > 1


def _fills_bucket(node: Node) -> bool:
    """Whether it was recorded under DDP, whose copies are then in the trace already."""
    return any("reducer" in c.name or "allreduce" in c.name for c in node.action.call.children)


def _adds(node: Node) -> bool:
    return any(child.name == "aten::add_" for child in node.action.call.children)


def _copies(elements: float, dtype: str) -> Action:
    copy = streaming("elementwise", elements, dtype, passes=2)
    return Action.of("copy to the bucket and back", copy, copy)


def _in_last(node: Node) -> Node:
    return node._replace(batches="last")
