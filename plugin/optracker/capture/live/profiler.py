"""Start and stop PyTorch's profiler, quietly.

Live capture relies on private torch APIs. tests/test_private_names.py lists and resolves them.
"""

import ctypes
import gc
import os
import re
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from optracker.capture.backend import backend_of
from optracker.capture.inspection import current_gpu
from optracker.capture.live.gloo import wait_for_collectives
from optracker.errors import OpTrackerError

_KINETO_NOISE = re.compile(rb"(USDT|STAGE):.*|.*(gpu|cuda)GetDeviceCount failed.*")
_LOG_ERRORS_ONLY = 2

records_this_thread: Callable[[], bool] = torch._C._autograd._profiler_enabled
autograd_nodes_made: Callable[[], int] = torch._C._autograd._get_sequence_nr


def profiler_is_running() -> bool:
    """Whether another profiler records, or warms up: starting ours would then empty its trace."""
    if records_this_thread() or getattr(torch.autograd.profiler, "_is_profiler_enabled", False):
        return True
    return any(
        getattr(profile, "entered", False) and profile.kineto_results is None
        for profile in _profiles.all()
    )


class _Instances:
    """Finds a class's instances. torch keeps no other sign of a profiler that is warming up."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._state = (0, 0)
        self._found: weakref.WeakSet[Any] = weakref.WeakSet()

    def all(self) -> list[Any]:
        # Each instance refers to its class, so the slow search is needed only after a change.
        if (sys.getrefcount(self._kind), len(self._found)) != self._state:
            referrers = gc.get_referrers(self._kind)
            self._found = weakref.WeakSet(item for item in referrers if type(item) is self._kind)
            del referrers
            self._state = (sys.getrefcount(self._kind), len(self._found))
        return list(self._found)


_profiles = _Instances(torch.autograd.profiler.profile)


class Profiler:
    """One stretch of recording. `device` is the one that runs the step, if that is known."""

    def __init__(self, *, gpu: bool, memory: bool, device: torch.device | None = None) -> None:
        if not torch._C._autograd.kineto_available():
            raise _unsupported("was built without Kineto, its profiler")
        self._gpu = gpu
        self._device = device
        self._cleanup = ExitStack()
        self._profile = torch.autograd.profiler.profile(
            use_kineto=True,
            use_device="cuda" if gpu else None,
            record_shapes=True,
            profile_memory=memory,
            experimental_config=_experimental_config(gpu),
        )

    def start(self) -> None:
        self.synchronize()
        with ExitStack() as cleanup:
            cleanup.enter_context(_without_allocator_warnings())
            with _without_kineto_noise(), current_gpu(self._device):
                cleanup.enter_context(self._profile)
            self._cleanup = cleanup.pop_all()

    def synchronize(self) -> None:
        if self._gpu:
            torch.cuda.synchronize(self._device)
        elif self._device is not None and self._device.type != "cuda":
            backend_of(self._device).synchronize()

    def stop(self) -> Any:
        """Kineto's results. Stopping twice is harmless."""
        # torch syncs the current GPU here, and would create a context on one that is not in use.
        with _without_kineto_noise(), current_gpu(self._device), self._cleanup:
            wait_for_collectives()
        return self._profile.kineto_results


def event_tree(results: Any) -> Any:
    if not hasattr(results, "experimental_event_tree"):
        raise _unsupported("does not give the profiler's tree of events")
    return results.experimental_event_tree()


def _unsupported(lack: str) -> OpTrackerError:
    return OpTrackerError(
        f"This torch ({torch.__version__}) {lack}, so steps cannot be tracked. Use another "
        "version, or record a Chrome trace with torch.profiler and read it with load_trace."
    )


def _experimental_config(gpu: bool) -> Any:
    """The profiler's options, as far as this version of torch has them."""
    wishes = ["capture_overload_names"]  # for which arguments a call writes to, else its name says
    if gpu:
        wishes.append("expose_kineto_event_metadata")  # for kernels' grids, blocks and registers
    while wishes:
        with suppress(AttributeError, TypeError):
            switches: dict[str, Any] = dict.fromkeys(wishes, True)
            return torch._C._profiler._ExperimentalConfig(**switches)
        wishes.pop()
    return None


def never_compile(*functions: Callable[..., Any]) -> None:
    """Keep torch.compile from taking our trace functions for the user's code."""
    skip_code = getattr(sys.modules.get("torch._dynamo.eval_frame"), "skip_code", None)
    if skip_code is not None:
        for function in functions:
            skip_code(function.__code__)


def record_this_thread(on: bool) -> None:
    with suppress(AttributeError):
        torch._C._autograd._enable_record_function(on)


def spans_of(work: Callable[[], None]) -> list[tuple[int, int]]:
    """The start and end, in nanoseconds, of each event that `work` makes."""
    profiler = Profiler(gpu=False, memory=False)
    profiler.start()
    try:
        work()
    finally:
        events = profiler.stop().events()
    return sorted((e.start_ns(), e.start_ns() + e.duration_ns()) for e in events)


@contextmanager
def _without_kineto_noise() -> Iterator[None]:
    """Kineto writes to the process's stderr, past Python. Pass on all but its routine lines."""
    with ExitStack() as stack:
        try:
            held = stack.enter_context(tempfile.TemporaryFile())
            original = stack.enter_context(os.fdopen(os.dup(2), "wb", buffering=0))
        except OSError:  # no room for the file, or no stderr
            yield
            return
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original.fileno(), 2)
            held.seek(0)
            with suppress(OSError):
                original.writelines(line for line in held if not _KINETO_NOISE.match(line))


@contextmanager
def _without_allocator_warnings() -> Iterator[None]:
    """The CPU allocator logs that it frees blocks from before the profiler. We count those."""
    level = _cpp_log_level()
    before, level.value = level.value, max(level.value, _LOG_ERRORS_ONLY)
    try:
        yield
    finally:
        level.value = before


@cache
def _cpp_log_level() -> ctypes.c_int:
    """torch has no Python switch for it. Where the variable is not found, the line is printed."""
    for library in Path(torch.__file__).parent.glob("lib/*c10.*"):
        with suppress(OSError, ValueError):
            return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "FLAGS_caffe2_log_level")
    return ctypes.c_int()
