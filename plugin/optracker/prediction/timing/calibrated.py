"""Correcting the time model by the timings in a device file.

Each family of kernels gets, in each format, the factor by which the model missed its timings.
The factors are worked out on first use, so a file stays right when the model is refitted.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from optracker.costs import Work
from optracker.costs.work import Attention, Convolution, Matmul
from optracker.devices import Device, Timing
from optracker.errors import OpTrackerError
from optracker.prediction.options import parse_version
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.cudnn import Cudnn, cudnn_of
from optracker.prediction.timing.evidence import class_of
from optracker.prediction.timing.host import tiny_layer_ms
from optracker.prediction.timing.kernels import TRANSFERS, time_kernel
from optracker.prediction.timing.terms import Target, target_of
from optracker.prediction.timing.timed_operators import KERNELS_OF

Family = tuple[str, str]  # what the kernel does, and its format

_ROUNDS = 4  # an operator of several kernels needs a few to share its error out
_ERROR_OF_MEDIAN = 1.86  # in median deviations, for one normally distributed timing
_OTHER_HALF = {"float16": "bfloat16", "bfloat16": "float16"}


class Corrections(NamedTuple):
    """`classes` are those of the timed kernels, as `class_of` names them."""

    kernels: Mapping[Family, float]
    host: float
    classes: frozenset[str] = frozenset()

    def of(self, work: Work) -> float:
        """A kernel that was not timed follows its nearest kin that was."""
        if not self.kernels or work.kind in TRANSFERS:
            return 1.0
        name, dtype = _family(work)
        kin = [(name, dtype), (name, _OTHER_HALF.get(dtype, dtype))]
        if not work.is_product:
            kin += [("elementwise", dtype), ("elementwise", "float32")]
        return next((self.kernels[family] for family in kin if family in self.kernels), 1.0)


_NONE = Corrections({}, 1.0)


def corrections(device: Device, coefficients: Coefficients) -> Corrections:
    return _NONE if device.calibration is None else _derive(device, coefficients)


@lru_cache(maxsize=64)
def _derive(device: Device, coefficients: Coefficients) -> Corrections:
    assert device.calibration is not None
    timings, layer_launch_us, environment = device.calibration
    target = target_of(device, parse_version(environment.get("torch")))
    # A later release may time more operators.
    known = [each for each in timings if each.operator in KERNELS_OF]
    kernels_ms = [_modelled_ms(timing, target, coefficients) for timing in known]
    modelled = [(each.ms, _by_family(ms)) for each, ms in zip(known, kernels_ms, strict=True)]
    classes = frozenset(class_of(kernel) for each in kernels_ms for kernel, _ in each)
    host = layer_launch_us / 1e3 / tiny_layer_ms(target, coefficients) if layer_launch_us else 1.0
    return Corrections(_fit(modelled), host, classes)


def _modelled_ms(
    timing: Timing, target: Target, coefficients: Coefficients
) -> list[tuple[Work, float]]:
    """The operator's kernels, each with the time that the uncorrected model gives it."""
    tf32 = timing.dtype == "tf32"
    cudnn = cudnn_of(target.device, tf32)
    try:
        works = KERNELS_OF[timing.operator]("float32" if tf32 else timing.dtype, **timing.sizes)
        kernels = (kernel for work in works for kernel in _launched(work, cudnn))
        return [(kernel, time_kernel(kernel, target, coefficients).ms) for kernel in kernels]
    except (TypeError, ValueError, ArithmeticError):
        raise OpTrackerError(
            f"The device file of {target.device.name} has a timing of {timing.operator} whose sizes"
            f' do not describe one: {dict(timing.sizes)}. Remove it, or run "optracker calibrate".'
        ) from None


def _by_family(kernels_ms: Sequence[tuple[Work, float]]) -> dict[Family, float]:
    totals_ms: dict[Family, float] = defaultdict(float)
    for kernel, ms in kernels_ms:
        totals_ms[_family(kernel)] += ms
    return totals_ms


def _launched(work: Work, cudnn: Cudnn) -> list[Work]:
    """An attention timing names its backend, so there is none to choose."""
    if isinstance(work.shape, Convolution):
        return cudnn.kernels(work)
    return [work._replace(dtype="tf32") if cudnn.tf32 and isinstance(work.shape, Matmul) else work]


def _family(work: Work) -> Family:
    shape = work.shape
    if isinstance(shape, Attention):
        return f"{shape.backend} attention{' backward' * shape.backward}", work.dtype
    if isinstance(shape, Convolution):
        kind = "grouped" if work.kind == "convolution" and shape.groups > 1 else work.kind
        return f"{kind} {shape.direction}{' nhwc' * shape.channels_last}", work.dtype
    return work.kind, work.dtype


def _fit(timings: Sequence[tuple[float, Mapping[Family, float]]]) -> dict[Family, float]:
    """Fit a factor for each family. A timing votes for the families in it by their share of it.

    The median wins, so one disturbed timing changes nothing.
    """
    logs = {family: 0.0 for _, parts in timings for family in parts}
    for _ in range(_ROUNDS):
        votes = defaultdict(list)
        for measured_ms, parts in timings:
            corrected = {family: ms * math.exp(logs[family]) for family, ms in parts.items()}
            total_ms = sum(corrected.values())
            for family, ms in corrected.items():
                votes[family].append(
                    (logs[family] + math.log(measured_ms / total_ms), ms / total_ms)
                )
        logs = {family: _weighted_median(weighted) for family, weighted in votes.items()}
    return {family: math.exp(_trusted(log, votes[family])) for family, log in logs.items()}


def _trusted(log: float, votes: list[tuple[float, float]]) -> float:
    """Shrink a factor towards 1 if its timings scatter as much as they differ from the model."""
    scatter = _weighted_median([(abs(vote - log), weight) for vote, weight in votes])
    variance = (_ERROR_OF_MEDIAN * scatter) ** 2 / len(votes)
    return log * max(1 - variance / log**2, 0) if log**2 else 0.0


def _weighted_median(weighted: list[tuple[float, float]]) -> float:
    """The weighted median. If two values tie, it is their mean."""
    values, weights = zip(*sorted(weighted), strict=True)
    running = list(accumulate(weights))
    below, above = (bisect_left(running, running[-1] * half) for half in (0.4999, 0.5001))
    return float(values[below] + values[above]) / 2
