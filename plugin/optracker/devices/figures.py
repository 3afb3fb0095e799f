"""A device file's figures, with or without their units."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from optracker.devices.document import Node
from optracker.errors import OpTrackerError, shown
from optracker.parsing import typed_number


class _Measure(NamedTuple):
    """How one kind of figure in a device file is read.

    Attributes:
        units: The size of each. The figure's own comes first, then the likeliest slips.
        usual: Beyond any GPU's on both sides. A bare number outside it is in some other unit.
    """

    units: Mapping[str, float]
    usual: tuple[float, float]


# Memory and caches are sold in "GB" and "MB", and built in GiB and MiB.
_GIB = {"GiB": 1, "MiB": 2**-10, "KiB": 2**-20, "bytes": 2**-30, "TiB": 2**10}
_MIB = {"MiB": 1, "KiB": 2**-10, "bytes": 2**-20, "GiB": 2**10}
_RATES = {"GB/s": 1, "MB/s": 1e-3, "TB/s": 1e3, "bytes/s": 1e-9, "Gbit/s": 1 / 8, "Tbit/s": 125}
_FLOPS = {"TFLOPS": 1, "GFLOPS": 1e-3, "FLOPS": 1e-12, "PFLOPS": 1e3}
_MEASURES = {
    "sm_count": _Measure({"SMs": 1}, (0, 1024)),
    "gpus_per_node": _Measure({"GPUs": 1}, (0, math.inf)),
    "clock_mhz": _Measure({"MHz": 1, "GHz": 1e3, "kHz": 1e-3, "Hz": 1e-6}, (100, 6000)),
    "memory_gib": _Measure(_GIB, (0, 2047)),
    "l2_mib": _Measure(_MIB, (0, 1023)),
    "power_w": _Measure({"W": 1, "mW": 1e-3, "kW": 1e3}, (1, 10_000)),
    "bandwidth_gb_per_s": _Measure(_RATES, (10, 100_000)),
    "interconnect_gb_per_s": _Measure(_RATES, (0, 7000)),
    "network_gb_per_s": _Measure(_RATES, (0, 100_000)),
    **dict.fromkeys(("float64", "float32"), _Measure(_FLOPS, (0, 2000))),
    **dict.fromkeys(("tf32", "float16", "bfloat16"), _Measure(_FLOPS, (0, 20_000))),
    **dict.fromkeys(("float8", "int8"), _Measure(_FLOPS, (0, 50_000))),
}
_SPELLINGS = (
    (r"^([GT])b(?=/s|ps)", r"\1bit"),  # the one place where letter case counts
    (r"(?i)(fl)?op(s|/s|s/s)$", "flops"),
    (r"(?i)(?<=b)ps$|(?<=bit)ps$", "/s"),
    (r"(?i)^([kmgt])b?$", r"\1ib"),
    (r"(?i)^(sm|cus?)$", "sms"),
    (r"(?i)^watts?$", "w"),
)
_LONGEST = 400


def read_figure(node: Node, key: str) -> float:
    """Read a figure in the unit that `key` names: a field of `Device`, or a number format."""
    units, (low, high) = _MEASURES[key]
    own = next(iter(units))
    if typed := isinstance(node, str) and len(node) < _LONGEST and _split(node):
        number, unit = typed
        if not unit and number > 0 and not low <= number <= high:
            raise OpTrackerError(_wrong_unit(number, key))
        if size := {name.lower(): size for name, size in units.items()}.get(unit or own.lower()):
            return number * size
    raise OpTrackerError(
        f"{key} must be a number such as 1500 or 2.5, bare or in {', '.join(units)},"
        f" not {shown(node)}."
    )


def _split(text: str) -> tuple[float, str] | None:
    digits = re.sub(r"[A-Za-z/]+$", "", text.strip())
    unit = text.strip()[len(digits) :]
    for spelling, usual in _SPELLINGS:
        unit = re.sub(spelling, usual, unit)
    with contextlib.suppress(ValueError):
        if math.isfinite(number := typed_number(digits)):
            return number, unit.lower()
    return None


def _wrong_unit(number: float, key: str) -> str:
    units, (low, high) = _MEASURES[key]
    own = next(iter(units))
    likely = next((unit for unit, size in units.items() if low <= number * size <= high), None)
    guess = f' If that is in {likely}, write "{number:.15g} {likely}".' if likely else ""
    if key == "sm_count":
        guess = " If those are CUDA cores, divide them by an SM's 64 or 128."
    imagined = f' For an imagined GPU, write "{number:.15g} {own}".' if number > high else ""
    return f"{key}: no GPU has {number:.15g} {own}.{guess}{imagined}"
