"""Cutting a profile into steps, and building a trace from them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from optracker.capture.build import builder
from optracker.capture.build.kernels import Activity, attach_kernels
from optracker.capture.chrome import evidence
from optracker.capture.chrome.context import label_events
from optracker.capture.chrome.inference import (
    infer_launches,
    infer_strides,
    place_copies,
    restore_lists,
)
from optracker.capture.chrome.owners import compiles
from optracker.capture.chrome.reader import Profile, read_profile
from optracker.capture.chrome.rotated import Rotation
from optracker.capture.chrome.split import with_split
from optracker.capture.chrome.windows import Window, computes, find_windows, nothing_computed
from optracker.capture.events import Event, Recording, nest
from optracker.trace import Listing, Operation, Step, Trace, Wait, limits
from optracker.trace.limits import too_large
from optracker.trace.stretches import LOADING_RANGE

_BACK_TO_BACK_US = 20.0  # a shorter pause between two kernels is the GPU's own


class Imported(NamedTuple):
    """A trace, what it was built from, and the window of each of its steps."""

    trace: Trace
    profile: Profile
    windows: list[Window]


def read_chrome_trace(chunks: Iterator[bytes]) -> Imported:
    """Read an unpacked file. Raises `BadTrace`."""
    profile = read_profile(chunks)
    profile.events.sort(key=attrgetter("start_ns"))
    profile.calls.sort(key=attrgetter("start_ns"))
    modules = label_events(profile.events, profile.frames)
    infer_strides(profile.events)
    place_copies(profile)
    infer_launches(profile)
    windows, notes = find_windows(profile)
    _deal_host_events(profile, windows)
    _deal_device_events(profile, windows)
    steps = tuple(_at_the_gpus_pace(_build(windows, on_gpu=bool(profile.device_events))))
    if not any(_computes(op) for step in steps for op in step.operations):
        raise nothing_computed()
    trace = evidence.completed(Trace(steps, modules=modules, notes=tuple(notes)), profile)
    return Imported(evidence.with_loader(with_split(trace, profile, windows)), profile, windows)


def _computes(op: Operation) -> bool:
    if op.kernels and all(kernel.kind != "kernel" for kernel in op.kernels):
        return False
    return bool(op.kernels) or any(computes(call.name) for call in op.call.walk())


def _deal_host_events(profile: Profile, windows: list[Window]) -> None:
    starts_ns = [window.start_ns for window in windows]

    def reached(event: Event) -> range:
        first = bisect_right(starts_ns, event.start_ns) - 1
        return range(max(first, 0), bisect_right(starts_ns, event.end_ns))

    if sum(len(reached(event)) for event in profile.events if event.is_range) > limits.MAX_RANGES:
        raise too_large(f"{limits.MAX_RANGES:,} ranges")
    for event in profile.events:
        first = bisect_right(starts_ns, event.start_ns) - 1
        if event.is_range:  # Lightning's reach from one ProfilerStep into the next
            for window in map(windows.__getitem__, reached(event)):
                span = max(event.start_ns, window.start_ns), min(event.end_ns, window.end_ns)
                if span[0] < span[1] or span == (event.start_ns, event.end_ns):
                    window.events.append(Event(event.name, event.thread, *span, is_range=True))
        elif first >= 0 and event.start_ns <= windows[first].end_ns:
            windows[first].events.append(event)


def _deal_device_events(profile: Profile, windows: list[Window]) -> None:
    """A kernel belongs to the step that launched it; any other, to the step that it ran beside."""
    starts_ns = [window.start_ns for window in windows]
    launched_in = {}
    for call in profile.calls:
        position = bisect_right(starts_ns, call.start_ns) - 1
        if position >= 0 and call.start_ns <= windows[position].end_ns:
            windows[position].calls.append(call)
            launched_in[call.correlation] = position
    for event in profile.device_events:
        beside = max(bisect_right(starts_ns, event.start_ns) - 1, 0)
        windows[launched_in.get(event.correlation, beside)].device_events.append(event)


def _build(windows: list[Window], *, on_gpu: bool) -> Iterator[Step]:
    calls: builder.CallTable = {}
    operation_count = 0
    for window in windows:
        rotation = Rotation(window.events)
        outermost = nest(window.events)
        restore_lists(window.events)
        operation_count += _prune_and_count(outermost)
        if operation_count > limits.MAX_OPERATIONS:
            raise too_large(f"{limits.MAX_OPERATIONS:,} operations")
        recording = Recording(
            outermost, window.start_ns, window.end_ns, optimizer_spans=rotation.update_spans
        )
        step = builder.build_step(recording, window.index, calls)
        rotation.link(step, window.start_ns)
        if on_gpu:
            activity = Activity(window.calls, window.device_events)
            step = attach_kernels(step, activity, window.start_ns)
        yield builder.with_metrics(step, Listing())


def _at_the_gpus_pace(steps: Iterable[Step]) -> Iterator[Step]:
    """A host that runs ahead is through with a step before its GPU is, and waits in a later one.

    That wait is moved to the step that caused it, so that none is shorter than its GPU was busy.
    """
    ahead_us = 0.0
    for step in steps:
        host_us, busy_us = (step.duration_ms or 0.0) * 1e3, _busy_us(step)
        if busy_us > host_us:
            ahead_us += busy_us - host_us
            waits = (*step.waits, Wait(host_us, busy_us))
            step = replace(step, duration_ms=busy_us / 1e3, waits=waits)
        elif ahead_us:
            waited_us = sum(wait.end_us - wait.start_us for wait in step.waits)
            repaid_us = min(ahead_us, waited_us, host_us - busy_us)
            ahead_us -= repaid_us
            step = replace(step, duration_ms=(host_us - repaid_us) / 1e3)
        yield step


def _busy_us(step: Step) -> float:
    busy_us, reached_us = 0.0, float("-inf")
    kernels = (kernel for op in step.operations for kernel in op.kernels)
    for start_us, end_us in sorted((k.start_us, k.start_us + k.duration_us) for k in kernels):
        from_us = reached_us if start_us - reached_us < _BACK_TO_BACK_US else start_us
        busy_us += max(end_us - from_us, 0.0)
        reached_us = max(reached_us, end_us)
    return busy_us


def _prune_and_count(outermost: list[Event]) -> int:
    """Drop the calls that load data or compile, which count as that, and count the operations."""
    count = 0
    level = [(event, True) for event in outermost]
    for _ in range(limits.MAX_CALL_DEPTH):
        for event, is_outermost in level:
            count += is_outermost and not event.is_range
            if event.is_range and (event.name.startswith(LOADING_RANGE) or compiles(event.name)):
                event.children.clear()
        level = [(child, top and e.is_range) for e, top in level for child in e.children]
        if not level:
            return count
    raise too_large(f"{limits.MAX_CALL_DEPTH} levels of nested calls")
