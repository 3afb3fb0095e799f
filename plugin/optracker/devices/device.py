"""One GPU, as its datasheet describes it, and the timings that were taken on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import NamedTuple

from optracker.devices.architectures import ARCHITECTURES
from optracker.devices.links import usual_network, usual_pcie
from optracker.errors import OpTrackerError, quoted, shown

INTERCONNECTS = ("pcie", "nvlink", "infinity-fabric")
LINKS = ("interconnect_gb_per_s", "network_gb_per_s")
FORMATS = ("float64", "float32", "tf32", "float16", "bfloat16", "float8", "int8")

# Wide enough for any GPU, and narrow enough to catch a figure in the wrong unit.
FIGURE_RANGES = {
    "sm_count": (1, 100_000),
    "clock_mhz": (100, 100_000),
    "memory_gib": (0.001, 100_000),
    "bandwidth_gb_per_s": (10, 1_000_000),
    "l2_mib": (0.1, 100_000),
    "power_w": (1, 100_000),
    "interconnect_gb_per_s": (0.001, 1_000_000),
    "gpus_per_node": (1, 100_000),
    "network_gb_per_s": (0.001, 1_000_000),
}
_PEAK_RANGE_TFLOPS = (0.001, 1_000_000)
_PCIE_GB_PER_S = usual_pcie(32)
_NETWORK_GB_PER_S = usual_network(50)


class Timing(NamedTuple):
    """The measured device time of one operator. `dtype` is one of `FORMATS`."""

    operator: str
    dtype: str
    sizes: Mapping[str, int]
    ms: float


class Calibration(NamedTuple):
    """What `optracker calibrate` measured. Raw times stay true when the model changes.

    Attributes:
        layer_launch_us: The host's time for a tiny Linear and ReLU, forward and backward.
        environment: The hardware, the versions and the date.
    """

    timings: tuple[Timing, ...]
    layer_launch_us: float | None
    environment: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU. Peaks are dense, and the half-precision ones accumulate in fp32.

    Attributes:
        architecture: The name of an entry of architectures.yaml, such as "hopper".
        memory_gib: What the driver offers to a program, which is less than the box says.
        l2_mib: The last cache before memory.
        peak_tflops: Of a matmul, by "float64", "float32", "tf32", "float16", "bfloat16", "float8"
            and "int8". A format that the GPU lacks is absent.
        interconnect: pcie, nvlink or infinity-fabric.
        interconnect_gb_per_s: To the other GPUs of the node, in one direction.
        gpus_per_node: The most that the interconnect usually joins.
        network_gb_per_s: Out of one whole node, in one direction. Until the user states one of the
            two rates, it is a `links.Usual`, which has a range.
        instance, vcpus, host_memory_gib: The rented node's name and size, if that is known.
        host_speed: How many times as fast as usual the host copies and updates under offload.
        aliases: Other names that find this GPU, those that drivers report among them.
        extends: The catalogue's GPU that this one is a variation of.
    """

    name: str
    architecture: str
    sm_count: int
    clock_mhz: float
    memory_gib: float
    bandwidth_gb_per_s: float
    l2_mib: float
    peak_tflops: Mapping[str, float] = field(hash=False)
    power_w: float
    interconnect: str = "pcie"
    interconnect_gb_per_s: float = _PCIE_GB_PER_S
    gpus_per_node: int = 8
    network_gb_per_s: float = _NETWORK_GB_PER_S
    instance: str | None = None
    vcpus: int | None = None
    host_memory_gib: float | None = None
    host_speed: float = field(default=1.0, repr=False)
    aliases: tuple[str, ...] = field(default=(), repr=False, hash=False)
    extends: str | None = None
    calibration: Calibration | None = field(default=None, repr=False, hash=False)

    def __post_init__(self) -> None:
        _check_choice("architecture", self.architecture, tuple(ARCHITECTURES))
        _check_choice("interconnect", self.interconnect, INTERCONNECTS)
        for figure, limits in FIGURE_RANGES.items():
            _check_range(figure, getattr(self, figure), *limits)
        _check_range("host_speed", self.host_speed, 0.001, 1e9)
        for dtype, peak in self.peak_tflops.items():
            _check_choice("A format in peak_tflops", dtype, FORMATS)
            _check_range(f"peak_tflops.{dtype}", peak, *_PEAK_RANGE_TFLOPS)
        if "float32" not in self.peak_tflops:
            raise OpTrackerError("peak_tflops needs a float32 figure.")

    @property
    def catalogue_name(self) -> str:
        """The name under which fitted coefficients and a default price are found."""
        return self.extends or self.name


def _check_choice(what: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OpTrackerError(f"{what} must be one of {', '.join(choices)}, not {quoted(value)}.")


def _check_range(figure: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, Real) or not low <= float(value) <= high:
        raise OpTrackerError(
            f"{figure} must be a number from {low:,} to {high:,}, not {shown(value)}."
            " Mind its unit."
        )
