"""A model as the row of parts that a pipeline can be cut between, and where it is best cut."""

from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from optracker.prediction.graph import AUTOCAST, FUSED, Action, Fold, Graph, Node
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.libraries import Libraries
from optracker.trace.caching import computed_once

# The ratio at which a product is bound by both, on most GPUs. Any other format is a narrower one.
_FLOPS_PER_BYTE = {"float64": 10, "float32": 20, "tf32": 100, "bfloat16": 200, "float16": 200}
_NARROW_FLOPS_PER_BYTE = 400
_LAUNCH_BYTES = 25_000_000  # that a GPU moves while its host launches one operator
_AS_EVEN = 1.02  # Stages whose work is within this ratio count as equal.


class Part(NamedTuple):
    """A block, or with no `blocks` what runs before, between or after them.

    Attributes:
        blocks: Several if it stands for those of a `fold`. The parts beside it are then that
            row's first and last block.
    """

    blocks: tuple[str, ...] = ()
    fold: Fold | None = None


@dataclass(eq=False)
class Parts:
    """The parts in the order of the forward pass. They are named by their positions.

    Attributes:
        of_op: The part of each operation of the forward and backward passes.
        homes: The parts that use each parameter. Tied weights have several.
        remade: The operations that depend on no weight, such as those that make a mask. Each
            stage runs the ones that it needs.
        passed_on: For each value that a later part reads: its maker, its last reader, its bytes.
        repeated: A block that a forward or a backward pass comes back to.
    """

    row: list[Part] = field(default_factory=lambda: [Part()])
    of_op: dict[int, int] = field(default_factory=dict)
    homes: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    remade: set[int] = field(default_factory=set)
    passed_on: list[tuple[int, int, float]] = field(default_factory=list)
    repeated: str | None = None

    @property
    def blocks(self) -> list[str]:
        return [block for part in self.row for block in part.blocks]

    def of(self, node: Node) -> int | None:
        """A fused kernel counts for its largest operation, but runs in the part of its last."""
        if node.action.call.name == FUSED and node.forward_id is not None:
            return self.of_op.get(max(node.forward_id, ~node.forward_id), self.of_op.get(node.op))
        return self.of_op.get(node.op)

    def sent_bytes(self, block: str | None) -> float:
        """What goes to the stage that begins with `block`, or for None with what follows all."""
        found = ((at, part) for at, part in enumerate(self.row) if block in part.blocks)
        at, part = next(found, (len(self.row) - 1, Part()))
        behind = part.blocks.index(block) if block else 0  # copies of a folded block

        def count(maker: int, reader: int) -> int:
            if behind and reader == at:  # The copy before has read it.
                return 0
            if maker > at or reader < at or (maker == at and not behind):
                return 0
            is_kept_for_later = self.row[maker].fold and reader > maker + 1
            copies = behind if maker == at else len(self.row[maker].blocks)
            return copies if is_kept_for_later else 1

        return sum(size_bytes * count(*ends) for *ends, size_bytes in self.passed_on)


def body_of(graph: Graph) -> list[Node]:
    """The nodes up to the end of the backward pass."""
    ends = (
        at + 1 for at in reversed(range(len(graph.nodes))) if graph.nodes[at].stage == "backward"
    )
    return graph.nodes[: next(ends, None)]


@computed_once
def parts_of(graph: Graph) -> Parts:
    parts, block_of = Parts(), block_finder(graph.parameters)
    body = [node for node in body_of(graph) if node.stage != "optimizer"]
    places = _follow_forward(graph, body, parts)
    standing = {part.fold: at for at, part in enumerate(parts.row) if part.fold}
    latest, lowest = 0, len(parts.row)
    for node in body:
        if node.op in graph.standing and graph.standing[node.op] in standing:
            parts.of_op[node.op] = standing[graph.standing[node.op]]
        elif node.op not in parts.of_op:
            by_module = places.get(block_of(graph.module_of(node)), latest)
            parts.of_op[node.op] = parts.of_op.get(node.forward_id, by_module)  # type: ignore[arg-type]
        latest = parts.of_op[node.op]
        if node.stage == "backward" and node.action.has_product and parts.row[latest].blocks:
            if latest > lowest:  # as under a gradient penalty
                parts.repeated = parts.repeated or parts.row[latest].blocks[0]
            lowest = min(lowest, latest)
    for number, parameter in enumerate(graph.parameters):
        if (block := block_of(parameter.module)) in places:
            parts.homes[number].add(places[block])
    _follow_values(graph, [node for node in body if node.stage in ("forward", "other")], parts)
    return parts


