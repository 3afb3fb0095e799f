"""The figures that report.html's scripts draw."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from optracker.analysis import Assessment, Estimate, units
from optracker.analysis.breakdown import step_split_ms
from optracker.analysis.folding import Layer
from optracker.analysis.grouping import (
    SEVERAL,
    Branch,
    OperationGroup,
    condensed,
    group_operations,
    module_tree,
)
from optracker.analysis.verdict import host_need
from optracker.devices import find_device
from optracker.devices.machines import in_usual_machine
from optracker.report import source_lines, text, wording
from optracker.report.page_findings import PageFinding
from optracker.report.page_memory import Shared, layer_bytes, peak_data
from optracker.report.page_plan import PagePlan

MAX_BYTES = 1_500_000

_MOST_ROWS = 2000
_NAME_CELLS = 300
_NAMES = ("module", "name", "phase", "shapes")


def page_data(assessment: Assessment, plan: PagePlan, findings: Sequence[PageFinding]) -> str:
    """JSON that is safe inside a script element. Rows are merged until it is small enough."""
    groups = group_operations(assessment)
    branches = module_tree(groups)
    own = find_device(assessment.trace.facts.gpu or "") if assessment.measured else None
    steps = [each.prediction for each in assessment.estimates]
    held = [layer_bytes(step.memory, assessment.layers) for step in steps]
    peaks = Shared()
    gpus = [
        _gpu(each)
        | {"measured": in_usual_machine(step.device) == own, "peak": peak_data(step, peaks)}
        for each, step in zip(assessment.estimates, steps, strict=True)
    ]
    planned = [_gpu(row) | words for row, words in plan.rows]
    most = _MOST_ROWS
    while True:
        rows = condensed(groups, most)
        kinds = Shared()
        document = {
            "gpus": gpus,
            "peaks": list(peaks),
            "plan": planned,
            "operators": [_operator(row, findings, kinds) for row in rows],
            "kinds": list(kinds),
            "operatorsNote": _operators_note(assessment, len(groups), rows),
            "modules": _modules(branches[:most], held),
            "modulesNote": _modules_note(branches, most),
        }
        data = json.dumps(document, separators=(",", ":"), ensure_ascii=False)
        data = data.replace("<", "\\u003c")
        if len(data.encode()) <= MAX_BYTES or most < 16:
            return data
        most //= 2


def _name(name: str) -> str:
    return text.shortened(name, _NAME_CELLS)


def _rounded(values: list[float]) -> list[float]:
    return [float(f"{value:.4g}") for value in values]


def _gpu(estimate: Estimate) -> dict[str, Any]:
    step, run = estimate.prediction, estimate.with_length()
    ends_ms = (step.low_ms, step.run_time_ms, step.high_ms)
    return {
        "name": _name(estimate.name),
        "fits": step.fits,
        "tight": step.tight,
        "nearLimit": step.near_limit,
        "fullAtStep": step.out_of_memory_step if step.fills_up else None,
        "remarks": list(_remarks(estimate)),
        "stepMs": ends_ms,
        "range": units.span(step.low_ms, step.high_ms),
        "deviceMs": step.device_time_ms,
        "hours": list(map(run.hours_at, ends_ms)),
        "usd": None if run.cost_usd is None else list(map(run.cost_usd_at, ends_ms)),
        "timeAndCost": estimate.time_and_cost(),
        "split": step_split_ms(step),
        "memory": step.memory and list(step.memory.parts.values()),
        "capacityBytes": step.device.memory_gib * units.GIB,
        "hostNeed": host_need(step) if step.host_memory_bytes else None,
        "peakFlops": step.peak_tflops * 1e12,
        "peakBytes": step.device.bandwidth_gb_per_s * 1e9,
    }


def _remarks(estimate: Estimate) -> Iterator[str]:
    step = estimate.prediction
    if step.fed_step_ms < step.run_time_ms:
        yield (
            f"Without the wait for data and the host work that were measured, it takes "
            f"{units.figure(step.fed_step_ms)} ms."
        )
    if added_ms := estimate.validation_ms:
        yield (
            f"Validation takes {units.figure(step.validation_batch_ms or 0)} ms a batch, which is "
            f"{units.percent(added_ms / (added_ms + step.run_time_ms))} of the run."
        )


def _classes(layer: Layer | None) -> str:
    """The module's class, and then those of the modules around it."""
    kinds = []
    while layer is not None:
        kinds.append(layer.kind)
        layer = layer.parent
    return " ".join(dict.fromkeys(kinds))


def _operator(
    group: OperationGroup, findings: Sequence[PageFinding], kinds: Shared
) -> dict[str, Any]:
    key = group.key
    row: dict[str, Any] = {field: _name(getattr(key, field)) for field in _NAMES}
    lines = filter(None, map(source_lines.place, (key.source, key.caller)))
    row["source"] = _name(" from ".join(lines))
    row["kinds"] = kinds[_name(_classes(group.layer))]
    own = (key.module, key.name.removesuffix(" (recomputed)"), key.phase, key.source, key.caller)
    if ranks := [rank for rank, each in enumerate(findings, 1) if own in each.operators]:
        row["findings"] = ranks
    row |= {"calls": round(group.calls, 2), "ms": _rounded(group.run_time_ms)}
    if group.measured_ms is not None:
        row["measuredMs"] = _rounded([group.measured_ms])[0]
    if not group.modelled:
        row["unmodelled"] = True
    if {"intensity", "flops_per_s"} <= group.metrics and any(group.flops):
        row |= {"flops": _rounded(group.flops), "bytes": _rounded(group.moved_bytes)}
        if group.measured_ms and all(group.recorded_work):
            row["measuredWork"] = _rounded(group.recorded_work)
    return row


def _modules(branches: list[Branch], held: Sequence[Mapping[str, int]]) -> list[dict[str, Any]]:
    """`held` gives each GPU's bytes by folded module."""
    paths: dict[Branch | None, str] = {None: ""}
    for branch in branches:
        paths[branch] = ".".join(filter(None, [paths[branch.parent], branch.name]))
    positions = {branch: position for position, branch in enumerate(branches)}
    return [
        {
            "name": _name(branch.name or "(model)"),
            "kind": _name(branch.kind),
            "copies": branch.copies,
            "parent": branch.parent and positions[branch.parent],
            "forward": _rounded(branch.forward_ms),
            "backward": _rounded(branch.backward_ms),
            "total": _rounded(branch.total_ms),
            "bytes": [sizes.get(paths[branch], 0) for sizes in held] if any(held) else [],
        }
        for branch in branches
    ]


def _operators_note(assessment: Assessment, groups: int, rows: list[OperationGroup]) -> str:
    trace = assessment.trace
    note = (
        f"{units.counted(len(trace.operations), 'operation')} in "
        f"{units.counted(len(trace.records), 'step')} are grouped into "
        f"{units.counted(len(rows), 'row')} by folded module, name, shapes and line."
    )
    if trace.run_time_ms is not None:
        note = f"Measured times are those on {_name(wording.hardware(trace))}. {note}"
    if len(rows) == groups:
        return note
    merged = groups - sum(row.key.module != SEVERAL for row in rows)
    return f"{note} The {merged:,} cheapest groups are merged by name; operations.csv has them all."


def _modules_note(branches: list[Branch], most: int) -> str:
    if not any(branch.name == "" for branch in branches):
        return "The trace does not say which module ran each operation."
    note = "Layers that do the same work are folded into one row, which holds their sum."
    if len(branches) > most:
        note += f" The {len(branches) - most:,} cheapest modules are counted in their parents."
    return note
