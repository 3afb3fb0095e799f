"""The host's time to launch an operation's kernels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from statistics import fmean
from typing import NamedTuple

from optracker.costs import Work
from optracker.costs.work import Matmul
from optracker.prediction.timing import factors
from optracker.prediction.timing.coefficients import Coefficients, values_on
from optracker.prediction.timing.factors import Factor
from optracker.prediction.timing.terms import Resource, Target, Term
from optracker.trace import Operation

# The host's work in milliseconds: to reach an operation, to launch a kernel, to call a library.
_DISPATCH_MS = {
    "operator": 0.005,
    "node": 0.007,
    "update": 0.005,
    "tensor": 0.001,
    "hooked": 0.005,
    "intercepted": 0.005,
    "function": 0.07,
    "bitsandbytes": 0.07,
}
_HOOKS_MS = {"hooked": 0.04, "intercepted": 0.11}
_LAUNCH_MS = 0.016
_LAUNCH_FROM_PYTHON_MS = {"compiled": 0.02, "bitsandbytes": 0.04}
_GRAPHED_LAUNCH_MS = 0.0003
_LIBRARY_MS = {"gemm": 0.015, "convolution": 0.04, "batch_norm": 0.02, "attention": 0.06}
# What a launch from inside cuDNN costs against one from torch. Its copies are in the call's cost.
_SHARE_OF_LAUNCH = {"recurrence": 0.25, "rnn_cell": 0.25, "layout": 0.0, "channel_padding": 0.0}

_LINE_MS = 0.0005  # with the calls that it makes: see benchmarks/timings/python_lines.py
_USUAL_LINES = {"forward": 5.0}  # of an operation, in a trace that did not count them
_MOST_LINES = 1000  # A longer stretch between two operations is measured, as host work.
_PHASES = {"node": "backward", "update": "optimizer"} | dict.fromkeys(
    ("operator", "hooked", "intercepted"), "forward"
)


class Launch(NamedTuple):
    """One operation on the target.

    Attributes:
        dispatch: How the host gets to it: as an "operator" from Python, as an autograd "node", as
            an optimizer's "update", as one "tensor" in a foreach list, or not at all ("fused").
            In a checkpoint an operator is "hooked", or "intercepted" if the checkpoint is
            selective. Inductor's wrapper launches what is "compiled", and a CUDA graph what is
            "graphed". A library's own kernel is launched by an autograd "function" in Python.
            "bitsandbytes" is such a function, with much more Python around each of its kernels.
        syncs: Whether the host waits for its end.
        python_lines: How many lines of the model's Python lead to it.
    """

    works: tuple[Work, ...]
    dispatch: str
    syncs: bool = False
    python_lines: float = 0.0


def lines_by_dispatch(operations: Iterable[Operation]) -> Mapping[str, float]:
    """The mean lines of Python for an operation of a step, by how the host gets to it."""
    counts = defaultdict(list)
    for op in operations:
        if op.python_lines is not None and not op.recomputed:
            counts[op.phase].append(min(op.python_lines, _MOST_LINES))
    means = _USUAL_LINES | {phase: round(fmean(lines), 1) for phase, lines in counts.items()}
    return {dispatch: means.get(phase, 0.0) for dispatch, phase in _PHASES.items()}


def _library(work: Work) -> str | None:
    kind = "convolution" if work.kind == "depthwise" else work.kind
    return next((name for name in _LIBRARY_MS if kind.startswith(name)), None)


def _term(ms: float, factor: Factor) -> Term:
    return Term(Resource.FIXED, ms, (factor,))


def host_terms(launch: Launch) -> list[Term]:
    """The host is taken to be a server's CPU, the same for every GPU."""
    works, dispatch, _, python_lines = launch
    launches = sum(
        work.launches * _SHARE_OF_LAUNCH.get(work.kind.partition("_1x1")[0], 1) for work in works
    )
    if dispatch == "graphed":
        return [Term(Resource.FIXED, _GRAPHED_LAUNCH_MS * launches, ())]
    if dispatch == "update":  # in place, with no module, autograd or allocation around it
        launches /= 2
    launching = _term(_LAUNCH_MS * launches, factors.LAUNCH)
    if dispatch in _LAUNCH_FROM_PYTHON_MS:  # Python also allocates, and checks the arguments.
        launch_ms = _LAUNCH_FROM_PYTHON_MS[dispatch]
        launching = _term(launch_ms * launches, factors.LAUNCH_FROM_PYTHON[dispatch])
    called = filter(None, map(_library, works))
    return [
        _term(_DISPATCH_MS.get(dispatch, 0.0) + _LINE_MS * python_lines, factors.DISPATCH),
        _term(_HOOKS_MS.get(dispatch, 0.0), factors.CHECKPOINT_HOOKS),
        launching,
        *(_term(_LIBRARY_MS[name], factors.LAUNCH) for name in called),
    ]


@lru_cache(maxsize=65536)
def time_host(launch: Launch, target: Target, coefficients: Coefficients) -> float:
    values = values_on(coefficients, target)
    return sum(ms * values[own] for _, ms, own in host_terms(launch))


_PRODUCT = Work("gemm", "float32", 0, 0, shape=Matmul(1, 1, 1, 1))
_SMALL = Work("elementwise", "float32", 0, 0)

TINY_LAYER = (
    Launch((_PRODUCT,), "operator"),
    Launch((_SMALL,), "operator"),
    Launch((_SMALL,), "node"),
    Launch((_PRODUCT, _PRODUCT, _SMALL), "node"),
    *[Launch((), "node")] * 3,
)
"""What `optracker calibrate` times: linear and relu, their nodes, a transpose and two gradients.

Its few operators stay in the CPU's caches, so they cost less than those of a real step.
"""


def tiny_layer_ms(target: Target, coefficients: Coefficients) -> float:
    as_real_ms = sum(time_host(launch, target, coefficients) for launch in TINY_LAYER)
    return as_real_ms * values_on(coefficients, target)[factors.TINY_LAYER,]
