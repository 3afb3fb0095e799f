"""A CPU's pieces become CUDA's kernels: dropout, attention, RMSNorm, RNNs and the loss."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from optracker.costs import Work, count
from optracker.costs.arguments import has_tensor, integer, tensor, tensor_list
from optracker.costs.attention import SDPA
from optracker.costs.registry import backward_of
from optracker.prediction.feature import Feature, Rewrite
from optracker.prediction.graph import AUTOCAST, BATCH_COPY, Action, Draft, Graph, Node, Value
from optracker.prediction.options import parse_version
from optracker.prediction.syncs import touches_gpu
from optracker.trace import Call, Trace, dtype_bytes

SUMS = ("aten::add", "aten::add_")  # with which autograd adds up the gradients of one tensor

_LOSS = "aten::cross_entropy_loss"
_ARGUMENTS_WITH_DEVICE = (6, 8)  # of the overloads of `to` that take one


class TorchVersion(Feature):
    """The version decides which operators are fused. `Libraries` and timing read it too."""

    name = "torch_version"

    def recorded(self, trace: Trace) -> dict[str, Any]:
        return {self.name: parse_version(trace.facts.torch_version)}

    def apply(self, step: Rewrite) -> None:
        step.apply(make_native, step.options.has_torch(2, 9))


class _Kept(NamedTuple):
    """The memory of a fused operator, besides its inputs, outputs and gradients.

    Attributes:
        saved: Held from forward to backward.
        forward, backward: Held only while that pass runs.
        inputs, outputs: How many of its first input and output tensors backward needs.
    """

    saved: tuple[Value, ...]
    forward: tuple[Value, ...] = ()
    backward: tuple[Value, ...] = ()
    inputs: int = 0
    outputs: int = 0


def make_native(graph: Graph, fuses_rms_norm: bool) -> Graph:
    draft = Draft(graph)
    names = {*_KEPT, _LOSS}
    runs: dict[int | None, list[int]] = defaultdict(list)
    for at, node in enumerate(graph.nodes):
        if node.action.call.name in names and node.action.works and node.stage != "backward":
            runs[node.forward_id].append(at)
    nodes_of: dict[int | None, list[int]] = defaultdict(list)
    owners = {
        v: forward_id
        for forward_id, ats in runs.items()
        for at in ats
        for v in graph.nodes[at].writes
    }
    results = set()
    for at, node in enumerate(graph.nodes if runs else ()):
        if node.forward_id in runs and node.stage == "backward":
            nodes_of[node.forward_id].append(at)
            owners |= dict.fromkeys(node.writes, node.forward_id)
        for value in node.reads:
            if value in owners and owners[value] != node.forward_id:
                results.add(value)
    for forward_id, positions in runs.items():
        call = graph.nodes[positions[0]].action.call
        if call.name == _LOSS:
            _split_loss(draft, positions, nodes_of[forward_id])
        elif call.name == "aten::rms_norm" and not fuses_rms_norm:
            for at in positions:
                draft.nodes[at] = graph.nodes[at].doing(_in_pieces(graph.nodes[at].action))
        elif kept := _kept_by(call):
            _fuse(draft, positions, nodes_of[forward_id], kept, results)
    ran_on_gpu = graph.facts.hardware in ("cuda", "rocm")
    if not (ran_on_gpu or any(touches_gpu(action.call) for action in graph.actions)):
        _upload_batch(draft)
    return draft.finish()


def _fuse(draft: Draft, runs: list[int], backward: list[int], kept: _Kept, used: set[int]) -> None:
    """Merge nodes into one kernel each way. `used` holds the values that other operators read."""
    nodes, first = draft.nodes, draft.nodes[runs[0]]
    inner = {v for at in backward for v in nodes[at].reads + nodes[at].holds}
    outputs = tuple(v for v in first.writes if v in used or draft.values[v].after)
    outputs = outputs or tuple(v for v in first.writes if v not in inner)[-1:]
    saved = tuple(map(draft.add, kept.saved)) if backward else ()
    scratch = tuple(map(draft.add, kept.forward))
    recorded = {value for at in runs for value in nodes[at].writes}
    for at in runs:
        nodes[at] = nodes[at]._replace(writes=(*outputs, *saved, *scratch))

    sums = _sums_with_others(draft, backward, first)
    merged = [at for at in backward if nodes[at].action.works and at not in sums]
    if not merged:
        return
    made = [value for at in merged for value in nodes[at].writes]
    needed = used.union(*(nodes[at].reads for at in sums))
    gradients = (v for v in made if v in needed or draft.values[v].role == "gradient")
    given = {v for at in merged for v in nodes[at].reads} - recorded - set(made) - set(first.reads)
    given -= {value for at in sums for value in nodes[at].writes}
    weights = (value for value in first.reads if draft.values[value].role == "parameter")
    reads = (*given, *first.reads[: kept.inputs], *weights, *outputs[: kept.outputs], *saved)
    writes = (*gradients, *map(draft.add, kept.backward))
    fused = nodes[merged[0]]._replace(action=_backward(first.action), reads=reads, writes=writes)
    for at in merged:
        nodes[at] = nodes[at].emptied()
    nodes[merged[0]] = fused._replace(updates=())


def _sums_with_others(draft: Draft, backward: list[int], forward: Node) -> list[int]:
    """The additions that stay: those of a gradient to one from another operator."""
    nodes = draft.nodes
    working = [at for at in backward if nodes[at].action.works]
    sums = [at for at in working[1:] if nodes[at].action.call.name in SUMS]
    if len({nodes[at].op for at in working}) == 1:
        return sums
    own = {v for at in backward for v in nodes[at].writes} | {*forward.reads, *forward.writes}
    sizes = {draft.values[value].size_bytes for value in forward.reads[:1]}

    def adds_to_others(node: Node) -> bool:
        return any(v not in own and draft.values[v].size_bytes in sizes for v in node.reads)

    return [at for at in sums if adds_to_others(nodes[at])][-1:]


@lru_cache(maxsize=1024)
def _backward(forward: Action) -> Action:
    return Action(call := backward_of(forward.call), count(call), "node")


def _in_pieces(action: Action) -> Action:
    pieces = [nested for nested in action.call.walk() if "rms_norm" in nested.name][-1].children
    unfused = action.calling(Call("rms_norm", action.call.inputs, pieces))
    return unfused if unfused.works else action


def _split_loss(draft: Draft, runs: list[int], backward: list[int]) -> None:
    """Autocast leaves the log-softmax of `cross_entropy` as it is, and widens only the rest."""
    for at in runs:
        node = draft.nodes[at]
        call = node.action.call
        if node.forward_id is None or [c.name for c in call.children[:1]] != ["aten::log_softmax"]:
            return
        softmax = call.children[0]
        while softmax.name == "aten::log_softmax" and softmax.children:  # twice under autocast
            softmax = softmax.children[-1]
        softmax = softmax._replace(name="aten::_log_softmax")
        large = sorted(node.writes, key=lambda value: -draft.values[value].size_bytes)[:2]
        cast = next((c for c in call.children[-1].walk() if c.name == "aten::_to_copy"), None)
        is_cast = cast is not None and len({draft.values[v].elements for v in large}) < len(large)
        copy, large = (large[:1], large[1:]) if is_cast else ([], large[:1])
        own = ~node.forward_id
        first = node.beside(
            replace(node.action, syncs=False).calling(softmax), node.reads[:1], large
        )
        draft.before[at].append(first._replace(forward_id=own))
        inputs = call.inputs
        if cast is not None and copy:  # it was recorded under CUDA's autocast
            casting = Action(cast._replace(name=AUTOCAST), count(cast))
            draft.before[at].append(node.beside(casting, large, copy))
            inputs = (tensor(call, 0)._replace(dtype="float32"), *inputs[1:])
        rest = Call("aten::nll_loss", inputs, call.children[1:])
        draft.nodes[at] = node._replace(
            action=Action(rest, count(rest)),
            reads=(*(copy or large), *node.reads[1:]) if large else node.reads,
            writes=tuple(value for value in node.writes if value not in large + copy),
        )
    for at in backward:
        if "log_softmax" in draft.nodes[at].action.call.name:
            draft.nodes[at] = draft.nodes[at]._replace(forward_id=own)


def _upload_batch(draft: Draft) -> None:
    """Add the copy of the batch to the device, which cost a CPU nothing."""
    moved = set()
    for at, node in enumerate(draft.nodes):
        call = node.action.call
        if call.name == "aten::to" and len(call.inputs) in _ARGUMENTS_WITH_DEVICE and node.reads:
            batch = (node.reads[0], spec := tensor(call, 0))
            if draft.values[node.reads[0]].role == "input" and batch not in moved and spec.shape:
                moved.add(batch)
                copy = Work("transfer", spec.dtype, 0, spec.size_bytes, spec.numel)
                upload = node.beside(Action.of("upload", copy), node.reads, node.writes, BATCH_COPY)
                draft.before[at].append(upload)
                draft.nodes[at] = node._replace(writes=())


def _floats(elements: float, dtype: str) -> Value:
    return Value(elements * dtype_bytes(dtype), dtype)


def _dropout(call: Call) -> _Kept:
    return _Kept((Value(tensor(call, 0).numel, "bool"),))


def _rms_norm(call: Call) -> _Kept:
    return _Kept((Value(4 * math.prod(tensor(call, 0).shape[:-1])),), inputs=1)


def _attention(call: Call) -> _Kept:
    """Fused attention keeps each row's log-sum-exp, and sums the query's gradient in fp32."""
    query = tensor(call, 0)
    saved = [Value(4 * math.prod(query.shape[:-1]))]
    if has_tensor(call, 3) and (mask := tensor(call, 3)).dtype == "bool":
        saved.append(_floats(mask.numel, query.dtype))
    return _Kept(tuple(saved), backward=(Value(4 * query.numel),), inputs=4, outputs=1)


def _recurrent(call: Call) -> _Kept:
    """cuDNN reserves the gates and the states of every layer and time step."""
    x = tensor(call, 0)
    is_packed = len(x.shape) == 2
    state = tensor_list(call, 1 + is_packed)[-1]
    widths = {"aten::lstm": 6, "aten::gru": 5}.get(call.name, 2)
    layer = _floats(math.prod(x.shape[:-1]) * state.shape[-1] * widths, x.dtype)
    scratch = (layer.scaled(2 if integer(call, 7 + is_packed, 0) else 1),)
    return _Kept((layer.scaled(state.shape[0]),), scratch, scratch, inputs=1, outputs=1)


_KEPT: dict[str, Callable[[Call], _Kept]] = {
    "aten::dropout": _dropout,
    "aten::rms_norm": _rms_norm,
    SDPA: _attention,
    **dict.fromkeys(("aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"), _recurrent),
}


def _kept_by(call: Call) -> _Kept | None:
    try:
        return _KEPT[call.name](call)
    except (ValueError, IndexError):  # its arguments were not recorded
        return None
