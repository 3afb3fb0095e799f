"""Context parallelism, as torch's `context_parallel` does it.

Each GPU has two chunks of every sequence, one from each end, so that all do equal work under a
causal mask. `sequence_length`'s pass has already cut the graph to that part. What is left is the
ring: attention runs once for each GPU's keys and values, and the results are merged in fp32.
The GPU that is modelled is the ring's last, which merges most.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from optracker.costs import Work
from optracker.costs.attention import SDPA, attend, has_window
from optracker.costs.work import Attention, Convolution, streaming
from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import Action, CollectiveOp, Draft, Graph, Group, Node, Value
from optracker.prediction.options import Options, called_names
from optracker.prediction.passes.length_notes import FLASH, FLEX, is_packed, is_sparse, place_of
from optracker.prediction.passes.parallel.collectives import communicating, waiting
from optracker.prediction.passes.sequence_length import NO_SEQUENCE
from optracker.prediction.timing.collectives import Collective
from optracker.trace import Trace, dtype_bytes

_HOST_MS = 0.1  # judged: the Python around a functional collective
_OTHER_WAY_SPREAD = 0.2  # judged


class ContextParallel(Feature):
    name = "context_parallel"
    needs = "dataflow"
    reorders = True
    moves = (
        Move(1, search="common"),
        *(Move(n, search="thorough", effort=5, frees_memory=True) for n in (2, 4, 8)),
    )

    def can_change(self, trace: Trace) -> bool:
        return super().can_change(trace) and SDPA in called_names(trace)

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        gpus, length = options.context_parallel, options.sequence_length
        names = called_names(trace)
        if SDPA not in names and not (_is_own(trace) and {FLASH, FLEX} & names):
            raise OpTrackerError(
                "context_parallel splits scaled_dot_product_attention, and the trace has none. "
                'In transformers, set attn_implementation="sdpa".'
            )
        if recorded.sequence_length is None:
            raise OpTrackerError(f"context_parallel {NO_SEQUENCE}.")
        if length and length < 2 * gpus:
            raise OpTrackerError(
                f"context_parallel={gpus} cuts a sample into {2 * gpus} chunks, and it has only "
                f"{length} tokens. Use fewer GPUs for it."
            )

    def apply(self, step: Rewrite) -> None:
        if not step.changes(self.name):
            return
        group = step.options.mesh.group("context")
        step.apply(ring_attention, group, step.options.tensor_parallel, _is_own(step.trace))
        works = {work for action in step.graph.actions for work in action.works}
        if any(map(step.libraries.is_math_attention, works)):
            raise OpTrackerError(
                "context_parallel needs a fused attention kernel, and this model's would run as "
                "math attention. Choose a half precision, such as precision=bf16-mixed."
            )

    def instruction(self, value: int) -> str:
        return (
            "Run forward and backward inside torch.distributed.tensor.experimental."
            f"context_parallel, on a mesh of {value} GPUs that get the same batch."
        )


def _is_own(trace: Trace) -> bool:
    """Whether the job splits its sequences itself, and so has a way to split its attention."""
    return ContextParallel.name in (trace.facts.what_ifs or {})


def ring_attention(graph: Graph, group: Group, tensor_gpus: int, is_own: bool) -> Graph:
    """Tensor parallelism later divides the kernels by `tensor_gpus`, but not the collectives."""
    draft, note = Draft(graph), None
    ring, split = _Ring(draft, group, tensor_gpus), set()
    for at, node in enumerate(graph.nodes):
        used = [graph.values[value] for value in node.reads + node.writes]
        if not node.action.works or not any("sequence" in value.axes for value in used):
            continue
        work, *_ = node.action.works
        if cause := _refusal(node, used):
            if not (is_own and isinstance(work.shape, Attention)):
                raise OpTrackerError(
                    f"context_parallel cannot split {place_of(graph, node)}: {cause}. "
                    "tensor_parallel or checkpointing also make room for long sequences."
                )
            note = (
                f"torch's ring could not split this model: {cause}. Each GPU is taken to do an "
                "equal part of it."
            )
        if isinstance(shape := work.shape, Attention):
            # Within a window or a document, a GPU's queries need few keys of the others.
            is_local = has_window(shape) or is_packed(graph, node.action) or is_sparse(node.action)
            has_sequence = all("sequence" in each.axes for each in used[:2])
            if node.stage != "backward" and has_sequence and not is_local:
                split.add(node.forward_id)
            if node.forward_id in split:
                (ring.backward if shape.backward else ring.forward)(at, shape, work.dtype)
    return draft.finish(note, _OTHER_WAY_SPREAD if note else 0.05)


def _refusal(node: Node, used: list[Value]) -> str | None:
    name = node.action.call.name
    for work in node.action.works if node.stage == "forward" else ():
        if isinstance(work.shape, Attention):
            if name != SDPA:
                return "its attention is not scaled_dot_product_attention"
            if work.shape.masked:
                return "its attention has a mask, where only is_causal can be split"
        elif work.kind == "recurrence":
            return "it is recurrent"
        elif isinstance(work.shape, Convolution):
            return "it convolves along the sequence"
        elif work.is_product and any(value.axes.count("sequence") > 1 for value in used):
            return "its attention is written by hand"
    return None


def _passing(name: str, elements: float, bytes_each: float, launches: int) -> Action:
    """Elementwise kernels that together move `bytes_each` for each of `elements`."""
    work = streaming("elementwise", elements, "float32", passes=bytes_each / 4, flops_per_element=1)
    return replace(Action.of(name, work._replace(launches=launches)), dispatch="operator")


def _attending(action: Action, work: Work) -> Action:
    return replace(action, works=(work,))


class _Ring:
    """Replaces attention's nodes. The bytes of each kernel are counted from torch's code."""

    def __init__(self, draft: Draft, group: Group, tensor_gpus: int) -> None:
        self._draft, self._group, self._tensor_gpus = draft, group, tensor_gpus
        self._passing, self._attending = cache(_passing), cache(_attending)
        self._communicating = cache(communicating)

    def forward(self, at: int, shape: Attention, dtype: str) -> None:
        """The first piece hides the all-gather of the keys and values."""
        node, size = self._draft.nodes[at], dtype_bytes(dtype)
        queries = shape.heads * shape.queries * shape.head_dim
        nodes, gathered = self._gather(node, node.reads[1:3], shape, dtype)
        merged: tuple[int, ...] = ()
        for piece in range(self._group.gpus):
            part, sums = self._new(queries, dtype), self._new(queries, "float32")
            nodes += self._piece(node, piece, shape, dtype, gathered, part)
            # The first result is only widened. Each later one takes a weighted mean with it.
            bytes_each, launches = (size + 4 + 32, 10) if merged else (size + 4, 1)
            merging = self._passing("context merge", queries, bytes_each, launches)
            scratch = (self._new(3 * queries, "float32"),) if merged else ()
            nodes.append(node.beside(merging, (part, *merged), (sums, *scratch)))
            merged = (sums,)
        last = node.beside(
            self._passing("context merge", queries, 4 + size, 1), merged, node.writes
        )
        self._replace(at, nodes, last)

    def backward(self, at: int, shape: Attention, dtype: str) -> None:
        """The gradients of the keys and values go round the ring in fp32, each beside a piece."""
        node, size = self._draft.nodes[at], dtype_bytes(dtype)
        queries = shape.heads * shape.queries * shape.head_dim
        keys = 2 * shape.kv_heads * shape.keys * shape.head_dim
        nodes, gathered = self._gather(node, node.reads, shape, dtype)
        sums = self._new(queries + keys, "float32")
        arriving: tuple[int, ...] = ()
        nodes.append(node.beside(self._passing("context merge", queries + keys, 4, 3), (), [sums]))
        for piece in range(self._group.gpus):
            # A fused kernel sums the query's gradient in fp32.
            part = self._new(queries * (1 + 4 / size) + keys, dtype)
            nodes += self._piece(node, piece, shape, dtype, gathered, part)
            # Each gradient is added up. Those of the keys and values are also joined, to be sent.
            for_keys = 20 + size / 2 if shape.causal else 16 + size
            moved = (8 + size) * queries + (for_keys if piece else 24 + size) * keys
            adding = self._passing("context merge", queries + keys, moved / (queries + keys), 5)
            leaving, sent = self._new(keys, "float32"), self._new(keys, "float32")
            nodes.append(waiting(node, arriving))
            nodes.append(node.beside(adding, (part, sums, *arriving), [leaving]))
            nodes.append(self._collective("send", node, leaving, sent))
            arriving = (sent,)
        casting = self._passing("context merge", queries + keys, 4 + size, 2)
        nodes.append(waiting(node, arriving))
        self._replace(at, nodes, node.beside(casting, (sums, *arriving), node.writes))

    def _gather(
        self, node: Node, reads: Iterable[int], shape: Attention, dtype: str
    ) -> tuple[list[Node], int]:
        """torch joins keys and values anew before each piece but the last, and sends the first."""
        keys, gpus = 2 * shape.kv_heads * shape.keys * shape.head_dim, self._group.gpus
        joined, gathered = self._new(keys, dtype), self._new(keys * gpus, dtype)
        joining = self._passing("context copy", keys, 2 * dtype_bytes(dtype) * gpus, gpus + 1)
        copy = node.beside(joining, reads, [joined])
        return [copy, self._collective("all_gather", node, joined, gathered)], gathered

    def _piece(
        self, node: Node, piece: int, shape: Attention, dtype: str, gathered: int, result: int
    ) -> list[Node]:
        """Under a causal mask, the queries see all of one of another GPU's two chunks."""
        if piece and shape.causal:
            shape = shape._replace(causal=False, keys=max(shape.keys // 2, 1))
        action = self._attending(node.action, attend(shape, dtype))
        reads = (*node.reads, gathered) if piece else node.reads
        attending = node._replace(action=action, reads=reads, writes=(result,), holds=())
        return [waiting(node, [gathered]), attending] if piece == 1 else [attending]

    def _collective(self, kind: Collective, node: Node, source: int, result: int) -> Node:
        size_bytes = self._draft.values[result].size_bytes / self._tensor_gpus
        action = self._communicating(CollectiveOp(kind, size_bytes, self._group, _HOST_MS))
        return node.beside(action, [source], [result])

    def _new(self, elements: float, dtype: str) -> int:
        size_bytes = elements * dtype_bytes(dtype)
        return self._draft.add(Value(size_bytes, dtype, axes=("batch", "sequence")))

    def _replace(self, at: int, nodes: list[Node], last: Node) -> None:
        self._draft.before[at] += nodes
        self._draft.nodes[at] = last._replace(holds=self._draft.nodes[at].holds)
