"""The what-if `channels_last`, which follows the tensors' strides through the dataflow."""

import math
import re
from collections import defaultdict
from typing import Any

from optracker.costs import count
from optracker.costs.arguments import is_channels_last, is_dense
from optracker.costs.work import Convolution
from optracker.errors import OpTrackerError
from optracker.prediction.feature import TRACK_AGAIN, Feature, Rewrite
from optracker.prediction.graph import ACCUMULATE_GRAD, UNKNOWN, Draft, Graph, Node
from optracker.prediction.graph.layout import common_shape
from optracker.prediction.options import Options
from optracker.prediction.passes.strides import (
    COPYING_IF_NEEDED,
    Relayout,
    asks_for_channels_last,
    in_format,
    is_failing_view,
    mapped,
    ordered_like,
    restrided,
    strides_of,
)
from optracker.trace import Call, Operation, TensorSpec, Trace, tensors_in
from optracker.trace.calls import only_delegates

_ELEMENTWISE = {"elementwise", "strided", "transpose", "cast", "downcast", "dropout", "fill"}
_KEEPS_FORMAT = re.compile(r"(batch|group)_norm|pool|upsample|pad|shuffle|^aten::cat$")
_ROW_MAJOR = re.compile(r"instance_norm|roll|repeat")


class ChannelsLast(Feature):
    name = "channels_last"

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        has_strides = all(pair and pair[0].strides for pair in _operands(trace))
        if not (has_strides or _copies_to_channels_last(trace)):
            raise OpTrackerError(
                f"channels_last needs the strides, which this profile lacks. {TRACK_AGAIN}."
            )

    def recorded(self, trace: Trace) -> dict[str, Any]:
        """None if only some are channels-last, or if that is due to their inputs alone."""
        pairs = [pair for pair in _operands(trace) if len(pair) == 2]
        if not any(is_channels_last(spec) for pair in pairs for spec in pair):
            return {self.name: False}
        # Any other weight has the same order in both formats.
        telling = [w for _, w in pairs if w.shape[1] > 1 and math.prod(w.shape[2:]) > 1]
        telling = [w for w in telling if len(w.shape) > 3]
        return {self.name: (bool(telling) and all(map(is_channels_last, telling))) or None}

    def apply(self, step: Rewrite) -> None:
        if step.changes(self.name):
            step.apply(change_format, bool(step.options.channels_last))

    def phrase(self, options: Options) -> str | None:
        return self.label(options.channels_last) if self.name in options.asked else None

    def label(self, value: bool | None) -> str:
        return "channels-last" if value else "channels-first"

    def instruction(self, value: bool) -> str:
        if value:
            return "Call model.to(memory_format=torch.channels_last), or channels_last_3d in 3D."
        return "Leave the model and its batches in torch.contiguous_format."


def _operands(trace: Trace) -> list[list[TensorSpec]]:
    """The input and the weight of each distinct convolution."""
    calls = {id(op.call): op.call for step in trace.records[:1] for op in step.operations}
    nested = (each for call in calls.values() for each in call.walk())
    return [tensors_in(each.inputs)[:2] for each in nested if each.name == "aten::convolution"]


def _copies_to_channels_last(trace: Trace) -> bool:
    """Whether cuDNN's kernels show that most convolutions are channels-first."""
    copies = [
        any("nchwtonhwc" in kernel.name.lower() for kernel in op.kernels)
        for op in trace.records[0].operations
        if any(call.name == "aten::convolution" for call in op.call.walk())
    ]
    return sum(copies) > len(copies) / 2


def change_format(graph: Graph, channels_last: bool) -> Graph:
    return _changed(graph, channels_last)[0]


def failing_views(graph: Graph) -> list[Operation]:
    """The calls of `.view` that would raise an error in a channels-last model."""
    return _changed(graph, True)[1]


def _changed(graph: Graph, channels_last: bool) -> tuple[Graph, list[Operation]]:
    if graph.has_dataflow and not graph.facts.coarse_dataflow:
        flow, notes = _Flow(graph, channels_last), []
        draft, failing = flow.draft, flow.failing
    else:
        draft, failing = _by_shapes(graph, channels_last)
        notes = ["The trace has no dataflow, so its tensors' new layouts are guessed."]
    for op in failing[:1]:
        where = f" at {op.source}" if op.source else ""
        notes.append(f"The .view{where} needs a copy in this layout, so it is predicted as one.")
    return draft.finish(" ".join(notes)), failing


