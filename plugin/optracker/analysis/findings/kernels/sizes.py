"""The finding of layers whose sizes keep them off the fast tensor-core kernels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations

from optracker.analysis import units
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.costs import Work
from optracker.costs.convolution import convolve
from optracker.costs.matmul import gemm
from optracker.costs.work import Attention, Convolution, Matmul
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Action, Graph, Node

_ALIGNMENT = 8  # half-precision elements in 16 bytes
_TILE = 64
_MOST_GROWTH = 1.03  # that a whole tile is worth
_LEAST_FLOPS_SHARE = 0.002
_MOST_LEADS = 3


@finding
def odd_size(job: Job) -> Iterator[Lead]:
    graph = job.graph_after("precision")
    groups = _layers_by_odd_sizes(graph)
    works = (work for action in graph.actions for work in action.works)
    heads = {work.shape.head_dim for work in works if isinstance(work.shape, Attention)}

    def flops(nodes: list[Node]) -> float:
        return sum(w.flops * graph.copies_of(node) for node in nodes for w in node.action.works)

    least_flops = _LEAST_FLOPS_SHARE * flops(graph.nodes) if groups else 0
    for sizes in sorted(groups, key=lambda sizes: flops(groups[sizes]))[-_MOST_LEADS:]:
        if flops(groups[sizes]) < least_flops:
            continue
        by_line = defaultdict(list)
        for node in groups[sizes]:
            by_line[users_line(graph.operations[node.op])].append(node)
        line = max(by_line, key=lambda line: flops(by_line[line]))
        # The heads must still divide a width, so each of them is padded.
        padding = {d: _next_multiple(d, _ALIGNMENT) for d in heads if d % _ALIGNMENT}
        padding = {d: new for d, new in padding.items() if any(size % d == 0 for size in sizes)}
        padding |= {size: _padded(size, padding) for size in sizes}
        named = [s for s in sorted(sizes) if not any(s % t == 0 for t in sizes - {s})][:3]
        old, new = ([f"{n:,}" for n in each] for each in (named, map(padding.get, named)))
        yield Lead(
            "odd_size",
            f"A layer's size of {units.listed(old)} misses the fast tensor-core kernels.",
            f"Pad it to {units.listed(new)}.",
            Fix(passes=(Pass(_with_sizes, tuple(sorted(padding.items())), "precision"),)),
            line,
            graph.module_of(by_line[line][0]),
            tuple(filter(None, by_line)),
        )


def _layers_by_odd_sizes(graph: Graph) -> dict[frozenset[int], list[Node]]:
    """Forward products with odd weights. Sizes that meet in a layer only help if all are padded."""
    weights = _weight_shapes(graph)
    odd = {a: frozenset(s for w in a.works for s in _odd_sizes(w, weights)) for a in graph.actions}
    groups: dict[frozenset[int], list[Node]] = {}
    for node in graph.nodes:
        if node.stage == "forward" and (sizes := odd[node.action]):
            met = [group for group in groups if group & sizes]
            groups[sizes.union(*met)] = [*(n for group in met for n in groups.pop(group)), node]
    return groups


def _weight_shapes(graph: Graph) -> set[frozenset[int]]:
    return {frozenset(each.shape) for each in graph.parameters if len(each.shape) == 2}


def _odd_sizes(work: Work, weights: set[frozenset[int]]) -> frozenset[int]:
    """A size under 8, such as an image's colours or one output, is taken to be meant."""
    shape, sizes = work.shape, frozenset[int]()
    if isinstance(shape, Matmul) and not shape.aligned:
        sides = map(frozenset, combinations((shape.n, shape.k, shape.m), 2))
        sizes = next((pair for pair in sides if pair in weights), sizes)
    elif isinstance(shape, Convolution) and shape.groups == 1:
        sizes = frozenset([shape.in_channels, shape.out_channels])
    return frozenset(size for size in sizes if size % _ALIGNMENT and size > _ALIGNMENT)


def _next_multiple(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded(size: int, heads: dict[int, int]) -> int:
    for head, padded in heads.items():
        if size % head == 0:
            return size // head * padded
    tiled = _next_multiple(size, _TILE)
    return tiled if tiled <= _MOST_GROWTH * size else _next_multiple(size, _ALIGNMENT)


def _with_sizes(graph: Graph, *padding: tuple[int, int]) -> Graph:
    """Only the products change. The few more elements cost the other kernels little."""
    new, weights = dict(padding), _weight_shapes(graph)

    def padded(work: Work) -> Work:
        shape = work.shape
        if isinstance(shape, Attention) and shape.head_dim in new:
            return work._replace(shape=shape._replace(head_dim=new[shape.head_dim]))
        if new.keys().isdisjoint(_odd_sizes(work, weights)):
            return work
        if isinstance(shape, Convolution):
            ins, outs = (new.get(size, size) for size in (shape.in_channels, shape.out_channels))
            return convolve(shape._replace(in_channels=ins, out_channels=outs), work.dtype)
        assert isinstance(shape, Matmul)
        m, n, k = (new.get(size, size) for size in (shape.m, shape.n, shape.k))
        is_aligned = min(m, n, k) >= _ALIGNMENT
        return gemm(Matmul(shape.batch, m, n, k, is_aligned), work.dtype, round(work.launches))

    @cache
    def changed(action: Action) -> Action:
        return replace(action, works=tuple(map(padded, action.works)))

    nodes = [n.doing(changed(n.action)) if n.action.has_product else n for n in graph.nodes]
    return replace(graph, nodes=nodes)
