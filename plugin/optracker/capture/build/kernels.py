"""Giving each operation of a step the work that it put on the GPU.

A kernel is tied to its launch by the correlation id, and the launch to the operation that contains
it on its thread. The profiler's external ids would be shorter, but some versions get them wrong.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from optracker.trace import Call, Kernel, Operation, Range, Step, Wait
from optracker.trace.limits import MAX_INTEGER

OUTSIDE = "(outside any operator)"

_LAUNCHES_KERNEL = re.compile(r"Launch\w*Kernel|GraphLaunch")
_BLOCKING_COPY = re.compile(r"(cuda|hip)Memcpy(?!\w*Async)")
# A launch takes microseconds. One this slow, behind this many kernels, met a full queue.
_STALLED_LAUNCH_US = 50.0
_FULL_QUEUE = 400


class RuntimeCall(NamedTuple):
    """A call into CUDA or HIP. Times are on the profiler's clock."""

    name: str
    thread: int
    start_ns: int
    end_ns: int
    correlation: int


class DeviceEvent(NamedTuple):
    """A kernel, copy or memset, with the profiler's own record of its launch configuration."""

    name: str
    kind: Literal["kernel", "copy", "memset"]
    stream: int
    start_ns: int
    duration_ns: int
    correlation: int
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    registers: int | None = None
    shared_memory_bytes: int | None = None


class Activity(NamedTuple):
    """The runtime calls of one step, what they launched, and events that nothing in it launched."""

    calls: Sequence[RuntimeCall]
    events: Sequence[DeviceEvent]


def launch_configuration(details: Mapping[str, Any]) -> tuple[Any, ...]:
    """The last four fields of a `DeviceEvent`. ROCm leaves some out."""
    return (
        _counts(details.get("grid")),
        _counts(details.get("block")),
        _count(details.get("registers per thread")),
        _count(details.get("shared memory")),
    )


def attach_kernels(step: Step, activity: Activity, start_ns: int) -> Step:
    """`step` with its kernels, waits and device times. `start_ns` is its zero on the clock."""
    launched: dict[int, list[DeviceEvent]] = defaultdict(list)
    for event in activity.events:
        launched[event.correlation].append(event)
    operations = [replace(op, kernels=(), missing_kernels=0) for op in step.operations]
    owners = _Owners(operations, step)
    threads = {op.thread for op in operations} or {call.thread for call in activity.calls}
    waits = _Waits(threads, activity, start_ns)
    kernels: dict[int, list[Kernel]] = defaultdict(list)
    for call in _outermost_calls(activity.calls, launched):
        span_us = (call.start_ns - start_ns) / 1e3, (call.end_ns - start_ns) / 1e3
        found = [_kernel(e, start_ns, span_us[1]) for e in launched.pop(call.correlation, ())]
        waits.observe(call, span_us, found)
        if found or _LAUNCHES_KERNEL.search(call.name):
            position = owners.position(call.thread, *span_us)
            kernels[position] += found
            empty = sum(k.kind == "kernel" and k.duration_us == 0 for k in found)
            operations[position].missing_kernels += empty if found else 1
    for position, op in enumerate(operations):
        op.kernels = tuple(kernels.get(position, ()))
        op.run_time_ms = sum(kernel.duration_us for kernel in op.kernels) / 1e3
    orphans = [_kernel(event, start_ns, None) for events in launched.values() for event in events]
    step = replace(step, waits=tuple(waits.found), orphan_kernels=tuple(orphans))
    return _in_order(step, operations)


def _outermost_calls(
    calls: Iterable[RuntimeCall], launched: Mapping[int, Any]
) -> list[RuntimeCall]:
    """Sort the calls by time, and drop a driver call that only repeats its runtime call."""
    by_id: dict[int, RuntimeCall] = {}
    others = []
    for call in sorted(calls, key=attrgetter("start_ns")):
        if call.correlation not in launched or by_id.setdefault(call.correlation, call) is call:
            others.append(call)
    return others


def _kernel(event: DeviceEvent, start_ns: int, launch_us: float | None) -> Kernel:
    start_us = (event.start_ns - start_ns) / 1e3
    if event.start_ns <= 0:  # the profiler lost its times
        start_us, event = launch_us or 0.0, event._replace(duration_ns=0)
    duration_us = max(event.duration_ns, 0) / 1e3
    configuration = event.grid, event.block, event.registers, event.shared_memory_bytes
    return Kernel(
        event.name, event.kind, event.stream, start_us, duration_us, launch_us, *configuration
    )


