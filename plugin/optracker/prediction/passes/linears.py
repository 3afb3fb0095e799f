"""The linear layers of a graph, known by what they do: multiply by a weight."""

from collections.abc import Iterator
from typing import NamedTuple

from optracker.prediction.graph import Graph


class Linear(NamedTuple):
    """The nodes and values of a linear layer's call.

    Attributes:
        products: The positions of its matmuls: the first run, any rerun, and backward's.
        source, weight: The values that it multiplies, which may be autocast's copies.
    """

    products: list[int]
    parameter: int
    source: int
    weight: int


def find_linears(graph: Graph) -> list[Linear]:
    """The linear layers in the order of the forward pass. The last is the output layer."""
    found: dict[int | None, Linear] = {}
    for at in _matmuls(graph):
        node = graph.nodes[at]
        if node.forward_id in found:
            found[node.forward_id].products.append(at)
        elif node.stage == "forward":
            weights = {v: p for v in node.reads if (p := graph.values[v].parameter) is not None}
            matrices = [v for v, p in weights.items() if len(graph.parameters[p].shape) > 1]
            sources = [value for value in node.reads if value not in weights]
            if len(matrices) == 1 and sources:
                found[node.forward_id] = Linear([at], weights[matrices[0]], sources[0], matrices[0])
    return list(found.values())


def _matmuls(graph: Graph) -> Iterator[int]:
    for at, node in enumerate(graph.nodes):
        if [work.kind[:4] for work in node.action.works if work.is_product] == ["gemm"]:
            yield at


def without_output_layer(graph: Graph, linears: list[Linear]) -> list[Linear]:
    """The layers that libraries convert: those with a plain matrix, but for the output layer."""
    output = linears[-1].parameter if linears else None
    plain = (each for each in linears if len(graph.parameters[each.parameter].shape) == 2)
    return [each for each in plain if each.parameter != output]
