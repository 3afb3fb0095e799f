"""The what-if `offload`."""

from optracker.prediction.feature import Feature, Rewrite
from optracker.prediction.graph import HOST, Draft, Graph

_SMALLEST_PAGED = 100_000


class Offload(Feature):
    name = "offload"

    def apply(self, step: Rewrite) -> None:
        if step.options.optimizer in ("paged", "paged_8bit"):
            step.apply(page_state)


def page_state(graph: Graph) -> Graph:
    draft = Draft(graph)
    for at, value in enumerate(graph.values):
        if value.role == "optimizer_state" and value.after and value.elements >= _SMALLEST_PAGED:
            draft.values[at] = value._replace(stream=HOST)
    return draft.finish()
