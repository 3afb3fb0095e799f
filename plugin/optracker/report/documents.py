"""What `--json` prints. Null means unknown."""

import json
from typing import Any

from optracker.analysis import Assessment, Estimate
from optracker.analysis.breakdown import step_split_ms
from optracker.analysis.findings import Finding
from optracker.report import measurements, wording
from optracker.report.figures import figures_of

_MEASURED_FACTS = (
    "data_wait_ms",
    "loader_ms",
    "loader_slowest_ms",
    "batches_seen",
    "peak_allocated_bytes",
)
_MEASURED_RECORDS = ("step_parts", "occasional_costs", "ranks")
_HOLDERS = 20


def assessment_json(assessment: Assessment) -> str:
    trace, on_gpu, best = assessment.trace, assessment.measured, assessment.best
    return _dumps(
        {
            "measured": {
                "hardware": trace.facts.gpu or trace.facts.hardware,
                "run_time_ms": trace.run_time_ms,
                "busy_ms": on_gpu and on_gpu.busy_ms,
                "idle_ms": on_gpu and on_gpu.idle_ms,
                **{name: getattr(trace.facts, name) for name in _MEASURED_FACTS},
                **{name: _records(getattr(trace.facts, name)) for name in _MEASURED_RECORDS},
            },
            "predictions": [
                figures_of(estimate) | _details(estimate) for estimate in assessment.estimates
            ],
            "findings": list(map(finding_record, assessment.findings)),
            "holders": _holders(assessment.headline),
            "unsupported": dict(assessment.unsupported),
            "self_check_error": measurements.self_check_error(assessment),
            "verdict": assessment.verdict,
            "recommended": best and best.prediction.device.name,
            "recommendation": assessment.recommendation,
            "notes": assessment.notes,
        }
    )


def _dumps(document: dict[str, Any]) -> str:
    return json.dumps(document, indent=2)


def _records(value: Any) -> Any:
    """JSON would write a named tuple as a list."""
    if hasattr(value, "_asdict"):
        return {name: _records(field) for name, field in value._asdict().items()}
    return list(map(_records, value)) if isinstance(value, tuple) else value


def finding_record(finding: Finding) -> dict[str, Any]:
    fields = "kind", "message", "source", "module", "saved_ms", "saved_bytes", "changes_arithmetic"
    record = {name: getattr(finding, name) for name in fields}
    return record | {"saved_usd": finding.saving.usd, "makes_fit": finding.saving.makes_fit}


def _holders(estimate: Estimate) -> list[dict[str, Any]] | None:
    memory, fields = estimate.prediction.memory, ("size_bytes", "role", "module", "source")
    if memory is None:
        return None
    return [{name: getattr(each, name) for name in fields} for each in memory.holders[:_HOLDERS]]


def _details(estimate: Estimate) -> dict[str, Any]:
    step = estimate.prediction
    return {
        "what_ifs": wording.predicted_what_ifs(step),
        "data_wait_ms": step.data_wait_ms,
        "host_work_ms": step.host_work_ms,
        "occasional_ms_per_step": estimate.occasional_ms,
        "device_time_ms": step.device_time_ms,
        "host_time_ms": step.host_time_ms,
        "split_ms": step_split_ms(step),
        "unmodelled_ms": dict(step.unmodelled_ms),
        "memory": step.memory and step.memory.parts,
        "anchored": step.anchored,
        "notes": list(step.notes),
    }
