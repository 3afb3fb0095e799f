"""Findings about the loader and its batches."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from optracker.analysis import units
from optracker.analysis.findings.host import without
from optracker.analysis.findings.lead import SIZED, Job, Lead, finding
from optracker.costs import count
from optracker.costs.work import Attention
from optracker.prediction.data import uploaded
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.graph import Action, Draft, Graph
from optracker.prediction.graph.axes import name_axes
from optracker.prediction.options import Options
from optracker.prediction.passes.batch_size import change_batch_size
from optracker.prediction.passes.resizing import resized
from optracker.prediction.resolving import recorded_options
from optracker.trace import Call, RunFacts, TensorSpec

_LEAST_LOADING_MS = 2.0  # Handing a batch over from a worker can take half of that.
_HANDOVER_MS = 0.3
_USUAL_VCPUS = 8  # for each GPU
_IMAGE_CHANNELS = (1, 3)
_NOTABLE_PADDING = 0.2
_PADS = re.compile(r"""padding\s*=\s*["']max_length|pad_to_max_length|\bpad\(""")
_GROUPED_SLACK = 1.1  # Batches of similar lengths still have a little padding.


@finding
def few_workers(job: Job) -> Iterator[Lead]:
    facts, step = job.facts, job.step
    workers = facts.loader_workers or 0
    work_ms = (facts.loader_ms or 0.0) * workers if workers else facts.data_wait_ms or 0.0
    if facts.origin == "imported" and facts.loader_ms:  # Its workers' number is not recorded.
        cause = "The step waits for the loader's workers."
        yield Lead("few_workers", cause, "Raise num_workers.", Fix({"data_wait_ms": 0.0}))
        return
    vcpus = (step.device.vcpus or 0) // step.options.gpus_per_node or _USUAL_VCPUS
    step_work_ms = work_ms * _samples(step.options) / _samples(recorded_options(job.trace))
    needed = math.ceil(step_work_ms / (step.fed_step_ms or math.inf)) + 1
    if step_work_ms >= _LEAST_LOADING_MS and (wanted := min(needed, vcpus)) > workers:
        where = f"with {units.counted(workers, 'worker')}" if workers else "in the training process"
        each_ms = step_work_ms / (workers or 1)
        cause = f"The loader needs {units.figure(each_ms, 2)} ms a step {where}."
        fix = Fix(facts=(partial(_with_workers, wanted, work_ms),))
        yield Lead("few_workers", cause, f"Set num_workers={wanted}.", fix, _loader_line(job))


@finding
def worker_restarts(job: Job) -> Iterator[Lead]:
    for cost in job.facts.occasional_costs or ():
        fix, took = Fix(facts=(partial(without, cost),)), f"{units.figure(cost.time_ms, 2)} ms"
        if cost.kind == "epoch" and cost.every_steps and job.facts.loader_workers:
            cause = f"The loader's workers take {took} to start in each epoch."
            yield Lead("worker_restarts", cause, "Set persistent_workers=True.", fix)
        elif cost.kind == "validation" and cost.every_steps:
            cure = "Give it workers, with persistent_workers=True."
            yield Lead(
                "slow_validation_loader", f"Each validation waits {took} for data.", cure, fix
            )


@finding
def unpinned_batch(job: Job) -> Iterator[Lead]:
    if job.facts.loader_pins_memory is False:
        cause = "The batch is copied to the GPU from pageable memory."
        fix = Fix(passes=(Pass(_pinned),))
        yield Lead("unpinned_batch", cause, "Set pin_memory=True.", fix, _loader_line(job))


