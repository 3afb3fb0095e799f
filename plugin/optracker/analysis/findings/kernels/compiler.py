"""The finding of a step that torch.compile would speed up, with CUDA graphs or without."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from optracker.analysis.findings.kernels.settings import can_run, waits_for_launches
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.devices.builtin import traits_of
from optracker.prediction.anchor.origin import has_shapes
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Action, Graph
from optracker.prediction.passes.compiler.compile import (
    compiled_scope,
    compiles_by_block,
    graph_break,
    shapes_vary,
)
from optracker.prediction.passes.parallel.layout import recorded_shards
from optracker.prediction.resolving import recorded_options
from optracker.trace.timings import OccasionalCost, StepPart

_LAUNCHES = "The GPU waits for the host to launch its kernels."
_GRAPHS = 'Use torch.compile(model, mode="reduce-overhead"), which adds CUDA graphs.'
_WHOLE = "Use torch.compile(model)."
_EACH = "Use torch.compile on each model, and on methods such as encode that you call."


@finding
def uncompiled(job: Job) -> Iterator[Lead]:
    options, is_host_bound = job.step.options, waits_for_launches(job)
    if options.compile == "reduce-overhead" or not _would_compile(job):
        return
    has_dataflow = job.graph.has_dataflow and not job.facts.coarse_dataflow

    def lead(cause: str, cure: str, how: bool | str) -> Lead:
        launches = Pass(_with_dispatch, ("graphed" if how == "reduce-overhead" else "compiled",))
        fix = Fix({"compile": how}) if has_dataflow else Fix(passes=(launches,))
        return Lead("compile", cause, cure, fix, rivalry="compile")

    how: bool | str = "blocks" if compiles_by_block(job.trace, options) else True
    if not options.compile and (has_dataflow or is_host_bound) and can_run(job, compile=how):
        cause = _LAUNCHES if is_host_bound else "The kernels between the products are not fused."
        whole = _EACH if "+" in (job.facts.model or "") else _WHOLE
        yield lead(cause, whole if how is True else "Use torch.compile on each block.", how)
    if is_host_bound and _can_be_captured(job):
        yield lead(_LAUNCHES, _GRAPHS, "reduce-overhead")


def _would_compile(job: Job) -> bool:
    options, facts = job.step.options, job.facts
    costs: list[OccasionalCost | StepPart] = [*(facts.occasional_costs or ())]
    costs += facts.step_parts or ()
    # A recompilation has a name. A job that compiled, and now runs eagerly, has given up.
    compilations = [cost for cost in costs if cost.kind == "compile"]
    has_failed = any(cost.name or not options.compile for cost in compilations)
    has_failed |= any(note.startswith("torch.compile recompiled") for note in job.trace.notes)
    is_supported = traits_of(job.step.device).compiles and options.has_torch(2, 0)
    return is_supported and not (has_failed or options.quantize or _differentiates_twice(job.graph))


def _differentiates_twice(graph: Graph) -> bool:
    """A compiled graph has no double backward, which a gradient penalty needs."""
    ops = graph.operations
    origins = (ops[op.forward] for op in ops if op.phase == "backward" and op.forward is not None)
    return any(op.phase == "backward" and not op.recomputed for op in origins) or any(
        "BackwardBackward" in op.name for op in ops
    )


def _can_be_captured(job: Job) -> bool:
    trace, graph = job.trace, job.graph_after("checkpointing")
    scope = compiled_scope(graph, not recorded_options(trace).compile)
    if not graph.has_dataflow:
        scope = {node.forward_id for node in graph.nodes if node.stage == "forward"}
        if any(timed.task.syncs and op.phase == "forward" for op, timed in job.operations):
            return False
    # A replay overwrites the outputs of the one before, which such jobs still need.
    keeps_outputs = len(job.facts.optimizers) > 1 or bool(job.facts.growth)
    keeps_outputs |= _carries_state(graph)
    return (
        not (keeps_outputs or shapes_vary(trace) or graph_break(graph, scope))
        and has_shapes(trace)
        and recorded_shards(trace) == 1
        and job.facts.graphed_reserved_bytes is None
        and can_run(job, compile="reduce-overhead")
    )


def _carries_state(graph: Graph) -> bool:
    """Whether the model seems to read what it made in the step before, as a hidden state."""
    forward = [
        node
        for node in graph.nodes
        if node.stage == "forward" and graph.module_of(node) is not None
    ]
    made = (graph.values[value] for node in forward for value in node.writes)
    left = {(value.size_bytes, value.dtype) for value in made if value.after}
    read = (graph.values[value] for node in forward for value in node.reads)
    older = (each for each in read if each.before and each.role in ("input", "activation"))
    return any((each.size_bytes, each.dtype) in left for each in older if each.size_bytes > 8)


def _with_dispatch(graph: Graph, dispatch: str) -> Graph:
    """Without dataflow, fusion cannot be followed. Only the launches get cheaper."""

    @cache
    def launched(action: Action) -> Action:
        return replace(action, dispatch=dispatch)

    inside = ("forward", "rerun", "backward")
    nodes = [n.doing(launched(n.action)) if n.stage in inside else n for n in graph.nodes]
    return replace(graph, nodes=nodes)
