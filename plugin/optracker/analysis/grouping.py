"""A trace of any size as a bounded number of rows. Times are per step, with one for each GPU."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from optracker.analysis.assessment import Assessment
from optracker.analysis.breakdown import layer_label
from optracker.analysis.folding import Layer
from optracker.analysis.labels import Origins, PerCall, owner, shapes
from optracker.costs import count
from optracker.prediction.operations import BLACKLISTED
from optracker.trace import Call, Operation

SEVERAL = "(several)"
REST = "(the rest)"


class _GroupKey(NamedTuple):
    module: str
    name: str
    phase: str
    shapes: str
    source: str
    caller: str = ""


@dataclass(slots=True)
class OperationGroup:
    """Operations that are alike.

    Attributes:
        metrics: The names of the figures that the trace lists for them.
        recorded_work: The FLOPs and bytes that go with `measured_ms`, if a GPU measured that.
    """

    key: _GroupKey
    layer: Layer | None
    run_time_ms: list[float]
    flops: list[float]
    moved_bytes: list[float]
    calls: float = 0.0
    measured_ms: float | None = None
    modelled: bool = True
    metrics: set[str] = field(default_factory=set)
    recorded_work: list[float] = field(default_factory=lambda: [0.0, 0.0])

    @classmethod
    def empty(cls, key: _GroupKey, layer: Layer | None, gpus: int) -> "OperationGroup":
        return cls(key, layer, [0.0] * gpus, [0.0] * gpus, [0.0] * gpus)

    def absorb(self, other: "OperationGroup") -> None:
        _add(self.run_time_ms, other.run_time_ms)
        _add(self.flops, other.flops)
        _add(self.moved_bytes, other.moved_bytes)
        _add(self.recorded_work, other.recorded_work)
        self.calls += other.calls
        if other.measured_ms is not None:
            self.measured_ms = (self.measured_ms or 0.0) + other.measured_ms
        self.modelled &= other.modelled
        self.metrics |= other.metrics


@dataclass(slots=True, eq=False)
class Branch:
    """A layer with all that is below it, or work outside the model."""

    name: str
    kind: str
    copies: int
    parent: "Branch | None"
    forward_ms: list[float]
    backward_ms: list[float]
    total_ms: list[float]


def _add(totals: list[float], values: Sequence[float]) -> None:
    totals[:] = map(float.__add__, totals, values)


def _work(call: Call) -> tuple[float, float]:
    """FLOPs and bytes as the measured rates count them, or zeros where they are unknown."""
    works = count(call)
    if any(work.kind == "unknown" for work in works):
        return 0.0, 0.0
    arithmetic = [work for work in works if work.is_product] or works
    return sum(work.flops for work in arithmetic), sum(work.moved_bytes for work in works)


def group_operations(assessment: Assessment) -> list[OperationGroup]:
    """Group the operations by folded module, name, phase, shapes and line."""
    layers, gpus = assessment.layers, len(assessment.estimates)
    weights = assessment.trace.step_weights
    shapes_of, origin_of = PerCall(shapes), Origins(assessment.trace)
    work_of, on_gpu = PerCall(_work), assessment.trace.ran_on_gpu
    groups: dict[_GroupKey, OperationGroup] = {}
    by_identity: dict[int, OperationGroup] = {}

    def group_of(op: Operation) -> OperationGroup:
        label = layer_label(op, layers)
        origin = origin_of(op)
        of = "" if origin is op else f"of {origin.name} "
        name = f"{op.name} (recomputed)" if op.recomputed else op.name
        lines = op.source or "", op.caller or ""
        key = _GroupKey(label, name, op.phase, of + shapes_of(origin.call), *lines)
        if key not in groups:
            module = owner(op)
            groups[key] = OperationGroup.empty(
                key, None if module is None else layers[module], gpus
            )
        return by_identity.setdefault(id(op), groups[key])

    for gpu, estimate in enumerate(assessment.estimates):
        for op in estimate.prediction.operations:
            group = by_identity.get(id(op.recorded)) or group_of(op.recorded)
            per_step = weights[op.step]
            group.run_time_ms[gpu] += op.run_time_ms * per_step
            group.flops[gpu] += op.flops * per_step
            flops, moved_bytes = work_of(op.recorded.call) if on_gpu else (0.0, 0.0)
            # A scaled time says nothing of the extra passes that the model expects of a library.
            least = moved_bytes if estimate.prediction.anchored and moved_bytes else op.moved_bytes
            group.moved_bytes[gpu] += min(op.moved_bytes, least) * per_step
            if gpu == 0:
                _add(group.recorded_work, (flops * per_step, moved_bytes * per_step))
                group.calls += per_step
                group.modelled &= op.modelled
                group.metrics.update(op.metrics)
                if op.recorded.run_time_ms is not None:
                    so_far_ms = group.measured_ms or 0.0
                    group.measured_ms = so_far_ms + op.recorded.run_time_ms * per_step
    return list(groups.values())


def condensed(groups: Iterable[OperationGroup], most: int) -> list[OperationGroup]:
    """Keep the `most` costliest groups. The cheap ones merge by name, and then into one."""
    rows = sorted(groups, key=_cost)
    if len(rows) <= most:
        return rows
    whole = most * 3 // 4
    by_name = _merged(
        rows[whole:], lambda key: _GroupKey(SEVERAL, key.name, key.phase, SEVERAL, "")
    )
    room = most - whole - 1
    rest = _merged(by_name[room:], lambda _: _GroupKey(SEVERAL, REST, "other", SEVERAL, ""))
    return sorted([*rows[:whole], *by_name[:room], *rest], key=_cost)


def _cost(group: OperationGroup) -> tuple[bool, float]:
    return group.key.name != BLACKLISTED, -group.run_time_ms[0]  # that line is never merged


def _merged(
    groups: Iterable[OperationGroup], coarser: Callable[[_GroupKey], _GroupKey]
) -> list[OperationGroup]:
    merged: dict[_GroupKey, OperationGroup] = {}
    for group in groups:
        key = coarser(group.key)
        if key not in merged:
            merged[key] = OperationGroup.empty(key, None, len(group.run_time_ms))
        merged[key].absorb(group)
    return sorted(merged.values(), key=_cost)


def module_tree(groups: Iterable[OperationGroup]) -> list[Branch]:
    """Every branch, costliest first. A parent comes before its children."""
    branches: dict[Layer | str, Branch] = {}
    for group in groups:
        layer, parent = group.layer, None
        ancestors = [] if layer else [Layer(group.key.module, group.key.module, None, "", 1)]
        while layer is not None:
            ancestors.append(layer)
            layer = layer.parent
        for layer in reversed(ancestors):
            key = layer if group.layer else layer.path
            if key not in branches:
                zeros = ([0.0] * len(group.run_time_ms) for _ in range(3))
                branches[key] = Branch(layer.name, layer.kind, layer.copies, parent, *zeros)
            parent = branches[key]
            _add(parent.total_ms, group.run_time_ms)
            if group.key.phase == "forward":
                _add(parent.forward_ms, group.run_time_ms)
            elif group.key.phase == "backward":
                _add(parent.backward_ms, group.run_time_ms)
    return sorted(branches.values(), key=lambda branch: -branch.total_ms[0])
