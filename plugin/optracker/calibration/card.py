"""Builds a `Device` from what the driver says of a GPU and from its timings."""

import math
from dataclasses import replace
from typing import NamedTuple

from optracker.devices import Calibration, Device, find_device
from optracker.devices.architectures import ARCHITECTURES, architecture_of
from optracker.errors import OpTrackerError
from optracker.trace import dtype_bytes

# For a GPU without a datasheet. The corrections make up for what these guesses miss.
_MATMUL_SHARE_OF_PEAK = 0.85
_ADD_SHARE_OF_BANDWIDTH = 0.87
_WATTS_PER_SM = 4
_CLOCK_MHZ = 1700
_L2_MIB = 4


class Card(NamedTuple):
    """A GPU as its driver reports it. Zero is unknown."""

    name: str
    is_amd: bool
    capability: tuple[int, int]
    sm_count: int
    memory_gib: float
    l2_mib: float = 0
    clock_mhz: float = 0

    @property
    def known(self) -> Device | None:
        """The catalogue's entry, unless this is only a slice of that GPU."""
        device = find_device(self.name)
        return device if device and device.sm_count == self.sm_count else None

    @property
    def architecture(self) -> str:
        return architecture_of(self.capability, self.is_amd)

    @property
    def dtypes(self) -> list[str]:
        if self.known:
            return list(self.known.peak_tflops)
        return list(ARCHITECTURES[self.architecture].formats)


def calibrated_device(card: Card, name: str, calibration: Calibration) -> Device:
    base = card.known
    if base is None:
        return _estimated(card, name, calibration)
    extended = replace(base, name=name, extends=base.name, aliases=())
    return replace(extended, memory_gib=card.memory_gib, calibration=calibration)


def _estimated(card: Card, name: str, calibration: Calibration) -> Device:
    tflops: dict[str, float] = {}
    gb_per_s = 0.0
    for operator, dtype, sizes, ms in calibration.timings:
        elements = math.prod(sizes.values())
        if operator == "matmul":
            tflops[dtype] = max(tflops.get(dtype, 0), 2 * elements / ms / 1e9)
        elif operator == "add":
            gb_per_s = max(gb_per_s, 3 * elements * dtype_bytes(dtype) / ms / 1e6)
    if "float32" not in tflops or not gb_per_s:
        raise OpTrackerError(
            f"{card.name} ran no fp32 matmul or no addition, so its figures cannot be estimated."
            " Free its memory and try again."
        )
    return Device(
        name=name,
        architecture=card.architecture,
        sm_count=card.sm_count,
        clock_mhz=card.clock_mhz or _CLOCK_MHZ,
        memory_gib=card.memory_gib,
        bandwidth_gb_per_s=round(gb_per_s / _ADD_SHARE_OF_BANDWIDTH),
        l2_mib=card.l2_mib or _L2_MIB,
        peak_tflops={dtype: round(t / _MATMUL_SHARE_OF_PEAK, 2) for dtype, t in tflops.items()},
        power_w=_WATTS_PER_SM * card.sm_count,
        aliases=(card.name,),
        calibration=calibration,
    )
