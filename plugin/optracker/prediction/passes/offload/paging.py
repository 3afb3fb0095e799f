"""The state of bitsandbytes' paged optimizers, which is in unified memory."""

from optracker.prediction.graph import HOST, Draft, Graph
from optracker.prediction.graph.ir import PAGED
from optracker.prediction.passes.offload.rewrite import blocking, update_of
from optracker.prediction.passes.parallel.collectives import model_passes

_SMALLEST_PAGED = 100_000  # elements


def page_state(graph: Graph, ranks: int) -> Graph:
    """Whether the state must move depends on the GPU's room, so timing decides that."""
    draft = Draft(graph)
    for at, value in enumerate(graph.values):
        if value.role == "optimizer_state" and value.after and value.elements >= _SMALLEST_PAGED:
            draft.values[at] = value._replace(role=PAGED, stream=HOST)
    for backward in [each for each in model_passes(graph) if each.is_last][-1:]:
        if update := update_of(graph, backward):
            draft.before[update[0]] += blocking(draft, graph.nodes[update[0]], "paging", 0, ranks)
    return draft.finish()
