"""The time of a copy between a GPU and its host, and of an update on the host's CPUs.

Every figure here is judged from datasheets, and none is fitted.
"""

from functools import lru_cache
from typing import Literal, NamedTuple, get_args

from optracker.devices import Device
from optracker.devices.builtin import is_geforce, traits_of

HostOp = Literal["to_gpu", "to_host", "cpu", "paging"]
"""A copy in either direction, the CPU's pass over so many bytes, or paged state that may move."""

HOST_OPS = get_args(HostOp)

CORE_GB_PER_S = 10
"""What one core gets through. torch's AdamW reached 8 to 36 on one core of an EPYC Milan."""

_START_MS = 0.01
_OF_LINK = 0.8  # the share of a link's rate that a large copy from pinned memory reaches
_VCPUS_PER_GPU = 16  # where the instance is unknown
# Two sockets with 96 to 208 vCPUs reach 200 to 450 GB/s. A small instance gets more than its share.
_VCPU_GB_PER_S, _LEAST_GB_PER_S, _MOST_GB_PER_S = 2, 60, 450
_GPUS_PER_GRACE = {"GH200": 1, "GB200": 2, "GB300": 2}
_GRACE_CORES, _GRACE_GB_PER_S, _C2C_GB_PER_S = 72, 400, 450


class Host(NamedTuple):
    """One rank's share of its node, while all ranks are busy. A link's rate is in one direction."""

    link_gb_per_s: float
    cores: float
    memory_gb_per_s: float

    @property
    def cpu_gb_per_s(self) -> float:
        return min(self.cores * CORE_GB_PER_S, self.memory_gb_per_s)

    @property
    def copy_gb_per_s(self) -> float:
        return min(self.link_gb_per_s, self.memory_gb_per_s)

    def time_ms(self, kind: str, size_bytes: float) -> float:
        gb_per_s = self.cpu_gb_per_s if kind == "cpu" else self.copy_gb_per_s
        return _START_MS + size_bytes / gb_per_s / 1e6


@lru_cache(maxsize=1024)
def host_of(device: Device, ranks: int) -> Host:
    """`ranks` are the processes on one node."""
    if sharers := _GPUS_PER_GRACE.get(device.catalogue_name):
        whole = Host(_OF_LINK * _C2C_GB_PER_S, _GRACE_CORES, _GRACE_GB_PER_S)
        return Host(*(each / sharers for each in whole))
    vcpus = device.vcpus or _VCPUS_PER_GPU * ranks
    memory_gb_per_s = min(max(_VCPU_GB_PER_S * vcpus, _LEAST_GB_PER_S), _MOST_GB_PER_S)
    return Host(_pcie_gb_per_s(device), vcpus / 2 / ranks, memory_gb_per_s / ranks)


def _pcie_gb_per_s(device: Device) -> float:
    """A PCIe card reaches its host by the lanes that join it to the other cards."""
    widest_gb_per_s, gb_per_s = traits_of(device).pinned_gb_per_s, device.interconnect_gb_per_s
    if device.interconnect != "pcie":
        return widest_gb_per_s
    crossings = 2 if getattr(gb_per_s, "through_host", is_geforce(device)) else 1
    return min(_OF_LINK * crossings * gb_per_s, widest_gb_per_s)
