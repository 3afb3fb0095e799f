"""How the weights are updated: in a loop, by foreach kernels, fused, or with 8-bit state."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache
from typing import Any

from optracker.costs import Work
from optracker.costs.optimizers import over_tensors, share_of_launch
from optracker.costs.quantized import update_in_8_bits
from optracker.costs.work import streaming
from optracker.errors import OpTrackerError, listed
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Action, Draft, Graph, Node, Value
from optracker.prediction.options import Options, parse_version
from optracker.prediction.result import Prediction
from optracker.trace import Call, Optimizer, RunFacts, TensorSpec, Trace

# A loop over parameters frees each result of these before the next. `foreach` holds them all.
_HELD_BY_FOREACH = ("aten::sqrt", "aten::add")
# Reads and writes in each kernel of an unfused update, without weight decay's.
_PASSES = {"Adam": (3, 2, 4, 2, 2, 2, 4), "AdamW": (2, 3, 2, 4, 2, 2, 2, 4), "SGD": (2, 3, 3)}
_WITHOUT_FOREACH = ("LBFGS", "SparseAdam", "Muon", "Adafactor")
BITSANDBYTES = ("8bit", "paged", "paged_8bit")
_SMALLEST_IN_8_BITS = 4096  # bitsandbytes leaves the state of smaller tensors in fp32
_8_BIT_BYTES = 1 + 4 / 256  # with a scale for each block


class OptimizerStyle(Feature):
    name = "optimizer"
    needs = "storages"
    reorders = True
    moves = (
        Move("fused", "fused optimizer", "common", frees_memory=True),
        Move("8bit", changes_arithmetic=True, frees_memory=True),
    )

    def can_change(self, trace: Trace) -> bool:
        names = {each.name.rpartition(".")[2] for each in trace.facts.optimizers}
        return super().can_change(trace) and bool(names) and names <= _PASSES.keys()

    def recorded(self, trace: Trace) -> dict[str, Any]:
        version = parse_version(trace.facts.torch_version)
        return {self.name: style_on_gpu(trace, version is None or version >= (2, 0))}

    def apply(self, step: Rewrite) -> None:
        if not step.trains:
            return
        style, ran_as = step.options.optimizer, step.recorded.optimizer
        is_loop = ran_as == "loop" or (ran_as in ("foreach", None) and not step.trace.ran_on_gpu)
        if style in ("foreach", None) and is_loop and step.options.has_torch(2, 0):
            step.apply(loop_to_foreach)
        elif style != ran_as and not (style in ("loop", None) and is_loop):
            step.apply(replace_update, style)

    def phrase(self, options: Options) -> str | None:
        return f"{options.optimizer} optimizer" if self.name in options.asked else None

    def instruction(self, value: str) -> str:
        if value == "8bit":
            return "Use bitsandbytes' 8-bit optimizer."
        if value in BITSANDBYTES:
            return f"Use bitsandbytes' PagedAdamW{'8bit' if '8bit' in value else '32bit'}."
        keyword = "foreach=False" if value == "loop" else f"{value}=True"
        return f"Give each optimizer {keyword}."

    def applies(self, move: Move, trace: Trace, step: Prediction) -> bool:
        if move.value == "8bit" and step.options.gpus == 1:  # it is there to need fewer GPUs
            return False
        is_settled = step.options.optimizer in (move.value, *BITSANDBYTES)
        return bool(trace.facts.optimizers) and not is_settled


def style_on_gpu(trace: Trace, has_foreach: bool) -> str | None:
    """How a GPU would run the job's optimizers. torch has `foreach` by default since 2.0."""

    def style(optimizer: Optimizer) -> str:
        if ".Paged" in optimizer.name:
            return "paged_8bit" if "8bit" in optimizer.name else "paged"
        if "8bit" in optimizer.name or optimizer.fused:
            return "fused" if optimizer.fused else "8bit"
        is_torchs = optimizer.name.startswith("torch.optim.")
        by_default = has_foreach and is_torchs and not optimizer.name.endswith(_WITHOUT_FOREACH)
        is_foreach = by_default if optimizer.foreach is None else optimizer.foreach
        return "foreach" if is_foreach else "loop"

    styles = set(map(style, trace.facts.optimizers))
    return "loop" if len(styles) > 1 else next(iter(styles), None)


def loop_to_foreach(graph: Graph) -> Graph:
    """What a CPU runs for each parameter, a GPU runs for all at once."""
    draft = Draft(graph)
    in_list = cache(_in_list)
    members = [
        at
        for at, node in enumerate(graph.nodes)
        if node.stage == "optimizer" and _is_in_loop(graph, node)
    ]
    bytes_by_name: Counter[str] = Counter()
    for at in members:
        node = graph.nodes[at]
        lasting = tuple([value for value in node.writes if graph.values[value].after])
        if lasting != node.writes:
            made_bytes = sum(graph.values[value].size_bytes for value in node.writes)
            bytes_by_name[node.action.call.name] += round(made_bytes) * graph.copies_of(node)
        draft.nodes[at] = node._replace(action=in_list(node.action), writes=lasting)
    if bytes_by_name:
        held_bytes = sum(bytes_by_name[name] for name in _HELD_BY_FOREACH)
        held = draft.add(Value(held_bytes or max(bytes_by_name.values()), role="optimizer_state"))
        last = draft.nodes[members[-1]]
        draft.nodes[members[-1]] = last._replace(writes=(*last.writes, held))
    return draft.finish()


