"""The time of one NCCL collective, inside a node and across nodes."""

import json
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from optracker.devices import Device
from optracker.devices.builtin import traits_of

Collective = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send"
]

PATH = Path(__file__).with_name("collectives.json")

_ADAPTER_GB_PER_S = 25


class Link(NamedTuple):
    """One kind of interconnect, as NCCL uses it.

    Attributes:
        hop_us: The latency of each step around the ring.
        efficiency: The share of the link's bandwidth that a very large message reaches.
        pair_factor: On that share, for two GPUs: fewer channels, but no switch or socket to cross.
        chunk_us: The cost of one chunk in the pipeline. With the best number of chunks, filling
            and draining it takes the geometric mean of this and the time on the wire.
    """

    start_us: float
    hop_us: float
    efficiency: float
    pair_factor: float
    chunk_us: float


class Network(NamedTuple):
    """A network with RDMA between nodes, with the meanings of `Link`. A hop is a whole node."""

    hop_us: float
    efficiency: float
    chunk_us: float


class Fabric(NamedTuple):
    """The fitted coefficients of all collectives.

    Attributes:
        direct_share: Of a ring's bandwidth, what messages straight to each peer reach in a node.
    """

    links: Mapping[str, Link]
    network: Network
    direct_share: float = 1.0


@cache
def shipped_fabric() -> Fabric:
    stored = json.loads(PATH.read_text(encoding="utf-8"))
    links = {kind: Link(**values) for kind, values in stored["links"].items()}
    return Fabric(links, Network(**stored["network"]), stored["direct_share"])


def link_kind(device: Device) -> str:
    """A link without timings borrows those of the oldest NVLink that has some."""
    if device.interconnect == "pcie":
        return "pcie"
    return f"nvlink {traits_of(device).nvlink}"


def collective_ms(
    collective: Collective,
    size_bytes: float,
    device: Device,
    gpus: int,
    nodes: int = 1,
    fabric: Fabric | None = None,
) -> float:
    """`size_bytes` is the whole buffer, of which each GPU holds a shard or a copy.

    Of an all-to-all it is what one GPU holds, and of a send the one message between neighbours.
    A broadcast goes once around the ring, and is timed as an all-gather.
    """
    fabric = fabric or shipped_fabric()
    if collective == "send":  # it takes as long as two GPUs that swap such messages
        collective, size_bytes, gpus, nodes = "all_to_all", 2 * size_bytes, 2, min(nodes, 2)
    if collective == "all_to_all" and nodes > 1:
        return _all_to_all_across_us(size_bytes, device, gpus // nodes, nodes, fabric) / 1e3
    inside_us = _inside_us(collective, size_bytes, device, gpus // nodes, fabric)
    if nodes == 1:
        return inside_us / 1e3
    hops, crossings = nodes, (gpus - 1) / gpus  # around one ring of all GPUs
    if collective == "all_reduce":  # up and down a tree, in which only two nodes send less
        hops, crossings = 2 * math.ceil(math.log2(nodes)), 1 if nodes == 2 else 2 * crossings
    network = fabric.network
    gb_per_s = network.efficiency * _network_gb_per_s(device, gpus // nodes)
    wire_us = crossings * size_bytes / (gb_per_s * 1e3)
    # Too few chunks are in flight to fill the wire until a message is large for its hops.
    chunked_us = math.sqrt(hops * network.chunk_us * wire_us)
    # Chunks are pipelined, so the slowest of these sets the pace.
    return (hops * network.hop_us + max(inside_us, wire_us, chunked_us)) / 1e3


def _all_to_all_across_us(
    size_bytes: float, device: Device, gpus_in_node: int, nodes: int, fabric: Fabric
) -> float:
    """Nothing is summed on the way, so every GPU's share for other nodes crosses the network."""
    inside_us = _inside_us("all_to_all", size_bytes / nodes, device, gpus_in_node, fabric)
    gb_per_s = fabric.network.efficiency * _network_gb_per_s(device, gpus_in_node)
    wire_us = gpus_in_node * size_bytes * (nodes - 1) / nodes / (gb_per_s * 1e3)
    chunked_us = math.sqrt(fabric.network.chunk_us * wire_us)
    return fabric.network.hop_us + max(inside_us, wire_us, chunked_us)


def _inside_us(
    collective: Collective, size_bytes: float, device: Device, gpus: int, fabric: Fabric
) -> float:
    if gpus == 1:
        return 0.0
    link = fabric.links[link_kind(device)]
    hops = (gpus - 1) * (2 if collective == "all_reduce" else 1)
    gb_per_s = device.interconnect_gb_per_s * link.efficiency
    if device.interconnect == "infinity-fabric":  # no switch: a link to an absent GPU is idle
        gb_per_s *= (gpus - 1) / (max(device.gpus_per_node, gpus) - 1)
    elif gpus == 2:
        gb_per_s *= link.pair_factor
    sent_bytes = hops * size_bytes / gpus
    if collective == "all_to_all":  # each part goes straight to its GPU
        hops, gb_per_s = 1, gb_per_s * fabric.direct_share
    wire_us = sent_bytes / (gb_per_s * 1e3)
    return link.start_us + hops * link.hop_us + wire_us + math.sqrt(link.chunk_us * wire_us)


def _network_gb_per_s(device: Device, gpus_in_node: int) -> float:
    """A fast network has an adapter for each GPU, so a part of a node gets a part of it."""
    each_gb_per_s = max(device.network_gb_per_s / device.gpus_per_node, _ADAPTER_GB_PER_S)
    return min(device.network_gb_per_s, gpus_in_node * each_gb_per_s)
