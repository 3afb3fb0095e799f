"""FSDP1 with `use_orig_params`: frozen weights get gradients if their unit trains any weight.

A unit's weights are views of one flat tensor, and autograd differentiates all of it.
"""

from optracker.costs.arguments import FLOATS
from optracker.prediction.graph import Draft, Graph
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.passes.linears import find_linears
from optracker.prediction.passes.parallel.collectives import accumulates

_NOTE = (
    "FSDP1 computes and reduces gradients of the frozen weights in a unit that trains others. "
    "FSDP2 spares them, as does a wrap policy that makes each adapter a unit."
)


def differentiate_frozen(graph: Graph) -> Graph:
    """Each frozen linear layer of such a unit keeps its input, and multiplies once more."""
    draft, block_of = Draft(graph), block_finder(graph.parameters, graph.facts.sharded_modules)
    training = {block_of(each.module) for each in graph.parameters if each.trainable}
    stored = {value.parameter: value for value in graph.values if value.role == "parameter"}
    accumulating = next((node.action for node in graph.nodes if accumulates(node)), None)
    for linear in {each.parameter: each for each in find_linears(graph)}.values():
        parameter, weight = graph.parameters[linear.parameter], stored.get(linear.parameter)
        node = graph.nodes[at := linear.products[-1]]
        if parameter.trainable or block_of(parameter.module) not in training:
            continue
        if accumulating and weight and weight.dtype in FLOATS and node.stage == "backward":
            gradient = draft.add(weight._replace(role="gradient", before=False))
            reads = (*node.reads, linear.source)
            product = node._replace(reads=reads, writes=(gradient,), holds=())
            draft.after[at] += product, node.beside(accumulating, [gradient])
    return draft.finish(_NOTE if draft.after else None)
