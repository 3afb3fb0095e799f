"""Read the script's statements: which store a tensor, and which could let it go again.

Whether memory grows is measured. The script only names the holder, and says what a run that has
not got there yet, or that has no GPU, cannot show.
"""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from optracker.capture.live.lines import Line
from optracker.trace.growth import Release

_APPENDS = ("append", "appendleft", "extend", "insert", "add", "put")
_REMOVES = ("clear", "pop", "popleft", "popitem", "remove", "reset", "get", "detach_")
_TO_HOST = re.compile(r"\.cpu\(\)|\.numpy\(|'cpu'")
_TO_GPU = re.compile(r"cuda|device\b(?!=|\()")
_NUMBER = re.compile(r".*\.(item|tolist)\(\)[^()]*|(float|int|len|str)\(.*|[\d.]+|'.*'")
_ALIAS = re.compile(r"(\w+)(\.\w+|\[[^]]*\]|\.(detach|cpu|numpy|view|flatten|squeeze)\([^)]*\))*")
_RUNS_ONCE = re.compile(r"__\w*init__|setup|configure_\w+|on_(fit|train)_(start|end)|teardown")
_EACH_EPOCH = re.compile(r"epoch|valid|eval", re.IGNORECASE)
_FUNCTIONS, _LOOPS = (ast.FunctionDef, ast.AsyncFunctionDef), (ast.For, ast.While)


class Store(NamedTuple):
    """A statement that ran in a step, and adds to something.

    Attributes:
        kind: `x.append(y)`, `x[key] = y`, or `x += y` and `x = f(x, y)`.
        variables: Those whose own memory it stores, and not a result computed from them.
        on_host: Whether the script moves what it stores to the host. None if only a part of it.
        time_ns: When it last ran.
    """

    file: str
    node: ast.stmt
    target: ast.expr
    kind: Literal["append", "item", "fold"]
    variables: set[str]
    on_host: bool | None
    time_ns: int

    @property
    def source(self) -> str:
        return f"{self.file}:{self.node.lineno}"

    @property
    def text(self) -> str:
        return ast.unparse(self.node)

    @property
    def holder(self) -> str:
        return ast.unparse(self.target)

    @property
    def names(self) -> set[str]:
        """Those by which the heap may know the holder."""
        return {_name(self.target), ast.unparse(getattr(self.target, "slice", self.target))[1:-1]}

    def holds(self, source: str | None) -> bool:
        """Whether a line is one of the statement's."""
        file, _, number = (source or "").rpartition(":")
        return file == self.file and self.node.lineno <= int(number) <= (self.node.end_lineno or 0)


def stores_in(lines: Mapping[Line, int]) -> list[Store]:
    """`lines` are those that a step ran, in order, each with its last time."""
    ran = {
        (line[0], node): time_ns
        for line, time_ns in lines.items()
        if line and (node := _statements(line[0]).get(line[1]))
    }
    on_host: set[str] = set()  # the variables that hold a copy on the host
    found = []
    for (file, node), time_ns in sorted(ran.items(), key=lambda item: item[1]):
        if stored := _stored(node):
            target, kind, value = stored
            parts = [text for text in _leaves(value) if not _NUMBER.fullmatch(text)]
            if moved := {_is_on_host(text, on_host) for text in parts}:
                where = moved.pop() if len(moved) == 1 else None
                variables = {alias[1] for text in parts if (alias := _ALIAS.fullmatch(text))}
                found.append(Store(file, node, target, kind, variables, where, time_ns))
        if isinstance(node, ast.Assign):
            names = {text for target in node.targets for text in _leaves(target)}
            is_moved = _is_on_host(ast.unparse(node.value), on_host)
            on_host = on_host | names if is_moved else on_host - names
    return found


def variables_set_at(source: str | None) -> set[str]:
    file, _, number = (source or ":0").rpartition(":")
    names = (node for node in ast.walk(_tree(file)) if isinstance(node, ast.Name))
    return {n.id for n in names if n.lineno == int(number) and isinstance(n.ctx, ast.Store)}


def release_of(store: Store, files: Iterable[str]) -> Release:
    """What the statements of the step's own files could do to the holder."""
    name, reasons = _name(store.target), set[str]()
    is_attribute = "." in store.holder
    for file in {store.file, *(filter(is_own, files) if is_attribute else ())}:
        for node, outer in _walk(_tree(file)):
            if node is not store.node and (reason := _reason(node, outer, name, file)):
                reasons.add(reason)
    if reasons:
        return "epoch" if all(map(_EACH_EPOCH.search, reasons)) else "unknown"
    text = store.text
    may_overwrite = store.kind == "item" and not re.search(r"\[[^]%]*step[^]%]*\] =", text)
    return "unknown" if may_overwrite or re.search(r"[\[ ]-[\w.]+:", text) else "never"


