"""Folding equal blocks, so that a pass over 80 layers costs about as much as one over 5.

Of a row of equal blocks the graph keeps three: the first, the last, and one that stands for all
between them. The outer two give it the same neighbours as it has in the whole graph, so passes
need not know that they work on a folded one. Blocks that differ in any way stay whole.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.graph.ir import Action, Fold, Graph
from optracker.trace import tensors_in

_FEWEST_BLOCKS = 4  # three are kept in any case


@dataclass(eq=False)
class _Block:
    """The part of a graph that belongs to a block. Equal blocks list their members in one order.

    Attributes:
        nodes, parameters: Their positions in the graph.
        operations, values: From a position in the graph to one in this block's own numbering.
            A value that passes between two blocks is in both.
        neighbours: For each stretch of its nodes, how far away in the row the blocks before and
            after that stretch are.
    """

    path: str
    row: str
    number: int
    nodes: list[int] = field(default_factory=list)
    parameters: list[int] = field(default_factory=list)
    operations: dict[int, int] = field(default_factory=dict)
    values: dict[int, int] = field(default_factory=dict)
    neighbours: list[tuple[int | None, int | None]] = field(default_factory=list)

    def distance_to(self, other: "_Block | None") -> int | None:
        return other.number - self.number if other and other.row == self.row else None


def fold_blocks(graph: Graph) -> Graph:
    """The graph with each row of equal blocks folded. It takes a graph as it was built."""
    blocks = _blocks(graph)
    if len(blocks) < _FEWEST_BLOCKS or not graph.has_dataflow:
        return graph
    _assign_nodes(graph, blocks)
    rows = list(_equal_rows(graph, blocks))
    return _folded(graph, rows) if rows else graph


def _blocks(graph: Graph) -> dict[str, _Block]:
    block_of, blocks = block_finder(graph.parameters), dict[str, _Block]()
    for position, parameter in enumerate(graph.parameters):
        if (path := block_of(parameter.module)) is not None:
            if path not in blocks:
                row, _, number = path.rpartition(".")
                blocks[path] = _Block(path, row, int(number))
            blocks[path].parameters.append(position)
    return blocks


def _assign_nodes(graph: Graph, blocks: dict[str, _Block]) -> None:
    """An operation belongs to a block by its module or, as the optimizer's do, by its weights."""
    block_of = block_finder(graph.parameters)
    by_parameter = {parameter: block for block in blocks.values() for parameter in block.parameters}
    runs: list[tuple[_Block | None, list[int]]] = []
    unclaimed: list[int] = []
    for op, members in groupby(range(len(graph.nodes)), lambda at: graph.nodes[at].op):
        positions = list(members)
        if (path := block_of(graph.operations[op].module)) is not None:
            owners = {blocks.get(path)}
        else:
            values = (graph.values[v] for at in positions for v in graph.nodes[at].reads)
            owners = {by_parameter.get(v.parameter) for v in values if v.parameter is not None}
        if not owners:
            unclaimed += positions
            continue
        owner = owners.pop() if len(owners) == 1 else None
        # What runs between two blocks, such as the loop around them, joins the one that is
        # earlier in the row: in forward the one that has ended, in backward the one that begins.
        distance = before.distance_to(owner) if runs and (before := runs[-1][0]) else None
        if distance in (0, 1):
            runs[-1][1].extend(unclaimed)
        elif distance == -1:
            positions = unclaimed + positions
        elif unclaimed:
            runs.append((None, unclaimed))
        if runs and runs[-1][0] is owner:
            runs[-1][1].extend(positions)
        else:
            runs.append((owner, positions))
        unclaimed = []
    order = [None, *(block for block, _ in runs), None]
    for before, (block, positions), after in zip(order, runs, order[2:], strict=False):
        if block is not None:
            block.nodes += positions
            block.neighbours.append((block.distance_to(before), block.distance_to(after)))
            for at in positions:
                block.operations.setdefault(graph.nodes[at].op, len(block.operations))


def _assign_values(graph: Graph, blocks: dict[str, _Block]) -> dict[int, list[int]]:
    """Give each block the values that only it and one neighbour use, in the order of their use.

    Returns:
        For each value, the nodes outside its blocks that use it, as a fused optimizer does.
    """
    by_parameter = {parameter: block for block in blocks.values() for parameter in block.parameters}
    homes = [by_parameter.get(value.parameter) for value in graph.values]  # type: ignore[arg-type]
    block_at = {at: block for block in blocks.values() for at in block.nodes}
    users: dict[int, dict[_Block, None]] = defaultdict(dict)
    outside_users: dict[int, list[int]] = defaultdict(list)
    for at, node in enumerate(graph.nodes):
        block = block_at.get(at)
        for value in node.reads + node.writes + node.holds:
            home = homes[value]
            if block and (home is None or home is block or block.distance_to(home) in (-1, 1)):
                users[value][block] = None
            else:
                outside_users[value].append(at)
    for value, home in enumerate(homes):
        if home and value not in users:
            users[value][home] = None
    for value, (first, *others) in users.items():
        if value and [first.distance_to(other) for other in others] in ([], [-1], [1]):
            for block in (first, *others):
                block.values[value] = len(block.values)
    return outside_users


