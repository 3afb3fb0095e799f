"""Following dtypes through the dataflow, as CUDA would under another precision."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from optracker.costs.arguments import FLOATS
from optracker.costs.copies import copy, laid_out
from optracker.prediction.graph import AUTOCAST, UNKNOWN, Action, Draft, Graph, Node, Value
from optracker.prediction.passes.autocast import CASTS, Retyped, Rules, in_dtype, retype, widens
from optracker.prediction.passes.native import SUMS
from optracker.trace import Call, TensorSpec, dtype_bytes, tensors_in
from optracker.trace.calls import only_delegates

_FUNCTIONS = (
    "The model has autograd functions of its own, which may run without autocast, so the range is "
    "wider. Trace it in the precision that it will train in."
)
_FUNCTIONS_SPREAD = math.log(1.3)  # Reformer came out so much too fast from a trace in fp32.


class _PendingGradCast(NamedTuple):
    """An input whose gradient is computed in `dtype`, and must be cast to the input's own."""

    source: TensorSpec
    dtype: str
    value: int


def change_precision(graph: Graph, rules: Rules, gathered: str | None) -> Graph:
    """`gathered` is the dtype in which FSDP hands the weights to forward."""
    guessed = "The trace has no dataflow, so its dtypes in another precision are guessed."
    flow = _Flow(_without_autocast(graph) if rules.was_autocast else graph, rules, gathered)
    if rules.autocast and not rules.was_autocast and _multiplies_in_functions(graph):
        return flow.run().finish(_FUNCTIONS, _FUNCTIONS_SPREAD)
    return flow.run().finish(None if graph.has_dataflow else guessed)


def _multiplies_in_functions(graph: Graph) -> bool:
    names = (
        graph.operations[n.op].name
        for n in graph.nodes
        if n.stage == "forward" and n.action.has_product
    )
    return any(only_delegates(name) and "Compiled" not in name for name in names)


def _without_autocast(graph: Graph) -> Graph:
    """The originals stand in for the recorded copies. The target's own are added later."""
    names: dict[int, int] = {}
    nodes = []
    for node in graph.nodes:
        if node.action.call.name == AUTOCAST:
            source = next(filter(None, node.reads), UNKNOWN)
            for made in node.writes[:1] if source else ():
                if node.stage == "backward" and source not in names:
                    names[source] = made  # which may be a weight's gradient
                else:
                    names[made] = names.get(source, source)
            host = Action(Call(""), dispatch=node.action.dispatch.replace("node", "fused"))
            node = node.emptied().doing(host) if host.dispatch != "fused" else node.emptied()
        nodes.append(node)
    names = {old: names.get(new, new) for old, new in names.items()}
    return replace(graph, nodes=[node.renamed(names) for node in nodes])


