"""The machine around a GPU: an instance of instances.csv, or the usual one."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from optracker.devices import links
from optracker.devices.builtin import find_device, name_key, named_device
from optracker.devices.device import LINKS, Device
from optracker.devices.offers import Offer, instances, offers, read_table

INSTANCES_PATH = Path(__file__).with_name("instances.csv")

_OF_MACHINE = (*LINKS, "gpus_per_node", "instance", "vcpus", "host_memory_gib", "host_speed")


def find_instance(name: str) -> Device | None:
    """The GPU of the instance with this name, in that instance and under that name."""
    offer = instances().get(name_key(name))
    if offer is None or offer.instance is None:
        return None
    gpu = named_device(offer.gpu)
    return in_instance(replace(gpu, name=offer.instance, extends=gpu.name, aliases=()), offer)


def in_instance(device: Device, offer: Offer) -> Device:
    """The GPU with the links, CPUs and memory of an instance. Links that the user stated stay."""
    row, listed = _rows()[offer.instance or ""], named_device(offer.gpu)
    stated = {name: getattr(device, name) for name in LINKS}
    inside, network = (
        own if isinstance(stated[name], links.Usual) else stated[name]
        for name, own in zip(LINKS, _links(row, listed), strict=True)
    )
    return replace(
        device,
        interconnect_gb_per_s=inside,
        network_gb_per_s=network,
        gpus_per_node=offer.gpus,
        instance=offer.instance,
        vcpus=int(row["vcpus"]),
        host_memory_gib=float(row["memory_gib"]),
    )


def in_usual_machine(device: Device) -> Device:
    """The same GPU in the catalogue's machine. Its kernels take the same time in any."""
    listed = find_device(device.catalogue_name) or device
    return replace(device, **{name: getattr(listed, name) for name in _OF_MACHINE})


def link_ends(device: Device) -> tuple[Device, Device]:
    """The GPU with the slowest links that it may have, and with the fastest."""
    ends = zip(*(links.ends(getattr(device, name)) for name in LINKS), strict=True)
    slowest, fastest = (
        replace(device, interconnect_gb_per_s=inside, network_gb_per_s=network)
        for inside, network in ends
    )
    return slowest, fastest


def vcpus_of(offer: Offer) -> int:
    return int(_rows()[offer.instance or ""]["vcpus"])


def instance_with_vcpus(device: Device, vcpus: int) -> str | None:
    """The cheapest instance with that many vCPUs that is otherwise like the device's own."""
    own = instances().get(name_key(device.instance or ""))
    kind = own and (own.cloud, own.gpu, own.gpus)
    alike = (offer for offer in offers() if (offer.cloud, offer.gpu, offer.gpus) == kind)
    prices = {o.instance: o.usd_per_hour for o in alike if o.usd_per_hour and vcpus_of(o) >= vcpus}
    return min(prices, key=prices.__getitem__, default=None)


def _links(row: Mapping[str, str], listed: Device) -> tuple[float, float]:
    """The rates inside the instance and out of it. Where no source tells one, it is the usual."""
    inside, network = listed.interconnect_gb_per_s, listed.network_gb_per_s
    if row["pcie_lanes"]:
        # A lane of the third generation carries 1 GB/s, and each later one doubles that.
        gb_per_s = int(row["pcie_lanes"]) * 2 ** (int(row["pcie_generation"]) - 3)
        by_peer_to_peer = {"yes": links.exactly, "no": links.through_host}
        inside = by_peer_to_peer.get(row["peer_to_peer"], links.usual_pcie)(gb_per_s)
    if row["network_gbit_per_s"]:
        rate = links.exactly if row["rdma"] == "yes" else links.without_rdma
        network = rate(float(row["network_gbit_per_s"]) / 8)
    return inside, network


@cache
def _rows() -> dict[str, dict[str, str]]:
    return {row["instance"]: row for row in read_table(INSTANCES_PATH)}
