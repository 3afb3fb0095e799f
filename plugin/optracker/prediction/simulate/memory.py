"""One GPU's peak memory: the values that are alive at once, and allowances for the rest."""

from typing import NamedTuple

from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.prediction.graph import HOST, Graph, Value
from optracker.prediction.graph.unfold import stretches
from optracker.prediction.result import Memory
from optracker.trace.caching import computed_once

MIB = 2**20
WORKSPACE_BYTES = 64 * MIB  # cuBLAS's and cuDNN's; cuDNN takes more only if more is free
NCCL_BYTES = 512 * MIB
# What the caching allocator holds and cannot hand out: a share of all, and of the largest block.
SLACK, LARGEST_SLACK = 0.015, 0.6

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


class _Peak(NamedTuple):
    """The moment at which the most memory is alive.

    Attributes:
        parts: The bytes of each field of `Memory` at that moment.
        pools_bytes: The sum of each stream's own peak, which the allocator must keep.
        largest_bytes: The largest activation.
    """

    parts: list[float]
    pools_bytes: float
    largest_bytes: float = 0


_Life = tuple[Value, int, float, int, float]
"""A value, the node that allocates it with the bytes, and the node that frees it with the bytes.

Node -1 is the step's start, and the one after the last is its end.
"""


def context_bytes(device: Device) -> int:
    """The driver's context and the kernels that it loads."""
    return traits_of(device).context_mib * MIB


def peak_memory(graph: Graph, device: Device, gpus: int) -> Memory:
    return _with_allowances(_peak(graph), WORKSPACE_BYTES, device, gpus)


def measured_memory(allocated_bytes: int, graph: Graph, device: Device, gpus: int) -> Memory:
    """The memory of a trace with a peak and no storages. All but the weights are activations."""
    weights_bytes = sum(value.size_bytes for value in graph.values if value.role == "parameter")
    weights_bytes = min(weights_bytes, allocated_bytes)
    parts = [weights_bytes, 0, 0, allocated_bytes - weights_bytes, 0]
    reserved_bytes = graph.facts.graphed_reserved_bytes  # which has the allocator's slack in it
    pools_bytes = reserved_bytes / (1 + SLACK) if reserved_bytes else allocated_bytes
    return _with_allowances(_Peak(parts, pools_bytes), 0, device, gpus)


@computed_once
def _peak(graph: Graph) -> _Peak:
    lives = [life for life in _lives(graph) if life[0].stream != HOST]
    total_bytes, peak_at, peak_copy = _highest(graph, lives)
    ended = [0] * (len(graph.nodes) + 1) + [1]  # how often each node has run to its end by then
    for positions, copies in stretches(graph):
        for at in positions:
            ended[at] = (peak_copy if peak_at in positions else 0) + (at < peak_at)
            if positions.stop <= peak_at:
                ended[at] = copies
    parts = [0.0] * len(Memory._fields)
    for value, first, made_bytes, last, freed_bytes in lives:
        started = ended[first] + (first == peak_at >= 0)
        parts[_PARTS[value.role]] += made_bytes * started - freed_bytes * ended[last]

    if len(streams := {value.stream for value in graph.values} - {HOST}) > 1:
        pools = ([life for life in lives if life[0].stream == stream] for stream in streams)
        total_bytes = sum(_highest(graph, pool)[0] for pool in pools)
    made = [value for value, first, _, _, _ in lives if first >= 0 and value.role == "activation"]
    return _Peak(parts, total_bytes, max([value.size_bytes for value in made], default=0))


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


def _lives(graph: Graph) -> list[_Life]:
    """A folded block's nodes run once for each copy. A node outside the row handles all copies."""
    outer = {op: fold for fold in graph.folds for op in fold.outer}
    standing = [*(graph.standing.get(node.op) for node in graph.nodes), None, None]
    in_row = [*(graph.standing.get(node.op) or outer.get(node.op) for node in graph.nodes)]
    in_row += None, None
    lives = []
    for number, first, last in _spans(graph):
        value = graph.values[number]
        made = freed = 1 if in_row[first] or in_row[last] else value.copies
        if (fold := standing[last]) and in_row[first] is not fold:
            made = fold.copies
        if (fold := standing[first]) and in_row[last] is not fold:
            freed = fold.copies
        lives.append((value, first, value.size_bytes * made, last, value.size_bytes * freed))
    return lives


def _highest(graph: Graph, lives: list[_Life]) -> tuple[float, int, int]:
    """The most bytes that are alive at once, with the node and the copy of its block."""
    made, freed = [0.0] * (len(graph.nodes) + 2), [0.0] * (len(graph.nodes) + 2)
    for _, first, made_bytes, last, freed_bytes in lives:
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


def _with_allowances(peak: _Peak, workspace_bytes: int, device: Device, gpus: int) -> Memory:
    tensors = peak.parts[:-1]  # the buffers count with the allowances
    allocated_bytes = sum(peak.parts) + workspace_bytes
    reserved_bytes = (peak.pools_bytes + workspace_bytes) * (
        1 + SLACK
    ) + LARGEST_SLACK * peak.largest_bytes
    peak_bytes = reserved_bytes + context_bytes(device) + NCCL_BYTES * (gpus > 1)
    memory = Memory(*map(round, (*tensors, peak_bytes - sum(tensors))))
    memory.allocated_bytes, memory.reserved_bytes = round(allocated_bytes), round(reserved_bytes)
    return memory