def _follow_forward(graph: Graph, body: list[Node], parts: Parts) -> dict[str | None, int]:
    """Find the parts, and give the forward operations to them. Returns each block's part."""
    block_of, row = block_finder(graph.parameters), parts.row
    outer = {op for fold in graph.folds for op in fold.outer}
    places: dict[str | None, int] = {}
    outside: list[int] = []
    for node in (node for node in body if node.stage == "forward"):
        block, fold = block_of(graph.module_of(node)), graph.standing.get(node.op)
        if block is not None and block not in places:
            if outside and places:
                row.append(Part())
            parts.of_op |= dict.fromkeys(outside, len(row) - 1)
            outside, places[block] = [], len(row)
            path, dot, number = block.rpartition(".")
            numbers = range(int(number), int(number) + (fold.copies if fold else 1))
            row.append(Part(tuple(f"{path}{dot}{each}" for each in numbers), fold))
        outside.append(node.op)
        if places.get(block) == len(row) - 1 or fold or node.op in outer:
            parts.of_op |= dict.fromkeys(outside, len(row) - 1)
            outside = []
        elif block is not None and node.action.has_product:
            parts.repeated = parts.repeated or block
    row.append(Part())
    parts.of_op |= dict.fromkeys(outside, len(row) - 1)
    return places


def _follow_values(graph: Graph, forward: list[Node], parts: Parts) -> None:
    values, row = graph.values, parts.row
    makers: dict[int, int] = {}  # of the values that are not made again
    readers: dict[int, int] = {}
    for node in forward:
        at, action = parts.of_op[node.op], node.action
        weights = {values[v].parameter for v in node.reads if values[v].role == "parameter"}
        # A norm of all weights, for one, needs no copy of a block's weight.
        is_use = action.has_product or action.call.name in (AUTOCAST, "aten::embedding")
        for weight in weights:
            if weight is not None and (
                is_use or not any(row[p].blocks for p in parts.homes[weight])
            ):
                parts.homes[weight].add(at)
        if action.works or action.collective:
            readers |= {value: at for value in node.reads if value in makers}
        if weights or row[at].blocks or not makers.keys().isdisjoint(node.reads):
            makers |= {value: at for value in node.writes if value}
            makers |= {
                v: at for v in node.updates if v and v not in makers and not values[v].before
            }
        else:
            parts.remade.add(node.op)
    parts.passed_on = [
        (makers[value], reader, values[value].size_bytes)
        for value, reader in readers.items()
        if reader > makers[value]
    ]


def even_cut(
    graph: Graph, parts: Parts, stages: int, libraries: Libraries
) -> list[tuple[str, ...]]:
    """The blocks of each stage, so that the slowest is as fast as can be.

    The last stage may hold only the output layer. The earlier stages take the blocks that are left
    over, as torchtitan's and nanotron's do.
    """
    effort_of, on_device, on_host = cache(_effort), Counter[int | None](), Counter[int | None]()
    for node in graph.nodes:
        at, action = parts.of(node), node.action
        on_device[at] += effort_of(action, libraries) * node.times
        if action.works and action.dispatch != "graphed":
            on_host[at] += _LAUNCH_BYTES * node.times
    efforts = on_device | on_host  # the larger of the two
    units: list[int] = []
    for at, part in enumerate(parts.row[1:-1], 1):
        units += [efforts[at]] * len(part.blocks)
        if not part.blocks:
            units[-1] += efforts[at]
    units[0] += efforts[0]
    tail = efforts[len(parts.row) - 1]
    is_layer = any(n.action.has_product and parts.of(n) == len(parts.row) - 1 for n in graph.nodes)
    units[-1:] = [units[-1], tail] if is_layer else [units[-1] + tail]
    sums = [0, *accumulate(units)]

    def fits(limit: int, end: int, count: int) -> bool:
        start = 0
        for _ in range(count):
            start = max(bisect_right(sums, sums[start] + limit * _AS_EVEN) - 1, start)
        return start >= end

    ends = [len(units)]
    for left in range(stages - 1, 0, -1):
        start = ends[-1] - 1
        while start > left and not fits(sums[ends[-1]] - sums[start - 1], start, left):
            start -= 1
        ends.append(start)
    blocks = parts.blocks
    return [tuple(blocks[start:end]) for start, end in pairwise([0, *reversed(ends)])]


def _effort(action: Action, libraries: Libraries) -> int:
    """The bytes that a GPU would move in the time of an action's kernels."""
    total = 0.0
    for work in libraries.launch(action.works):
        ratio = _FLOPS_PER_BYTE.get(work.dtype, _NARROW_FLOPS_PER_BYTE)
        total += max(work.flops / ratio * work.is_product, work.moved_bytes)
    return round(total)
