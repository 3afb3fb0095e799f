"""Finding the layers of experts in a graph, by what they do.

Experts are slices of a 3-D weight, or equal sibling modules that each get rows of their own.
Unless they run as a grouped matmul, a router must have made its choice before them.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from string import digits
from typing import NamedTuple

from optracker.costs.work import Matmul
from optracker.prediction.graph import UNKNOWN, Graph, Node
from optracker.trace import Parameter
from optracker.trace.caching import computed_once

_CHOICES = {f"aten::{name}" for name in ("topk", "argmax", "max", "sort", "argsort", "multinomial")}
_PICKS = {
    f"aten::{name}" for name in ("index", "index_select", "gather", "masked_select", "embedding")
}


class Product(NamedTuple):
    """A forward matmul by the weights of experts.

    Attributes:
        source: The value of the tokens.
        parameters: Those of which its weight is made. An adapter that is merged in adds its own.
        member: The expert's place among its siblings, if it is a module.
        groups: How many experts it runs, or 0 if each token has a copy of its expert's weight.
    """

    at: int
    source: int
    parameters: frozenset[int]
    experts: int
    member: int | None
    groups: int


class Layer(NamedTuple):
    """One forward call of a layer of experts.

    Attributes:
        turns: Its products, for each round of a loop over the experts. Without a loop there is one.
        parameters: For each weight of the experts, its `member`.
    """

    experts: int
    turns: list[list[Product]]
    parameters: dict[int, int | None]

    @property
    def is_loop(self) -> bool:
        return self.turns[0][0].groups == 1


class Mixture(NamedTuple):
    """A graph's layers of experts.

    Attributes:
        origins: For each value that forward makes of weights alone, their parameters.
        picked: Those among them that hold a weight's slice for each token.
    """

    layers: list[Layer]
    origins: dict[int, frozenset[int]]
    picked: set[int]


@computed_once
def find_mixture(graph: Graph) -> Mixture:
    finder = _Finder(graph)
    layers = list(map(finder.layer, list(finder.rows_of_products())))
    return Mixture(layers, finder.origins, finder.picked)


def matmul_in(node: Node) -> Matmul | None:
    return next((work.shape for work in node.action.works if isinstance(work.shape, Matmul)), None)


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._members = graph, _members(graph.parameters)
        self.origins = {
            at: frozenset([value.parameter])
            for at, value in enumerate(graph.values)
            if value.parameter is not None
        }
        self.picked: set[int] = set()
        self._rows: set[int] = set()  # the tokens that were picked, and all that is made of them
        self._results: set[int] = set()  # what is made of the latest row of products
        self._others: set[int] = set()  # the parameters of other matmuls, such as the router's
        self._by_module: dict[str, list[int]] = defaultdict(list)
        for position, parameter in enumerate(graph.parameters):
            self._by_module[parameter.module].append(position)

    def rows_of_products(self) -> Iterator[list[Product]]:
        """The matmuls of one set of experts, between which no other matmul runs."""
        row: list[Product] = []
        has_chosen = False
        for at, node in enumerate(self._graph.nodes):
            if node.stage != "forward" or self._follow(node):
                continue
            has_chosen |= node.action.call.name in _CHOICES
            if not node.action.has_product:
                continue
            product = self._product(at, node, has_chosen)
            if row and not (product and self._continues(row, product)):
                if self._is_layer(row):
                    yield row
                    self._rows.clear()
                    has_chosen, product = False, self._product(at, node, False)
                row = []
                self._results.clear()
            if product:
                row.append(product)
                self._results.update(node.writes)
            if not product or product.member is not None:
                self._others.update(*(self.origins.get(value, ()) for value in node.reads))
        if row and self._is_layer(row):
            yield row

    def _continues(self, row: list[Product], product: Product) -> bool:
        """Experts run side by side. Siblings that feed each other are a model's layers."""
        last = row[-1]
        if last.member is None or product.member is None:
            return last[3:] == product[3:]
        parents = {self._members[min(each.parameters)][2] for each in (last, product)}
        is_apart = product.member == last.member or product.source not in self._results
        return len(parents) == 1 and is_apart

    @staticmethod
    def _is_layer(row: list[Product]) -> bool:
        return row[0].member is None or row[0].member != row[-1].member

    def _follow(self, node: Node) -> bool:
        """Note what the node's results are made of, and say whether that is weights alone."""
        is_pick = node.action.call.name in _PICKS
        reads = [value for value in node.reads[: 1 if is_pick else None] if value != UNKNOWN]
        is_lookup = node.action.call.name == "aten::embedding"
        if reads and not is_lookup and all(value in self.origins for value in reads):
            origin = frozenset[int]().union(*(self.origins[value] for value in reads))
            self.origins |= dict.fromkeys(node.writes + node.updates, origin)
            if is_pick or not self.picked.isdisjoint(reads):
                self.picked.update(node.writes)
            return True
        if (is_pick and not is_lookup) or not self._rows.isdisjoint(reads):
            self._rows.update(node.writes + node.updates)
        if not self._results.isdisjoint(reads):
            self._results.update(node.writes + node.updates)
        return False

    def _product(self, at: int, node: Node, has_chosen: bool) -> Product | None:
        shape = matmul_in(node)
        weights = [value for value in node.reads if value in self.origins]
        sources = [value for value in node.reads if value not in self.origins and value != UNKNOWN]
        if not (shape and weights and sources):
            return None
        own = frozenset[int]().union(*(self.origins[value] for value in weights))
        shapes = (self._graph.parameters[each].shape for each in own)
        stacked = max((each[0] for each in shapes if len(each) == 3), default=0)
        if "grouped_mm" in node.action.call.name and shape.batch > 1:
            return Product(at, sources[0], own, shape.batch, None, shape.batch)
        if has_chosen and stacked > 1:
            if not self.picked.isdisjoint(weights):
                return Product(at, sources[0], own, stacked, None, 0)
            if shape.batch == stacked or (shape.batch == 1 and sources[0] in self._rows):
                return Product(at, sources[0], own, stacked, None, shape.batch)
        if has_chosen and sources[0] in self._rows and min(own) in self._members:
            member, experts, _ = self._members[min(own)]
            return Product(at, sources[0], own, experts, member, 1)
        return None

    def layer(self, row: list[Product]) -> Layer:
        turns = [row[:1]]
        for product in row[1:]:
            if product.member is None:  # a loop comes back to a weight for its next slice
                is_next = any(product.parameters == each.parameters for each in turns[-1])
            else:
                is_next = product.member != turns[-1][0].member
            if is_next and product.groups == 1:
                turns.append([])
            turns[-1].append(product)
        experts, parameters = row[0].experts, self._graph.parameters
        own = set[int]().union(*(product.parameters for product in row))
        if row[0].member is not None:  # with those of the experts that got no tokens
            parents = {self._members[each][2] for each in own if each in self._members}
            found = {at: n for at, (n, _, parent) in self._members.items() if parent in parents}
            return Layer(experts, turns, {**found})
        for module in {parameters[each].module for each in own}:  # their biases and scales
            beside = (each for each in self._by_module[module] if each not in self._others)
            own.update(each for each in beside if parameters[each].shape[:1] == (experts,))
        return Layer(experts, turns, dict.fromkeys(own))


@lru_cache(maxsize=16)
def _members(parameters: tuple[Parameter, ...]) -> dict[int, tuple[int, int, str]]:
    """For each parameter of equal numbered siblings: its module's place, their count, their parent.

    The innermost such siblings count. The layers of an MLP are none: their numbers skip its
    activations.
    """
    rows: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, parameter in enumerate(parameters):
        names = parameter.module.split(".")
        for depth, name in enumerate(names):
            if name[-1:].isdigit():
                parent = ".".join([*names[:depth], name.rstrip(digits)])
                rows[parent][name].append(position)
    found: dict[int, tuple[int, int, str]] = {}
    for parent, siblings in rows.items():  # each comes after those that lie around it
        forms = {tuple(parameters[at].shape for at in each) for each in siblings.values()}
        numbers = [int(name[len(name.rstrip(digits)) :]) for name in siblings]
        if len(forms) == 1 and 0 < max(numbers) - min(numbers) == len(numbers) - 1:
            for place, positions in enumerate(siblings.values()):
                found |= dict.fromkeys(positions, (place, len(siblings), parent))
    return found
