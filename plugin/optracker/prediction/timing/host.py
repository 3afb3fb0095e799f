"""The host's time to launch an operation's kernels."""

from functools import lru_cache
from typing import NamedTuple

from optracker.costs import Work
from optracker.prediction.timing import factors
from optracker.prediction.timing.coefficients import Coefficients, values_on
from optracker.prediction.timing.terms import Resource, Target, Term

# The host's work in milliseconds: to reach an operation, to launch a kernel, to call a library.
_DISPATCH_MS = {
    "operator": 0.003,
    "node": 0.004,
    "update": 0.003,
    "tensor": 0.0006,
    "fused": 0.0,
    "hooked": 0.025,
    "intercepted": 0.07,
    "function": 0.05,
}
_LAUNCH_MS = 0.008
_COMPILED_LAUNCH_MS = 0.007  # Inductor's wrapper also allocates, and checks sizes and strides
_GRAPHED_LAUNCH_MS = 0.0003
_LIBRARY_MS = {"gemm": 0.012, "convolution": 0.04, "batch_norm": 0.025, "attention": 0.04}
# What a launch from inside cuDNN costs against one from torch. Its copies are in the call's cost.
_SHARE_OF_LAUNCH = {"recurrence": 0.25, "rnn_cell": 0.25, "layout": 0.0, "channel_padding": 0.0}


class Launch(NamedTuple):
    """One operation on the target.

    Attributes:
        dispatch: How the host gets to it: as an "operator" from Python, as an autograd "node", as
            an optimizer's "update", as one "tensor" in a foreach list, or not at all ("fused").
            In a checkpoint an operator is "hooked", or "intercepted" if the checkpoint is
            selective. Inductor's wrapper launches what is "compiled", and a CUDA graph what is
            "graphed". A library's own kernel is launched by an autograd "function" in Python.
        syncs: Whether the host waits for its end.
    """

    works: tuple[Work, ...]
    dispatch: str
    syncs: bool = False


def _library(work: Work) -> str | None:
    kind = "convolution" if work.kind == "depthwise" else work.kind
    return next((name for name in _LIBRARY_MS if kind.startswith(name)), None)


def host_terms(launch: Launch) -> list[Term]:
    """The host is taken to be a server's CPU, the same for every GPU."""
    launches = sum(
        work.launches * _SHARE_OF_LAUNCH.get(work.kind.partition("_1x1")[0], 1)
        for work in launch.works
    )
    if launch.dispatch == "graphed":
        return [Term(Resource.FIXED, _GRAPHED_LAUNCH_MS * launches, ())]
    called = (_library(work) for work in launch.works)
    libraries = [
        Term(Resource.FIXED, _LIBRARY_MS[name], (factors.LIBRARY[name],)) for name in called if name
    ]
    if launch.dispatch == "compiled":
        launching_ms = _COMPILED_LAUNCH_MS * launches
        return [Term(Resource.FIXED, launching_ms, (factors.LAUNCH,)), *libraries]
    if launch.dispatch == "update":  # in place, with no module, autograd or allocation around it
        launches /= 2
    return [
        Term(Resource.FIXED, _DISPATCH_MS[launch.dispatch], (factors.DISPATCH,)),
        Term(Resource.FIXED, _LAUNCH_MS * launches, (factors.LAUNCH,)),
        *libraries,
    ]


@lru_cache(maxsize=65536)
def time_host(launch: Launch, target: Target, coefficients: Coefficients) -> float:
    values = values_on(coefficients, target)
    return sum(ms * values[own] for _, ms, own in host_terms(launch))
