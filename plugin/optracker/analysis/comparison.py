"""What changed between two traces. Operations match by module, phase, name and shapes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from optracker.analysis.labels import PerCall, module_label, owner, shapes
from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.prediction import Prediction, predict
from optracker.prediction.operations import BLACKLISTED
from optracker.trace import Listing, Operation, Trace


class Signature(NamedTuple):
    module: str | None
    phase: str
    name: str
    shapes: str


class Usage(NamedTuple):
    """The calls and the time of one operation in one step."""

    calls: float = 0.0
    run_time_ms: float = 0.0


class Side(NamedTuple):
    """One trace's figures. `prediction` is None where they are the measured ones.

    `loaded_step_ms` is the predicted step with the loader's part, which `step_ms` leaves out.
    """

    trace: Trace
    step_ms: float
    usage: Mapping[Signature, Usage]
    prediction: Prediction | None = None
    loaded_step_ms: float | None = None


class OperationChange(NamedTuple):
    key: Signature
    before: Usage
    after: Usage

    @property
    def change_ms(self) -> float:
        return self.after.run_time_ms - self.before.run_time_ms

    @property
    def status(self) -> str:
        return _status(self.before.calls > 0, self.after.calls > 0, self.change_ms)


class ModuleChange(NamedTuple):
    """A module's own operations, without those of its submodules."""

    label: str
    status: str
    before_ms: float
    after_ms: float
    operations: list[OperationChange]

    @property
    def change_ms(self) -> float:
        return self.after_ms - self.before_ms


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """`modules` and `outside` (the optimizer, the loss) each hold the largest change first."""

    before: Side
    after: Side
    modules: list[ModuleChange]
    outside: list[ModuleChange]
    added_modules: list[str]
    removed_modules: list[str]

    @property
    def change(self) -> float:
        """The step's relative change: 0.05 is 5% slower."""
        before_ms, after_ms = self.before.step_ms, self.after.step_ms
        return 0.0 if _same(before_ms, after_ms) else after_ms / max(before_ms, 1e-9) - 1


def compare_predicted(
    before: Trace, after: Trace, device: Device, what_if: Mapping[str, Any]
) -> Comparison:
    """Compare unanchored predictions of the fed step, so no measured time enters."""
    sides = []
    for trace in _listed_alike(before, after):
        fed = trace
        if trace.facts.step_parts:
            fed = replace(trace, facts=replace(trace.facts, step_parts=None))
        step = predict(fed, device, anchor=False, **{**what_if, "data_wait_ms": 0.0})
        loaded_ms = predict(trace, device, anchor=False, **what_if).run_time_ms
        times_ms = ((op.recorded, op.run_time_ms) for op in step.operations)
        sides.append(Side(trace, step.run_time_ms, _usage(trace, times_ms), step, loaded_ms))
    return _compare(*sides)


def compare_measured(before: Trace, after: Trace) -> Comparison:
    sides = []
    for name, trace in zip("AB", _listed_alike(before, after), strict=True):
        if trace.run_time_ms is None:
            raise OpTrackerError(
                f"Trace {name} has no measured times. Compare predictions instead."
            )
        hidden = (op for step in trace.records for op in step.operations if trace.listing.hides(op))
        times_ms = [(op, op.run_time_ms or 0.0) for op in trace.operations]
        usage = _usage(trace, times_ms)
        if hidden_ms := sum((op.run_time_ms or 0.0) * trace.step_weights[op.step] for op in hidden):
            usage[Signature(None, "other", BLACKLISTED, "")] = Usage(1, hidden_ms)
        sides.append(Side(trace, trace.run_time_ms, usage))
    return _compare(*sides)


def _listed_alike(*traces: Trace) -> list[Trace]:
    """Give each trace both blacklists, or work that only one hides would look added or removed."""
    listing = Listing(
        metrics=(),
        blacklist_ops=sum((trace.listing.blacklist_ops for trace in traces), ()),
        blacklist_modules=sum((trace.listing.blacklist_modules for trace in traces), ()),
    )
    return [replace(trace, listing=listing) for trace in traces]


def _usage(trace: Trace, times_ms: Iterable[tuple[Operation, float]]) -> dict[Signature, Usage]:
    shapes_of = PerCall(shapes)
    grouped: dict[Signature, list[Usage]] = defaultdict(list)
    for op, ms in times_ms:
        if share := trace.step_weights[op.step]:
            key = Signature(owner(op), op.phase, op.name, shapes_of(op.call))
            grouped[key].append(Usage(share, share * ms))
    return {key: Usage(*map(math.fsum, zip(*parts, strict=True))) for key, parts in grouped.items()}


def _same(before: float, after: float) -> bool:
    return math.isclose(before, after, rel_tol=1e-9)


def _status(before: bool, after: bool, change_ms: float) -> str:
    if before != after:
        return "added" if after else "removed"
    return "slower" if change_ms > 0 else "faster" if change_ms < 0 else "changed"


def _modules(trace: Trace) -> dict[str, None]:
    return dict.fromkeys([*trace.modules, *(op.module for op in trace.operations if op.module)])


def _compare(before: Side, after: Side) -> Comparison:
    old, new = _modules(before.trace), _modules(after.trace)
    groups: dict[tuple[str | None, str], list[OperationChange]] = defaultdict(list)
    for key in {**before.usage, **after.usage}:
        label = BLACKLISTED if key.name == BLACKLISTED else module_label(key.module, key.phase)
        usages = (side.usage.get(key, Usage()) for side in (before, after))
        groups[key.module, label].append(OperationChange(key, *usages))

    modules: list[ModuleChange] = []
    outside: list[ModuleChange] = []
    for (module, label), operations in groups.items():
        changed = [op for op in operations if not all(map(_same, op.before, op.after))]
        if not changed:
            continue
        before_ms = math.fsum(op.before.run_time_ms for op in operations)
        after_ms = math.fsum(op.after.run_time_ms for op in operations)
        status = _status(
            not module or module in old, not module or module in new, after_ms - before_ms
        )
        change = ModuleChange(label, status, before_ms, after_ms, sorted(changed, key=_size))
        (outside if module is None else modules).append(change)
    return Comparison(
        before,
        after,
        sorted(modules, key=_size),
        sorted(outside, key=_size),
        added_modules=[module for module in new if module and module not in old],
        removed_modules=[module for module in old if module and module not in new],
    )


def _size(change: OperationChange | ModuleChange) -> float:
    return -abs(change.change_ms)
