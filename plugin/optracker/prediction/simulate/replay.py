"""A host that launches, a device that executes, and links that communicate."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple


class Task(NamedTuple):
    """The host launches it, then the device runs it."""

    host_ms: float
    device_ms: float
    syncs: bool = False  # the host goes on only when the device has finished it


class Transfer(NamedTuple):
    """A collective, or offload's work. Those of one `link` run in turn, beside the kernels.

    Attributes:
        after: The place of the task whose kernels must end first; -1 for none.
        before: The place of the first task that waits for it; past the last for none.
        drag: By how much it lengthens each millisecond of the kernels beside it.
        duration_on: Its milliseconds on another device's links. None if it was measured.
        offload_ms: The time of a copy or an update of offload. Its `duration_ms` is then 0.
    """

    duration_ms: float
    after: int
    before: int
    link: Hashable = None
    drag: float = 0.0
    duration_on: Callable[[Any], float] | None = None
    offload_ms: float = 0.0

    def on_links_of(self, device: object) -> "Transfer":
        if self.duration_on is None:
            return self
        if self.offload_ms:
            return self._replace(offload_ms=self.duration_on(device))
        return self._replace(duration_ms=self.duration_on(device))


class Order(NamedTuple):
    """The tasks of a step by their numbers, cut into pieces. Equal blocks give equal pieces.

    Attributes:
        pieces: The distinct pieces.
        sequence: For each piece of the step, the place after its end and its number in `pieces`.
    """

    pieces: list[tuple[int, ...]]
    sequence: list[tuple[int, int]]

    @classmethod
    def of(
        cls, numbers: Sequence[int], spans: Iterable[tuple[int, int]], cuts: Iterable[int] = ()
    ) -> "Order":
        """Cut the tasks at `cuts`, and wherever a transfer of `spans` starts or is waited for."""
        stops = {place for after, before in spans for place in (after + 1, max(before, after + 1))}
        ends = sorted({min(place, len(numbers)) for place in (*stops, *cuts, len(numbers))})
        known: dict[tuple[int, ...], int] = {}
        sequence = [
            (end, known.setdefault(tuple(numbers[start:end]), len(known)))
            for start, end in pairwise([0, *ends])
        ]
        return cls(list(known), sequence)


class _Piece:
    """Tasks between which no transfer starts or is waited for. They are added up once.

    Without drag, the host and the device each end at the later of two times: the host's start plus
    one constant, and the device's start plus another.
    """

    def __init__(self, tasks: list[Task]) -> None:
        host_ms, device_ms, syncs = zip(*tasks, strict=True) if tasks else ((), (), ())
        self._tasks, self.host_ms = tasks, sum(host_ms)
        self._after_host = _run(tasks, 0.0, -math.inf)
        self._syncs = any(syncs)
        self._after_device = (
            _run(tasks, -math.inf, 0.0) if self._syncs else (-math.inf, sum(device_ms))
        )

    def run(
        self, host_ms: float, device_ms: float, dragged_until_ms: float, drag: float
    ) -> tuple[float, float]:
        """The times at which the host and the device end, if they start at the given ones."""
        host_end_ms = max(host_ms + self._after_host[0], device_ms + self._after_device[0])
        fed_ms, busy_ms = host_ms + self._after_host[1], device_ms + self._after_device[1]
        if max(host_ms, device_ms) >= dragged_until_ms:
            return host_end_ms, max(fed_ms, busy_ms)
        if self._syncs or fed_ms > busy_ms:  # the device may idle, so each kernel's drag differs
            return _run(self._tasks, host_ms, device_ms, dragged_until_ms, drag)
        dragged_ms = min(busy_ms - device_ms, (dragged_until_ms - device_ms) / (1 + drag))
        return host_end_ms, busy_ms + drag * dragged_ms


def _run(
    tasks: list[Task],
    host_ms: float,
    device_ms: float,
    dragged_until_ms: float = -math.inf,
    drag: float = 0.0,
) -> tuple[float, float]:
    for launch_ms, run_ms, syncs in tasks:
        host_ms += launch_ms
        if run_ms:
            if host_ms > device_ms:
                device_ms = host_ms
            if device_ms < dragged_until_ms:
                run_ms += drag * min(run_ms, (dragged_until_ms - device_ms) / (1 + drag))
            device_ms += run_ms
        if syncs and device_ms > host_ms:
            host_ms = device_ms
    return host_ms, device_ms


class Replay:
    """One step that starts on an idle GPU.

    Args:
        transfers: In the order of their `after`.
        order: In which the `tasks` run. By default each runs once, in turn.
    """

    def __init__(
        self, tasks: Sequence[Task], transfers: Sequence[Transfer] = (), order: Order | None = None
    ) -> None:
        spans = ((transfer.after, transfer.before) for transfer in transfers)
        self._tasks, self.transfers = tasks, transfers
        self._order = order or Order.of(range(len(tasks)), spans)
        self._pieces = [_Piece([tasks[n] for n in piece]) for piece in self._order.pieces]

    @property
    def tasks(self) -> list[Task]:
        """The task at each place."""
        pieces, sequence = self._order
        return [self._tasks[number] for _, piece in sequence for number in pieces[piece]]

    @property
    def host_ms(self) -> float:
        return sum([self._pieces[piece].host_ms for _, piece in self._order.sequence])

    @property
    def syncs(self) -> bool:
        return any(task.syncs for task in self._tasks)

    def changed(self, change: Callable[[Task], Task]) -> "Replay":
        return Replay(list(map(change, self._tasks)), self.transfers, self._order)

    def on_links_of(self, device: object) -> "Replay":
        """The same tasks, with each modelled transfer timed again."""
        other = copy.copy(self)
        other.transfers = [each.on_links_of(device) for each in self.transfers]
        return other

    def time_ms(self, data_wait_ms: float = 0, communicates: bool = True) -> float:
        """The next batch is fetched once the host is through, so the last kernels hide that."""
        transfers, started = self.transfers if communicates else (), 0
        last = self._order.sequence[-1][0]
        free_ms: dict[Hashable, float] = defaultdict(float)
        needed_ms: dict[int, float] = {}
        host_ms = device_ms = dragged_until_ms = drag = 0.0
        for end, piece in self._order.sequence:
            host_ms, device_ms = self._pieces[piece].run(host_ms, device_ms, dragged_until_ms, drag)
            while started < len(transfers) and (transfers[started].after < end or end == last):
                duration_ms, _, before, link, its_drag, _, offload_ms = transfers[started]
                started += 1
                duration_ms += offload_ms
                end_ms = free_ms[link] = max(free_ms[link], host_ms, device_ms) + duration_ms
                waiter = min(max(before, end), last)
                needed_ms[waiter] = max(needed_ms.get(waiter, 0.0), end_ms)
                if its_drag:
                    dragged_until_ms, drag = max(dragged_until_ms, end_ms), its_drag
            if end in needed_ms:
                device_ms = max(device_ms, needed_ms[end])
        return max(device_ms, host_ms + data_wait_ms)
