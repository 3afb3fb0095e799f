"""Every factor of the time model. A factor scales a physical estimate, and 1 leaves it alone.

The fit gives a factor one value in each of its scopes, such as one for all GPUs, one for each
architecture and one for each GPU that has timings. Those that apply to a target multiply.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Scope = Literal["all", "vendor", "arch_family", "grade", "board", "gpu", "era"]


@dataclass(frozen=True, eq=False)
class Factor:
    """A declared factor.

    Attributes:
        prior_sigma: In each scope, how far from 0 the logarithm of its value is expected to be.
        lowest: Where physics stops that logarithm, in each scope alike.
    """

    name: str
    prior_sigma: Mapping[Scope, float]
    lowest: float = -math.inf
    highest: float = math.inf


DECLARED: dict[str, Factor] = {}

_FREE: dict[Scope, float] = {"all": 0.35}
_KNOWN: dict[Scope, float] = {"all": 0.08}
_BY_FAMILY: dict[Scope, float] = {"all": 0.35, "arch_family": 0.12}
_BY_GPU: dict[Scope, float] = {"all": 0.35, "arch_family": 0.12, "grade": 0.08, "gpu": 0.05}
# One chip under one power limit throttles alike, whatever memory it has.
_BY_BOARD: dict[Scope, float] = {"all": 0.35, "arch_family": 0.12, "grade": 0.08, "board": 0.05}
_NEAR_PEAK: dict[Scope, float] = {"all": 0.02, "arch_family": 0.02, "grade": 0.02, "gpu": 0.02}
_ON_ROCM: dict[Scope, float] = {"vendor": 0.6}
_MOVED_ONCE = -0.1  # the least that traffic can be


def _declare(
    name: str,
    prior_sigma: Mapping[Scope, float] = _FREE,
    lowest: float = -math.inf,
    highest: float = math.inf,
) -> Factor:
    DECLARED[name] = Factor(name, prior_sigma, lowest, highest)
    return DECLARED[name]


def _each(
    pattern: str, parts: str, prior_sigma: Mapping[Scope, float] = _FREE, lowest: float = -math.inf
) -> dict[str, Factor]:
    return {part: _declare(pattern.format(part), prior_sigma, lowest) for part in parts.split()}


def _traffic(name: str) -> Factor:
    return _declare(f"{name} traffic", _KNOWN, lowest=_MOVED_ONCE)


# The GPU. Four scopes at their lowest reach the datasheet.
BANDWIDTH = _declare("bandwidth", _BY_GPU, lowest=-0.025, highest=0.1)
CACHE_BANDWIDTH = _declare("cache bandwidth", _BY_FAMILY)
ISSUE = _declare("issue", {**_BY_FAMILY, **_ON_ROCM})
OLDER_ROCM = _declare("issue on ROCm", {"era": 0.5})
LAUNCH_FLOOR = _declare("launch floor", _BY_FAMILY)
GEFORCE_CLOCK = _declare("GeForce clock", {"arch_family": 0.05, "gpu": 0.03})
# A board that takes its power from the slot has no fan. Minutes of training heat it, and it slows.
HEAT = _declare("heat of a slot-powered board", {"board": 0.2}, lowest=0)

# The host.
DISPATCH = _declare("host dispatch")
PYTHON_LINE = _declare("host Python line")
LAUNCH = _declare("host launch")
LAUNCH_FROM_PYTHON = _each("host {} launch", "compiled function")
CHECKPOINT_HOOKS = _declare("host checkpoint hooks")
LIBRARY = _each("host {} call", "gemm convolution batch_norm attention", {"all": 0.5})
TINY_LAYER = _declare("host tiny layer")


class Units(NamedTuple):
    """The factors of the fp32 units, or of the tensor cores."""

    rate: Factor
    power: Factor
    last_wave: Factor


UNITS = {
    name: Units(
        _declare(f"{name} rate", _NEAR_PEAK, lowest=-0.025),
        _declare(f"{name} power", _BY_BOARD),
        _declare(f"{name} last wave", _BY_FAMILY),
    )
    for name in ("fp32", "tensor")
}
# Against bf16 on the same tensor cores.
FORMAT_RATE = _each("{} rate", "tf32 float8 int8", {"all": 0.1, "arch_family": 0.08}, lowest=-0.025)
FORMAT_POWER = _each("{} power", "tf32 float16 float8 int8", {"all": 0.1, "arch_family": 0.08})


class Tiled(NamedTuple):
    """The factors of a kernel that works through a product in tiles."""

    medium_tiles: Factor
    large_tiles: Factor
    ramp: Factor
    traffic: Factor
    rocm: Factor


def _tiled(name: str, ramp: Mapping[Scope, float] = _FREE) -> Tiled:
    return Tiled(
        _declare(f"{name} 64-tiles"),
        _declare(f"{name} 128-tiles"),
        _declare(f"{name} ramp", ramp),
        _traffic(name),
        _declare(f"{name} on ROCm", _ON_ROCM),
    )


MATMUL = {units: _tiled(f"{units} matmul", _BY_FAMILY) for units in UNITS}
MATMUL_START = _declare("matmul start", {"all": 0.12, "arch_family": 0.12})
TILE_RELOADS = _declare("tile reloads", _BY_FAMILY)
UNALIGNED = _declare("unaligned", _BY_FAMILY)
SCALED_ROWS = _declare("fp8 scales by row", {"all": 0.15, "arch_family": 0.1})

_DIRECTIONS = "forward input_grad weight_grad"
_LAYOUTS = ("channels-first", "channels-last")


class Convolving(NamedTuple):
    """`aged` is by layout and by whether it is a gradient: cuDNN's engines change with torch."""

    tiled: Tiled
    math: Factor
    depth: Factor
    form: Mapping[str, Factor]
    direction: Mapping[str, Factor]
    aged: Mapping[tuple[bool, bool], Factor]


