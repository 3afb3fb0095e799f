"""ZeRO, FSDP and HSDP: each rank owns a shard of the weights, their gradients and their state.

They differ in what stays whole between uses: under ZeRO the gathered weights, and in its first
stage the gradients too. Under expert parallelism a unit has two parts: its experts are sharded and
reduced apart, over the GPUs that hold the same ones.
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
from optracker.prediction.memory import CACHE
from optracker.prediction.passes.parallel.collectives import (
    ModelPass,
    accumulates,
    communicating,
    expert_gpus_of,
    gradient_of,
    model_passes,
    same_experts,
    waiting,
)
from optracker.prediction.passes.resizing import resized_action
from optracker.prediction.timing.collectives import Collective
from optracker.trace import dtype_bytes

# FSDP2's hooks, for each collective: 40 plain operations under a fake process group.
FSDP_HOST_MS = 0.3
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
        is_flat: Whether a unit's weights are views of one tensor, as in FSDP1. FSDP2 copies them
            out of the buffer that it gathers.
    """

    stage: Literal[1, 2, 3]
    shards: Group
    replicas: Group = Group(1)
    gathered: str | None = None
    reduced: str | None = None
    recorded: int = 1
    defers: bool = False
    reshards: bool = True
    is_flat: bool = False

    def groups(self, expert_gpus: int) -> tuple[Group, Group]:
        """The shards and the replicas of a weight that is divided between `expert_gpus`."""
        shards = same_experts(self.shards, expert_gpus)
        return shards, same_experts(self.replicas, expert_gpus * shards.gpus // self.shards.gpus)


class _Part(NamedTuple):
    """The weights of a unit that are gathered and reduced together."""

    unit: str
    expert_gpus: int


def shard(graph: Graph, sharding: Sharding) -> Graph:
    sharder = _Sharder(graph, sharding)
    sharder.divide_state()
    if sharding.shards.gpus * sharding.replicas.gpus > 1:
        sharder.communicate()
    lacks_units = graph.facts.sharded_modules is None and not graph.facts.deepspeed
    assumed = sharding.stage == 3 and sharding.shards.gpus > 1 and lacks_units
    note = _ASSUMED if sharding.reshards else _NOT_DEEPSPEED
    return sharder.draft.finish(note if assumed else None)


def sharded_units(graph: Graph) -> tuple[str, ...] | None:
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
        self._block_of = block_finder(graph.parameters, sharded_units(graph))
        self._numbered_block_of = block_finder(graph.parameters)
        # A trace that was sharded already holds the buffers, and the kernels that fill them.
        self._own = sharding.recorded == 1
        self._communicating, self._copy = cache(communicating), cache(_copy)
        self._groups = cache(sharding.groups)
        self._gathered: dict[str, list[int]] = {}
        self._unreduced: dict[_Part, int] = {}
        self._shards_bytes: dict[_Part, float] = defaultdict(float)
        self._made: set[int] = set()
        self._weights_bytes: dict[str, Counter[int]] = defaultdict(Counter)
        self._all_weights_bytes = 0
        for value in graph.values:
            if value.role == "parameter" and not self._is_ready(value):
                module = (
                    None if value.parameter is None else graph.parameters[value.parameter].module
                )
                unit = self._block_of(module) or ROOT
                size_bytes = round(_as(value, sharding.gathered).size_bytes * sharding.recorded)
                parts = self._weights_bytes[unit]
                parts[expert_gpus_of(graph, value)] += size_bytes * self._copies_in(unit, value)
                self._all_weights_bytes += size_bytes * value.copies

    def _shards(self, value: Value) -> int:
        return self._groups(expert_gpus_of(self._graph, value))[0].gpus

    def _is_ready(self, weight: Value) -> bool:
        """Whether it is an expert's that is whole on its GPU, in the dtype that forward needs."""
        is_whole = expert_gpus_of(self._graph, weight) > 1 and self._shards(weight) == 1
        return is_whole and _as(weight, self._how.gathered).dtype == weight.dtype

    def _copies_in(self, unit: str, value: Value) -> int:
        """A unit around folded blocks holds all copies of their values. One inside holds one."""
        return 1 if self._numbered_block_of(unit) else value.copies

    def divide_state(self) -> None:
        draft, values, recorded = self.draft, self._graph.values, self._how.recorded
        shares = [recorded / self._shards(value) for value in values]
        temporaries, smaller = set[int](), cache(resized_action)
        for at, node in enumerate(draft.nodes):
            if node.stage == "optimizer" and node.action.works:
                share = recorded / self._how.shards.gpus
                if any(shares[value] != share for value in node.reads):
                    left_bytes = sum(values[v].size_bytes * shares[v] for v in node.reads)
                    share = left_bytes / (sum(values[v].size_bytes for v in node.reads) or 1)
                draft.nodes[at] = node.doing(smaller(node.action, share))
                temporaries.update(node.writes)
        for at, value in enumerate(draft.values):
            if value.role == "gradient" and self._how.stage == 1:
                draft.values[at] = _as(value, self._how.reduced)
            elif value.role in ("parameter", "gradient", "optimizer_state") or at in temporaries:
                is_reduced = value.role == "gradient" and self._shards(value) > 1
                stream = "gradients" if is_reduced else value.stream
                draft.values[at] = value.scaled(shares[at])._replace(stream=stream)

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
        if self._how.stage == 3 and self._how.is_flat:
            # Its rate limiter lets the host free one more unit than the GPU has finished with.
            units = (parts.total() for unit, parts in self._weights_bytes.items() if unit != ROOT)
            self._buffer(max(units, default=0), CACHE)

    def _spans(self, model_pass: ModelPass) -> dict[str, range]:
        """The nodes of each unit, in the order in which they run. The root encloses the others."""
        graph, first, last = self._graph, dict[str, int](), dict[str, int]()
        for at in model_pass.positions:
            unit = self._block_of(running_in(graph, graph.nodes[at])) or ROOT
            first.setdefault(unit, at)
            last[unit] = at
        spans = {unit: range(at, last[unit] + 1) for unit, at in first.items() if unit != ROOT}
        return {ROOT: model_pass.positions, **spans}

    def _gather(self, model_pass: ModelPass, spans: dict[str, range], keeps: bool) -> None:
        """Gather each unit while the one before it runs. If it `keeps`, some stay for backward."""
        draft, nodes, is_brief = self.draft, self._graph.nodes, self._how.stage == 3
        batches: Literal["each", "first"] = "each" if is_brief else "first"
        copies_out = is_brief and not self._how.is_flat
        # In forward, FSDP2 allocates a buffer at its unit's start and frees it after the next copy.
        lags = copies_out and not model_pass.backward
        prefetch, lagging = model_pass.positions.start, list[int]()
        for unit, span in spans.items():
            if not (parts := +self._weights_bytes[unit]):
                continue
            if not (model_pass.backward and unit in self._gathered):
                arrived = []
                for expert_gpus, size_bytes in sorted(parts.items()):
                    arrived.append(self._buffer(size_bytes * (is_brief and not lags), "weights"))
                    shards, gather = self._groups(expert_gpus)[0], NOTHING
                    if shards.gpus > 1 or expert_gpus == 1:
                        collective = CollectiveOp("all_gather", size_bytes, shards, FSDP_HOST_MS)
                        gather = self._communicating(collective)
                    draft.before[prefetch].append(
                        _in(batches, nodes[prefetch].beside(gather, (), arrived[-1:]))
                    )
                copied = [self._buffer(parts.total(), "compute")] if copies_out else []
                self._gathered[unit], reads = copied or arrived, arrived + lagging
                lagging = [self._buffer(parts.total(), "weights")] if lags else []
                unpack = self._copy(parts.total() * self._own * copies_out, 1.0)
                copying = nodes[span.start].beside(unpack, reads, copied + lagging, FSDP_COPY)
                draft.before[span.start].append(_in(batches, copying))
                prefetch = span.start
            if is_brief and not (keeps and (unit == ROOT or not self._how.reshards)):
                draft.after[span[-1]].append(waiting(nodes[span[-1]], self._gathered.pop(unit)))
        if lagging:  # The last one is freed when the model returns.
            inside = (at for at in reversed(model_pass.positions) if self._is_in_model(nodes[at]))
            end = max(next(inside, prefetch), prefetch)
            draft.after[end].append(waiting(nodes[end], lagging))

    def _is_in_model(self, node: Node) -> bool:
        return self._graph.module_of(node) is not None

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
        packed_unit = None
        for part in sorted(wholes, key=lambda part: (ends[part.unit], part.unit == ROOT, part)):
            end, (shards, replicas) = ends[part.unit], self._groups(part.expert_gpus)
            node, values = graph.nodes[end], list(wholes[part].values())
            size_bytes = sum(_as(value, how.reduced or how.gathered).size_bytes for value in values)
            held = list(wholes[part])
            if defers:
                held = [self._keep_whole(part, end, size_bytes)]
                if not model_pass.is_last:
                    continue
                del self._unreduced[part]
            packed = self._buffer(size_bytes * (how.stage > 1), "compute")
            pack = self._copy(
                size_bytes * self._own, sum(v.size_bytes for v in values) / size_bytes
            )
            # The buffers of the unit before are free once their collectives are through.
            freed = previous if part.unit != packed_unit else []
            added = [node.beside(pack, [*held, *freed], [packed], FSDP_COPY)]
            for kind, group, sent_bytes in (
                (_SCATTER, shards, size_bytes),
                (_REDUCE, replicas, size_bytes / shards.gpus),
            ):
                if group.gpus > 1:
                    sent.append(draft.add(Value(0)))
                    action = self._communicating(
                        CollectiveOp(kind, sent_bytes, group, FSDP_HOST_MS)
                    )
                    added.append(node.beside(action, [packed], sent[-1:]))
            draft.after[end] += (_in(batches, each) for each in added)
            previous = [*previous, packed] if part.unit == packed_unit else [packed]
            packed_unit = part.unit
        end = model_pass.positions[-1]
        draft.after[end].append(_in(batches, waiting(graph.nodes[end], sent + previous)))

    def _keep_whole(self, part: _Part, end: int, size_bytes: float) -> int:
        """Add up a part's whole gradients. The value is what they take beyond their shards."""
        draft, graph, node = self.draft, self._graph, self._graph.nodes[end]
        if part not in self._unreduced:
            is_recorded = not self._own and (graph.facts.accumulation or 1) > 1
            more_bytes = 0 if is_recorded else max(size_bytes - self._shards_bytes[part], 0)
            self._unreduced[part] = draft.add(Value(more_bytes, role="unreduced_gradient"))
            made = node.beside(NOTHING, (), [self._unreduced[part]])
            draft.after[end].append(_in("first", made))
        draft.after[end].append(
            node.beside(self._copy(size_bytes * self._own, 2.0), added=FSDP_COPY)
        )
        return self._unreduced[part]

    def _whole_gradients(self, model_pass: ModelPass) -> dict[_Part, dict[int, Value]]:
        """Make each unit's gradients temporaries, from which AccumulateGrad makes the shards."""
        draft, graph, how = self.draft, self._graph, self._how
        wholes: dict[_Part, dict[int, Value]] = defaultdict(dict)
        names, shards = {}, {}
        self._shards_bytes.clear()
        for at in model_pass.positions:
            node = graph.nodes[at]
            if not accumulates(node) or (gradient := gradient_of(graph, node)) is None:
                continue
            value, held = _as(graph.values[gradient], how.gathered), gradient
            expert_gpus = expert_gpus_of(graph, value)
            groups = self._groups(expert_gpus)
            if expert_gpus > 1 and not (value.size_bytes and groups[0].gpus * groups[1].gpus > 1):
                continue  # another GPU's expert, or one that no other GPU has
            if how.stage > 1 and self._own and value.role == "gradient":
                if gradient in self._made or value.before:
                    held = node.reads[0]
                    draft.nodes[at] = node.doing(resized_action(node.action, 1 / groups[0].gpus))
                else:
                    held = names[gradient] = draft.add(
                        value.temporary()._replace(role="communication")
                    )
                    shards[at] = gradient
                    self._made.add(gradient)
            unit = self._block_of(graph.module_of(node)) or ROOT
            copies = self._copies_in(unit, value)
            part = _Part(unit, expert_gpus)
            wholes[part][held] = value.scaled(copies)
            self._shards_bytes[part] += draft.values[gradient].size_bytes * copies
        for at in model_pass.positions if names else ():
            node = draft.nodes[at].renamed(names)
            draft.nodes[at] = (
                node._replace(writes=(*node.writes, shards[at])) if at in shards else node
            )
        return wholes

    def _buffer(self, size_bytes: float, stream: str) -> int:
        return self.draft.add(Value(size_bytes * self._own, role="communication", stream=stream))


def running_in(graph: Graph, node: Node) -> str | None:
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
