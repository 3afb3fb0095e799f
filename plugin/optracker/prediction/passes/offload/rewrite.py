"""The copies and the update of offload, as DeepSpeed and FSDP issue them.

Each unit's weights are copied while the unit before it runs, and its gradients when its backward
ends. Then the CPU updates the weights, and the GPU waits.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import zip_longest
from typing import Literal, NamedTuple

from optracker.prediction.graph import Action, CollectiveOp, Draft, Graph, Group, Node, Value
from optracker.prediction.graph.blocks import ROOT
from optracker.prediction.passes.offload.state import FP32_BYTES, Offloading, State, Unit
from optracker.prediction.passes.parallel.collectives import (
    ModelPass,
    accumulates,
    communicating,
    model_passes,
    waiting,
)
from optracker.prediction.passes.parallel.sharding import FSDP_HOST_MS, running_in
from optracker.prediction.timing.offload import HostOp
from optracker.trace import Call

_Batches = Literal["each", "first", "last"]
_SYNC = Action(Call(""), syncs=True)


class _Traffic(NamedTuple):
    """Work for a unit's gradients. If it `blocks`, the next kernel waits for it."""

    kind: HostOp
    size_bytes: float
    batches: _Batches = "each"
    blocks: bool = False


def offload(graph: Graph, how: Offloading) -> Graph:
    offloader, found, start = _Offloader(graph, how), model_passes(graph), 0
    for model_pass, following in zip_longest(found, found[1:]):
        spans = offloader.spans(model_pass)
        if how.weights and (how.stage > 1 or model_pass is found[0]):
            offloader.load(model_pass, spans, keeps=bool(following and following.backward))
        if model_pass.backward:
            offloader.store(model_pass, spans, start)
            start = model_pass.positions.stop
        if model_pass.is_last:
            offloader.update(model_pass)
    return offloader.draft.finish()


def update_of(graph: Graph, backward: ModelPass) -> list[int]:
    """The optimizer's nodes after a backward pass. One outside all folded blocks comes first."""
    found = []
    for at in range(backward.positions.stop, len(graph.nodes)):
        if (stage := graph.nodes[at].stage) == "backward":
            break
        if stage == "optimizer":
            found.append(at)
    return sorted(found, key=lambda at: graph.nodes[at].op in graph.standing)


def blocking(draft: Draft, beside: Node, kind: HostOp, size_bytes: float, ranks: int) -> list[Node]:
    """The node of a copy or an update, and the one that waits for it."""
    done = [draft.add(Value(0))]
    return [beside.beside(_action(kind, size_bytes, ranks), (), done), waiting(beside, done)]


@lru_cache(maxsize=4096)
def _action(kind: HostOp, size_bytes: float, ranks: int, host_ms: float = 0.0) -> Action:
    return communicating(CollectiveOp(kind, round(size_bytes), Group(ranks), host_ms))