def _by_shapes(graph: Graph, channels_last: bool) -> tuple[Draft, list[Operation]]:
    """Every tensor changes that has a convolution's samples and channels, and so do the weights."""
    draft, failing = Draft(graph), []
    starts: set[tuple[int, ...]] = set()
    for node in filter(convolves, graph.nodes):
        x, *others = (s.shape for s in tensors_in(node.action.call.inputs) if len(s.shape) > 3)
        starts |= {x[:2], *(s[:2] for s in others), *((x[0], s[0]) for s in others)}
    for at, node in enumerate(graph.nodes):
        call = node.action.call
        strides = {
            (spec.shape, strides_of(spec)): in_format(spec.shape, channels_last)
            for each in call.walk()
            for spec in tensors_in(each.inputs)
            if len(spec.shape) > 3 and spec.shape[:2] in starts and is_dense(spec)
        }
        if not strides or node.stage == "optimizer":
            continue
        call = restrided(call, strides)
        if is_failing_view(call):
            failing.append(graph.operations[node.op])
            call = restrided(call._replace(name="aten::reshape"), {})
        draft.nodes[at] = node.doing(node.action.calling(call))
    return draft, failing


def convolves(node: Node) -> bool:
    """Whether the node convolves images or volumes. A sequence has no channels-last format."""
    is_convolution = any(isinstance(work.shape, Convolution) for work in node.action.works)
    return is_convolution and any(len(s.shape) > 3 for s in tensors_in(node.action.call.inputs))


