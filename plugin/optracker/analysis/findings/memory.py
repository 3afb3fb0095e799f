"""Findings about what a step keeps in memory: growth, huge temporaries and activations."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from optracker.analysis import units
from optracker.analysis.findings.kernels.settings import can_run, liger_cure
from optracker.analysis.findings.lead import Job, Lead, finding
from optracker.analysis.labels import users_line
from optracker.prediction import Prediction
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Graph
from optracker.prediction.graph.blocks import blocks_of
from optracker.prediction.growth import amount
from optracker.prediction.passes.chunks import Region, in_chunks, line_of, regions_of
from optracker.trace import RunFacts
from optracker.trace.growth import Growth

_BEFORE_CHECKPOINTING = "fused_kernels"  # the what-if after which sizes and dtypes are the target's
_NOTABLE_PEAK_SHARE = 0.15
_RULING_PEAK_SHARE, _RULING_GPU_SHARE = 0.5, 0.3  # told even if the job fits
_FEWEST_CHUNKS, _CHUNK_GPU_SHARE = 8, 0.15
_MOST_LINES = 3


@finding
def growth(job: Job) -> Iterator[Lead]:
    step = job.step
    for each in sorted(step.kept, key=lambda each: -each.size_bytes)[:_MOST_LINES]:
        recorded = each.recorded
        if recorded.release == "window" and not step.gpu_overflows:  # A queue is meant to be kept.
            continue
        unnamed = "What this line keeps" if recorded.source else "The allocator's total"
        cause = f"{recorded.holder or unnamed} {each.rate}"
        if each.is_bounded:
            cause += f", up to {amount(each.held_bytes(step.run_steps))}"
        elif step.fills_up and each == step.leaks[0]:
            cause += f", so the GPU is full near step {step.out_of_memory_step:,}"
        cure = "Keep .item() or .detach().cpu(), not the tensor."
        yield Lead(
            "growth",
            f"{cause}.",
            cure if recorded.source else "Look for tensors that a list or a library keeps.",
            Fix(facts=(partial(_without_growth, recorded),)),
            recorded.source,
            is_fault=recorded.release == "never",
        )


def _without_growth(mended: Growth, facts: RunFacts) -> RunFacts:
    return replace(facts, growth=tuple(each for each in facts.growth or () if each != mended))


@finding
def huge_temporary(job: Job) -> Iterator[Lead]:
    step, memory = job.step, job.step.memory
    capacity_bytes, is_short = step.device.memory_gib * units.GIB, step.gpu_overflows or step.tight
    least_bytes = 0.0 if is_short else _RULING_GPU_SHARE * capacity_bytes
    if memory is None or memory.not_split_bytes or memory.activations_bytes < least_bytes:
        return
    peak_share = _NOTABLE_PEAK_SHARE if is_short else _RULING_PEAK_SHARE
    least_bytes = max(least_bytes, peak_share * memory.allocated_bytes)
    graph, by_line = job.graph_after(_BEFORE_CHECKPOINTING), defaultdict(list)
    for region in sorted(regions_of(graph), key=lambda region: -region.elements):
        by_line[line_of(graph, region)].append(region)
    for line, regions in by_line.items():
        ops = [graph.operations[graph.nodes[at].op] for each in regions for at in each.nodes]
        lines = tuple(filter(None, dict.fromkeys([line, *map(users_line, ops)])))
        if (held_bytes := _held_bytes(step, graph, regions, lines)) < least_bytes:
            continue
        chunks = _FEWEST_CHUNKS
        while held_bytes / chunks > _CHUNK_GPU_SHARE * capacity_bytes and chunks < 64:
            chunks *= 2
        fix = Fix(passes=(Pass(in_chunks, (chunks, (line,)), _BEFORE_CHECKPOINTING),))
        first = graph.nodes[min(regions[0].starts)]
        op, size = graph.operations[first.op], amount(held_bytes)
        if regions[0].loss is None:
            kind, work = "huge_temporary", "it and its reduction"
            cause = f"{op.name.removeprefix('aten::')} makes a huge tensor, which costs {size}."
        else:
            kind, work = "logits", "them and the loss"
            cause = f"The logits take {size} at the peak."
        under = ", each under torch.utils.checkpoint" if _learns(graph, regions[0]) else ""
        cure = f"Compute {work} in {chunks} chunks{under}."
        if kind == "logits" and under and (switch := liger_cure(job)):
            cure, fix = switch, Fix({"fused_kernels": True})
        yield Lead(kind, cause, cure, fix, line, op.module, lines, is_fault=not is_short)


def _held_bytes(
    step: Prediction, graph: Graph, regions: list[Region], lines: tuple[str, ...]
) -> int:
    """The regions' huge tensors and their gradients, as far as they are alive at the peak."""
    assert step.memory is not None
    sizes = {round(graph.values[value].elements) for each in regions for value in each.values}
    return sum(
        tensor.size_bytes * tensor.count
        for holder in step.memory.holders
        if holder.role == "activation" and holder.source in lines
        for tensor in holder.tensors
        if round(tensor.elements) in sizes
    )


