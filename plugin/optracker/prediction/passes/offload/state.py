"""What leaves the GPU under offload, and what the host then holds."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

from optracker.costs.arguments import FLOATS
from optracker.prediction.graph import AUTOCAST, HOST, NOTHING, Action, Draft, Graph, Value
from optracker.prediction.graph.blocks import ROOT, block_finder
from optracker.prediction.graph.ir import OFFLOADED
from optracker.prediction.passes.parallel.sharding import sharded_units
from optracker.trace import Call

Library = Literal["deepspeed", "fsdp1", "fsdp2"]

FP32_BYTES = 4
_ON_CPU = Action(Call(""), dispatch="update")  # Python still gets to each operator
_RECORDED = (
    "The step ran with offload. Its copies and its update are scaled like its other work, and not "
    "modelled for another host."
)


class Offloading(NamedTuple):
    """How a job offloads.

    Attributes:
        weights: Whether the weights leave the GPU too.
        stage: ZeRO's. FSDP is the third, the second if it keeps the weights until backward, and
            the first if it keeps them and the gradients for the whole step.
        shards, ranks: The GPUs that divide the state, and those of one node.
        dtype: In which forward gets the weights. None is their own.
        has_masters: Whether `hold_as_deepspeed` has made the graph's weights buffers.
        defers: Whether the gradients stay on the GPU until a step's last batch.
    """

    library: Library
    weights: bool
    stage: int
    shards: int
    ranks: int
    batches: int
    dtype: str | None
    has_masters: bool
    defers: bool


@dataclass
class Unit:
    """One GPU's shard of a unit's weights.

    Attributes:
        kept_bytes: As the host keeps them.
        whole_bytes: As forward gets those that need no gathering, and so have no other buffer.
        copies: For how many equal units it stands.
    """

    kept_bytes: float = 0.0
    whole_bytes: float = 0.0
    trained_bytes: float = 0.0
    trained_elements: float = 0.0
    copies: int = 1


class State:
    """One GPU's weights and the optimizer's state.

    Attributes:
        moments: The fp32 tensors that DeepSpeed's optimizer keeps for each weight. Adam has two.
    """

    def __init__(self, graph: Graph, how: Offloading) -> None:
        self._graph, self._how = graph, how
        self._block_of = block_finder(graph.parameters, sharded_units(graph))
        self._shards = {
            at: shard for at, value in enumerate(graph.values) if (shard := self._shard(value))
        }
        self.units: dict[str, Unit] = defaultdict(Unit)
        numbered_block_of = block_finder(graph.parameters)
        for value in self._shards.values():
            unit = self.units[name := self.owner_of(value)]
            # A unit around folded blocks holds all copies of their values. One inside holds one.
            copies = 1 if numbered_block_of(name) else value.copies
            unit.copies = value.copies // copies
            kept = self._as_used(value) if how.library == "deepspeed" else value
            unit.kept_bytes += kept.size_bytes * copies
            if self._is_whole(value):
                unit.whole_bytes += self._as_used(value).size_bytes * copies
            if self._is_trained(value):
                unit.trained_bytes += kept.size_bytes * copies
                unit.trained_elements += value.elements * copies
        trained = sum(unit.trained_elements * unit.copies for unit in self.units.values())
        state = sum(value.elements * value.copies for value in graph.values if _is_state(value))
        self.moments = min(round(state / trained) - how.has_masters, 2) if trained else 0

    def unit_of(self, module: str | None) -> str:
        return self._block_of(module) or ROOT

    def owner_of(self, value: Value) -> str:
        if value.parameter is None:
            return ROOT
        return self.unit_of(self._graph.parameters[value.parameter].module)

    def _shard(self, value: Value) -> Value | None:
        """The part of a weight that this GPU owns, or None for any other value."""
        how = self._how
        if not how.has_masters:
            return value if value.role == "parameter" else None
        if value.role != "buffer" or value.parameter is None:
            return None
        return value if how.stage == 3 else value.scaled(min(value.expert_gpus / how.shards, 1))

    def _is_whole(self, weight: Value) -> bool:
        return weight.expert_gpus >= self._how.shards and not self._how.has_masters

    def _as_used(self, weight: Value) -> Value:
        dtype = None if self._how.has_masters else self._how.dtype
        return weight.in_dtype(dtype) if dtype and weight.dtype in FLOATS else weight

    def _is_trained(self, weight: Value) -> bool:
        graph, at = self._graph, weight.parameter
        return bool(graph.facts.optimizers) and (at is None or graph.parameters[at].trainable)

    def move(self, draft: Draft) -> None:
        """Take the optimizer's work and memory off the GPU, and count what the host holds."""
        graph, how, cast = self._graph, self._how, set[int]()
        leaving = {
            at
            for at, weight in self._shards.items()
            if how.weights and not (how.stage == 1 and self._is_whole(weight))
        }
        for at, node in enumerate(graph.nodes):
            if node.stage == "optimizer" and not node.action.collective:
                draft.nodes[at] = node.doing(_ON_CPU if node.action.works else NOTHING)
                leaving.update(node.writes)
            elif node.action.call.name == AUTOCAST:  # Both libraries hand forward a cast weight.
                cast.update(v for v in node.writes if graph.values[v].parameter is not None)
        for at, value in enumerate(graph.values):
            is_gradient = value.role == "gradient" and how.stage > 1
            if at in leaving or is_gradient or value.role == "optimizer_state":
                draft.values[at] = value._replace(stream=HOST)
            elif at in cast:
                draft.values[at] = value.scaled(0)
            elif at in self._shards:
                draft.values[at] = self._as_used(value)
            if size_bytes := self._host_bytes(at, value):
                draft.add(Value(size_bytes, role=OFFLOADED, stream=HOST, copies=value.copies))

    def _host_bytes(self, at: int, value: Value) -> float:
        how, shard = self._how, self._shards.get(at)
        if shard is None:
            return value.size_bytes if _is_state(value) and how.library != "deepspeed" else 0.0
        if how.library != "deepspeed":
            return shard.size_bytes * (2 if self._is_trained(shard) else 1)  # with its gradient
        # Beside master weights, gradients and moments in fp32 there is a buffer in the model's
        # dtype. The second stage needs another, in which the batches add up.
        buffers = 2 if how.stage == 2 and how.batches > 1 else 1
        used_bytes = self._as_used(shard).size_bytes
        state_bytes = shard.elements * FP32_BYTES * (2 + self.moments) + buffers * used_bytes
        return state_bytes * self._is_trained(shard) + used_bytes * how.weights


def _is_state(value: Value) -> bool:
    return value.role == "optimizer_state" and value.after


def count_recorded(graph: Graph, host_bytes: float) -> Graph:
    """A step that offloaded on a GPU has its copies already. Only the host's memory is added."""
    draft = Draft(graph)
    draft.add(Value(host_bytes, role=OFFLOADED, stream=HOST))
    return draft.finish(_RECORDED, doubt=0.3)
