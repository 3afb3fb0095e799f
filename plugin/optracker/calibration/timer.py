"""Timing operators on the hardware at hand."""

import math
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median
from typing import NamedTuple

import torch

from optracker.calibration.operators import LAYERS, SET_UP, Random, Run, tiny_layers
from optracker.calibration.suite import Case
from optracker.devices import Timing

_ROUNDS = 3


class SuiteTimings(NamedTuple):
    """`skipped` has the operator of each case that was not timed, by the reason."""

    timings: tuple[Timing, ...]
    layer_launch_us: float
    skipped: dict[str, list[str]]


def measure(
    cases: Iterable[Case], hardware: str, round_s: float = 0.08, limit_s: float = 270
) -> SuiteTimings:
    """Time each case back to back for a few rounds, so that a power limit bites as in training."""
    deadline = time.monotonic() + limit_s
    layers_ms = _time_ms(tiny_layers(_random("float32", hardware)), hardware, 5 * round_s)
    timings = []
    skipped: dict[str, list[str]] = {}
    for case in cases:
        outcome = _try(case, hardware, round_s) if time.monotonic() < deadline else "out of time"
        if isinstance(outcome, str):
            skipped.setdefault(outcome, []).append(case.operator)
        else:
            timings.append(Timing(*case, ms=_rounded(outcome)))
    return SuiteTimings(tuple(timings), _rounded(layers_ms * 1e3 / LAYERS), skipped)


def _rounded(value: float) -> float:
    return float(f"{value:.5g}")


def _try(case: Case, hardware: str, round_s: float) -> float | str:
    """The time in milliseconds, or why there is none."""
    with _tf32(case.dtype == "tf32"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch explains at length why it refuses a backend
        try:
            run = SET_UP[case.operator](_random(case.dtype, hardware), **case.sizes)
            return _time_ms(run, hardware, round_s)
        except torch.OutOfMemoryError:
            return "out of memory"
        except RuntimeError as error:
            return str(error).strip().partition("\n")[0]


def _random(dtype: str, hardware: str) -> Random:
    """Random values, because a GPU multiplies zeros faster: they draw less power."""
    stored = torch.float32 if dtype == "tf32" else getattr(torch, dtype)
    return partial(torch.randn, dtype=stored, device=hardware)


def _time_ms(run: Run, hardware: str, round_s: float) -> float:
    run()  # chooses an algorithm and allocates
    calls = max(math.ceil(round_s / _time_calls_s(run, 1, hardware)), 1)
    return median(_time_calls_s(run, calls, hardware) for _ in range(_ROUNDS)) * 1e3 / calls


def _time_calls_s(run: Run, calls: int, hardware: str) -> float:
    synchronize = torch.get_device_module(hardware).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return time.perf_counter() - start


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    before = matmul.allow_tf32, cudnn.allow_tf32
    matmul.allow_tf32 = cudnn.allow_tf32 = allowed
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
