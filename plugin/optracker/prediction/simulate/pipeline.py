"""The ranks of a pipeline, each with a host and a device, which wait for each other's messages."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from optracker.prediction.graph import Action, CollectiveOp, Graph, Group, Node, Value
from optracker.prediction.passes.parallel.collectives import waiting
from optracker.prediction.passes.parallel.cutting import BACKWARD_END, RECEIVE
from optracker.prediction.simulate.replay import Replay, Task, Transfer
from optracker.prediction.simulate.schedules import Schedule, in_order
from optracker.trace import Call
from optracker.trace.caching import computed_once

_HOST_MS = 0.2  # judged: the schedule's Python for one turn, with its receive and its send
_LATE_MS = 1e7  # longer than any segment takes
_EXACT_ROUNDS = 6  # Each round of a longer schedule adds as much as the one before.
_BACKWARD = ("backward", "rerun")


class Batch(NamedTuple):
    """The positions at which a micro-batch's forward pass and backward pass start, and it ends."""

    start: int
    turn: int
    end: int


@computed_once
def batches_of(stage: Graph) -> list[Batch]:
    """A stage's graph holds its first micro-batch, and its last if there are more."""
    nodes, found, start = stage.nodes, [], 0
    for at, node in enumerate(nodes):
        if node.action.call == BACKWARD_END.call:
            turn = next(p for p in range(start, at + 1) if nodes[p].stage in _BACKWARD)
            later = (p for p in range(at, len(nodes)) if nodes[p].stage not in _BACKWARD)
            found.append(Batch(start, turn, start := next(later, len(nodes))))
    return found or [Batch(0, len(nodes), len(nodes))]


@computed_once
def segments_of(stage: Graph) -> list[Graph]:
    """What a stage runs between two messages. Equal segments are one graph.

    They are: its first forward pass and a later one, its first backward pass and a later one, and
    the last backward pass with the reduction and the update.
    """
    nodes, first, last = stage.nodes, batches_of(stage)[0], batches_of(stage)[-1]
    passes = [nodes[each.start : each.turn] for each in (first, last)]
    passes += [nodes[each.turn : each.end] for each in (first, last)]
    runs = [tuple(node for node in each if node.batches != "last") for each in passes]
    runs.append(tuple(nodes[last.turn :]))
    # The first collective stands for the message that the kernels wait for.
    op = next(node.op for node in nodes if node.action.call == RECEIVE.call)
    gate = Node(_collective(0.0), op, "other", writes=(len(stage.values),))
    start = gate, waiting(gate, gate.writes), gate.beside(_collective(_HOST_MS))
    values = [*stage.values, Value(0)]
    known: dict[tuple[Action, ...], Graph] = {}
    return [
        known.setdefault(
            tuple(a for a, *_ in run if a.works or a.collective or a.syncs),
            replace(stage, nodes=[*start, *run], values=values),
        )
        for run in runs
    ]


def _collective(host_ms: float) -> Action:
    return Action(Call(""), collective=CollectiveOp("all_reduce", 0, Group(1), host_ms))


class _Delays(NamedTuple):
    """How long after the host's and the device's start of a segment each of them ends."""

    host_ms: float
    host_after_device_ms: float
    device_after_host_ms: float
    device_ms: float

    @classmethod
    def of(cls, segment: Replay, communicates: bool) -> "_Delays":
        """They are read off replays in which the message, or the next batch, is very late."""
        gate, _, *transfers = segment.transfers
        transfers = transfers if communicates else []
        early, late = copy.copy(segment), copy.copy(segment)
        early.transfers, late.transfers = transfers, [Transfer(_LATE_MS, *gate[1:3]), *transfers]
        device = early.time_ms(), late.time_ms() - _LATE_MS
        if not segment.syncs:
            return cls(segment.host_ms, -math.inf, *device)
        return cls(
            early.time_ms(_LATE_MS) - _LATE_MS, late.time_ms(_LATE_MS) - 2 * _LATE_MS, *device
        )


