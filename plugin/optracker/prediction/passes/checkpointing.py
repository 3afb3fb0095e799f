"""Activation checkpointing: a block runs again just before its backward.

The rerun writes the same values anew, so their first lives end with the forward pass.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, groupby
from typing import Any

from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Draft, Graph, Node
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.options import Options
from optracker.prediction.passes.reruns import link_reruns
from optracker.trace import Trace


class Checkpointing(Feature):
    name = "checkpointing"
    needs = "storages"
    reorders = True
    moves = (
        Move("none", "no checkpointing", "common"),
        Move("selective", "selective checkpointing", "thorough", effort=2),
        Move("full", "full checkpointing", "common", frees_memory=True),
    )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        """A loss in chunks, or the like, is no checkpointing of the model's blocks."""
        rerun = {op.module for step in trace.records for op in step.operations if op.recomputed}
        block_of = block_finder(trace.parameters)
        has_blocks = any(block_of(parameter.module) for parameter in trace.parameters)
        is_used = any(map(block_of, rerun)) if has_blocks else bool(rerun)
        return {self.name: "full" if is_used else "none"}

    def undo(self, step: Rewrite) -> None:
        if "rerun" in step.graph.stages:
            step.apply(link_reruns)
            if step.changes(self.name):
                # The switch of transformers leaves a loss in chunks as it is.
                is_by_switch = bool(step.trace.facts.transformers_models)
                is_off = step.options.checkpointing == "none"
                step.apply(without_reruns, is_off and not is_by_switch)

    def apply(self, step: Rewrite) -> None:
        is_selective = step.options.checkpointing == "selective"
        if step.trains and step.changes(self.name) and step.options.checkpointing != "none":
            step.apply(checkpoint, is_selective, step.options.has_torch(2, 1))
        if "rerun" in step.graph.stages and not step.options.compile:
            step.apply(with_hooks, "intercepted" if is_selective else "hooked")

    def phrase(self, options: Options) -> str | None:
        return None if options.checkpointing == "none" else self.label(options.checkpointing)


def without_reruns(graph: Graph, everywhere: bool) -> Graph:
    """Undo what the job did itself: `everywhere`, or only in the blocks."""
    block_of = block_finder(graph.parameters, graph.facts.checkpointed_modules)
    ran = {node.forward_id for node in graph.nodes if node.stage == "forward"}

    def is_dropped(node: Node) -> bool:
        has_first_run = node.forward_id in ran or not (node.action.works or node.writes)
        return has_first_run and (everywhere or block_of(graph.module_of(node)) is not None)

    return replace(graph, nodes=[n for n in graph.nodes if n.stage != "rerun" or not is_dropped(n)])


def checkpoint(graph: Graph, selective: bool, stops_early: bool = True) -> Graph:
    """Since torch 2.1, a rerun `stops_early`: once it has all that backward needs."""
    draft, nodes = Draft(graph), graph.nodes
    backward: dict[int | None, list[int]] = {}
    last_use: dict[int, int] = {}
    for at, node in enumerate(nodes):
        last_use |= dict.fromkeys(node.reads + node.holds, at)
        if node.stage == "backward" and node.forward_id is not None:
            backward.setdefault(node.forward_id, []).append(at)
    blocks = list(_blocks(graph))
    if not blocks:
        raise OpTrackerError(
            "checkpointing needs blocks, the members of a ModuleList or Sequential, and the trace "
            "names none. Track the step with its model, or with torch.utils.checkpoint in place."
        )
    for block in blocks:
        own = sorted(
            at
            for forward_id in {n.forward_id for n in block}
            for at in backward.get(forward_id, ())
        )
        saved = {value for at in own for value in nodes[at].reads + nodes[at].holds}
        needed = [
            at for at, node in enumerate(block) if not saved.isdisjoint(node.writes + node.updates)
        ]
        rerun = block[: needed[-1] + 1 if stops_early else None] if needed else []
        if selective:
            rerun = _not_kept(rerun)
        made = (value for node in rerun for value in node.writes)
        outliving = [v for v in made if graph.values[v].after or last_use.get(v, 0) > own[-1] + 1]
        copies = {value: draft.add(graph.values[value].temporary()) for value in outliving}
        if rerun:
            working = (at for at in own if nodes[at].action.works or nodes[at].action.collective)
            first = next(working, own[0])
            draft.before[first] += (_again(node, saved).renamed(copies) for node in rerun)
    return draft.finish(doubt=0.05 if selective else 0.02)


def with_hooks(graph: Graph, dispatch: str) -> Graph:
    """Python looks at each operator of a checkpointed block, in its first run and in its rerun."""
    forward_ids = {
        node.forward_id for node in graph.nodes if node.stage == "rerun" and node.action.works
    }
    slowed = {
        a: replace(a, dispatch=dispatch)
        for a in graph.actions
        if a.dispatch == "operator" and a.works
    }
    nodes = [
        n.doing(slowed[n.action]) if n.forward_id in forward_ids and n.action in slowed else n
        for n in graph.nodes
    ]
    return replace(graph, nodes=nodes)


def _blocks(graph: Graph) -> Iterator[list[Node]]:
    block_of = block_finder(graph.parameters, graph.facts.checkpointed_modules)

    def place(node: Node) -> str | None:
        return block_of(graph.module_of(node)) if node.stage == "forward" else None

    return (list(nodes) for block, nodes in groupby(graph.nodes, place) if block is not None)


def _not_kept(block: list[Node]) -> list[Node]:
    """The results of attention and of every second matmul stay, so those do not run again."""
    matmuls = count()

    def is_kept(node: Node) -> bool:
        kinds = {work.kind for work in node.action.works if work.is_product}
        return "attention" in kinds or (bool(kinds) and next(matmuls) % 2 == 0)

    return [node for node in block if not is_kept(node)]


def _again(node: Node, saved: set[int]) -> Node:
    return node._replace(stage="rerun", holds=tuple(v for v in node.holds if v not in saved))
