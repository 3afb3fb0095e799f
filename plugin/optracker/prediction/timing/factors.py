"""Every factor of the time model. A factor multiplies the time of a physical estimate.

The fit gives a factor one value in each of its scopes, such as one for all GPUs and one for each
architecture. Those that apply to a target multiply. docs/factors.md lists them with their evidence.
A family of factors stays only while benchmarks/ablation.py shows that it lowers the errors.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

Scope = Literal["all", "vendor", "arch_family", "board", "gpu", "era"]
Priors = Mapping[Scope, float]


@dataclass(frozen=True, eq=False)
class Factor:
    """A declared factor.

    Attributes:
        prior_sigma: In each scope, how far from 0 the logarithm of its value is expected to be.
        family: The factors with which it stands or falls.
        lowest, highest: Where physics stops that logarithm, in each scope alike.
    """

    name: str
    prior_sigma: Priors
    family: str = ""
    lowest: float = -math.inf
    highest: float = math.inf


DECLARED: dict[str, Factor] = {}

_FREE: Priors = {"all": 0.35}
_BY_FAMILY: Priors = {"all": 0.35, "arch_family": 0.12}
_ON_ROCM: Priors = {"vendor": 0.6}


def _declare(family: str, name: str, priors: Priors = _FREE, lowest: float = -math.inf) -> Factor:
    DECLARED[name] = Factor(name, priors, family, lowest)
    return DECLARED[name]


def _each(family: str, pattern: str, parts: str, priors: Priors = _FREE) -> dict[str, Factor]:
    return {part: _declare(family, pattern.format(part), priors) for part in parts.split()}


DISPATCH = _declare("Host", "host dispatch")
LAUNCH = _declare("Host", "host launch")
LAUNCH_FROM_PYTHON = _each("Host", "host {} launch", "compiled bitsandbytes")
CHECKPOINT_HOOKS = _declare("Host", "host checkpoint hooks")
TINY_LAYER = _declare("Host", "host tiny layer")

LAUNCH_FLOOR = _declare("Start of a kernel", "launch floor", _BY_FAMILY)
MATMUL_START = _declare("Start of a kernel", "matmul start", {"all": 0.12, "arch_family": 0.12})
ATTENTION_START = _declare("Start of a kernel", "attention start", {"all": 0.12})

# One chip under one power limit throttles alike, whatever memory it has.
POWER = _each("Power", "{} power", "fp32 tensor", {**_BY_FAMILY, "board": 0.05})
# A board that takes its power from the slot has no fan. Minutes of training heat it, and it slows.
HEAT = _declare("Power", "heat of a slot-powered board", {"board": 0.2}, lowest=0)
# These are against bf16 on the same tensor cores.
FORMAT_POWER = _each(
    "Formats", "{} power", "tf32 float16 float8", {"all": 0.1, "arch_family": 0.08}
)
SCALED_ROWS = _declare("Formats", "fp8 scales by row", {"all": 0.15, "arch_family": 0.1})


class Convolving(NamedTuple):
    """The factors of dense convolutions on the fp32 units, or on the tensor cores."""

    math: Factor
    form: Mapping[str, Factor]
    direction: Mapping[str, Factor]


CONVOLUTION = {
    units: Convolving(
        _declare("Convolutions", f"{units} convolution math", _BY_FAMILY),
        _each("Convolutions", f"{units} convolution {{}}", "1x1 3x3 wide"),
        _each("Convolutions", f"{units} convolution {{}}", "forward input_grad weight_grad"),
    )
    for units in POWER
}
GROUP_SLICING = _declare("cuDNN's fallbacks", "slicing of groups", {"all": 0.5})
FALLBACK = {
    "general": _declare("cuDNN's fallbacks", "general depthwise", {**_FREE, **_ON_ROCM}),
    "direct": _declare("cuDNN's fallbacks", "direct depthwise", {"all": 0.2, "era": 0.6}),
}

ATTENTION = {
    backend: _each("Attention", f"{backend} attention {{}}", "forward backward", _BY_FAMILY)
    for backend in ("cudnn", "flash", "efficient", "fp32 efficient")
}
ATTENTION_DROPOUT = _each("Attention", "{} attention dropout", "cudnn flash efficient")
ATTENTION_MATH = _declare("Attention", "attention math")
ATTENTION_SOFTMAX = _declare("Attention", "attention softmax")

ON_ROCM = {
    name: _declare("ROCm", f"{name} on ROCm", _ON_ROCM)
    for name in (
        *(f"{units} {product}" for units in POWER for product in ("matmul", "convolution")),
        "attention",
    )
}

ISSUE = _declare("Instructions", "issue", {"arch_family": 0.12, **_ON_ROCM})


class Streaming(NamedTuple):
    """A kernel that streams through memory.

    Attributes:
        passes: Its traffic against the least possible.
        cycles: Of one SM for each element. Indexing makes them the limit where memory is fast.
        issue: The factors of those cycles.
        whole: The factors of its whole time, for the library's vendor and release.
        by_rows: Whether a thread block takes each row.
        per_row, alone: The factors of a block's fixed cost, and of its pace when it runs alone.
    """

    passes: float
    cycles: float
    issue: tuple[Factor, ...]
    whole: tuple[Factor, ...]
    by_rows: bool
    per_row: tuple[Factor, ...]
    alone: tuple[Factor, ...]


_BY_ROWS = {"group_moments"} | {
    kind + way
    for kind in ("softmax", "long_softmax", "layer_norm", "batch_norm", "native_batch_norm")
    for way in ("", "_backward")
}
# Too few timings depend on the instructions of these kinds to fit them.
_UNTIMED = (
    *("fill", "scan", "unknown", "downcast", "fused_reduction", "rnn_cell", "variance"),
    *("softmax_backward", "batch_norm_eval", "batch_norm_eval_nhwc"),
)


def _streaming(kind: str, passes: float, cycles: float) -> Streaming:
    def own(applies: bool, family: str, name: str, priors: Priors = _FREE) -> tuple[Factor, ...]:
        return (_declare(family, name, priors),) if applies else ()

    by_rows, is_norm = kind in _BY_ROWS, "norm" in kind
    is_timed = cycles > 0 and kind not in _UNTIMED
    has_releases = by_rows or kind.startswith("batch_norm")
    return Streaming(
        passes,
        cycles,
        (*own(is_timed, "Instructions", f"{kind} issue", {"all": 0.5}), ISSUE),
        own(has_releases, "Releases of norms", kind, {**_ON_ROCM, "era": 0.2}),
        by_rows,
        own(by_rows and is_norm, "Rows", f"{kind} rows"),
        own(by_rows and is_norm, "Rows", f"{kind} alone"),
    )


STREAMING = {
    kind: _streaming(kind, *figures)
    for kind, figures in {
        "elementwise": (1.0, 0.15),
        "fill": (1.0, 0.02),
        "foreach": (1.1, 0.25),
        "cast": (1.0, 0.4),
        "downcast": (1.0, 0.08),
        "strided": (1.05, 0.7),
        "transpose": (1.6, 1.0),
        "concatenate": (1.1, 0.6),
        "layout": (1.0, 0.0),
        "layout_1x1_forward": (0.2, 0.0),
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
