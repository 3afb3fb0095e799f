"""The early Triton kernel for attention, as flash attention and the bytes that it moves besides.

For each block of keys, its backward pass loads the queries and the output's gradient again, and
loads and stores the queries' gradient in fp32. With one pipeline stage, no product hides that.
"""

from dataclasses import replace

from optracker.costs.work import Attention, streaming
from optracker.prediction.graph import Action, Graph

_BLOCK = 128
_HALVES = 6  # two loads in half precision, and a load and a store in fp32


def reload_queries(graph: Graph) -> Graph:
    changed = {action: _reloading(action) for action in graph.actions}
    return replace(graph, nodes=[node.doing(changed[node.action]) for node in graph.nodes])


def _reloading(action: Action) -> Action:
    for work in action.works:
        if isinstance(shape := work.shape, Attention) and shape.backward:
            blocks = (shape.keys / _BLOCK + 1) / 2  # that a query sees under the causal mask
            elements = shape.heads * shape.queries * shape.head_dim * blocks
            reloads = streaming("elementwise", elements, work.dtype, _HALVES)
            return replace(action, works=(*action.works, reloads))
    return action
