"""Divides a profile into steps: by its marks, else its updates, else its repetition."""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import attrgetter
from statistics import median

from optracker.capture.build.kernels import DeviceEvent, RuntimeCall
from optracker.capture.chrome.reader import Profile
from optracker.capture.chrome.repeats import Repeats, find_repeats, products, smallest_period
from optracker.capture.events import NODE_PREFIX, Event
from optracker.trace import limits
from optracker.trace.limits import BadTrace, too_large
from optracker.trace.listing import NO_WORK
from optracker.trace.stretches import LOADING_RANGE

_ONLY_MOVES = re.compile(
    r"aten::(copy_|_to_copy|clone|item|_local_scalar_dense|_?pin_memory|is_nonzero)$"
    r"|detach_?$|TorchDynamo|profiler::"
)
_MARK_THEM = "To choose the steps yourself, give the profiler a schedule and call its step()."
_MOST_TURNS = 6  # updates in one step, as when a GAN's critic gets five
_WARM_UP_TIME, _WARM_UP_CALLS = 1.5, 1.1  # a first step above these times the usual is not usual

_start_ns = attrgetter("start_ns")


@dataclass
class Window:
    """One step's stretch of the host's time, and what began in it."""

    start_ns: int
    end_ns: int
    index: int
    events: list[Event] = field(default_factory=list)
    calls: list[RuntimeCall] = field(default_factory=list)
    device_events: list[DeviceEvent] = field(default_factory=list)


def computes(operator: str) -> bool:
    return operator not in NO_WORK and not _ONLY_MOVES.match(operator)


def nothing_computed() -> BadTrace:
    return BadTrace(
        "holds no operators that compute anything. Record it with ProfilerActivity.CPU among the "
        "profiler's activities, around a step that runs the model."
    )


def find_windows(profile: Profile) -> tuple[list[Window], list[str]]:
    """The steps, and notes on how they were found. Events and calls must be sorted by start."""
    launched = {event.correlation for event in profile.device_events if event.kind == "kernel"}
    work_ns = sorted(
        [event.start_ns for event in profile.events if not event.is_range and computes(event.name)]
        + [call.start_ns for call in profile.calls if call.correlation in launched]
    )
    if not work_ns or not (profile.events or profile.steps):
        raise nothing_computed()
    windows = _marked(profile, work_ns) or [_whole_file(profile)]
    notes: list[str] = []
    if len(windows) == 1:
        windows, notes = _divided(windows[0], profile, work_ns)
    if len(windows) > limits.MAX_STEPS:
        raise too_large(f"{limits.MAX_STEPS:,} steps")
    return windows, notes


def _marked(profile: Profile, work_ns: list[int]) -> list[Window]:
    """A window for each `ProfilerStep` in which some work began."""
    marked: list[Window] = []
    for start_ns, end_ns, number in sorted(profile.steps):
        overlaps = marked and start_ns < marked[-1].end_ns
        if _count(work_ns, start_ns, end_ns) and not overlaps:
            marked.append(Window(start_ns, end_ns, number))
    if any(earlier.index >= later.index for earlier, later in pairwise(marked)):
        return [replace(window, index=index) for index, window in enumerate(marked)]
    return marked


def _whole_file(profile: Profile) -> Window:
    """The window from the first operator or launch until the host has finished waiting."""
    launched = {event.correlation for event in profile.device_events}
    spans = [(event.start_ns, event.end_ns) for event in profile.events]
    spans += [(c.start_ns, c.end_ns) for c in profile.calls if c.correlation in launched]
    spans = spans or [(call.start_ns, call.end_ns) for call in profile.calls]
    host_end_ns = max(end_ns for _, end_ns in spans)
    end_ns = max([host_end_ns, *(e.start_ns + e.duration_ns for e in profile.device_events)])
    window = Window(min(spans)[0], end_ns, 0)
    if end_ns > host_end_ns and not any(call.end_ns >= end_ns for call in profile.calls):
        # The host had nothing left to do, though the file shows no wait.
        thread = next((event.thread for event in profile.events if not event.is_range), 0)
        profile.calls.append(RuntimeCall("Synchronize", thread, host_end_ns, end_ns, -1))
        profile.calls.sort(key=_start_ns)
    return window