@finding
def oversized_batch(job: Job) -> Iterator[Lead]:
    graph = job.graph_after()
    specs = (_batch_tensor(graph, at) for at in uploaded(graph))
    wide = [spec for spec in specs if spec and _narrow_dtype(spec)]
    if spec := max(wide, key=lambda each: each.size_bytes, default=None):
        cause = (
            f"The batch's {'x'.join(map(str, spec.shape))} tensor goes to the GPU as {spec.dtype}."
        )
        cure = "Cast it to float32 in the loader."
        if _narrow_dtype(spec) == "uint8":
            cure = "If these are 8-bit images, send uint8 and normalize on the GPU."
        fix = Fix(passes=(Pass(_narrowed, after=SIZED),))
        yield Lead("oversized_batch", cause, cure, fix, _loader_line(job))


@finding
def padding(job: Job) -> Iterator[Lead]:
    tokens, trimmed = job.facts.token_share, job.facts.trimmed_share
    if not tokens or not trimmed:
        return
    cause, kept = f"{units.percent(1 - tokens)} of the batch is padding.", trimmed
    cure = "Pad each batch only to its longest sample."
    if trimmed > 1 - _NOTABLE_PADDING:
        cure, kept = "Batch samples of similar length, or pack them.", tokens * _GROUPED_SLACK
    if kept <= 1 - _NOTABLE_PADDING and job.graph.has_dataflow:
        fix = Fix(passes=(Pass(name_axes, after="quantize"), Pass(_shortened, (kept,), SIZED)))
        line = job.line_with(_PADS) if kept == trimmed else None
        yield Lead("padding", cause, cure, fix, line or _loader_line(job))


def _loader_line(job: Job) -> str | None:
    return (job.facts.sites or {}).get("loader")


def _samples(options: Options) -> int:
    return (options.batch_size or 1) * options.accumulation


def _with_workers(workers: int, work_ms: float, facts: RunFacts) -> RunFacts:
    wait_ms = facts.data_wait_ms if facts.loader_workers else _HANDOVER_MS
    each_ms = work_ms / workers
    return replace(
        facts,
        loader_workers=workers,
        loader_ms=each_ms,
        loader_slowest_ms=each_ms,
        data_wait_ms=wait_ms,
    )


def _pinned(graph: Graph) -> Graph:
    return replace(graph, facts=replace(graph.facts, loader_pins_memory=True))


def _batch_tensor(graph: Graph, at: int) -> TensorSpec | None:
    inputs = graph.operations[graph.nodes[at].op].inputs
    specs = [each for each in inputs if isinstance(each, TensorSpec)]
    return specs[0] if specs else None


def _narrow_dtype(spec: TensorSpec) -> str | None:
    is_image = len(spec.shape) in (4, 5) and any(n in _IMAGE_CHANNELS for n in spec.shape[1:3])
    if is_image and spec.dtype in ("float32", "float64"):
        return "uint8"
    return "float32" if spec.dtype == "float64" else None


def _narrowed(graph: Graph) -> Graph:
    """Each copy shrinks, and a kernel on the GPU widens the tensor again."""
    draft = Draft(graph)
    for at in uploaded(graph):
        node, spec = graph.nodes[at], _batch_tensor(graph, at)
        if spec and (dtype := _narrow_dtype(spec)):
            narrow = spec._replace(dtype=dtype, device="cuda")
            ratio = narrow.size_bytes / spec.size_bytes
            works = (resized(w, ratio) if w.kind == "transfer" else w for w in node.action.works)
            draft.nodes[at] = node.doing(replace(node.action, works=tuple(works)))
            if dtype == "uint8":
                widening = Call("aten::copy_", (narrow._replace(dtype="float32"), narrow))
                draft.after[at].append(node.beside(Action(widening, count(widening), "operator")))
    return draft.finish()


def _shortened(graph: Graph, ratio: float) -> Graph:
    """All that grows with the batch shrinks with its length, and attention with the square."""
    draft = Draft(graph := change_batch_size(graph, ratio))
    for at, node in enumerate(graph.nodes):
        if any(isinstance(work.shape, Attention) for work in node.action.works):
            works = (
                resized(w, ratio) if isinstance(w.shape, Attention) else w
                for w in node.action.works
            )
            draft.nodes[at] = node.doing(replace(node.action, works=tuple(works)))
    return draft.finish()
