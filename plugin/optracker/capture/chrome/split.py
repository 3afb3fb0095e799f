"""Splits a profile's steps among their owners.

On a GPU only idle time is split, by what the host did meanwhile. On a CPU it is the time between
operators.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, quantiles

from optracker.capture.chrome.owners import LONG_NS, Owner, Scope, owner_of, owns_its_operators
from optracker.capture.chrome.reader import Profile
from optracker.capture.chrome.windows import Window, computes
from optracker.errors import quoted
from optracker.trace import Operation, Range, Step, Trace
from optracker.trace.calls import only_delegates
from optracker.trace.stretches import (
    COMPILING_RANGE,
    HOST_WORK_RANGE,
    NOT_LAUNCHING_RANGE,
    Span,
    Stretches,
)
from optracker.trace.timings import HOST_WORK, OccasionalCost, StepPart

_OPERATORS, _LAUNCHES, _UNEXPLAINED = Owner("operators"), Owner("launches"), Owner("unexplained")
_COMPILE = Owner("compile")
_MARKS = dict.fromkeys(HOST_WORK, HOST_WORK_RANGE) | {"compile": COMPILING_RANGE}
_LONG_US = LONG_NS / 1e3
_PREPROCESSING_US = 10 * _LONG_US  # so long without a launch, the host's arithmetic is its own work
_EXACT = ("loader", "gc")
_MOST_NAMED = 12
_MOST_OPEN = 200  # scopes at one moment; only deep recursion has more
_NOTABLE = 0.1  # of the steps' time
_RARE_MS = 20.0

_Split = defaultdict[Owner, float]


def with_split(trace: Trace, profile: Profile, windows: Sequence[Window]) -> Trace:
    """`trace` with the parts of its step, unless its device's work is missing from the file."""
    if trace.facts.hardware != "cpu" and not profile.device_events:
        return trace
    splitter = _Splitter(profile, trace.records, windows[0].start_ns)
    steps, splits = zip(*map(splitter.split, trace.records, windows), strict=True)
    compiling_ms = [split[_COMPILE] for split in splits if split[_COMPILE]]
    costs, notes = None, list(trace.notes)
    if compiling_ms:
        is_constant = len(compiling_ms) == len(steps) > 1
        every_steps = 1 if is_constant else None
        costs = (OccasionalCost("compile", fmean(compiling_ms), len(compiling_ms), every_steps),)
    if 0 < len(compiling_ms) < len(steps):
        notes.append(f"{len(compiling_ms)} step(s) compiled, and are left out of the mean.")
        for step, split in zip(steps, splits, strict=True):
            step.weight = float(not split[_COMPILE])
    usual = [split for step, split in zip(steps, splits, strict=True) if step.weight]
    facts = replace(trace.facts, step_parts=_parts(usual), occasional_costs=costs)
    notes += [*_rare_work(usual), *_hidden_work(splitter.hidden_ms, steps)]
    return replace(trace, records=steps, facts=facts, notes=tuple(notes))


