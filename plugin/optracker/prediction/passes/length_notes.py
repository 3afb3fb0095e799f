"""What a trace at one length leaves open about another. Each note comes with its doubt."""

import math
import re
from collections.abc import Iterator

from optracker.costs.arguments import number
from optracker.costs.attention import has_window
from optracker.costs.work import Attention
from optracker.prediction.graph import Action, Graph, Node
from optracker.prediction.graph.sequence import LOOKUP, Sequence, Start, Table
from optracker.trace import tensors_in

_NOTABLE_SHARE = 0.01
FLASH, FLEX = "optracker::flash_attention", "optracker::flex_attention"
# The models of transformers whose configs may set a window. A trace shows it only beyond it.
_WINDOWED = re.compile(
    r"modeling_(mistral|ministral|gemma[23]|gpt_oss|phi3|starcoder2|cohere2|olmo3|modernbert)"
)

_Notes = Iterator[tuple[str, float]]


def place_of(graph: Graph, node: Node) -> str:
    return graph.module_of(node) or graph.operations[node.op].source or "the model"


def is_packed(graph: Graph, action: Action) -> bool:
    """Whether flash-attn was given more documents than the batch has samples."""
    if action.call.name != FLASH:
        return False
    tokens = math.prod(tensors_in(action.call.inputs)[0].shape[:-2])
    return tokens > 1.01 * (graph.facts.batch_size or 1) * number(action.call, -4, 1)


def is_sparse(action: Action) -> bool:
    """Whether flex attention's mask keeps fewer scores than a causal one does."""
    return action.call.name == FLEX and number(action.call, -1, 1.0) < 0.5


def length_notes(
    old: Graph,
    new: Graph,
    sequence: Sequence,
    starts: tuple[Start, ...],
    length: int | None,
    ratio: float,
) -> _Notes:
    """`new` is `old` with `ratio` times the tokens. `length` is None if they are only split."""
    total = sum(_flops(old, node) for node in old.nodes) or 1
    pairs = zip(old.nodes, new.nodes, strict=True)
    if (fixed := sum(_flops(old, a) for a, b in pairs if a is b) / total) >= _NOTABLE_SHARE:
        note = f"{fixed:.0%} of the products' FLOPs were not seen to have the sequence, and stay."
        yield note, _doubt_if_fixed(fixed, ratio)
    if length:
        yield from _of_tables(old, sequence, starts, length)
        yield from _of_other_lengths(old, sequence, starts, ratio)
        yield from _of_attention(new, ratio)


def _flops(graph: Graph, node: Node) -> float:
    return sum(work.flops for work in node.action.works if work.is_product) * graph.copies_of(node)


def _doubt_if_fixed(share: float, ratio: float) -> float:
    return min(abs(math.log(ratio / (share + ratio * (1 - share)))), 1.0)


def _of_tables(graph: Graph, sequence: Sequence, starts: tuple[Start, ...], length: int) -> _Notes:
    tables, of_words = list(sequence.tables), {start.op for start in starts}
    for at, node in enumerate(graph.nodes):
        if node.action.call.name == LOOKUP and node.op not in of_words and sequence.dims(at, 1):
            rows = tensors_in(node.action.call.inputs)[0].shape[0]
            if rows >= starts[0].length:  # a table of token types is shorter
                tables.append(Table(node, rows))
    if short := [(rows, place_of(graph, node)) for node, rows in tables if rows < length]:
        rows, place = min(short)
        note = (
            f"A table in {place} holds {rows:,} positions, so the model cannot run {length:,} "
            "tokens until it is longer. The larger table's own memory is not counted."
        )
        yield note, 0.0


def _of_other_lengths(
    graph: Graph, sequence: Sequence, starts: tuple[Start, ...], ratio: float
) -> _Notes:
    first, *others = dict.fromkeys(s.length for s in starts if s.batch == starts[0].batch)
    if others:
        note = (
            f"The model reads sequences of {first:,.0f} and of {others[0]:,.0f} tokens. "
            "sequence_length sets the first, and the others change in proportion."
        )
        yield note, 0.0
    longest = max(start.length for start in starts)
    for at, node in enumerate(graph.nodes):
        if node.action.call.name == "aten::cat" and node.stage == "forward":
            specs = tensors_in(node.action.call.inputs)
            dim = int(number(node.action.call, 1, 0)) % max(len(specs[0].shape), 1)
            parts = [(s.shape[dim], sequence.dims(at, p)) for p, s in enumerate(specs) if s.numel]
            added = sum(size for size, dims in parts if dim not in dims)
            if added > 0.03 * longest and any(dim in dims for _, dims in parts):
                note = (
                    f"{place_of(graph, node)} joins {added:,} other positions to the sequence. "
                    "They are taken to change in proportion."
                )
                yield note, _doubt_if_fixed(added / (added + longest), ratio)
                return


def _of_attention(graph: Graph, ratio: float) -> _Notes:
    nodes = [n for n in graph.nodes if any(isinstance(w.shape, Attention) for w in n.action.works)]
    share = sum(_flops(graph, n) for n in nodes) / (sum(_flops(graph, n) for n in graph.nodes) or 1)
    actions = {node.action for node in nodes}
    shapes = [w.shape for a in actions for w in a.works if isinstance(w.shape, Attention)]
    if_square = abs(math.log1p(share * (ratio - 1)))
    if any(is_packed(graph, action) for action in actions):
        note = "Packed documents are taken to keep their lengths, so attention grows in proportion."
        yield note, min(if_square, 1.0)
    elif any(map(is_sparse, actions)):
        note = "Each query of flex attention is taken to see as many keys as in the trace."
        yield note, min(if_square, 1.0)
    elif any(s.backend == "flex" and s.keys == s.queries for s in shapes):
        note = "Flex attention skipped no block in the trace, and is taken to skip none now."
        yield note, math.log1p(share)
    elif any(shape.masked for shape in shapes):
        note = (
            "Attention has a mask, so its kernel computes all scores, also those outside a window "
            "or a document. It is taken to keep the mask at this length."
        )
        yield note, math.log1p(share / 2) if ratio < 1 and _may_have_window(graph) else 0.0
    elif ratio > 1 and shapes and _may_have_window(graph) and not any(map(has_window, shapes)):
        note = (
            "If this model has a sliding window, the traced samples were too short to show it. "
            "Beyond it, transformers gives SDPA a mask, which is slower, and flash-attn the "
            "window, which is faster. Trace samples that are longer than the window."
        )
        yield note, math.log1p(2 * share)


def _may_have_window(graph: Graph) -> bool:
    return any(_WINDOWED.search(source or "") for source in {op.source for op in graph.operations})
