"""Graphs that `torch.compile` made in the traced run, whose fused kernels a CPU does not show."""

from dataclasses import replace

from optracker.costs import Work, count
from optracker.costs.registry import UNKNOWN
from optracker.prediction.graph import Draft, Graph
from optracker.prediction.options import called_names
from optracker.prediction.passes.native import SUMS
from optracker.trace import Call, Operation, Trace
from optracker.trace.caching import computed_once

_GRAPHS = ("CompiledFunction", "CompiledFxGraph")
_REGION = "Torch-Compiled Region"

_ON_GPU = "torch.compile: fused kernels have no cost rule, and keep the traced fusion."
_NOT_FUSED = "torch.compile: the regions were not fused, and are predicted operator by operator."
_GUESSED = (
    "torch.compile: matmuls, convolutions and attention are costed as usual. The fused kernels "
    "between them are estimated from the memory that they allocate. A dry run follows the fusion."
)


def is_compiled_graph(call: Call) -> bool:
    return call.name.startswith(_GRAPHS)


@computed_once
def ran_compiled(trace: Trace) -> bool:
    ranges = {name for step in trace.records for name, *_ in step.ranges}
    return any(name.startswith((*_GRAPHS, _REGION)) for name in called_names(trace) | ranges)


def was_compiled(op: Operation) -> bool:
    return is_compiled_graph(op.call) or (op.user_range or "").startswith(_REGION)


def add_unseen_kernels(graph: Graph) -> Graph:
    """Guess a compiled region's kernels from its storages, each of which is written and read once.

    Graphs that show elementwise calls were not fused, and are costed by those.
    """
    draft = Draft(graph)
    if graph.facts.hardware in ("cuda", "rocm"):
        return draft.finish(_ON_GPU)
    graphs = {at: n for at, n in enumerate(graph.nodes) if is_compiled_graph(n.action.call)}
    if not graphs or any(_computes(node.action.call) for node in graphs.values()):
        return draft.finish(_NOT_FUSED)
    for at, node in graphs.items():
        made_bytes = sum(graph.values[value].size_bytes for value in node.writes)
        unseen = Work(UNKNOWN, "float32", 0, 2 * made_bytes)
        draft.nodes[at] = node.doing(replace(node.action, works=(*node.action.works, unseen)))
    return draft.finish(_GUESSED)


def _computes(call: Call) -> bool:
    own = (
        child for child in call.children if child.name not in (*SUMS, "aten::clone", "aten::copy_")
    )
    return any(work.kind == "elementwise" and work.flops for child in own for work in count(child))
