"""How much measurement stands behind a kernel's time on a GPU, and the spread that follows.

The fit records on which boards each class of kernel was timed. It also finds how far steps were off
at each level of evidence when their source was left out. A spread is the half-width of an 80% range,
as the logarithm of a ratio.
"""

from collections.abc import Collection, Mapping
from enum import IntEnum

from optracker.costs.registry import UNKNOWN
from optracker.costs.work import Attention, Convolution, Rows, Work
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.hardware import format_of
from optracker.prediction.timing.terms import OLDEST_ERA, Target


class Evidence(IntEnum):
    """The nearest GPU on which a class of kernel was timed.

    A board is a chip under one power limit. It counts only with whole steps, because lone operators
    run cooler than training does.
    """

    BOARD = 0
    FAMILY = 1
    VENDOR = 2
    NONE = 3


KERNEL_SPREADS = (
    "any kernel",
    "not timed on its board",
    "not timed on its architecture",
    "not timed on its vendor's GPUs",
    "grouped convolutions",
    "throttling of an untimed board",
)
"""A kernel's spread is the sum of these, each times its entry in `doubts`."""

SLOW_HOST, FAST_HOST, KNOWN_HOST = "slow host", "fast host", "known host"

_UNFITTED = 0.25  # of the plain physical model
_THROTTLED = 0.4  # From here on, the power limit decides more than the datasheet does.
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


def evidence_for(kernel_class: str, target: Target, timed: Mapping[str, Collection[str]]) -> Evidence:
    owners = enumerate(owners_of(target))
    known = (level for level, owner in owners if owner in timed.get(kernel_class, ()))
    return Evidence(next(known, Evidence.NONE))


def doubts(kernel_class: str, evidence: Evidence, throttling: float) -> tuple[float, ...]:
    """How far each of `KERNEL_SPREADS` applies.

    Args:
        throttling: The logarithm of how much the board's power limit lengthens the kernel.
    """
    return (
        *(float(evidence >= level) for level in Evidence),
        float(kernel_class.endswith(_GROUPED)),  # cuDNN has many kernels, and picks erratically
        throttling * (evidence > Evidence.BOARD),
    )


def kernel_doubt(
    work: Work, throttling: float, target: Target, fitted: Coefficients, calibrated: Collection[str]
) -> tuple[float, str | None]:
    """The kernel's spread, and its class if little evidence stands behind it."""
    if not fitted.spreads:
        return _UNFITTED, None
    kernel_class = class_of(work)
    evidence = evidence_for(kernel_class, target, fitted.timed)
    if kernel_class in calibrated:  # The device file has sustained timings of lone operators.
        evidence, throttling = min(evidence, Evidence.FAMILY), 0.0
    applying = zip(KERNEL_SPREADS, doubts(kernel_class, evidence, throttling), strict=True)
    spread = sum(fitted.spreads[name] * times for name, times in applying)
    is_thin = evidence > Evidence.FAMILY or (evidence > Evidence.BOARD and throttling > _THROTTLED)
    return spread, kernel_class if is_thin and work.kind != UNKNOWN else None


def host_spreads(fitted: Coefficients, is_known: bool) -> tuple[float, float]:
    """The spreads towards a faster and a slower host. A calibration makes the host known."""
    names = (KNOWN_HOST, KNOWN_HOST) if is_known else (FAST_HOST, SLOW_HOST)
    faster, slower = (fitted.spreads.get(name, _UNFITTED) for name in names)
    return faster, slower
