"""fp16 autocast brings a GradScaler, and any other precision takes a recorded one away."""

from optracker.costs.optimizers import over_tensors
from optracker.prediction.graph import Action, Draft, Graph
from optracker.trace import Call, TensorSpec

_PREFIX = "aten::_amp_"


def set_grad_scaler(graph: Graph, scales: bool, waits: bool) -> Graph:
    """Add or remove the scaler, which unscales the gradients and reads whether all were finite.

    A fused optimizer takes that flag on the GPU, so nothing `waits` for it.
    """
    draft, nodes = Draft(graph), graph.nodes
    its_own = {action for action in graph.actions if action.call.name.startswith(_PREFIX)}
    recorded = [at for at, node in enumerate(nodes if its_own else ()) if node.action in its_own]
    if not scales:
        for at in recorded:
            draft.nodes[at] = nodes[at].emptied()
        return draft.finish()
    updates = (at for at, n in enumerate(nodes) if n.stage == "optimizer" and n.action.works)
    first = next(updates, None)
    gradients = [TensorSpec(p.shape, "float32") for p in graph.parameters if p.trainable]
    if first is not None and gradients and not recorded:
        unscale = Action(
            Call(f"{_PREFIX}unscale"), (over_tensors(gradients, 2),), "operator", waits
        )
        draft.before[first].append(nodes[first].beside(unscale))
    return draft.finish()
