"""A step that ran on a GPU, as tasks for the replay.

The host's measured times are kept. Its waits for the GPU and for data are taken out, because the
replay works them out again for the kernels of another GPU. So is its work outside operators,
which `HostWork` puts back.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, chain, pairwise
from statistics import fmean
from typing import NamedTuple

from optracker.prediction.anchor.names import is_collective as is_collective
from optracker.prediction.anchor.roles import COLLECTIVES, Role
from optracker.prediction.host_work import HostWork, PausedReplay
from optracker.prediction.simulate.replay import Task, Transfer
from optracker.trace import Kernel, RunFacts, Step, Wait
from optracker.trace.calls import only_delegates
from optracker.trace.stretches import (
    COMPILING_RANGE,
    HOST_WORK_RANGE,
    LOADING_RANGE,
    NOT_LAUNCHING_RANGE,
    Stretches,
)

_SYNC_US = 8.0  # what a sync costs the host even when the GPU is idle
_BACK_TO_BACK_US = 20.0  # a kernel that starts this soon after another was held up by it
_AHEAD_US = 5000.0  # a GPU that ends a step this long after the host has a backlog
_LONG_US = 500.0  # ordinary Python reaches its next operator sooner
_LEAD_MS = 2.0  # a host that takes this long to a step's first launch has work of its own
_LAUNCH, _SYNC, _DONE = range(3)  # the kinds of task, in their order at one instant


class Pace(NamedTuple):
    """How the times of a plain step compare with those under the profiler."""

    host: float = 1.0
    device: float = 1.0


class _Launch(NamedTuple):
    kernel: Kernel
    number: int  # its place among the kernels of all the step's operations
    launch_us: float
    in_update: bool
    communicates: bool

    @property
    def end_us(self) -> float:
        return self.kernel.start_us + self.kernel.duration_us


class Timeline:
    """The order of a step's launches and syncs, which is the same on every GPU.

    There is a task for each launch, for each sync, and for the end of each operation.

    Attributes:
        task_of: For each operation, the position of its last task.
        syncing: The positions of the operations in which the host waited for the GPU.
    """

    def __init__(self, step: Step, roles: list[list[Role]], facts: RunFacts) -> None:
        launches = list(_launches(step, roles))
        compute = [launch for launch in launches if not launch.communicates]
        main = _main_stream(compute)
        on_main = sorted((c for c in compute if c.kernel.stream == main), key=_start_us)
        # A wait for another stream is no sync with the replay's one queue, so it stays host time.
        waits = [wait for wait in step.waits if wait.stream in (None, main)]
        syncs = _draining(waits, on_main)
        if facts.origin == "live":
            syncs = _without_ours(syncs, step, launches, paused=(facts.accumulation or 1) > 1)
        # Threads can end operations out of order, and their tasks must stay in order.
        ends_us = accumulate((op.end_us for op in step.operations), max)
        moments = sorted(
            [(launch.launch_us, _LAUNCH, launch.number) for launch in launches]
            + [(wait.end_us, _SYNC, number) for number, wait in enumerate(syncs)]
            + [(end_us, _DONE, number) for number, end_us in enumerate(ends_us)]
        )
        self._moments = [moment[1:] for moment in moments]
        self._places = {moment: place for place, moment in enumerate(self._moments)}
        self._time_host(step, waits, [moment[0] for moment in moments], facts)
        self._shares = _unhidden_shares(compute, main, len(launches))
        self._runs_ahead = bool(on_main) and on_main[-1].end_us > moments[-1][0] + _AHEAD_US
        self._gap_ms = _gap_ms(on_main)
        self._collectives = sorted(self._find_collectives(launches, on_main, main))
        self.task_of = [self._places[_DONE, at] for at in range(len(step.operations))]
        self.syncing = set(_containing(step, syncs).values())

    def tasks(
        self, kernels_ms: Sequence[float], added: Mapping[int, Task], pace: Pace
    ) -> list[Task]:
        """The step with these times for its kernels, and work `added` to some operations."""
        tasks = []
        for (kind, number), measured_ms in zip(self._moments, self._host_ms, strict=False):
            host_ms, device_ms, syncs = measured_ms * pace.host, 0.0, kind == _SYNC
            if kind == _LAUNCH and kernels_ms[number]:
                device_ms = self._shares[number] * (kernels_ms[number] + self._gap_ms)
            elif kind == _DONE and number in added:
                more_ms, device_ms, syncs = added[number]
                host_ms = max(host_ms + more_ms, 0.0)
            tasks.append(Task(host_ms, device_ms * pace.device, syncs))
        tasks.append(Task(self._host_ms[-1] * pace.host, 0.0))
        if self._is_ahead(tasks):
            # The host launches each step while the GPU is still at the one before.
            host = Task(sum(task.host_ms for task in tasks), 0.0)
            return [*(Task(0.0, task.device_ms) for task in tasks[:-1]), host]
        return tasks

    def transfers(self, kernels_ms: Sequence[float]) -> list[Transfer]:
        return [
            Transfer(kernels_ms[number], after, before)
            for after, before, number in self._collectives
            if kernels_ms[number]
        ]

    def replay(self, tasks: list[Task], transfers: list[Transfer]) -> PausedReplay:
        """The replay of `tasks`, with the host's work in the places at which it was measured."""
        by_place = [self._work_shares, self._kept_ms]
        if self._is_ahead(tasks):
            by_place = [{len(tasks) - 1: sum(each.values())} for each in by_place]
        return PausedReplay(tasks, transfers, *by_place)

    def _is_ahead(self, tasks: list[Task]) -> bool:
        return self._runs_ahead and not any(task.syncs for task in tasks)

    def _time_host(
        self, step: Step, waits: list[Wait], times_us: list[float], facts: RunFacts
    ) -> None:
        """Find the host's time before each of `times_us`, since the last one, and after all."""
        times_us = [0.0, *times_us, max([(step.duration_ms or 0.0) * 1e3, *times_us[-1:]])]
        work = _host_work(step, facts)
        idle = [(wait.start_us + _SYNC_US, wait.end_us) for wait in waits]
        apart = Stretches([*idle, *_ranges(step, LOADING_RANGE, COMPILING_RANGE), *work])
        self._host_ms = _between_ms(Stretches(apart.gaps(0.0, times_us[-1])), times_us)
        work_ms = _between_ms(work, times_us)
        kept_ms = _between_ms(_ranges(step, NOT_LAUNCHING_RANGE) - apart, times_us)
        carried_ms = HostWork.of(facts).time_ms
        if facts.origin != "imported" and carried_ms:
            # Plain steps measured the work. What this step does not show came after it.
            scale = carried_ms / max(sum(work_ms), carried_ms)
            work_ms = [ms * scale for ms in work_ms]
            work_ms[-1] += carried_ms - sum(work_ms)
        lead = next((at + 1 for at, (kind, _) in enumerate(self._moments) if kind != _DONE), 0)
        is_split = facts.origin == "imported" or carried_ms
        if is_split and sum(self._host_ms[:lead] + work_ms[:lead]) > _LEAD_MS:
            # The replay starts on an idle GPU, but a step's start is hidden by the step before.
            for each_ms in (self._host_ms, work_ms, kept_ms):
                each_ms[-1] += sum(each_ms[:lead])
                each_ms[:lead] = [0.0] * lead
        self._kept_ms = {at: ms for at, ms in enumerate(kept_ms) if ms}
        self._work_shares = {
            at: ms / carried_ms for at, ms in enumerate(work_ms) if ms and carried_ms
        }

    def _find_collectives(
        self, launches: list[_Launch], on_main: list[_Launch], main: int | None
    ) -> Iterator[tuple[int, int, int]]:
        """The trace does not say what waits for a collective on another stream.

        It is taken to be a kernel that stood still until its end, or else the next update.
        """
        stalled = _stalled(on_main)
        updates = [launch for launch in on_main if launch.in_update]
        for launch in filter(lambda launch: launch.communicates, launches):
            after = self._places[_LAUNCH, launch.number]
            waiter = _first_after(stalled, launch.end_us)
            if waiter is None or _start_us(waiter) - launch.end_us > _BACK_TO_BACK_US:
                waiter = _first_after(updates, launch.end_us)
            before = self._places[_LAUNCH, waiter.number] if waiter else len(self._moments) + 1
            yield after, after + 1 if launch.kernel.stream == main else before, launch.number


