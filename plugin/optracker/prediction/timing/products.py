"""The time of matrix products: matmuls, convolutions and attention.

The constants are estimates from how these kernels are built. The fit scales those with a factor.
"""

from functools import lru_cache

from optracker.costs import Work
from optracker.costs.work import Attention, Convolution, Matmul
from optracker.prediction.timing import factors
from optracker.prediction.timing.factors import Factor
from optracker.prediction.timing.hardware import format_of, is_amd, peak_tflops, uses_tensor_cores
from optracker.prediction.timing.terms import (
    GEFORCE_BOOST,
    LEGACY_CUDNN_ERAS,
    Resource,
    Target,
    Term,
    scaled,
)
from optracker.trace import dtype_bytes

# A board with too few watts lowers its clock, and its voltage with it. So it loses less speed
# than in proportion.
_THROTTLE_EXPONENT = 0.6
_BOARD_W = 30  # memory and fans take about this much first

_CYCLES_PER_TAP = {
    "channels-last": 0.06,
    "channels-first": 0.08,
    "native": 0.2,
    "general": 0.2,
    "direct": 1.6,
}


def _pad(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class _Units:
    """The arithmetic units that one dtype runs on.

    Attributes:
        narrowing: How many of its products the tensor cores do in the time of one of 16 bits.
    """

    def __init__(self, target: Target, dtype: str) -> None:
        device, number_format = target.device, format_of(dtype)
        self.target = target
        self.is_tensor = uses_tensor_cores(device, dtype)
        self.name = "tensor" if self.is_tensor else "fp32"
        self.narrowing = 2 / dtype_bytes(dtype) if self.is_tensor else 1
        self._power = (
            factors.POWER[self.name],
            *_optional(factors.FORMAT_POWER.get(number_format)),
        )
        self._power += target.heat if self.is_tensor else ()
        self._halved = self.is_tensor and target.halved

        share = 0.78 if not self.is_tensor and target.traits.dual_issue else 0.92
        if self._halved:
            share = 0.98
        if target.grade == "geforce" and self.is_tensor:
            share *= GEFORCE_BOOST
        tflops = peak_tflops(device, dtype)
        self._flops_per_ms = share * tflops * 1e9

        watts = target.traits.watts_per_tflops[self.is_tensor]
        wanted_w = watts * tflops / self.narrowing
        offered_w = device.power_w**2 / (device.power_w + _BOARD_W)
        self._throttled_flops_per_ms = tflops * 1e9 * (offered_w / wanted_w) ** _THROTTLE_EXPONENT

    def math(self, flops: float, *own: Factor) -> Term:
        return Term(Resource.MATH, flops / self._flops_per_ms, own)

    def stall(self, flops: float) -> Term:
        """Time in which the units wait. Halving the tensor rate does not lengthen it."""
        return self.math(flops / 2 if self._halved else flops)

    def ramp(self, outputs: float) -> Term:
        """The time to fill a tile's pipeline and to write it, which faster units do not shorten."""
        return Term(Resource.MATH, 0.12 * outputs / self.target.sm_cycles_per_ms, ())

    def power(self, flops: float, *own: Factor) -> Term:
        return Term(Resource.POWER, flops / self._throttled_flops_per_ms, self._power + own)

    def tiles(self, flops_per_cell: float, m: int, n: int) -> list[Term]:
        """Kernels work in tiles of 32 to 128 a side. A narrow or ragged matrix gets the smaller,
        slower ones or leaves part of a large one idle."""
        small, medium, large = (_pad(m, side) * _pad(n, side) for side in (32, 64, 128))
        return [
            self.math(flops_per_cell * small),
            self.stall(0.4 * flops_per_cell * (medium - small)),
            self.stall(0.15 * flops_per_cell * (large - medium)),
            self.power(flops_per_cell * small),
        ]

    def last_wave(self, m: int, n: int, k: int) -> Term:
        """The time that a third of the SMs idle through the last tile. A long tile is split over k.

        The average stands in for the exact count of waves, which the libraries' many tile sizes
        smooth out, and by which more SMs could come out slower.
        """
        flops = 2 * min(m, 128) * min(n, 128) * k * 4096 / (k + 4096)
        flops_per_cycle = 2048 * self.narrowing if self.is_tensor else 192
        ms = 0.3 * flops / flops_per_cycle / self.target.cycles_per_ms
        return Term(Resource.MATH, ms, ())


_units_of = lru_cache(maxsize=4096)(_Units)


def _optional(factor: Factor | None) -> tuple[Factor, ...]:
    return () if factor is None else (factor,)


def _reloads(target: Target, dtype: str, batch: int, m: int, n: int, k: int) -> Term:
    """The traffic of tiles that load their rows and columns anew, if a wave's outgrow the cache."""
    row_bytes = k * dtype_bytes(dtype)
    fill = 1024 * row_bytes / (target.device.l2_mib * 2**20)
    rows = batch * (m * max(n / 128 - 1, 0) + n * max(m / 128 - 1, 0))
    ms = 0.1 * rows * row_bytes * fill / (1 + fill) / (target.device.bandwidth_gb_per_s * 1e6)
    return Term(Resource.MEMORY, ms, ())


def matmul_terms(work: Work, shape: Matmul, target: Target) -> list[Term]:
    batch, m, n, k, aligned = shape
    units = _units_of(target, work.dtype)
    terms = [
        target.memory(work.moved_bytes / work.launches),
        units.last_wave(m, n, k),
        Term(Resource.FIXED, 0.001, (factors.MATMUL_START,)),
    ]
    if min(m, n) <= 8 and not units.is_tensor:  # a matrix-vector kernel, without tiles
        terms.append(units.math(2 * batch * m * n * k))
    else:
        terms += units.tiles(2 * batch * _pad(k, 8), m, n)
        terms.append(_reloads(target, work.dtype, batch, m, n, k))
        terms.append(units.ramp(batch * m * n))
    if units.is_tensor and not aligned:  # older kernels, which load element by element
        flops = 2 * batch * _pad(m, 64) * _pad(n, 64) * k
        terms.append(target.issue(flops / 700 / units.narrowing))
    by_rows = (factors.SCALED_ROWS,) if work.kind == "gemm_rowwise" else ()
    # A slower library leaves the units idle more. That takes no more power.
    rocm = factors.ON_ROCM[f"{units.name} matmul"]
    on_rocm = (t if t.resource == Resource.POWER else scaled([t], 1, rocm)[0] for t in terms)
    return scaled(on_rocm if is_amd(target.device) else terms, work.launches, *by_rows)


def convolution_terms(work: Work, shape: Convolution, target: Target) -> list[Term]:
    """An implicit matmul of pixels by channels, for each tap of the filter."""
    units = _units_of(target, work.dtype)
    form = "1x1" if shape.taps == 1 else "3x3" if shape.taps == 9 else "wide"
    if form == "3x3" and shape.in_pixels > 2 * shape.out_pixels:
        form = "wide"  # strided: no Winograd, and little reuse of a loaded pixel
    summed, kept, pixels = shape.in_channels, shape.out_channels, shape.out_pixels
    if shape.direction == "input_grad":
        summed, kept = kept, summed
    depth = _pad(summed, 8 if summed > 4 else 4) * shape.taps
    if shape.direction == "weight_grad":
        m, n, k = kept, depth, pixels
    else:
        m, n, k = pixels, kept, depth
    per_channel = 2 * shape.groups * pixels * _pad(kept, 32)
    idle_depth = _pad(summed, 32) * shape.taps - depth if units.is_tensor else 0
    arithmetic = [
        *units.tiles(2 * shape.groups * k, m, n),
        units.stall(0.6 * per_channel * idle_depth),
        units.ramp(per_channel / 2),
        units.last_wave(m, n, k),
    ]
    winograd = 1.0 if units.is_tensor or form != "3x3" else 0.7
    dense = factors.CONVOLUTION[units.name]
    own = (dense.form[form], dense.direction[shape.direction], dense.math)
    terms = [
        *scaled(arithmetic, winograd, *(own if shape.groups == 1 else ())),
        target.memory(work.moved_bytes),
        Term(Resource.FIXED, 0.004, ()),
    ]
    if shape.groups > 1 and shape.in_channels & (shape.in_channels - 1):
        # Unless a group's width is a power of two, cuDNN may copy the groups apart first.
        elements = work.moved_bytes / dtype_bytes(work.dtype)
        terms.append(target.issue(2 * elements, factors.GROUP_SLICING))
    if _falls_back(shape, target):
        terms.append(target.issue(_CYCLES_PER_TAP["general"] * work.flops / 2))
    return scaled(terms, 1, factors.ON_ROCM[f"{units.name} convolution"])


def _falls_back(shape: Convolution, target: Target) -> bool:
    """Before torch 1.13, cuDNN had no tuned kernel for this gradient of irregular groups."""
    is_irregular = shape.groups % 8 or shape.in_channels != shape.out_channels
    is_affected = shape.groups > 1 and shape.channels_last and shape.direction == "weight_grad"
    return bool(is_affected and is_irregular and target.owners.get("era") in LEGACY_CUDNN_ERAS)


def _depthwise_kernel(work: Work, shape: Convolution, target: Target) -> str:
    """cuDNN gets all that is channels-last, and of the rest only fp16 filters up to 5x5."""
    if not shape.channels_last:
        return "channels-first" if work.dtype == "float16" and shape.taps <= 25 else "native"
    if is_amd(target.device):  # MIOpen has only a general kernel for channels-last.
        return "general"
    # cuDNN has no tuned kernel past 7x7, nor for the weights' gradient in fp32.
    for_weights = shape.direction == "weight_grad"
    is_tuned = shape.taps <= 49 and not (for_weights and work.dtype == "float32")
    if is_tuned:
        return "channels-last"
    return "direct" if for_weights else "general"


def depthwise_terms(work: Work, shape: Convolution, target: Target) -> list[Term]:
    """Too narrow for tensor cores: each thread loops over the taps of its own pixels."""
    kernel = _depthwise_kernel(work, shape, target)
    pixels = shape.in_pixels if shape.direction == "input_grad" else shape.out_pixels
    outputs = shape.groups * shape.out_channels * pixels
    cycles = (_CYCLES_PER_TAP[kernel] * shape.taps + 0.4) * outputs
    terms = [target.memory(1.2 * work.moved_bytes), target.issue(cycles)]
    return scaled(terms, 1, *_optional(factors.FALLBACK.get(kernel)))


# What one SM gets through in a cycle with each backend's instructions, forward and backward. The
# flash and efficient kernels predate Hopper's tensor cores and do not get faster with them.
_ATTENTION_FLOPS_PER_CYCLE = {
    "cudnn": (16000, 5000),
    "flex": (2200, 1700),
    "flash": (1800, 1500),
    "efficient": (850, 510),
    "fp32 efficient": (170, 170),
}
_EXPONENTIALS_PER_CYCLE = 16


def attention_terms(work: Work, shape: Attention, target: Target) -> list[Term]:
    units = _units_of(target, work.dtype)
    backend = shape.backend or "flash"
    queries, keys = _pad(shape.queries, 128 if shape.queries > 64 else 64), _pad(shape.keys, 64)
    if shape.causal:  # the tiles on the diagonal are computed whole
        keys = min(keys, min(queries, keys) // 2 + 96)
    # Loading a block of queries and writing its output cost as much as a stretch of keys.
    scores = shape.heads * queries * (keys + 32)
    flops = 4 * scores * _pad(shape.head_dim, 32) * (2.5 if shape.backward else 1)
    kernel = backend if units.is_tensor or backend != "efficient" else "fp32 efficient"
    cycles = flops / _ATTENTION_FLOPS_PER_CYCLE[kernel][shape.backward]
    if (
        not units.is_tensor
        and uses_tensor_cores(target.device, "tf32")
        and not is_amd(target.device)
    ):
        units, flops = _units_of(target, "tf32"), 3 * flops  # three products keep fp32's digits
    exponentials = scores * (1 + 0.3 * shape.masked) * (1 + shape.backward)
    direction = "backward" if shape.backward else "forward"
    dropout = _optional(factors.ATTENTION_DROPOUT.get(backend))
    passes = 1.6 if shape.backward else 1.1
    terms = [
        units.math(1.1 * flops, factors.ATTENTION_MATH),
        units.power(flops, factors.ATTENTION_MATH),
        target.issue(cycles, *_optional(factors.ATTENTION.get(kernel, {}).get(direction))),
        target.issue(exponentials / _EXPONENTIALS_PER_CYCLE, factors.ATTENTION_SOFTMAX),
        target.issue(0.15 * scores * shape.dropout, *dropout),
        target.memory(work.moved_bytes * passes),
        Term(Resource.FIXED, 0.012 if shape.backward else 0.004, (factors.ATTENTION_START,)),
    ]
    return scaled(terms, 1, factors.ON_ROCM["attention"])
