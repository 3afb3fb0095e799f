"""A graph as the model alone times it on one GPU, without any measurement."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, cast

from optracker.costs.registry import UNKNOWN
from optracker.devices import Device
from optracker.prediction.graph import Action, CollectiveOp, Graph, Stage
from optracker.prediction.graph.unfold import Issued, collectives_of, unfolded, unfolded_operations
from optracker.prediction.libraries import Libraries
from optracker.prediction.simulate.offload import host_transfers
from optracker.prediction.simulate.replay import Order, Replay, Task, Transfer
from optracker.prediction.timing.calibrated import corrections
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.collectives import Collective, collective_ms
from optracker.prediction.timing.evidence import kernel_doubt
from optracker.prediction.timing.host import Launch, lines_by_dispatch, time_host
from optracker.prediction.timing.kernels import time_kernel
from optracker.prediction.timing.offload import HOST_OPS
from optracker.prediction.timing.terms import Target
from optracker.trace import Operation, Step
from optracker.trace.caching import computed_once

if TYPE_CHECKING:
    from optracker.prediction.simulate.rows import Row

# NCCL's kernels take SMs and bandwidth from those beside them. Two traces on A100s show this much.
DRAG = 0.25


class KernelTime(NamedTuple):
    """Some kernels, summed.

    Attributes:
        compute_ms: The part of the device time in kernels that arithmetic limits, not memory.
        unmodelled_ms: The part in kernels that have no cost rule.
        product_flops: Of matmuls, convolutions and attention, by the format in which they run.
        spread_ms: Each kernel's time multiplied by its spread.
        thin_ms: The part in each class of kernel that few timings stand behind.
    """

    task: Task = Task(0.0, 0.0)
    compute_ms: float = 0.0
    unmodelled_ms: float = 0.0
    flops: float = 0.0
    moved_bytes: float = 0.0
    launches: float = 0.0
    product_flops: Mapping[str, float] = {}
    spread_ms: float = 0.0
    thin_ms: Mapping[str, float] = {}

    @property
    def counted_flops(self) -> float:
        return sum(self.product_flops.values()) or self.flops

    @property
    def spread(self) -> float:
        return self.spread_ms / (self.task.device_ms or 1)

    def plus(self, more: "KernelTime", times: float = 1) -> "KernelTime":
        a, b = self.task, more.task
        task = Task(
            a.host_ms + times * b.host_ms, a.device_ms + times * b.device_ms, a.syncs or b.syncs
        )
        return KernelTime(
            task,
            self.compute_ms + times * more.compute_ms,
            self.unmodelled_ms + times * more.unmodelled_ms,
            self.flops + times * more.flops,
            self.moved_bytes + times * more.moved_bytes,
            self.launches + times * more.launches,
            _summed(self.product_flops, more.product_flops, times),
            self.spread_ms + times * more.spread_ms,
            _summed(self.thin_ms, more.thin_ms, times),
        )


def _summed(a: Mapping[str, float], b: Mapping[str, float], times: float) -> Mapping[str, float]:
    return {**a, **{key: a.get(key, 0) + times * b[key] for key in b}} if b else a


class EqualNodes(NamedTuple):
    """Equal nodes of a step. `op` is the operation of the first."""

    timed: KernelTime
    runs: float
    stage: Stage
    op: Operation


class TimedStep:
    """A step on one GPU. `entries` hold the times of `replay` in a form that is easy to sum.

    A step that was scaled from a measured one brings its `operations`, and lists its own `rows`.
    """

    def __init__(
        self,
        step: Step,
        graph: Graph,
        replay: Replay,
        entries: list[EqualNodes],
        operations: list[KernelTime] | None = None,
        rows: "Callable[[], list[Row]] | None" = None,
    ) -> None:
        self.step, self.graph, self.replay, self.entries = step, graph, replay, entries
        self._operations, self.rows = operations, rows
        self._sums: dict[tuple[int, ...], KernelTime] = {}

    @property
    def operations(self) -> list[KernelTime]:
        """The time of each recorded operation, from all the nodes that count for it."""
        if self._operations is None:
            places: list[tuple[int, ...]] = [()] * len(self.step.operations)
            for place, op in enumerate(unfolded_operations(self.graph)):
                places[op] += (place,)
            self._operations = list(map(self.time_at, places))
        return self._operations

    def time_at(self, places: Iterable[int]) -> KernelTime:
        """The modelled time of the nodes at some places of the unfolded graph."""
        numbers = tuple(map(self._kind_at.__getitem__, places))
        if numbers not in self._sums:
            total, kinds = KernelTime(), _schedule(self.graph).kinds
            for number in numbers:
                total = total.plus(self.entries[number].timed, kinds[number].times)
            self._sums[numbers] = total
        return self._sums[numbers]

    @cached_property
    def _kind_at(self) -> list[int]:
        pieces, sequence = _schedule(self.graph).order
        return [number for _, piece in sequence for number in pieces[piece]]


class _Kind(NamedTuple):
    action: Action
    launch: Launch
    stage: Stage
    times: int
    op: int


class _Schedule(NamedTuple):
    """The part of timing a graph that is the same on every GPU.

    Attributes:
        counts, order: Of the unfolded graph's nodes, each given by its position in `kinds`.
        collectives: Each with the number of equal runs that it stands for.
    """

    kinds: list[_Kind]
    counts: Counter[int]
    order: Order
    collectives: list[tuple[Issued, int]]


@computed_once
def _schedule(graph: Graph) -> _Schedule:
    # Syncs and unmodelled kernels are reported by their operation, so each is its own kind.
    named = {a for a in graph.actions if a.syncs or any(w.kind == UNKNOWN for w in a.works)}
    numbers: dict[object, int] = {}
    kinds: list[_Kind] = []
    kind_of, lines = [], lines_by_dispatch(graph.operations)
    for node in graph.nodes:
        key = node.action, node.stage, node.times, node.action in named and node.op
        number = numbers.get(key)
        if number is None:
            number = numbers[key] = len(kinds)
            action = node.action
            launch = Launch(
                action.works, action.dispatch, action.syncs, lines.get(action.dispatch, 0)
            )
            kinds.append(_Kind(action, launch, node.stage, node.times, node.op))
        kind_of.append(number)
    nodes, _, cuts = unfolded(graph)
    issued = collectives_of(graph)
    order = Order.of(list(map(kind_of.__getitem__, nodes)), (each[1:] for each in issued), cuts)
    counts: Counter[int] = Counter()
    for piece, runs in Counter(piece for _, piece in order.sequence).items():
        counts.update({kind: n * runs for kind, n in Counter(order.pieces[piece]).items()})
    collectives = [(each, graph.nodes[nodes[each.start]].times) for each in issued]
    return _Schedule(kinds, counts, order, collectives)


def launches(graph: Graph, libraries: Libraries) -> Iterator[tuple[int, Launch]]:
    """What the host launches, in order, each with the recorded operation that it counts for."""
    kinds, _, (pieces, sequence), _ = _schedule(graph)
    chosen = [each.launch._replace(works=libraries.launch(each.launch.works)) for each in kinds]
    numbers = (number for _, piece in sequence for number in pieces[piece])
    for number, op in zip(numbers, unfolded_operations(graph), strict=True):
        yield from [(op, chosen[number])] * kinds[number].times


def time_graph(
    step: Step,
    graph: Graph,
    libraries: Libraries,
    target: Target,
    fitted: Coefficients,
    machine: Device,
) -> TimedStep:
    """`target` runs the kernels, and `machine` has the links."""
    kinds, counts, order, collectives = _schedule(graph)

    entries, tasks = [], []
    for number, (action, launch, stage, times, op) in enumerate(kinds):
        each = _time(launch, libraries, target, fitted)
        if action.collective:
            each = each.plus(KernelTime(Task(action.collective.host_ms, 0.0)))
        entries.append(EqualNodes(each, counts[number] * times, stage, step.operations[op]))
        tasks.append(Task(times * each.task.host_ms, times * each.task.device_ms, action.syncs))
    transfers = []
    for issued, times in collectives:
        collective, start, wait = issued
        if collective.kind in HOST_OPS:
            transfers += host_transfers(graph, issued, times, machine)
            continue
        duration_on = partial(_collective_ms, collective, times)
        transfers.append(
            Transfer(duration_on(machine), start, wait, collective.group.link, DRAG, duration_on)
        )
    return TimedStep(step, graph, Replay(tasks, transfers, order), entries)


@lru_cache(maxsize=4096)
def _collective_ms(collective: CollectiveOp, times: int, device: Device) -> float:
    _, size_bytes, (gpus, nodes, sharers), _ = collective
    kind = cast(Collective, collective.kind)
    if sharers > 1:
        network_gb_per_s = max(device.network_gb_per_s / sharers, 0.001)
        gpus_per_node = max(device.gpus_per_node // sharers, 1)
        device = replace(device, network_gb_per_s=network_gb_per_s, gpus_per_node=gpus_per_node)
    # A last node that is not full is as slow as a full one.
    return times * collective_ms(kind, size_bytes, device, -(-gpus // nodes) * nodes, nodes)


@lru_cache(maxsize=65536)
def _time(call: Launch, libraries: Libraries, target: Target, fitted: Coefficients) -> KernelTime:
    launch = call._replace(works=libraries.launch(call.works))
    corrected = corrections(target.device, fitted)
    device_ms = compute_ms = unmodelled_ms = flops = moved_bytes = launches = spread_ms = 0.0
    product_flops: dict[str, float] = {}
    thin_ms: dict[str, float] = {}
    for work in launch.works:
        ms, compute_bound = time_kernel(work, target, fitted)
        ms *= corrected.of(work)
        spread, thin = kernel_doubt(work, target, fitted, corrected.classes)
        spread_ms += ms * spread
        if thin:
            thin_ms[thin] = thin_ms.get(thin, 0) + ms
        device_ms += ms
        compute_ms += ms * compute_bound
        unmodelled_ms += ms * (work.kind == UNKNOWN)
        flops += work.flops
        moved_bytes += work.moved_bytes
        launches += work.launches
        if work.is_product:
            product_flops[work.dtype] = product_flops.get(work.dtype, 0) + work.flops
    task = Task(corrected.host * time_host(launch, target, fitted), device_ms, launch.syncs)
    figures = compute_ms, unmodelled_ms, flops, moved_bytes, launches
    return KernelTime(task, *figures, product_flops, spread_ms, thin_ms)
