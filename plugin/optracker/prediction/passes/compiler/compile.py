"""torch.compile: all between two products fuses, backward keeps less, and the host does less."""

from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs.autocast import RECURRENT
from optracker.devices import Device
from optracker.devices.builtin import traits_of
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN, Feature, Move, Rewrite
from optracker.prediction.graph import AUTOCAST, HOST, Draft, Graph, Node, Value
from optracker.prediction.graph.blocks import ROOT, block_finder, blocks_of
from optracker.prediction.options import Options
from optracker.prediction.passes.autocast import CASTS
from optracker.prediction.passes.compiler.compiled import ran_compiled, was_compiled
from optracker.prediction.passes.compiler.fusion import REDUCING, SAME_SIZE, fuse, is_fusible
from optracker.prediction.passes.compiler.layouts import Layouts
from optracker.prediction.passes.compiler.masks import checks_mask, file_and_line, pass_masks
from optracker.trace import Step, Trace, tensors_in
from optracker.trace.caching import computed_once
from optracker.what_ifs import WhatIfs

_MAX_RECOMPUTED = 8  # kernels in a row
_TODAY = Layouts()
_POOL = "CUDA graphs"  # the `stream` of their values
_PHRASES = {
    True: "compiled",
    "blocks": "compiled by block",
    "reduce-overhead": "compiled with CUDA graphs",
}
_EARLY_INDUCTOR = "Before torch 2.4, compiled training gained less than is predicted here."
_NOT_CAPTURED = "CUDA graphs cannot capture {}, so the step is predicted without them."
_RECORDED_ANEW = "The step's shapes vary. Recording a CUDA graph for each of them is not counted."


