"""Folds repeated layers: "blocks.0" to "blocks.11" become "blocks.[0-11]"."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import groupby

from optracker.analysis.labels import PerCall, shapes
from optracker.trace import Trace

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})", re.DOTALL)


@dataclass(frozen=True, eq=False, slots=True)
class Layer:
    """One module, or the `copies` that do the same work."""

    path: str
    name: str
    parent: "Layer | None"
    kind: str
    copies: int


def fold_modules(trace: Trace) -> dict[str, Layer]:
    """The layer of each module that ran, and of those above it.

    Numbered siblings fold when they and all below them have the same class and ran the same
    forward operators on the same shapes.
    """
    work = _forward_work(trace)
    children = _children(work)
    forms: dict[Hashable, int] = {}
    form_of: dict[str, int] = {}
    for path in sorted(children, key=len, reverse=True):  # children before their parents
        below = tuple((_role(child, trace), form_of[child]) for child in children[path])
        form = (trace.modules.get(path), frozenset(work.get(path, ())), below)
        form_of[path] = forms.setdefault(form, len(forms))

    layers = {"": Layer("", "", None, trace.modules.get("", ""), 1)}
    made: dict[tuple[Layer, int], Layer] = {}  # the copies of a layer share their children
    for path in sorted(children, key=len):
        parent = layers[path]
        for position, (name, members) in enumerate(_alike(children[path], form_of)):
            folded = f"{parent.path}.{name}" if parent.path else name
            kind = trace.modules.get(members[0], "")
            layer = Layer(folded, name, parent, kind, parent.copies * len(members))
            layers.update(dict.fromkeys(members, made.setdefault((parent, position), layer)))
    return layers


def _forward_work(trace: Trace) -> dict[str, set[tuple[str, str]]]:
    shapes_of = PerCall(shapes)
    work: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for op in (op for step in trace.records for op in step.operations):
        if op.module is not None:
            own = work[op.module]
            if op.phase == "forward":
                own.add((op.call.name, shapes_of(op.call)))
    return work


def _name(path: str) -> str:
    return path.rpartition(".")[2]


def _role(path: str, trace: Trace) -> str:
    """A module's name in its parent. The profiler's names, such as "Linear_7", lose the count."""
    kind, _, number = _name(path).rpartition("_")
    return kind if number.isdigit() and kind == trace.modules.get(path) else _name(path)


def _children(paths: Iterable[str]) -> dict[str, list[str]]:
    children: dict[str, list[str]] = {"": []}
    for path in paths:
        missing = []
        while path not in children:
            missing.append(path)
            path = path.rpartition(".")[0]
        for child in reversed(missing):
            children[path].append(child)
            children[child] = []
            path = child
    return children


def _alike(siblings: list[str], form_of: dict[str, int]) -> list[tuple[str, list[str]]]:
    """Group the siblings that do the same work, and name each group."""
    families: dict[tuple[str, int], list[tuple[int, str]]] = defaultdict(list)
    alike = []
    for path in siblings:
        numbered = _NUMBERED.fullmatch(_name(path))
        if numbered:
            families[numbered[1], form_of[path]].append((int(numbered[2]), path))
        else:
            alike.append((_name(path), [path]))
    for (stem, _), members in families.items():
        numbers, paths = zip(*sorted(members), strict=True)
        name = _name(paths[0]) if len(paths) == 1 else f"{stem}[{_ranges(numbers)}]"
        alike.append((name, list(paths)))
    return alike


def _ranges(numbers: tuple[int, ...]) -> str:
    """Such as "0-3,7", or "0,2..30" for every second one."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    ]
    if len(runs) > 3 and numbers == tuple(
        range(numbers[0], numbers[-1] + 1, numbers[1] - numbers[0] or 1)
    ):
        return f"{numbers[0]},{numbers[1]}..{numbers[-1]}"
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
