"""All that a live run asks of its device, besides torch's profiler.

A test stands in for a device by replacing an entry of `BACKENDS`.
"""

import time
from typing import Any, NamedTuple

import torch

Mark = tuple[float, Any]
"""The host's time in seconds and, on a GPU, an event. A plain tuple costs a step the least."""


class AllocatorTotals(NamedTuple):
    """The peaks count from the start of the process, or from the script's own last reset."""

    allocated_bytes: int
    reserved_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int


class Backend:
    """A device that can only be timed by waiting for it, such as a Mac's.

    Attributes:
        is_slowed_by_profiler: Whether steps may stay slower once a profiler has run.
    """

    is_slowed_by_profiler = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def now_s(self) -> float:
        return time.perf_counter()

    def synchronize(self) -> None:
        """Wait for the work that is queued."""
        wait = getattr(getattr(torch, self.device.type, None), "synchronize", None)
        if wait is not None:
            wait() if self.device.type == "mps" else wait(self.device)

    def mark(self) -> Mark:
        """The moment at which the device is through with all that has been launched."""
        self.synchronize()
        return self.now_s(), None

    def elapsed_ms(self, start: Mark, end: Mark) -> float:
        return (end[0] - start[0]) * 1000

    def is_capturing(self) -> bool:
        """Whether a CUDA graph is being captured. A sync would then end the job."""
        return False

    def memory(self) -> AllocatorTotals | None:
        """Read without a sync. None where the allocator keeps no totals."""
        return None


class CpuBackend(Backend):
    def synchronize(self) -> None:
        """A CPU queues nothing."""


class CudaBackend(Backend):
    """NVIDIA's and AMD's GPUs. A mark is an event, for which the host does not wait."""

    is_slowed_by_profiler = True

    def mark(self) -> Mark:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return self.now_s(), event

    def elapsed_ms(self, start: Mark, end: Mark) -> float:
        end[1].synchronize()
        return float(start[1].elapsed_time(end[1]))

    def is_capturing(self) -> bool:
        return bool(torch.cuda.is_current_stream_capturing())

    def memory(self) -> AllocatorTotals:
        stats = torch.cuda.memory_stats_as_nested_dict(self.device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        return AllocatorTotals(
            allocated["current"], reserved["current"], allocated["peak"], reserved["peak"]
        )


BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backend_of(device: torch.device | None) -> Backend:
    device = device or torch.device("cpu")
    return BACKENDS.get(device.type, Backend)(device)
