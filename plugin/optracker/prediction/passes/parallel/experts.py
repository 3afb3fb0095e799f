"""Expert parallelism: each GPU holds some of the experts, and the tokens travel to them and back.

The step is that of the GPU whose experts get the most tokens, since all others wait for it.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cache
from statistics import NormalDist
from typing import Any

from optracker.costs import Work
from optracker.costs.work import Matmul
from optracker.errors import OpTrackerError
from optracker.prediction.feature import Feature, Move, Rewrite
from optracker.prediction.graph import (
    NOTHING,
    UNKNOWN,
    Action,
    Draft,
    Graph,
    Group,
    Value,
)
from optracker.prediction.options import Options
from optracker.prediction.passes.parallel.all_to_all import Exchanges
from optracker.prediction.passes.parallel.collectives import accumulates
from optracker.prediction.passes.parallel.mixtures import Layer, Product, find_mixture, matmul_in
from optracker.prediction.passes.resizing import resized, resized_action
from optracker.trace import Trace
from optracker.trace.caching import computed_once

_LOAD_SPREAD = 0.3  # judged: the standard deviation of an expert's tokens, over their mean


class ExpertParallel(Feature):
    name = "expert_parallel"
    needs = "dataflow"
    reorders = True
    moves = (
        Move(1, search="common"),
        *(Move(2**n, search="thorough", effort=4, frees_memory=True) for n in range(1, 7)),
    )

    def can_change(self, trace: Trace) -> bool:
        return expert_count(trace) > 0

    def check_trace(self, trace: Trace, options: Options, recorded: Options) -> None:
        degree, experts = options.expert_parallel, expert_count(trace)
        if not experts:
            raise OpTrackerError(
                "expert_parallel divides the experts of a mixture, and the trace shows none: no "
                "grouped matmul, and no router that sends tokens to slices of a weight or to equal "
                'modules. strategy="fsdp" shards any model.'
            )
        if experts % degree:
            raise OpTrackerError(
                f"expert_parallel={degree} does not divide this model's {experts} experts. "
                "Choose a number that does."
            )
        if options.replicas % degree:
            raise OpTrackerError(
                f"expert_parallel={degree} does not divide the {options.replicas} of "
                f"gpus={options.gpus} that run the same part of the model. Set gpus to a multiple "
                f"of {degree * options.tensor_parallel * options.pipeline_parallel}."
            )

    def apply(self, step: Rewrite) -> None:
        if step.changes(self.name):
            options = step.options
            parts = options.tensor_parallel if options.sequence_parallel else 1
            step.apply(divide_experts, options.mesh.group("expert"), parts)

    def instruction(self, value: Any) -> str:
        return (
            f"Give each of {value} GPUs its own part of the experts, and send the tokens there and "
            "back with all_to_all_single, as torchtitan's ExpertParallel does."
        )


@computed_once
def expert_count(trace: Trace) -> int:
    """The experts in a layer, or 0. If layers differ, the largest number that divides them all."""
    from optracker.prediction.pipeline import folded_graphs  # which imports every feature

    layers = (layer for graph in folded_graphs(trace) for layer in find_mixture(graph).layers)
    return math.gcd(*(layer.experts for layer in layers))


def imbalance(experts: int, gpus: int) -> float:
    """The tokens of the fullest GPU over the mean. The more experts it has, the more even out."""
    largest = NormalDist().inv_cdf((gpus - 0.375) / (gpus + 0.25))  # Blom's expected maximum
    return 1 + _LOAD_SPREAD * math.sqrt(gpus / experts) * largest


def divide_experts(graph: Graph, group: Group, sequence_parts: int) -> Graph:
    """`sequence_parts` are those into which tensor parallelism will split each rank's tokens."""
    layers = find_mixture(graph).layers
    if not layers:
        return graph
    is_even = graph.facts.balanced_routing
    load = 1.0 if is_even else imbalance(min(layer.experts for layer in layers), group.gpus)
    divider = _Divider(graph, group, load, sequence_parts)
    for layer in layers:
        divider.divide(layer)
    divider.divide_weights()
    if is_even:
        return divider.draft.finish(doubt=0.05)
    note = (
        f"Routing is taken to give the fullest GPU's experts {load - 1:.0%} more tokens than the "
        f"mean, which sets the time and the memory. The range covers 0 to {load**2 - 1:.0%}."
    )
    # The all-to-alls and the kernels between the matmuls are taken to last as long as the matmuls.
    share = min(2 * _share_of_flops(graph, layers), 1)
    return divider.draft.finish(note, math.hypot(0.05, share * math.log(load)))


