"""One GPU's peak memory: the values that are alive at once, and allowances for the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.prediction.graph import HOST, UNKNOWN, Graph, Value
from optracker.prediction.graph.unfold import stretches
from optracker.prediction.memory import CACHE, NOT_SPLIT, Holder, Memory, Moment
from optracker.prediction.simulate.holders import Alive, holders_of, role_of
from optracker.trace.caching import computed_once

MIB = 2**20
WORKSPACE_BYTES = 64 * MIB  # cuBLAS's and cuDNN's; cuDNN takes more only if more is free
NCCL_BYTES = 512 * MIB
# What the caching allocator holds and cannot hand out: a share of all, and of the largest block.
SLACK, LARGEST_SLACK = 0.015, 0.6

_MOMENTS = 200

_PARTS = {
    "parameter": 0,
    "buffer": 0,
    "gradient": 1,
    "unreduced_gradient": 1,
    "optimizer_state": 2,
    "activation": 3,
    "input": 3,
    "communication": 4,
}


class Peak(NamedTuple):
    """The moment at which the most memory is alive.

    Attributes:
        parts: The bytes of each field of `Memory` at that moment.
        pools_bytes: The sum of each stream's own peak, which the allocator must keep.
        largest_bytes: The largest activation.
    """

    parts: list[float]
    pools_bytes: float
    largest_bytes: float = 0


Life = tuple[Value, int, float, int, float, int]
"""A value, the node that allocates it with the bytes, and the node that frees it with the bytes.

The value's number comes last. Node -1 is the step's start, and the one after the last is its end.
"""


def context_bytes(device: Device) -> int:
    """The driver's context and the kernels that it loads."""
    return traits_of(device).context_mib * MIB


def peak_memory(graph: Graph, device: Device, gpus: int) -> Memory:
    return memory_at(_peak(graph), graph, None, device, gpus)


def memory_at(
    peak: Peak, graph: Graph, lives: list[Life] | None, device: Device, gpus: int
) -> Memory:
    """`lives` are the graph's own if they are None."""
    memory = _with_allowances(peak, WORKSPACE_BYTES, device, gpus)
    memory.list_holders = partial(_holders, graph, lives)
    memory.list_moments = partial(_course, graph, lives)
    return memory


def measured_memory(allocated_bytes: int, graph: Graph, device: Device, gpus: int) -> Memory:
    """The memory of a trace with a peak and no storages. Only the weights can be told apart."""
    weights = [
        Alive(n, None, v.copies) for n, v in enumerate(graph.values) if v.role == "parameter"
    ]
    weights_bytes = sum(graph.values[each.number].size_bytes * each.copies for each in weights)
    if weights_bytes > allocated_bytes:  # They are sharded, or not all on the GPU.
        weights, weights_bytes = [], 0
    parts = [weights_bytes, 0, 0, allocated_bytes - weights_bytes, 0]
    reserved_bytes = graph.facts.graphed_reserved_bytes  # which has the allocator's slack in it
    pools_bytes = reserved_bytes / (1 + SLACK) if reserved_bytes else allocated_bytes
    memory = _with_allowances(Peak(parts, pools_bytes), 0, device, gpus)
    memory.not_split_bytes = memory.activations_bytes
    memory.list_holders, memory.list_moments = partial(holders_of, graph, weights), list
    memory.steady += (Holder(memory.not_split_bytes, NOT_SPLIT),)
    return memory


@computed_once
def _peak(graph: Graph) -> Peak:
    return peak_of(graph, lives_of(graph))


def peak_of(graph: Graph, lives: list[Life]) -> Peak:
    total_bytes, *moment = highest(graph, lives)
    parts = [0.0] * len(Memory._fields)
    for life, alive_bytes in zip(lives, bytes_alive(graph, lives, *moment), strict=True):
        parts[_PARTS[life[0].role]] += alive_bytes

    if len(streams := {value.stream for value in graph.values} - {HOST, CACHE}) > 1:
        pools = ([life for life in lives if life[0].stream == stream] for stream in streams)
        total_bytes = sum(highest(graph, pool)[0] for pool in pools)
    total_bytes += sum(value.size_bytes for value in graph.values if value.stream == CACHE)
    made = [value for value, first, *_ in lives if first >= 0 and value.role == "activation"]
    return Peak(parts, total_bytes, max([value.size_bytes for value in made], default=0))


def bytes_alive(graph: Graph, lives: list[Life], node: int, copy: int) -> Iterator[float]:
    """The bytes of each life while a node runs for one copy of its block."""
    ended = [0] * (len(graph.nodes) + 1) + [1]  # how often each node has run to its end by then
    for positions, copies in stretches(graph):
        for at in positions:
            ended[at] = (copy if node in positions else 0) + (at < node)
            if positions.stop <= node:
                ended[at] = copies
    for _, first, made_bytes, last, freed_bytes, _ in lives:
        yield made_bytes * (ended[first] + (first == node >= 0)) - freed_bytes * ended[last]


def _holders(graph: Graph, lives: list[Life] | None) -> list[Holder]:
    lives = lives or lives_of(graph)
    return holders_among(graph, lives, bytes_alive(graph, lives, *highest(graph, lives)[1:]))


