"""Turn addresses, which are reused, into storages, which are not."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from optracker.capture.events import Event, Recording, Sighting
from optracker.trace import Operation, Storage, TensorSpec, dtype_bytes, tensors_in
from optracker.trace.calls import only_delegates
from optracker.trace.steps import Role

_BEFORE_THE_STEP = -1


@dataclass(slots=True)
class _Block:
    position: int
    address: int
    size_bytes: int
    role: Role
    device: str | None
    allocated_ns: int = _BEFORE_THE_STEP
    freed_ns: int | None = None
    dtype: str | None = None
    parameter: int | None = None
    producer: int | None = None
    is_sized: bool = True  # False while the size is only as much as calls were seen to read
    is_shared: bool = False  # between parameters, as a gradient bucket is


class Dataflow:
    """The storages of a step whose operations are `events`."""

    def __init__(self, recording: Recording, events: Sequence[Event]) -> None:
        self._recording = recording
        self._blocks: list[_Block] = []
        self._histories: dict[int, list[_Block]] = {}
        self._outputs: list[list[int]] = [[] for _ in events]
        self._first_call_ns = events[0].start_ns if events else recording.end_ns
        self._replay_allocations()
        self._find_producers(events)
        for sighting in sorted(recording.sightings, key=lambda sighting: sighting.time_ns):
            self._apply(sighting)

    def follow(self, position: int, op: Operation, calls: Sequence[Event], is_node: bool) -> None:
        """Fill in the reads and writes of an operation, given its event and all below it."""
        top = calls[0]
        reads = {call: self._read(call) for call in calls if call.addresses or call is top}
        writes = self._outputs[position]
        for call in calls:
            for address in call.written:
                block = self._find(address, call.start_ns)
                if block is not None and _survives(block, top):
                    writes.append(block.position)
        op.writes = tuple(dict.fromkeys(writes))
        op.reads = tuple(reads[top])
        if is_node:
            every = dict.fromkeys(chain.from_iterable(reads.values()))
            op.reads = tuple([read for read in every if read is not None])
        if top.children and self._blocks and only_delegates(top.name):
            nested = (reads.get(call) or self._read(call) for call in _operators(top))
            op.nested_reads = tuple(chain.from_iterable(nested))

    def parameter_of(self, positions: Sequence[int | None], *roles: Role) -> int | None:
        for position in positions:
            if position is not None:
                block = self._blocks[position]
                if block.role in roles and not block.is_shared:
                    return block.parameter
        return None

    def addresses(self) -> list[int]:
        return [block.address for block in self._blocks]

    def storages(self) -> tuple[Storage, ...]:
        start_ns = self._recording.start_ns
        return tuple(
            Storage(
                block.size_bytes,
                block.role,
                block.dtype,
                None if block.allocated_ns < 0 else max(block.allocated_ns - start_ns, 0) / 1e3,
                None if block.freed_ns is None else max(block.freed_ns - start_ns, 0) / 1e3,
                block.producer,
                block.parameter,
                block.device,
            )
            for block in self._blocks
        )

    def _replay_allocations(self) -> None:
        allocations = sorted(self._recording.allocations, key=lambda item: item.time_ns)
        for time_ns, address, size_bytes, device, dtype in allocations:
            history = self._histories.get(address)
            if history and history[-1].freed_ns is None:
                # If this is no free, the free happened on a thread that was not recorded.
                history[-1].freed_ns = time_ns
            if size_bytes > 0:
                block = _Block(len(self._blocks), address, size_bytes, "activation", device)
                block.allocated_ns, block.dtype = time_ns, dtype
                self._blocks.append(block)
                self._histories.setdefault(address, []).append(block)

    def _find_producers(self, events: Sequence[Event]) -> None:
        starts_ns = [event.start_ns for event in events]
        for block in self._blocks:
            position = bisect_right(starts_ns, block.allocated_ns) - 1
            if position >= 0 and block.allocated_ns <= events[position].end_ns:
                block.producer = position
                if _survives(block, events[position]):
                    self._outputs[position].append(block.position)

    def _find(self, address: int | None, time_ns: int) -> _Block | None:
        history = self._histories.get(address) if address is not None else None
        if not history:
            return None
        block = history[-1]
        if block.allocated_ns > time_ns:
            position = bisect_right(history, time_ns, key=_allocated_ns) - 1
            if position < 0:
                return None
            block = history[position]
        return block if block.freed_ns is None or time_ns <= block.freed_ns else None

    def _discover(self, address: int, time_ns: int, device: str | None) -> _Block:
        """Add a storage whose allocation was not recorded."""
        history = self._histories.setdefault(address, [])
        position = bisect_right(history, time_ns, key=_allocated_ns)
        block = _Block(len(self._blocks), address, 0, "input", device, is_sized=False)
        if position > 0:
            block.allocated_ns = history[position - 1].freed_ns or time_ns
        if position < len(history):
            block.freed_ns = history[position].allocated_ns
        history.insert(position, block)
        self._blocks.append(block)
        return block

    def _apply(self, seen: Sighting) -> None:
        block = self._find(seen.address, seen.time_ns)
        if block is None:
            block = self._discover(seen.address, seen.time_ns, seen.device)
            if seen.role == "input" and seen.time_ns > self._first_call_ns:
                block.allocated_ns = seen.time_ns  # a later batch, loaded during a pause
        if block.role in ("activation", "input"):
            block.role, block.parameter = seen.role, seen.parameter
        elif block.parameter != seen.parameter:
            block.is_shared = True
        block.dtype = seen.dtype
        if not block.is_sized:
            block.size_bytes = max(block.size_bytes, seen.size_bytes)
            if seen.freed_ns is not None:
                block.freed_ns = min(seen.freed_ns, block.freed_ns or seen.freed_ns)

    def _read(self, call: Event) -> list[int | None]:
        specs = tensors_in(call.inputs)
        if not call.addresses:
            return [None] * len(specs) if self._blocks else []
        reads: list[int | None] = []
        for address, spec in zip(call.addresses, specs, strict=True):
            if address is None:
                reads.append(None)
                continue
            block = self._find(address, call.start_ns)
            if block is None:
                block = self._discover(address, call.start_ns, spec.device)
            if block.dtype is None:
                block.dtype = spec.dtype
            if not block.is_sized and block.role == "input":
                block.size_bytes = max(block.size_bytes, _bytes_read(spec))
            reads.append(block.position)
        return reads


def _operators(event: Event) -> Iterator[Event]:
    for child in event.children:
        yield from _operators(child) if only_delegates(child.name) else (child,)


def _allocated_ns(block: _Block) -> int:
    return block.allocated_ns


def _survives(block: _Block, event: Event) -> bool:
    return block.freed_ns is None or block.freed_ns > event.end_ns


def _bytes_read(spec: TensorSpec) -> int:
    """The bytes of a tensor's own elements, which are fewer than its shape says if expanded."""
    if spec.strides is None or not spec.numel:
        return spec.size_bytes
    span = 1 + sum((n - 1) * stride for n, stride in zip(spec.shape, spec.strides, strict=False))
    return min(span, spec.numel) * dtype_bytes(spec.dtype)