def _share_of_flops(graph: Graph, layers: list[Layer]) -> float:
    own = {product.at for layer in layers for turn in layer.turns for product in turn}
    flops = {
        at: graph.copies_of(node) * sum(w.flops for w in node.action.works if w.is_product)
        for at, node in enumerate(graph.nodes)
        if node.stage == "forward" and node.action.works
    }
    return sum(flops[at] for at in own) / sum(flops.values())


class _Divider:
    def __init__(self, graph: Graph, group: Group, load: float, sequence_parts: int) -> None:
        self.draft = Draft(graph)
        self._graph, self._group, self._load = graph, group, load
        self._mixture = find_mixture(graph)
        self._runs: dict[int | None, list[int]] = defaultdict(list)
        for at, node in enumerate(graph.nodes):
            self._runs[node.forward_id].append(at)
        self._members = {p: n for each in self._mixture.layers for p, n in each.parameters.items()}
        self._weights = self._weight_values()
        self._done: set[int] = set()
        self._unused: set[int] = set()  # the values of the turns that other GPUs run
        self._resized, self._on_rows = cache(_resized), cache(_on_rows)
        self._exchanges = Exchanges(self.draft, group, load, sequence_parts)

    def _weight_values(self) -> dict[int, int]:
        """Map the experts' weights, with their copies, gradients and state, to a parameter."""
        (_, origins, picked), values = self._mixture, self._graph.values
        found = {
            value: min(origin)
            for value, origin in origins.items()
            if value not in picked and origin <= self._members.keys()
        }
        made = set(found)
        for node in reversed(self._graph.nodes):
            used = node.writes + node.updates + (node.reads if accumulates(node) else ())
            for result in [v for v in used if v in found] if node.stage == "backward" else ():
                # A gradient has its weight's size since the kernel that summed over the tokens.
                alike = (v for v in node.reads if values[v].elements == values[result].elements)
                found |= dict.fromkeys(() if node.action.has_product else alike, found[result])
        for node in self._graph.nodes:  # such as an adapter's product, which is merged in
            if (
                node.stage == "forward"
                and node.action.works
                and node.writes[:1]
                and (node.writes[0] in made and len(origins[node.writes[0]]) > 1)
            ):
                for at in self._runs[node.forward_id]:
                    each = self._graph.nodes[at]
                    found = dict.fromkeys(each.reads + each.writes, found[node.writes[0]]) | found
        found.pop(UNKNOWN, None)
        return found

    def divide(self, layer: Layer) -> None:
        """In a loop, a GPU runs only the turns of its own experts, on the tokens of all GPUs."""
        values, gpus = self._graph.values, self._group.gpus
        turns, load = layer.turns, self._load
        ratios = [load] * len(turns)
        if layer.is_loop:
            places = [n if (m := turn[0].member) is None else m for n, turn in enumerate(turns)]
            rows = [self._result(turn[-1]).elements for turn in turns]
            own = sum(count for place, count in zip(places, rows, strict=True) if not place % gpus)
            if own:
                ratios = [0.0 if place % gpus else load * sum(rows) / own for place in places]
        sources = [turn[0].source for turn in turns]
        for turn, ratio in zip(turns, ratios, strict=True):
            self._run_turn(turn, ratio)
            source = turn[0].source  # which stands for the tokens that arrive
            self.draft.values[source] = values[source].scaled(
                ratio if sources.count(source) == 1 else load
            )
        sent = _sum([values[source] for source in dict.fromkeys(sources)])
        returned = _sum([self._result(turn[-1]) for turn in turns])
        # They go back in the dtype in which they came, also after an adapter that works in fp32.
        self._exchange(layer, sent, returned.in_dtype(sent.dtype) if sent.dtype else returned)

    def _exchange(self, layer: Layer, sent: Value, returned: Value) -> None:
        """Put the all-to-alls around each run of the layer's products."""
        nodes, draft, exchanges = self._graph.nodes, self.draft, self._exchanges
        ids = [nodes[product.at].forward_id for turn in layer.turns for product in turn]
        products = [at for each in set(ids) for at in self._runs[each] if matmul_in(nodes[at])]
        for stage in ("forward", "rerun", "backward"):
            if not (run := sorted(at for at in products if nodes[at].stage == stage)):
                continue
            start, end = nodes[run[0]], nodes[run[-1]]
            tokens = [value for value in start.reads if value not in self._weights]
            made = [value for value in end.writes if value not in self._weights]
            if stage == "backward":
                inward, outward = returned, sent
            else:
                inward, outward = sent, returned
                draft.before[run[0]] += exchanges.counts(start, layer.experts)
            draft.before[run[0]] += exchanges.arrival(start, layer.experts, inward, tokens)
            if stage == "backward" or (
                made and end.forward_id == ids[-1]
            ):  # a rerun may stop early
                draft.after[run[-1]] += exchanges.departure(end, layer.experts, outward, made)

    def _result(self, product: Product) -> Value:
        node = self._graph.nodes[product.at]
        made = (self._graph.values[value] for value in node.writes + node.updates)
        return max(made, key=lambda value: value.size_bytes, default=Value(0))

    def _run_turn(self, turn: list[Product], ratio: float) -> None:
        """Resize the work from the turn's first product to its last, in all of its runs."""
        graph, draft, origins = self._graph, self.draft, self._mixture.origins
        nodes, start = graph.nodes, turn[0].at
        while start and (before := nodes[start - 1]).stage == "forward":
            is_weights = before.reads and before.reads[0] in origins
            if matmul_in(before) or (before.action.works and not is_weights):
                break
            start -= 1
        products = {nodes[product.at].forward_id: product for product in turn}
        results = set(nodes[turn[-1].at].writes)  # which stand for the tokens that come back
        for forward_id in {node.forward_id for node in nodes[start : turn[-1].at + 1]}:
            for at in self._runs[forward_id]:
                node, made = nodes[at], nodes[at].writes + nodes[at].updates
                if ratio and matmul_in(node) and (product := products.get(forward_id)):
                    # A matmul that reads no weight makes its gradient, and sums over the tokens.
                    sides = "kmn" if self._weights.keys().isdisjoint(node.reads) else "mnk"
                    weight = product.groups, self._weight_elements(product), sides
                    action = self._on_rows(node.action, ratio, self._group.gpus, *weight)
                elif ratio and not self._weights.keys().isdisjoint(made):
                    continue
                else:
                    action = self._resized(node.action, ratio)
                draft.nodes[at] = node.doing(action)
                self._done.add(at)
                self._unused.update(() if ratio else node.writes)
                for value in set(node.writes).difference(self._weights, results):
                    draft.values[value] = graph.values[value].scaled(ratio)

    def _weight_elements(self, product: Product) -> int:
        """Those of one expert's matrix, which is the right factor unless the tokens are."""
        shape = matmul_in(self._graph.nodes[product.at])
        assert shape is not None
        tokens = self._graph.values[product.source].elements / shape.batch
        is_right = tokens == shape.k * shape.n != shape.m * shape.k
        return shape.k * (shape.m if is_right else shape.n)

    def divide_weights(self) -> None:
        """Any other kernel on the weights, such as the optimizer's, shrinks with them."""
        graph, draft, gpus = self._graph, self.draft, self._group.gpus
        old, new = graph.values, draft.values
        for value, parameter in self._weights.items():
            member = self._members[parameter]
            share = 1 / gpus if member is None else float(member % gpus == 0)
            shape = graph.parameters[parameter].shape
            if member is None and len(shape) == 3 and old[value].elements == math.prod(shape[1:]):
                share = float(value not in self._unused)  # a copy of one expert's slice
            new[value] = old[value].scaled(share)._replace(expert_gpus=gpus)
        touched = set(self._weights)
        for at, node in enumerate(graph.nodes):
            used = node.reads + node.writes
            if at in self._done or touched.isdisjoint(used):
                continue
            is_update = node.stage not in ("forward", "rerun", "backward")
            counted = node.reads if is_update else used
            ratio = sum(new[v].size_bytes for v in counted) / (
                sum(old[v].size_bytes for v in counted) or 1
            )
            if node.action.works and (ratio or not accumulates(node)):
                draft.nodes[at] = node.doing(self._resized(node.action, round(ratio, 6)))
            if is_update:  # its temporaries are as large as the tensors that it read
                sizes = {old[v].elements: v for v in node.reads if v in touched}
                for made in (v for v in node.writes if v not in touched):
                    if (like := sizes.get(old[made].elements)) and old[made].elements > 1:
                        share = new[like].size_bytes / old[like].size_bytes
                        new[made] = old[made].scaled(share)._replace(expert_gpus=gpus)
                        touched.add(made)


def _sum(values: list[Value]) -> Value:
    return Value(sum(value.size_bytes for value in values), values[0].dtype)


def _resized(action: Action, ratio: float) -> Action:
    return resized_action(action, ratio) if ratio else NOTHING


def _on_rows(
    action: Action, ratio: float, gpus: int, groups: int, weight_elements: int, sides: str
) -> Action:
    """An expert's matmul on `ratio` times the tokens. The weight lacks their side."""

    def changed(work: Work) -> Work:
        if not isinstance(shape := work.shape, Matmul) or not groups:
            return resized(work, ratio)
        others = {"m": shape.k * shape.n, "k": shape.m * shape.n, "n": shape.m * shape.k}
        side = min(sides, key=lambda side: abs(others[side] - weight_elements))
        if groups == 1:
            return resized(work, ratio, side)
        return resized(resized(work, 1 / gpus), ratio * gpus, side)

    return replace(action, works=tuple(map(changed, action.works)))
