"""Work out allocations from reads, for an allocator that tells the profiler nothing, as a Mac's.

The profiler gives each argument's address, which is reused, and its tensor, which is not. A tensor
that has not been seen yet is new memory, unless it is a view that was just made or an output that
autograd saved. Memory is taken to be freed after its last read.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from optracker.capture.build.outermost import walk
from optracker.capture.events import NODE_PREFIX, Allocation, Event, Sighting
from optracker.trace import TensorSpec, dtype_bytes, tensors_in
from optracker.trace.listing import NO_WORK

_VIEWS = frozenset(
    f"aten::{name}" for name in ("as_strided", "view", "_unsafe_view", "_reshape_alias", "alias")
) | {"aten::detach", "aten::view_as_real", "aten::view_as_complex"}
_LOOK_BACK = 40  # calls, for the one that made a tensor


@dataclass(slots=True, eq=False)
class _Life:
    address: int
    maker: Event | None  # None: it is from before the step
    read_until_ns: int
    size_bytes: int = 0
    device: str = "cpu"
    unseen_views: int = 0
    is_freed: bool = True


def inferred_allocations(
    events: Sequence[Event], tensors: Mapping[Event, Sequence[int]], sightings: Sequence[Sighting]
) -> list[Allocation]:
    """`tensors` identifies, for each event, the tensor behind each of its addresses."""
    follower = _Follower(tensors)
    for sighting in sightings:
        if sighting.role == "optimizer_state":  # an optimizer may be met only at its first update
            follower.sight(sighting)
    pending = sorted(sightings, key=lambda sighting: -sighting.time_ns)
    for call, node in sorted(_calls(events), key=lambda pair: pair[0].start_ns):
        while pending and pending[-1].time_ns < call.start_ns:
            follower.sight(pending.pop())
        follower.follow(call, node)
    for sighting in reversed(pending):
        follower.sight(sighting)
    return follower.allocations()


def _calls(
    events: Iterable[Event], node: Event | None = None
) -> Iterator[tuple[Event, Event | None]]:
    """Yield each outermost operator, and the autograd node that it runs in."""
    for event in events:
        if event.name.startswith(NODE_PREFIX):
            yield from _calls(event.children, event)
        elif "::" in event.name and not event.is_range and "AccumulateGrad" not in event.name:
            yield event, node
        else:
            if not event.is_range:
                yield event, node  # for its arguments
            yield from _calls(event.children, node)


class _Follower:
    def __init__(self, tensors: Mapping[Event, Sequence[int]]) -> None:
        self._tensors = tensors
        self._lives: dict[int, list[_Life]] = defaultdict(list)
        self._by_tensor: dict[tuple[int, int], _Life] = {}
        self._forward: dict[int, Event] = {}  # by sequence number
        self._workers: list[Event] = []  # the calls that may have made a tensor
        self._has_output: set[Event] = set()

    def sight(self, seen: Sighting) -> None:
        lives = self._lives[seen.address]
        if not lives or (lives[-1].maker is not None and seen.role == "input"):
            lives.append(_Life(seen.address, None, seen.time_ns))
        life = lives[-1]
        life.size_bytes, life.is_freed = max(life.size_bytes, seen.size_bytes), False
        if life.maker is None:
            life.read_until_ns = seen.freed_ns or 2**63

    def follow(self, call: Event, node: Event | None) -> None:
        is_operator = call.name.startswith("aten::")
        nested = walk(call) if is_operator else [call]
        for event in nested:
            if node is None and event.sequence is not None:
                self._forward[event.sequence] = call
            specs = tensors_in(event.inputs)
            reads = list(zip(event.addresses, self._tensors.get(event, ()), specs, strict=False))
            for address, tensor, spec in reversed(reads):  # the last argument was made last
                if address is not None:
                    life = self._by_tensor.get((address, tensor))
                    life = life or self._life_of(address, spec, call, event is call, node)
                    self._by_tensor[address, tensor] = life
                    self._read(life, spec, call)
                    life.unseen_views += event.name in _VIEWS
        if is_operator and not call.written and any(_allocates(event) for event in nested):
            self._workers.append(call)

    def allocations(self) -> list[Allocation]:
        found = []
        for lives in self._lives.values():
            free_from_ns = 0
            for life in lives:
                if life.maker is None:
                    continue
                # Inside the call that made it, and after the last life at this address.
                start_ns = max(life.maker.start_ns + 1, free_from_ns + 1)
                free_from_ns = max(life.read_until_ns, start_ns) + 1
                found.append(Allocation(start_ns, life.address, life.size_bytes, life.device))
                if life.is_freed:
                    found.append(Allocation(free_from_ns, life.address, -1, life.device))
        return found

    def _read(self, life: _Life, spec: TensorSpec, call: Event) -> None:
        strides = spec.strides or ()
        span = 1 + sum((n - 1) * stride for n, stride in zip(spec.shape, strides, strict=False))
        life.size_bytes = max(life.size_bytes, span * dtype_bytes(spec.dtype))
        life.read_until_ns = max(life.read_until_ns, call.end_ns)
        life.device = spec.device or life.device
        if life.maker is not None and life.maker is not call:
            self._has_output.add(life.maker)

    def _life_of(
        self, address: int, spec: TensorSpec, call: Event, is_argument: bool, node: Event | None
    ) -> _Life:
        lives = self._lives[address]
        last = lives[-1] if lives else None
        forward = self._forward.get(node.sequence or -1) if node and is_argument else None
        if last is not None:
            is_held = last.read_until_ns > call.start_ns and last.maker is not call
            if is_held or last.unseen_views or (forward is not None and last.maker is forward):
                last.unseen_views = max(last.unseen_views - 1, 0)
                return last
        free_from_ns = last.read_until_ns if last else 0
        maker = call if not is_argument else self._maker_of(spec, free_from_ns, call, node)
        if maker is None and forward is not None and forward.end_ns >= free_from_ns:
            maker = forward  # an output that only backward reads, such as a norm's statistics
        if maker is None and last is not None:
            return last
        lives.append(_Life(address, maker, call.end_ns))
        return lives[-1]

    def _maker_of(
        self, spec: TensorSpec, free_from_ns: int, call: Event, node: Event | None
    ) -> Event | None:
        """The latest call that could have, and best one with no other output and of this size."""
        # A node's calls read only its arguments, what was saved, and each other's results.
        since_ns = node.start_ns if node and call.name.startswith("aten::") else 0
        first = bisect_right(self._workers, max(since_ns, free_from_ns), key=lambda e: e.end_ns)
        return max(
            reversed(self._workers[max(first, len(self._workers) - _LOOK_BACK) :]),
            key=lambda event: (event not in self._has_output, spec.numel in _output_sizes(event)),
            default=None,
        )


def _allocates(event: Event) -> bool:
    is_plain_cast = event.name in ("aten::dropout", "aten::item") and not event.children
    return "empty" in event.name or (event.name not in NO_WORK and not is_plain_cast)


def _output_sizes(event: Event) -> list[int]:
    specs = tensors_in(event.inputs)
    if event.name == "aten::linear" and len(specs) > 1 and specs[0].numel:
        return [specs[0].numel // specs[0].shape[-1] * specs[1].shape[0]]
    return [spec.numel for spec in specs]
