"""Builds the graph of a recorded step, as it ran."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

from optracker.costs import count
from optracker.prediction.graph import (
    ACCUMULATE_GRAD,
    AUTOCAST,
    FSDP_COPY,
    HOST,
    NOTHING,
    UNKNOWN,
    Action,
    Graph,
    Node,
    Stage,
    Value,
)
from optracker.prediction.graph.routing import with_routing
from optracker.prediction.passes.autocast import CASTS
from optracker.prediction.passes.compiler.compiled import is_compiled_graph
from optracker.prediction.syncs import (
    reads_back,
    stays_on_host,
    touches_gpu,
    uploads,
    used_on_gpu,
    would_sync,
)
from optracker.trace import Call, Operation, Step, Storage, Trace, dtype_bytes, tensors_in
from optracker.trace.calls import only_delegates
from optracker.trace.stand_ins import dependent_work

_DISPATCH = {"backward": "node", "optimizer": "update"}
_LOADING = "enumerate(DataLoader)"  # its operators stay on the host, in the wait for data
_LIBRARY_CALLS = ("convolution", "mkldnn", "cudnn", "miopen")

_STAND_IN_SPREAD = math.log(2)  # judged: true values may select half or twice as much
_FLOPS_PER_BYTE = 100  # at which a GPU's kernel is bound by both, within a factor of a few

_node = partial(tuple.__new__, Node)  # twice as fast as the constructor


class _Piece(NamedTuple):
    """A nested call that becomes a node.

    Attributes:
        place: Its position in `Call.walk`.
        tensors: Where its tensors are among the operation's `nested_reads`.
    """

    action: Action
    place: int = 0
    tensors: range = range(0)


def build_graph(trace: Trace, step: Step) -> Graph:
    return with_routing(_Builder(trace, step).run())


class _Builder:
    def __init__(self, trace: Trace, step: Step) -> None:
        self._trace, self._step = trace, step
        self._used_on_gpu = set() if trace.ran_on_gpu else used_on_gpu(step)
        self._values = [Value(0), *(self._value(*each) for each in enumerate(step.storages))]
        self._weight_shapes = {parameter.shape for parameter in trace.parameters}
        self._pieces: dict[tuple[int, Stage, bool, bool], list[_Piece]] = {}
        self._made: dict[int | None, list[int]] = defaultdict(list)
        self._without_sync = cache(partial(replace, syncs=False))
        self._without_works = cache(partial(replace, works=()))
        self._nodes: list[Node] = []
        self._starts_us: list[float] = []

    def _value(self, position: int, storage: Storage) -> Value:
        size_bytes, role, dtype, allocated_us, freed_us, producer, parameter, device, _ = storage
        before = allocated_us is None and producer is None
        value = Value(size_bytes, dtype, role, parameter, before, freed_us is None)
        if storage.growth is not None:
            value = value._replace(growth=storage.growth)
        if device != "cpu" or not self._trace.tells_devices or position in self._used_on_gpu:
            return value
        if role in ("input", "activation"):
            return value._replace(stream=HOST)
        return value.scaled(0) if self._trace.ran_on_gpu else value

    def run(self) -> Graph:
        trace, step = self._trace, self._step
        for value, storage in enumerate(step.storages, 1):
            if not self._values[value].before:
                self._made[storage.producer].append(value)
        for position, op in enumerate(step.operations):
            self._add(position, op)
        if not step.storages:
            self._add_weights()
        elif self._nodes:
            self._add_lifetimes()
        facts, has_dataflow = trace.facts, bool(step.storages)
        graph = Graph(
            self._nodes, self._values, step.operations, facts, trace.parameters, has_dataflow
        )
        return replace(graph, doubt=_STAND_IN_SPREAD * _dependent_share(graph, step))

    def _add(self, position: int, op: Operation) -> None:
        stage: Stage = "rerun" if op.recomputed else op.phase
        made = self._made.get(position, ())
        if op.user_range and op.user_range.startswith(_LOADING):
            batch = [value for value in made if self._values[value].role == "input"]
            self._nodes.append(Node(NOTHING, position, "other", writes=tuple(batch)))
            self._starts_us.append(op.start_us)
            return
        forward_id: int | None = position
        undoes_autocast = False
        if stage == "backward":
            forward_id = op.forward
            if forward_id is not None and op.call.name == "ToCopyBackward0":
                undoes_autocast = self._step.operations[forward_id].call.name not in CASTS
        key = (id(op.call), stage, op.autocast is not None, undoes_autocast)
        pieces = self._pieces.get(key)
        if pieces is None:
            pieces = self._pieces[key] = self._split(op.call, *key[1:])
        action, is_nested, _ = pieces[0]
        if is_nested:
            self._add_pieces(position, stage, forward_id, pieces)
            return
        if action.syncs and not self._would_sync(op, action):
            action = self._without_sync(action)
        if action.works and made and self._makes_on_host(op, made):
            action = self._without_works(action)
        updates = tuple([v + 1 for v in op.writes if v + 1 not in made]) if op.writes else ()
        writes = self._with_scratch(made, op.call, op.end_us) if len(made) > 1 else tuple(made)
        self._nodes.append(
            _node(
                (
                    action,
                    position,
                    stage,
                    _ids(op.reads),
                    writes,
                    updates,
                    (),
                    forward_id,
                    "each",
                    1,
                )
            )
        )
        self._starts_us.append(op.start_us)

    def _split(
        self, call: Call, stage: Stage, under_autocast: bool, undoes_autocast: bool
    ) -> list[_Piece]:
        """An autograd node or a Python function is its operators. Autocast's casts are apart."""
        pieces, first = [], 0
        is_autocast = under_autocast and _was_cast(call)
        if is_autocast or _is_split(call):
            for place, nested in _operators(call, 0):
                tensors = range(first, first := first + len(tensors_in(nested.inputs)))
                action = self._action(nested, stage, "fused")
                if nested.name in CASTS and (is_autocast or undoes_autocast):
                    action = replace(action, call=nested._replace(name=AUTOCAST))
                if action.works or action.syncs:
                    pieces.append(_Piece(action, place, tensors))
        dispatch = _DISPATCH.get(stage, "operator")
        if not pieces:
            return [_Piece(self._action(call, stage, dispatch))]
        return [
            pieces[0]._replace(action=replace(pieces[0].action, dispatch=dispatch)),
            *pieces[1:],
        ]

    def _action(self, call: Call, stage: Stage, dispatch: str) -> Action:
        # A dry run's update counts even for weights that it has not seen move to the GPU.
        is_update, trace = stage == "optimizer", self._trace
        on_host = stays_on_host(
            call, is_update, trace.ran_on_gpu or (trace.tells_devices and not is_update)
        )
        action = Action(call, () if on_host else count(call), dispatch, reads_back(call))
        if call.name.startswith("fsdp::"):  # its hooks run inside any autograd node
            return action.listed_as(FSDP_COPY)
        if call.name == ACCUMULATE_GRAD and self._is_no_weight(call):
            return replace(action, call=call._replace(name="gradient of an input"))
        return action

    def _is_no_weight(self, call: Call) -> bool:
        """Such as the embeddings under transformers' checkpointing. FSDP1's weights are flat."""
        shapes = [tensor.shape for tensor in tensors_in(call.inputs) if len(tensor.shape) > 1]
        return bool(shapes and self._weight_shapes) and shapes[0] not in self._weight_shapes

    def _makes_on_host(self, op: Operation, made: Sequence[int]) -> bool:
        """A factory's arguments do not tell its device."""
        return not op.reads and all(self._values[value].stream == HOST for value in made)

    def _would_sync(self, op: Operation, action: Action) -> bool:
        if uploads(action.call):  # the next batch's is why every step starts on an idle GPU
            return op.phase != "other"
        if self._trace.tells_devices and not self._trace.ran_on_gpu:
            return touches_gpu(action.call)
        return would_sync(self._step, op)

    def _add_pieces(
        self, position: int, stage: Stage, forward_id: int | None, pieces: list[_Piece]
    ) -> None:
        op, storages = self._step.operations[position], self._step.storages
        spans_us = op.child_spans_us or (op.start_us,) * 2 * pieces[-1].place
        ends_us = [spans_us[2 * piece.place - 1] for piece in pieces]
        made: list[list[int]] = [[] for _ in pieces]
        for value in self._made.get(position, ()):
            allocated_us = storages[value - 1].allocated_us or 0.0
            made[bisect_left(ends_us, allocated_us, hi=len(pieces) - 1)].append(value)
        nested = _ids(op.nested_reads)
        inputs = [] if nested else list(_ids(op.reads))
        for number, (action, place, tensors) in enumerate(pieces):
            if nested:
                reads = nested[tensors.start : tensors.stop]
            elif not only_delegates(op.call.name):
                reads = self._around_autocast(op, action.call, inputs, made[number])
            else:  # the trace does not say which nested call read what
                later = {value for values in made[number:] for value in values}
                reads = (UNKNOWN,) * len(tensors) + tuple(v for v in inputs if v not in later)
            if action.syncs and not self._would_sync(op, action):
                action = self._without_sync(action)
            updates = reads[:1] if action.call.name[-1] == "_" else ()
            own = made[number]
            writes = (
                self._with_scratch(own, action.call, ends_us[number])
                if len(own) > 1
                else tuple(own)
            )
            self._nodes.append(
                _node((action, position, stage, reads, writes, updates, (), forward_id, "each", 1))
            )
            self._starts_us.append(spans_us[2 * place - 2])

    def _around_autocast(
        self, op: Operation, call: Call, inputs: list[int], made: list[int]
    ) -> tuple[int, ...]:
        """The reads of a cast, whose copy then takes its place in `inputs`, or of the operator."""
        if call.name != AUTOCAST:
            return tuple(inputs)
        for at, (spec, read) in enumerate(zip(tensors_in(op.inputs), op.reads, strict=False)):
            if (spec,) == call.inputs[:1] and read is not None and inputs[at] == read + 1 and made:
                inputs[at] = made[0]
                parameter = self._values[read + 1].parameter
                self._values[made[0]] = self._values[made[0]]._replace(parameter=parameter)
                return (read + 1,)
        return ()

    def _with_scratch(self, made: Sequence[int], call: Call, end_us: float) -> tuple[int, ...]:
        """What a call frees before it returns counts as much as was alive at once.

        A library takes scratch memory by its own rules, and an allowance covers the target's.
        """
        storages = self._step.storages
        scratch = {v: s for v in made if ((s := storages[v - 1]).freed_us or math.inf) <= end_us}
        if not scratch:
            return tuple(made)
        results = tuple(value for value in made if value not in scratch)
        if any(word in nested.name for nested in call.walk() for word in _LIBRARY_CALLS):
            return results
        if len(scratch) == 1:
            return tuple(made)
        changes = [(storages[v - 1].allocated_us or 0.0, self._values[v].size_bytes) for v in made]
        changes += [(s.freed_us or 0.0, -self._values[v].size_bytes) for v, s in scratch.items()]
        peak_bytes = max(accumulate(change for _, change in sorted(changes)))
        extra_bytes = peak_bytes - sum(self._values[value].size_bytes for value in results)
        self._values.append(Value(extra_bytes, next(iter(scratch.values())).dtype))
        return (*results, len(self._values) - 1)

    def _add_lifetimes(self) -> None:
        """The trace knows when each storage was freed, also where no kernel shows why."""
        nodes, storages = self._nodes, self._step.storages
        starts_us = list(accumulate(self._starts_us, max))
        holds: dict[int, list[int]] = defaultdict(list)
        for value, storage in enumerate(storages, 1):
            if storage.freed_us is not None:
                at = max(bisect_right(starts_us, storage.freed_us) - 1, 0)
                if value not in nodes[at].reads and value not in nodes[at].writes:
                    holds[at].append(value)
        for at, held in holds.items():
            nodes[at] = _node((*nodes[at][:6], tuple(held), *nodes[at][7:]))
        for value in self._made.get(None, ()):  # between two operations, as a batch is
            at = bisect_right(starts_us, storages[value - 1].allocated_us or 0.0)
            if at < len(nodes):
                nodes[at] = nodes[at]._replace(writes=(*nodes[at].writes, value))

    def _add_weights(self) -> None:
        for position, (_, _, shape, dtype, _) in enumerate(self._trace.parameters):
            size_bytes = math.prod(shape) * dtype_bytes(dtype)
            self._values.append(Value(size_bytes, dtype, "parameter", position, True, True))
        for at, node in enumerate(self._nodes):
            if node.action.call.name == ACCUMULATE_GRAD:
                for gradient in tensors_in(node.action.call.inputs)[:1]:
                    self._values.append(Value(gradient.size_bytes, gradient.dtype, "gradient"))
                    self._nodes[at] = node._replace(writes=(len(self._values) - 1,))