def _learns(graph: Graph, region: Region) -> bool:
    forward_ids = {graph.nodes[at].forward_id for at in region.nodes}
    return any(node.stage == "backward" and node.forward_id in forward_ids for node in graph.nodes)


@finding
def checkpointing(job: Job) -> Iterator[Lead]:
    step, graph = job.step, job.graph
    if step.memory is None or not graph.has_dataflow or "backward" not in graph.stages:
        return
    switch = job.facts.names and job.facts.names.get("checkpointing")
    if step.options.checkpointing != "none":
        without = job.step_with(checkpointing="none") if step.fits else None
        if without and without.fits and not without.tight:
            cause = (
                "Activation checkpointing runs the forward pass twice, and the job fits without."
            )
            yield Lead(
                "needless_checkpointing", cause, "Switch it off.", Fix({"checkpointing": "none"})
            )
    elif (module := _idle_module(job)) is not None:
        drops = any(
            op.name == "aten::dropout" and op.inputs[1:2] != (0,) for op in graph.operations
        )
        yield Lead(
            "idle_checkpointing",
            f"Checkpointing is on and does nothing, since {module or 'the model'} is in eval mode.",
            f"Call .train() before training{', which also switches dropout on' if drops else ''}.",
            Fix({"checkpointing": "full"}),
            module=module,
            changes_arithmetic=drops,
            is_fault=True,
        )
    elif step.gpu_overflows and blocks_of(graph.parameters) and can_run(job, checkpointing="full"):
        cause = f"Activations take {amount(step.memory.activations_bytes)}, with no checkpointing."
        cure = (
            f"Call {switch}_enable()." if switch else "Run each block under torch.utils.checkpoint."
        )
        yield Lead("checkpointing", cause, cure, Fix({"checkpointing": "full"}))


def _idle_module(job: Job) -> str | None:
    """A module that backward passes through, and whose checkpointing eval mode has switched off."""
    graph = job.graph
    if job.step.options.checkpointing != "none" or "checkpointing" in job.what_if:
        return None
    trained = {graph.module_of(node) for node in graph.nodes if node.stage == "backward"}
    for module in job.facts.idle_checkpointed_modules or ():
        if any(not module or f"{each}.".startswith(f"{module}.") for each in trained):
            return module
    return None


@finding
def large_batch(job: Job) -> Iterator[Lead]:
    options, size = job.step.options, job.step.options.batch_size or 1
    if not job.step.gpu_overflows or job.keeps_batch or _idle_module(job) is not None:
        return
    if not job.graph.has_dataflow or "backward" not in job.graph.stages:
        return
    splits = [
        {"batch_size": size // parts, "accumulation": options.accumulation * parts}
        for parts in range(2, size + 1)
        if not size % parts
    ]
    at = bisect_left(splits, True, key=lambda split: not job.step_with(**split).gpu_overflows)
    if at < len(splits) and can_run(job, **(split := splits[at])):
        cure = "Use batches of {batch_size}, and accumulate the gradients of {accumulation}."
        cause = f"A batch of {size} {'may' if job.step.near_limit else 'does'} not fit."
        yield Lead("batch_size", cause, cure.format(**split), Fix(split))