def holders_among(graph: Graph, lives: list[Life], sizes: Iterable[float]) -> list[Holder]:
    """`sizes` are the bytes of each life. One without a value is left out."""
    alive = (
        Alive(number, graph.nodes[first] if first >= 0 else None, round(size / value.size_bytes))
        for (value, first, *_, number), size in zip(lives, sizes, strict=True)
        if size and number != UNKNOWN
    )
    return holders_of(graph, alive)


def _course(graph: Graph, lives: list[Life] | None) -> list[Moment]:
    """Each of the step's equal stretches is shown by its highest moment."""
    lives = lives or lives_of(graph)
    peak = highest(graph, lives)[1:]
    made, freed = ([Counter[str]() for _ in range(len(graph.nodes) + 2)] for _ in range(2))
    for value, first, made_bytes, last, freed_bytes, _ in lives:
        made[first][role_of(value.role)] += round(made_bytes)
        freed[last][role_of(value.role)] += round(freed_bytes)
    runs = [(at, copy) for ats, copies in stretches(graph) for copy in range(copies) for at in ats]
    alive, shown = made[-1], dict[int, tuple[tuple[bool, int], Moment]]()
    for place, (at, copy) in enumerate(runs):
        alive.update(made[at])
        height, number = ((at, copy) == peak, alive.total()), place * _MOMENTS // len(runs)
        if number not in shown or height > shown[number][0]:
            node = graph.nodes[at]
            fold = graph.standing.get(node.op)
            op = graph.operations[fold.twins[node.op][copy] if fold else node.op]
            moment = Moment(place / len(runs), dict(alive), node.stage, op.module, op, height[0])
            shown[number] = height, moment
        alive.subtract(freed[at])
    return [moment for _, moment in shown.values()]


def _spans(graph: Graph) -> list[tuple[int, int, int]]:
    """Each life of a value: the value, the node that writes it, and the last that uses it."""
    values, at = graph.values, len(graph.nodes)
    last_use = {number: at for number, value in enumerate(values) if value.after}
    spans = []
    for _, _, _, reads, writes, _, holds, _, _, _ in reversed(graph.nodes):
        at -= 1
        for value in reads + holds:
            if value not in last_use:
                last_use[value] = at
        for value in writes if len(writes) < 2 else set(writes):
            spans.append((value, at, last_use.pop(value, at)))
    written = {value for value, _, _ in spans}
    early = (v for v in last_use if values[v].before or v in written)
    return spans + [(value, -1, last_use[value]) for value in early]


def lives_of(graph: Graph) -> list[Life]:
    """A folded block's nodes run once for each copy. A node outside the row handles all copies."""
    outer = {op: fold for fold in graph.folds for op in fold.outer}
    standing = [*(graph.standing.get(node.op) for node in graph.nodes), None, None]
    in_row = [*(graph.standing.get(node.op) or outer.get(node.op) for node in graph.nodes)]
    in_row += None, None
    lives = []
    for number, first, last in _spans(graph):
        value = graph.values[number]
        if value.stream == HOST:
            continue
        made = freed = 1 if in_row[first] or in_row[last] else value.copies
        if (fold := standing[last]) and in_row[first] is not fold:
            made = fold.copies
        if (fold := standing[first]) and in_row[last] is not fold:
            freed = fold.copies
        lives.append(
            (value, first, value.size_bytes * made, last, value.size_bytes * freed, number)
        )
    return lives


def highest(graph: Graph, lives: list[Life]) -> tuple[float, int, int]:
    """The most bytes that are alive at once, with the node and the copy of its block."""
    made, freed = [0.0] * (len(graph.nodes) + 2), [0.0] * (len(graph.nodes) + 2)
    for _, first, made_bytes, last, freed_bytes, _ in lives:
        made[first] += made_bytes
        freed[last] += freed_bytes
    alive_bytes = made[-1]
    peak = (alive_bytes, -1, 0)
    for positions, copies in stretches(graph):
        start_bytes, most_bytes, most_at = alive_bytes, -1.0, -1
        for at in positions:
            alive_bytes += made[at]
            if alive_bytes >= most_bytes:
                most_bytes, most_at = alive_bytes, at
            alive_bytes -= freed[at]
        # Every copy changes the memory by as much, so the peak lies in the first or the last.
        growth_bytes = (copies - 1) * (alive_bytes - start_bytes)
        in_last = growth_bytes >= 0
        peak = max(peak, (most_bytes + growth_bytes * in_last, most_at, (copies - 1) * in_last))
        alive_bytes += growth_bytes
    return peak


def _with_allowances(peak: Peak, workspace_bytes: int, device: Device, gpus: int) -> Memory:
    tensors = peak.parts[:-1]  # the buffers count with the allowances
    allocated_bytes = sum(peak.parts) + workspace_bytes
    reserved_bytes = (peak.pools_bytes + workspace_bytes) * (
        1 + SLACK
    ) + LARGEST_SLACK * peak.largest_bytes
    peak_bytes = reserved_bytes + context_bytes(device) + NCCL_BYTES * (gpus > 1)
    memory = Memory(*map(round, (*tensors, peak_bytes - sum(tensors))))
    memory.allocated_bytes, memory.reserved_bytes = round(allocated_bytes), round(reserved_bytes)
    memory.steady = (
        Holder(workspace_bytes, "workspace"),
        Holder(context_bytes(device), "context"),
        Holder(NCCL_BYTES * (gpus > 1), "nccl"),
    )
    return memory
