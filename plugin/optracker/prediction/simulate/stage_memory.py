"""The memory of a pipeline's fullest rank, which holds the micro-batches that are in flight."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from optracker.devices import Device
from optracker.prediction.graph import UNKNOWN, Graph, Value
from optracker.prediction.memory import Holder, Memory, Moment
from optracker.prediction.simulate import memory as plain
from optracker.prediction.simulate.holders import one_name
from optracker.prediction.simulate.pipeline import Batch, batches_of
from optracker.prediction.simulate.schedules import Schedule, in_flight
from optracker.trace.caching import computed_once


class Stage(NamedTuple):
    """Stages with equal blocks share a `graph`. `names` has this one's for the graph's blocks."""

    graph: Graph
    names: Mapping[str, str]


class _Profile(NamedTuple):
    """A stage with one micro-batch in flight.

    Attributes:
        resting, flying: The bytes of each life after the last forward pass: of those that outlast
            the micro-batch, and of those that belong to it.
        batch_peak_bytes: The most while micro-batches run. The update may need more.
        slack_bytes: What the allocator adds.
    """

    lives: list[plain.Life]
    resting: list[float]
    flying: list[float]
    resting_bytes: float
    flying_bytes: float
    batch_peak_bytes: float
    peak_bytes: float
    slack_bytes: float


def fullest_memory(
    stages: Sequence[Stage], schedule: Schedule, device: Device, gpus: int
) -> Memory:
    ranks = schedule.ranks

    def height_bytes(moment: tuple[int, int, tuple[int, ...]]) -> float:
        rank, running, counts = moment
        profiles = [_profile(stage.graph) for stage in stages[rank::ranks]]
        own = profiles[running]
        flying_bytes = sum(n * each.flying_bytes for n, each in zip(counts, profiles, strict=True))
        peak_bytes = max(own.batch_peak_bytes + flying_bytes - own.flying_bytes, own.peak_bytes)
        others_bytes = sum(each.resting_bytes for each in profiles) - own.resting_bytes
        return peak_bytes + others_bytes + max(each.slack_bytes for each in profiles)

    moments = [(rank, *each) for rank in range(ranks) for each in sorted(in_flight(schedule, rank))]
    rank, running, counts = max(moments, key=height_bytes)
    others = list(zip(stages[rank::ranks], counts, strict=True))
    own, count = others.pop(running)
    graph, end = own.graph, _end_of_flight(own.graph)
    lives = [*_profile(graph).lives, *_more_batches(graph, count, schedule.batches)]
    for other, its_count in others:
        lives += _beside(other.graph, its_count, end, len(graph.nodes))
    memory = plain.memory_at(plain.peak_of(graph, lives), graph, lives, device, gpus)
    memory.list_holders = partial(_holders, own, lives, others)
    memory.list_moments, memory.rank = partial(_moments, memory.list_moments, own.names), rank
    return memory


def _holders(own: Stage, lives: list[plain.Life], others: list[tuple[Stage, int]]) -> list[Holder]:
    """`others` are the rank's other stages, each with its micro-batches in flight."""
    _, node, copy = plain.highest(own.graph, lives)
    held = [(own, lives, plain.bytes_alive(own.graph, lives, node, copy))]
    for other, count in others:
        its_lives, resting, flying, *_ = _profile(other.graph)
        times = count if node <= _end_of_flight(own.graph) else 0
        held.append(
            (other, its_lives, iter([a + b * times for a, b in zip(resting, flying, strict=True)]))
        )
    return [
        _named_holder(holder, stage.names)
        for stage, its_lives, sizes in held
        for holder in plain.holders_among(stage.graph, its_lives, sizes)
    ]


def _moments(course: Callable[[], list[Moment]], names: Mapping[str, str]) -> list[Moment]:
    return [each._replace(module=each.module and _named(each.module, names)) for each in course()]


@computed_once
def _profile(graph: Graph) -> _Profile:
    lives, batch = plain.lives_of(graph), batches_of(graph)[-1]
    alive = list(plain.bytes_alive(graph, lives, max(batch.turn - 1, 0), 0))
    flying = [size * _belongs(life, batch) for life, size in zip(lives, alive, strict=True)]
    resting = [size - part for size, part in zip(alive, flying, strict=True)]
    early = [life for life in lives if life[1] <= _end_of_flight(graph)]
    peak = plain.peak_of(graph, lives)
    return _Profile(
        *(lives, resting, flying, sum(resting), sum(flying)),
        *(plain.highest(graph, early)[0], sum(peak.parts)),
        peak.pools_bytes - sum(peak.parts) + plain.LARGEST_SLACK * peak.largest_bytes,
    )


def _belongs(life: plain.Life, batch: Batch) -> bool:
    """Whether a micro-batch's forward pass makes a value for itself or for its backward pass."""
    return batch.start <= life[1] < batch.turn < batch.end and life[3] < batch.end


@computed_once
def _end_of_flight(graph: Graph) -> int:
    """The last backward pass's last node. The reduction that may follow has no activations."""
    positions = reversed(range(batches_of(graph)[-1].end))
    return next(at for at in positions if graph.nodes[at].batches != "last")


def _more_batches(graph: Graph, count: int, batches: int) -> Iterator[plain.Life]:
    """The graph's first forward pass stands for `count`, which stay until its last backward pass.

    One of them ends sooner, if there is no micro-batch left to take its place.
    """
    lives, first = _profile(graph).lives, batches_of(graph)[0]
    staying = max(min(count, batches - 1) - 1, 0)
    ends = {_end_of_flight(graph): staying}
    ends[first.end - 1] = ends.get(first.end - 1, 0) + count - 1 - staying
    alive = plain.bytes_alive(graph, lives, max(first.turn - 1, 0), 0)
    for life, size_bytes in zip(lives, alive, strict=True):
        if size_bytes and _belongs(life, first):
            value, at, *_, number = life
            each_bytes = size_bytes / graph.copies_of(graph.nodes[at])
            for end, times in ends.items():
                if times:
                    yield value, at, each_bytes * times, end, size_bytes * times, number


def _beside(other: Graph, count: int, end: int, last: int) -> Iterator[plain.Life]:
    """Another stage of the rank, as a few nameless values."""
    lives, resting, flying, *_ = _profile(other)
    sizes = Counter[tuple[str, str, bool]]()
    for (value, *_), resting_bytes, flying_bytes in zip(lives, resting, flying, strict=True):
        sizes[value.role, value.stream, False] += round(resting_bytes)
        sizes[value.role, value.stream, True] += round(flying_bytes * count)
    for (role, stream, flies), size_bytes in sizes.items():
        value = Value(0, role=role, stream=stream)
        yield value, -1, size_bytes, end if flies else last, size_bytes, UNKNOWN


def _named(module: str, names: Mapping[str, str]) -> str:
    block = next((each for each in names if f"{module}.".startswith(f"{each}.")), None)
    return module if block is None else names[block] + module[len(block) :]


def _named_holder(holder: Holder, names: Mapping[str, str]) -> Holder:
    sizes = tuple((_named(module, names), size) for module, size in holder.module_bytes)
    return holder._replace(module=one_name(dict(sizes)), module_bytes=sizes) if sizes else holder
