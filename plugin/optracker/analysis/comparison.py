"""What changed between two traces. Operations match by module, phase, name and shapes."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from optracker.analysis.estimate import NOMINAL_STEPS, Estimate
from optracker.analysis.findings import Diagnosis, Finding
from optracker.analysis.labels import Origins, PerCall, module_label, owner, shapes, users_line
from optracker.analysis.line_matching import file_name, matching_lines
from optracker.devices import Device
from optracker.errors import OpTrackerError
from optracker.prediction import Prediction, predict
from optracker.prediction.operations import BLACKLISTED
from optracker.prediction.resolving import job_layout
from optracker.settings import Settings
from optracker.trace import Listing, Operation, Trace

_Key = TypeVar("_Key", bound=Hashable)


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
    line_usage: Mapping[str | None, Usage]
    prediction: Prediction | None = None
    loaded_step_ms: float | None = None
    diagnosis: Diagnosis | None = None

    @property
    def peak_bytes(self) -> int | None:
        step = self.prediction
        return self.trace.facts.peak_allocated_bytes if step is None else step.peak_memory_bytes

    @property
    def growth_bytes(self) -> int:
        memory = None if self.prediction is None else self.prediction.memory
        return 0 if memory is None else memory.growth_bytes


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


class LineChange(NamedTuple):
    """A line's operations, with their backward. A source is None where that side lacks the line."""

    before_source: str | None
    after_source: str | None
    before_ms: float
    after_ms: float

    @property
    def change_ms(self) -> float:
        return self.after_ms - self.before_ms

    @property
    def status(self) -> str:
        return _status(bool(self.before_source), bool(self.after_source), self.change_ms)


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

    @property
    def memory_change(self) -> float | None:
        """The peak's relative change. None if either peak is unknown."""
        return self.memory_change_after(0)

    def memory_change_after(self, steps: float) -> float | None:
        """The relative change of the peak, with what that many steps keep for good."""
        old, new = self.before, self.after
        if not old.peak_bytes or new.peak_bytes is None:
            return None
        old_bytes = old.peak_bytes + steps * old.growth_bytes
        return (new.peak_bytes + steps * new.growth_bytes) / old_bytes - 1

    @property
    def run_steps(self) -> float:
        """The length of the run over which growth is judged."""
        return (self.after.prediction and self.after.prediction.run_steps) or NOMINAL_STEPS

    @property
    def stops_fitting(self) -> bool:
        """Whether B's modelled memory runs out where A's does not, even if its fit is in doubt."""
        old, new = self.before.prediction, self.after.prediction
        if old is None or new is None or old.memory is None:
            return False
        return _lack(new) > _lack(old)

    @cached_property
    def _moved(self) -> dict[str, str]:
        return matching_lines(self.before.trace, self.after.trace)

    @cached_property
    def lines(self) -> list[LineChange]:
        """The largest change comes first. A line that has only moved is not among them."""
        old, new, kept = self.before.line_usage, self.after.line_usage, set(self._moved.values())
        pairs = [(line, self._moved.get(line)) for line in old if line]
        added = [(None, line) for line in new if line and line not in kept]
        changes = []
        for was, now in [*pairs, *added]:
            first = old[was] if was else Usage()
            second = new.get(now, Usage()) if now else Usage()
            if not all(map(_same, first, second)):
                changes.append(LineChange(was, now, first.run_time_ms, second.run_time_ms))
        return sorted(changes, key=_size)

    @cached_property
    def new_findings(self) -> list[Finding]:
        """The findings of B that A does not have, wherever their lines have moved."""
        if self.before.diagnosis is None or self.after.diagnosis is None:
            return []
        new = list(self.after.diagnosis.findings)
        kept = {line: line for line in self._moved.values()}
        for old in self.before.diagnosis.findings if new else ():
            places = _places(old, self._moved)
            same = [each for each in new if each.kind == old.kind and places & _places(each, kept)]
            if same:
                new.remove(same[0])
        return new


def _places(finding: Finding, lines: Mapping[str, str]) -> set[str | None]:
    """Its lines as B numbers them. A line that has no match stands for its file."""
    if finding.source is None:
        return {None}
    return {lines.get(line) or file_name(line) for line in (finding.source, *finding.lines)}


def compare_predicted(
    before: Trace, after: Trace, device: Device, what_if: Mapping[str, Any]
) -> Comparison:
    """Compare unanchored predictions of the fed step, so no measured time enters."""
    sides = []
    for trace in _listed_alike(before, after):
        fed, facts = trace, trace.facts
        if facts.step_parts or facts.occasional_costs or facts.ranks:
            unmeasured = replace(facts, step_parts=None, occasional_costs=None, ranks=None)
            fed = replace(trace, facts=unmeasured)
        asked = {**what_if, **job_layout(facts, what_if), "data_wait_ms": 0.0}
        step = predict(fed, device, anchor=False, **asked)
        loaded_ms = predict(trace, device, anchor=False, **what_if).run_time_ms
        usages = _usages(trace, [(op.recorded, op.run_time_ms) for op in step.operations])
        diagnosis = Diagnosis(Estimate.around(fed, step, asked, Settings()))
        sides.append(Side(trace, step.run_time_ms, *usages, step, loaded_ms, diagnosis))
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
        usage, line_usage = _usages(trace, times_ms)
        if hidden_ms := sum((op.run_time_ms or 0.0) * trace.step_weights[op.step] for op in hidden):
            usage[Signature(None, "other", BLACKLISTED, "")] = Usage(1, hidden_ms)
        sides.append(Side(trace, trace.run_time_ms, usage, line_usage))
    return _compare(*sides)


def _listed_alike(*traces: Trace) -> list[Trace]:
    """Give each trace both blacklists, or work that only one hides would look added or removed."""
    listing = Listing(
        metrics=(),
        blacklist_ops=sum((trace.listing.blacklist_ops for trace in traces), ()),
        blacklist_modules=sum((trace.listing.blacklist_modules for trace in traces), ()),
    )
    return [replace(trace, listing=listing) for trace in traces]


def _usages(
    trace: Trace, times_ms: list[tuple[Operation, float]]
) -> tuple[dict[Signature, Usage], dict[str | None, Usage]]:
    shapes_of, origin_of = PerCall(shapes), Origins(trace)

    def signature(op: Operation) -> Signature:
        return Signature(owner(op), op.phase, op.name, shapes_of(op.call))

    by_line = _usage(trace, times_ms, lambda op: users_line(origin_of(op)))
    return _usage(trace, times_ms, signature), by_line


def _usage(
    trace: Trace, times_ms: Iterable[tuple[Operation, float]], key_of: Callable[[Operation], _Key]
) -> dict[_Key, Usage]:
    grouped: dict[_Key, list[Usage]] = defaultdict(list)
    for op, ms in times_ms:
        if share := trace.step_weights[op.step]:
            grouped[key_of(op)].append(Usage(share, share * ms))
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


def _size(change: OperationChange | ModuleChange | LineChange) -> float:
    return -abs(change.change_ms)


def _lack(step: Prediction) -> tuple[bool, bool, bool]:
    """A sort key for lack of memory: none, growth, a peak near the limit, a peak above it."""
    return step.peak_overflows and not step.near_limit, step.peak_overflows, step.fills_up