def _kinds(actions: set[Action]) -> dict[Action, int]:
    """Actions are of one kind if they differ at most in a number that costs nothing.

    Stochastic depth, for one, gives each block a rate of its own.
    """
    numbers: dict[Hashable, int] = {}
    kinds = {}
    for action in actions:
        call = action.call
        key = call.name, *tensors_in(call.inputs), action.works, action.dispatch, action.syncs
        kinds[action] = numbers.setdefault(key, len(numbers))
    return kinds


def _form(
    graph: Graph, block: _Block, kinds: dict[Action, int], outside_users: dict[int, list[int]]
) -> list[Hashable]:
    """What a pass can see of a block, with its own members named by their local numbers."""
    facts, start = graph.facts, len(block.path)
    local = {value: ~number for value, number in block.values.items()}.get
    local_op = {op: ~number for op, number in block.operations.items()}.get
    local_parameter = {each: ~number for number, each in enumerate(block.parameters)}.get

    def inner(module: str | None) -> str | None:
        return module[start:] if module and module.startswith(block.path) else module

    form: list[Hashable] = [*block.neighbours]
    for chosen in (facts.sharded_modules, facts.checkpointed_modules, facts.compiled_modules):
        form.append(
            frozenset(inner(m) for m in chosen or () if f"{m}."[: start + 1] == f"{block.path}.")
        )
    form += [(inner(p.module), *p[2:]) for p in map(graph.parameters.__getitem__, block.parameters)]
    for each in map(graph.operations.__getitem__, block.operations):
        lines = each.source, each.caller
        form.append((inner(each.module), lines, each.autocast, each.compiled, each.batch))
    for at in block.nodes:
        action, op, stage, reads, writes, updates, holds, forward_id, *_ = graph.nodes[at]
        values = (*reads, None, *writes, None, *updates, None, *holds)
        ids = local_op(op), local_op(forward_id, forward_id), *map(local, values, values)  # type: ignore[arg-type]
        form.append((kinds[action], stage, ids))
    for at in block.values:
        value = graph.values[at]
        parameter = local_parameter(value.parameter, value.parameter)  # type: ignore[arg-type]
        form.append((value[:3], parameter, value[4:], *outside_users.get(at, ())))
    return form


def _equal_rows(graph: Graph, blocks: dict[str, _Block]) -> Iterator[list[_Block]]:
    """Blocks that run one after another, have one form, and pass values on in the same way."""
    kinds, outside_users = _kinds(graph.actions), _assign_values(graph, blocks)
    ordered = sorted(blocks.values(), key=lambda block: (block.row, block.number))
    forms = {block: _form(graph, block, kinds, outside_users) for block in ordered}

    def link(pair: tuple[_Block, _Block]) -> list[tuple[int, int]] | None:
        first, second = pair
        is_in_row = set(first.neighbours) <= {(-1, 1), (1, -1)} and first.distance_to(second) == 1
        if not is_in_row or not first.nodes or forms[first] != forms[second]:
            return None
        return [(n, second.values[v]) for v, n in first.values.items() if v in second.values]

    last = None
    for passed_on, pairs in groupby(pairwise(ordered), link):
        firsts, seconds = zip(*pairs, strict=True)
        row = [block for block in (firsts[0], *seconds) if block is not last]
        if passed_on is not None and len(row) >= _FEWEST_BLOCKS:
            last = row[-1]
            yield row


def _folded(graph: Graph, rows: list[list[_Block]]) -> Graph:
    """A value or node of a dropped block gives way to its twin in the block that stands for it."""
    values, twins, dropped = list(graph.values), dict[int, int](), set[int]()
    folds = []
    for first, *between, last in rows:
        standing = list(between[0].values)
        for before, block in pairwise(between):
            dropped.update(block.nodes)
            twins |= {v: standing[n] for v, n in block.values.items() if v not in before.values}
        for value in between[0].values.keys() - first.values.keys():
            values[value] = values[value]._replace(copies=len(between))
        equal = zip(*(block.operations for block in between), strict=True)
        outer = frozenset([*first.operations, *last.operations])
        folds.append(Fold(len(between), {ops[0]: tuple(sorted(ops)) for ops in equal}, outer))
    kept = [at for at in range(len(values)) if at not in twins]
    names = {old: new for new, old in enumerate(kept)}
    names |= {old: names[twin] for old, twin in twins.items()}
    nodes = [node.renamed(names) for at, node in enumerate(graph.nodes) if at not in dropped]
    return replace(graph, nodes=nodes, values=[values[at] for at in kept], folds=tuple(folds))