def is_own(file: str) -> bool:
    return "site-packages" not in file and "dist-packages" not in file


def _reason(node: ast.AST, outer: tuple[ast.AST, ...], name: str, file: str) -> str | None:
    """If the node may empty or bound `name`: the loop or the function that says how often."""
    function = next((each.name for each in outer if isinstance(each, _FUNCTIONS)), "")
    loop = next((each for each in outer if isinstance(each, _LOOPS)), None)
    when = ast.unparse(loop).partition("\n")[0] if loop else function
    if isinstance(node, ast.Compare):
        return "a limit" if re.search(rf"len\([\w.]*\b{name}\)", ast.unparse(node)) else None
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        removes = node.func.attr in _REMOVES and _name(node.func.value) == name
        return when if removes and not _RUNS_ONCE.fullmatch(function) else None
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.Delete):
        return None
    targets = [node.target] if isinstance(node, ast.AnnAssign) else node.targets
    bound = [each for target in targets for each in getattr(target, "elts", [target])]
    if not (own := [each for each in bound if _name(each) == name]):
        return None
    if "maxlen" in ast.unparse(node):
        return "a limit"
    if _RUNS_ONCE.fullmatch(function):
        return None
    if loop or not isinstance(own[0], ast.Name):
        return when
    # A local variable goes when its function returns, which matters if that is called again.
    calls = (
        ast.unparse(each).partition("\n")[0]
        for call, around in _walk(_tree(file))
        if isinstance(call, ast.Call) and _name(call.func) == function
        for each in around
        if isinstance(each, _LOOPS)
    )
    return function if _EACH_EPOCH.search(function) else next(calls, None)


def _stored(node: ast.stmt) -> tuple[ast.expr, Literal["append", "item", "fold"], ast.expr] | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(target, method), [*_, value])) if method in _APPENDS:
            return target, "append", value
        case ast.AugAssign(target, ast.Add(), value):
            return target, "append" if isinstance(value, ast.List) else "fold", value
        case ast.Assign([ast.Subscript(target)], value):
            return target, "item", value
        case ast.Assign([target], value):
            text = ast.unparse(target)
            if any(ast.unparse(each) == text for each in ast.walk(value)):
                return target, "fold", value
    return None


def _leaves(value: ast.expr) -> Iterator[str]:
    parts = value.values if isinstance(value, ast.Dict) else getattr(value, "elts", None)
    for part in parts or ():
        yield from _leaves(part)
    if parts is None:
        yield ast.unparse(value)


def _is_on_host(text: str, variables: set[str]) -> bool:
    is_derived = not variables.isdisjoint(re.findall(r"(?<![\w.])\w+", text))
    return bool(_TO_HOST.search(text) or (is_derived and not _TO_GPU.search(text)))


def _name(node: ast.AST) -> str:
    """The last identifier of `a.b[c]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _walk(
    node: ast.AST, outer: tuple[ast.AST, ...] = ()
) -> Iterator[tuple[ast.AST, tuple[ast.AST, ...]]]:
    """Each node, with the loops around it and then its function, from the inside out."""
    yield node, outer
    if isinstance(node, _FUNCTIONS + _LOOPS):
        outer = (node,) if isinstance(node, _FUNCTIONS) else (node, *outer)
    for child in ast.iter_child_nodes(node):
        yield from _walk(child, outer)


def _tree(file: str) -> ast.Module:
    return _parsed("".join(linecache.getlines(file)))[0]


def _statements(file: str) -> dict[int, ast.stmt]:
    return _parsed("".join(linecache.getlines(file)))[1]


@lru_cache(maxsize=32)
def _parsed(text: str) -> tuple[ast.Module, dict[int, ast.stmt]]:
    """The tree, and the simple statement on each line."""
    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # the file has been edited since it was imported
        tree = ast.Module([], [])
    simple = [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and not hasattr(n, "body")]
    simple = sorted(simple, key=lambda n: _stored(n) is not None)  # A line may hold several.
    return tree, {at: n for n in simple for at in range(n.lineno, (n.end_lineno or 0) + 1)}
