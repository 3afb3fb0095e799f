"""Names the values that are alive at a graph's peak: their modules, lines, shapes and operators."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from optracker.prediction.graph import Graph, Node
from optracker.prediction.graph.blocks import block_finder
from optracker.prediction.memory import HeldTensor, Holder
from optracker.trace import tensors_in

_OF_A_WEIGHT = ("parameter", "gradient", "optimizer_state")


class Alive(NamedTuple):
    """So many copies of a value, which the node `maker` wrote, or None if no node did.

    A value that passes from one folded block to the next is made under one number and freed under
    another, so one of the two has fewer than no copies.
    """

    number: int
    maker: Node | None
    copies: int


def role_of(role: str) -> str:
    return role.removeprefix("unreduced_")


def holders_of(graph: Graph, alive: Iterable[Alive]) -> list[Holder]:
    names = _Names(graph)
    modules: dict[tuple[Hashable, HeldTensor], list[str | None]] = defaultdict(list)
    for each in sorted(alive, key=lambda each: each.copies < 0):
        role, module, source, tensor = names.describe(each)
        own = modules[(role, names.family(module), source), tensor]
        own += names.twins(module, each)
        missing = -each.copies
        for key, others in [((None, tensor), own), *modules.items()] if missing > 0 else ():
            if key[1].size_bytes == tensor.size_bytes:
                taken = others[:missing]
                del others[:missing]
                missing -= len(taken)
    members: dict[Hashable, list[tuple[HeldTensor, list[str | None]]]] = defaultdict(list)
    for (key_of_holder, tensor), paths in modules.items():
        if paths:
            members[key_of_holder].append((tensor._replace(count=len(paths)), paths))
    return [_holder(role, source, found) for (role, _, source), found in members.items()]  # type: ignore[misc, has-type]


def _holder(
    role: str, source: str | None, found: list[tuple[HeldTensor, list[str | None]]]
) -> Holder:
    sizes = Counter[str]()
    for tensor, paths in found:
        for path in paths:
            if path is not None:
                sizes[path] += tensor.size_bytes
    tensors = sorted((tensor for tensor, _ in found), key=lambda t: -t.size_bytes * t.count)
    size_bytes = sum(tensor.size_bytes * tensor.count for tensor in tensors)
    module = one_name(sizes) if sizes else None
    return Holder(size_bytes, role, module, source, tuple(tensors), tuple(sizes.items()))


def one_name(paths: Iterable[str]) -> str:
    """Such as "blocks.[0-11].mlp", for paths that differ only in their numbers."""

    def joined(names: tuple[str, ...]) -> str:
        if len(set(names)) == 1:
            return names[0]
        first, *others = numbers = sorted(set(map(int, names)))
        if others[-1] - first == len(others):
            return f"[{first}-{others[-1]}]"
        listed = ",".join(map(str, numbers))
        return f"[{listed}]" if len(others) < 4 else f"[{first},{others[0]}..{others[-1]}]"

    return ".".join(map(joined, zip(*(path.split(".") for path in paths), strict=True)))


class _Names:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._block_of = graph, block_finder(graph.parameters)
        self._shapes: dict[int, tuple[int, ...]] = {}
        self._users: dict[int, Node] = {}
        self._weight_users: dict[int | None, Node] = {}
        for node in graph.nodes:
            for number, spec in zip(node.reads, tensors_in(node.action.call.inputs), strict=False):
                self._users.setdefault(number, node)
                self._weight_users.setdefault(graph.values[number].parameter, node)
                if spec.numel == graph.values[number].elements:
                    self._shapes.setdefault(number, spec.shape)
        self._weights: dict[str, list[tuple[int, ...]]] = defaultdict(list)
        for parameter in graph.parameters:
            for path in _numbered(parameter.module):
                self._weights[path].append(parameter.shape)
        self._rows: dict[str, list[str]] = {}
        for fold in graph.folds:
            for ops in fold.twins.values():
                if (block := self._block_of(graph.operations[ops[0]].module)) is not None:
                    row, dot, number_in_row = block.rpartition(".")
                    numbers = range(int(number_in_row), int(number_in_row) + fold.copies)
                    self._rows[block] = [f"{row}{dot}{each}" for each in numbers]
                    break

    def describe(self, alive: Alive) -> tuple[str, str | None, str | None, HeldTensor]:
        graph, (number, maker, _) = self._graph, alive
        value = graph.values[number]
        role, shape = role_of(value.role), self._shapes.get(number)
        node = maker or self._users.get(number)
        module = graph.module_of(node) if node else None
        if value.parameter is not None:
            parameter = graph.parameters[value.parameter]
            if math.prod(parameter.shape) == value.elements:
                shape = parameter.shape
            if role in _OF_A_WEIGHT:
                node, module = self._weight_users.get(value.parameter), parameter.module
        operator = maker and (maker.action.call.name or graph.operations[maker.op].name)
        tensor = HeldTensor(int(value.size_bytes), value.dtype, shape, operator or None, 1)
        op = graph.operations[node.op] if node else None
        return role, module, (op.caller or op.source) if op else None, tensor

    def family(self, module: str | None) -> Hashable:
        """Equal for modules whose names differ only in the numbers of blocks with equal weights."""
        if module is None:
            return None
        starred = tuple("*" if name.isdecimal() else name for name in module.split("."))
        return starred, *(tuple(self._weights[path]) for path in _numbered(module))

    def twins(self, module: str | None, alive: Alive) -> list[str | None]:
        """The module of each copy. Backward reaches the last blocks first."""
        block = self._block_of(module)
        if module is None or block not in self._rows:
            return [module] * alive.copies
        row = self._rows[block]
        if alive.maker and alive.maker.stage in ("backward", "rerun"):
            row = row[::-1]
        return [row[n % len(row)] + module[len(block) :] for n in range(alive.copies)]


def _numbered(module: str) -> Iterator[str]:
    names = module.split(".")
    return (".".join(names[: at + 1]) for at, name in enumerate(names) if name.isdecimal())
