"""What `predict` returns. Every time in here is predicted, and per step."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from optracker.devices import Device
from optracker.prediction.growth import Kept, full_at
from optracker.prediction.memory import MEMORY_ERROR, Memory
from optracker.prediction.operations import PredictedOperation
from optracker.prediction.options import Options
from optracker.prediction.run_length import Batching, RunLength
from optracker.prediction.simulate.modelled import TimedStep
from optracker.trace.frames import OperationList

BoundBy = Literal["data", "host", "bandwidth", "compute", "communication", "offload"]
Obstacle = Literal["data", "host_work", "syncs", "host", "communication"]

_LONGEST_RUN_STEPS = 1_000_000  # that a run of unknown length is feared to have
_ERROR_DOUBT = "the error of the predicted memory"


def sure_host_bytes(device: Device, gpus_per_node: int) -> float:
    """A host whose memory is unknown is taken to have at least as much as its GPUs."""
    return (device.host_memory_gib or device.memory_gib * gpus_per_node) * 2**30


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Prediction:
    """One iteration on one kind of GPU.

    Attributes:
        run_time_ms: The iteration. `low_ms` to `high_ms` is its 80% range.
        fed_step_ms: The iteration without the wait for data and the host work.
        samples_per_step, tokens_per_step: Over all GPUs. None where the trace does not tell.
        device_time_ms: The sum of its kernels, copies and memsets.
        host_time_ms: What the host needs to launch them, waits aside.
        host_work_ms: The loggers, callbacks, garbage collection and long stretches of Python, as
            measured on the traced machine.
        communication_ms: All collectives; `exposed_communication_ms` is what they add to the step.
            Both include a pipeline's bubble.
        exposed_offload_ms: What the copies to and from the host, and its update, add to the step.
        host_memory_bytes: What offload, or a paged optimizer without room, needs in one node.
        phase_ms: Device time by phase.
        model_flops: The FLOPs of matmuls, convolutions, attention and RNNs, without recomputation.
        peak_tflops: The GPU's peak for the precision of the step.
        unmodelled_ms: Device time by the name of each operator that has no cost rule.
        fp32_ms: Likewise, of the products that run in fp32 or TF32.
        syncs: How often the host waits for the device, by the line that makes it.
        anchored: Whether it is scaled from times that were measured on a GPU.
        may_need_less, may_need_more: The unmodelled settings that may lower or raise the memory.
        run_time_without_ms: The iteration, replayed with one obstacle taken away.
        kept: What builds up on the GPU from step to step, line by line.
        length: Of the run in which that must fit.
        timed_steps: The graph and the times of each tracked step.
    """

    device: Device
    options: Options
    run_time_ms: float
    low_ms: float
    high_ms: float
    fed_step_ms: float
    samples_per_step: int | None
    tokens_per_step: float | None
    device_time_ms: float
    host_time_ms: float
    data_wait_ms: float
    host_work_ms: float
    communication_ms: float
    exposed_communication_ms: float
    exposed_offload_ms: float
    host_memory_bytes: int
    bound_by: BoundBy
    phase_ms: Mapping[str, float]
    model_flops: float
    peak_tflops: float
    unmodelled_ms: Mapping[str, float]
    fp32_ms: Mapping[str, float]
    syncs: Mapping[str, float]
    anchored: bool
    notes: tuple[str, ...]
    may_need_less: tuple[str, ...]
    may_need_more: tuple[str, ...]
    run_time_without_ms: Callable[[Obstacle], float]
    kept: tuple[Kept, ...]
    length: RunLength
    timed_steps: Sequence[TimedStep]
    _list_operations: Callable[[], OperationList[PredictedOperation]]
    _count_memory: Callable[[], Memory | None]
    _time_validation: Callable[[], float | None]

    @property
    def host_overflows(self) -> bool:
        """Whether that exceeds the instance's memory. It is False where that is unknown."""
        return self.host_memory_bytes > (self.device.host_memory_gib or math.inf) * 2**30

    @cached_property
    def operations(self) -> OperationList[PredictedOperation]:
        """The listed operations of all tracked steps, and each step's blacklisted work as one."""
        return self._list_operations()

    def over(self, length: RunLength) -> "Prediction":
        """This prediction for a run of another length."""
        return replace(self, length=length) if self.kept and length != self.length else self

    @property
    def run_steps(self) -> float | None:
        return self.length.steps_of(math.prod(Batching.of(self.options)))

    @cached_property
    def _step_memory(self) -> Memory | None:
        return self._count_memory()

    @property
    def _filling(self) -> list[Kept]:
        """What a validation lets go at its end is in `_step_memory`."""
        return [each for each in self.kept if not (each.is_bounded and each.recorded.in_validation)]

    @cached_property
    def memory(self) -> Memory | None:
        if self._step_memory is None or not self.kept:
            return self._step_memory
        memory = self._step_memory.holding(each.holder(self.run_steps) for each in self._filling)
        memory.growth_bytes = round(sum(each.step_bytes for each in self.leaks))
        return memory

    @property
    def leaks(self) -> list[Kept]:
        """What is not known to be let go again, the largest first."""
        unbounded = (each for each in self.kept if not each.is_bounded and each.step_bytes)
        return sorted(unbounded, key=lambda each: -each.step_bytes)

    @property
    def out_of_memory_step(self) -> int | None:
        """The step, from 0, at which what builds up has filled the GPU, however long the run is."""
        return self._full_at(self._filling)

    def _full_at(self, kept: list[Kept], limit_bytes: float | None = None) -> int | None:
        if self._step_memory is None:
            return None
        limit_bytes = limit_bytes or self.device.memory_gib * 2**30
        return full_at(limit_bytes - self._step_memory.peak_bytes, kept)

    @property
    def safe_peak_bytes(self) -> float:
        """The highest peak that fits even if the real one is higher by the memory's error."""
        capacity_bytes, memory = self.device.memory_gib * 2**30, self._step_memory
        proven_bytes = memory.peak_bytes if memory and memory.has_run else 0
        return max(capacity_bytes / (1 + MEMORY_ERROR), proven_bytes)

    @property
    def _possible_peak_bytes(self) -> float:
        """The highest peak that may fit, since the allocator frees its cache before it fails."""
        memory, has_graphs = self._step_memory, self.options.compile == "reduce-overhead"
        freed_bytes = memory.cache_bytes if memory and not has_graphs else 0  # Their pool stays.
        capacity_bytes = self.device.memory_gib * 2**30
        return max(capacity_bytes / (1 - MEMORY_ERROR) + freed_bytes, self.safe_peak_bytes)

    def _passes(self, limit_bytes: float) -> bool:
        """Whether the peak is above that limit, or grows above it before the run ends."""
        if (self.peak_memory_bytes or 0) > limit_bytes:
            return True
        return bool(self.leaks) and self._comes_in_run(self._full_at(self._filling, limit_bytes))

    @property
    def near_limit(self) -> bool:
        """Whether the memory is too close to the GPU's, on either side, to tell if it fits."""
        is_close = self._passes(self.safe_peak_bytes) and not self._passes(
            self._possible_peak_bytes
        )
        return is_close and not self.host_overflows

    def _comes_in_run(self, step: int | None) -> bool:
        return step is not None and step < (self.run_steps or _LONGEST_RUN_STEPS)

    @cached_property
    def validation_batch_ms(self) -> float | None:
        return self._time_validation()

    @property
    def peak_memory_bytes(self) -> int | None:
        return None if self.memory is None else self.memory.peak_bytes

    @property
    def peak_overflows(self) -> bool:
        """Whether the peak may exceed the GPU's memory, or the host's. Searches go by this."""
        return self.gpu_overflows or self.host_overflows

    @property
    def gpu_overflows(self) -> bool:
        return (self.peak_memory_bytes or 0) > self.safe_peak_bytes

    @property
    def fills_up(self) -> bool:
        """Whether the peak has room, and growth may fill the GPU before the run ends."""
        is_filled = bool(self.leaks) and self._comes_in_run(self.out_of_memory_step)
        has_room = (self.peak_memory_bytes or 0) <= self.device.memory_gib * 2**30
        return is_filled and has_room and not self.host_overflows

    @property
    def overflows(self) -> bool:
        """Whether the memory may run out, at the peak or later in a run of known length."""
        return self.peak_overflows or (self.fills_up and self.run_steps is not None)

    @property
    def fit_doubts(self) -> tuple[str, ...]:
        """What is unmodelled or unknown, and may overturn what the modelled memory says."""
        doubts = self.may_need_less if self.overflows else self.may_need_more
        if self.near_limit:
            doubts = (*dict.fromkeys(self.may_need_less + self.may_need_more), _ERROR_DOUBT)
        room_bytes = sure_host_bytes(self.device, self.options.gpus_per_node)
        if self.host_memory_bytes > room_bytes and not self.overflows:
            doubts = (*doubts, "the host's memory")
        if self.fills_up and self.run_steps is None:
            return (*doubts, "the run's length")
        sure = [each for each in self._filling if each.recorded.release != "unknown"]
        if self.fills_up and not self._comes_in_run(self._full_at(sure)):
            return (*doubts, "a release of what builds up")
        return doubts

    @property
    def fits(self) -> bool | None:
        """None if the memory is unknown or near the limit, or if something unmodelled matters."""
        return None if self.memory is None or self.fit_doubts else not self.overflows

    @property
    def tight(self) -> bool:
        """Whether it fits with under 10% to spare."""
        return (
            bool(self.fits) and (self.peak_memory_bytes or 0) > 0.9 * self.device.memory_gib * 2**30
        )

    def __repr__(self) -> str:
        options = self.options
        count = f"{options.gpus} x " if options.gpus > 1 else ""
        memory = "unknown"
        if self.peak_memory_bytes is not None:
            verdict = "tight" if self.tight else "fits" if self.fits else "DOES NOT FIT"
            if self.fits is None:
                verdict = "may not fit" if self.near_limit else "fit unknown"
            peak_gib = self.peak_memory_bytes / 2**30
            memory = f"{peak_gib:.1f} of {self.device.memory_gib:.1f} GiB, {verdict}"
            if self.fills_up:
                memory += f" (full near step {self.out_of_memory_step:,})"
            elif self.near_limit and not self.gpu_overflows:
                memory += " (nearly full when the run ends)"
        if self.host_memory_bytes:
            room = f" of {self.device.host_memory_gib:g}" if self.device.host_memory_gib else ""
            memory += f"\n  host memory: {self.host_memory_bytes / 2**30:.1f}{room} GiB a node"
        return (
            f"Prediction for {count}{self.device.name} in {options.precision}\n"
            f"  step: {self.run_time_ms:,.2f} ms (80% range {self.low_ms:,.2f} to "
            f"{self.high_ms:,.2f}), bound by {self.bound_by}\n"
            f"  device: {self.device_time_ms:,.2f} ms, host: {self.host_time_ms:,.2f} ms\n"
            f"  memory: {memory}"
        )
