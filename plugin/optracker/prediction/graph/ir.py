"""The graph's types: values, actions, nodes, and the draft in which a pass rewrites them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from optracker.costs import Work, count
from optracker.prediction.timing.collectives import Collective
from optracker.prediction.timing.offload import HostOp
from optracker.trace import Call, Operation, Parameter, RunFacts, dtype_bytes

Stage = Literal["forward", "rerun", "backward", "optimizer", "other"]
"""A trace's phases, and forward work that checkpointing runs again."""

Axis = Literal["batch", "sequence"]


class Value(NamedTuple):
    """A tensor's memory. It lives from a node that writes it to the last that reads or holds it.

    Attributes:
        dtype: None where it is not known, or stays the same in any precision.
        role: A storage's, "communication", "unreduced_gradient", or one of the host's below.
        parameter: The position of the parameter that it is, or belongs to, or is a copy of.
        before, after: Whether it is there when the step starts, and still when it ends.
        stream: The CUDA stream that allocates it. Each stream keeps its freed memory to itself.
        copies: How many equal values it stands for, if it was recorded in a folded block.
        axes: The named axes with which its size grows. `name_axes` sets them. A similarity matrix
            has the batch twice.
        growth: Its position in the fact `growth`, if later steps do not free it.
        expert_gpus: Between how many GPUs expert parallelism has divided it.
    """

    size_bytes: float
    dtype: str | None = None
    role: str = "activation"
    parameter: int | None = None
    before: bool = False
    after: bool = False
    stream: str = "compute"
    copies: int = 1
    axes: tuple[Axis, ...] = ()
    growth: int | None = None
    expert_gpus: int = 1

    @property
    def elements(self) -> float:
        return self.size_bytes / dtype_bytes(self.dtype or "float32")

    def scaled(self, ratio: float) -> "Value":
        return Value(self.size_bytes * ratio, *self[1:])

    def in_dtype(self, dtype: str) -> "Value":
        return Value(self.elements * dtype_bytes(dtype), dtype, *self[2:])

    def temporary(self) -> "Value":
        """A value like this one that lives only inside the step."""
        return Value(self.size_bytes, self.dtype, "activation", self.parameter)


HOST = "host"
"""The `stream` of a value in the host's memory."""

OFFLOADED, PAGED = "offloaded", "paged"
"""The roles of what counts against the host's memory: always, or if the GPU has no room for it."""

UNKNOWN = 0
"""The first value of every graph. It has no size, and stands for each tensor without a storage."""


class Group(NamedTuple):
    """The GPUs of a collective. `sharers` such groups send through each node's network at once."""

    gpus: int
    nodes: int = 1
    sharers: int = 1

    @property
    def link(self) -> str:
        """The physical link that limits it. Collectives on one link queue behind each other."""
        return "network" if self.nodes > 1 else "node"


class CollectiveOp(NamedTuple):
    """A call of a collective, such as an all-reduce. `host_ms` is the Python time around it.

    Offload's copies and updates run beside the kernels too. Their group is the node's GPUs.
    """

    kind: Collective | HostOp
    size_bytes: float
    group: Group
    host_ms: float = 0.0


@dataclass(frozen=True, slots=True, eq=False)
class Action:
    """What a node does. Equal nodes share one, which passes rewrite once and timing times once.

    Attributes:
        call: In its dtypes on the target. Only `works` follow a change of sizes.
        dispatch: How the host gets to it, as in `Launch`.
        syncs: Whether the host waits for its end.
        collective: A collective. It runs beside the kernels until a node reads its result.
        only_in: In a folded block, the copies in which it runs. Empty means in all of them.
        added: Its row in listings, if it is no part of its node's operation.
    """

    call: Call
    works: tuple[Work, ...] = ()
    dispatch: str = "fused"
    syncs: bool = False
    collective: CollectiveOp | None = None
    only_in: frozenset[int] = frozenset()
    added: "Added | None" = None

    @classmethod
    def of(cls, name: str, *works: Work) -> "Action":
        """Kernels that a pass adds."""
        return cls(Call(name), works)

    def calling(self, call: Call) -> "Action":
        return replace(self, call=call, works=count(call))

    @lru_cache(maxsize=4096)  # noqa: B019, since equal nodes must go on sharing one action
    def listed_as(self, added: "Added") -> "Action":
        return replace(self, added=added)

    @property
    def has_product(self) -> bool:
        return any(work.is_product for work in self.works)


