"""What the trace shows of a job's language model, if that is one model of transformers."""

from typing import NamedTuple

from optracker.prediction.graph import AUTOCAST
from optracker.prediction.passes.autocast import CASTS
from optracker.prediction.pipeline import folded_graphs
from optracker.trace import Trace
from optracker.trace.caching import computed_once


class LanguageModel(NamedTuple):
    """The job's one model of transformers.

    Attributes:
        kind: The name of its class.
        has_own_loss: Whether it is given the labels, and nothing else computes with its logits.
    """

    path: str
    kind: str
    has_own_loss: bool

    @property
    def head(self) -> str:
        return f"{self.path}.lm_head".lstrip(".")


@computed_once
def language_model(trace: Trace) -> LanguageModel | None:
    if len(paths := trace.facts.transformers_models or ()) != 1:
        return None
    model = LanguageModel(paths[0], trace.modules.get(paths[0], "").removeprefix("FSDP"), False)
    graph, logits = folded_graphs(trace)[0], set[int]()
    for node in graph.nodes:
        if node.stage in ("backward", "rerun"):
            continue
        module, name = graph.module_of(node), node.action.call.name
        if module == model.head:
            logits.update(node.writes)
        elif logits.isdisjoint(node.reads) or not node.writes:
            continue
        elif module == model.path and name == "aten::cross_entropy_loss":
            model = model._replace(has_own_loss=True)
        elif name in (*CASTS, AUTOCAST) or (module == model.path and not model.has_own_loss):
            logits.update(node.writes)
        else:
            return model._replace(has_own_loss=False)
    return model