def _convolving(name: str, aged: float, by_family: float) -> Convolving:
    return Convolving(
        _tiled(name),
        _declare(f"{name} math", {"all": 0.35, "arch_family": by_family}),
        _declare(f"{name} depth"),
        _each(f"{name} {{}}", "1x1 3x3 wide"),
        _each(f"{name} {{}}", _DIRECTIONS),
        {
            (bool(last), bool(back)): _declare(f"{name} {layout} {way}", {"era": aged})
            for last, layout in enumerate(_LAYOUTS)
            for back, way in enumerate(("forward", "backward"))
        },
    )


CONVOLUTION = {
    **{units: _convolving(f"{units} convolution", aged=0.12, by_family=0.12) for units in UNITS},
    **{
        groups: _convolving(f"{groups} groups", aged=0.3, by_family=0.2)
        for groups in ("packed", "ragged", "wide")
    },
}
GROUP_SLICING = _declare("slicing of groups", {"all": 0.5, "arch_family": 0.8})
CONVOLUTION_START = _declare("convolution start", {"all": 0.12})


class Depthwise(NamedTuple):
    """The factors of one kernel in one direction. `whole` is shared by its three directions."""

    taps: Factor
    outputs: Factor
    traffic: Factor
    whole: Factor


def _depthwise(kernel: str, ways: str = _DIRECTIONS, aged: float = 0.2) -> dict[str, Depthwise]:
    name = f"{kernel} depthwise"
    whole = _declare(name, {"all": 0.2, "arch_family": 0.12, "era": aged, **_ON_ROCM})
    traffic = _traffic(name)
    taps, outputs = (_each(f"{name} {{}} {part}", ways) for part in ("taps", "outputs"))
    return {each: Depthwise(taps[each], outputs[each], traffic, whole) for each in taps}


DEPTHWISE = {
    **{kernel: _depthwise(kernel) for kernel in ("native", *_LAYOUTS)},
    "general": _depthwise("general", "forward input_grad"),
    "direct": _depthwise("direct", "weight_grad", aged=0.6),  # whichever fallback cuDNN has
}

ATTENTION = {
    backend: _each(f"{backend} attention {{}}", "forward backward", _BY_FAMILY)
    for backend in ("cudnn", "flash", "efficient", "fp32 efficient", "flex")
}
ATTENTION_DROPOUT = _each("{} attention dropout", "cudnn flash efficient flex")
ATTENTION_MATH = _declare("attention math")
ATTENTION_SOFTMAX = _declare("attention softmax")
ATTENTION_TRAFFIC = _traffic("attention")
ATTENTION_START = _declare("attention start", {"all": 0.12})
ATTENTION_ON_ROCM = _declare("attention on ROCm", _ON_ROCM)