NOTHING = Action(Call(""))
AUTOCAST = "autocast"  # the name of the call that makes one of its copies
ACCUMULATE_GRAD = "AccumulateGrad"
FUSED = "fused"  # the name of a kernel that the compiler makes of several nodes


class Added(NamedTuple):
    """Work that is listed in a row of its own, apart from the recorded operation beside it.

    Attributes:
        owner: What stands in for its module, if it does not work for that operation's.
        has_line: Whether that operation's line is its cause.
    """

    name: str
    owner: str | None = None
    has_line: bool = True


BATCH_COPY = Added("copy of the batch", "(copy to GPU)")
DDP_COPY = Added("DDP's copy", "(DDP)", has_line=False)
FSDP_COPY = Added("FSDP's copy", "(FSDP)", has_line=False)


class Node(NamedTuple):
    """A kernel, a collective or a call that only costs the host. Values are named by position.

    Attributes:
        op: The position of the recorded operation that it counts for.
        reads: The values that it reads, starting with that of each tensor of the call.
        writes: The values that it makes. A value that was made before starts a new life.
        updates: The values among `reads` that it changes in place.
        holds: Values that stay alive until its end, although it does not read them.
        forward_id: A number that a forward computation shares with its rerun and its backward.
        batches: In which batches of an accumulation cycle it runs.
        times: How many equal runs it stands for.
    """

    action: Action
    op: int
    stage: Stage
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    updates: tuple[int, ...] = ()
    holds: tuple[int, ...] = ()
    forward_id: int | None = None
    batches: Literal["each", "first", "last"] = "each"
    times: int = 1

    def doing(self, action: Action) -> "Node":
        return tuple.__new__(Node, (action, *self[1:]))  # twice as fast as the constructor

    def beside(
        self,
        action: Action,
        reads: Iterable[int] = (),
        writes: Iterable[int] = (),
        added: Added | None = None,
    ) -> "Node":
        """A new node at the same operation.

        A call with inputs, such as autocast's cast, is a part of that operation. Kernels under a
        bare name are listed apart: as `added` says, or else by that name.
        """
        if not (added or action.added or action.call.inputs) and action.works:
            added = Added(action.call.name)
        if added is not None:
            action = action.listed_as(added)
        return Node(
            action, self.op, self.stage, tuple(reads), tuple(writes), (), (), self.forward_id
        )

    def emptied(self) -> "Node":
        """What is left of a node that is taken out: Python still holds what it held."""
        return Node(NOTHING, self.op, self.stage, (), (), (), self.holds, self.forward_id)

    def renamed(self, names: Mapping[int, int]) -> "Node":
        action, op, stage, reads, writes, updates, holds, *rest = self
        if names.keys().isdisjoint(reads + writes + holds):
            return self
        new = names.get
        ids = [
            tuple(map(new, each, each)) if each else () for each in (reads, writes, updates, holds)
        ]
        return tuple.__new__(Node, (action, op, stage, *ids, *rest))


