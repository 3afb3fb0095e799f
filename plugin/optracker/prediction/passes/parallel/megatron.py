"""Megatron's recipe: half-precision weights, whole gradients in fp32, and fp32 master weights.

Its collectives are those of DDP or ZeRO-1. They work in place, on buffers that are never freed.
"""

from dataclasses import replace
from functools import cache

from optracker.costs.arguments import FLOATS
from optracker.costs.work import Matmul, streaming
from optracker.prediction.graph import (
    DDP_COPY,
    FSDP_COPY,
    NOTHING,
    Action,
    Draft,
    Graph,
    Node,
    Value,
)
from optracker.prediction.memory import CACHE
from optracker.prediction.passes.parallel.collectives import (
    accumulates,
    communicating,
    is_trained,
    model_passes,
    waiting,
)
from optracker.trace import RunFacts, dtype_bytes

NANOTRON = "nanotron"
"""The framework whose recipe is Megatron's, without its fused sums and its sharded reduction."""

_DOUBT = 0.1  # judged: such a job runs its own kernels, which are timed as torch's


def follows_megatron(facts: RunFacts) -> bool:
    """Whether the job has this recipe, and its trace does not show it. A live trace does."""
    return bool(facts.gradient_dtype and facts.optimizers) and facts.origin == "dry"


def hold_as_megatron(graph: Graph, dtype: str, is_sharded: bool) -> Graph:
    """Replace the buffers and copies of DDP or ZeRO-1 with gradients that stay.

    Args:
        graph: With its trained weights and their gradients in fp32.
        dtype: That of the model's weights.
        is_sharded: Whether it holds the gathered weights already.
    """
    draft, wide = Draft(graph), graph.facts.gradient_dtype or "float32"
    made = {value for node in graph.nodes for value in node.writes}
    gradients = []
    for at, value in enumerate(graph.values):
        if is_trained(graph, value):
            draft.values[at] = value._replace(role="optimizer_state")
        elif value.role == "communication" and value.before:
            if is_sharded:
                draft.values[at] = value._replace(role="buffer")
            else:  # nanotron leaves DDP its buckets, in the weights' dtype
                draft.values[at] = value.in_dtype(dtype).scaled(graph.facts.framework == NANOTRON)
        elif value.role == "gradient" and at not in made and not value.after:
            draft.values[at] = value.scaled(0)  # the last step's
        elif value.role == "gradient" and value.dtype in FLOATS:
            draft.values[at] = value.in_dtype(wide)._replace(before=True, after=True)
            gradients.append(at)
    for at, node in enumerate(graph.nodes):
        if node.action.added in (DDP_COPY, FSDP_COPY):
            draft.nodes[at] = node.doing(NOTHING)
    _add_in_place(graph, draft, made.intersection(gradients), dtype)
    weights = [at for at, value in enumerate(graph.values) if is_trained(graph, value)]
    for name, kind, ids, passes in (
        ("copy of the master weights", "cast", weights, 1 + dtype_bytes(dtype) / 4),
        ("zeroing of the gradients", "fill", gradients, dtype_bytes(wide) / 4),
    ):
        elements = sum(graph.values[at].elements * graph.values[at].copies for at in ids)
        action = Action.of(name, streaming(kind, elements, "float32", passes))
        for at in _last_of_update(graph):
            draft.after[at].append(graph.nodes[at].beside(action, ids))
    return draft.finish(doubt=_DOUBT)


def _add_in_place(graph: Graph, draft: Draft, gradients: set[int], dtype: str) -> None:
    """Megatron's matmuls add to a gradient themselves. Any other kernel makes a temporary.

    nanotron has no such matmuls, and adds its temporaries when backward has ended.
    """
    fuses, values = graph.facts.framework != NANOTRON, draft.values
    ends = [each.positions[-1] for each in model_passes(graph) if each.backward]
    in_matmul, adding = cache(_adding_matmul), cache(_adding)
    temporaries: dict[int, int] = {}
    stand_ins: dict[object, Value] = {}
    for at, node in enumerate(draft.nodes):
        for gradient in gradients.intersection(node.writes):
            value = values[gradient]
            if fuses and node.action.has_product and value.parameter is not None:
                node = node._replace(
                    action=in_matmul(node.action, value.elements, value.dtype, dtype),
                    writes=tuple(each for each in node.writes if each != gradient),
                    updates=(*node.updates, gradient),
                    reads=(*node.reads, gradient),
                )
                stand_ins[graph.parameters[value.parameter].shape] = value.in_dtype(dtype)
            else:
                temporaries[gradient] = draft.add(value.temporary().in_dtype(dtype))
        draft.nodes[at] = node.renamed(temporaries)
        for gradient in temporaries.keys() & (
            node.reads + node.writes if accumulates(node) else ()
        ):
            value, temporary = values[gradient], temporaries.pop(gradient)
            add = adding(value.elements, value.dtype, dtype)
            draft.after[at].append(node.beside(add, [temporary, gradient]))
            for end in [] if fuses else [end for end in ends if end >= at][:1]:
                draft.after[end].append(waiting(graph.nodes[end], [temporary]))
    # Autograd wants a gradient all the same. TransformerEngine keeps an empty one of each shape.
    for value in stand_ins.values():
        draft.add(Value(value.size_bytes, dtype, "buffer", before=True, after=True))