NORM_WEIGHTS = _declare("layer norm weights", {"all": 0.2, "era": 0.4})


class Streaming(NamedTuple):
    """A kernel that streams through memory.

    Attributes:
        passes: Its traffic against the least possible.
        cycles: Of one SM for each element. Indexing makes them the limit where memory is fast.
        by_rows: If a thread block takes a row: its fixed cost, its pace alone, its second read.
    """

    passes: float
    cycles: float
    traffic: tuple[Factor, ...]
    issue: Factor
    whole: Factor
    by_rows: tuple[Factor, ...]


_BY_ROWS = {"group_moments", "fused_reduction"} | {
    kind + way
    for kind in ("softmax", "long_softmax", "layer_norm", "batch_norm", "native_batch_norm")
    for way in ("", "_backward")
}


def _streaming(kind: str, passes: float, cycles: float) -> Streaming:
    rows = kind in _BY_ROWS
    # cuDNN can skip some changes of layout, and a batch norm's second pass can hit the cache.
    can_skip = kind.startswith("layout_1x1") or kind == "batch_norm"
    lowest = -math.inf if can_skip else _MOVED_ONCE
    aspects = ("rows", "alone", "second read") if rows else ()
    return Streaming(
        passes,
        cycles,
        # Elementwise kernels define what the bandwidth is.
        ()
        if kind == "elementwise"
        else (_declare(f"{kind} traffic", _FREE if "1x1" in kind else _KNOWN, lowest),),
        _declare(f"{kind} issue", {"all": 0.5}),
        _declare(kind, {**_ON_ROCM, "era": 0.2} if "norm" in kind or rows else {"vendor": 0.15}),
        tuple(_declare(f"{kind} {aspect}") for aspect in aspects),
    )


STREAMING = {
    kind: _streaming(kind, *figures)
    for kind, figures in {
        "elementwise": (1.0, 0.08),
        "fill": (1.0, 0.02),
        "foreach": (1.1, 0.25),
        "cast": (1.0, 0.4),
        "downcast": (1.0, 0.08),
        "strided": (1.05, 0.7),
        "transpose": (1.6, 1.0),
        "concatenate": (1.1, 0.6),
        "layout": (1.0, 0.3),
        "layout_1x1_forward": (0.3, 0.0),
        "layout_1x1_input_grad": (0.3, 0.0),
        "layout_1x1_weight_grad": (0.6, 0.0),
        "channel_padding": (1.3, 1.0),
        "dropout": (1.0, 0.5),
        "reduction": (1.1, 0.25),
        "variance": (1.1, 0.8),
        "softmax": (1.0, 0.6),
        "softmax_backward": (1.0, 0.5),
        "long_softmax": (1.0, 0.6),
        "long_softmax_backward": (1.0, 0.5),
        "layer_norm": (1.0, 0.6),
        "layer_norm_backward": (1.0, 1.2),
        "group_moments": (1.1, 0.6),
        "batch_norm": (1.1, 0.7),
        "batch_norm_backward": (1.0, 0.9),
        "batch_norm_eval": (1.05, 0.4),
        "batch_norm_nhwc": (1.05, 0.6),
        "batch_norm_backward_nhwc": (1.05, 0.9),
        "batch_norm_eval_nhwc": (1.05, 0.4),
        "native_batch_norm": (1.1, 1.0),
        "native_batch_norm_backward": (1.0, 1.5),
        "native_batch_norm_nhwc": (1.05, 1.2),
        "native_batch_norm_backward_nhwc": (1.05, 1.2),
        "pool": (1.1, 0.4),
        "pool_nhwc": (1.1, 0.4),
        "pool_backward": (1.2, 1.5),
        "pool_backward_nhwc": (1.2, 1.5),
        "rnn_cell": (1.0, 0.5),
        "gather": (1.3, 1.0),
        "scatter": (1.5, 2.0),
        "scan": (1.5, 2.0),
        "sort": (2.0, 8.0),
        "fused": (1.0, 0.15),
        "fused_reduction": (1.1, 0.25),
        "dequantize": (1.1, 0.35),
        "unknown": (1.3, 0.7),
    }.items()
}
