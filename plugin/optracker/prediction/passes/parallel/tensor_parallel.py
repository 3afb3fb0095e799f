"""Tensor parallelism, as Megatron and torch's `parallelize_module` do it.

Between a pair of linear layers the features are split over the GPUs. Under sequence parallelism
the sequence is split elsewhere, so every activation shrinks alike, but for the input of a pair,
which is gathered whole. Without it, all outside the pairs stays whole.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import cache

from optracker.costs.attention import SDPA
from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import (
    AUTOCAST,
    UNKNOWN,
    Action,
    CollectiveOp,
    Draft,
    Graph,
    Group,
    Node,
    Value,
)
from optracker.prediction.graph.axes import name_axes, values_with
from optracker.prediction.options import Options
from optracker.prediction.passes.batch_size import fixed_sizes, scaled_with_batch
from optracker.prediction.passes.linears import Linear, find_linears
from optracker.prediction.passes.parallel.collectives import (
    accumulates,
    communicating,
    gradient_of,
    model_passes,
    waiting,
)
from optracker.prediction.passes.parallel.megatron import follows_megatron
from optracker.prediction.passes.parallel.pairs import (
    Style,
    between_pairs,
    linear_styles,
    matmul_of,
    pair_styles,
)
from optracker.prediction.passes.resizing import resized, resized_action
from optracker.prediction.timing.collectives import Collective
from optracker.trace import tensors_in

# DTensor's dispatch, for each collective: 90 plain operations under a fake process group.
_HOST_MS = 0.7
_MEGATRON_HOST_MS = 0.1  # an autograd function around a plain collective, measured alike


class TensorParallel(Feature):
    name = "tensor_parallel"
    needs = "dataflow"
    reorders = True
    moves = (Move(1, search="common"), *(Move(n, search="thorough", effort=4) for n in (2, 4, 8)))

    def apply(self, step: Rewrite) -> None:
        if step.changes(self.name):
            step.apply(name_axes)
            split = split_layers if step.options.sequence_parallel else split_pairs
            step.apply(split, step.options.mesh.group("tensor"))


class SequenceParallel(Feature):
    """Sequence parallelism has no pass of its own. It chooses which one `tensor_parallel` runs."""

    name = "sequence_parallel"

    def phrase(self, options: Options) -> str | None:
        is_off = options.tensor_parallel > 1 and not options.sequence_parallel
        return "no sequence parallelism" if is_off else None


def split_layers(graph: Graph, group: Group) -> Graph:
    linears = _own_linears(graph)
    styles = linear_styles(graph, linears)
    _check(graph, styles, group.gpus)
    lookups = [
        at
        for at, n in enumerate(graph.nodes)
        if n.action.call.name == "aten::embedding" and n.reads
    ]
    lookups = sorted(lookups, key=lambda at: -graph.values[graph.nodes[at].reads[0]].size_bytes)[:1]
    tables = {graph.values[graph.nodes[at].reads[0]].parameter for at in lookups} - {None}
    split = [each for each in linears if each.parameter in styles]
    draft = _shrunk(graph, {*styles, *tables}, split, values_with(graph, "batch"), group)
    links = _Links(graph, draft, group)
    for linear in split:
        links.connect(linear, styles[linear.parameter])
    for at in lookups if tables else ():  # each GPU looks up a part of the vocabulary
        forward_id = graph.nodes[at].forward_id
        back = (
            p for p, n in enumerate(graph.nodes) if n.forward_id == forward_id and n.action.works
        )
        links.scatter_result(list(back))
    links.scatter_gradients()
    links.sum_experts()
    return _finished(graph, draft)


def split_pairs(graph: Graph, group: Group) -> Graph:
    """Each layer all-reduces what leaves its pair: its result, or its input's gradient."""
    linears = _own_linears(graph)
    styles = pair_styles(graph, linears)
    _check(graph, styles, group.gpus)
    split = [each for each in linears if each.parameter in styles]
    sums = dict(pair for each in split for pair in _partial_sums(graph, each, styles))
    inside = between_pairs(graph, split, styles)
    draft = _shrunk(graph, {*styles}, split, inside, group, whole=set(sums.values()))
    links = _Links(graph, draft, group)
    for linear in split:
        links.split_products(linear, styles[linear.parameter])
    for at, value in sums.items():
        links.all_reduce(at, value)
    return _finished(graph, draft)


def _own_linears(graph: Graph) -> list[Linear]:
    """Experts that expert parallelism has divided stay whole, as they do in torchtitan."""
    return [each for each in find_linears(graph) if graph.values[each.weight].expert_gpus == 1]


