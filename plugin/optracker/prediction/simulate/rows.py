"""Gives each kernel of a step to the row under which it is listed.

A recorded operation keeps its own kernels. Work that a pass adds beside it, and its rerun under
checkpointing, are rows of their own, at the place where they run.
"""

from collections import defaultdict
from dataclasses import fields
from operator import attrgetter
from typing import NamedTuple

from optracker.prediction.graph import Added
from optracker.prediction.graph.unfold import unfolded
from optracker.prediction.operations import AddedOperation
from optracker.prediction.simulate.modelled import KernelTime, TimedStep
from optracker.trace import Call, Operation
from optracker.trace.listing import does_no_work

_fields_of = attrgetter(*(each.name for each in fields(Operation) if each.init))


class Row(NamedTuple):
    """`position` is the recorded operation's. `is_own` tells it from the work beside it."""

    position: int
    op: Operation
    timed: KernelTime
    is_own: bool


class _Key(NamedTuple):
    op: int
    added: Added | None
    is_rerun: bool


def modelled_rows(step: TimedStep) -> list[Row]:
    graph, operations = step.graph, step.step.operations
    places: dict[_Key, list[int]] = defaultdict(list)
    following: dict[int, list[_Key]] = defaultdict(list)  # by the recorded operation before them
    keys = [
        (node.action.added, node.stage != "forward" and operations[node.op].phase == "forward")
        for node in graph.nodes
    ]
    latest = -1
    nodes, copies, _ = unfolded(graph)
    for place, (at, copy) in enumerate(zip(nodes, copies, strict=True)):
        position, (added, is_rerun) = graph.nodes[at].op, keys[at]
        if fold := graph.standing.get(position):  # its blocks run again in reverse order
            position = fold.twins[position][~copy if is_rerun else copy]
        key = _Key(position, added, is_rerun)
        if not (added or is_rerun):
            latest = position
        elif key not in places:
            following[latest].append(key)
        places[key].append(place)

    rows = []
    for at in range(-1, len(operations)):
        if at >= 0:
            timed = step.time_at(places.get(_Key(at, None, False), ()))
            rows.append(Row(at, _with_its_work(operations[at], timed), timed, True))
        for key in following.get(at, ()):
            if (timed := step.time_at(places[key])).task.device_ms:
                rows.append(Row(key.op, added_beside(operations[key.op], *key[1:]), timed, False))
    return rows


def added_beside(op: Operation, added: Added | None, is_rerun: bool = False) -> AddedOperation:
    """The made-up operation of some added work, or with None a copy of `op` itself."""
    made = AddedOperation(*_fields_of(op))
    made.run_time_ms, made.kernels, made.missing_kernels, made.metrics = None, (), 0, {}
    if is_rerun:
        made.phase, made.recomputed = "backward", True
    if added is not None:
        made.call, made.name, made.forward = Call(added.name), added.name, None
        if added.owner is not None:
            made.owner, made.module, made.recomputed = added.owner, None, False
        if not added.has_line:
            made.source = made.caller = None
    return made


def _with_its_work(op: Operation, timed: KernelTime) -> Operation:
    """No listing shows a view. One to which a what-if gives work has become a copy."""
    if op.kernels or not (timed.task.device_ms and does_no_work(op.call)):
        return op
    made = added_beside(op, None)
    made.call = op.call._replace(children=(Call("aten::copy_"),))
    return made