class Compile(Feature):
    name = "compile"
    needs = "dataflow"
    reorders = True
    moves = (
        Move(False, "no compile"),
        Move(True, "compile", "common"),
        Move("blocks", "compile by block"),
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
        if options.compile == "blocks" and not blocks_of(trace.parameters):
            raise OpTrackerError(
                "compile=blocks needs the members of a ModuleList or Sequential, and the trace "
                "names none. compile=true compiles the whole model."
            )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        is_wrapped = any(op.compiled for step in trace.records for op in step.operations)
        return {self.name: is_wrapped or ran_compiled(trace)}

    def apply(self, step: Rewrite) -> None:
        if step.options.compile:
            whole, dispatch = not step.recorded.compile, "compiled"
            by_block = step.options.compile == "blocks"
            if step.options.compile == "reduce-overhead":
                if cause := graph_break(step.graph, compiled_scope(step.graph, whole)):
                    step.apply(doubt, _NOT_CAPTURED.format(cause))
                else:
                    dispatch = "graphed"
            step.apply(compile_model, dispatch, whole, by_block, Layouts.of(step))
            if dispatch == "graphed":
                step.apply(allocate_in_pool)
                if shapes_vary(step.trace):
                    step.apply(doubt, _RECORDED_ANEW)
            if step.trains and not step.options.has_torch(2, 4):
                step.apply(doubt, _EARLY_INDUCTOR)

    def phrase(self, options: Options) -> str | None:
        return _PHRASES.get(options.compile)


def compiles_by_block(trace: Trace, options: Options) -> bool:
    """Whether the model should not be compiled whole.

    transformers then builds a mask, which flash attention does not take. The hooks of FSDP and of
    tensor parallelism break the graph at each block.
    """
    is_split = options.is_sharded or options.tensor_parallel > 1
    return bool(trace.facts.transformers_models or is_split) and bool(blocks_of(trace.parameters))


def mask_as_compiled(step: Rewrite) -> None:
    """This runs before attention's backend is chosen. One that the user named takes no new mask."""
    options = step.options
    if options.compile not in (False, "blocks") and not (
        options.attention or ran_compiled(step.trace)
    ):
        step.apply(_with_masks, not step.recorded.compile, not options.has_torch(2, 13))


def _with_masks(graph: Graph, whole: bool, always: bool) -> Graph:
    return pass_masks(graph, compiled_scope(graph, whole), always)


def compile_model(
    graph: Graph, dispatch: str, whole: bool, by_block: bool = False, layouts: Layouts = _TODAY
) -> Graph:
    scope = compiled_scope(graph, whole, by_block)
    return fuse(_recompute_cheap_values(_cast_once(graph, scope), scope), scope, dispatch, layouts)


def compiled_scope(graph: Graph, whole: bool, by_block: bool = False) -> set[int | None]:
    """The forward_ids of the blocks, of what the job wrapped or, if `whole` and it did not, of all.

    In a loop of the script's own, all is the model: a loss that the loop computes stays outside.
    """
    chosen = graph.facts.compiled_modules or ()
    if not chosen and whole and graph.facts.framework in ("torch", "fabric", "accelerate"):
        chosen = (ROOT,)
    block_of = block_finder(graph.parameters, None if by_block else chosen)
    wrapped = {
        at
        for at, op in {node.op: graph.operations[node.op] for node in graph.nodes}.items()
        if op.compiled or was_compiled(op) or block_of(op.module) is not None
    }
    scope = {
        n.forward_id
        for n in graph.nodes
        if n.stage in ("forward", "rerun") and (n.op in wrapped or (whole and not wrapped))
    }
    if not graph.has_dataflow:  # what was compiled is fused already
        scope = {node.forward_id for node in graph.nodes if node.op in wrapped} - {None}
    return scope


def graph_break(graph: Graph, scope: set[int | None]) -> str | None:
    """Words for the first compiled operation that a CUDA graph cannot hold, if there is one."""
    for node in graph.nodes:
        action = node.action
        if (action.syncs or action.call.name in RECURRENT) and node.forward_id in scope:
            op = graph.operations[node.op]
            if not action.syncs:
                return "an RNN that cuDNN runs"
            if not checks_mask(op):
                return f"the sync at {file_and_line(op) or op.name}"
    return None


@computed_once
def shapes_vary(trace: Trace) -> bool:
    def shapes(step: Step) -> frozenset[tuple[int, ...]]:
        calls = {id(op.call): op.call for op in step.operations if op.phase == "forward"}
        return frozenset(each.shape for call in calls.values() for each in tensors_in(call.inputs))

    return len(set(map(shapes, trace.records))) > 1


def allocate_in_pool(graph: Graph) -> Graph:
    """CUDA graphs share a private pool, whose free blocks nothing outside them can use.

    The pool also has a copy of each input that is not at a fixed address, as the batch is not.
    """
    draft = Draft(graph)
    graphed = [node for node in graph.nodes if node.action.dispatch == "graphed"]
    made = {value for node in graphed for value in node.writes}
    trained = {graph.values[v].parameter for v in made if graph.values[v].role == "gradient"}
    for at, value in enumerate(graph.values):
        was_made = value.role == "gradient" and not value.after and value.parameter in trained
        if (at in made or was_made) and value.stream != HOST:
            draft.values[at] = value._replace(stream=_POOL)
    for at in {value for node in graphed for value in node.reads} - made:
        if (value := graph.values[at]).role == "input" and value.stream != HOST:
            draft.add(Value(value.size_bytes, value.dtype, before=True, after=True, stream=_POOL))
    return draft.finish()


def doubt(graph: Graph, note: str) -> Graph:
    return Draft(graph).finish(note, doubt=0.25)


def _cast_once(graph: Graph, scope: set[int | None]) -> Graph:
    """Autocast copies a tensor for each layer that reads it. A compiler makes one copy.

    It makes none of a tensor that was only widened from that dtype, as peft's adapters do.
    """
    copies: dict[object, tuple[int, ...]] = {}
    widened_from: dict[tuple[int, ...], tuple[int, ...]] = {}
    names: dict[int, int] = {}
    nodes = []

    def sizes(ids: tuple[int, ...]) -> list[tuple[float, str | None]]:
        return [graph.values[value][:2] for value in ids]

    for node in graph.nodes:
        name, is_inside = (
            node.action.call.name,
            node.stage != "backward" and node.forward_id in scope,
        )
        if is_inside and name in CASTS and _widens(graph, node):
            widened_from[node.writes] = node.reads
        elif is_inside and name == AUTOCAST:
            first = copies.setdefault((node.action, node.reads, node.stage), node.writes)
            if sizes(original := widened_from.get(node.reads, ())) == sizes(node.writes):
                first = original
            if first != node.writes and all(node.reads):
                names |= zip(node.writes, first, strict=True)
                node = node.emptied()
        nodes.append(node.renamed(names) if names else node)
    return replace(graph, nodes=nodes)


def _widens(graph: Graph, cast: Node) -> bool:
    read, written = (
        sum(graph.values[v].size_bytes for v in ids) for ids in (cast.reads, cast.writes)
    )
    return 0 < read < written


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