def _dependent_share(graph: Graph, step: Step) -> float:
    """The share of the step's work that depends on a dry run's stand-in values."""
    if not (dependent := set[int]().union(*dependent_work(step).values())):
        return 0.0
    efforts = [
        (max(work.flops / _FLOPS_PER_BYTE, work.moved_bytes), node.op in dependent)
        for node in graph.nodes
        for work in node.action.works
    ]
    return sum(effort for effort, depends in efforts if depends) / (sum(e for e, _ in efforts) or 1)


def _ids(storages: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple([UNKNOWN if storage is None else storage + 1 for storage in storages])


def _was_cast(call: Call) -> bool:
    """Autocast shows as casts, followed by a second call of the same operator in other dtypes."""

    def dtypes(call: Call) -> list[str]:
        return [spec.dtype for spec in tensors_in(call.inputs)]

    again = [dtypes(child) for child in call.children if child.name == call.name]
    return any(len(inner) == len(dtypes(call)) and inner != dtypes(call) for inner in again)


def _is_split(call: Call) -> bool:
    return (
        only_delegates(call.name) and call.name != ACCUMULATE_GRAD and not is_compiled_graph(call)
    )


def _operators(call: Call, place: int) -> Iterator[tuple[int, Call]]:
    """The outermost operators below `call`, each with its position in the walk."""
    place += 1
    for child in call.children:
        yield from _operators(child, place) if only_delegates(child.name) else [(place, child)]
        place += sum(1 for _ in child.walk())
