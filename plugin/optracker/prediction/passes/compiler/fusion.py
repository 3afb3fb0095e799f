"""Inductor's fusion: neighbours of about one size run as one kernel, and pass no values on."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache

from optracker.costs import Work
from optracker.costs.arguments import integers
from optracker.costs.work import Rows, streaming
from optracker.prediction.graph import FUSED, NOTHING, Action, Added, Draft, Graph, Node, Value
from optracker.prediction.passes.compiler.layouts import Layouts
from optracker.trace import Call, dtype_bytes

_UNFUSED = ("unknown", "sort", "scan", "scatter", "transfer", "foreach", "dequantize", "rnn_cell")
_COPIES = ("strided", "transpose", "elementwise")
# They need a pass over the whole batch before, or beside, the one that writes their result.
_IN_TWO_PASSES = (
    "batch_norm",
    "batch_norm_nhwc",
    "batch_norm_backward",
    "batch_norm_backward_nhwc",
    "layer_norm_backward",
    "group_moments",
)
REDUCING = ("reduction", "variance")
SAME_SIZE = 8  # tensors within this factor are walked by one kernel, as slices of each other


def fuse(graph: Graph, scope: set[int | None], dispatch: str, layouts: Layouts) -> Graph:
    """`scope` holds the forward_ids of the nodes that are compiled."""
    return _Fuser(graph, scope, dispatch, layouts).run()


def is_fusible(action: Action) -> bool:
    if action.syncs or action.collective or action.has_product or not action.works:
        return False
    # Inductor calls a library's own kernel as it is.
    if action.dispatch in ("function", "bitsandbytes"):
        return False
    return "nll_loss" in action.call.name or not any(w.kind in _UNFUSED for w in action.works)


@dataclass(slots=True, eq=False)
class _Kernel:
    """Nodes that run as one, at the place of the last that joined while it was open.

    Attributes:
        is_open: Nothing has read its results yet, so it can still be put off.
        is_sealed: It ends in a reduction of everything, which nothing can follow in one kernel.
        members: The nodes that it replaces.
    """

    at: int
    is_backward: bool
    elements: float = 0
    flops: float = 0
    reads: dict[int, float] = field(default_factory=dict)  # with the bytes read of each
    made: set[int] = field(default_factory=set)
    results: set[int] = field(default_factory=set)
    members: list[Node] = field(default_factory=list)
    again_bytes: float = 0
    launches: int = 1
    reduces: bool = False
    is_open: bool = True
    is_sealed: bool = False


class _Fuser:
    def __init__(
        self, graph: Graph, scope: set[int | None], dispatch: str, layouts: Layouts
    ) -> None:
        self._graph, self._scope, self._dispatch = graph, scope, dispatch
        self._layouts = layouts.decided(graph, scope)
        self._draft = Draft(graph)
        self._kernels: dict[_Kernel, None] = {}
        self._maker: dict[int, _Kernel] = {}
        self._reader: dict[int, _Kernel] = {}
        self._made_at: dict[int, int] = {}

    def run(self) -> Graph:
        nodes, fusible, external = self._draft.nodes, cache(is_fusible), cache(self._external)
        for at, node in enumerate(nodes):
            action = node.action
            inside = node.forward_id in self._scope and node.stage != "optimizer"
            if inside and not (
                action.works or action.collective or action.syncs or action is NOTHING
            ):
                nodes[at] = node.emptied()._replace(holds=())
            elif inside and fusible(action):
                self._join(at, node)
                nodes[at] = node.emptied()._replace(holds=())
            else:
                for value in node.reads:
                    self._store(value)
                for value in node.writes + node.updates:
                    self._made_at[value] = at
                    self._maker.pop(value, None)
                if inside:
                    nodes[at] = node._replace(action=external(action), holds=())
        for value in self._maker:
            if self._graph.values[value].after:
                self._store(value)
        fused = cache(lambda w, added: Action(Call(FUSED), (w,), self._dispatch, added=added))
        for kernel in self._kernels:
            if kernel.results:
                op, added = self._largest_in(kernel)
                nodes[kernel.at] = nodes[kernel.at]._replace(
                    op=op,
                    action=fused(self._work(kernel), added),
                    reads=tuple(kernel.reads),
                    writes=tuple(kernel.results - kernel.reads.keys()),
                )
        # Nothing is left of most nodes, and later passes need not walk them.
        self._draft.nodes = [
            n for n in nodes if n.action is not NOTHING or n.reads or n.writes or n.holds
        ]
        return self._draft.finish(doubt=0.08 if self._kernels else 0)

    def _largest_in(self, kernel: _Kernel) -> tuple[int, Added | None]:
        """The operation that moved most bytes. A folded block's kernels stay in that block."""
        folds, last = self._graph.folds, self._draft.nodes[kernel.at]

        def place(node: Node) -> list[tuple[bool, bool]]:
            return [(node.op in fold.twins, node.op in fold.outer) for fold in folds]

        moved_bytes: dict[tuple[int, Added | None], float] = defaultdict(float)
        for node in kernel.members:
            if node.op == last.op or place(node) == place(last):
                size_bytes = sum(work.moved_bytes for work in node.action.works)
                moved_bytes[node.op, node.action.added] += size_bytes
        return max(moved_bytes, key=moved_bytes.__getitem__)

    def _store(self, value: int) -> None:
        if kernel := self._maker.get(value):
            kernel.results.add(value)
            kernel.is_open = False

    def _join(self, at: int, node: Node) -> None:
        values, works = self._graph.values, node.action.works
        elements = max(work.elements for work in works)
        kernel = self._kernel_for(at, node, elements)
        for value in [v for v in dict.fromkeys(node.reads) if v not in kernel.made]:
            self._store(value)
            size_bytes, dtype = values[value].size_bytes, values[value].dtype
            so_far_bytes = kernel.reads.get(value, 0) + elements * dtype_bytes(dtype or "float32")
            kernel.reads[value] = min(so_far_bytes, size_bytes)
            self._reader[value] = kernel
        kernel.members.append(node)
        kernel.elements = max(kernel.elements, elements)
        kernel.flops += sum(work.flops for work in works)
        kernel.reduces |= any(isinstance(w.shape, Rows) or w.kind in REDUCING for w in works)
        if any(work.kind in _IN_TWO_PASSES for work in works):
            kernel.again_bytes += sum(kernel.reads.values())
            kernel.launches += 2
        if _sums_columns(node) and kernel.made:
            kernel.again_bytes += sum(values[value].size_bytes for value in node.reads) / 2
            kernel.launches += 1
        else:
            kernel.is_sealed |= _reduces_batch(node, values) and elements > 1
        for value in node.writes + node.updates:
            kernel.made.add(value)
            self._maker[value] = kernel

    def _kernel_for(self, at: int, node: Node, elements: float) -> _Kernel:
        """A kernel that makes or reads the node's inputs at about their size, or else a new one."""
        values, is_backward = self._graph.values, node.stage != "forward"
        makers = [self._maker[value] for value in node.reads if value in self._maker]
        large = (v for v in node.reads if v in self._reader and values[v].elements >= elements)
        near = [
            kernel
            for kernel in dict.fromkeys([*makers, *map(self._reader.__getitem__, large)])
            if kernel in self._kernels
            and kernel.is_backward == is_backward
            and not kernel.is_sealed
            and elements <= kernel.elements * SAME_SIZE
            and (kernel in makers or kernel.elements <= elements * SAME_SIZE)
        ]
        if _sums_columns(node):
            near = [kernel for kernel in near if kernel.is_open and kernel in makers]
        if still_open := [kernel for kernel in near if kernel.is_open]:
            kernel, *others = still_open
            for other in others:
                self._merge(kernel, other)
            kernel.at = at
            return kernel
        for kernel in near:  # it may still join one that has run, if all that it needs was there
            early = {maker for maker in makers if maker.is_open}
            needed = {*node.reads, *(value for maker in early for value in maker.reads)}
            needed -= kernel.made.union(*(maker.made for maker in early))
            if all(self._ready_at(value) < kernel.at for value in needed):
                for maker in early:
                    self._merge(kernel, maker)
                return kernel
        self._kernels[kernel := _Kernel(at, is_backward)] = None
        return kernel

    def _ready_at(self, value: int) -> int:
        return self._maker[value].at if value in self._maker else self._made_at.get(value, -1)

    def _merge(self, kernel: _Kernel, other: _Kernel) -> None:
        del self._kernels[other]
        for value in [v for v in other.reads if v not in kernel.made]:
            kernel.reads[value] = max(other.reads[value], kernel.reads.get(value, 0))
            self._reader[value] = kernel
        self._maker |= {value: kernel for value in other.made if self._maker.get(value) is other}
        kernel.made |= other.made
        kernel.members += other.members
        kernel.elements = max(kernel.elements, other.elements)
        kernel.flops += other.flops
        kernel.again_bytes += other.again_bytes
        kernel.launches += other.launches - 1
        kernel.reduces |= other.reduces

    def _work(self, kernel: _Kernel) -> Work:
        values = [self._graph.values[value] for value in kernel.results]
        moved_bytes = (
            sum(kernel.reads.values()) + kernel.again_bytes + sum(v.size_bytes for v in values)
        )
        dtype = max(values, key=lambda value: value.size_bytes).dtype or "float32"
        kind = "fused_reduction" if kernel.reduces or kernel.launches > 1 else "fused"
        return Work(kind, dtype, kernel.flops, moved_bytes, kernel.elements, None, kernel.launches)

    def _external(self, action: Action) -> Action:
        """Inductor picks the layouts, so the copies around a product go into its neighbours."""
        works = action.works
        if sum(work.is_product for work in works) == 1 or "convolution" in action.call.name:
            works = tuple(self._layouts.laid_out(w, action) for w in works if w.kind not in _COPIES)
        elif any("scaled_dot_product" in call.name for call in action.call.walk()):
            works = _fused_around_softmax(works)
        collective = action.collective and action.collective._replace(host_ms=0.0)
        compiled = replace(action, works=works, dispatch=self._dispatch, collective=collective)
        return compiled if works or collective else action


def _fused_around_softmax(works: tuple[Work, ...]) -> tuple[Work, ...]:
    """Fuse the math attention backend's passes over the scores into one kernel.

    Forward reads the scores, and writes the softmax and its dropout. Backward reads two such
    tensors and writes one.
    """
    softmax = next((work for work in works if work.kind.startswith("softmax")), None)
    if softmax is None:
        return works
    others = (work for work in works if work.is_product or work.elements != softmax.elements)
    return *others, streaming("fused_reduction", softmax.elements, softmax.dtype, passes=3)


def _sums_columns(node: Node) -> bool:
    """Whether a node sums columns, as a bias's gradient does. That needs a kernel of its own."""
    call = node.action.call
    return call.name == "aten::sum" and integers(call, 1)[:1] == (0,)


def _reduces_batch(node: Node, values: list[Value]) -> bool:
    reduces = any(work.kind in REDUCING for work in node.action.works)
    return _sums_columns(node) or (reduces and all(values[v].size_bytes <= 8 for v in node.writes))