class _Offloader:
    def __init__(self, graph: Graph, how: Offloading) -> None:
        self.draft, self._graph, self._how = Draft(graph), graph, how
        self._state = State(graph, how)
        self._state.move(self.draft)
        self._loaded: dict[str, int] = {}

    def spans(self, model_pass: ModelPass) -> dict[str, range]:
        """The nodes of each unit, in the order in which they run. The root encloses the others."""
        graph, first, last = self._graph, dict[str, int](), dict[str, int]()
        for at in model_pass.positions:
            if (node := graph.nodes[at]).action.works or accumulates(node):
                name = self._state.unit_of(running_in(graph, node))
                first.setdefault(name, at)
                last[name] = at
        spans = {name: range(at, last[name] + 1) for name, at in first.items() if name != ROOT}
        return {ROOT: model_pass.positions, **spans}

    def load(self, model_pass: ModelPass, spans: dict[str, range], keeps: bool) -> None:
        """Copy each unit while the one before it runs. If it `keeps`, some stay for backward."""
        draft, nodes, how = self.draft, self._graph.nodes, self._how
        batches: _Batches = "each" if how.stage > 1 else "first"
        has_buffers = how.stage > 1 and not how.has_masters  # DeepSpeed's are counted already
        hooks_ms = (
            FSDP_HOST_MS if how.shards == 1 else 0.0
        )  # Sharding counts them with its gathers.
        prefetch = model_pass.positions.start
        for name, span in spans.items():
            if not (unit := self._state.units[name]).kept_bytes:
                continue
            if not (model_pass.backward and name in self._loaded):
                size_bytes = (unit.whole_bytes or unit.kept_bytes) * has_buffers
                loaded = self._loaded[name] = draft.add(Value(size_bytes, role="communication"))
                action = _action("to_gpu", unit.kept_bytes, how.ranks, hooks_ms)
                copy, wait = nodes[prefetch].beside(action, (), [loaded]), nodes[span.start]
                draft.before[prefetch].append(copy._replace(batches=batches))
                draft.before[span.start].append(waiting(wait, [loaded])._replace(batches=batches))
                prefetch = span.start
            if not (keeps and (name == ROOT or how.stage < 3)):
                held = [self._loaded.pop(name)]
                draft.after[span[-1]].append(
                    waiting(nodes[span[-1]], held if unit.whole_bytes else ())
                )

    def store(self, backward: ModelPass, spans: dict[str, range], start: int) -> None:
        """Copy each unit's gradients when its backward ends. The batch begins at `start`."""
        draft, nodes, how = self.draft, self._graph.nodes, self._how
        made = self._gradients_on_gpu(range(start, backward.positions.stop))
        sent: dict[_Batches, list[int]] = defaultdict(list)
        # The first stage reduces only when backward has ended.
        units = self._learning(backward) if how.stage > 1 else {ROOT: self._trained(backward)}
        for name, unit in units.items():
            end = spans[name][-1]
            for kind, size_bytes, batches, blocks in self._traffic(unit):
                if (batches == "last" and not backward.is_last) or (batches == "first" and start):
                    continue
                added = blocking(draft, nodes[end], kind, size_bytes, how.ranks)
                if not blocks:
                    sent[batches] += added.pop().reads
                elif kind == "cpu":
                    added.append(nodes[end].beside(_SYNC))
                draft.after[end] += (node._replace(batches=batches) for node in added)
            if how.library != "fsdp1":  # which keeps them all until backward ends
                draft.after[end].append(waiting(nodes[end], made.pop(name, ())))
        end = backward.positions[-1]
        sent["each"] += (value for values in made.values() for value in values)
        for batches, values in sent.items():
            if values:
                draft.after[end].append(waiting(nodes[end], values)._replace(batches=batches))

    def _learning(self, backward: ModelPass) -> dict[str, Unit]:
        """The units that get gradients in a pass. The root's come last."""
        graph, state = self._graph, self._state
        nodes = filter(accumulates, (graph.nodes[at] for at in backward.positions))
        names = sorted(
            dict.fromkeys(state.unit_of(graph.module_of(n)) for n in nodes), key=_is_root
        )
        return {name: state.units[name] for name in names if state.units[name].trained_bytes}

    def _trained(self, backward: ModelPass) -> Unit:
        """Those units as one."""
        units = self._learning(backward).values()
        return Unit(
            trained_bytes=sum(unit.trained_bytes * unit.copies for unit in units),
            trained_elements=sum(unit.trained_elements * unit.copies for unit in units),
        )

    def _gradients_on_gpu(self, batch: range) -> dict[str, list[int]]:
        """The gradients that a batch makes become temporaries, which are listed by their unit."""
        draft, graph = self.draft, self._graph
        names, made = dict[int, int](), defaultdict[str, list[int]](list)
        for at in batch if self._how.stage > 1 else ():
            for number in graph.nodes[at].writes:
                if (value := graph.values[number]).role == "gradient" and number not in names:
                    passing = value._replace(role="unreduced_gradient", before=False, after=False)
                    names[number] = draft.add(passing)
                    made[self._state.owner_of(value)].append(names[number])
            draft.nodes[at] = draft.nodes[at].renamed(names)
        return made

    def _traffic(self, unit: Unit) -> Iterator[_Traffic]:
        how, size_bytes = self._how, unit.trained_bytes
        # What all batches but the first do is spread over them all.
        later_bytes = size_bytes * (how.batches - 1) / how.batches
        if how.library == "deepspeed":  # The batches add up on the GPU, and wait on the host.
            buffers = self._graph.facts.deepspeed
            blocks = buffers is not None and how.stage < 3 and not buffers.overlaps
            if how.stage == 3 or (how.stage == 2 and how.batches > 1):
                yield _Traffic(
                    "to_gpu", size_bytes if how.stage == 3 else later_bytes, "each", blocks
                )
                yield _Traffic("to_host", size_bytes, "each", blocks)
            yield _Traffic("to_host", FP32_BYTES * unit.trained_elements, "last", blocks)
        elif how.defers or how.stage == 1 or how.batches == 1:
            yield _Traffic("to_host", size_bytes, "last")
        elif how.library == "fsdp1":
            yield _Traffic("to_host", size_bytes)
        else:  # FSDP2 adds on the CPU, so backward stands still until each copy has arrived.
            yield _Traffic("to_host", size_bytes, "first")
            yield _Traffic("to_host", later_bytes, blocks=True)
            yield _Traffic("cpu", 3 * later_bytes, blocks=True)

    def update(self, backward: ModelPass) -> None:
        draft, graph, how = self.draft, self._graph, self._how
        if not (positions := update_of(graph, backward)):
            return
        nodes, trained = [graph.nodes[at] for at in positions], self._trained(backward)
        if how.library == "deepspeed":
            # Its kernel reads the gradient, and reads and writes the rest. Before the third stage,
            # scaling the gradient, clearing it and casting the weight take four more passes.
            passes = 3 + 2 * self._state.moments + 4 * (how.stage < 3)
            cpu_bytes = trained.trained_elements * FP32_BYTES * passes + trained.trained_bytes
        else:  # FSDP leaves the job's own optimizer and clipping to run on tensors of the CPU.
            works = ((work, graph.copies_of(node)) for node in nodes for work in node.action.works)
            cpu_bytes = sum(work.moved_bytes * copies for work, copies in works)
        added = [*blocking(draft, nodes[0], "cpu", cpu_bytes, how.ranks), nodes[0].beside(_SYNC)]
        if not how.weights:
            added += blocking(draft, nodes[0], "to_gpu", trained.trained_bytes, how.ranks)
        draft.before[positions[0]] += added


def _is_root(name: str) -> bool:
    return name == ROOT