class _Splitter:
    """Times are microseconds from `zero_ns`, the start of the first step.

    Attributes:
        hidden_ms: The host work beside which the GPU was busy, over all steps so far.
    """

    def __init__(self, profile: Profile, steps: Sequence[Step], zero_ns: int) -> None:
        self._zero_ns, self._on_gpu = zero_ns, bool(profile.device_events)
        self._busy = Stretches(
            self._span(event.start_ns, event.start_ns + event.duration_ns)
            for event in profile.device_events
        )
        self._on_host = Stretches(
            self._span(each.start_ns, each.end_ns) for each in profile.host_collectives
        )
        # A thread that only pins or copies memory keeps nobody waiting.
        self._threads = {op.thread for step in steps for op in step.operations if _works(op)}
        ranges = (e for e in profile.events if e.is_range)
        scopes = [Scope(e.start_ns, e.end_ns, e.thread, e.name, True) for e in ranges]
        self._scopes = sorted(
            scope
            for scope in (*scopes, *profile.long_calls)
            if scope.thread in self._threads
            and (scope.end_ns - scope.start_ns >= LONG_NS or owns_its_operators(scope.name))
        )
        self._apart = Stretches(
            self._span(*s[:2]) for s in self._scopes if owns_its_operators(s.name)
        )
        self._edges_us = sorted({us for scope in self._scopes for us in self._span(*scope[:2])})
        self._open: list[Scope] = []
        self._opened = 0
        self.hidden_ms: _Split = defaultdict(float)

    def split(self, step: Step, window: Window) -> tuple[Step, _Split]:
        """The step with its marks, and each owner's milliseconds. Steps must come in order."""
        start_us, end_us = self._span(window.start_ns, window.end_ns)
        step_us, whole = (step.duration_ms or 0.0) * 1e3, Stretches([(start_us, end_us)])

        def placed(spans: Iterable[Span]) -> Stretches:
            return Stretches((start_us + first, start_us + last) for first, last in spans)

        waits, split_ms = placed(wait[:2] for wait in step.waits), defaultdict[Owner, float](float)
        if self._on_gpu:
            kernels = [kernel for op in step.operations for kernel in op.kernels]
            busy_us = Stretches((k.start_us, k.start_us + k.duration_us) for k in kernels).length
            idle = _last_of(self._busy.gaps(start_us, end_us), step_us - busy_us)
            # The host is not why a GPU idles that has work queued, or that the host waits for.
            queued = placed((k.launch_us or k.start_us, k.start_us) for k in kernels)
            held_up = Stretches(span for span in idle & queued if span[1] - span[0] >= _LONG_US)
            idle = idle - held_up - waits - self._on_host
            split_ms[_OPERATORS] = busy_us / 1e3
            split_ms[_UNEXPLAINED] = max(step_us - busy_us - idle.length, 0.0) / 1e3
            occupied = self._launching(step, window, waits)
        else:
            idle, operations = whole, (op for op in step.operations if op.thread in self._threads)
            occupied = placed((op.start_us, op.end_us) for op in operations)
        # On a CPU the host waits for a collective outside any operator.
        between = Stretches(occupied.gaps(start_us, end_us, _LONG_US)) - self._on_host
        owned = self._owned(Stretches([*between, *(whole & self._apart)]) - waits)
        stalled = _notable({owner: stretches & idle for owner, stretches in owned.items()})
        for owner, stretches in stalled.items():
            split_ms[owner] += stretches.length / 1e3
        rest_us = max(idle.length - sum(stretches.length for stretches in stalled.values()), 0.0)
        split_ms[_LAUNCHES if self._on_gpu else _OPERATORS] = rest_us / 1e3
        if not self._on_gpu:
            return step, split_ms

        marks = [
            (_MARKS[o.kind], stretches) for o, stretches in stalled.items() if o.kind in _MARKS
        ]
        for owner, stretches in _notable({o: s - idle for o, s in owned.items()}).items():
            if owner.kind in HOST_WORK:
                self.hidden_ms[owner] += stretches.length / 1e3
                marks.append((NOT_LAUNCHING_RANGE, stretches))
        in_vain = Stretches(
            (first_us, last_us)
            for first_us, last_us in waits
            if last_us - first_us
            > max(_LONG_US, 2 * (self._busy.before(last_us) - self._busy.before(first_us)))
        )
        return _marked(step, [*marks, (NOT_LAUNCHING_RANGE, in_vain)], start_us), split_ms

    def _owned(self, stretches: Stretches) -> dict[Owner, Stretches]:
        spans = defaultdict(list)
        for span, owner in (each for stretch in stretches for each in self._owners(*stretch)):
            spans[owner].append(span)
        return {owner: Stretches(each) for owner, each in spans.items()}

    def _span(self, start_ns: int, end_ns: int) -> Span:
        return (start_ns - self._zero_ns) / 1e3, (end_ns - self._zero_ns) / 1e3

    def _launching(self, step: Step, window: Window, waits: Stretches) -> Stretches:
        """When the host was in a launch, a wait, or an operator that is not preprocessing."""
        start_us, end_us = self._span(window.start_ns, window.end_ns)
        launched = {event.correlation for event in window.device_events}
        calls = [
            self._span(c.start_ns, c.end_ns) for c in window.calls if c.correlation in launched
        ]
        calls += waits
        operators = Stretches(
            self._span(event.start_ns, event.end_ns)
            for event in window.events
            if event.thread in self._threads and not (event.is_range or only_delegates(event.name))
        )
        on_gpu, arithmetic = list(calls), []
        for op in step.operations:
            span = start_us + op.start_us, start_us + op.end_us
            if op.kernels or op.missing_kernels or op.phase in ("backward", "optimizer"):
                on_gpu.append(span)
            elif op.thread in self._threads and computes(op.name):
                arithmetic.append(span)
        on_host = Stretches(arithmetic)
        preprocessing = Stretches(
            (first_us, last_us)
            for first_us, last_us in Stretches(on_gpu).gaps(start_us, end_us, _PREPROCESSING_US)
            if on_host.before(last_us) > on_host.before(first_us)
        )
        return Stretches([*calls, *(operators - preprocessing)])

    def _owners(self, start_us: float, end_us: float) -> Iterator[tuple[Span, Owner]]:
        """Cut a span wherever a scope begins or ends. Spans must come in order."""
        first, last = (bisect_left(self._edges_us, us) for us in (start_us, end_us))
        for span in pairwise([start_us, *self._edges_us[first:last], end_us]):
            middle_ns = self._zero_ns + round(fmean(span) * 1e3)
            opened = bisect_left(self._scopes, (middle_ns + 1,))
            begun = (*self._open, *self._scopes[self._opened : opened])
            self._open = [scope for scope in begun if scope.end_ns > middle_ns][-_MOST_OPEN:]
            self._opened = opened
            yield span, owner_of(self._open)


