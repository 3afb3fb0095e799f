"""Finds attention that is written as two products and a softmax, and makes it one fused call."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from optracker.costs import count
from optracker.costs.arguments import integer, integers, number, tensor
from optracker.costs.attention import SDPA
from optracker.costs.registry import backward_of
from optracker.costs.work import Matmul
from optracker.prediction.graph import AUTOCAST, Action, Draft, Graph, Node, Value
from optracker.prediction.graph.layout import factors
from optracker.prediction.passes.autocast import CASTS
from optracker.prediction.passes.native import SUMS
from optracker.prediction.passes.strides import strides_of
from optracker.trace import Call, TensorSpec, tensors_in
from optracker.trace.caching import computed_once

_COPIES = {name.removeprefix("aten::") for name in CASTS} | {AUTOCAST, "contiguous", "clone"}
_FORWARD = ("forward", "rerun")


@dataclass(eq=False)
class Handwritten:
    """A product of two activations, and what has been done to its result since.

    Attributes:
        nodes: Their positions, from the first product to the second.
        inner: The values that a fused kernel would not make.
        after: The nodes that view the weights or average them later, to no end.
        masks: What is added to the scores or selects among them.
        weights: The softmax's input.
    """

    nodes: list[int]
    inner: set[int]
    after: list[int] = field(default_factory=list)
    masks: list[tuple[int, TensorSpec]] = field(default_factory=list)
    weights: TensorSpec | None = None
    dropout: float = 0.0
    is_complete: bool = False
    is_averaged: bool = False
    is_used_elsewhere: bool = False
    is_causal: bool = False
    learns_mask: bool = False


@computed_once
def handwritten_attentions(graph: Graph) -> list[Handwritten]:
    """Those that `scaled_dot_product_attention` can replace."""
    return _Finder(graph).run() if graph.has_dataflow else []


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph, values = graph, graph.values
        self._batched = {at for at, value in enumerate(values) if value.role == "input"}
        self._learned = {at for at, value in enumerate(values) if value.role == "parameter"}
        self._owners: dict[int, Handwritten] = {}

    def run(self) -> list[Handwritten]:
        graph, started = self._graph, []
        for at, node in enumerate(graph.nodes):
            if node.stage == "backward":
                continue
            for derived in (self._batched, self._learned):
                if not derived.isdisjoint(node.reads):
                    derived.update(node.writes + node.updates)
            owners = [self._owners[value] for value in node.reads if value in self._owners]
            first = owners[0] if owners else None
            for value in node.writes:  # a rerun makes its values anew
                self._owners.pop(value, None)
            for other in owners:
                other.is_used_elsewhere |= other is not first
            if first and not first.is_used_elsewhere and self._continues(first, node):
                (first.after if first.is_complete else first.nodes).append(at)
                first.is_complete |= node.action.has_product
                if not node.action.has_product:
                    self._own(first, node)
                continue
            if first:
                first.is_used_elsewhere = True
            if node.stage in _FORWARD and _product(node) and self._has_no_weight(node):
                started.append(found := Handwritten([at], set()))
                self._own(found, node)
                call = node.action.call
                if "add" in call.name and number(call, 3, 1):
                    found.masks.append((node.reads[0], tensor(call, 0)))
        return [self._with_kind_of_mask(each) for each in started if self._can_be_fused(each)]

    def _own(self, found: Handwritten, node: Node) -> None:
        found.inner.update(node.writes)
        self._owners |= dict.fromkeys(node.writes, found)

    def _has_no_weight(self, node: Node) -> bool:
        return all(self._graph.values[value].parameter is None for value in node.reads)

    def _continues(self, found: Handwritten, node: Node) -> bool:
        """Whether the node is a step of attention. It notes what the step adds."""
        call = node.action.call
        name = call.name.removeprefix("aten::").rstrip("_")
        pairs = zip(node.reads, tensors_in(call.inputs), strict=False)
        others = [(value, spec) for value, spec in pairs if value not in found.inner]
        if not node.action.works:
            return not node.action.syncs
        if found.is_complete:  # nn.MultiheadAttention returns the mean over the heads
            is_mean = name == "mean" and integers(call, 1) == (1,) and not found.is_averaged
            found.is_averaged |= is_mean
            return is_mean
        if name in _COPIES or name == "reshape":
            return True
        if found.weights is not None:
            if name == "dropout":
                found.dropout = number(call, 1, 0.1)
            return name == "dropout" or self._sums_over_keys(found, node)
        if name == "softmax":
            found.weights = scores = tensor(call, 0)
            return integer(call, 1, -1) in (-1, len(scores.shape) - 1)
        if name in ("add", "sub", "masked_fill", "where"):
            found.masks += [(value, spec) for value, spec in others if spec.numel > 1]
            return True
        # A live trace shows a Python number as a tensor that the operator makes.
        is_constant = all(
            spec.numel == 1 and (value not in self._learned or value in node.writes)
            for value, spec in others
        )
        is_row_maximum = name in ("amax", "max") and not others
        return is_row_maximum or (name in ("mul", "div") and bool(others) and is_constant)

    def _sums_over_keys(self, found: Handwritten, node: Node) -> bool:
        first, second = _product(self._graph.nodes[found.nodes[0]]), _product(node)
        pair = factors(node.action.call)
        if not (first and second and pair and found.weights) or "add" in node.action.call.name:
            return False
        sides = [side for side, (at, _) in enumerate(pair) if node.reads[at] in found.inner]
        return (
            len(sides) == 1
            and strides_of(pair[sides[0]][1])[-1 - sides[0]] == 1
            and second.k == found.weights.shape[-1]
            and first.batch * first.m * first.n == found.weights.numel
        )

    def _can_be_fused(self, found: Handwritten) -> bool:
        is_kept = any(self._graph.values[value].after for value in found.inner)
        return found.is_complete and not found.is_used_elsewhere and not is_kept

    def _with_kind_of_mask(self, found: Handwritten) -> Handwritten:
        """A trace has no values, so a square mask that all samples and heads share is causal."""
        found.learns_mask = any(value in self._learned for value, _ in found.masks)
        if len(found.masks) == 1 and not (found.learns_mask or found.is_averaged):
            ((value, mask),) = found.masks
            is_square = len(mask.shape) > 1 and mask.shape[-1] == mask.shape[-2]
            is_shared = value not in self._batched and math.prod(mask.shape[-3:-2]) == 1
            found.is_causal = is_square and is_shared
        return found


def _product(node: Node) -> Matmul | None:
    shapes = [work.shape for work in node.action.works if work.is_product]
    pair = factors(node.action.call) if len(shapes) == 1 else None
    is_whole = pair and pair[1][0] < len(node.reads) and node.action.call.name != "aten::linear"
    return shapes[0] if is_whole and isinstance(shapes[0], Matmul) else None


def fuse_attention(graph: Graph, attentions: list[Handwritten], shares_heads: bool) -> Graph:
    """`shares_heads`: a causal call gets its key and value heads as they were before repeating."""
    draft, saved = Draft(graph), dict[int | None, int]()
    readers, backward = defaultdict(list), defaultdict(list)
    for at, node in enumerate(graph.nodes):
        for value in node.reads:
            readers[value].append(at)
        if node.stage == "backward":
            backward[node.forward_id].append(at)
    for found in attentions:
        last = graph.nodes[found.nodes[-1]]
        ids = {graph.nodes[at].forward_id for at in found.nodes}
        gradients = sorted(at for each in ids for at in backward[each])
        group = _repeats(graph, found) if shares_heads and found.is_causal else 1
        call, inputs = _fused_call(graph, found, group)
        outputs = [v for v in last.writes if not set(readers[v]) <= set(gradients)]
        rows = math.prod(tensor(call, 0).shape[:-1])
        is_first_run = last.forward_id not in saved
        if is_first_run:  # backward needs the log-sum-exp of each row
            saved[last.forward_id] = draft.add(Value(4 * rows))
        kept = (*(outputs or last.writes[-1:]), saved[last.forward_id])
        for at in found.nodes + found.after:
            draft.nodes[at] = graph.nodes[at].emptied()
        action = Action(call, count(call), "operator")
        draft.nodes[found.nodes[-1]] = last._replace(action=action, reads=inputs, writes=kept)
        if is_first_run:
            _fuse_backward(draft, found, gradients, readers, last.writes)
    return draft.finish()


def _repeats(graph: Graph, found: Handwritten) -> int:
    """How many heads of queries share one of keys, which `expand` and `reshape` have repeated."""
    start = found.nodes[0]
    keys = graph.nodes[start].reads[-1]
    makers = (node for node in reversed(graph.nodes[:start]) if keys in node.writes)
    specs = tensors_in(next(makers, graph.nodes[start]).action.call.inputs)
    is_expanded = specs and len(specs[0].shape) == 5 and not strides_of(specs[0])[2]
    return specs[0].shape[2] if is_expanded else 1


def _fused_call(graph: Graph, found: Handwritten, group: int) -> tuple[Call, tuple[int, ...]]:
    """The call of `scaled_dot_product_attention`, and the values that it reads."""
    first, last = graph.nodes[found.nodes[0]], graph.nodes[found.nodes[-1]]
    scoring, mixing = _product(first), _product(last)
    assert scoring and mixing and found.weights
    keys, heads = found.weights.shape[-1], scoring.batch
    queries = found.weights.numel // (heads * keys)
    value_dim = mixing.batch * mixing.m * mixing.n // (heads * queries)
    samples = math.gcd(heads, found.weights.shape[0] if len(found.weights.shape) > 3 else 1)
    dtype = next(work.dtype for work in last.action.works if work.is_product)
    own, shared = heads // samples, max(heads // samples // group, 1)
    shapes = ((own, queries, scoring.k), (shared, keys, scoring.k), (shared, keys, value_dim))
    operands = [TensorSpec((samples, *shape), dtype) for shape in shapes]
    reads = [first.reads[at] for at, _ in factors(first.action.call) or ()]
    reads += [value for value in last.reads if value not in found.inner][:1]
    mask = None
    if found.masks and not found.is_causal:
        value, spec = max(found.masks, key=lambda pair: pair[1].numel)
        mask = TensorSpec(spec.shape, dtype)
        reads.append(value)
    return Call(SDPA, (*operands, mask, found.dropout, found.is_causal)), tuple(reads)


def _fuse_backward(
    draft: Draft,
    found: Handwritten,
    positions: list[int],
    readers: dict[int, list[int]],
    copies: tuple[int, ...],
) -> None:
    """Sums with other gradients stay, and so do the sums that make a learned mask's."""
    nodes, forward = draft.nodes, draft.nodes[found.nodes[-1]]
    assert found.weights
    scores = found.weights.shape[-2:]

    def stays(node: Node) -> bool:
        name, specs = node.action.call.name, tensors_in(node.action.call.inputs)
        if name in (*SUMS, AUTOCAST):
            return all(spec.shape[-2:] != scores for spec in specs)
        return name == "aten::sum" and found.learns_mask

    merged = [at for at in positions if not stays(nodes[at])]
    if not (working := [at for at in merged if nodes[at].action.works]):
        return
    made = [value for at in merged for value in nodes[at].writes]
    writes = [value for value in made if not set(readers[value]) <= set(merged)]
    given = [v for v in nodes[working[0]].reads if v not in found.inner and v not in copies]
    call = backward_of(forward.action.call)
    # The kernel sums the query's gradient in fp32.
    scratch = draft.add(Value(4 * tensor(forward.action.call, 0).numel))
    fused = Node(
        Action(call, count(call), "node"),
        nodes[working[0]].op,
        "backward",
        (*given, *forward.reads, *forward.writes),
        (*writes, scratch),
        holds=nodes[working[0]].holds,
        forward_id=forward.forward_id,
    )
    for at in merged:
        nodes[at] = nodes[at].emptied()
    nodes[working[0]] = fused
