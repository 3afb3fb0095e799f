"""How much measurement stands behind a kernel's time on a GPU, and the spread that follows.

The fit records on which boards each class of kernel was timed. It also finds how far steps were off
at each level of evidence when their source was left out. A spread is the half-width of an 80%
range, as the logarithm of a ratio.
"""

from collections.abc import Collection, Mapping
from enum import IntEnum
from itertools import compress

from optracker.costs.registry import UNKNOWN
from optracker.costs.work import Attention, Convolution, Rows, Work
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.hardware import format_of
from optracker.prediction.timing.terms import OLDEST_ERA, Target


class Evidence(IntEnum):
    """The nearest GPU on which a class of kernel was timed.

    A board is a chip under one power limit. It needs whole steps from two sources, because lone
    operators run cooler than training does, and machines differ. A class that was timed on fewer
    than four of a vendor's machines counts as not timed at all.
    """

    BOARD = 0
    FAMILY = 1
    VENDOR = 2
    NONE = 3


KERNEL_SPREADS = (
    "any kernel",
    "not timed on its board",
    "not timed on its architecture",
    "hardly timed on its vendor's GPUs",
    "grouped convolutions",
    "an untimed board of low power",
)
"""A kernel's spread is the sum of those that `doubts` names."""

SLOW_HOST, FAST_HOST, KNOWN_HOST = "slow host", "fast host", "known host"

_UNFITTED = 0.25  # of the plain physical model
_LOW_POWER_W = 150
_GROUPED = "grouped convolutions"
_FORMATS = {"float16": "16-bit", "bfloat16": "16-bit", "tf32": "TF32"}
_INDEXED = ("gather", "scatter", "scan", "sort")


def class_of(work: Work) -> str:
    """Kernels of one class share their factors, so timings of one tell about the others."""
    shape, number_format = work.shape, format_of(work.dtype)
    number_format = _FORMATS.get(number_format) or number_format.replace("float", "fp")
    if work.kind in ("recurrence", "rnn_cell"):
        return "RNNs"
    if isinstance(shape, Convolution):
        if shape.dimensions > 2:
            return "3-D convolutions"
        return f"{number_format} {_GROUPED if shape.groups > 1 else 'convolutions'}"
    if isinstance(shape, Attention):
        return "flex attention" if shape.backend == "flex" else f"{number_format} attention"
    if work.is_product:
        return f"{number_format} matmuls"
    if number_format == "fp64":
        return "fp64 kernels"
    if work.kind in _INDEXED:
        return "indexing and sorting"
    is_by_rows = isinstance(shape, Rows) or "norm" in work.kind
    return "norms and softmaxes" if is_by_rows else "memory-bound kernels"


def owners_of(target: Target) -> tuple[str, ...]:
    """The names under which its timings count as evidence, in the order of `Evidence`."""
    owners = target.owners
    if owners.get("era") == OLDEST_ERA:  # Its one source fits no model, so it tells nothing.
        return ()
    return owners["board"], owners["arch_family"], owners.get("vendor", "nvidia")


def evidence_for(
    kernel_class: str, target: Target, timed: Mapping[str, Collection[str]]
) -> Evidence:
    owners = enumerate(owners_of(target))
    known = (level for level, owner in owners if owner in timed.get(kernel_class, ()))
    return Evidence(next(known, Evidence.NONE))


def _may_overheat(kernel_class: str, target: Target) -> bool:
    """Such a board's cooling sets its speed. In fp32 its power limit does, which was timed."""
    return target.device.power_w <= _LOW_POWER_W and not kernel_class.startswith("fp32")


def doubts(kernel_class: str, evidence: Evidence, target: Target) -> tuple[bool, ...]:
    """Which of `KERNEL_SPREADS` apply."""
    return (
        *(evidence >= level for level in Evidence),
        kernel_class.endswith(_GROUPED),  # cuDNN has many kernels for them, and picks erratically.
        _may_overheat(kernel_class, target) and evidence > Evidence.BOARD,
    )


def kernel_doubt(
    work: Work, target: Target, fitted: Coefficients, calibrated: Collection[str]
) -> tuple[float, str | None]:
    """The kernel's spread, and its class if little evidence stands behind it."""
    if not fitted.spreads:
        return _UNFITTED, None
    kernel_class = class_of(work)
    evidence = evidence_for(kernel_class, target, fitted.timed)
    if kernel_class in calibrated:  # The device file has sustained timings on this very GPU.
        evidence = Evidence.BOARD
    applying = doubts(kernel_class, evidence, target)
    spread = sum(fitted.spreads[name] for name in compress(KERNEL_SPREADS, applying))
    is_thin = evidence > Evidence.FAMILY or (applying[-1] and work.is_product)
    return spread, kernel_class if is_thin and work.kind != UNKNOWN else None


def host_spreads(fitted: Coefficients, is_known: bool) -> tuple[float, float]:
    """The spreads towards a faster and a slower host. A calibration makes the host known."""
    names = (KNOWN_HOST, KNOWN_HOST) if is_known else (FAST_HOST, SLOW_HOST)
    faster, slower = (fitted.spreads.get(name, _UNFITTED) for name in names)
    return faster, slower