def _is_in_loop(graph: Graph, node: Node) -> bool:
    if node.action.dispatch != "update":
        return False
    in_step = (graph.operations[node.op].user_range or "Optimizer.step").startswith(
        "Optimizer.step"
    )
    return in_step and not node.action.call.name.startswith(("aten::_foreach_", "aten::_fused_"))


def _in_list(action: Action) -> Action:
    def shared(work: Work) -> Work:
        return work._replace(kind="foreach", shape=None, launches=share_of_launch(1, work.elements))

    works = tuple(work if work.is_product else shared(work) for work in action.works)
    return replace(action, works=works, dispatch="tensor")


def algorithms(facts: RunFacts) -> set[str]:
    """The optimizers' names, such as "AdamW", whichever library's classes they are."""
    return {re.sub(r".*\.(Paged)?|(8|32)bit$", "", each.name) for each in facts.optimizers}


def replace_update(graph: Graph, style: str) -> Graph:
    """The recorded update goes, and one of `style` takes its place. Clipping stays."""
    names = algorithms(graph.facts)
    if len(names) != 1 or not names <= _PASSES.keys():
        raise OpTrackerError(
            f"optimizer={style} can be predicted for one of {', '.join(_PASSES)}, and the step has "
            f"{listed(sorted(names)) or 'no optimizer'}. Track a step with the one you want."
        )
    draft, values = Draft(graph), graph.values
    touched = {at for at, v in enumerate(values) if v.role in ("parameter", "optimizer_state")}
    reads: dict[int, None] = {}
    last = None
    for at, node in enumerate(graph.nodes):
        if node.stage == "optimizer" and not touched.isdisjoint(node.reads):
            touched.update(node.writes)
            reads |= dict.fromkeys(v for v in node.reads if values[v].role != "activation")
            draft.nodes[at], last = node.emptied(), at if node.action.works else last
    if last is None:
        raise OpTrackerError(
            f"optimizer={style} needs to see which weights the update changes, and the trace does "
            "not show that. Track a step on one process, or one with that optimizer."
        )
    weights = [values[at] for at in reads if values[at].role == "parameter"]
    weights = [weight for weight in weights for _ in range(weight.copies)]
    states = [
        at for at in reads if values[at].role == "optimizer_state" and values[at].elements > 1
    ]
    for at in states if style in BITSANDBYTES else ():
        elements = values[at].size_bytes if values[at].dtype == "uint8" else values[at].elements
        size_bytes = elements * (_8_BIT_BYTES if elements >= _SMALLEST_IN_8_BITS else 4)
        size_bytes, dtype = (4 * elements, "float32") if style == "paged" else (size_bytes, "uint8")
        draft.values[at] = values[at]._replace(size_bytes=size_bytes, dtype=dtype)
    state_bytes = sum(draft.values[at].size_bytes * values[at].copies for at in states)
    state_share = state_bytes / sum(weight.size_bytes for weight in weights)
    passes = _PASSES[names.pop()] if states else (3,)
    node = graph.nodes[last]
    for action, scratch in _update(style, weights, passes, state_share):
        writes = [draft.add(Value(scratch, role="optimizer_state"))] if scratch else []
        draft.before[last].append(node.beside(action, (), writes))
    draft.before[last].append(node.beside(Action.of(""), reads))
    return draft.finish()


def _update(
    style: str, weights: list[Value], passes: tuple[int, ...], state_share: float
) -> list[tuple[Action, float]]:
    """The kernels of an update, each with the bytes of its temporaries."""
    tensors = [TensorSpec((round(w.elements),), w.dtype or "float32") for w in weights]
    at_once = 3 + 2 * state_share  # reads the gradient; reads and writes the weight and the state
    has_temporaries = len(passes) > 3

    def action(*works: Work) -> Action:
        return Action(Call(f"{style} update"), works, "update")

    if style == "fused":
        return [(action(over_tensors(tensors, at_once, 12)), 0)]
    if style == "foreach":
        held_bytes = sum(tensor.size_bytes for tensor in tensors) * has_temporaries
        return [(action(*(over_tensors(tensors, each) for each in passes)), held_bytes)]

    @cache
    def of_one(tensor: TensorSpec) -> tuple[Action, float]:
        if style in BITSANDBYTES:
            work = streaming("elementwise", tensor.numel, tensor.dtype, at_once)
            work = work if style == "paged" else update_in_8_bits(tensor, at_once)
            return replace(action(work), dispatch="bitsandbytes", syncs=True), 0
        works = (streaming("elementwise", tensor.numel, tensor.dtype, each) for each in passes)
        return action(*works), 3 * tensor.size_bytes * has_temporaries

    return list(map(of_one, tensors))
