"""A graph as the model alone times it on one GPU, without any measurement."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from optracker.costs.registry import UNKNOWN
from optracker.costs.work import Work
from optracker.devices import Device
from optracker.prediction.graph import Action, Exchange, Graph, Stage
from optracker.prediction.libraries import Libraries
from optracker.prediction.replay import Task, Transfer
from optracker.prediction.timing.calibrated import corrections
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.collectives import collective_ms
from optracker.prediction.timing.host import Lowered, time_host
from optracker.prediction.timing.kernels import time_kernel
from optracker.prediction.timing.spreads import is_grouped
from optracker.prediction.timing.terms import Target
from optracker.trace import Operation, Step

# NCCL's kernels take SMs and bandwidth from those beside them. Judged: one GPU cannot show it.
DRAG = 0.15


class Timed(NamedTuple):
    """Some kernels, summed.

    Attributes:
        compute_ms: The part of the device time in kernels that arithmetic limits, not memory.
        unmodelled_ms: The part in kernels that have no cost rule.
        product_flops: Of matmuls, convolutions and attention, by the format in which they run.
        grouped_ms: The part in grouped convolutions, whose time is least sure.
    """

    task: Task = Task(0.0, 0.0)
    compute_ms: float = 0.0
    unmodelled_ms: float = 0.0
    flops: float = 0.0
    moved_bytes: float = 0.0
    launches: float = 0.0
    product_flops: Mapping[str, float] = {}
    grouped_ms: float = 0.0

    @property
    def counted_flops(self) -> float:
        return sum(self.product_flops.values()) or self.flops

    def plus(self, more: "Timed", times: float = 1) -> "Timed":
        a, b = self.task, more.task
        task = Task(
            a.host_ms + times * b.host_ms, a.device_ms + times * b.device_ms, a.syncs or b.syncs
        )
        products = dict(self.product_flops)
        for dtype, flops in more.product_flops.items():
            products[dtype] = products.get(dtype, 0) + times * flops
        return Timed(
            task,
            self.compute_ms + times * more.compute_ms,
            self.unmodelled_ms + times * more.unmodelled_ms,
            self.flops + times * more.flops,
            self.moved_bytes + times * more.moved_bytes,
            self.launches + times * more.launches,
            products,
            self.grouped_ms + times * more.grouped_ms,
        )


class Entry(NamedTuple):
    """Equal nodes of a step. `op` is the operation of the first."""

    timed: Timed
    runs: float
    stage: Stage
    op: Operation


class TimedStep:
    """`tasks` and `transfers` are what the replay gets. `entries` hold the same, for summing."""

    def __init__(
        self,
        step: Step,
        graph: Graph,
        tasks: list[Task],
        transfers: list[Transfer],
        entries: list[Entry],
        operations: list[Timed] | None = None,
    ) -> None:
        self.step, self.graph, self.entries = step, graph, entries
        self.tasks, self.transfers = tasks, transfers
        self._operations = operations

    @property
    def operations(self) -> list[Timed]:
        """For each recorded operation, all the nodes that count for it."""
        if self._operations is None:
            numbers: list[tuple[int, ...]] = [()] * len(self.step.operations)
            kinds, _, order, _ = _schedule(self.graph)
            for node, number in zip(self.graph.nodes, order, strict=True):
                numbers[node.op] += (number,)
            sums = dict.fromkeys(numbers, Timed())
            for alike in sums:
                for number in alike:
                    sums[alike] = sums[alike].plus(self.entries[number].timed, kinds[number].times)
            self._operations = [sums[alike] for alike in numbers]
        return self._operations


class _Kind(NamedTuple):
    action: Action
    stage: Stage
    times: int
    op: int


class _Schedule(NamedTuple):
    """What is the same on every GPU.

    Attributes:
        order: For each node, its position in `kinds`.
        exchanges: Each with the position of its node, and of the first node that waits for it.
    """

    kinds: list[_Kind]
    counts: Counter[int]
    order: list[int]
    exchanges: list[tuple[Exchange, int, int]]


def _schedule(graph: Graph) -> _Schedule:
    if "schedule" not in graph.derived:
        # Syncs and unmodelled kernels are reported by their operation, so each is its own kind.
        named = {a for a in graph.actions if a.syncs or any(w.kind == UNKNOWN for w in a.works)}
        numbers: dict[object, int] = {}
        kinds: list[_Kind] = []
        order = []
        for node in graph.nodes:
            key = node.action, node.stage, node.times, node.action in named and node.op
            number = numbers.get(key)
            if number is None:
                number = numbers[key] = len(kinds)
                kinds.append(_Kind(node.action, node.stage, node.times, node.op))
            order.append(number)
        graph.derived["schedule"] = _Schedule(kinds, Counter(order), order, exchanges_of(graph))
    schedule: _Schedule = graph.derived["schedule"]
    return schedule


def exchanges_of(graph: Graph) -> list[tuple[Exchange, int, int]]:
    found: list[tuple[Exchange, int, int]] = []
    pending: dict[int, int] = {}
    for at, node in enumerate(graph.nodes if any(a.exchange for a in graph.actions) else ()):
        for value in node.reads if pending else ():
            if (number := pending.pop(value, None)) is not None:
                found[number] = (*found[number][:2], at)
        if node.action.exchange:
            pending |= dict.fromkeys(node.writes, len(found))
            found.append((node.action.exchange, at, len(graph.nodes)))
    return found


def launches(graph: Graph, libraries: Libraries) -> list[Lowered]:
    """For each recorded operation, the kernels of all nodes that count for it."""
    kernels = {action: libraries.launch(action.works) for action in graph.actions}
    found = [Lowered((), "fused")] * len(graph.operations)
    for node in graph.nodes:
        (works, dispatch, syncs), action = found[node.op], node.action
        dispatch = action.dispatch if dispatch == "fused" else dispatch
        found[node.op] = Lowered(
            works + kernels[action] * node.times, dispatch, syncs or action.syncs
        )
    return found


def time_graph(
    step: Step, graph: Graph, libraries: Libraries, target: Target, fitted: Coefficients
) -> TimedStep:
    kinds, counts, order, exchanges = _schedule(graph)

    @cache
    def timed(works: tuple[Work, ...], dispatch: str, syncs: bool) -> Timed:
        return _time(Lowered(libraries.launch(works), dispatch, syncs), target, fitted)

    entries, tasks = [], []
    for number, (action, stage, times, op) in enumerate(kinds):
        each = timed(action.works, action.dispatch, action.syncs)
        if action.exchange:
            each = each.plus(Timed(Task(action.exchange.host_ms, 0.0)))
        entries.append(Entry(each, counts[number] * times, stage, step.operations[op]))
        tasks.append(Task(times * each.task.host_ms, times * each.task.device_ms, action.syncs))
    durations_ms = {each: _exchange_ms(each, target.device) for each in {e[0] for e in exchanges}}
    transfers = [
        Transfer(durations_ms[each] * graph.nodes[at].times, at, before, each.group, DRAG)
        for each, at, before in exchanges
    ]
    return TimedStep(step, graph, [tasks[number] for number in order], transfers, entries)


def _exchange_ms(exchange: Exchange, device: Device) -> float:
    collective, size_bytes, (gpus, nodes, sharers), _ = exchange
    if sharers > 1:
        network_gb_per_s = max(device.network_gb_per_s / sharers, 0.001)
        gpus_per_node = max(device.gpus_per_node // sharers, 1)
        device = replace(device, network_gb_per_s=network_gb_per_s, gpus_per_node=gpus_per_node)
    # A last node that is not full is as slow as a full one.
    return collective_ms(collective, size_bytes, device, -(-gpus // nodes) * nodes, nodes)


def _time(lowered: Lowered, target: Target, fitted: Coefficients) -> Timed:
    corrected = corrections(target.device, fitted)
    device_ms = compute_ms = unmodelled_ms = flops = moved_bytes = launches = grouped_ms = 0.0
    product_flops: dict[str, float] = {}
    for work in lowered.works:
        ms, compute_bound = time_kernel(work, target, fitted)
        ms *= corrected.of(work)
        device_ms += ms
        compute_ms += ms * compute_bound
        unmodelled_ms += ms * (work.kind == UNKNOWN)
        flops += work.flops
        moved_bytes += work.moved_bytes
        launches += work.launches
        if work.is_product:
            product_flops[work.dtype] = product_flops.get(work.dtype, 0) + work.flops
            grouped_ms += ms * is_grouped(work)
    task = Task(corrected.host * time_host(lowered, target, fitted), device_ms, lowered.syncs)
    return Timed(
        task, compute_ms, unmodelled_ms, flops, moved_bytes, launches, product_flops, grouped_ms
    )