def _launches(step: Step, roles: list[list[Role]]) -> Iterator[_Launch]:
    owned = ((op, kernel) for op in step.operations for kernel in op.kernels)
    for number, ((op, kernel), role) in enumerate(zip(owned, chain(*roles), strict=True)):
        launch_us = op.end_us if kernel.launch_us is None else kernel.launch_us
        yield _Launch(kernel, number, launch_us, op.phase == "optimizer", role in COLLECTIVES)


def _without_ours(
    syncs: list[Wait], step: Step, launches: list[_Launch], *, paused: bool
) -> list[Wait]:
    """The tracker syncs after the last launch, to collect the kernels. A plain step does not.

    Two syncs in a row between accumulated batches are the tracker's too: it paused there.
    """
    launched_us = sorted(launch.launch_us for launch in launches)
    inside = _containing(step, syncs)
    loose = [wait for wait in syncs if wait not in inside]
    ours = {wait for wait in loose if bisect_right(launched_us, wait.start_us) == len(launches)}
    for pair in pairwise(loose if paused else ()):
        launches_before = {bisect_right(launched_us, wait.start_us) for wait in pair}
        if len(launches_before) == 1 and all(wait.stream is None for wait in pair):
            ours.update(pair)
    return [wait for wait in syncs if wait not in ours]


