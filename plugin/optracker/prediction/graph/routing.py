"""What a mixture's graph needs beyond its trace, so that it folds and grows with its tokens."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.graph.ir import Draft, Graph
from optracker.trace import tensors_in

_FEWEST_BLOCKS = 4


def with_routing(graph: Graph) -> Graph:
    if not any(action.call.name == "aten::topk" for action in graph.actions):
        return graph
    draft = Draft(graph)
    _read_indices(graph, draft)
    _join_side_outputs(graph, draft)
    return draft.finish()


def _read_indices(graph: Graph, draft: Draft) -> None:
    """The profiler leaves out the indices by which each token picks its expert's weight or bias.

    They are taken to be the latest ones with as many entries as there are picks.
    """
    latest: dict[float, int] = {}
    for at, node in enumerate(graph.nodes):
        if node.action.call.name == "aten::index" and len(node.reads) == len(node.writes) == 1:
            table, picks = graph.values[node.reads[0]], graph.values[node.writes[0]]
            if table.role == "parameter" and table.elements:
                rows = tensors_in(node.action.call.inputs)[0].shape[0]
                if indices := latest.get(picks.elements * rows / table.elements):
                    draft.nodes[at] = node._replace(reads=(*node.reads, indices))
        for value in node.reads + node.writes:
            if graph.values[value].dtype == "int64":
                latest[graph.values[value].elements] = value


def _join_side_outputs(graph: Graph, draft: Draft) -> None:
    """A load-balancing loss reads each block's router logits, and makes a gradient for each.

    Blocks fold only if the same outer nodes use their values. So all those reads go to the last
    block's logits while one node holds the others, and one node makes all the gradients.
    """
    block_of = block_finder(graph.parameters)
    blocks = [block_of(graph.module_of(node)) for node in graph.nodes]
    first_users: dict[int, int] = {}
    for at, node in enumerate(graph.nodes):
        for value in node.writes + node.reads if blocks[at] else ():
            first_users.setdefault(value, at)

    def rows(uses: dict[int, int]) -> Iterator[list[int]]:
        """The used values that are alike, and each of another block."""
        alike = defaultdict(list)
        for value in uses:
            if graph.values[value].role == "activation" and value in first_users:
                node = graph.nodes[first_users[value]]
                alike[graph.values[value], node.action.call.name].append(value)
        for row in alike.values():
            if len({blocks[first_users[value]] for value in row}) == len(row) >= _FEWEST_BLOCKS:
                yield row

    for is_outside, run in groupby(range(len(blocks)), lambda at: blocks[at] is None):
        positions = list(run) if is_outside else []
        forward = [at for at in positions if graph.nodes[at].stage == "forward"]
        last_reads = {value: at for at in forward for value in graph.nodes[at].reads}
        for *others, last in rows(last_reads):
            names, end = dict.fromkeys(others, last), max(map(last_reads.__getitem__, others))
            for at in forward:
                node = draft.nodes[at]
                reads = tuple(names.get(value, value) for value in node.reads)
                draft.nodes[at] = node._replace(reads=reads)
            draft.nodes[end] = draft.nodes[end]._replace(holds=(*draft.nodes[end].holds, *others))
        backward = (at for at in positions if graph.nodes[at].stage == "backward")
        writers = {value: at for at in backward for value in graph.nodes[at].writes}
        for *others, last in rows(writers):
            names = {value: draft.add(graph.values[value].temporary()) for value in others}
            for at in positions:
                draft.nodes[at] = draft.nodes[at].renamed(names)
            node = draft.nodes[writers[last]]
            draft.nodes[writers[last]] = node._replace(writes=(*node.writes, *others))
