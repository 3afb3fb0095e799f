"""A host that launches, a device that executes, and links that communicate."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """The host launches it, then the device runs it."""

    host_ms: float
    device_ms: float
    syncs: bool = False  # the host goes on only when the device has finished it


class Transfer(NamedTuple):
    """A collective. Those of one `link` run one after another, beside the kernels.

    Attributes:
        after: The position of the task whose kernels must end first; -1 for none.
        before: The position of the first task that waits for it; past the last for none.
        drag: By how much it lengthens each millisecond of the kernels beside it.
    """

    duration_ms: float
    after: int
    before: int
    link: Hashable = None
    drag: float = 0.0


def replay(
    tasks: Sequence[Task],
    transfers: Sequence[Transfer] = (),
    data_wait_ms: float = 0,
    host_slowdown: float = 1,
) -> float:
    """The time of a step that starts on an idle GPU. `transfers` are in the order of `after`.

    The next batch is fetched once the host is through, so the GPU's last kernels hide that wait.
    """
    starting: dict[int, list[Transfer]] = defaultdict(list)
    for transfer in transfers:
        starting[min(transfer.after + 1, len(tasks))].append(transfer)
    waits = {min(max(transfer.before, transfer.after + 1), len(tasks)) for transfer in transfers}
    free_ms: dict[Hashable, float] = defaultdict(float)
    needed_ms: dict[int, float] = defaultdict(float)
    host_ms = device_ms = dragged_until_ms = drag = 0.0
    done = 0
    for stop in sorted({*starting, *waits, len(tasks)}):
        for launch_ms, run_ms, syncs in tasks[done:stop]:
            host_ms += launch_ms * host_slowdown
            if run_ms:
                if host_ms > device_ms:
                    device_ms = host_ms
                if device_ms < dragged_until_ms:
                    run_ms += drag * min(run_ms, (dragged_until_ms - device_ms) / (1 + drag))
                device_ms += run_ms
            if syncs and device_ms > host_ms:
                host_ms = device_ms
        done = stop
        for duration_ms, _, before, link, its_drag in starting.get(stop, ()):
            end_ms = free_ms[link] = max(free_ms[link], host_ms, device_ms) + duration_ms
            waiter = min(max(before, stop), len(tasks))
            needed_ms[waiter] = max(needed_ms[waiter], end_ms)
            if its_drag:
                dragged_until_ms, drag = max(dragged_until_ms, end_ms), its_drag
        device_ms = max(device_ms, needed_ms[stop])
    return max(device_ms, host_ms + data_wait_ms)