class _Flow:
    """The weights change their format, and each result is laid out as torch would lay it out."""

    def __init__(self, graph: Graph, channels_last: bool) -> None:
        self.draft = Draft(graph)
        self.failing: list[Operation] = []
        self._graph, self._channels_last = graph, channels_last
        self._moved: dict[int, Relayout] = {}
        self._same: dict[int, int] = {}  # the result of a copy that is no longer needed
        self._copies: dict[int, int] = {}  # new ones, until a kernel has read them
        self._saved: dict[int | None, dict[int, int]] = defaultdict(dict)
        # A trace has no shapes of results, but a value's first reader sees it as it was returned.
        self._specs: dict[int, TensorSpec] = {}
        for node in reversed(graph.nodes):
            self._specs.update(zip(node.reads, tensors_in(node.action.call.inputs), strict=False))
        for at, spec in self._specs.items():
            value = graph.values[at]
            is_weight = value.parameter is not None and value.role != "activation"
            if len(spec.shape) > 3 and (is_weight or (value.role == "input" and not channels_last)):
                self._move(at, spec, in_format(spec.shape, channels_last))
        if any(map(convolves, graph.nodes)):
            self.draft.nodes = [self._node(node).renamed(self._same) for node in graph.nodes]

    def _move(self, value: int, spec: TensorSpec, strides: tuple[int, ...]) -> None:
        if value != UNKNOWN and is_dense(spec) and strides != strides_of(spec):
            self._moved[value] = Relayout(spec.shape, strides_of(spec), strides)

    def _node(self, node: Node) -> Node:
        node, call = self._reading_copies(node), node.action.call
        old = tensors_in(call.inputs)
        moved = [self._moved.get(value) for value in node.reads[: len(old)]]
        moved += [None] * (len(old) - len(moved))
        new = [move.of(spec) if move else spec for move, spec in zip(moved, old, strict=True)]
        if not old and node.reads and node.reads[0] in self._moved:  # dropout's backward
            self._moved |= dict.fromkeys(node.writes[:1], self._moved[node.reads[0]])
        is_on_host = not node.action.works and count(call)
        if not old or is_on_host or call.name == ACCUMULATE_GRAD:
            return node
        if is_failing_view(call, new[0]):
            self.failing.append(self._graph.operations[node.op])
            call = call._replace(name="aten::reshape", children=())
        is_undone = not self._channels_last and asks_for_channels_last(call)
        if node.stage == "optimizer" or not (new != old or is_undone or convolves(node)):
            return node
        if is_undone and _only_changes_format(call):
            call = Call("aten::contiguous", call.inputs[:1])
        strides = {(a.shape, strides_of(a)): strides_of(b) for a, b in zip(old, new, strict=True)}
        if call.name == "aten::instance_norm" and not is_channels_last(old[0]):
            return self._on_a_copy(node, new[0]) if is_channels_last(new[0]) else node
        is_view_node = only_delegates(call.name) and not node.action.works
        if call.name in COPYING_IF_NEEDED or is_view_node:
            return self._copying(node, restrided(call, strides), new[0])
        for value in node.writes:
            if (result := self._specs.get(value)) and len(result.shape) > 2:
                self._move(value, result, wanted := self._result(node, result, new))
                strides.setdefault((result.shape, strides_of(result)), wanted)
        if not node.action.works:
            return node
        remaining = iter(new)  # two operands may have been alike, and now differ
        call = restrided(call, strides)._replace(
            inputs=mapped(call.inputs, lambda _: next(remaining))
        )
        return node.doing(node.action.calling(call))

    def _reading_copies(self, node: Node) -> Node:
        """The next kernel reads a new copy in place of its source, and so does its backward."""
        if node.stage == "backward" and node.forward_id in self._saved:
            node = node.renamed(self._saved[node.forward_id])
        copies = {value: self._copies[value] for value in node.reads if value in self._copies}
        if copies and node.action.works:
            self._saved[node.forward_id] |= copies
            for value in copies:
                del self._copies[value]
        return node.renamed(copies)

    def _copying(self, node: Node, call: Call, source: TensorSpec) -> Node:
        """An operator that copies its input only if that does not lie as it must."""
        action = node.action.calling(call)
        if action.works and not node.action.works and node.reads:
            made = self.draft.add(self.draft.values[node.reads[0]].temporary())
            self._copies[node.reads[0]] = made
            return node._replace(action=action, writes=(*node.writes, made))
        if node.action.works and not action.works and node.reads:
            self._same |= dict.fromkeys(node.writes, self._same.get(node.reads[0], node.reads[0]))
            for value in node.writes:
                if (result := self._specs.get(value)) and result.shape == source.shape:
                    self._move(value, result, strides_of(source))
            return node._replace(action=action, writes=())
        return node.doing(action)

    def _on_a_copy(self, node: Node, source: TensorSpec) -> Node:
        """The operator makes its input contiguous, and keeps that copy for backward."""
        call, made = node.action.call, self.draft.add(self.draft.values[node.reads[0]].temporary())
        self._saved[node.forward_id][node.reads[0]] = made
        copy = Call("aten::copy_", (source._replace(strides=None), source))
        action = node.action.calling(call._replace(children=(copy, *call.children)))
        return node._replace(action=action, writes=(*node.writes, made))

    def _result(self, node: Node, result: TensorSpec, inputs: list[TensorSpec]) -> tuple[int, ...]:
        name, shape = node.action.call.name, result.shape
        alike = [spec for spec in inputs if len(spec.shape) == len(shape)]
        if convolves(node):
            x = inputs["backward" in name]
            return in_format(shape, self._channels_last or is_channels_last(x))
        if asks_for_channels_last(node.action.call):
            return in_format(shape, self._channels_last)
        if _ROW_MAJOR.search(name):
            return in_format(shape, False)
        if alike and _KEEPS_FORMAT.search(name):
            # Backward follows the forward's input, which has the shape of its result.
            same = [spec for spec in alike if spec.shape == shape][-1:]
            return in_format(shape, all(map(is_channels_last, same or alike)))
        is_elementwise = all(work.kind in _ELEMENTWISE for work in node.action.works)
        if is_elementwise and common_shape(spec.shape for spec in inputs) == shape:
            for spec in alike[::-1] if name == "aten::threshold_backward" else alike:
                if spec.shape == shape and all(strides_of(spec)):
                    return ordered_like(spec)
        return strides_of(result)


def _only_changes_format(call: Call) -> bool:
    return all(work.kind in ("transpose", "elementwise") for work in count(call)) and (
        len({spec.dtype for each in call.walk() for spec in tensors_in(each.inputs)}) == 1
    )
