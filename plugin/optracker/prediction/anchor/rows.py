"""Divides each measured operation's time on the target among the rows that list it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from optracker.prediction.anchor.roles import COLLECTIVES, Role
from optracker.prediction.graph import Added
from optracker.prediction.operations import COMMUNICATION
from optracker.prediction.simulate.modelled import KernelTime, TimedStep
from optracker.prediction.simulate.replay import Task
from optracker.prediction.simulate.rows import Row, added_beside, modelled_rows
from optracker.trace import Kernel, Operation

_COLLECTIVE = Added("collective", COMMUNICATION, has_line=False)


def measured_rows(
    modelled: TimedStep,
    as_recorded: TimedStep,
    anchored: Sequence[KernelTime],
    roles: list[list[Role]],
    kernels_ms: Sequence[float],
) -> list[Row]:
    """Measured collectives take their own time, and added work its share by the model."""
    times_ms = iter(kernels_ms)
    sent_ms = [
        sum(
            ms
            for role, ms in zip(own, islice(times_ms, len(own)), strict=True)
            if role in COLLECTIVES
        )
        for own in roles
    ]
    left = [_without(timed, _lasting(ms)) for timed, ms in zip(anchored, sent_ms, strict=True)]
    rows = modelled_rows(modelled)
    for number, (at, op, timed, is_own) in enumerate(rows):
        if not is_own:
            scale = (anchored[at].task.device_ms - sent_ms[at]) / modelled.operations[
                at
            ].task.device_ms
            if not as_recorded.operations[at].task.device_ms:  # no rule explains what was measured
                scale = min(scale, 1.0)
            share = timed._replace(task=Task(0.0, max(scale, 0.0) * timed.task.device_ms))
            rows[number], left[at] = Row(at, op, share, False), _without(left[at], share)

    listed = []
    for row in rows:
        at, op, _, is_own = row
        if not is_own:
            listed.append(row)
        elif sent := [
            k for k, role in zip(op.kernels, roles[at], strict=False) if role in COLLECTIVES
        ]:
            computing, collective = _parted(op, sent)
            timed = _lasting(sent_ms[at])._replace(launches=len(sent))
            listed.append(
                Row(
                    at,
                    computing,
                    _without(left[at], _lasting(0)._replace(launches=len(sent))),
                    True,
                )
            )
            listed.append(Row(at, collective, timed, False))
        else:
            listed.append(Row(at, op, left[at], True))
    return listed


def _parted(op: Operation, sent: list[Kernel]) -> tuple[Operation, Operation]:
    """An operation without the collectives that it happened to launch, and those as one."""
    collective = added_beside(op, _COLLECTIVE)
    collective.kernels = tuple(sent)
    collective.run_time_ms = sum(kernel.duration_us for kernel in sent) / 1e3
    kernels = tuple(kernel for kernel in op.kernels if kernel not in sent)
    own_ms = max((op.run_time_ms or 0.0) - collective.run_time_ms, 0.0)
    return replace(op, kernels=kernels, run_time_ms=own_ms), collective


def _lasting(device_ms: float) -> KernelTime:
    return KernelTime(Task(0.0, device_ms))


def _without(whole: KernelTime, part: KernelTime) -> KernelTime:
    if part == KernelTime():
        return whole
    rest = whole.plus(part, -1)
    is_gone = rest.task.device_ms <= 1e-9 * whole.task.device_ms
    return KernelTime() if is_gone else rest._replace(unmodelled_ms=max(rest.unmodelled_ms, 0.0))
