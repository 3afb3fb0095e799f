"""Short texts for the parts of an operation."""

from collections.abc import Callable
from typing import Generic, TypeVar

from optracker.prediction.operations import outside_owner
from optracker.trace import Call, Operation, Trace, tensors_in
from optracker.trace.arguments import arguments_text, joined

T = TypeVar("T")


class PerCall(Generic[T]):
    """Remembers a function of a call. By identity: hashing a call would walk all that it holds."""

    def __init__(self, function: Callable[[Call], T]) -> None:
        self._function = function
        self._known: dict[int, tuple[Call, T]] = {}

    def __call__(self, call: Call) -> T:
        known = self._known.get(id(call))
        if known is None:
            known = self._known[id(call)] = (call, self._function(call))
        return known[1]


def arguments(call: Call) -> str:
    """A call's arguments as text: "float32[8, 16], None, [1, 1]". Long lists are cut."""
    return arguments_text(call.inputs)


def shapes(call: Call) -> str:
    """The tensors' shapes alone: "8x16, 4x16"."""
    tensors = tensors_in(call.inputs)
    return joined(["x".join(map(str, tensor.shape)) or "scalar" for tensor in tensors])


def short_source(source: str) -> str:
    """ "file.py:12" without its folders."""
    return source.replace("\\", "/").rpartition("/")[2]


def users_line(op: Operation) -> str | None:
    """The line at which the user would change this operation: their own, if one led there."""
    return op.caller or op.source


def module_label(module: str | None, phase: str) -> str:
    """A module's path, or a name in brackets for the model itself and for work outside it."""
    if module is None:
        return "(optimizer)" if phase == "optimizer" else "(no module)"
    return module or "(model)"


class Origins:
    """The forward operation of each autograd node, whose own name says little.

    Attention's fused backward, for one, is charged to whichever node of it runs first.
    """

    def __init__(self, trace: Trace) -> None:
        self._steps = {step.index: step.operations for step in trace.records}
        self._listed = set(map(id, trace.operations))

    def __call__(self, op: Operation) -> Operation:
        """`op` itself, unless it comes from a listed operation."""
        origin = op if op.forward is None else self._steps[op.step][op.forward]
        return origin if id(origin) in self._listed else op


def owner(op: Operation) -> str | None:
    """The module whose forward or backward this is. A GPU updates all parameters together."""
    return None if op.phase == "optimizer" or outside_owner(op) else op.module