def _partial_sums(
    graph: Graph, linear: Linear, styles: dict[int, Style]
) -> Iterator[tuple[int, int]]:
    """The layer's matmuls that leave its pair, each with its result."""
    values, is_first = graph.values, styles[linear.parameter] == "colwise"
    source = values[linear.source]
    for at in (at for at in linear.products if (graph.nodes[at].stage == "backward") == is_first):
        made = [value for value in graph.nodes[at].writes if values[value].role == "activation"]
        if is_first:  # the input's gradient, and not the weight's
            alike = (value for value in made if values[value].axes == source.axes)
            made = [value for value in alike if values[value].elements == source.elements]
        if made:
            yield at, max(made, key=lambda value: values[value].size_bytes)


def _finished(graph: Graph, draft: Draft) -> Graph:
    weights = [(v, draft.values[at]) for at, v in enumerate(graph.values) if v.role == "parameter"]
    whole_bytes = sum(old.size_bytes * old.copies for old, new in weights if old == new)
    whole = whole_bytes / sum(old.size_bytes * old.copies for old, _ in weights)
    note = f"Under tensor parallelism {whole:.0%} of the weights stay whole: they are in no pair."
    return draft.finish(note if whole > 0.1 else None, doubt=0.05)


def _check(graph: Graph, styles: dict[int, Style], gpus: int) -> None:
    if not styles:
        raise OpTrackerError(
            "tensor_parallel splits pairs of linear layers, as in a transformer's block, and the "
            'trace has none. strategy="fsdp" shards any model.'
        )
    for action in {node.action for node in graph.nodes if node.action.call.name == SDPA}:
        key = tensors_in(action.call.inputs)[1]
        if len(key.shape) == 4 and key.shape[1] % gpus:
            raise OpTrackerError(
                f"tensor_parallel={gpus} does not divide the {key.shape[1]} key and value heads of "
                "this model's attention. Choose a number that does."
            )


def _shrunk(
    graph: Graph,
    parameters: set[int | None],
    split: list[Linear],
    divided: set[int],
    group: Group,
    whole: Container[int] = (),
) -> Draft:
    """The `divided` values and their kernels at one GPU's share, but for the layers' matmuls."""
    draft, share, batched = Draft(graph), 1 / group.gpus, values_with(graph, "batch")
    products = {at for each in split for at in each.products}
    old, new = graph.values, draft.values
    for at, value in enumerate(old):
        if (at in divided and value.role != "input") or value.parameter in parameters:
            new[at] = value.scaled(share)
    by_batch, by_weights = cache(scaled_with_batch), cache(resized_action)
    for at, node in enumerate(graph.nodes):
        if not node.action.works:
            continue
        if at in products:
            ratio = share
        elif not divided.isdisjoint(node.reads + node.writes):
            draft.nodes[at] = node.doing(
                by_batch(node.action, share, *fixed_sizes(graph, node, batched))
            )
            continue
        else:
            read_bytes = sum(old[value].size_bytes for value in node.reads)
            ratio = (
                sum(new[value].size_bytes for value in node.reads) / read_bytes if read_bytes else 1
            )
            draft.nodes[at] = node.doing(by_weights(node.action, round(ratio, 4)))
        for made in node.writes:
            if new[made] == old[made] and old[made].role == "activation" and made not in whole:
                new[made] = old[made].scaled(ratio)
    return draft


