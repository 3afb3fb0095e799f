"""Cuts one stage of a pipeline out of a step's graph, for one micro-batch and the update."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from optracker.prediction.graph import (
    UNKNOWN,
    Action,
    CollectiveOp,
    Fold,
    Graph,
    Group,
    Node,
    Value,
)
from optracker.prediction.passes.parallel.collectives import (
    accumulates,
    communicating,
    gradient_of,
    waiting,
)
from optracker.prediction.passes.parallel.parts import Parts, body_of
from optracker.prediction.passes.resizing import resized_action

RECEIVE, SEND, BACKWARD_END = map(Action.of, ("receive", "send", "end of a micro-batch"))

_OF_A_WEIGHT = ("parameter", "gradient", "optimizer_state")
_GONE = Value(0)


class Selection(NamedTuple):
    """The parts that make up a stage. Any blocks of a folded row stand for as many others.

    Attributes:
        copies: Each part with the number of blocks that it stands for.
        names: The stage's own name for each of those blocks.
    """

    copies: tuple[tuple[int, int], ...]
    names: dict[str, str]


def select(parts: Parts, stage_of: dict[str, int], last: int) -> list[Selection]:
    """Each stage's parts. What is in no stage's blocks goes with the block before it."""
    copies: list[dict[int, int]] = [{} for _ in range(last + 1)]
    names: list[dict[str, str]] = [{} for _ in range(last + 1)]
    row, stage, at = parts.row, 0, 0
    while at < len(row) - 1:
        width = 3 if row[at + 1].fold else 1
        blocks = [block for part in row[at : at + width] for block in part.blocks]
        owned: dict[int, list[str]] = {} if blocks else {stage: []}
        for block in blocks:
            stage = stage_of.get(block, stage)
            owned.setdefault(stage, []).append(block)
        for owner, own in owned.items():
            counts = [1, len(own) - 2, 1] if len(own) > 2 else [1] * max(len(own), 1)
            start = at + width - len(counts) if own[-1:] == blocks[-1:] else at
            chosen = dict(enumerate(counts, start))
            copies[owner] |= chosen
            stand_ins = (block for p, n in chosen.items() for block in row[p].blocks[:n])
            names[owner] |= zip(stand_ins, own, strict=True)
        at += width
    copies[last][len(row) - 1] = 1
    return [Selection(tuple(c.items()), n) for c, n in zip(copies, names, strict=True)]


def cut(graph: Graph, parts: Parts, copies: tuple[tuple[int, int], ...], ends: Group) -> Graph:
    """`ends` are the GPUs that sum the gradient of a tied weight."""
    return _Cutter(graph, parts, dict(copies)).run(ends)


class _Cutter:
    def __init__(self, graph: Graph, parts: Parts, copies: dict[int, int]) -> None:
        self._graph, self._parts, self._copies = graph, parts, copies
        self._values, self._body = list(graph.values), body_of(graph)
        self._in_row = {op: fold for fold in graph.folds for op in (*fold.twins, *fold.outer)}
        self._folds = {parts.row[at].fold: count for at, count in copies.items()}
        self._weights = {
            number
            for number in range(len(graph.parameters))
            if not copies.keys().isdisjoint(parts.homes.get(number) or [0])
        }

    def run(self, ends: Group) -> Graph:
        graph, values = self._graph, self._values
        body = self._own_body()
        self._count_copies(body)
        tied = [gradient for node in body if (gradient := self._tied_gradient(node))]
        for gradient in tied:
            body = self._with_own_share(body, gradient)
        nodes = self._with_messages(body, tied, ends) + self._update(body)
        present = self._present(nodes)
        for at, node in enumerate(nodes):
            if not present.issuperset(node.reads + node.writes + node.holds):
                nodes[at] = node._replace(
                    reads=tuple([v if v in present else UNKNOWN for v in node.reads]),
                    **{
                        name: tuple(filter(present.__contains__, getattr(node, name)))  # type: ignore[arg-type]
                        for name in ("writes", "updates", "holds")
                    },
                )
        folds = tuple(
            Fold(count, {op: ops[:count] for op, ops in fold.twins.items()}, fold.outer)
            for fold, count in self._folds.items()
            if fold and count > 1
        )
        values = [value if at in present else _GONE for at, value in enumerate(values)]
        return replace(graph, nodes=nodes, values=values, folds=folds)

    def _own_body(self) -> list[Node]:
        """The parts' nodes, and those that make what they need of the batch."""
        graph, parts, needed, found = self._graph, self._parts, set[int](), []
        for node in reversed(self._body):
            is_own = parts.of(node) in self._copies
            if accumulates(node) and (weight := self._weight_of(node)) is not None:
                is_own = weight in self._weights
            elif node.stage == "optimizer":  # zero_grad, which may come after forward
                is_own = is_own or node.op not in self._in_row
            elif not is_own and node.op in parts.remade and node.stage != "rerun":
                is_own = not needed.isdisjoint(node.writes + node.updates)
                is_own &= all(graph.values[v].parameter is None for v in node.reads)
            if is_own:
                needed.update(value for value in node.reads if value)
                found.append(node)
        return found[::-1]

    def _weight_of(self, accumulating: Node) -> int | None:
        return self._graph.values[gradient_of(self._graph, accumulating) or UNKNOWN].parameter

    def _count_copies(self, body: list[Node]) -> None:
        values, row = self._values, self._parts.row
        several = {at for at, value in enumerate(values) if value.copies > 1}
        folds = {
            v: self._in_row[n.op] for n in body if n.op in self._in_row for v in n.reads + n.writes
        }
        for at in several:
            homes = self._parts.homes.get(values[at].parameter, ())  # type: ignore[arg-type]
            fold = next((row[home].fold for home in homes if row[home].fold), folds.get(at))
            values[at] = values[at]._replace(copies=self._folds.get(fold, 1) if fold else 1)

    def _tied_gradient(self, node: Node) -> int | None:
        """What `node` accumulates, if another stage has the same weight."""
        homes = self._parts.homes.get(self._weight_of(node), ()) if accumulates(node) else ()  # type: ignore[arg-type]
        return node.reads[0] if node.reads and not self._copies.keys() >= {*homes} else None

    def _with_own_share(self, body: list[Node], gradient: int) -> list[Node]:
        """A tied weight's gradient is a sum over its uses. The stage has only its own term."""
        values, terms = self._graph.values, {gradient}
        for node in reversed(self._body):
            is_term = node.action.has_product or "embedding" in node.action.call.name
            if not is_term and not terms.isdisjoint(node.writes + node.updates):
                terms.update(
                    v for v in node.reads if values[v].elements == values[gradient].elements
                )
        made: list[int] = []
        nodes = list(body)
        for at, node in enumerate(body):
            if made and not accumulates(node) and terms.intersection(node.reads).difference(made):
                nodes[at] = node.emptied()
            else:
                made += terms.intersection(node.writes)
        names = dict.fromkeys(terms.difference(made, [gradient]), UNKNOWN)
        if made and gradient not in made:
            names[made[-1]] = gradient
        return [node.renamed(names) for node in nodes]

    def _with_messages(self, body: list[Node], tied: list[int], ends: Group) -> list[Node]:
        """What arrives is made at the start of its pass. Like what leaves, it stays to the end."""
        graph, values = self._graph, self._values
        makers = {v: n for n in reversed(self._body) for v in n.writes if v}
        own, missing = set[int](), dict[int, None]()
        for node in body:  # A rerun may write again what the forward pass has received.
            own.update(node.writes)
            if node.action.works or node.action.collective:
                missing |= {value: None for value in node.reads if value not in own}
        arriving = [v for v in missing if v in makers and values[v].role not in _OF_A_WEIGHT]
        inputs = [value for value in arriving if makers[value].stage != "backward"]
        others = (n for n in self._body if self._parts.of(n) not in self._copies)
        working = (node for node in others if node.stage == "forward" and node.action.works)
        outputs = [
            value
            for value in {value for node in working for value in node.reads}
            if value in own
            and self._parts.of(makers[value]) in self._copies
            and makers[value].op not in self._parts.remade
            and not (makers[value].op in graph.standing and values[value].copies > 1)
        ]
        outside = (n.op for n in self._body if n.op not in self._in_row and not graph.module_of(n))
        op = next(outside, next((n.op for n in graph.nodes if n.op not in self._in_row), 0))
        first = next((at for at, n in enumerate(body) if n.stage in ("backward", "rerun")), None)
        nodes = [Node(RECEIVE, op, "forward", writes=tuple(inputs)), *body[:first]]
        nodes.append(Node(SEND, op, "forward", holds=(*inputs, *outputs)))
        if first is None:
            return nodes
        gradients = tuple(value for value in arriving if value not in inputs)
        end = Node(BACKWARD_END, op, "backward", holds=(*inputs, *outputs, *gradients))
        nodes += Node(RECEIVE, op, "backward", writes=gradients), *body[first:], end
        for gradient in tied:
            values.append(Value(0))
            summing = communicating(CollectiveOp("all_reduce", values[gradient].size_bytes, ends))
            added = end.beside(summing, (), [len(values) - 1]), waiting(end, [len(values) - 1])
            nodes += (node._replace(batches="last") for node in added)
        return nodes

    def _update(self, body: list[Node]) -> list[Node]:
        """A kernel over many weights shrinks to the stage's share of them."""
        old, new, smaller = self._graph.values, self._values, cache(resized_action)
        shares = {value: 0.0 for node in self._body for value in node.writes}
        shares |= {value: 1.0 for node in body for value in node.writes}
        shares.pop(UNKNOWN, None)
        nodes, share = [], 1.0
        for node in self._graph.nodes[len(self._body) :]:
            weights = [v for v in node.reads if old[v].parameter is not None]
            if weights:
                own = [v for v in weights if old[v].parameter in self._weights]
                share = float(bool(own))
                if node.op not in self._in_row:
                    whole_bytes = sum(old[v].size_bytes * old[v].copies for v in weights)
                    own_bytes = sum(new[v].size_bytes * new[v].copies for v in own)
                    share = own_bytes / whole_bytes if whole_bytes else share
            elif known := [shares[value] for value in node.reads if value in shares]:
                share = max(known)
            elif node.op not in self._in_row:  # The first stage loads the next batch.
                share = float(node.stage == "optimizer" or 0 in self._copies)
            for value in (v for v in node.writes if v and old[v].parameter is None):
                shares[value], new[value] = share, new[value].scaled(share)
            if share:
                nodes.append(node if share == 1 else node.doing(smaller(node.action, share)))
        return nodes

    def _present(self, nodes: list[Node]) -> set[int]:
        """The values on the stage's GPU. The first stage keeps those that no node uses."""
        made = {value for node in nodes for value in node.writes}
        read = {value for node in nodes for value in node.reads}
        used = {value for node in self._graph.nodes for value in node.reads}

        def is_present(at: int, value: Value) -> bool:
            if value.parameter is not None and (value.before or value.role in _OF_A_WEIGHT):
                return value.parameter in self._weights and (value.before or at in made)
            is_idle = at not in used and 0 in self._copies
            return at in made or (value.before and (at in read or is_idle))

        return {UNKNOWN, *(at for at, value in enumerate(self._values) if is_present(at, value))}