def _first_after(launches: list[_Launch], time_us: float) -> _Launch | None:
    index = bisect_left(launches, time_us - 1, key=_start_us)  # old clocks count whole microseconds
    return launches[index] if index < len(launches) else None


def _containing(step: Step, waits: list[Wait]) -> dict[Wait, int]:
    """The position of the operation around each wait that lies in one."""
    starts_us = [op.start_us for op in step.operations]
    nearest = ((bisect_right(starts_us, wait.start_us) - 1, wait) for wait in waits)
    return {
        wait: at for at, wait in nearest if at >= 0 and wait.start_us < step.operations[at].end_us
    }


def _start_us(launch: _Launch) -> float:
    return launch.kernel.start_us


def _main_stream(compute: list[_Launch]) -> int | None:
    counts = Counter(launch.kernel.stream for launch in compute)
    return counts.most_common(1)[0][0] if counts else None


def _draining(waits: list[Wait], on_main: list[_Launch]) -> list[Wait]:
    """The waits that lasted until the queue was empty. The others waited for room in it."""
    launches = sorted(on_main, key=lambda launch: launch.launch_us)
    done_us = [float("-inf"), *accumulate((launch.end_us for launch in launches), max)]
    launched_us = [launch.launch_us for launch in launches]
    return [
        wait
        for wait in waits
        if done_us[bisect_right(launched_us, wait.start_us)] <= wait.end_us + _BACK_TO_BACK_US
    ]


def _host_work(step: Step, facts: RunFacts) -> Stretches:
    """When the host did the work that `HostWork` carries."""
    if facts.origin == "imported":
        return _ranges(step, HOST_WORK_RANGE)
    if not HostWork.of(facts).time_ms:
        return Stretches()
    occupied = [wait[:2] for wait in step.waits] + list(_ranges(step, LOADING_RANGE))
    for op in step.operations:
        spans_us = (op.start_us, op.end_us, *op.child_spans_us)
        calls = zip(op.call.walk(), spans_us[::2], spans_us[1::2], strict=False)
        occupied += [(start, end) for call, start, end in calls if not only_delegates(call.name)]
        if op.kernels and not op.child_spans_us:  # a CUDA graph's launch, say
            occupied.append((op.start_us, op.end_us))
    return Stretches(Stretches(occupied).gaps(0.0, (step.duration_ms or 0.0) * 1e3, _LONG_US))


def _ranges(step: Step, *names: str) -> Stretches:
    return Stretches((r.start_us, r.end_us) for r in step.ranges if r.name.startswith(names))


def _between_ms(stretches: Stretches, times_us: list[float]) -> list[float]:
    """How much of the stretches lies between each of the times and the next."""
    return [max(b - a, 0.0) / 1e3 for a, b in pairwise(map(stretches.before, times_us))]


def _unhidden_shares(compute: list[_Launch], main: int | None, count: int) -> list[float]:
    """The replay has one queue, so another stream's work counts where nothing ran beside it."""
    shares = [0.0] * count
    beside = Stretches([(_start_us(c), c.end_us) for c in compute if c.kernel.stream == main])
    for launch in compute:
        kernel = launch.kernel
        shares[launch.number] = 1.0
        if kernel.stream != main and kernel.duration_us:
            hidden_us = beside.before(launch.end_us) - beside.before(kernel.start_us)
            shares[launch.number] = max(1 - hidden_us / kernel.duration_us, 0.0)
    return shares


def _gap_ms(on_main: list[_Launch]) -> float:
    """The pause between two kernels when the second is already queued."""
    gaps_us = [b.kernel.start_us - a.end_us for a, b in pairwise(on_main) if b.launch_us < a.end_us]
    return max(fmean([gap for gap in gaps_us if gap < _BACK_TO_BACK_US] or [0.0]), 0.0) / 1e3


def _stalled(on_main: list[_Launch]) -> list[_Launch]:
    """The kernels that were launched, had a free stream, and still did not start."""
    return [
        later
        for earlier, later in pairwise(on_main)
        if later.kernel.start_us - max(earlier.end_us, later.launch_us) > _BACK_TO_BACK_US
    ]
