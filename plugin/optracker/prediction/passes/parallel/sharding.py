"""ZeRO, FSDP and HSDP: each rank owns a shard of the weights, their gradients and their state.

They differ in what stays whole between uses: under ZeRO the gathered weights, and in its first
stage the gradients too.
"""

from collections import Counter, defaultdict
from functools import cache
from itertools import zip_longest
from typing import Literal, NamedTuple

from optracker.costs.arguments import FLOATS
from optracker.costs.work import streaming
from optracker.prediction.graph import (
    FSDP_COPY,
    FUSED,
    NOTHING,
    Action,
    CollectiveOp,
    Draft,
    Graph,
    Group,
    Node,
    Value,
)
from optracker.prediction.graph.blocks import ROOT, block_finder, blocks_of
from optracker.prediction.passes.parallel.collectives import (
    ModelPass,
    accumulates,
    communicating,
    gradient_of,
    model_passes,
    waiting,
)
from optracker.prediction.passes.resizing import resized_action
from optracker.prediction.timing.collectives import Collective
from optracker.trace import dtype_bytes

# FSDP2's hooks, for each collective: 40 plain operations under a fake process group.
_HOST_MS = 0.3
_SCATTER: Collective = "reduce_scatter"
_REDUCE: Collective = "all_reduce"
_ASSUMED = "FSDP is taken to wrap each block as a unit. Without a wrap policy it needs more memory."
_NOT_DEEPSPEED = (
    "zero2 is predicted as FSDP runs it, which gathers each block in every batch. For DeepSpeed's, "
    "which gathers once a step, trace the job with DeepSpeed."
)


class Sharding(NamedTuple):
    """How the weights, the gradients and the optimizer's state are sharded.

    Attributes:
        stage: ZeRO's. FSDP is the third.
        replicas: Under HSDP, the ranks that hold the same shard.
        gathered, reduced: The dtypes of what is sent. None is each weight's own.
        recorded: The shards under which the trace was taken.
        defers: Whether the gradients stay whole until a step's last batch, as under `no_sync`.
        reshards: Whether the third stage frees a unit's weights between forward and backward.
    """

    stage: Literal[1, 2, 3]
    shards: Group
    replicas: Group = Group(1)
    gathered: str | None = None
    reduced: str | None = None
    recorded: int = 1
    defers: bool = False
    reshards: bool = True


def shard(graph: Graph, sharding: Sharding) -> Graph:
    sharder = _Sharder(graph, sharding)
    sharder.divide_state()
    if sharding.shards.gpus * sharding.replicas.gpus > 1:
        sharder.communicate()
    lacks_units = graph.facts.sharded_modules is None and not graph.facts.deepspeed
    assumed = sharding.stage == 3 and sharding.shards.gpus > 1 and lacks_units
    note = _ASSUMED if sharding.reshards else _NOT_DEEPSPEED
    return sharder.draft.finish(note if assumed else None)


def _units(graph: Graph) -> tuple[str, ...] | None:
    """The modules that the job shards or, if it shards none, those that its framework would."""
    facts = graph.facts
    by_accelerate = facts.framework in ("transformers", "accelerate") and not facts.deepspeed
    if facts.sharded_modules is None and by_accelerate and facts.embedding_modules:
        return (*blocks_of(graph.parameters), *facts.embedding_modules)
    return facts.sharded_modules


