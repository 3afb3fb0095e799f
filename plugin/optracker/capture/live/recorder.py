"""Record one step: the profiler and our own watchers, started and stopped together."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from optracker.capture.clock import now_ns
from optracker.capture.events import Allocation, Recording
from optracker.capture.live.context import Context
from optracker.capture.live.profiler import Profiler, record_this_thread


class StorageLog(Protocol):
    """Follows storages where the profiler cannot, which is under fake tensors."""

    def address(self, tensor: torch.Tensor) -> int: ...

    def device_type(self, tensor: torch.Tensor) -> str: ...

    def allocations(self) -> list[Allocation]: ...

    def has_grown(self) -> bool: ...

    def resolve(self, impl: int, time_ns: int) -> int | None: ...

    def amend(self, recording: Recording) -> Recording: ...


class Recorder:
    """Records a step in stretches. Each `resume` to `pause` has its own results from the profiler.

    A stretch ends by waiting for the GPU. `mute` leaves out the calls that follow without that.
    """

    def __init__(self, context: Context, make_profiler: Callable[[], Profiler]) -> None:
        self.context = context
        self.results: list[Any] = []
        self.stretches_ns: list[tuple[int, int]] = []
        self.muted_ns: list[tuple[int, int]] = []
        self._muted_since_ns: int | None = None
        self._make_profiler = make_profiler
        self._profiler: Profiler | None = None
        self._start_ns = 0

    def resume(self) -> None:
        if self._profiler is None:
            self._profiler = self._make_profiler()
            self._profiler.start()
            self.context.install()
            self._start_ns = now_ns()
        elif self._muted_since_ns is not None:
            self._unmute()
            self.context.install()

    def mute(self) -> None:
        if self._profiler is not None and self._muted_since_ns is None:
            self.context.remove()
            self._muted_since_ns = now_ns()
            record_this_thread(False)

    def _unmute(self) -> None:
        if self._muted_since_ns is not None:
            record_this_thread(True)
            self.muted_ns.append((self._muted_since_ns, now_ns()))
            self._muted_since_ns = None

    def pause(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        try:
            self._unmute()
            self.context.remove()
            profiler.synchronize()
            self.stretches_ns.append((self._start_ns, now_ns()))
        finally:
            self.results.append(profiler.stop())

    def close(self) -> None:
        """Stop, whatever was interrupted, and let go of all that was recorded."""
        try:
            self.pause()
        finally:
            self.context.remove()
            self.context.clear()
            self.results.clear()
