"""What a reader of a prediction should know about the measurements under it, or their absence."""

import math
from statistics import fmean

from optracker.errors import OpTrackerError, quoted
from optracker.prediction.anchor.origin import MOST_UNSEEN, has_kernels, has_shapes, unseen_shares
from optracker.prediction.anchor.scaling import Anchored
from optracker.prediction.options import Options
from optracker.trace import Step, Trace
from optracker.trace.caching import computed_once

_NOTABLE_SHARE = 0.01
_NOTABLE_STALL = 0.1
_NAME_IT = "with --gpu, or load_trace(path, gpu=...)"
_RECORD_SHAPES = "pass record_shapes=True to the profiler, or use OpTrackerCallback"


def unanchored_notes(trace: Trace, *, asked: bool) -> list[str]:
    """The notes of a prediction from shapes. Raises `OpTrackerError` if the trace has too few."""
    obstacle = _obstacle(trace)
    if not has_shapes(trace):
        raise OpTrackerError(
            f"The trace has no shapes, and {obstacle or 'it holds no GPU kernels'}. "
            f"To record shapes, {_RECORD_SHAPES}."
        )
    shares = unseen_shares(trace)
    unseen = sum(shares.values())
    left_out = (
        f"{unseen:.0%} of the measured kernel time has no shapes to predict it from, most of it in "
        f"{quoted(max(shares, key=shares.__getitem__, default=''))}"
    )
    if unseen > MOST_UNSEEN:
        raise OpTrackerError(f"{left_out}. It cannot be scaled either: {obstacle}.")
    notes = [f"The prediction is from shapes alone: {obstacle}."] if obstacle and asked else []
    if unseen >= _NOTABLE_SHARE:
        notes.append(f"{left_out}. It is left out, and the range is wider.")
    if blind := _foreach_without_tensors(trace):
        notes.append(
            f"The profiler's export dropped the tensors of {len(blind)} foreach operator(s), "
            "so their time is left out."
        )
    return notes


@computed_once
def _foreach_without_tensors(trace: Trace) -> set[str]:
    operations = (op for step in trace.records for op in step.operations)
    return {op.name for op in operations if "_foreach_" in op.name and not any(op.inputs[:1])}


def unanchored_spread(trace: Trace) -> float:
    """The range's extra width, as a logarithm, that reaches the measured kernels left out."""
    return -math.log(1 - min(sum(unseen_shares(trace).values()), MOST_UNSEEN))


def _obstacle(trace: Trace) -> str | None:
    facts = trace.facts
    if not trace.ran_on_gpu:
        hardware = facts.accelerator or "another accelerator"
        return f"kernel times from {hardware} are not scaled" if has_kernels(trace) else None
    if not has_kernels(trace):
        return "the profiler recorded no kernel times on its GPU"
    problem = "it does not say which GPU ran it"
    if facts.gpu:
        problem = f"its GPU, {quoted(facts.gpu)}, is not in the catalogue"
    return f"{problem} (name the nearest {_NAME_IT})"


def anchored_notes(trace: Trace, anchored: Anchored, options: Options) -> list[str]:
    notes = []
    origin, is_described = anchored.origin
    if is_described:
        notes.append(
            f"The trace's GPU, {quoted(trace.facts.gpu or 'unnamed')}, is not in the catalogue. It "
            f"is taken to be like {origin.catalogue_name} with its own {origin.sm_count} SMs, and "
            f"the range is wider. Name a closer one {_NAME_IT}."
        )
    elif not trace.facts.gpu:
        notes.append(
            f"The trace does not name its GPU. Its SMs and memory are those of {origin.name}."
        )
    if not has_shapes(trace):
        notes.append(
            "The trace has no shapes, so its measured kernels are scaled by their waves and the "
            f"range is wider. For a better prediction, {_RECORD_SHAPES}."
        )
        if not anchored.same_work:
            notes.append("Without shapes, a change of precision, TF32 or attention is not applied.")
    elif anchored.by_waves_ms and not anchored.is_repeat:
        notes.append(
            "Kernels without a cost rule are scaled from their measured times by their waves."
            + " Of the what-ifs, they follow only batch size and accumulation."
            * (not anchored.same_work)
        )
    if trace.facts.plain_step_ms is None:
        notes.append("Host times were measured under the profiler. A plain step's are shorter.")
    missing = fmean(sum(op.missing_kernels for op in step.operations) for step in trace.records)
    if missing:
        remedy = "are estimated" if anchored.filled_ms else "were shorter than the clock can tell"
        notes.append(f"{missing:,.0f} kernel(s) per step have no measured time, and {remedy}.")
    orphans_us = sum(k.duration_us for step in trace.records for k in step.orphan_kernels)
    if orphans_us:
        own_us = sum(
            k.duration_us for s in trace.records for op in s.operations for k in op.kernels
        )
        share = orphans_us / (orphans_us + own_us)
        notes.append(
            f"Kernels that were launched outside the tracked steps, {share:.0%} "
            "of the file's kernel time, are left out, as is the wait for them. So the measured "
            "step can differ from a steady one."
        )
    elif (stalled_ms := _first_stall_ms(trace.records[0])) > _NOTABLE_STALL * (
        trace.run_time_ms or math.inf
    ):
        notes.append(
            f"The first kernel started {stalled_ms:.3g} ms after its launch, as if behind work "
            "from before the profile. The measured step holds that wait, and this one does not."
        )
    if anchored.collectives_ms:
        notes.append(
            f"The step holds {anchored.collectives_ms:.3g} ms of collectives, kept as measured."
            + (
                " Set gpus to model them for this GPU."
                if options.gpus == 1 and has_shapes(trace)
                else ""
            )
        )
    return notes


def _first_stall_ms(step: Step) -> float:
    first = next((kernel for op in step.operations for kernel in op.kernels), None)
    return (
        0.0
        if first is None or first.launch_us is None
        else (first.start_us - first.launch_us) / 1e3
    )
