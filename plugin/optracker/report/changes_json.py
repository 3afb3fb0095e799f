"""What `compare --json` prints. Null means unknown."""

import json
from collections.abc import Sequence
from typing import Any

from optracker.analysis.comparison import Comparison, ModuleChange, Side

_FINDING = ("kind", "message", "source", "module", "saved_ms", "saved_bytes", "changes_arithmetic")


def comparison_json(comparison: Comparison, regressions: Sequence[str]) -> str:
    step, memory_change = comparison.after.prediction, comparison.memory_change
    return json.dumps(
        {
            "basis": "measured" if step is None else "predicted",
            "device": step and step.device.name,
            "before": _side(comparison.before),
            "after": _side(comparison.after),
            "change_percent": comparison.change * 100,
            "memory_change_percent": memory_change and memory_change * 100,
            "stops_fitting": comparison.stops_fitting,
            "regression": bool(regressions),
            "lines": [line._asdict() | {"status": line.status} for line in comparison.lines],
            "new_findings": [
                {name: getattr(finding, name) for name in _FINDING}
                for finding in comparison.new_findings
            ],
            "added_modules": comparison.added_modules,
            "removed_modules": comparison.removed_modules,
            "modules": list(map(_module, comparison.modules)),
            "outside_modules": list(map(_module, comparison.outside)),
        },
        indent=2,
    )


def _side(side: Side) -> dict[str, Any]:
    figures = ("low_ms", "high_ms", "device_time_ms", "peak_memory_bytes", "fits", "near_limit")
    memory = side.prediction and side.prediction.memory
    return {
        "run_time_ms": side.step_ms,
        "with_loader_ms": side.loaded_step_ms,
        **{name: side.prediction and getattr(side.prediction, name) for name in figures},
        "growth_bytes": memory and memory.growth_bytes,
    }


def _module(change: ModuleChange) -> dict[str, Any]:
    return {
        "module": change.label,
        "status": change.status,
        "before_ms": change.before_ms,
        "after_ms": change.after_ms,
        "operations": [
            {
                "name": op.key.name,
                "phase": op.key.phase,
                "shapes": op.key.shapes,
                "status": op.status,
                "before_calls": op.before.calls,
                "after_calls": op.after.calls,
                "before_ms": op.before.run_time_ms,
                "after_ms": op.after.run_time_ms,
            }
            for op in change.operations
        ],
    }