class _Flow:
    def __init__(self, graph: Graph, rules: Rules, gathered: str | None) -> None:
        self._graph, self._rules, self._draft = graph, rules, Draft(graph)
        self._plain = rules._replace(autocast=None)
        renamed = dict(rules.renamed)
        self._values = self._draft.values = [
            v.in_dtype(renamed[v.dtype]) if v.dtype in renamed else v for v in graph.values
        ]
        self._dtypes = [v.dtype if v.dtype in FLOATS else None for v in self._values]
        weights = [at for at, value in enumerate(self._values) if value.role == "parameter"]
        self._read_as = {at: gathered for at in weights if self._dtypes[at] and gathered}
        self._learning = {at for at in weights if self._is_trainable(at)}
        self._last = {n.forward_id: at for at, n in enumerate(graph.nodes) if n.stage == "backward"}
        self._latest: str | None = None
        self._widened: set[int] = set()
        self._cached: dict[int, int] = {}
        self._same: dict[int, int] = {}
        self._narrowed: dict[int, int] = {}
        self._makers: dict[int, int | None] = {}
        # By forward_id, for its backward:
        self._computes_in: dict[int | None, str] = {}
        self._instead: dict[int | None, dict[int, int]] = defaultdict(dict)
        self._owed: dict[int | None, list[_PendingGradCast]] = {}
        self._explicit: dict[int | None, tuple[str, str]] = {}
        self._retyped, self._in_dtype, self._cast = (
            cache(_retyped),
            cache(action_in_dtype),
            cache(_cast),
        )

    def _is_trainable(self, weight: int) -> bool:
        parameter = self._values[weight].parameter
        return parameter is None or self._graph.parameters[parameter].trainable

    def run(self) -> Draft:
        nodes, last_forward = self._draft.nodes, None
        for at, node in enumerate(nodes):
            if self._same:
                node = nodes[at] = node.renamed(self._same)
            if self._is_as_recorded(node):
                self._learning.update(node.writes)
            elif node.stage == "backward":
                self._leave_autocast(last_forward)
                last_forward = None
                nodes[at] = self._backward(at, node)
            elif node.action.works or node.action.call.name in CASTS:
                nodes[at] = self._operator(at, node)
                last_forward = at if node.stage == "forward" else last_forward
        self._leave_autocast(last_forward)
        return self._draft

    def _is_as_recorded(self, node: Node) -> bool:
        """A Python function chooses its own dtypes, and may turn autocast off inside."""
        if not self._rules.was_autocast or self._rules.renamed:
            return False
        op = self._graph.operations[node.op]
        if node.stage == "backward" and op.forward is not None:
            op = self._graph.operations[op.forward]
        return op.phase != "backward" and only_delegates(op.name) and "Compiled" not in op.name

    def _leave_autocast(self, last: int | None) -> None:
        """Keep autocast's copies of trainable weights until the end of the batch's forward pass."""
        if self._cached:
            if last is not None:
                node = self._draft.nodes[last]
                self._draft.nodes[last] = node._replace(holds=(*node.holds, *self._cached.values()))
            self._cached = {}

    def _operator(self, at: int, node: Node) -> Node:
        in_forward = node.stage in ("forward", "rerun")
        was_on = self._graph.operations[node.op].autocast is not None
        autocasts = in_forward and (was_on or not self._rules.was_autocast)
        if narrowed := {v: self._narrowed[v] for v in node.reads if v in self._narrowed}:
            node = node.renamed(narrowed)
            self._instead[node.forward_id] |= narrowed
        if not node.action.works:
            self._note_idle_cast(node, autocasts)
            return self._narrowing(node) if in_forward else node
        dtypes, action = self._input_dtypes(node, in_forward), node.action
        if node.reads and node.reads[0] in self._widened and "softmax" in action.call.name:
            return self._in_fp32(at, node, dtypes)
        action, retyped = self._retyped(action, dtypes, self._rules if autocasts else self._plain)
        dtype = retyped.dtype
        if dtype is None:  # it has no floats
            return node.doing(action) if node.action.call.name in CASTS else node
        self._latest = dtype if in_forward else None
        if node.action.call.name in CASTS and dtypes and dtypes[0]:
            self._explicit[node.forward_id] = dtypes[0], dtype
            if not action.works and node.reads:
                self._same |= dict.fromkeys(node.writes, node.reads[0])
                return node._replace(action=action, writes=())
        node = self._with_casts(at, node, dtype, retyped.casts, retyped.narrow_inputs)
        return self._made_in(node.doing(action), dtype)

    def _note_idle_cast(self, node: Node, autocasts: bool) -> None:
        """A cast that did nothing as recorded still says what the program wants."""
        source = node.reads[0] if node.reads else UNKNOWN
        if self._values[source].role != "parameter":
            if widens(node.action.call):
                self._widened.add(source)
        elif autocasts and self._latest and not self._rules.was_autocast:
            self._read_as[source] = self._latest  # as in `weight.to(x.dtype)`

    def _narrowing(self, node: Node) -> Node:
        """Under half-precision weights, let an idle `.to(x.dtype)` end a stretch in fp32."""
        source, dtype = node.reads[0] if node.reads else UNKNOWN, self._rules.rename("float32")
        value = self._values[source]
        if value.role != "activation" or self._dtypes[source] != "float32" or dtype == "float32":
            return node
        made = self._narrowed[source] = self._add(value.elements, dtype)
        if source in self._learning:
            self._learning.add(made)
        cast = self._cast(tensors_in(node.action.call.inputs)[0]._replace(dtype="float32"), dtype)
        return node._replace(action=replace(node.action, works=cast.works), writes=(made,))

    def _in_fp32(self, at: int, node: Node, dtypes: tuple[str | None, ...]) -> Node:
        """A softmax after `.float()`, as in the loss of a language model."""
        dtype = "float64" if dtypes[0] == "float64" else "float32"
        source = tensors_in(node.action.call.inputs)[0]._replace(dtype=dtypes[0] or dtype)
        casts = ((0, source),) if source.dtype != dtype else ()
        node = self._with_casts(at, node, dtype, casts, casts)
        return self._made_in(node.doing(self._in_dtype(node.action, dtype)), dtype)

    def _input_dtypes(self, node: Node, in_forward: bool) -> tuple[str | None, ...]:
        if not self._graph.has_dataflow:  # the first input is taken to come from the node before
            return (self._latest,)
        dtypes = self._dtypes
        if in_forward and self._read_as:
            return tuple([self._read_as.get(value) or dtypes[value] for value in node.reads])
        return tuple([dtypes[value] for value in node.reads])

    def _with_casts(
        self,
        at: int,
        node: Node,
        dtype: str,
        casts: tuple[tuple[int, TensorSpec], ...],
        narrow_inputs: tuple[tuple[int, TensorSpec], ...],
    ) -> Node:
        if node.forward_id not in self._computes_in or node.action.has_product or not casts:
            self._computes_in[node.forward_id] = dtype
        if not narrow_inputs and not casts:
            return node
        reads = list(node.reads)
        reads += [UNKNOWN] * (narrow_inputs[-1][0] + 1 - len(reads)) if narrow_inputs else []
        owed = [
            _PendingGradCast(source, dtype, reads[place])
            for place, source in narrow_inputs
            if (reads[place] in self._learning or reads[place] == UNKNOWN)
            and reads[place] not in self._cached
        ]
        if node.stage == "forward":
            self._owed.setdefault(node.forward_id, []).extend(owed)
        for place, source in casts:
            original = reads[place]
            made = self._cached.get(original)
            if made is None:
                parameter = self._values[original].parameter
                made = self._add(source.numel, dtype, parameter)
                self._draft.before[at].append(
                    node.beside(self._cast(source, dtype), [original], [made])
                )
                if original in self._learning and self._values[original].role == "parameter":
                    self._cached[original] = made
            reads[place] = made
            if original != UNKNOWN:
                self._instead[node.forward_id][original] = made
        return node._replace(reads=tuple(reads))

    def _made_in(self, node: Node, dtype: str) -> Node:
        for value in node.writes:
            if (
                self._dtypes[value] not in (None, dtype)
                and self._values[value].role == "activation"
            ):
                self._values[value], self._dtypes[value] = (
                    self._values[value].in_dtype(dtype),
                    dtype,
                )
        if node.stage != "backward" and node.forward_id in self._last:
            for value in node.writes + node.updates:
                self._learning.add(value)
                self._makers[value] = node.forward_id
        return node

    def _add(self, elements: float, dtype: str, parameter: int | None = None) -> int:
        self._dtypes.append(dtype)
        return self._draft.add(Value(elements * dtype_bytes(dtype), dtype, parameter=parameter))

    def _backward(self, at: int, node: Node) -> Node:
        if instead := self._instead.get(node.forward_id):
            node = node.renamed(instead)  # it saved autocast's copies, and not the originals
        if node.action.works:
            node = self._gradient(node)
        if owed := self._owed.get(node.forward_id):
            node = self._cast_back(at, node, owed)
        return node

    def _gradient(self, node: Node) -> Node:
        action, dtype = node.action, self._computes_in.get(node.forward_id)
        if self._rules.was_autocast and self._graph.operations[node.op].name.endswith("Backward"):
            dtype = None  # a Python function chooses its own, with or without autocast
        elif action.call.name in SUMS and node.reads and self._dtypes[node.reads[0]]:
            dtype = self._dtypes[node.reads[0]]
        elif action.call.name in CASTS and node.forward_id in self._explicit:
            dtype, narrow = self._explicit[node.forward_id]
            if dtype == narrow and node.reads and node.reads[0]:
                self._same |= dict.fromkeys(node.writes, node.reads[0])
                return node._replace(action=replace(action, works=()), writes=())
            cast = self._cast(tensors_in(action.call.inputs)[0]._replace(dtype=narrow), dtype)
            return self._made_in(node.doing(replace(action, works=cast.works)), dtype)
        dtype = dtype or self._rules.rename(_first_float(action.call))
        return self._made_in(node.doing(self._in_dtype(action, dtype)), dtype)

    def _cast_back(self, at: int, node: Node, owed: list[_PendingGradCast]) -> Node:
        """A gradient has the size of its input, and is cast after the kernel that made it."""
        writes, casts = list(node.writes), self._draft.after[at]
        # The gradient of one factor is made from the other.
        copies = self._instead[node.forward_id]
        factors = node.reads if node.action.call.name == "aten::bmm" else ()
        makes_none = node.action.call.name in (*SUMS, "aten::reshape")
        for place, gradient in enumerate(() if makes_none else node.writes):
            value = self._values[gradient]
            alike = [
                each
                for each in owed
                if each.source.numel == value.elements
                and self._dtypes[gradient]
                and copies.get(each.value) not in factors
            ]
            if alike:
                own = (
                    each for each in alike if self._values[each.value].parameter == value.parameter
                )
                source, narrow, _ = paid = next(own, alike[0])
                owed.remove(paid)
                writes[place] = self._add(source.numel, narrow)
                cast = self._cast(TensorSpec(source.shape, narrow), source.dtype)
                casts.append(
                    self._made_in(node.beside(cast, [writes[place]], [gradient]), source.dtype)
                )
        while owed and self._last[node.forward_id] == at:  # it passes on the gradient that it got
            source, narrow, original = owed.pop()
            made, given = self._add(source.numel, source.dtype), node.reads[:1]
            casts.append(
                node.beside(
                    self._cast(TensorSpec(source.shape, narrow), source.dtype), given, [made]
                )
            )
            if original in self._makers:
                self._instead[self._makers[original]] |= dict.fromkeys(filter(None, given), made)
        return node._replace(writes=tuple(writes))


def _retyped(
    action: Action, dtypes: tuple[str | None, ...], rules: Rules
) -> tuple[Action, Retyped]:
    count = len(tensors_in(action.call.inputs))
    retyped = retype(action.call, (*dtypes, *[None] * count)[:count], rules)
    return action.calling(retyped.call), retyped


def action_in_dtype(action: Action, dtype: str) -> Action:
    return action.calling(in_dtype(action.call, dtype))


def _cast(source: TensorSpec, dtype: str) -> Action:
    work = copy(source, laid_out(source)._replace(dtype=dtype))._replace(dtype=source.dtype)
    return Action(Call(AUTOCAST, (source,)), (work,))


def _first_float(call: Call) -> str:
    dtypes = (spec.dtype for nested in call.walk() for spec in tensors_in(nested.inputs))
    return next((dtype for dtype in dtypes if dtype in FLOATS), "float32")