class _Sharder:
    def __init__(self, graph: Graph, sharding: Sharding) -> None:
        self.draft = Draft(graph)
        self._graph, self._how = graph, sharding
        self._block_of = block_finder(graph.parameters, _units(graph))
        self._numbered_block_of = block_finder(graph.parameters)
        # A trace that was sharded already holds the buffers, and the kernels that fill them.
        self._own = sharding.recorded == 1
        self._communicating, self._copy = cache(communicating), cache(_copy)
        self._gathered: dict[str, int] = {}
        self._unreduced: dict[str, int] = {}
        self._shards_bytes: dict[str, float] = defaultdict(float)
        self._made: set[int] = set()
        self._weights_bytes: Counter[str] = Counter()
        self._all_weights_bytes = 0
        for value in graph.values:
            if value.role == "parameter":
                module = (
                    None if value.parameter is None else graph.parameters[value.parameter].module
                )
                unit = self._block_of(module) or ROOT
                size_bytes = round(_as(value, sharding.gathered).size_bytes * sharding.recorded)
                self._weights_bytes[unit] += size_bytes * self._copies_in(unit, value)
                self._all_weights_bytes += size_bytes * value.copies

    def _copies_in(self, unit: str, value: Value) -> int:
        """A unit around folded blocks holds all copies of their values. One inside holds one."""
        return 1 if self._numbered_block_of(unit) else value.copies

    def divide_state(self) -> None:
        draft, share = self.draft, self._how.recorded / self._how.shards.gpus
        temporaries, smaller = set[int](), cache(resized_action)
        for at, node in enumerate(draft.nodes):
            if node.stage == "optimizer" and node.action.works:
                draft.nodes[at] = node.doing(smaller(node.action, share))
                temporaries.update(node.writes)
        for at, value in enumerate(draft.values):
            if value.role == "gradient" and self._how.stage == 1:
                draft.values[at] = _as(value, self._how.reduced)
            elif value.role in ("parameter", "gradient", "optimizer_state") or at in temporaries:
                is_reduced = value.role == "gradient" and self._how.shards.gpus > 1
                stream = "gradients" if is_reduced else value.stream
                draft.values[at] = value.scaled(share)._replace(stream=stream)

    def communicate(self) -> None:
        found = model_passes(self._graph)
        is_fresh = True
        for model_pass, following in zip_longest(found, found[1:]):
            spans = self._spans(model_pass)
            if self._how.stage == 3 or is_fresh:
                self._gather(model_pass, spans, keeps=bool(following and following.backward))
            is_fresh = model_pass.is_last
            if model_pass.backward and (self._how.stage > 1 or model_pass.is_last):
                self._reduce(model_pass, spans)
        if self._how.stage < 3 and self._own:
            whole = Value(self._all_weights_bytes, role="communication", before=True, after=True)
            self.draft.add(whole)

    def _spans(self, model_pass: ModelPass) -> dict[str, range]:
        """The nodes of each unit, in the order in which they run. The root encloses the others."""
        graph, first, last = self._graph, dict[str, int](), dict[str, int]()
        for at in model_pass.positions:
            unit = self._block_of(_running_in(graph, graph.nodes[at])) or ROOT
            first.setdefault(unit, at)
            last[unit] = at
        spans = {unit: range(at, last[unit] + 1) for unit, at in first.items() if unit != ROOT}
        return {ROOT: model_pass.positions, **spans}

    def _gather(self, model_pass: ModelPass, spans: dict[str, range], keeps: bool) -> None:
        """Gather each unit while the one before it runs. If it `keeps`, some stay for backward."""
        draft, nodes, is_brief = self.draft, self._graph.nodes, self._how.stage == 3
        batches: Literal["each", "first"] = "each" if is_brief else "first"
        prefetch = model_pass.positions.start
        for unit, span in spans.items():
            if not (size_bytes := self._weights_bytes[unit]):
                continue
            if not (model_pass.backward and unit in self._gathered):
                whole = self._gathered[unit] = self._buffer(size_bytes * is_brief, "weights")
                gather = self._communicating(
                    CollectiveOp("all_gather", size_bytes, self._how.shards, _HOST_MS)
                )
                unpack = self._copy(size_bytes * self._own * is_brief, 1.0)
                draft.before[prefetch].append(
                    _in(batches, nodes[prefetch].beside(gather, (), [whole]))
                )
                draft.before[span.start].append(
                    _in(batches, nodes[span.start].beside(unpack, [whole], (), FSDP_COPY))
                )
                prefetch = span.start
            if is_brief and not (keeps and (unit == ROOT or not self._how.reshards)):
                draft.after[span[-1]].append(waiting(nodes[span[-1]], [self._gathered.pop(unit)]))

    def _reduce(self, model_pass: ModelPass, spans: dict[str, range]) -> None:
        """A unit's gradients are packed and scattered when its backward ends."""
        draft, how, graph = self.draft, self._how, self._graph
        batches: Literal["each", "last"] = "each" if how.stage > 1 else "last"
        if defers := how.defers and how.stage > 1:
            batches = "last"
        wholes = self._whole_gradients(model_pass)
        ends = {unit: span[-1] for unit, span in spans.items()}
        sent: list[int] = []
        previous: list[int] = []
        for unit in sorted(wholes, key=lambda unit: (ends[unit], unit == ROOT)):
            node, values = graph.nodes[ends[unit]], list(wholes[unit].values())
            size_bytes = sum(_as(value, how.reduced or how.gathered).size_bytes for value in values)
            held = list(wholes[unit])
            if defers:
                held = [self._keep_whole(unit, ends[unit], size_bytes)]
                if not model_pass.is_last:
                    continue
                del self._unreduced[unit]
            packed = self._buffer(size_bytes * (how.stage > 1), "compute")
            pack = self._copy(
                size_bytes * self._own, sum(v.size_bytes for v in values) / size_bytes
            )
            # The buffer before is free once its collective is through.
            added = [node.beside(pack, [*held, *previous], [packed], FSDP_COPY)]
            for kind, group, sent_bytes in (
                (_SCATTER, how.shards, size_bytes),
                (_REDUCE, how.replicas, size_bytes / how.shards.gpus),
            ):
                if group.gpus > 1:
                    sent.append(draft.add(Value(0)))
                    action = self._communicating(CollectiveOp(kind, sent_bytes, group, _HOST_MS))
                    added.append(node.beside(action, [packed], sent[-1:]))
            draft.after[ends[unit]] += (_in(batches, each) for each in added)
            previous = [packed]
        end = model_pass.positions[-1]
        draft.after[end].append(_in(batches, waiting(graph.nodes[end], sent + previous)))

    def _keep_whole(self, unit: str, end: int, size_bytes: float) -> int:
        """Add up a unit's whole gradients. The value is what they take beyond their shards."""
        draft, graph, node = self.draft, self._graph, self._graph.nodes[end]
        if unit not in self._unreduced:
            is_recorded = not self._own and (graph.facts.accumulation or 1) > 1
            more_bytes = 0 if is_recorded else max(size_bytes - self._shards_bytes[unit], 0)
            self._unreduced[unit] = draft.add(Value(more_bytes, role="unreduced_gradient"))
            made = node.beside(NOTHING, (), [self._unreduced[unit]])
            draft.after[end].append(_in("first", made))
        draft.after[end].append(
            node.beside(self._copy(size_bytes * self._own, 2.0), added=FSDP_COPY)
        )
        return self._unreduced[unit]

    def _whole_gradients(self, model_pass: ModelPass) -> dict[str, dict[int, Value]]:
        """Make each unit's gradients temporaries, from which AccumulateGrad makes the shards."""
        draft, graph, how = self.draft, self._graph, self._how
        wholes: dict[str, dict[int, Value]] = defaultdict(dict)
        names, shards = {}, {}
        self._shards_bytes.clear()
        for at in model_pass.positions:
            node = graph.nodes[at]
            if not accumulates(node) or (gradient := gradient_of(graph, node)) is None:
                continue
            value, held = _as(graph.values[gradient], how.gathered), gradient
            if how.stage > 1 and self._own and value.role == "gradient":
                if gradient in self._made or value.before:
                    held = node.reads[0]
                    draft.nodes[at] = node.doing(resized_action(node.action, 1 / how.shards.gpus))
                else:
                    held = names[gradient] = draft.add(
                        value.temporary()._replace(role="communication")
                    )
                    shards[at] = gradient
                    self._made.add(gradient)
            unit = self._block_of(graph.module_of(node)) or ROOT
            copies = self._copies_in(unit, value)
            wholes[unit][held] = value.scaled(copies)
            self._shards_bytes[unit] += draft.values[gradient].size_bytes * copies
        for at in model_pass.positions if names else ():
            node = draft.nodes[at].renamed(names)
            draft.nodes[at] = (
                node._replace(writes=(*node.writes, shards[at])) if at in shards else node
            )
        return wholes

    def _buffer(self, size_bytes: float, stream: str) -> int:
        return self.draft.add(Value(size_bytes * self._own, role="communication", stream=stream))


def _running_in(graph: Graph, node: Node) -> str | None:
    """A fused kernel counts for its largest operation, but runs in the module of its last."""
    if node.action.call.name != FUSED or node.forward_id is None:
        return graph.module_of(node)
    return graph.operations[max(node.forward_id, ~node.forward_id)].module


def _as(value: Value, dtype: str | None) -> Value:
    return value.in_dtype(dtype) if dtype and value.dtype in FLOATS else value


def _copy(written_bytes: float, read_share: float) -> Action:
    elements = written_bytes / dtype_bytes("bfloat16")
    works = [streaming("concatenate", elements, "bfloat16", 1 + read_share)] if elements else []
    return Action.of(FSDP_COPY.name, *works)


def _in(batches: Literal["each", "first", "last"], node: Node) -> Node:
    return node._replace(batches=batches)
