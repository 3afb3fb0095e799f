"""The form of the time model: a kernel's time is made of terms, each on one resource.

A term is a physical estimate times a few named factors. Prediction multiplies the fitted factors
in; the fit adjusts them. Both combine the terms by the rule in `combine`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

from optracker.devices import Device
from optracker.devices.architectures import Architecture
from optracker.devices.builtin import catalogue, traits_of
from optracker.prediction.timing import factors
from optracker.prediction.timing.factors import Factor, Scope
from optracker.prediction.timing.hardware import grade, has_halved_tensor_rate, is_amd


class Resource(IntEnum):
    FIXED = 0  # starting and draining the kernel, which nothing overlaps
    MATH = 1  # the arithmetic units at full clock
    POWER = 2  # the same arithmetic, at the clock that the power limit allows
    MEMORY = 3
    ISSUE = 4  # the instructions of each thread: indexing, exponentials, shuffles


OVERLAP = 4.0
"""Resources work at once, but imperfectly: their times add as a norm of this order."""


GEFORCE_BOOST = 1.08
"""Such a card runs about this far above its rated clock."""

_SLOT_W = 75

# Generations of torch, each with the first version after it. 1.13 moved to cuDNN's newer engines.
# 2.8 has faster casts and layer norms.
OLDEST_ERA = "torch 1.0-1.9"
_ERAS = (((1, 10), OLDEST_ERA), ((1, 13), "torch 1.10-1.12"), ((2, 8), "torch 1.13-2.7"))
LEGACY_CUDNN_ERAS = tuple(name for _, name in _ERAS[:2])


class Term(NamedTuple):
    resource: Resource
    ms: float
    factors: tuple[Factor, ...]


def combine(fixed: float, math: float, power: float, memory: float, issue: float) -> float:
    arithmetic = max(math, power)
    return fixed + float((arithmetic**OVERLAP + memory**OVERLAP + issue**OVERLAP) ** (1 / OVERLAP))


@dataclass(frozen=True, eq=False)  # a key of every cache, so it is hashed by identity
class Target:
    """A GPU under one generation of torch, with its figures in units per millisecond.

    Attributes:
        owners: What it is in each scope of a factor. NVIDIA is no vendor, and current torch no era:
            they are what the factors for all GPUs describe.
    """

    device: Device
    traits: Architecture
    grade: str
    halved: bool
    owners: Mapping[Scope, str]
    cycles_per_ms: float
    sm_cycles_per_ms: float

    @property
    def heat(self) -> tuple[Factor, ...]:
        return (factors.HEAT,) if self.device.power_w <= _SLOT_W else ()

    def keys_of(self, factor: Factor) -> dict[str, Scope]:
        """The names of the coefficients that apply here."""
        return {
            factor.name if scope == "all" else f"{factor.name} @ {self.owners[scope]}": scope
            for scope in factor.prior_sigma
            if scope in self.owners
        }

    def memory(self, moved_bytes: float) -> Term:
        """What fits in the cache is usually still there from the kernel before."""
        device = self.device
        share = 0.94 if self.grade == "geforce" else 0.87  # A GeForce has no ECC.
        dram_bytes_per_ms = share * device.bandwidth_gb_per_s * 1e6
        cache_bytes_per_ms = max(1.5 * dram_bytes_per_ms, 16 * self.sm_cycles_per_ms)
        fill = moved_bytes / (0.8 * device.l2_mib * 2**20)
        hit = 1 / (1 + fill * fill)
        ms = moved_bytes * ((1 - hit) / dram_bytes_per_ms + hit / cache_bytes_per_ms)
        return Term(Resource.MEMORY, ms, ())

    def issue(self, sm_cycles: float, *own: Factor) -> Term:
        """The time to issue instructions. Before torch 2.8, ROCm's kernels took twice as long."""
        if "vendor" in self.owners and "era" in self.owners:
            sm_cycles *= 2
        elif self.grade == "geforce":
            sm_cycles /= GEFORCE_BOOST
        return Term(Resource.ISSUE, sm_cycles / self.sm_cycles_per_ms, own)


@lru_cache(maxsize=1024)
def target_of(device: Device, torch_version: tuple[int, int] | None) -> Target:
    traits = traits_of(device)
    owners: dict[Scope, str] = {
        "all": "",
        "arch_family": traits.family,
        "board": f"{traits.family} at {device.power_w:g} W",
        "gpu": device.catalogue_name,
    }
    if is_amd(device):
        owners["vendor"] = "amd"
    if era := next((name for end, name in _ERAS if torch_version and torch_version < end), None):
        owners["era"] = era
    cycles_per_ms = device.clock_mhz * 1e3
    return Target(
        device,
        traits,
        grade(device),
        has_halved_tensor_rate(device),
        owners,
        cycles_per_ms,
        cycles_per_ms * device.sm_count,
    )


@cache
def owners_in(scope: Scope) -> frozenset[str]:
    """The names that a coefficient can belong to in this scope."""
    if scope == "era":
        return frozenset(name for _, name in _ERAS)
    targets = (target_of(device, None) for device in catalogue())
    return frozenset(target.owners[scope] for target in targets if scope in target.owners)


def scaled(terms: Iterable[Term], times: float = 1, *more: Factor) -> list[Term]:
    return [Term(resource, ms * times, own + more) for resource, ms, own in terms]
