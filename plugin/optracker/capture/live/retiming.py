"""Give a step other times: without its pauses, or those of a later run of the same calls."""

import marshal
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from optracker.trace import Kernel, Step

_REMEMBERED = 4  # kinds of step: a GAN's two, or one that also logs


def without_pauses(step: Step, pauses_us: Sequence[tuple[float, float]]) -> Step:
    def cut(time_us: float) -> float:
        return time_us - sum(min(time_us, end) - min(time_us, start) for start, end in pauses_us)

    return _retimed(step, step.index, cut)


class Outline(NamedTuple):
    """What was called, as a hash, and all the moments at which something happened."""

    digest: int
    times_us: list[float]

    @classmethod
    def of(cls, events: Sequence[Any], moments_ns: list[int], context: object) -> "Outline":
        """`events` are the profiler's flat ones. `moments_ns` begins with the step's zero."""
        # Frees follow from the rest, but for those of older blocks, which are reported by chance.
        sizes = [event.nbytes() for event in events]
        calls = [event for event, size in zip(events, sizes, strict=True) if not size]
        taken = [event for event, size in zip(events, sizes, strict=True) if size > 0]
        course: Any = (
            [event.name() for event in calls],
            [event.shapes() for event in calls],
            [size for size in sizes if size > 0],
            len(moments_ns),
            context,
        )
        starts_ns = [event.start_ns() for event in calls + taken]
        ends_ns = [ns + event.duration_ns() for ns, event in zip(starts_ns, calls, strict=False)]
        zero_ns = moments_ns[0]
        times_us = [(ns - zero_ns) / 1e3 for ns in sorted(starts_ns + ends_ns + moments_ns)]
        # Version 2 writes equal values alike, whether or not they are the same object.
        return cls(hash(marshal.dumps(course, 2)), times_us)


class BuiltSteps:
    """Steps that were built, so that one with the same calls needs only its times."""

    def __init__(self) -> None:
        self._built: dict[int, tuple[list[float], Step]] = {}

    def remember(self, outline: Outline, step: Step) -> None:
        self._built[outline.digest] = outline.times_us, step
        if len(self._built) > _REMEMBERED:
            del self._built[next(iter(self._built))]

    def find(self, outline: Outline, index: int) -> Step | None:
        if outline.digest not in self._built:
            return None
        times_us, built = self._built[outline.digest]
        step = _retimed(built, index, _Warp(times_us, outline.times_us).__getitem__)
        for op in step.operations:
            op.run_time_ms = (op.end_us - op.start_us) / 1e3
        return step


class _Warp(dict[float, float]):
    """The n-th moment of one run becomes the n-th of the other."""

    def __init__(self, old_us: list[float], new_us: list[float]) -> None:
        super().__init__(zip(old_us, new_us, strict=True))
        self._old_us, self._new_us = old_us, new_us

    def __missing__(self, time_us: float) -> float:
        after = bisect_left(self._old_us, time_us)
        neighbours = self._new_us[max(after - 1, 0) : after + 1]
        return sum(neighbours) / len(neighbours)


def _retimed(step: Step, index: int, move: Callable[[float], float]) -> Step:
    def move_if_known(time_us: float | None) -> float | None:
        return None if time_us is None else move(time_us)

    def move_kernels(kernels: Iterable[Kernel]) -> tuple[Kernel, ...]:
        return tuple(
            k._replace(start_us=move(k.start_us), launch_us=move_if_known(k.launch_us))
            for k in kernels
        )

    operations = [
        replace(
            op,
            step=index,
            start_us=move(op.start_us),
            end_us=move(op.end_us),
            child_spans_us=tuple(map(move, op.child_spans_us)),
            kernels=op.kernels and move_kernels(op.kernels),
        )
        for op in step.operations
    ]
    storages = [
        s._replace(allocated_us=move_if_known(s.allocated_us), freed_us=move_if_known(s.freed_us))
        for s in step.storages
    ]
    duration_ms = step.duration_ms
    return Step(
        index,
        tuple(operations),
        tuple(storages),
        None if duration_ms is None else move(round(duration_ms * 1e6) / 1e3) / 1e3,
        tuple(r._replace(start_us=move(r.start_us), end_us=move(r.end_us)) for r in step.ranges),
        tuple(w._replace(start_us=move(w.start_us), end_us=move(w.end_us)) for w in step.waits),
        move_kernels(step.orphan_kernels),
    )
