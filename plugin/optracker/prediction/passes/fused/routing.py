"""The routing of a mixture of experts, as Liger fuses it into the experts' grouped matmuls.

The matmuls gather their rows themselves, forward and backward, so no sorted copy of the tokens or
of their gradient is made. One kernel sums each token's results. Backward computes the gate again.
"""

from dataclasses import replace
from itertools import pairwise

from optracker.costs.work import Work
from optracker.prediction.graph import AUTOCAST, Action, Added, Draft, Graph, Node, Value
from optracker.prediction.passes.fused.flow import CAST_NAMES, Flow, flow_of, take_out
from optracker.trace import Call

_GATHERS = ("index", "index_select")
_CASTS = frozenset({AUTOCAST, *CAST_NAMES})
_COMBINING = _CASTS | {*_GATHERS, "index_copy_", "mul"}
_NAME = "fused routing"
_FLOPS_PER_RELOADED_BYTE = 200  # fitted on an H100, to Liger's sweep over the tokens
_NOT_FOLLOWED = "Liger also fuses the experts' routing, which is predicted as the model has it."


def fuse_routing(graph: Graph) -> Graph:
    flow, draft, names = flow_of(graph), Draft(graph), dict[int, int]()
    products = flow.named("_grouped_mm")
    fused = 0
    for up, down in pairwise(products):
        gather, combine = _gather_before(flow, up), _combination_after(flow, down)
        if gather and combine:
            names |= _fuse(flow, draft, gather, combine, down)
            _in_triton(flow, draft, up)
            _in_triton(flow, draft, down)
            fused += 1
    draft.nodes = [node.renamed(names) for node in draft.nodes]
    if products and not fused:
        return draft.finish(_NOT_FOLLOWED, doubt=0.15)
    return draft.finish(doubt=0.08 if fused else 0)


def _gather_before(flow: Flow, product: int) -> int | None:
    rows = flow.nodes[product].reads[0]
    at = flow.maker(rows)
    if at is not None and flow.name(at) in _CASTS and flow.readers(rows) == [product]:
        product, at = at, flow.maker(flow.nodes[at].reads[0])
    is_own = at is not None and flow.only_reader(at) == product
    return at if is_own and flow.name(at) in _GATHERS else None


def _combination_after(flow: Flow, product: int) -> list[int]:
    """The nodes that put the rows back in order, weigh them, and sum those of each token."""
    nodes, values, sums = set[int](), [flow.result(product)], []
    for value in values:
        for at in set(flow.readers(value)) - nodes:
            nodes.add(at)
            if flow.name(at) == "sum":
                sums.append(at)
            elif flow.name(at) in _COMBINING:
                values += flow.nodes[at].updates or [flow.result(at)]
            else:
                return []
    for part in sums if len(sums) > 1 else ():  # transformers sums many tokens in chunks.
        while (reader := flow.only_reader(part)) and flow.name(part) != "cat":
            if flow.name(reader) not in (*_CASTS, "cat"):
                return []
            nodes.add(part := reader)
    return sorted(nodes) if sums else []


def _in_triton(flow: Flow, draft: Draft, product: int) -> None:
    """Triton's tiles load gathered rows anew, and a weight's gradient starts from zeros."""
    runs = flow.runs([product], ())
    for at in (at for run in runs.values() for at in run if flow.nodes[at].action.has_product):
        node = draft.nodes[at]
        flops = sum(work.flops for work in node.action.works)
        made = [flow.values[value] for value in node.writes]
        zeros_bytes = sum(value.size_bytes for value in made if value.parameter is not None)
        moved_bytes = flops / _FLOPS_PER_RELOADED_BYTE + zeros_bytes
        more = Work("fused", "float32", 0, moved_bytes, launches=0)
        draft.nodes[at] = node.doing(replace(node.action, works=(*node.action.works, more)))


def _fuse(flow: Flow, draft: Draft, gather: int, combine: list[int], down: int) -> dict[int, int]:
    """Returns the values that are no longer made, each with the one that is read in its place."""
    tokens, rows, outputs = flow.nodes[gather].reads[0], flow.result(gather), flow.result(down)
    names = {rows: tokens}

    def put(at: int, reads: list[int], writes: list[int], streams: bool = True) -> None:
        sizes = [draft.values[value] for value in (*reads, *writes)]
        largest, old = max(sizes, key=lambda value: value.size_bytes), draft.nodes[at]
        moved_bytes = streams * sum(value.size_bytes for value in sizes)
        work = Work("fused", largest.dtype or "float32", 0, moved_bytes, streams * largest.elements)
        action = Action(Call(_NAME), (work,), "function", added=Added(_NAME))
        ids = tuple(reads), tuple(writes), (), old.holds
        draft.nodes[at] = Node(action, old.op, old.stage, *ids, old.forward_id)

    runs = flow.runs([gather], ())
    backward = flow.backward(runs["backward"], {tokens, rows, *flow.inputs([gather])})
    take_out(draft, (*runs["forward"], *runs["rerun"], *backward.nodes))
    if backward.nodes:
        put(backward.nodes[-1], backward.given, backward.results)

    inner = [*flow.written(combine), *(v for at in combine for v in flow.nodes[at].updates)]
    buffers = [at for value in inner for at in flow.writers[value][:1]]
    inputs = [value for value in flow.inputs(combine) if value not in inner]
    runs = flow.runs([*combine, *buffers], inner)
    backward = flow.backward(runs["backward"], {*inner, *inputs})
    take_out(draft, (*runs["forward"], *runs["rerun"], *backward.nodes))
    ended = draft.add(Value(0))  # All is one autograd function, which a checkpoint runs whole.
    for run in filter(None, (runs["forward"], runs["rerun"])):
        put(run[-1], inputs, [flow.result(combine[-1]), ended])
    if backward.nodes and backward.given:
        spread = [v for v in backward.results if flow.elements(v) == flow.elements(outputs)]
        names |= dict.fromkeys(spread, max(backward.given, key=flow.elements))
        shares = [value for value in backward.results if value not in spread]
        gated = flow.nodes[down].reads[0]
        put(backward.nodes[0], [*backward.given, ended], [*shares, gated], streams=False)
        for at in runs["backward"]:
            holds = tuple(value for value in draft.nodes[at].holds if value != outputs)
            draft.nodes[at] = draft.nodes[at]._replace(holds=holds)
    return names
