"""Gradient accumulation: forward and backward run for each batch, and the update once."""

from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs.work import streaming
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN, Feature, Move, Rewrite
from optracker.prediction.graph import ACCUMULATE_GRAD, UNKNOWN, Action, Draft, Graph, Node
from optracker.prediction.options import Options
from optracker.trace import Trace


class Accumulation(Feature):
    name = "accumulation"
    reorders = True
    moves = (Move(1),)

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        if recorded.accumulation > 1 and trace.facts.coarse_dataflow:
            raise OpTrackerError(
                f"accumulation={options.accumulation} needs more dataflow than optracker 0.1 "
                f"recorded. {TRACK_AGAIN} again."
            )
        if all(op.phase != "backward" for op in trace.operations):
            raise OpTrackerError(
                "accumulation needs a training step. For inference, set batch_size."
            )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        batches = (op.batch or 0 for step in trace.records for op in step.operations)
        return {self.name: trace.facts.accumulation or 1 + max(batches, default=0)}

    def undo(self, step: Rewrite) -> None:
        if self._is_rebuilt(step) and step.recorded.accumulation > 1:
            step.apply(first_batch)

    def apply(self, step: Rewrite) -> None:
        if self._is_rebuilt(step) and step.options.accumulation > 1:
            step.apply(accumulate, step.options.accumulation)

    def _is_rebuilt(self, step: Rewrite) -> bool:
        """A pipeline's stages are cut from one batch."""
        return step.trains and (step.changes(self.name) or step.options.pipeline_parallel > 1)

    def what_ifs(self, move: Move, options: Options) -> dict[str, Any]:
        return {self.name: 1, "batch_size": (options.batch_size or 1) * options.accumulation}


def first_batch(graph: Graph) -> Graph:
    """A recorded cycle, cut down to its first batch and its update.

    Forward work that the second batch does not repeat, such as caching features, is done once.
    """

    def work_of(node: Node) -> object:
        op = graph.operations[node.op]
        return op.module, op.source, node.action.call.name

    repeated = Counter(
        work_of(node) for node in graph.nodes if graph.operations[node.op].batch == 1
    )
    first = [node for node in graph.nodes if not graph.operations[node.op].batch]
    for at in reversed(range(len(first)) if repeated else range(0)):
        if first[at].stage == "forward":
            repeated[work := work_of(first[at])] -= 1
            if repeated[work] < 0:
                first[at] = first[at]._replace(batches="first")
    return replace(
        graph, nodes=first[: _end_of_backward(first)] + graph.nodes[_end_of_backward(graph.nodes) :]
    )


def accumulate(graph: Graph, batches: int) -> Graph:
    """The graph holds three batches at most: one stands for all between the first and the last."""
    draft, end = Draft(graph), _end_of_backward(graph.nodes)
    body = graph.nodes[:end]
    start = next(at for at, node in enumerate(body) if node.stage == "backward")
    if any(node.stage == "optimizer" and node.action.works for node in body[start:]):
        raise OpTrackerError(
            "accumulation needs a step that updates the weights once, after its last backward "
            "pass, and this one updates them earlier too. Track it with its own accumulation."
        )
    gradients = {at: value for at, value in enumerate(graph.values) if value.role == "gradient"}
    # A later batch makes a temporary, and adds that to the gradient.
    temporaries = {at: draft.add(v.temporary()) for at, v in gradients.items() if not v.before}
    names = temporaries | {at: UNKNOWN for at, v in gradients.items() if v.before and not v.after}

    @cache
    def adding(action: Action, elements: float, dtype: str) -> Action:
        return replace(
            action, works=(*action.works, streaming("elementwise", elements, dtype, 3, 1))
        )

    def later(node: Node) -> Node:
        if node.action.call.name == ACCUMULATE_GRAD:
            for gradient in temporaries.keys() & {*node.reads, *node.writes}:
                value, node = gradients[gradient], node.renamed(names)
                action = adding(node.action, value.elements, value.dtype or "float32")
                return node._replace(action=action, reads=(*node.reads, gradient))
        return node.renamed(names)

    # A step ends with the next batch's copy to the GPU, and each later batch needs its own.
    last = [node.beside(node.action) for node in graph.nodes[end:] if _loads_batch(node)]
    last += [later(node) for node in body if node.batches != "first"]
    middle = (
        [Node(*n[:-1], batches - 2) for n in last if n.batches == "each"] if batches > 2 else []
    )
    draft.nodes = [*(n for n in body if n.batches != "last"), *middle, *last, *graph.nodes[end:]]
    return draft.finish()


def _loads_batch(node: Node) -> bool:
    is_copy = any(work.kind.startswith("transfer") for work in node.action.works)
    return is_copy and node.stage == "other" and not node.action.syncs


def _end_of_backward(nodes: list[Node]) -> int:
    for at in reversed(range(len(nodes))):
        if nodes[at].stage == "backward":
            return at + 1
    raise OpTrackerError("accumulation needs a training step, and this one has no backward pass.")
