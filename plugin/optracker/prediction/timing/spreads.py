"""How far the time model was off on sources that its fit had not seen."""

import math
from collections.abc import Mapping

from optracker.costs.work import Convolution, Work
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.terms import OLDEST_ERA, Target

KERNELS, GROUPED, HOST = "kernels", "grouped convolutions", "host"
WITHOUT_STEPS = "GPU without measured steps"
RARE_SOFTWARE = "widening for software that one source ran"
_UNFITTED = 0.25  # of the plain physical model


def is_grouped(work: Work) -> bool:
    """Depthwise ones too. cuDNN has many kernels for them, and picks erratically."""
    return isinstance(work.shape, Convolution) and work.shape.groups > 1


def has_rare_software(target: Target) -> bool:
    return "vendor" in target.owners or target.owners.get("era") == OLDEST_ERA


def host_spread(coefficients: Coefficients) -> float:
    return coefficients.spreads.get(HOST, _UNFITTED)


def kernel_spread(target: Target, coefficients: Coefficients, shares: Mapping[str, float]) -> float:
    """The logarithm of high over middle. `shares` are of the step's time, by kind of kernel."""
    spreads, device = coefficients.spreads, target.device
    if not spreads:
        return _UNFITTED * sum(shares.values())
    usual = sum(share * spreads[kind] for kind, share in shares.items())
    is_timed = device.catalogue_name in coefficients.gpus_with_timings or device.calibration
    return math.hypot(
        usual * (spreads[RARE_SOFTWARE] if has_rare_software(target) else 1),
        0.0 if is_timed else spreads[WITHOUT_STEPS] * sum(shares.values()),
    )
