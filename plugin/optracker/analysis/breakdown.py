"""Splits a predicted step's time into its parts. All times are per step."""

from collections import Counter
from collections.abc import Callable, Mapping

from optracker.analysis.folding import Layer
from optracker.analysis.labels import module_label, owner
from optracker.prediction import Prediction
from optracker.prediction.operations import BLACKLISTED, COMMUNICATION, outside_owner
from optracker.trace import Operation, Trace

PHASES = ("forward", "backward", "optimizer", "other")


def step_split_ms(step: Prediction) -> dict[str, float]:
    """The parts that add up to the step.

    Data, host work, communication and offload count only where no kernel hides them. "host" is the
    rest of the time in which the GPU has nothing to do.
    """
    loaded_ms = step.run_time_without_ms("host_work") if step.host_work_ms else step.run_time_ms
    split = {
        "data": max(loaded_ms - step.fed_step_ms, 0.0),
        "host_work": max(step.run_time_ms - loaded_ms, 0.0),
        **_computing_ms(step),
        "communication": step.exposed_communication_ms,
        "offload": step.exposed_offload_ms,
    }
    total_ms = sum(split.values())
    # Kernels on several streams overlap, so that their sum can exceed the step.
    scale = min(step.run_time_ms / total_ms, 1.0) if total_ms else 1.0
    split = {part: ms * scale for part, ms in split.items()}
    return {**split, "host": max(step.run_time_ms - total_ms, 0.0)}


def _computing_ms(step: Prediction) -> dict[str, float]:
    """Device time by phase, less the collectives that an anchored prediction kept as measured."""
    phase_ms = {phase: step.phase_ms.get(phase, 0.0) for phase in PHASES}
    if step.anchored and step.communication_ms:
        steps = len({op.step for op in step.operations})
        for op in step.operations:
            if outside_owner(op.recorded) == COMMUNICATION:
                phase_ms[op.phase] = max(phase_ms[op.phase] - op.run_time_ms / steps, 0.0)
    return phase_ms


def layer_label(op: Operation, layers: Mapping[str, Layer]) -> str:
    if op.call.name == BLACKLISTED:
        return BLACKLISTED
    if outside := outside_owner(op):
        return outside
    module = owner(op)
    return module_label(None if module is None else layers[module].path, op.phase)


def costliest(
    step: Prediction, trace: Trace, label: Callable[[Operation], str]
) -> list[tuple[str, float]]:
    """Predicted device time by label, largest first."""
    totals_ms: Counter[str] = Counter()
    for op in step.operations:
        totals_ms[label(op.recorded)] += op.run_time_ms * trace.step_weights[op.step]  # type: ignore[assignment]
    return [(name, ms) for name, ms in totals_ms.most_common() if ms]