def _divided(whole: Window, profile: Profile, work_ns: list[int]) -> tuple[list[Window], list[str]]:
    """A stretch without marks inside it may hold many iterations."""
    events = [e for e in profile.events if whole.start_ns <= e.start_ns <= whole.end_ns]
    calls = [c for c in profile.calls if whole.start_ns <= c.start_ns <= whole.end_ns]
    members = products(events, calls, profile.device_events)
    repeats = _updates(events) or find_repeats(members, events)
    count = len(repeats.ends_ns) if repeats else 0
    if repeats is None or count < 2:
        return [whole], []
    if not repeats.are_steps:
        return [whole], [
            f"The profile holds {count} {repeats.what}, and all are counted as one step. If each "
            f"is a step, every figure is {count} times too high. {_MARK_THEM}"
        ]

    settle = _settler(events, calls, [member.start_ns for member in members])
    cuts_ns = [whole.start_ns, *sorted(set(map(settle, repeats.ends_ns)))]
    left_out = []
    if members and members[-1].start_ns > cuts_ns[-1]:
        left_out.append("What follows the last whole one is left out.")
    else:
        cuts_ns[-1] = whole.end_ns
    windows = [Window(*span, whole.index + i) for i, span in enumerate(pairwise(cuts_ns))]
    if _warms_up(windows, work_ns):
        left_out.append("The first is unlike the others, as a warm-up is, and is left out.")
        del windows[0]
    found = f"The profile's {count} {repeats.what} are taken as {count} steps."
    return windows, [" ".join([found, *left_out, _MARK_THEM])]


def _updates(events: list[Event]) -> Repeats | None:
    """A backward pass and the updates after it make a step, unless several take turns."""
    nodes = [event for event in events if not event.is_range and _is_backward(event.name)]
    # By its end, since an optimizer's range may enclose the backward pass.
    ends_ns = sorted(e.end_ns for e in events if e.name.startswith("Optimizer.step#"))
    last_end_ns = {bisect_left(nodes, end_ns, key=_start_ns): end_ns for end_ns in ends_ns}
    last_end_ns.pop(0, None)
    if not last_end_ns:
        return None
    passes: list[Hashable] = [
        frozenset((e.name, e.inputs[:1] if "AccumulateGrad" in e.name else ()) for e in nodes[a:b])
        for a, b in pairwise([0, *last_end_ns])
    ]
    steady = passes[1:] if len(passes) > 2 else passes  # the first may be cut short, or compile
    period = min(smallest_period(passes), smallest_period(steady), key=lambda p: p or len(passes))
    ends_ns = list(last_end_ns.values())
    if period is None and len(passes) <= _MOST_TURNS:
        return Repeats(ends_ns, "optimizer updates that differ", are_steps=False)
    period = period or 1
    return Repeats(ends_ns[period - 1 :: period], "rounds of the optimizer", are_steps=True)


def _is_backward(name: str) -> bool:
    return name.startswith((NODE_PREFIX, "torch::autograd::"))


def _settler(
    events: list[Event], calls: list[RuntimeCall], products_ns: list[int]
) -> Callable[[int], int]:
    """Moves a step's end past its wait for the GPU, and out of the middle of any operator."""
    beginnings_ns = sorted(
        products_ns + [event.start_ns for event in events if event.name.startswith(LOADING_RANGE)]
    )
    syncs = [call for call in calls if "Synchronize" in call.name]
    outermost: list[Event] = []
    for event in events:
        if not event.is_range and (not outermost or event.end_ns > outermost[-1].end_ns):
            outermost.append(event)

    def settle(end_ns: int) -> int:
        following = bisect_left(beginnings_ns, end_ns)
        if following < len(beginnings_ns):
            before = bisect_left(syncs, beginnings_ns[following], key=_start_ns)
            end_ns = max(end_ns, syncs[before - 1].end_ns) if before else end_ns
        begun = bisect_left(outermost, end_ns, key=_start_ns)
        return max(end_ns, outermost[begun - 1].end_ns) if begun else end_ns

    return settle


def _warms_up(windows: list[Window], work_ns: list[int]) -> bool:
    if len(windows) < 2:
        return False
    first_ns, *later_ns = (window.end_ns - window.start_ns for window in windows)
    first, *later = (_count(work_ns, window.start_ns, window.end_ns) for window in windows)
    usual = median(later)
    unlike = not usual / _WARM_UP_CALLS <= first <= usual * _WARM_UP_CALLS
    return unlike or first_ns > _WARM_UP_TIME * median(later_ns)


def _count(times_ns: Sequence[int], start_ns: int, end_ns: int) -> int:
    return bisect_left(times_ns, end_ns) - bisect_left(times_ns, start_ns)