def _works(op: Operation) -> bool:
    if any(kernel.kind == "kernel" for kernel in op.kernels):
        return True
    return any(computes(call.name) for call in op.call.walk())


def _last_of(gaps: Iterable[Span], room_us: float) -> Stretches:
    """Kernels that run on after their step take the first idle time of the next one."""
    kept = []
    for start_us, end_us in reversed(list(gaps)):
        kept.append((max(start_us, end_us - room_us), end_us))
        room_us -= end_us - start_us
    return Stretches(kept)


def _notable(owned: dict[Owner, Stretches]) -> dict[Owner, Stretches]:
    """Drop the ordinary Python that comes before and after a long call."""
    return {o: each for o, each in owned.items() if each.length >= _LONG_US / 2 or o.kind in _EXACT}


def _marked(step: Step, marks: Iterable[tuple[str, Stretches]], zero_us: float) -> Step:
    """The replay tells the host's launches from the rest of its time by these ranges."""
    thread = next((op.thread for op in step.operations), 0)
    ranges = [
        Range(name, thread, start_us - zero_us, end_us - zero_us)
        for name, stretches in marks
        for start_us, end_us in stretches
    ]
    return replace(step, ranges=tuple(sorted((*step.ranges, *ranges), key=lambda r: r.start_us)))


def _parts(splits: Sequence[_Split]) -> tuple[StepPart, ...]:
    """Each owner's mean, largest first. Small owners lose their names, and so become one."""
    totals_ms: Counter[Owner] = Counter()
    for split in splits:
        totals_ms.update(split)
    named = {owner for owner, _ in totals_ms.most_common(_MOST_NAMED)}
    times_ms: dict[Owner, list[float]] = defaultdict(lambda: [0.0] * len(splits))
    for at, split in enumerate(splits):
        for owner, ms in split.items():
            times_ms[owner if owner in named else Owner(owner.kind)][at] += ms
    parts = []
    for (kind, name, source), each_ms in times_ms.items():
        low_ms, _, high_ms = quantiles(each_ms, method="inclusive") if splits[1:] else each_ms * 3
        parts.append(StepPart(kind, fmean(each_ms), low_ms, high_ms, name, source))
    return tuple(sorted((p for p in parts if p.time_ms > 1e-6), key=lambda part: -part.time_ms))


def _rare_work(splits: Sequence[_Split]) -> Iterator[str]:
    """A profile is too short to tell how often something comes that it shows once."""
    work_ms = [sum(ms for owner, ms in each.items() if owner.kind in HOST_WORK) for each in splits]
    *others_ms, most_ms = sorted(work_ms)
    extra_ms = most_ms - max(others_ms, default=most_ms)
    if extra_ms > max(_NOTABLE * sum(sum(split.values()) for split in splits), _RARE_MS):
        yield (
            f"One step spends {extra_ms:,.0f} ms more outside operators than any other. That is "
            f"counted as if it came every {len(splits)} steps. If it is rarer, the step is shorter."
        )


def _hidden_work(hidden_ms: _Split, steps: Sequence[Step]) -> Iterator[str]:
    total_ms = sum(hidden_ms.values())
    if total_ms > _NOTABLE * sum(step.duration_ms or 0.0 for step in steps):
        kind, name, source = max(hidden_ms, key=hidden_ms.__getitem__)
        owner = " at ".join(filter(None, [name or kind, source]))
        yield (
            f"Queued kernels hide {total_ms / len(steps):.3g} ms a step that the host spends "
            f"outside operators, most of it in {quoted(owner)}. A faster GPU may wait for that. It "
            "counts as the host's time, but cheaper launches would not shorten it."
        )
