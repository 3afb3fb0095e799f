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
from optracker.prediction.timing.host import Launch, time_host
from optracker.prediction.timing.kernels import TRANSFERS, time_kernel
from optracker.prediction.timing.terms import Target, target_of
from optracker.prediction.timing.timed_operators import KERNELS_OF

Family = tuple[str, str]  # what the kernel does, and its format

_ROUNDS = 4  # an operator of several kernels needs a few to share its error out
_ERROR_OF_MEDIAN = 1.86  # in median deviations, for one normally distributed timing
_OTHER_HALF = {"float16": "bfloat16", "bfloat16": "float16"}

_PRODUCT = Work("gemm", "float32", 0, 0, shape=Matmul(1, 1, 1, 1))
_SMALL = Work("elementwise", "float32", 0, 0)
_TINY_LAYER = (  # linear and relu, their nodes, the weight's transpose and two AccumulateGrads
    Launch((_PRODUCT,), "operator"),
    Launch((_SMALL,), "operator"),
    Launch((_SMALL,), "node"),
    Launch((_PRODUCT, _PRODUCT, _SMALL), "node"),
    *[Launch((), "node")] * 3,
)


class Corrections(NamedTuple):
    kernels: Mapping[Family, float]
    host: float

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
    version = parse_version(environment.get("torch"))
    target = target_of(device, version)
    modelled = [
        (timing.ms, _modelled_ms(timing, target, version, coefficients))
        for timing in timings
        if timing.operator in KERNELS_OF  # a later release may time more
    ]
    layer_ms = sum(time_host(operation, target, coefficients) for operation in _TINY_LAYER)
    host = layer_launch_us / 1e3 / layer_ms if layer_launch_us else 1.0
    return Corrections(_fit(modelled), host)


def _modelled_ms(
    timing: Timing, target: Target, version: tuple[int, int] | None, coefficients: Coefficients
) -> dict[Family, float]:
    """The time that the uncorrected model gives to the operator's kernels."""
    tf32 = timing.dtype == "tf32"
    cudnn = cudnn_of(target.device, tf32)
    by_family: dict[Family, float] = defaultdict(float)
    try:
        for work in KERNELS_OF[timing.operator](
            "float32" if tf32 else timing.dtype, **timing.sizes
        ):
            for kernel in _launched(work, cudnn):
                by_family[_family(kernel)] += time_kernel(kernel, target, coefficients).ms
    except (TypeError, ValueError, ArithmeticError):
        raise OpTrackerError(
            f"The device file of {target.device.name} has a timing of {timing.operator} whose sizes"
            f' do not describe one: {dict(timing.sizes)}. Remove it, or run "optracker calibrate".'
        ) from None
    return by_family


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
