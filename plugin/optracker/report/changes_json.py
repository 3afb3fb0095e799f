"""What `compare --json` prints. Null means unknown."""

import json
from typing import Any

from optracker.analysis.comparison import Comparison, ModuleChange, Side


def comparison_json(comparison: Comparison, regression: bool) -> str:
    step = comparison.after.prediction
    return json.dumps(
        {
            "basis": "measured" if step is None else "predicted",
            "device": step and step.device.name,
            "before": _side(comparison.before),
            "after": _side(comparison.after),
            "change_percent": comparison.change * 100,
            "regression": regression,
            "added_modules": comparison.added_modules,
            "removed_modules": comparison.removed_modules,
            "modules": list(map(_module, comparison.modules)),
            "outside_modules": list(map(_module, comparison.outside)),
        },
        indent=2,
    )


def _side(side: Side) -> dict[str, Any]:
    figures = ("low_ms", "high_ms", "device_time_ms", "peak_memory_bytes", "fits")
    return {"run_time_ms": side.step_ms, "with_loader_ms": side.loaded_step_ms} | {
        name: side.prediction and getattr(side.prediction, name) for name in figures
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
