"""The output layer and cross-entropy as Liger runs them, on one chunk of the tokens at a time.

The loss writes its gradient over the chunk's logits, and both of backward's matmuls follow at once.
So nothing is computed twice, and backward only scales the gradients that forward has left.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from optracker.costs.arguments import FLOATS
from optracker.costs.work import Matmul, Work, streaming
from optracker.prediction.graph import AUTOCAST, Action, Added, Draft, Graph, Node, Value
from optracker.prediction.passes.fused.flow import CAST_NAMES, Flow, flow_of, take_out
from optracker.trace import Call, dtype_bytes

_COPIES = frozenset({AUTOCAST, "contiguous", "clone", "reshape", "flatten", *CAST_NAMES})
_BEFORE_LOSS = _COPIES | {"div", "mul", "tanh", "add"}  # a soft cap, a scale or a bias
_NAME = "fused loss"

_NOT_FOUND = (
    "fused_kernels found no linear layer that leads straight to a cross-entropy, so the loss is "
    "predicted as it is."
)
_READ = "The logits are also used{}, and a fused loss makes none. The loss is predicted as it is."
_CHECKPOINTED = "The job already computes its logits under a checkpoint, so that loss is not fused."
_METRICS = "TRL's metrics of the logits are left out, as it leaves them out under Liger."
_VALIDATION = "The fused loss is for training. Validation and inference still make their logits."


class Loss(NamedTuple):
    """The forward nodes from an output layer's matmul to a cross-entropy, and that matmul's weight.

    Attributes:
        unused: Nodes that only copy the logits for no reader, or that TRL skips under Liger.
        obstacle: Why it cannot be fused, if it cannot.
    """

    nodes: list[int]
    weight: int
    unused: list[int]
    obstacle: str | None


def find_losses(flow: Flow) -> list[Loss]:
    anchors = flow.named("cross_entropy_loss", "log_softmax", "_log_softmax")
    return [loss for at in anchors if (loss := _loss_at(flow, at))]


def _loss_at(flow: Flow, anchor: int) -> Loss | None:
    nodes, at = {anchor}, anchor
    if flow.name(anchor) != "cross_entropy_loss":
        picks = [p for p in flow.readers(flow.result(anchor)) if "nll_loss" in flow.name(p)]
        if len(picks) != 1:
            return None
        nodes.add(picks[0])
    elif [flow.values[v].dtype in FLOATS for v in flow.operands(at)[1:2]] != [False]:
        return None  # The targets are probabilities.
    source = flow.operands(anchor)[:1]
    while not flow.nodes[at].action.has_product:
        if len(source) != 1 or (maker := flow.maker(source[0])) is None:
            return None
        nodes.add(at := maker)
        if not (flow.name(at) in _BEFORE_LOSS or flow.nodes[at].action.has_product):
            return None
        tensors = (v for v in flow.operands(at) if flow.values[v].parameter is None)
        source = [value for value in tensors if flow.elements(value) > 1]
    weights = [v for v in flow.operands(at) if flow.values[v].parameter is not None]
    if not weights or _matmul(flow.nodes[at]) is None:
        return None
    unused: list[int] = []
    logits = [v for v in flow.written(nodes) if _is_large(flow, v, at)]
    wanted = (line for value in logits if (line := _wanted(flow, value, nodes, unused, at)))
    obstacle = next(wanted, None)
    return Loss(sorted(nodes), max(weights, key=flow.elements), unused, obstacle)


def _matmul(node: Node) -> tuple[Work, Matmul] | None:
    found = [(work, work.shape) for work in node.action.works if isinstance(work.shape, Matmul)]
    return found[0] if len(found) == 1 else None


def _is_large(flow: Flow, value: int, product: int) -> bool:
    """Whether it has more than a number or two for each token."""
    _, shape = _matmul(flow.nodes[product]) or (None, Matmul(1, 1, 1, 1))
    return flow.elements(value) >= shape.batch * shape.m * min(shape.n / 2, 4)


def _wanted(flow: Flow, value: int, own: set[int], unused: list[int], product: int) -> str | None:
    """The note on what else needs a value of the logits. It lists the readers that do not."""
    if flow.values[value].growth is not None:
        return _READ.format(" after the step")
    for at in (at for at in flow.readers(value) if at not in own and at not in unused):
        op = flow.graph.operations[flow.nodes[at].op]
        learns = any(flow.nodes[p].action.works for p in flow.runs([at], ())["backward"])
        if learns or not (flow.name(at) in _COPIES or _is_trls(op.source)):
            line = (op.caller or op.source or "").replace("\\", "/").rpartition("/")[2]
            return _READ.format(f" by {flow.name(at)}" + (f" at {line}" if line else ""))
        unused.append(at)
        for made in flow.nodes[at].writes:
            is_copy = _is_large(flow, made, product) or flow.name(at) in _COPIES
            if is_copy and (note := _wanted(flow, made, own, unused, product)):
                return note
    return None


def _is_trls(source: str | None) -> bool:
    return "/trl/" in (source or "").replace("\\", "/")


def fuse_loss(graph: Graph, validates: bool) -> Graph:
    """Liger skips the logits in training, and where the Trainer evaluates only the loss."""
    flow, draft, notes = flow_of(graph), Draft(graph), list[str]()
    trains = "backward" in graph.stages
    if not (validates and graph.facts.framework == "transformers"):
        if not trains:
            return draft.finish(_VALIDATION)
        notes += [_VALIDATION] if validates else []
    for loss in find_losses(flow):
        runs = flow.runs(loss.nodes, flow.written(loss.nodes))
        if trains and not any(flow.nodes[at].action.has_product for at in runs["backward"]):
            continue  # It is only a metric.
        made = flow.written([*loss.nodes, *loss.unused])
        if not trains and any(flow.values[v].after and flow.elements(v) > 1 for v in made):
            continue  # They are kept for the metrics.
        if runs["rerun"]:
            notes.append(_CHECKPOINTED)
        elif loss.obstacle:
            notes.append(loss.obstacle)
        else:
            _fuse(flow, draft, loss, runs)
            if any(_is_trls(graph.operations[graph.nodes[at].op].source) for at in loss.unused):
                notes.append(_METRICS)
    is_fused = bool(draft.after)
    is_told = is_fused or not {_VALIDATION}.issuperset(notes)
    fused = draft.finish(None if is_told else _NOT_FOUND, 0.03 if is_fused else 0)
    return replace(fused, notes=(*fused.notes, *dict.fromkeys(notes)))


def chunks_of(tokens: int, width: int, classes: int) -> int:
    """Liger's chunk of logits is about as large as the layer's input, and a power of two long."""
    size = 1 << math.ceil(math.log2(math.ceil(tokens / math.ceil(classes / width))))
    return math.ceil(tokens / size)


def _fuse(flow: Flow, draft: Draft, loss: Loss, runs: dict[str, list[int]]) -> None:
    first, last = flow.nodes[loss.nodes[0]], flow.nodes[loss.nodes[-1]]
    # The layer still multiplies autocast's copies of its input and its weight.
    forward = [at for at in runs["forward"] if at >= loss.nodes[0]]
    inner, inputs = flow.written(forward), flow.inputs(forward)
    backward = flow.backward(runs["backward"], {*flow.written(runs["forward"]), *inputs})
    results = [v for v in flow.leaving(forward) if not _is_large(flow, v, loss.nodes[0])]
    take_out(draft, (*forward, *loss.unused, *backward.nodes))
    for at in backward.nodes:
        draft.nodes[at] = draft.nodes[at]._replace(holds=())
    _forget_earlier(flow, draft, [v for v in inner + flow.written(loss.unused) if v not in results])

    work, shape = _matmul(first) or (Work("gemm", "float32", 0, 0), Matmul(1, 1, 1, 1))
    tokens, classes, width = shape.batch * shape.m, shape.n, shape.k
    chunks = chunks_of(tokens, width, classes)
    rows, dtype = math.ceil(tokens / chunks), work.dtype.replace("tf32", "float32")
    logits = draft.add(Value(rows * classes * dtype_bytes(dtype), dtype))
    totals = [flow.values[value].temporary() for value in backward.results]
    if flow.maker(loss.weight) is None:  # FSDP gathers the weight in the matmul's dtype.
        totals = [each.in_dtype(dtype) for each in totals]
    sums = list(map(draft.add, totals))

    def matmul(m: int, n: int, k: int, result_bytes: float = dtype_bytes(dtype)) -> Work:
        moved_bytes = chunks * ((m + n) * k * dtype_bytes(dtype) + m * n * result_bytes)
        each = Matmul(1, m, n, k, shape.aligned)
        flops = 2 * tokens * classes * width
        return Work("gemm", work.dtype, flops, moved_bytes, chunks * m * n, each, chunks)

    gradients = []
    reads = [flow.nodes[at].reads for at in backward.nodes if flow.nodes[at].action.has_product]
    if any(loss.weight in each for each in reads):
        gradients.append(matmul(rows, width, classes))
    if any(loss.weight not in each for each in reads):  # Each chunk adds to the whole gradient.
        total = min(totals, key=lambda each: abs(each.elements - classes * width))
        gradients.append(matmul(classes, width, rows, 2 * dtype_bytes(total.dtype or dtype)))
    passes = [streaming("fused", each.elements, each.dtype or dtype, 1) for each in totals]
    # One pass finds each row's log-sum-exp, and a second turns the logits into their gradient.
    entropy = streaming("fused_reduction", tokens * classes, dtype, 3 if backward.nodes else 1)
    entropy = entropy._replace(launches=chunks)

    def chunked(beside: Node, made: list[int], filled: list[int], *works: Work) -> list[Node]:
        layer = beside._replace(op=first.op, forward_id=first.forward_id)
        return [
            layer.beside(_action(matmul(rows, classes, width)), inputs, [logits, *filled]),
            beside.beside(_action(entropy), [logits, *inputs], made),
            layer.beside(_action(*works), [logits, *inputs, *filled]),
        ]

    # It counts the targets on the host, and backward looks whether the loss's gradient is 1.
    counting = Work("reduction", "float32", 0, 0, launches=3)
    waiting = Action(Call(_NAME), (counting,), "function", syncs=True)
    is_summed = all(flow.elements(value) <= 1 for value in results)
    nodes = draft.after[forward[-1]]
    nodes.append(last.beside(waiting))
    if is_summed and backward.nodes:
        nodes += chunked(last, results, sums, *passes, *gradients)
    else:
        nodes += chunked(last, results, [])[:2]
    if not backward.nodes:
        return
    start, later = flow.nodes[backward.nodes[0]], draft.after[backward.nodes[0]]
    if not is_summed:  # Each token's loss has its own gradient, so backward makes the logits again.
        later += chunked(start, [], sums, *passes, *gradients)
    scaling = _action(*(each._replace(moved_bytes=2 * each.moved_bytes) for each in passes))
    layer = start._replace(op=flow.nodes[backward.nodes[-1]].op, forward_id=first.forward_id)
    later.append(start.beside(waiting, [*backward.given, *sums]))
    later.append(layer.beside(scaling, backward.given, backward.results))


def _action(*works: Work) -> Action:
    return Action(Call(_NAME), works, "function", added=Added(_NAME))


def _forget_earlier(flow: Flow, draft: Draft, gone: list[int]) -> None:
    """A loop that keeps the model's outputs until the next step no longer keeps logits in them."""
    sizes = {flow.values[value][:2] for value in gone if flow.values[value].after}
    for at, value in enumerate(flow.values if sizes else ()):
        if value.before and value.role == "activation" and value[:2] in sizes:
            draft.values[at] = value.scaled(0)
