"""torch.compile: all between two products fuses, backward keeps less, and the host does less."""

from dataclasses import replace
from functools import cache
from typing import Any

from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN, Feature, Move, Rewrite
from optracker.prediction.graph import AUTOCAST, Draft, Graph, Node
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.options import Options
from optracker.prediction.passes.compiler.compiled import ran_compiled, was_compiled
from optracker.prediction.passes.compiler.fusion import REDUCING, SAME_SIZE, fuse, is_fusible
from optracker.prediction.result import Prediction
from optracker.trace import Trace
from optracker.what_ifs import WhatIfs

_MAX_RECOMPUTED = 8  # kernels in a row


class Compile(Feature):
    name = "compile"
    needs = "dataflow"
    reorders = True
    moves = (
        Move(False, "no compile"),
        Move(True, "compile", "common"),
        Move("reduce-overhead", "compile with CUDA graphs", "thorough", effort=2),
    )

    def check_device(self, asked: WhatIfs, device: Device) -> None:
        if asked.compile and not traits_of(device).compiles:
            raise OpTrackerError(
                f"{device.name} is too old for torch.compile. Set compile=false for it."
            )

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        if not options.compile and ran_compiled(trace):
            raise OpTrackerError(
                f"The step ran compiled, which hides its operators. {TRACK_AGAIN}, uncompiled."
            )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        is_wrapped = any(op.compiled for step in trace.records for op in step.operations)
        return {self.name: is_wrapped or ran_compiled(trace)}

    def apply(self, step: Rewrite) -> None:
        if step.options.compile:
            dispatch = "graphed" if step.options.compile == "reduce-overhead" else "compiled"
            step.apply(compile_model, dispatch, not step.recorded.compile)
            if step.trains and not step.options.has_torch(2, 4):
                step.apply(doubt_early_inductor)

    def phrase(self, options: Options) -> str | None:
        if not options.compile:
            return None
        return "compiled" if options.compile is True else "compiled with CUDA graphs"

    def code(self, value: bool | str) -> str | None:
        return None if value else "# Remove torch.compile."

    def advice(self, move: Move, step: Prediction) -> str | None:
        options = step.options
        can_be_graphed = options.accumulation == 1 and not options.is_sharded
        if step.bound_by == "host" and can_be_graphed:
            is_graphed = move.value == "reduce-overhead"
            return "torch.compile with CUDA graphs (reduce-overhead)" if is_graphed else None
        return "torch.compile" if move.value is True and not options.compile else None


def compile_model(graph: Graph, dispatch: str, whole: bool) -> Graph:
    """Compiles the parts that the job wrapped or, if `whole` and it wrapped none, all."""
    chosen = graph.facts.compiled_modules
    block_of = block_finder((), chosen or ())
    wrapped = {
        at
        for at, op in {node.op: graph.operations[node.op] for node in graph.nodes}.items()
        if op.compiled or was_compiled(op) or block_of(op.module) is not None
    }
    scope = {
        n.forward_id
        for n in graph.nodes
        if n.stage == "forward" and (n.op in wrapped or (whole and not wrapped))
    }
    if not graph.has_dataflow:  # what was compiled is fused already
        scope = {node.forward_id for node in graph.nodes if node.op in wrapped} - {None}
    return fuse(_recompute_cheap_values(_cast_once(graph, scope), scope), scope, dispatch)


def doubt_early_inductor(graph: Graph) -> Graph:
    note = "Before torch 2.4, compiled training gained less than is predicted here."
    return Draft(graph).finish(note, doubt=0.25)


def _cast_once(graph: Graph, scope: set[int | None]) -> Graph:
    """Autocast copies a tensor for each layer that reads it. A compiler makes one copy."""
    copies: dict[object, tuple[int, ...]] = {}
    names: dict[int, int] = {}
    nodes = []
    for node in graph.nodes:
        if (
            node.action.call.name == AUTOCAST
            and node.stage != "backward"
            and node.forward_id in scope
        ):
            first = copies.setdefault((node.action, node.reads, node.stage), node.writes)
            if first != node.writes and all(node.reads):
                names |= zip(node.writes, first, strict=True)
                node = node.emptied()
        nodes.append(node.renamed(names) if names else node)
    return replace(graph, nodes=nodes)


def _recompute_cheap_values(graph: Graph, scope: set[int | None]) -> Graph:
    """Backward computes a saved value again if what it comes from is smaller, or is kept anyway.

    This stands in for the minimum cut by which Inductor parts forward from backward. What one
    block hands to the next is kept, as Inductor keeps a value whose uses lie far apart.
    """
    nodes, values, fusible = graph.nodes, graph.values, cache(is_fusible)
    block_of = block_finder(graph.parameters)
    makers: dict[int, Node] = {}
    wanted: dict[int, int] = {}  # by the first of backward's fusible nodes that reads each
    kept = {at for at, value in enumerate(values) if value.before or value.after}
    for at, node in enumerate(nodes):
        inside = node.forward_id in scope and fusible(node.action)
        if node.stage == "backward" and inside:
            for value in node.reads:
                wanted.setdefault(value, at)
        elif node.stage in ("backward", "rerun") and node.action.works:
            kept.update(node.reads + node.writes)
        elif node.stage == "forward":
            kept.update(
                value for value in node.updates if value in makers and not makers.pop(value)
            )
            block = block_of(graph.module_of(node))
            for value in makers.keys() & node.reads:
                if block_of(graph.module_of(makers[value])) not in (block, None):
                    del makers[value]
            if inside and not any(
                work.kind in (*REDUCING, "dropout") for work in node.action.works
            ):
                largest_bytes = max((values[value].size_bytes for value in node.reads), default=0)
                large = (
                    v for v in node.writes if values[v].size_bytes * SAME_SIZE >= largest_bytes
                )
                makers |= dict.fromkeys(large, node)

    def cheapest(value: int, depth: int) -> tuple[float, list[int], list[int]]:
        """The bytes that it adds to what is kept, those values, and the ones to compute again."""
        if value in kept:
            return 0, [], []
        best: tuple[float, list[int], list[int]] = values[value].size_bytes, [value], []
        if value in makers and depth:
            parts = [cheapest(source, depth - 1) for source in dict.fromkeys(makers[value].reads)]
            size_bytes = sum(part[0] for part in parts)
            # A softmax's input is in memory anyway, and its result need not be.
            if size_bytes < best[0] or (
                size_bytes == best[0] and "softmax" in makers[value].action.call.name
            ):
                again = [v for part in parts for v in part[2]]
                return size_bytes, [v for part in parts for v in part[1]], [*again, value]
        return best

    draft = Draft(graph)
    for node in nodes:
        for value in node.writes if node.stage == "forward" else ():
            if value in wanted:
                _, sources, again = cheapest(value, _MAX_RECOMPUTED)
                kept.update(sources)
                reader = nodes[wanted[value]]
                for made in dict.fromkeys(again):
                    clone = reader.beside(makers[made].action, makers[made].reads, [made])
                    draft.before[wanted[value]].append(clone)
    return draft.finish()
