"""The order in which a folded graph's nodes really run."""

from collections import defaultdict, deque
from itertools import compress, count, groupby
from typing import NamedTuple

from optracker.prediction.graph.ir import CollectiveOp, Graph
from optracker.trace.caching import computed_once


class Stretch(NamedTuple):
    """Consecutive nodes that run `copies` times in a row: once for each block of their fold."""

    positions: range
    copies: int


class Unfolded(NamedTuple):
    """Every run of a node, in order. A position in these lists is called a place.

    Attributes:
        nodes: At each place, the position of the node in the graph.
        copies: At each place, for which copy of a folded block the node runs, counted in time.
        cuts: The places at which a copy, or a stretch between folds, ends.
    """

    nodes: list[int]
    copies: list[int]
    cuts: list[int]


class Issued(NamedTuple):
    """A collective, with the places at which it starts and at which a node first waits for it."""

    collective: CollectiveOp
    start: int
    wait: int


@computed_once
def stretches(graph: Graph) -> list[Stretch]:
    fold_of = graph.standing
    found, start = [], 0
    for fold, members in groupby([fold_of.get(node.op) for node in graph.nodes]):
        end = start + len(list(members))
        found.append(Stretch(range(start, end), fold.copies if fold else 1))
        start = end
    return found


@computed_once
def unfolded(graph: Graph) -> Unfolded:
    nodes, numbers, cuts = found = Unfolded([], [], [])
    for positions, copies in stretches(graph):
        only_in = {at: graph.nodes[at].action.only_in for at in positions} if copies > 1 else {}
        is_uniform = not any(only_in.values())
        for copy in range(copies):
            running = (
                positions
                if is_uniform
                else [at for at, some in only_in.items() if not some or copy in some]
            )
            nodes += running
            numbers += [copy] * len(running)
            cuts.append(len(nodes))
    return found


@computed_once
def unfolded_operations(graph: Graph) -> list[int]:
    """The recorded operation behind each run of a node, in the order in which they run."""
    twins = {op: equal for fold in graph.folds for op, equal in fold.twins.items()}
    ops = [node.op for node in graph.nodes]
    nodes, copies, _ = unfolded(graph)
    runs = zip(nodes, copies, strict=True)
    return [twins[ops[at]][copy] if ops[at] in twins else ops[at] for at, copy in runs]


@computed_once
def collectives_of(graph: Graph) -> list[Issued]:
    """The collectives in the order of their starts. One without a waiter ends with the step."""
    waiters = _waiters(graph)
    if not waiters:
        return []
    in_next_copy = _waiters_in_next_copy(graph, waiters)
    nodes, copies, _ = unfolded(graph)
    marked = {*waiters, *waiters.values()}
    places: dict[int, dict[int, int]] = defaultdict(dict)  # by node and copy
    for place in compress(count(), map(marked.__contains__, nodes)):
        places[nodes[place]][copies[place]] = place
    places[len(graph.nodes)][0] = len(nodes)
    found = []
    for at, waiter in waiters.items():
        collective = graph.nodes[at].action.collective
        assert collective is not None
        for copy, start in places[at].items():
            wait = places[in_next_copy[at]].get(copy + 1) if at in in_next_copy else None
            if wait is None:
                same = places[waiter].get(copy, -1)
                wait = same if same > start else places[waiter][0]
            found.append(Issued(collective, start, wait))
    return sorted(found, key=lambda issued: issued.start)


def _waiters(graph: Graph) -> dict[int, int]:
    """Map each collective's node to the first node that reads its result."""
    waiters: dict[int, int] = {}
    pending: dict[int, int] = {}
    for at, node in enumerate(graph.nodes if any(a.collective for a in graph.actions) else ()):
        for value in node.reads if pending else ():
            if (start := pending.pop(value, None)) is not None:
                waiters[start] = at
        if node.action.collective:
            pending |= dict.fromkeys(node.writes, at)
            waiters[at] = len(graph.nodes)
    return waiters


def _waiters_in_next_copy(graph: Graph, waiters: dict[int, int]) -> dict[int, int]:
    """Find where the next copy of a folded block waits for what this one prefetches.

    That is the node at which the block itself waits for the same collective of the block before.
    """
    found = {}
    for positions in (each.positions for each in stretches(graph) if each.copies > 1):
        arriving: dict[CollectiveOp | None, deque[int]] = defaultdict(deque)
        for at, waiter in waiters.items():
            alike = arriving[graph.nodes[at].action.collective]
            if at < positions.start and waiter in positions:
                alike.append(waiter)
            elif at in positions and waiter >= positions.stop and alike:
                found[at] = alike.popleft()
    return found
