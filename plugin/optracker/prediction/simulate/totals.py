"""Summing the timed operations of the tracked steps into figures per step."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from optracker.costs import metrics_of
from optracker.prediction.graph import Graph
from optracker.prediction.operations import BLACKLISTED, AddedOperation, PredictedOperation
from optracker.prediction.simulate.modelled import KernelTime, TimedStep
from optracker.prediction.simulate.replay import Task
from optracker.prediction.simulate.rows import modelled_rows
from optracker.trace import Call, Listing, Operation, tensors_in
from optracker.trace.caching import computed_once
from optracker.trace.frames import OperationList


@dataclass
class Totals:
    device_ms: float = 0.0
    host_ms: float = 0.0
    compute_ms: float = 0.0
    spread_ms: float = 0.0
    thin_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    phase_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    unmodelled_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    fp32_ms: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # of products
    product_flops: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    syncs: dict[str, float] = field(default_factory=lambda: defaultdict(float))


def add_up(steps: Sequence[TimedStep]) -> Totals:
    totals = Totals()
    for step, share in zip(steps, step_weights(steps), strict=True):
        totals.host_ms += share * step.replay.host_ms
        for timed, runs, stage, op in step.entries:
            weight, (_, device_ms, syncs) = share * runs, timed.task
            if syncs:
                totals.syncs[op.caller or op.source or op.name] += weight
            if not device_ms:
                continue
            totals.phase_ms[stage.replace("rerun", "backward")] += weight * device_ms
            totals.compute_ms += weight * timed.compute_ms
            totals.spread_ms += weight * timed.spread_ms
            for kernel_class, ms in timed.thin_ms.items():
                totals.thin_ms[kernel_class] += weight * ms
            if timed.unmodelled_ms:
                totals.unmodelled_ms[op.name] += weight * timed.unmodelled_ms
            if not timed.product_flops.keys().isdisjoint(("float32", "tf32")):
                totals.fp32_ms[op.name] += weight * device_ms
            if stage != "rerun":
                for dtype, flops in timed.product_flops.items():
                    totals.product_flops[dtype] += weight * flops
    totals.device_ms = sum(totals.phase_ms.values())
    return totals


def step_weights(steps: Sequence[TimedStep]) -> list[float]:
    """The fraction of the run that each tracked step represents. They sum to 1."""
    total = sum(step.step.weight for step in steps)
    return [step.step.weight / total if total else 1 / len(steps) for step in steps]


def weighted_mean(steps: Sequence[TimedStep], figures: Iterable[float]) -> float:
    """The mean over the run of a figure that each tracked step has."""
    return sum(weight * each for weight, each in zip(step_weights(steps), figures, strict=True))


def list_operations(
    steps: Sequence[TimedStep], listing: Listing
) -> OperationList[PredictedOperation]:
    listed = OperationList[PredictedOperation]()
    for step in steps:
        hidden = []
        for _, op, timed, _ in step.rows() if step.rows else modelled_rows(step):
            if not listing.hides(op):
                listed.append(_listed(op, timed, listing))
            elif timed.task.device_ms:
                hidden.append(
                    (timed.task.device_ms, timed.counted_flops, timed.moved_bytes, timed.launches)
                )
        if hidden:
            line = Operation(Call(BLACKLISTED), step.step.index, "other")
            ms, flops, moved_bytes, launches = map(sum, zip(*hidden, strict=True))
            timed = KernelTime(
                Task(0.0, ms), flops=flops, moved_bytes=moved_bytes, launches=launches
            )
            listed.append(_listed(line, timed, Listing(metrics=())))
    return listed


def _listed(op: Operation, timed: KernelTime, listing: Listing) -> PredictedOperation:
    device_ms = timed.task.device_ms
    judged_ms = device_ms if op.run_time_ms is None else op.run_time_ms
    wanted = listing.metrics if judged_ms > listing.metrics_threshold_ms else ()
    metrics = metrics_of(timed.counted_flops, timed.moved_bytes, device_ms, wanted)
    place = (op.step, op.name, op.phase, op.module, op.source, op.caller)
    marks = (op.recomputed, isinstance(op, AddedOperation))
    figures = (device_ms, timed.counted_flops, timed.moved_bytes, round(timed.launches))
    return PredictedOperation._make(
        (*place, *marks, *figures, not timed.unmodelled_ms, metrics, op)
    )


@computed_once
def tokens_per_batch(graph: Graph) -> float:
    """The most ids that the recorded step looks up straight from its batch, or 0 without any."""
    counts: dict[int | None, int] = defaultdict(int)
    ids = {at for at, value in enumerate(graph.values) if value.role == "input"}
    for node in graph.nodes:
        if node.stage == "forward" and not ids.isdisjoint(node.reads):
            op = graph.operations[node.op]
            if node.action.call.name == "aten::embedding":
                counts[op.batch] = max(counts[op.batch], tensors_in(op.inputs)[1].numel)
            ids.update(v for v in node.writes if "int" in (graph.values[v].dtype or ""))
    return fmean(counts.values()) if counts else 0.0