class _Links:
    """Splits the matmuls, and adds the collectives around them.

    Under DTensor nothing overlaps those. Megatron's layers keep only their part of the input and
    gather it again in backward, and there each of their two matmuls hides one collective.
    """

    def __init__(self, graph: Graph, draft: Draft, group: Group) -> None:
        self._graph, self._draft, self._group = graph, draft, group
        self._originals = {
            node.writes[0]: node.reads[0]
            for node in graph.nodes
            if node.action.call.name == AUTOCAST
            and node.stage != "backward"
            and node.writes
            and node.reads
        }
        self._gathered: dict[int, int] = {}
        self._done: set[tuple[int, str]] = set()
        self._backward: dict[int, list[int]] = defaultdict(list)
        self._regathered: set[int] = set()
        self._is_megatron = follows_megatron(graph.facts)
        self._split, self._communicating = cache(_split), cache(communicating)

    def split_products(self, linear: Linear, style: Style) -> None:
        nodes = self._draft.nodes
        shape = matmul_of(nodes[linear.products[0]].action)
        for at in linear.products:
            sides = "nk" if style == "colwise" else "kn"
            sides = f"{sides[1]}m{sides[0]}" if nodes[at].stage == "backward" else sides
            size = shape.n if style == "colwise" else shape.k
            nodes[at] = nodes[at].doing(
                self._split(nodes[at].action, size, sides, self._group.gpus)
            )

    def all_reduce(self, at: int, value: int) -> None:
        summed = self._draft.add(self._draft.values[value].temporary())
        self._draft.after[at] += self._blocking(
            "all_reduce", self._draft.nodes[at], [value], summed
        )

    def connect(self, linear: Linear, style: Style) -> None:
        nodes = self._draft.nodes
        self.split_products(linear, style)
        if style == "rowwise":
            self.scatter_result(linear.products)
            return
        source = self._originals.get(linear.source, linear.source)
        if source not in self._gathered:
            self._gathered[source] = self._draft.add(self._graph.values[linear.source].temporary())
        whole = self._gathered[source]
        for at in linear.products:
            if nodes[at].stage == "backward":
                self._backward[whole].append(at)
                if self._is_megatron:
                    self._regathered.update([whole] if linear.source in nodes[at].reads else [])
                    continue
            elif (source, nodes[at].stage) not in self._done:
                self._done.add((source, nodes[at].stage))
                self._draft.before[at] += self._blocking(
                    "all_gather", nodes[at], [linear.source], whole
                )
            nodes[at] = nodes[at].renamed({linear.source: whole})

    def scatter_result(self, positions: list[int]) -> None:
        """Reduce-scatter the partial sums along the sequence. Backward gathers the gradient."""
        nodes, values = self._draft.nodes, self._graph.values
        results = sorted(nodes[positions[0]].writes, key=lambda value: -values[value].size_bytes)[
            :1
        ]
        backward = [at for at in positions if nodes[at].stage == "backward"]
        for result in results:
            whole = self._draft.add(values[result].temporary())
            for at in (at for at in positions if at not in backward):
                nodes[at] = nodes[at]._replace(writes=(*nodes[at].writes, whole))
                collective, wait = self._blocking("reduce_scatter", nodes[at], [], whole)
                self._draft.after[at] += (
                    collective._replace(updates=(result,), reads=(result,)),
                    wait,
                )
            if backward:
                first, last = backward[0], backward[-1]
                whole = self._draft.add(values[result].temporary())
                self._draft.before[first] += self._blocking(
                    "all_gather", nodes[first], nodes[first].reads, whole
                )
                nodes[last] = nodes[last]._replace(reads=(*nodes[last].reads, whole))

    def scatter_gradients(self) -> None:
        """The layers that share an input sum its gradient before they send it."""
        draft = self._draft
        for whole, positions in self._backward.items():
            first, last, gradient = min(positions), max(positions), draft.add(draft.values[whole])
            scatter, scattered = self._blocking("reduce_scatter", draft.nodes[last], [], gradient)
            if whole in self._regathered:
                again = draft.add(draft.values[whole])
                gather, gathered = self._blocking("all_gather", draft.nodes[first], [], again)
                draft.before[first].append(gather)
                draft.before[last] += gathered, scatter
                draft.after[last].append(scattered._replace(holds=(again,)))
            else:
                draft.after[last] += scatter, scattered

    def sum_experts(self) -> None:
        """Each GPU's whole experts have seen only its part of the sequence."""
        draft, graph = self._draft, self._graph
        for backward in (each for each in model_passes(graph) if each.is_last):
            for at in (at for at in backward.positions if accumulates(graph.nodes[at])):
                gradient = draft.values[gradient_of(graph, graph.nodes[at]) or UNKNOWN]
                if gradient.expert_gpus > 1 and gradient.size_bytes:
                    summing = CollectiveOp("all_reduce", gradient.size_bytes, self._group)
                    sent = [draft.add(Value(0))]
                    start = graph.nodes[at].beside(self._communicating(summing), (), sent)
                    wait = waiting(graph.nodes[backward.positions[-1]], sent)
                    draft.after[at].append(start._replace(batches="last"))
                    draft.after[backward.positions[-1]].append(wait._replace(batches="last"))

    def _blocking(
        self,
        kind: Collective,
        node: Node,
        reads: Iterable[int],
        whole: int,
    ) -> tuple[Node, Node]:
        host_ms = _MEGATRON_HOST_MS if self._is_megatron else _HOST_MS
        action = self._communicating(
            CollectiveOp(kind, self._draft.values[whole].size_bytes, self._group, host_ms)
        )
        return node.beside(action, reads, [whole]), waiting(node, [whole])


def _split(action: Action, size: int, sides: str, gpus: int) -> Action:
    """The first of `sides` that is `size` long is split."""
    side = next((side for side in sides if getattr(matmul_of(action), side) == size), sides[0])
    return replace(action, works=tuple(resized(work, 1 / gpus, side) for work in action.works))