class PipelineReplay(Replay):
    """One step of all ranks. Its host time is the mean of theirs.

    Args:
        segments: The distinct ones of all stages.
        stages: For each stage, the positions of its segments, as `segments_of` lists them.
        messages: What each stage but the last sends to the next. As much comes back.
    """

    def __init__(
        self,
        schedule: Schedule,
        segments: Sequence[Replay],
        stages: Sequence[Sequence[int]],
        messages: Sequence[Transfer],
    ) -> None:
        self._schedule, self._segments = schedule, segments
        self._stages, self._messages = stages, messages
        self._ends_ms: dict[tuple[bool, bool], tuple[float, float]] = {}
        self._delays: dict[bool, list[_Delays]] = {}

    @cached_property
    def _runs(self) -> list[tuple[Replay, float]]:
        """Each segment, and how often a mean rank runs it."""
        batches, counts = self._schedule.batches, Counter[int]()
        for numbers in self._stages:
            runs = 1, batches - 1, min(batches - 1, 1), max(batches - 2, 0), 1
            for number, count in zip(numbers, runs, strict=True):
                counts[number] += count
        return [(self._segments[n], count / self._schedule.ranks) for n, count in counts.items()]

    @cached_property
    def transfers(self) -> list[Transfer]:  # type: ignore[override]
        """Those of a mean rank, as one."""
        sent_ms = sum(each.duration_ms for each in self._messages) * 2 * self._schedule.batches
        own_ms = sum(runs * t.duration_ms for each, runs in self._runs for t in each.transfers[2:])
        return [Transfer(own_ms + sent_ms / self._schedule.ranks, -1, 0)]

    @property
    def host_ms(self) -> float:
        return sum(runs * segment.host_ms for segment, runs in self._runs)

    @cached_property
    def syncs(self) -> bool:
        return any(segment.syncs for segment in self._segments)

    def changed(self, change: Callable[[Task], Task]) -> "PipelineReplay":
        segments = [segment.changed(change) for segment in self._segments]
        return PipelineReplay(self._schedule, segments, self._stages, self._messages)

    def on_links_of(self, device: object) -> "PipelineReplay":
        segments = [segment.on_links_of(device) for segment in self._segments]
        messages = [message.on_links_of(device) for message in self._messages]
        return PipelineReplay(self._schedule, segments, self._stages, messages)

    def time_ms(self, data_wait_ms: float = 0, communicates: bool = True) -> float:
        """Without communication the ranks still wait for each other's results."""
        host_ms, device_ms = self._ends(communicates, waits=True)
        return max(device_ms, host_ms + data_wait_ms)

    @property
    def bubble_ms(self) -> float:
        """How long a mean rank waits for the others, with links that take no time."""
        return max(self.time_ms(communicates=False) - max(self._ends(False, waits=False)), 0.0)

    def _ends(self, communicates: bool, waits: bool) -> tuple[float, float]:
        if (key := (communicates, waits)) not in self._ends_ms:
            schedule = self._schedule
            if schedule.shortened(_EXACT_ROUNDS) == schedule:
                self._ends_ms[key] = self._run(schedule, *key)
            else:
                short, long = schedule.shortened(2), schedule.shortened(4)
                more = (schedule.batches - long.batches) / (long.batches - short.batches)
                pairs = zip(self._run(short, *key), self._run(long, *key), strict=True)
                host_ms, device_ms = (b + more * (b - a) for a, b in pairs)
                self._ends_ms[key] = host_ms, device_ms
        return self._ends_ms[key]

    def _run(self, schedule: Schedule, communicates: bool, waits: bool) -> tuple[float, float]:
        """When the last host and the last device end, or mean ones if no rank `waits`.

        Plain 1F1B posts a receive when it needs the message, and waits for it. An interleaved
        schedule posts it early. A stage's last gradient leaves before it reduces and updates.
        """
        if communicates not in self._delays:
            self._delays[communicates] = [_Delays.of(each, communicates) for each in self._segments]
        delays = [[self._delays[communicates][n] for n in numbers] for numbers in self._stages]
        messages_ms = [each.duration_ms * communicates for each in self._messages]
        ranks, last, blocks = schedule.ranks, schedule.batches - 1, schedule.stages_per_rank == 1
        hosts, devices, host_tails, device_tails = ([0.0] * ranks for _ in range(4))
        ends: list[float] = []
        for (stage, backward, batch), sender in in_order(schedule):
            rank = stage % ranks
            host, device = hosts[rank], devices[rank]
            if waits and sender is not None:
                sent = ends[sender]
                device = device if device > sent else sent
                arrival = (device if blocks else sent) + messages_ms[stage - 1 + backward]
                device = device if device > arrival else arrival
            a, b, c, d = delays[stage][2 * backward + (batch > 0)]
            hosts[rank], devices[rank] = max(host + a, device + b), max(host + c, device + d)
            ends.append(devices[rank])
            if backward and batch == last:
                a, b, c, d = delays[stage][-1]
                host_tails[rank] += max(host + a, device + b) - hosts[rank]
                device_tails[rank] += max(host + c, device + d) - devices[rank]
        hosts = [sum(pair) for pair in zip(hosts, host_tails, strict=True)]
        devices = [max(h, d + t) for h, d, t in zip(hosts, devices, device_tails, strict=True)]
        return (max(hosts), max(devices)) if waits else (sum(hosts) / ranks, sum(devices) / ranks)
