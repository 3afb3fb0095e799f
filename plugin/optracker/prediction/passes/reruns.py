"""Makes the work that checkpointing ran again the same as its first run, in its id and values.

The other passes then treat both alike, and taking the reruns out leaves a plain step.
"""

from collections import defaultdict, deque

from optracker.prediction.graph import Draft, Graph, Node


def link_reruns(graph: Graph) -> Graph:
    """A rerun is the call that its module made before, on the same values."""
    draft = Draft(graph)
    first_runs: dict[object, deque[int]] = defaultdict(deque)
    twins: dict[int, int] = {}
    forward_ids: dict[int | None, int | None] = {}
    for at, recorded in enumerate(graph.nodes):
        node = recorded.renamed(twins)
        if node.stage in ("forward", "rerun") and (node.writes or node.action.works):
            op = graph.operations[node.op]
            # A live trace shows a Python number as a tensor that the operator makes.
            reads = tuple([value for value in node.reads if value not in node.writes])
            alike = first_runs[node.action.call[:2], reads, op.module, op.batch]
            if node.stage == "forward":
                alike.append(at)
            elif alike:
                first = alike.popleft()
                draft.nodes[first] = _paired(graph, draft.nodes[first], node, twins)
                forward_ids[node.forward_id] = draft.nodes[first].forward_id
                node = node.renamed(twins)
        draft.nodes[at] = node
    draft.nodes = [
        n._replace(forward_id=forward_ids[n.forward_id]) if n.forward_id in forward_ids else n
        for n in draft.nodes
    ]
    return draft.finish()


def without_aborted(graph: Graph) -> Graph:
    """A rerun stops once its last operator has saved its inputs. That call shows, but never ran."""
    draft = Draft(graph)
    for at, node in enumerate(graph.nodes):
        if node.stage == "rerun" and node.action.has_product and not (node.writes or node.updates):
            draft.nodes[at] = node.emptied()._replace(holds=node.reads + node.holds)
    return draft.finish()


def _paired(graph: Graph, first: Node, rerun: Node, twins: dict[int, int]) -> Node:
    """Let the first run make all the rerun's values. Without gradients it may have made fewer."""
    unpaired, more = list(first.writes), []
    for value in rerun.writes:
        size_bytes = graph.values[value].size_bytes
        twin = next((v for v in unpaired if graph.values[v].size_bytes == size_bytes), None)
        if twin is None:
            more.append(value)
        else:
            twins[value] = twin
            unpaired.remove(twin)
    return first._replace(writes=(*first.writes, *more))
