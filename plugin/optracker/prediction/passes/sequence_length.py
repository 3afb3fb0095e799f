"""Another length of the samples: each tensor grows as often as it has the sequence's axis."""

from dataclasses import replace
from functools import cache
from operator import is_
from statistics import fmean
from typing import Any

from optracker.costs import Work
from optracker.costs.attention import SDPA, attend, lengthened
from optracker.costs.work import Attention, Matmul, Rows
from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Rewrite
from optracker.prediction.graph import Action, Draft, Graph
from optracker.prediction.graph.axes import name_axes
from optracker.prediction.graph.ir import Axis
from optracker.prediction.graph.sequence import Sequence, Start, power_of, starts_of
from optracker.prediction.options import Options
from optracker.prediction.passes.length_notes import is_packed, is_sparse, length_notes, place_of
from optracker.prediction.passes.resizing import resized, with_lookup_launches
from optracker.trace import Trace, tensors_in
from optracker.trace.caching import computed_once

NO_SEQUENCE = "needs samples that are sequences, such as token ids, and the trace shows none"

_SEQUENCE: tuple[Axis, ...] = ("sequence",)


class SequenceLength(Feature):
    name = "sequence_length"
    needs = "dataflow"

    def recorded(self, trace: Trace) -> dict[str, Any]:
        """Where batches vary in length, their mean."""
        steps = zip(map(_lengths, _starts(trace)), trace.records, strict=False)
        known = [(fmean(lengths.values()), s.weight or 1) for lengths, s in steps if lengths]
        mean = sum(n * weight for n, weight in known) / (sum(weight for _, weight in known) or 1)
        return {self.name: round(mean) or None}

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        if recorded.sequence_length is None:
            raise OpTrackerError(
                f"sequence_length {NO_SEQUENCE}. Trace images at the size that you need."
            )

    def apply(self, step: Rewrite) -> None:
        """It also cuts each sequence to one GPU's part, around which `context_parallel` builds."""
        length = step.options.sequence_length if step.changes(self.name) else None
        gpus = step.options.context_parallel
        if (length or gpus > 1) and (starts := _starts_in(step.trace, step.graph)):
            step.apply(change_length, starts, length, gpus)

    def phrase(self, options: Options) -> str | None:
        is_asked = self.name in options.asked
        return f"{options.sequence_length:,} tokens a sample" if is_asked else None


@computed_once
def _starts(trace: Trace) -> list[tuple[Start, ...]]:
    """Of each step. A loader that puts a whole batch into one row shares it between the samples."""
    size = trace.facts.batch_size
    found = [starts_of(step, size) for step in (*trace.records, *trace.validation)]
    is_one_row = all(start.rows == 1 for starts in found[: len(trace.records)] for start in starts)
    samples = (size or 1) if is_one_row else 1
    return [tuple(s._replace(length=s.length / samples) for s in starts) for starts in found]


def _starts_in(trace: Trace, graph: Graph) -> tuple[Start, ...]:
    """A graph has the operations of its step, of which a fix may have changed a few."""
    steps = zip((*trace.records, *trace.validation), _starts(trace), strict=True)
    return next(
        starts for step, starts in steps if any(map(is_, step.operations, graph.operations))
    )


def _lengths(starts: tuple[Start, ...]) -> dict[int | None, float]:
    """The length of each batch of a step is that of its first lookup."""
    return {start.batch: start.length for start in reversed(starts)}


@computed_once
def _followed(_: Graph) -> dict[tuple[Start, ...], tuple[Graph, Sequence]]:
    return {}


def _follow(graph: Graph, starts: tuple[Start, ...]) -> tuple[Graph, Sequence]:
    """The graph with its batch named, and its sequence. Attention decides where ids are square."""
    sequence = Sequence(graph, starts)
    attentions = [
        at
        for at, n in enumerate(graph.nodes)
        if n.action.call.name == SDPA and n.stage == "forward"
    ]
    is_square = all(start.rows == start.length and start.dim == 1 for start in starts)
    if is_square and attentions and not any(_growing(graph, sequence, at)[0] for at in attentions):
        sequence = Sequence(graph, tuple(start._replace(dim=0) for start in starts))
    for node, _ in sequence.tables:
        if any(isinstance(work.shape, Matmul) for work in node.action.works):
            raise OpTrackerError(
                f"The weights of {place_of(graph, node)} are made for the traced length, so the "
                "sequence cannot be resized or split. Trace a model that is built for the length."
            )
    return name_axes(graph, sequence.outermost()), sequence


