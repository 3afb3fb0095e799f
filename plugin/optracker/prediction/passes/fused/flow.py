"""The dataflow in which patterns are found, and the nodes that make up one of them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from optracker.prediction.graph import (
    ACCUMULATE_GRAD,
    AUTOCAST,
    FSDP_COPY,
    UNKNOWN,
    Draft,
    Graph,
)
from optracker.prediction.passes.autocast import CASTS
from optracker.prediction.passes.native import SUMS
from optracker.trace.caching import computed_once

CAST_NAMES = frozenset(name.removeprefix("aten::") for name in CASTS)


@dataclass(frozen=True)
class Backward:
    """The backward nodes of some forward work.

    Attributes:
        given, results: The gradients that come in, and those that go out.
        surplus: Sums that add a second part of a gradient to a total. One kernel has no parts.
    """

    nodes: list[int]
    given: list[int]
    results: list[int]
    surplus: list[int]


class Flow:
    """Which nodes make and use each value. Nodes are named by position.

    Attributes:
        learned: The values of the forward pass that depend on a weight.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes, self.values = graph, graph.nodes, graph.values
        self.learned = {at for at, value in enumerate(graph.values) if value.role == "parameter"}
        self.users: dict[int, list[int]] = defaultdict(list)
        self.writers: dict[int, list[int]] = defaultdict(list)
        self.forward: list[int] = []
        self._views: dict[int, list[int]] = defaultdict(list)
        self._by_id: dict[int | None, list[int]] = defaultdict(list)
        for at, node in enumerate(graph.nodes):
            action = node.action
            uses = action.works or action.collective or action.call.name == ACCUMULATE_GRAD
            for value in set(node.reads) - {UNKNOWN}:
                (self.users if uses else self._views)[value].append(at)
            for value in node.writes:
                self.writers[value].append(at)
            is_apart = action.collective or action.added == FSDP_COPY
            if (action.works or action.call.inputs) and not is_apart:
                self._by_id[node.forward_id].append(at)
            if node.stage == "forward" and not self.learned.isdisjoint(node.reads):
                self.learned.update(node.writes + node.updates)
            if node.stage == "forward" and action.works:
                self.forward.append(at)

    def name(self, at: int | None) -> str:
        return "" if at is None else self.nodes[at].action.call.name.removeprefix("aten::")

    def named(self, *names: str) -> list[int]:
        return [at for at in self.forward if self.name(at) in names]

    def maker(self, value: int) -> int | None:
        return next(iter(self.writers.get(value, ())), None)

    def operands(self, at: int) -> list[int]:
        """The tensors that a node reads. A live trace shows a Python number as one that it made."""
        node = self.nodes[at]
        return [v for v in dict.fromkeys(node.reads) if v != UNKNOWN and v not in node.writes]

    def result(self, at: int) -> int:
        return max(self.nodes[at].writes, key=self.elements, default=UNKNOWN)

    def elements(self, value: int) -> float:
        return self.values[value].elements

    def readers(self, value: int) -> list[int]:
        """The kernels that read a value, but for those of backward and of reruns."""
        users = self.users.get(value, ())
        return [at for at in users if self.nodes[at].stage not in ("backward", "rerun")]

    def only_reader(self, at: int) -> int | None:
        readers = self.readers(self.result(at))
        return readers[0] if len(readers) == 1 else None

    def written(self, positions: Iterable[int]) -> list[int]:
        return list(dict.fromkeys(value for at in positions for value in self.nodes[at].writes))

    def inputs(self, positions: Collection[int]) -> list[int]:
        made = set(self.written(positions))
        reads = (value for at in positions for value in self.operands(at))
        return [value for value in dict.fromkeys(reads) if value not in made]

    def leaving(self, positions: Collection[int]) -> list[int]:
        """What forward nodes make for other kernels, or for a later step."""
        return [
            value
            for value in self.written(positions)
            if self.values[value].after or any(at not in positions for at in self.readers(value))
        ]

    def runs(self, positions: Collection[int], viewed: Iterable[int]) -> dict[str, list[int]]:
        """For each stage, all nodes of these operators, and of the views of `viewed` among them."""
        first, last = min(positions), max(positions)
        views = (at for value in viewed for at in self._views.get(value, ()) if first < at < last)
        ids = {self.nodes[at].forward_id for at in (*positions, *views)} - {None}
        found: dict[str, list[int]] = defaultdict(list)
        for at in sorted(at for each in ids for at in self._by_id[each]):
            found[self.nodes[at].stage].append(at)
        return found

    def backward(self, positions: list[int], known: Collection[int]) -> Backward:
        """`known` are forward's values. A sum with a gradient from elsewhere stays outside."""
        own, made, surplus, totals = list[int](), set[int](), list[int](), set[int]()
        for at in positions:
            node, others = self.nodes[at], set(self.operands(at)) - made - set(known)
            if node.action.call.name not in SUMS or not others:
                own.append(at)
                made.update(node.writes)
            else:
                if others <= totals:
                    surplus.append(at)
                totals.update(node.writes + node.updates)
        for value in self.inputs(own):  # A kernel reads a gradient in any dtype.
            cast = self.maker(value)
            if cast and self.name(cast) == AUTOCAST and self.nodes[cast].stage == "backward":
                own += [cast] if set(self.users[value]) <= set(own) else []
        inside = {*own, *surplus}
        results = [
            value
            for value in self.written(own)
            if self.values[value].after or not inside.issuperset(self.users.get(value, ()))
        ]
        given = [value for value in self.inputs(own) if value not in known]
        working = any(self.nodes[at].action.works for at in own)
        return Backward(sorted(own) if working else [], given, results, surplus)


@computed_once
def flow_of(graph: Graph) -> Flow:
    return Flow(graph)


def take_out(draft: Draft, positions: Iterable[int]) -> None:
    for at in positions:
        draft.nodes[at] = draft.nodes[at].emptied()
