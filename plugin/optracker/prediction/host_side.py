"""What offload adds to a prediction: its waits, its part of the range, and its notes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from optracker.devices import Device
from optracker.prediction.options import Options
from optracker.prediction.simulate.modelled import TimedStep
from optracker.prediction.simulate.offload import host_bytes
from optracker.prediction.simulate.totals import weighted_mean
from optracker.prediction.timing.offload import host_of

_GIB = 2**30
_INSTANT = 1e9
# With what the range gives to any exposed transfer, this covers a host of half or twice the speed.
_SPREAD = 1.75
_HEADROOM = 1.5  # which DeepSpeed's estimators ask for


class HostSide(NamedTuple):
    """The host's part in a step.

    Attributes:
        exposed_ms: What its copies and updates add to the step.
        less_ms, more_ms: How much shorter the step is on a fast host, and longer on a slow one.
        memory_bytes: Of one node.
    """

    exposed_ms: float = 0.0
    less_ms: float = 0.0
    more_ms: float = 0.0
    memory_bytes: int = 0

    @classmethod
    def of(cls, steps: Sequence[TimedStep], device: Device, options: Options) -> "HostSide":
        if options.offload == "none" and "paged" not in (options.optimizer or ""):
            return cls()

        def step_ms(speed: float) -> float:
            host = replace(device, host_speed=min(speed * device.host_speed, _INSTANT))
            times_ms = (step.replay.on_links_of(host).time_ms() for step in steps)
            return weighted_mean(steps, times_ms)

        memory_bytes = max(_node_bytes(step, device, options) for step in steps)
        if not memory_bytes:
            return cls()
        usual_ms = step_ms(1)
        return cls(
            round(usual_ms - step_ms(_INSTANT), 4),
            usual_ms - step_ms(_SPREAD),
            step_ms(1 / _SPREAD) - usual_ms,
            round(memory_bytes),
        )

    def widened(self, low_ms: float, run_time_ms: float, high_ms: float) -> tuple[float, float]:
        below_ms = math.hypot(run_time_ms - low_ms, self.less_ms)
        above_ms = math.hypot(high_ms - run_time_ms, self.more_ms)
        return max(run_time_ms - below_ms, low_ms / _SPREAD), run_time_ms + above_ms

    def notes(self, device: Device, options: Options) -> Iterator[str]:
        if not (self.memory_bytes and self.exposed_ms):
            return
        host, size = host_of(device, options.gpus_per_node), f"{self.memory_bytes / _GIB:,.1f} GiB"
        link = f"{host.copy_gb_per_s * device.host_speed:.3g} GB/s"
        if options.offload == "none":
            yield (
                f"The GPU has no room for the paged optimizer's state, so {size} a node move to it "
                f"in each update, at a judged {link}."
            )
        else:
            yield (
                f"Offload's rates are judged, and the range covers half to twice them: {link} to "
                f"each GPU, and {host.cpu_gb_per_s * device.host_speed:.3g} GB/s through each "
                f"rank's {host.cores:.3g} cores. Set OMP_NUM_THREADS, or torchrun and accelerate "
                "give a rank only one."
            )
        room_bytes = (device.host_memory_gib or 0) * _GIB
        if self.memory_bytes <= room_bytes < _HEADROOM * self.memory_bytes:
            yield (
                f"Offload takes {size} of the host's {device.host_memory_gib:g}. The loader, and "
                "loading and saving the model, must fit in the rest."
            )


def _node_bytes(step: TimedStep, device: Device, options: Options) -> float:
    """The memory of the fullest node. A pipeline's GPUs are in the order of their stages."""
    size, stages = options.gpus_per_node, options.pipeline_parallel
    pipeline = getattr(step, "pipeline", None)
    graphs = [stage.graph for stage in pipeline.stages] if pipeline else [step.graph]
    of_stage = [sum(host_bytes(g, device, size) for g in graphs[n::stages]) for n in range(stages)]
    of_gpu = [each for each in of_stage for _ in range(options.gpus // stages)]
    return max(sum(of_gpu[first : first + size]) for first in range(0, options.gpus, size))
