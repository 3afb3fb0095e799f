"""What a graph leaves to the host: the time of its copies and updates, and its memory."""

from functools import partial

from optracker.devices import Device
from optracker.prediction.graph import Graph
from optracker.prediction.graph.ir import OFFLOADED, PAGED
from optracker.prediction.graph.unfold import Issued
from optracker.prediction.simulate.memory import peak_memory
from optracker.prediction.simulate.replay import Transfer
from optracker.prediction.timing.offload import host_of
from optracker.trace.caching import computed_once


def host_transfers(graph: Graph, issued: Issued, times: int, on: Device) -> list[Transfer]:
    """A copy or an update as the replay runs it, unless it has no bytes."""
    (kind, size_bytes, (ranks, *_), *_), start, wait = issued
    if kind == "paging":
        size_bytes = paged_out_bytes(graph, on, ranks)
    # A ring fills both directions of a card's PCIe lanes, so copies queue with its collectives.
    link = "node" if on.interconnect == "pcie" and ranks > 1 and kind != "cpu" else kind
    duration_on = partial(_duration_ms, kind, size_bytes, ranks, times)
    return (
        [Transfer(0.0, start, wait, link, 0.0, duration_on, duration_on(on))] if size_bytes else []
    )


def _duration_ms(kind: str, size_bytes: float, ranks: int, times: int, on: Device) -> float:
    return times * host_of(on, ranks).time_ms(kind, size_bytes) / on.host_speed


def paged_out_bytes(graph: Graph, device: Device, ranks: int) -> float:
    """The paged state that crosses the link in each update.

    The update goes through the state in one order, and the driver evicts what was used longest
    ago. So unless all of it has room, all of it moves.
    """
    if not (paged_bytes := _bytes_of(graph)[PAGED]):
        return 0.0
    room_bytes = device.memory_gib * 2**30 - peak_memory(graph, device, ranks).peak_bytes
    return paged_bytes if paged_bytes > room_bytes else 0.0


def host_bytes(graph: Graph, device: Device, ranks: int) -> float:
    """What one of a node's `ranks` keeps in the host's memory."""
    return _bytes_of(graph)[OFFLOADED] + paged_out_bytes(graph, device, ranks)


@computed_once
def _bytes_of(graph: Graph) -> dict[str, float]:
    sizes = dict.fromkeys((OFFLOADED, PAGED), 0.0)
    for value in graph.values:
        if value.role in sizes:
            sizes[value.role] += value.size_bytes * value.copies
    return sizes