def change_length(graph: Graph, starts: tuple[Start, ...], length: int | None, gpus: int) -> Graph:
    """Each batch gets `length` tokens a sample, or keeps its own, and each of `gpus` has a part."""
    if starts not in _followed(graph):
        _followed(graph)[starts] = _follow(graph, starts)
    graph, sequence = _followed(graph)[starts]
    draft, changed = Draft(graph), cache(_changed)
    ratios = {batch: (length or old) / old / gpus for batch, old in _lengths(starts).items()}
    mean_ratio = fmean(ratios.values())
    growing: dict[int | None, tuple[bool, bool]] = {}
    for at, node in enumerate(graph.nodes):
        ratio = ratios.get(graph.operations[node.op].batch, mean_ratio)
        for value in node.reads + node.writes:
            old, power = graph.values[value], sequence.powers[value]
            if power and draft.values[value] is old:
                axes = old.axes + _SEQUENCE * power
                draft.values[value] = old.scaled(ratio**power)._replace(axes=axes)
        tensors = tuple(sequence.tensors(at)) if node.action.works else ()
        if node.stage != "optimizer" and any(power for _, power in tensors):
            if node.stage != "backward":
                growing[node.forward_id] = _growing(graph, sequence, at)
            sides = growing.get(node.forward_id, (True, node.action.has_product))
            draft.nodes[at] = node.doing(
                changed(node.action, ratio, tensors, sequence.product(at), sides)
            )
    result = draft.finish(doubt=0.02)
    for note, doubt in length_notes(graph, result, sequence, starts, length, mean_ratio):
        result = Draft(result).finish(note, doubt)
    return result


def _growing(graph: Graph, sequence: Sequence, at: int) -> tuple[bool, bool]:
    """Whether attention's queries and keys grow, or another kernel's rows and their length."""
    action = graph.nodes[at].action
    specs = tensors_in(action.call.inputs)
    if "scaled_dot_product" in action.call.name:
        queries, keys = (len(specs[p].shape) - 2 in sequence.dims(at, p) for p in (0, 1))
        return queries, keys
    if action.has_product:
        return not is_packed(graph, action), not (is_packed(graph, action) or is_sparse(action))
    return True, bool(specs) and len(specs[0].shape) - 1 in sequence.dims(at, 0)


def _changed(
    action: Action,
    ratio: float,
    tensors: tuple[tuple[float, int], ...],
    product: tuple[int, ...],
    growing: tuple[bool, bool],
) -> Action:
    """`tensors` and `product` are as `Sequence` gives them."""

    def changed(work: Work) -> Work:
        shape = work.shape
        if isinstance(shape, Attention) and any(growing):  # or else it has more chunks
            sizes = zip((shape.queries, shape.keys), growing, strict=True)
            queries, keys = (max(round(n * ratio), 1) if grows else n for n, grows in sizes)
            return attend(lengthened(shape, queries, keys), work.dtype)
        if work.kind in ("recurrence", "rnn_cell"):  # a kernel for each position
            return resized(work._replace(shape=None), ratio)._replace(
                shape=shape, launches=work.launches * ratio
            )
        if isinstance(shape, Matmul) and len(product) < 3:  # inside an operator, such as an RNN
            return resized(work, ratio, "k" if shape.k > max(shape.m, shape.n) else "m")
        if isinstance(shape, Matmul):
            left, right, result = product
            # A side is an axis of two of the three matrices, and a stack's of all three.
            sides, stacks = divmod(left + right + result, 2)
            work = resized(work, ratio**stacks)
            for side, lacking in (("m", right), ("n", left), ("k", result)):
                work = resized(work, ratio ** (sides - lacking), side)
            return work
        if work.is_product:
            return resized(work, ratio)
        # A nested kernel's tensor is no value, so it grows as one of which it is a multiple.
        parts = [power for size, power in tensors if size and not work.elements % size]
        power = power_of(work.elements, tensors, max([1, *parts]))
        if product and work.elements == tensors[-1][0] and "baddbmm" in action.call.name:
            power = product[-1]  # what is added is first copied into the result
        if work.kind in ("fill", "dequantize") and (work.elements, 0) in tensors:
            power = 0  # a weight's gradient is zeroed, or a weight is expanded
        if isinstance(shape, Rows) and power and growing[1]:
            return resized(resized(work, ratio ** (power - 1)), ratio, "length")
        return resized(work, ratio**power)

    return with_lookup_launches(replace(action, works=tuple(map(changed, action.works))))
