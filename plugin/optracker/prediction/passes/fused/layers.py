"""Norms, rotary embeddings and gates as Liger runs them: one kernel forward, and one backward.

Each saves only its inputs, and a norm also a number or two for each row. The rotation is in
place. Backward, but for a layer norm's, writes over tensors that it no longer needs.
"""

from functools import cache, partial

from optracker.costs.work import Work, streaming
from optracker.prediction.graph import AUTOCAST, NOTHING, Action, Added, Draft, Graph, Node
from optracker.prediction.passes.fused.flow import Flow, flow_of, take_out
from optracker.prediction.passes.fused.patterns import GATE, NORM, ROTARY, Pattern, find_patterns
from optracker.trace import Call

# How many tensors of the result's size a kernel reads or writes, forward and backward.
_PASSES = {NORM: (2, 3), ROTARY: (2, 2), GATE: (3, 5)}
_NAMES = {NORM: "fused norm", ROTARY: "fused rotary embedding", GATE: "fused gate"}
_SMALL_SHARE = 1 / 8


def fuse_layers(graph: Graph, tells_missing: bool) -> Graph:
    flow = flow_of(graph)
    fuser, patterns = _Fuser(flow), find_patterns(flow)
    for pattern in patterns:
        fuser.fuse(pattern)
    found = {pattern.kind for pattern in patterns}
    missing = " and no ".join(kind for kind in _PASSES if kind not in found)
    note = f"fused_kernels found no {missing} in the step." if missing and tells_missing else None
    return fuser.finish(note, 0.03 if patterns else 0)


class _Fuser:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._draft = flow, Draft(flow.graph)
        self._names: dict[int, int] = {}
        self._action = cache(_kernel)

    def fuse(self, pattern: Pattern) -> None:
        flow, draft, (kind, nodes, sources, results) = self._flow, self._draft, pattern
        inner, inputs = flow.written(nodes), flow.inputs(nodes)
        runs = flow.runs(nodes, [*inner, *(sources if kind == ROTARY else ())])
        casts = self._casts_back(results, sources) if kind == ROTARY else {}
        results = [flow.result(casts[v][0]) if v in casts else v for v in results]
        backward = flow.backward(runs["backward"], {*inner, *inputs})
        gone = [*runs["forward"], *runs["rerun"], *backward.nodes, *backward.surplus]
        gone += [at for each in casts.values() for at in each]
        take_out(draft, gone)

        elements, source = sum(map(flow.elements, results)), flow.values[sources[0]]
        kernel = partial(self._action, kind, elements, source.dtype or "float32")
        statistics = []
        if kind == NORM:
            read = {value for at in backward.nodes for value in flow.nodes[at].reads}
            small = (value for value in inner if flow.elements(value) <= _SMALL_SHARE * elements)
            statistics = [value for value in small if value in read]
            if source.dtype and source.size_bytes < (result := flow.values[results[0]]).size_bytes:
                draft.values[results[0]] = result.in_dtype(source.dtype)

        def put(
            at: int, action: Action, reads: list[int], made: list[int], over: list[int]
        ) -> None:
            writes, updates = self._in_place(made, over, at, gone)
            old, forward_id = draft.nodes[at], flow.nodes[nodes[-1]].forward_id
            ids = tuple(reads), writes, updates, old.holds
            draft.nodes[at] = Node(action, old.op, old.stage, *ids, forward_id)

        for run in filter(None, (runs["forward"], runs["rerun"])):
            donors = sources if kind == ROTARY else []
            put(run[-1], kernel(False, False), inputs, results + statistics, donors)
        if not backward.nodes:
            return
        gradients, saved, donors = backward.results, inputs + statistics, backward.given
        if kind == ROTARY:
            gradients = list(map(self._laid_out, gradients))
            saved = [value for value in inputs if value not in sources]
        elif kind == GATE:
            donors = sources
        elif any(flow.name(at).endswith(("layer_norm", "sub")) for at in nodes):
            donors = []
        reads, learns = backward.given + saved, kind == NORM and len(gradients) > 1
        put(self._place(backward.nodes, reads), kernel(True, learns), reads, gradients, donors)
        made = set(flow.written(backward.nodes))
        for at in backward.surplus:
            total = next(value for value in flow.operands(at) if value not in made)
            self._names |= dict.fromkeys(flow.nodes[at].writes, total)

    def _casts_back(self, results: list[int], sources: list[int]) -> dict[int, list[int]]:
        """Wide tables widen a rotation, and autocast narrows it again. Each run has its cast."""
        flow, casts = self._flow, {}
        for value in results:
            if [flow.name(at) for at in flow.readers(value)] == [AUTOCAST]:
                copy = flow.result(flow.readers(value)[0])
                if flow.values[copy].dtype == flow.values[sources[0]].dtype:
                    casts[value] = flow.writers[copy]
        return casts

    def _laid_out(self, gradient: int) -> int:
        """A rotation in place keeps its input's layout, so no copy has to restore that."""
        nodes = self._draft.nodes
        copies = [at for at in self._flow.users[gradient] if nodes[at].action is not NOTHING]
        if [self._flow.name(at) for at in copies] != ["reshape"]:
            return gradient
        take_out(self._draft, copies)
        return self._flow.result(copies[0])

    def _place(self, positions: list[int], reads: list[int]) -> int:
        """The first of backward's positions by which all that the kernel reads is there."""
        writers = (at for value in reads for at in self._flow.writers.get(value, ()))
        ready = max((at for at in writers if at < positions[-1]), default=-1)
        return next(at for at in positions if at > ready)

    def _in_place(
        self, results: list[int], donors: list[int], place: int, own: list[int]
    ) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The results that need new memory, and the donors that the others are written over."""
        values, users = self._flow.values, self._flow.users
        free = [v for v in donors if all(at in own for at in users[v] if at > place)]
        writes, updates = [], []
        for result in results:
            value = values[result]
            alike = (v for v in free if values[v][:2] == value[:2] and v not in updates)
            donor = next((v for v in alike if values[v].copies == value.copies), None)
            if donor is None or value.after or value.role != "activation":
                writes.append(result)
            else:
                self._names[result] = donor
                updates.append(donor)
        return tuple(writes), tuple(updates)

    def finish(self, note: str | None, doubt: float) -> Graph:
        names = self._names
        for value in names:
            while names[value] in names:
                names[value] = names[names[value]]
        self._draft.nodes = [node.renamed(names) for node in self._draft.nodes]
        return self._draft.finish(note, doubt)


def _kernel(kind: str, elements: float, dtype: str, is_backward: bool, learns: bool) -> Action:
    """A norm holds its row in registers, so only backward's sums down the columns cost extra."""
    reduces = kind == NORM and is_backward
    passes = _PASSES[kind][is_backward]
    works = [streaming("fused_reduction" if reduces else "fused", elements, dtype, passes)]
    if learns:  # Each SM has summed the weight's gradient over its own rows.
        works.append(Work("reduction", "float32", 0, 0, launches=2))
    return Action(Call(_NAMES[kind]), tuple(works), "function", added=Added(_NAMES[kind]))
