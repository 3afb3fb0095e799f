"""What the parallel passes share: their groups of GPUs, and the passes of a step."""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from optracker.prediction.graph import (
    ACCUMULATE_GRAD,
    NOTHING,
    Action,
    CollectiveOp,
    Graph,
    Group,
    Node,
    Value,
)
from optracker.trace import Call
from optracker.trace.caching import computed_once


def communicating(collective: CollectiveOp) -> Action:
    return Action(Call(collective.kind), dispatch="operator", collective=collective)


def waiting(beside: Node, results: Iterable[int]) -> Node:
    """The kernels after it wait for the collectives that made `results`."""
    return beside.beside(NOTHING, results)


def same_experts(group: Group, expert_gpus: int) -> Group:
    """The GPUs of a group that hold the same experts. The nearest ones hold different experts."""
    apart = math.gcd(group.gpus, expert_gpus)
    gpus = group.gpus // apart
    nodes = min(group.nodes, gpus)
    beside = min(apart, math.ceil(group.gpus / group.nodes))
    return Group(gpus, nodes, group.sharers * beside if nodes > 1 else 1) if apart > 1 else group


def expert_gpus_of(graph: Graph, value: Value) -> int:
    """Between how many GPUs expert parallelism has divided a value, or the weight that it is of."""
    return _divided(graph).get(value.parameter, value.expert_gpus)


@computed_once
def _divided(graph: Graph) -> dict[int | None, int]:
    divided = (value for value in graph.values if value.expert_gpus > 1)
    return {value.parameter: value.expert_gpus for value in divided if value.parameter is not None}


class ModelPass(NamedTuple):
    """One forward or backward pass. A step has several under accumulation, or in a GAN.

    Attributes:
        is_last: For a backward pass, whether an update follows it. The others only accumulate.
    """

    backward: bool
    positions: range
    is_last: bool = False


def model_passes(graph: Graph) -> list[ModelPass]:
    """The forward and backward passes that run the model, and not only a loss or a metric."""
    nodes = graph.nodes
    found = [
        model_pass
        for model_pass in _all_passes(nodes)
        if any(
            nodes[at].action.has_product or accumulates(nodes[at]) for at in model_pass.positions
        )
    ]
    learning = [s for s in found if any(accumulates(nodes[at]) for at in s.positions)]
    last = set(learning[-1:])
    for model_pass, following in pairwise(learning):
        between = nodes[model_pass.positions.stop : following.positions.start]
        ranges = (
            graph.operations[node.op].user_range for node in between if node.stage == "optimizer"
        )
        if any(".step" in (name or "") for name in ranges):
            last.add(model_pass)
    return [model_pass._replace(is_last=model_pass in last) for model_pass in found]


def _all_passes(nodes: list[Node]) -> Iterator[ModelPass]:
    stages = (
        (at, n.stage.replace("rerun", "backward"))
        for at, n in enumerate(nodes)
        if n.stage != "other"
    )
    for stage, run in groupby(stages, key=lambda pair: pair[1]):
        positions = [at for at, _ in run]
        if stage != "optimizer":
            yield ModelPass(stage == "backward", range(positions[0], positions[-1] + 1))


def accumulates(node: Node) -> bool:
    return node.action.call.name == ACCUMULATE_GRAD


def is_trained(graph: Graph, value: Value) -> bool:
    """Whether a value is a weight that the optimizer updates."""
    is_frozen = value.parameter is not None and not graph.parameters[value.parameter].trainable
    return value.role == "parameter" and not is_frozen


def gradient_of(graph: Graph, node: Node) -> int | None:
    """The value in which an AccumulateGrad node leaves its parameter's gradient."""
    values = [value for value in node.writes + node.reads if value]
    return next((v for v in values if graph.values[v].role == "gradient"), next(iter(values), None))
