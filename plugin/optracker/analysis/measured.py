"""What a trace from a GPU measured. Nothing in here is predicted, and all is per step."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from optracker.costs import Work, count
from optracker.devices import Device, find_device
from optracker.prediction.timing.hardware import peak_tflops
from optracker.trace import Kernel, Operation, Step, Trace
from optracker.trace.stretches import Stretches


class AchievedRate(NamedTuple):
    """The listed operations of one name that are longer than the trace's threshold.

    A rate is None where the trace has no shapes for it, and a share of the peak also where the
    GPU is not in the catalogue. A rate above the peak is None too: the GPU did less than the shapes
    say, as when tensors stay in the cache or a convolution takes Winograd's way.
    """

    name: str
    run_time_ms: float
    flops_per_s: float | None
    bytes_per_s: float | None
    share_of_peak_flops: float | None
    share_of_peak_bandwidth: float | None


@dataclass(frozen=True, kw_only=True)
class Measured:
    """The GPU during the tracked steps.

    Attributes:
        device_time_ms: The sum of the kernels, copies and memsets.
        busy_ms: The time in which at least one of them ran. Streams can overlap.
        idle_ms: The rest of a plain step or, if none was timed, of a tracked one, which is slower.
        rates: The slowest first.
    """

    device_time_ms: float
    busy_ms: float
    idle_ms: float
    missing_kernels: float
    orphan_kernels: float
    rates: tuple[AchievedRate, ...]


def measured(trace: Trace) -> Measured | None:
    """The measured figures, or None unless the trace ran on a GPU and holds its kernels."""
    steps = trace.records
    if not trace.ran_on_gpu or not any(map(_kernels, steps)):
        return None

    def per_step(figures: Iterable[float]) -> float:
        return sum(
            trace.step_weights[s.index] * each for s, each in zip(steps, figures, strict=True)
        )

    busy_ms = per_step(_covered_ms(_kernels(step)) for step in steps)
    return Measured(
        device_time_ms=per_step(_total_ms(_kernels(step)) for step in steps),
        busy_ms=busy_ms,
        idle_ms=max((trace.run_time_ms or 0.0) - busy_ms, 0.0),
        missing_kernels=per_step(sum(op.missing_kernels for op in s.operations) for s in steps),
        orphan_kernels=per_step(len(step.orphan_kernels) for step in steps),
        rates=_rates(trace),
    )


def has_possible_rates(op: Operation, device: Device | None) -> bool:
    """A rate above the peak means that the operation did less than its shapes say."""
    flops_per_s, bytes_per_s = (op.metrics.get(key, 0) for key in ("flops_per_s", "bytes_per_s"))
    if device is None or not (flops_per_s or bytes_per_s):
        return True
    least_ms = sum(
        _least_ms(work, device, True, True) for work in count(op.call) if work.is_product
    )
    return least_ms <= (op.run_time_ms or 0) and bytes_per_s <= device.bandwidth_gb_per_s * 1e9


def _kernels(step: Step) -> list[Kernel]:
    return [kernel for op in step.operations for kernel in op.kernels]


def _total_ms(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.duration_us for kernel in kernels) / 1e3


def _covered_ms(kernels: list[Kernel]) -> float:
    return Stretches((k.start_us, k.start_us + k.duration_us) for k in kernels).length / 1e3


def _rates(trace: Trace) -> tuple[AchievedRate, ...]:
    by_name = defaultdict(list)
    for op in trace.operations:
        if (op.run_time_ms or 0.0) > trace.listing.metrics_threshold_ms and not op.missing_kernels:
            by_name[op.name].append(op)
    device = find_device(trace.facts.gpu or "")
    rates = [_rate(operations, trace, device) for operations in by_name.values()]
    return tuple(sorted(rates, key=lambda rate: -rate.run_time_ms))


def _rate(operations: list[Operation], trace: Trace, device: Device | None) -> AchievedRate:
    total_ms = sum(op.run_time_ms or 0.0 for op in operations)
    works = [work for op in operations for work in count(op.call)]
    if "rates" not in trace.listing.metrics or any(work.kind == "unknown" for work in works):
        works = []
    arithmetic = [work for work in works if work.is_product] or works
    flops_per_s = sum(work.flops for work in arithmetic) / total_ms * 1e3 or None
    bytes_per_s = sum(work.moved_bytes for work in works) / total_ms * 1e3 or None
    flops_share = bandwidth_share = None
    if device and flops_per_s:
        facts = trace.facts
        # Only tensor cores pass the peak of fp32, whatever the trace says of its settings.
        shares = (
            sum(_least_ms(work, device, *tf32) for work in arithmetic) / total_ms
            for tf32 in ((facts.matmul_tf32, facts.cudnn_tf32), (True, True))
        )
        if (flops_share := next((share for share in shares if share <= 1), None)) is None:
            flops_per_s = None
    if device and bytes_per_s:
        bandwidth_share = bytes_per_s / device.bandwidth_gb_per_s / 1e9
        if bandwidth_share > 1:
            bytes_per_s = bandwidth_share = None
    per_step_ms = sum((op.run_time_ms or 0.0) * trace.step_weights[op.step] for op in operations)
    name = operations[0].name
    return AchievedRate(name, per_step_ms, flops_per_s, bytes_per_s, flops_share, bandwidth_share)


def _least_ms(
    work: Work, device: Device, matmul_tf32: bool | None, cudnn_tf32: bool | None
) -> float:
    """The time at the peak rate for this work. Only products run on tensor cores."""
    dtype = work.dtype if work.is_product or work.dtype == "float64" else "float32"
    in_cudnn = work.kind in ("convolution", "recurrence")
    if dtype == "float32" and work.is_product and (cudnn_tf32 if in_cudnn else matmul_tf32):
        dtype = "tf32"
    return work.flops / peak_tflops(device, dtype) / 1e9
