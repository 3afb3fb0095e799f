"""The sentences that the terminal, Markdown, SVG and HTML reports share."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from optracker.analysis import Assessment, Estimate, Finding, units
from optracker.analysis.verdict import host_need
from optracker.errors import forgiving
from optracker.prediction import Prediction
from optracker.prediction.features import FEATURES
from optracker.report.figures import UNSUPPORTED, cells_of
from optracker.report.prices import price_note
from optracker.trace import Trace
from optracker.what_ifs import WHAT_IFS

MOST_FINDINGS = 10


def gpu_cells(estimate: Estimate) -> dict[str, str]:
    """A row's figures are those of all its GPUs, so its name has their count."""
    return cells_of(estimate) | {"GPU": estimate.name}


def gpu_rows(assessment: Assessment) -> list[dict[str, str]]:
    unsupported = ({"GPU": name, "bound by": UNSUPPORTED} for name in assessment.unsupported)
    return [*map(gpu_cells, assessment.estimates), *unsupported]


def no_findings(assessment: Assessment) -> str:
    return f"Found nothing to fix that would gain much on {assessment.headline.name}."


def joint_gain(assessment: Assessment, findings: Sequence[Finding]) -> str | None:
    """What several fixes gain at once, which is not the sum of their gains."""
    saving = None
    with forgiving("The findings were not priced together"):
        saving = assessment.diagnosis.together(findings) if len(findings) > 1 else None
    these = "Both" if len(findings) == 2 else f"All {len(findings)}"
    return f"{these} together: {saving}." if saving and str(saving) else None


def subject(trace: Trace) -> str:
    """Such as "GPT, batch 8, 412 operations per step"."""
    facts = trace.facts
    parts = [facts.model or {"imported": "Imported trace"}.get(facts.origin, "Trace")]
    if facts.batch_size:
        cycle = f" x {facts.accumulation}" if (facts.accumulation or 1) > 1 else ""
        parts.append(f"batch {facts.batch_size}{cycle}")
    per_step = round(sum(trace.step_weights[op.step] for op in trace.operations))
    return ", ".join([*parts, f"{units.counted(per_step, 'operation')} per step"])


def hardware(trace: Trace) -> str:
    facts = trace.facts
    if facts.gpu or facts.hardware != "other":
        return facts.gpu or ("the CPU" if facts.hardware == "cpu" else "a GPU")
    return f"the {facts.accelerator.upper()} device" if facts.accelerator else "another device"


def predicted_what_ifs(step: Prediction) -> dict[str, Any]:
    """The value of each what-if in this prediction, as a user would give it."""
    options = step.options
    version = options.torch_version and ".".join(map(str, options.torch_version))
    values = {name: getattr(options, name) for name in WHAT_IFS}
    return values | {"tf32": options.matmul_tf32, "torch_version": version}


def scenario(step: Prediction) -> str:
    """The what-ifs, such as "bf16-mixed, compiled, 8 GPUs with DDP"."""
    return ", ".join(filter(None, (FEATURES[name].phrase(step.options) for name in WHAT_IFS)))


def run_scope(estimates: Sequence[Estimate], steps: int | None = None) -> str:
    """What the time and cost of a run cover. `steps` is by default that of the first estimate."""
    first = estimates[0]
    length = units.counted(steps or first.with_length().steps or 0, "step")
    if first.steps is None:
        length += " as an example (set total_steps)"
    facts, run = first.trace.facts, first.with_length()
    per_step_ms = {
        "validation": first.validation_ms or 0.0,
        "what comes now and then": first.occasional_ms + first.once_ms / (run.steps or 1),
    }
    total_ms = sum(per_step_ms.values()) + first.prediction.run_time_ms
    counted = [
        f"{name} ({units.percent(ms / total_ms)} of it on {first.name})"
        for name, ms in per_step_ms.items()
        if ms
    ]
    seen = [cost.kind for cost in facts.occasional_costs or ()]
    seen += [part.kind for part in facts.step_parts or ()]
    missing = [] if first.validation_ms else ["validation"]
    if first.validation_ms and facts.step_parts is None:
        missing.append("validation's loader")
    if "checkpoint" not in seen:
        missing.append("checkpoints")
    scope = f"without {units.listed([*missing, 'start-up'])}"
    if counted:
        scope = f"with {units.listed(counted)}, {scope}"
    return f"Run: {length}, {scope}. {price_note(estimates)}".rstrip()


def full_hosts(steps: Iterable[Prediction]) -> str:
    """Why a step that may fit on the GPU does not fit on its instance."""
    needs = [f"{host_need(s)}, on {s.device.name}" for s in steps if s.host_overflows]
    return f"Offload needs {'; '.join(needs)}." if needs else ""


def throughput(estimate: Estimate) -> str | None:
    cells, memory = cells_of(estimate), estimate.prediction.memory
    figures = [f"{cells['samples/s']} samples/s"] if estimate.samples_per_s else []
    figures += [f"{units.figure(estimate.tokens_per_s)} tokens/s"] if estimate.tokens_per_s else []
    figures += [f"{cells['MFU']} model FLOPs utilisation"] if estimate.mfu else []
    if memory is not None:
        allocated, reserved = units.gib(memory.allocated_bytes), units.gib(memory.reserved_bytes)
        figures.append(f"{allocated} GiB allocated and {reserved} reserved")
    return f"{estimate.name}: {', '.join(figures)}." if figures else None


def target_notes(assessment: Assessment) -> list[str]:
    """The notes that only some GPUs' predictions have, each said once."""
    shared = assessment.headline.prediction.notes
    gpus_by_note: dict[str, list[str]] = defaultdict(list)
    for name, step in assessment.predictions.items():
        for note in step.notes:
            if note not in shared:
                gpus_by_note[note].append(name)
    return [
        note if note.startswith(gpus[0]) else f"{units.listed(gpus)}: {note}"
        for note, gpus in gpus_by_note.items()
    ]


def caveats(assessment: Assessment) -> list[str]:
    return [*assessment.unsupported.values(), *assessment.notes, *target_notes(assessment)]
