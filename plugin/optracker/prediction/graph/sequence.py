"""Follows the sequence through a step, from the token ids that the model looks up.

Dimensions that an operator ties together pass the axis on in both directions. So it also reaches
positions, rotary tables and masks, which are made from a Python number and not from the batch.
A power is how often a tensor has the axis: 2 for attention's scores.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from optracker.costs.attention import SDPA
from optracker.prediction.graph import layout
from optracker.prediction.graph.dims import RESULT, End, linked_dims
from optracker.prediction.graph.ir import ACCUMULATE_GRAD, UNKNOWN, Graph, Node
from optracker.prediction.graph.layout import Place, Seen
from optracker.trace import Step, TensorSpec, tensors_in

LOOKUP = "aten::embedding"

_FORWARD = ("forward", "rerun", "other")


class Start(NamedTuple):
    """Where the sequence enters the model: along `dim` of a tensor of the operation at `op`.

    Attributes:
        length: The tokens in a sample.
        rows: How many sequences the tensor holds.
    """

    op: int
    position: int
    dim: int
    length: float
    rows: int
    batch: int | None


class Table(NamedTuple):
    """A weight or a constant with `rows` positions, which does not grow with the sequence."""

    node: Node
    rows: int


def starts_of(step: Step, batch_size: int | None) -> list[Start]:
    """The lookups of the batch's token ids. Without any, the first attention's queries."""
    ids = {at for at, storage in enumerate(step.storages) if storage.role == "input"}
    derived, sees_batch, has_images = set(ids), bool(ids), False
    lookups: dict[TensorSpec, list[Start]] = defaultdict(list)  # by their table
    attentions: dict[int | None, Start] = {}
    for at, op in enumerate(step.operations):
        if op.phase != "forward" or op.recomputed or (sees_batch and derived.isdisjoint(op.reads)):
            continue
        derived.update(op.writes)
        # Codes that a model computes from floats, as an image's tokenizer does, are no ids.
        has_ids = not sees_batch or not ids.isdisjoint(op.reads)
        ids.update(
            v for v in op.writes if has_ids and "float" not in (step.storages[v].dtype or "")
        )
        has_images = has_images or op.name in ("aten::conv2d", "aten::conv3d")
        if op.name == SDPA and len(specs := tensors_in(op.inputs)) > 2:
            *_, length, _ = shape = specs[0].shape
            attentions.setdefault(op.batch, Start(at, 0, len(shape) - 2, length, 0, op.batch))
        elif op.name == LOOKUP and has_ids and len(specs := tensors_in(op.inputs)) > 1:
            shape, tokens = specs[1].shape, specs[1].numel
            dim = 0 if len(shape) == 2 and shape[0] != batch_size == shape[1] else len(shape) - 1
            if tokens > (batch_size or 1) and shape[dim] > 1:  # and not a class for each sample
                start = Start(at, 1, dim, shape[dim], tokens // shape[dim], op.batch)
                lookups[specs[0]].append(start)
    if not lookups:
        return [] if has_images else list(attentions.values())
    return max(lookups.values(), key=lambda starts: starts[0].length * starts[0].rows)


class Sequence:
    """The sequence's axis in a graph whose sizes are still as recorded.

    Attributes:
        powers: Of each value.
        tables: What is read along the sequence, but has a fixed size.
    """

    def __init__(self, graph: Graph, starts: tuple[Start, ...]) -> None:
        self.powers = [0] * len(graph.values)
        self.tables: list[Table] = []
        self._graph = graph
        self._places: dict[int, tuple[Place, ...]] = defaultdict(tuple)
        self._lengths: set[int] = set()
        self._dims: dict[tuple[int, int], set[int]] = defaultdict(set)  # by node and position
        self._specs: dict[int, TensorSpec] = {}  # a value's first reader sees it as it was returned
        for node in reversed([node for node in graph.nodes if node.stage in _FORWARD]):
            self._specs.update(reversed(list(_operands(node))))
        by_op = {start.op: start for start in starts}
        for node in graph.nodes:
            if node.op in by_op and node.action.call.name in (LOOKUP, SDPA):
                _, position, dim, *_ = by_op[node.op]
                value, spec = list(_operands(node))[position]
                self._lengths.add(spec.shape[dim])
                self._adopt(value, spec, Seen(dim, 1, spec.shape[dim]))
        self._spread()
        self._views: dict[int | None, dict[tuple[int, float], int]] = defaultdict(dict)
        self._products: dict[int | None, int] = {}
        for at, node in enumerate(graph.nodes):
            if node.stage in _FORWARD:
                self._forward(at, node)
            elif node.stage == "backward" and node.action.call.name != ACCUMULATE_GRAD:
                self._backward(at, node)

    def dims(self, at: int, position: int) -> set[int]:
        """The dimensions of a forward node's tensor that are the sequence."""
        operands = list(_operands(self._graph.nodes[at]))[position:][:1]
        seen = (axis.dim for each in operands for axis in self._seen(*each))
        return self._dims[at, position].union(seen)

    def outermost(self) -> frozenset[int]:
        """The values whose first dimension is the sequence."""
        specs = ((value, spec) for value, spec in self._specs.items() if self.powers[value])
        return frozenset(v for v, spec in specs if any(a.dim == 0 for a in self._seen(v, spec)))

    def tensors(self, at: int) -> list[tuple[float, int]]:
        """The elements and the power of each tensor that a node reads, and then of its results."""
        node, values = self._graph.nodes[at], self._graph.values
        views = self._views[node.forward_id]
        found: list[tuple[float, int]] = []
        for value, spec in _operands(node):
            power = self.powers[value]
            if node.stage == "backward" and _repeats(spec) > 1:  # the gradient of a sum
                power = max([power, *(p for (_, size), p in views.items() if size == spec.numel)])
            found.append((spec.numel, views.get((value, spec.numel), power)))
        others = node.reads[len(found) :] + node.writes
        return found + [(values[value].elements, self.powers[value]) for value in others]

    def product(self, at: int) -> tuple[int, ...]:
        """The powers of a product's two matrices and of its result. Empty for any other node."""
        node, factors = self._graph.nodes[at], self._factors(at)
        read_on = [value for value in node.writes if value in self._specs]
        results = read_on or node.updates or node.writes
        return (*factors, self.powers[results[-1]]) if factors and results else ()

    def _factors(self, at: int) -> list[int]:
        call = self._graph.nodes[at].action.call
        pair = layout.factors(call) or ()
        positions = (0, 1) if "grouped_mm" in call.name else [position for position, _ in pair]
        tensors = self.tensors(at) if positions else []
        return [tensors[position][1] for position in positions if position < len(tensors)]

    def _spread(self) -> None:
        waiting = [
            (
                at,
                [
                    (result if end.position == RESULT else node.reads[end.position], end)
                    for end in ends
                ],
            )
            for at, node in enumerate(self._graph.nodes)
            if node.stage in _FORWARD
            for result, spec in self._results(node)
            for ends in linked_dims(node.action.call, spec)
            if all(end.position < len(node.reads) for end in ends)
        ]
        # The sweeps run forwards and backwards in turn, until one finds nothing new.
        while len(left := [each for each in waiting if not self._passes_on(*each)]) < len(waiting):
            waiting = left[::-1]

    def _results(self, node: Node) -> Iterator[tuple[int, TensorSpec]]:
        if node.updates:
            yield from list(_operands(node))[:1]
        known = [(value, self._specs[value]) for value in node.writes if value in self._specs]
        yield from known
        if node.writes and not (known or node.updates):  # nothing reads it, or only an index does
            specs = tensors_in(node.action.call.inputs)
            shape = layout.common_shape(spec.shape for spec in specs) or ()
            if math.prod(shape) == self._graph.values[node.writes[-1]].elements:
                yield node.writes[-1], TensorSpec(shape, "")

    def _passes_on(self, at: int, ends: list[tuple[int, End]]) -> bool:
        found = (
            (axis, end.spec.shape[end.dim])
            for value, end in ends
            for axis in self._seen(value, end.spec)
            if axis.dim == end.dim
        )
        axis, known_size = next(found, (None, 0))
        for value, (position, spec, dim, follows) in ends if axis else ():
            if axis and follows:
                self._dims[at, position].add(dim)
                size = spec.shape[dim]
                own = axis._replace(dim=dim) if size == known_size else Seen(dim, 1, size)
                if rows := self._adopt(value, spec, own):
                    self.tables.append(Table(self._graph.nodes[at], rows))
        return axis is not None

    def _adopt(self, value: int, spec: TensorSpec, axis: Seen) -> int | None:
        """Give the axis to a value. If its size is fixed, return how many positions it has."""
        (new,), known = layout.places_of(spec, [axis]), self._places[value]
        if value == UNKNOWN or not new.stride or any(_shared(new, old) >= 2 for old in known):
            return None
        whole = self._specs.get(value, spec)
        dims = zip(whole.shape, layout.strides_of(whole), strict=True)
        rows = max([spec.shape[axis.dim], *(size for size, step in dims if step == new.stride)])
        held = self._graph.values[value]
        longer = rows / spec.shape[axis.dim]
        is_slice = longer > 2 and spec.numel * longer <= held.elements * _repeats(spec)
        if held.role != "input" and (not self._may_grow(value) or is_slice):
            return rows
        self._places[value] = (*known, new)
        return None

    def _may_grow(self, value: int) -> bool:
        held = self._graph.values[value]
        is_made = held.role == "activation" and not held.before and held.parameter is None
        return value != UNKNOWN and (is_made or held.role == "input")

    def _seen(self, value: int, spec: TensorSpec) -> Iterator[Seen]:
        """Where a view splits the axis, the outer part grows, as the number of chunks does.

        Tokens that were sorted and put back are an exception: they have the samples outermost.
        """
        for place in self._places.get(value, ()):
            dims = enumerate(zip(spec.shape, layout.strides_of(spec), strict=True))
            parts = [
                (size in self._lengths, -step if size in self._lengths else step, dim, shared)
                for dim, (size, step) in dims
                if step and (shared := _shared(place, Place(step, size))) >= 2
            ]
            if parts:
                _, step, dim, shared = max(parts)
                yield Seen(dim, max(place.stride / abs(step), 1), shared)

    def _forward(self, at: int, node: Node) -> None:
        values, views = self._graph.values, self._views[node.forward_id]
        for position, (value, spec) in enumerate(_operands(node)):
            self.powers[value] = self.powers[value] or len(self._places[value])
            views[value, spec.numel] = len(self.dims(at, position))
        made = list(filter(self._may_grow, node.writes))
        for value in made:
            self.powers[value] = len(self._places[value])
        unfollowed = [v for v in made if v not in self._specs and not self._places[v]]
        known = self.tensors(at)[: len(node.reads)]
        known += [(values[v].elements, self.powers[v]) for v in made if v not in unfollowed]
        for value in unfollowed:  # scratch memory, or what only backward reads
            grows = any(power for _, power in known)
            self.powers[value] = power_of(values[value].elements, known, int(grows))
            if node.action.call.name == SDPA and known[3:4] == [(values[value].elements, 2)]:
                self.powers[value] = 2  # the mask in the query's dtype
        views.update({(value, values[value].elements): self.powers[value] for value in made})
        if powers := self.product(at):
            self._products[node.forward_id] = sum(powers)

    def _backward(self, at: int, node: Node) -> None:
        """A gradient has the power of the forward operator's tensor that it belongs to."""
        views = self._views[node.forward_id]
        read = self.tensors(at)[: len(node.reads)]
        for value in filter(self._may_grow, node.writes):
            elements = self._graph.values[value].elements
            alike = {power for (_, size), power in views.items() if size == elements}
            if len(alike) == 1:
                power = min(alike)
            elif powers := self._factors(at):
                power = max(self._products.get(node.forward_id, 2 * max(powers)) - sum(powers), 0)
            elif "embedding" in node.action.call.name:
                power = 0
            else:
                power = power_of(elements, read, max([0, *(power for _, power in read)]))
            self.powers[value] = power


def power_of(elements: float, tensors: Iterable[tuple[float, int]], default: int) -> int:
    """The power of a copy of one of an operator's own tensors. Scores are seldom what is copied."""
    same = {power for size, power in tensors if size == elements}
    return min(same - {0} or same, default=default)


def _operands(node: Node) -> Iterator[tuple[int, TensorSpec]]:
    return zip(node.reads, tensors_in(node.action.call.inputs), strict=False)


def _repeats(spec: TensorSpec) -> int:
    """How often an expanded view shows each element."""
    dims = zip(spec.shape, layout.strides_of(spec), strict=True)
    return math.prod(size for size, step in dims if not step)


def _shared(first: Place, second: Place) -> float:
    """How many positions two axes of one storage have in common."""
    ends = (each.stride * each.samples for each in (first, second))
    return min(ends) / max(first.stride, second.stride)