def _adding_matmul(action: Action, elements: float, wide: str, narrow: str) -> Action:
    """It reads and writes the wide gradient, where it wrote a narrow one."""
    more_bytes = elements * (2 * dtype_bytes(wide) - dtype_bytes(narrow))
    works = list(action.works)
    for at in [at for at, work in enumerate(works) if isinstance(work.shape, Matmul)][-1:]:
        works[at] = works[at]._replace(moved_bytes=works[at].moved_bytes + more_bytes)
    return replace(action, works=tuple(works))


def _adding(elements: float, wide: str, narrow: str) -> Action:
    work = streaming("cast", elements, wide, 2 + dtype_bytes(narrow) / dtype_bytes(wide))
    return replace(Action.of("sum of the gradients", work), dispatch="operator")


def shard_as_nanotron(graph: Graph) -> Graph:
    """Its ZeRO all-reduces the gradients. It gathers the weights through two flat copies."""
    draft, gathered_bytes = Draft(graph), 0.0
    for at, node in enumerate(graph.nodes):
        collective = node.action.collective
        if collective and node.batches == "last" and collective.kind == "reduce_scatter":
            draft.nodes[at] = node.doing(communicating(collective._replace(kind="all_reduce")))
        elif collective and node.batches == "first":
            gathered_bytes += collective.size_bytes * graph.copies_of(node)
    for at in _last_of_update(graph):
        # One copy is a single tensor, which no cached block can hold. It is a pool of its own.
        copy = Value(gathered_bytes, role="communication")
        copies = [draft.add(copy), draft.add(copy._replace(stream="weights"))]
        draft.after[at].append(graph.nodes[at].beside(NOTHING, (), copies))
    return draft.finish()


def record_streams(graph: Graph) -> Graph:
    """Before torch 2.8, the allocator cannot reuse a collective's input until the GPU has sent it.

    The host runs ahead, so the partial sums of a whole forward pass stay in the cache. Megatron
    and torchtitan turn that off with `TORCH_NCCL_AVOID_RECORD_STREAMS`, and nanotron does not.
    """
    draft = Draft(graph)
    for node in graph.nodes:
        collective = node.action.collective
        if node.stage == "forward" and collective and collective.kind == "reduce_scatter":
            draft.add(Value(collective.size_bytes * graph.copies_of(node), stream=CACHE))
    return draft.finish()


def _last_of_update(graph: Graph) -> list[int]:
    """The position of its last node outside the folded blocks, if there is an update."""
    nodes = enumerate(graph.nodes)
    return [at for at, n in nodes if n.stage == "optimizer" and n.op not in graph.standing][-1:]


def without_overlap(graph: Graph) -> Graph:
    """Reduce the gradients right before the update, and gather the weights right after it."""
    draft, nodes = Draft(graph), graph.nodes
    moved: dict[str, list[Node]] = {"last": [], "first": []}
    ends = [each.positions[-1] for each in model_passes(graph) if each.is_last]
    if len(ends) != 1:
        return graph
    for at, node in enumerate(nodes):
        if node.action.collective and node.batches in moved:
            sent = draft.add(Value(0))
            late = Node(node.action, node.op, "optimizer", writes=(sent,))
            moved[node.batches] += late, waiting(late, [sent])
            draft.nodes[at] = node.doing(NOTHING)
    update = [at for at in range(ends[0], len(nodes)) if nodes[at].stage == "optimizer"]
    draft.after[ends[0]] += moved["last"]
    draft.after[max(update + ends)] += moved["first"]
    return draft.finish()
