"""Turns a recorded step into its graph under some options."""

from collections.abc import Hashable

from optracker.devices import Device
from optracker.prediction.feature import Rewrite
from optracker.prediction.features import FEATURES
from optracker.prediction.graph import Graph
from optracker.prediction.graph.build import build_graph
from optracker.prediction.graph.fold import fold_blocks
from optracker.prediction.libraries import Libraries, libraries_of
from optracker.prediction.options import Options
from optracker.prediction.passes.parallel.stages import PipelinedRewrite
from optracker.prediction.resolving import recorded_options
from optracker.trace import Step, Trace
from optracker.trace.caching import computed_once


def graph_of(
    trace: Trace, number: int, options: Options, libraries: Libraries, last: str | None = None
) -> Graph:
    """The graph of the step at `number` in the trace's records, or after them in its validation.

    Args:
        last: The what-if after whose passes to stop.
    """
    step = rewrite_of(trace, number, options, libraries)
    run_features(step, last=last)
    return step.graph


def rewrite_of(trace: Trace, number: int, options: Options, libraries: Libraries) -> Rewrite:
    """The step without the work of the recorded what-ifs, ready for the passes."""
    kind = PipelinedRewrite if options.pipeline_parallel > 1 else Rewrite
    step = kind(trace, options, recorded_options(trace), libraries, folded_graphs(trace)[number])
    for feature in FEATURES.values():
        feature.undo(step)
    return step


def run_features(step: Rewrite, after: str | None = None, last: str | None = None) -> None:
    """Run the passes of the what-ifs that follow `after`, up to those of `last`.

    A fix's passes follow those of their what-if, so they belong to the next such call.
    """
    names = list(FEATURES)
    previous = after
    for name in names[names.index(after) + 1 if after else 0 :]:
        _run_fixes(step, previous)
        FEATURES[name].apply(step)
        if name == last:
            return
        previous = name
    _run_fixes(step, previous)


def _run_fixes(step: Rewrite, what_if: str | None) -> None:
    for function, arguments, after in step.options.passes:
        if after == what_if:
            step.apply(function, *arguments)


def graph_after(trace: Trace, number: int, options: Options, device: Device, last: str) -> Graph:
    return graph_of(trace, number, options, libraries_of(trace, device, options), last)


@computed_once
def folded_graphs(trace: Trace) -> list[Graph]:
    """The graph of each step as it was recorded. Steps that did the same work share one."""
    steps = (*trace.records, *trace.validation)
    works = [_work_of(step) for step in steps] if len(steps) > 1 else [None]
    graphs: dict[Hashable, Graph] = {}
    for work, step in zip(works, steps, strict=True):
        if work not in graphs:
            graphs[work] = fold_blocks(build_graph(trace, step))
    return [graphs[work] for work in works]


def _work_of(step: Step) -> Hashable:
    """A trace holds each distinct call once, so its identity tells it from the others."""
    return (
        tuple(
            [(id(op.call), op.phase, op.module, op.autocast, op.reads) for op in step.operations]
        ),
        tuple([(each.size_bytes, each.role, each.freed_us is None) for each in step.storages]),
    )
