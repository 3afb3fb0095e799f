"""What happens when code asks for a value that was never computed."""

import ast
import linecache
import operator
import sys
from collections import Counter
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NoReturn

from optracker.capture.live.lines import users_frames
from optracker.errors import OpTrackerError

# Code branches on indices and masks, ones among them, far more than on other floats.
MOST_KNOWN_FLOATS = 2**16
MOST_KNOWN_ELEMENTS = 2**22

running_modes: list[Any] = []

# They ask if a weight must be drawn again, or a metric's input holds NaNs or probabilities.
_TOLD_NO = ("torch.nn.init", "torchmetrics.")
_TOLD_YES = ("torch.distributions.",)  # it asks if its arguments are valid
_PASSING_ON = ("optracker.", "torch._tensor", "torch.functional", "torch._jit_internal")
_REPORTING = {"print", "write", "log", "debug", "info", "warn", "warning", "error", "item"}
_MOST_REPEATS = 10_000  # beyond them, a loop is waiting for another answer


def value_needed(what: str) -> NoReturn:
    raise OpTrackerError(
        f"{users_line()}: {what} needs the values of the batch or the weights, and a dry run "
        'computes none. Track a real step instead, with "optracker run" or OpTrackerCallback: a '
        "small batch on a CPU will do, and the batch_size setting predicts the large one."
    )


def refuse_sparse() -> NoReturn:
    value_needed("a sparse tensor")


def users_line() -> str:
    """The innermost line of the user's own code, and the library's line that it led to."""
    lines = [f"{frame.f_code.co_filename}:{frame.f_lineno}" for frame in users_frames()]
    own = next((line for line in lines if "-packages" not in line), None)
    if own is None or own == lines[0]:
        return lines[0] if lines else "The model"
    return f"{own} (through {lines[0].rpartition('-packages')[2][1:]})"


def calling_frame() -> FrameType:
    """The code that called an operator, or a tensor's method."""
    frame = sys._getframe()
    while frame.f_back is not None and _module_of(frame).startswith(_PASSING_ON):
        frame = frame.f_back
    return frame


def caller() -> str:
    return _module_of(calling_frame())


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Assumptions:
    """The lines that went on without the value that they asked for."""

    def __init__(self) -> None:
        self._lines: Counter[str] = Counter()

    def decide(self, guess: bool, is_finiteness_check: bool) -> bool:
        frame = calling_frame()
        if _module_of(frame).startswith((*_TOLD_NO, *_TOLD_YES)):
            return _module_of(frame).startswith(_TOLD_YES)
        file = frame.f_code.co_filename
        if not is_finiteness_check and frame.f_lineno in _lines_that_choose(file):
            value_needed("choosing what to compute")
        if not (is_finiteness_check and "-packages" in file):
            self.add()
        return guess

    def add(self) -> None:
        line = users_line()
        self._lines[line] += 1
        if self._lines[line] > _MOST_REPEATS:
            value_needed("ending this loop")

    def notes(self) -> list[str]:
        if not self._lines:
            return []
        lines = ", ".join(self._lines)
        return [f"A dry run has no values, so these lines were told of a finite 1: {lines}."]


@cache
def _lines_that_choose(file: str) -> frozenset[int]:
    """The conditions of loops, and of branches that compute either way. No guess is safe there."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return frozenset()
    return frozenset(
        line
        for node in ast.walk(tree)
        if isinstance(node, ast.While)
        or (
            isinstance(node, ast.If | ast.IfExp) and _computes(node.body) and _computes(node.orelse)
        )
        for line in range(node.test.lineno, (node.test.end_lineno or 0) + 1)
    )


def _computes(arm: ast.expr | list[ast.stmt]) -> bool:
    nodes = [node for part in (arm if isinstance(arm, list) else [arm]) for node in ast.walk(part)]
    called = (ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call))
    gives_up = any(isinstance(node, ast.Raise) for node in nodes)
    return not gives_up and any(name.rpartition(".")[2] not in _REPORTING for name in called)


def _comparison(compare: Callable[[float, Any], bool]) -> Any:
    def decide(self: "UnknownNumber", other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        guess = compare(float.__float__(self), float.__float__(float(other)))
        if not running_modes:
            value_needed("deciding by the result of .item()")
        return running_modes[-1].assumptions.decide(guess, self.is_finiteness_check)

    return decide


class UnknownNumber(float):
    """What `.item()` gives: it can be logged, printed and added up. A condition gets a guess."""

    is_finiteness_check: bool

    def __new__(cls, guess: float = 1.0, is_finiteness_check: bool = False) -> "UnknownNumber":
        number = super().__new__(cls, guess)
        number.is_finiteness_check = is_finiteness_check
        return number

    def _same(self, *_: Any) -> Any:
        return self

    def _combined(self, other: Any) -> Any:
        return self if isinstance(other, int | float) else NotImplemented

    def _counts(self, *_: Any) -> Any:
        value_needed("counting by the result of .item()")

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __repr__(self) -> str:
        return "?"

    def __format__(self, _spec: str) -> str:
        return "?"

    __abs__ = __neg__ = __pos__ = __round__ = _same
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _combined
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = _combined
    __mod__ = __rmod__ = __pow__ = __rpow__ = _combined  # type: ignore[assignment]
    __lt__, __le__, __eq__ = map(_comparison, (operator.lt, operator.le, operator.eq))
    __gt__, __ge__, __ne__ = map(_comparison, (operator.gt, operator.ge, operator.ne))
    __int__ = __index__ = __trunc__ = __floor__ = __ceil__ = _counts
    __hash__ = float.__hash__