class _Owners:
    """Finds the operation that made a launch, and adds one for a launch outside them all."""

    def __init__(self, operations: list[Operation], step: Step) -> None:
        self._operations, self._step = operations, step
        self._by_thread: dict[int, list[tuple[float, float, int]]] = defaultdict(list)
        for position, op in enumerate(operations):
            self._by_thread[op.thread].append((op.start_us, op.end_us, position))
        for spans in self._by_thread.values():
            spans.sort()
        self._ranges = sorted(step.ranges, key=lambda r: (-r.start_us, r.end_us))
        self._open: dict[int, list[Range]] = defaultdict(list)

    def position(self, thread: int, start_us: float, end_us: float) -> int:
        """Launches must come in order of time."""
        spans = self._by_thread[thread]
        middle_us = (start_us + end_us) / 2  # the ends of whole-microsecond spans often touch
        index = bisect_right(spans, (middle_us, float("inf"), 0)) - 1
        if index >= 0 and spans[index][1] >= middle_us:
            return spans[index][2]
        enclosing = self._enclosing_range(thread, middle_us)
        before = self._operations[spans[index][2]] if index >= 0 else None
        self._operations.append(
            Operation(
                Call(enclosing or OUTSIDE),
                self._step.index,
                before.phase if before else "other",
                thread=thread,
                start_us=start_us,
                end_us=end_us,
                user_range=enclosing,
            )
        )
        return len(self._operations) - 1

    def _enclosing_range(self, thread: int, time_us: float) -> str | None:
        while self._ranges and self._ranges[-1].start_us <= time_us:
            begun = self._ranges.pop()
            self._open[begun.thread].append(begun)
        stack = self._open[thread]
        while stack and stack[-1].end_us < time_us:
            stack.pop()
        return stack[-1].name if stack else None


class _Waits:
    """Collects the runtime calls in which a thread that runs operators stood still for the GPU."""

    def __init__(self, threads: set[int], activity: Activity, start_ns: int) -> None:
        self.found: list[Wait] = []
        self._threads = threads
        self._last_stream: dict[int, int] = {}
        self._ends_us = sorted(
            (e.start_ns + e.duration_ns - start_ns) / 1e3 for e in activity.events
        )
        launches = {call.correlation for call in activity.calls}
        self._launched = sum(event.correlation not in launches for event in activity.events)

    def observe(self, call: RuntimeCall, span_us: tuple[float, float], found: list[Kernel]) -> None:
        if found:
            self._last_stream[call.thread] = found[-1].stream
        blocks = "Synchronize" in call.name or (found and self._blocks(call, span_us, found[-1]))
        if blocks and call.thread in self._threads:
            # The call does not name its stream; it is the one that this thread last used.
            on_stream = found or "Stream" in call.name
            self.found.append(
                Wait(*span_us, self._last_stream.get(call.thread) if on_stream else None)
            )
        self._launched += len(found)

    def _blocks(self, call: RuntimeCall, span_us: tuple[float, float], kernel: Kernel) -> bool:
        if kernel.kind == "copy" and (_BLOCKING_COPY.match(call.name) or "Pageable" in kernel.name):
            return True
        queued = self._launched - bisect_left(self._ends_us, span_us[0])
        return span_us[1] - span_us[0] > _STALLED_LAUNCH_US and queued >= _FULL_QUEUE


def _in_order(step: Step, operations: list[Operation]) -> Step:
    """Move the added operations to their places in time, and renumber what refers to the rest."""
    count = len(step.operations)
    if len(operations) == count:
        return replace(step, operations=tuple(operations))
    starts_us = [op.start_us for op in step.operations]
    places = [
        *range(count),
        *(bisect_right(starts_us, op.start_us) - 0.5 for op in operations[count:]),
    ]
    order = sorted(range(len(operations)), key=places.__getitem__)
    moved: dict[int | None, int] = {old: new for new, old in enumerate(order)}
    for op in operations:
        op.forward = moved.get(op.forward)
    return replace(
        step,
        operations=tuple(operations[position] for position in order),
        storages=tuple(s._replace(producer=moved.get(s.producer)) for s in step.storages),
    )


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < MAX_INTEGER else None


def _counts(value: Any) -> tuple[int, ...] | None:
    valid = type(value) is list and len(value) <= 3 and None not in map(_count, value)
    return tuple(value) if valid else None