@dataclass(frozen=True, eq=False)
class Fold:
    """A row of equal blocks, of which one stands for the `copies` between the first and the last.

    Attributes:
        twins: For each recorded operation of that block, the operations that it stands for, in
            the order in which they ran.
        outer: The recorded operations of the first and of the last block.
    """

    copies: int
    twins: Mapping[int, tuple[int, ...]]
    outer: frozenset[int]


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The work of a training step on one GPU, as nodes and the values that flow between them.

    Attributes:
        operations: The recorded operations, which know each node's module and line.
        has_dataflow: Whether the trace had storages. If not, only the weights are values.
        notes: What passes had to assume.
        doubt: What those assumptions add to the range, as the logarithm of a ratio.
    """

    nodes: list[Node]
    values: list[Value]
    operations: tuple[Operation, ...]
    facts: RunFacts = field(default_factory=RunFacts)
    parameters: tuple[Parameter, ...] = ()
    has_dataflow: bool = True
    notes: tuple[str, ...] = ()
    doubt: float = 0.0
    folds: tuple[Fold, ...] = ()

    @cached_property
    def actions(self) -> set[Action]:
        return {node.action for node in self.nodes}

    @cached_property
    def stages(self) -> set[Stage]:
        return {node.stage for node in self.nodes}

    @cached_property
    def was_autocast(self) -> bool:
        return any(self.operations[node.op].autocast for node in self.nodes)

    @cached_property
    def standing(self) -> dict[int, Fold]:
        """The fold of each recorded operation that stands for several."""
        return {op: fold for fold in self.folds for op in fold.twins}

    def copies_of(self, node: Node) -> int:
        return self.standing[node.op].copies if node.op in self.standing else 1

    def module_of(self, node: Node) -> str | None:
        return self.operations[node.op].module

    def lint(self) -> None:
        """Raise `ValueError` if a pass has left the graph inconsistent. Tests call it."""
        for fault in self._faults():
            raise ValueError(fault)

    def _faults(self) -> Iterator[str]:
        if self.values[UNKNOWN].size_bytes:
            yield "The value that stands for unknown tensors has a size."
        for at, (size_bytes, *_) in enumerate(self.values):
            if not 0 <= size_bytes < math.inf:
                yield f"Value {at} has a size of {size_bytes} bytes."
        twins = {op for fold in self.folds for ops in fold.twins.values() for op in ops}
        dropped = twins - self.standing.keys()
        unwritten = {value for node in self.nodes for value in node.writes} - {UNKNOWN}
        for at, node in enumerate(self.nodes):
            name = f"Node {at} ({node.action.call.name})"
            if not 0 <= node.op < len(self.operations) or node.op in dropped:
                yield f"{name} counts for operation {node.op}, which the graph does not hold."
            for value in node.reads + node.writes + node.updates + node.holds:
                if not 0 <= value < len(self.values):
                    yield f"{name} uses value {value}, which does not exist."
            unwritten.difference_update(node.writes)
            for value in unwritten.intersection(node.reads) if node.action.works else ():
                if not self.values[value].before:
                    yield f"{name} reads value {value} before any node has written it."
            for work in node.action.works:
                if not all(
                    0 <= n < math.inf for n in (work.flops, work.moved_bytes, work.launches)
                ):
                    yield f"{name} has impossible work: {work}."

    def __repr__(self) -> str:
        return "\n".join(
            f"{at:>5} {node.stage:<9} {node.action.call.name:<40} {list(node.reads)} -> "
            f"{list(node.writes)} {' '.join(work.kind for work in node.action.works)}"
            for at, node in enumerate(self.nodes)
        )


class Draft:
    """The graph that a pass is making. Positions stay those of the old one until `finish`."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.values = list(graph.nodes), list(graph.values)
        self.before: dict[int, list[Node]] = defaultdict(list)
        self.after: dict[int, list[Node]] = defaultdict(list)
        self._graph = graph

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def finish(self, note: str | None = None, doubt: float = 0.0) -> Graph:
        nodes, done = [], 0
        for at in sorted(self.before.keys() | self.after.keys()):
            nodes += self.nodes[done:at]
            nodes += (*self.before[at], self.nodes[at], *self.after[at])
            done = at + 1
        old = self._graph
        return replace(
            old,
            nodes=nodes + self.nodes[done:],
            values=self.values,
            notes=(*old.notes, note) if note else old.notes,
            doubt=(old.doubt**2 + doubt**2) ** 0.5,
        )
