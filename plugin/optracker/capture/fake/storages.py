"""The storages of a dry run: whose values are known, and when each is allocated and freed."""

import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import torch

from optracker.capture import clock
from optracker.capture.events import NODE_PREFIX, Allocation, Event, Recording
from optracker.capture.fake.memory import is_on_gpu, mark_unknown, marks
from optracker.capture.fake.values import Assumptions, refuse_sparse
from optracker.capture.growth.watchlist import SMALLEST_BYTES
from optracker.costs.arguments import scalar_type
from optracker.trace import Call, TensorSpec, tensors_in
from optracker.trace.stand_ins import range_name

_storage_id = torch._C._storage_address  # type: ignore[attr-defined]


@dataclass(slots=True)
class Record:
    address: int  # never used twice
    size_bytes: int
    known: bool  # whether its memory holds the values that a real run would have
    foreign: bool  # made outside the dry run, so never to be written
    watcher: "weakref.ref[torch.UntypedStorage]"
    changed_ns: int  # when it was made, or unknown values were last written to it


class Storages:
    """Stands in for the profiler's memory events, of which hollow tensors cause none."""

    def __init__(self, assumptions: Assumptions) -> None:
        self._assumptions = assumptions
        self._records: dict[int, Record] = {}
        self._addresses = count(1)
        self.restart()

    def restart(self) -> None:
        """Begin a new step."""
        self._assumptions.restart()
        self._count_before = self._count()
        self._transfers_ns: list[int] = []  # when something was copied to or from the GPU
        self.is_muted = False  # what is allocated and freed meanwhile stays out of the step
        self._allocations: list[Allocation] = []
        self._freed_ns: dict[int, int] = {}
        self._seen: dict[int, list[tuple[int, int, bool]]] = {}  # time, address, as an output
        self._scalars: set[int] = set()  # the storages of tensors without dimensions
        self._view_sums_ns: list[int] = []  # when something was added to a view
        self._gathers: dict[int, tuple[int, ...]] = {}  # the shape that indexing gave, by time

    def record(self, tensor: torch.Tensor) -> Record:
        if tensor.layout != torch.strided:
            refuse_sparse()
        record = self._records.get(_storage_id(tensor))
        return record or self._add(tensor, foreign=True)

    def knows(self, tensor: torch.Tensor) -> bool:
        return self.record(tensor).known or tensor.numel() == 0

    def forget(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            record = self.record(tensor)
            if not (record.foreign and "is_unknown" not in marks(tensor)):
                mark_unknown(tensor)
            record.known, record.changed_ns = False, clock.now_ns()

    def note_inputs(self, tensors: list[torch.Tensor]) -> list[Record]:
        records = list(map(self.record, tensors))
        now_ns = clock.now_ns()
        for tensor, record in zip(tensors, records, strict=True):
            self._seen.setdefault(tensor._cdata, []).append((now_ns, record.address, False))
            if not tensor.ndim:
                self._scalars.add(record.address)
        return records

    def note_output(self, tensor: torch.Tensor) -> None:
        """`tensor` is a view of a storage seen before, or the first tensor of a new one."""
        now_ns = clock.now_ns()
        record = self._records.get(_storage_id(tensor))
        if record is None:
            record = self._add(tensor, foreign=False)
            if record.size_bytes and not self.is_muted:
                dtype = str(tensor.dtype).removeprefix("torch.")
                device = self.device_type(tensor)
                taken = Allocation(now_ns, record.address, record.size_bytes, device, dtype)
                self._allocations.append(taken)
        self._seen.setdefault(tensor._cdata, []).append((now_ns, record.address, True))

    def note_sum(self, summand: torch.Tensor) -> None:
        if summand._is_view():
            self._view_sums_ns.append(clock.now_ns())

    def note_transfer(self) -> None:
        self._transfers_ns.append(clock.now_ns())

    def note_scratch(self, size_bytes: int) -> None:
        """A real kernel would take this much for a moment."""
        address = next(self._addresses)
        for change_bytes in (size_bytes, -size_bytes) if size_bytes and not self.is_muted else ():
            self._allocations.append(Allocation(clock.now_ns(), address, change_bytes))

    def note_gather(self, result: torch.Tensor) -> None:
        self._gathers[clock.now_ns()] = tuple(result.shape)

    def _add(self, tensor: torch.Tensor, foreign: bool) -> Record:
        storage, key = tensor.untyped_storage(), _storage_id(tensor)
        known = "is_unknown" not in vars(storage)
        watcher = weakref.ref(storage, lambda _: self._release(key))
        record = Record(
            next(self._addresses), storage.nbytes(), known, foreign, watcher, clock.now_ns()
        )
        self._records[key] = record
        return record

    def _release(self, key: int) -> None:
        record = self._records.pop(key)
        if record.size_bytes:
            now_ns = self._freed_ns[record.address] = clock.now_ns()
            if not self.is_muted:
                self._allocations.append(Allocation(now_ns, record.address, -record.size_bytes))

    def address(self, tensor: torch.Tensor) -> int:
        return self.record(tensor).address

    @staticmethod
    def device_type(tensor: torch.Tensor) -> str:
        return "cuda" if is_on_gpu(tensor) else "cpu"

    def has_grown(self) -> bool:
        """Whether more storages are alive than when the step began."""
        return self._count() > self._count_before

    def _count(self) -> int:
        records = list(self._records.values())
        return sum(each.size_bytes > SMALLEST_BYTES and not each.foreign for each in records)

    def allocations(self) -> list[Allocation]:
        return list(self._allocations)

    def resolve(self, impl: int, time_ns: int) -> int | None:
        """The storage behind the tensor that lay at `impl` at that time."""
        seen = self._seen.get(impl, ())
        position = bisect_left(seen, (time_ns,))
        if position and self._freed_ns.get(seen[position - 1][1], time_ns) >= time_ns:
            return seen[position - 1][1]
        if position < len(seen) and not seen[position][2]:
            return seen[position][1]  # it is older than the step, and was first used later
        return None

    def amend(self, recording: Recording) -> Recording:
        """Make the recording read as that of a real run."""
        events = sorted(_walk(recording.events), key=lambda event: event.start_ns)
        for event in events:
            if event.addresses:
                # A Python number becomes a tensor unseen, perhaps where a dead one lay.
                pairs = zip(event.addresses, tensors_in(event.inputs), strict=True)
                event.addresses = tuple(
                    [a if spec.shape or a in self._scalars else None for a, spec in pairs]
                )
        self._accumulate_in_place(recording, events)
        self._show_gathers(events)
        self._show_transfers(events)
        thread = events[0].thread if events else 0
        recording.events += [
            Event(range_name(line, is_named), thread, time_ns, time_ns, is_range=True)
            for time_ns, line, is_named in self._assumptions.moments
            if time_ns <= recording.end_ns
        ]
        return recording

    def _show_transfers(self, events: list[Event]) -> None:
        """Devices among the arguments are not recorded. A real copy shows both in a `copy_`."""
        for event in events:
            if event.name == "aten::_to_copy" and not event.children:
                for time_ns in self._transfers_ns[_during(event, self._transfers_ns)]:
                    source, *_ = tensors_in(event.inputs)
                    target = source._replace(
                        dtype=scalar_type(Call(event.name, event.inputs), 1, source.dtype),
                        device="cpu" if source.device == "cuda" else "cuda",
                    )
                    inputs = (target, source, event.inputs[5])  # the last is `non_blocking`
                    copy = Event("aten::copy_", event.thread, time_ns, time_ns, inputs)
                    copy.addresses = (None, *event.addresses[:1]) if event.addresses else ()
                    event.children.append(copy)

    def _show_gathers(self, events: list[Event]) -> None:
        """Indices are not recorded. A real kernel shows their number in a view that it takes."""
        times_ns = list(self._gathers)
        for event in events:
            if event.name == "aten::index" and not event.children:
                for time_ns in times_ns[_during(event, times_ns)][:1]:
                    shape = self._gathers[time_ns]
                    inputs = (event.inputs[0], shape, (0,) * len(shape), None)
                    view = Event("aten::as_strided", event.thread, time_ns, time_ns, inputs)
                    view.addresses = event.addresses[:1]
                    event.children.append(view)

    def _accumulate_in_place(self, recording: Recording, events: list[Event]) -> None:
        """Turn autograd's `add` of gradients under a dispatch mode into the `add_` of a real run.

        It does so where the first summand is dense and nothing else refers to its storage: it is
        no view, and is freed before the next call.
        """
        starts_ns = [event.start_ns for event in events] + [recording.end_ns]
        taken = [allocation for allocation in recording.allocations if allocation.size_bytes > 0]
        taken_ns = [allocation.time_ns for allocation in taken]
        merged: dict[int, int] = {}  # the sum's storage -> the first summand's
        reused: set[int] = set()
        for event in _gradient_sums(events):
            summand, result = event.addresses[0], taken[_during(event, taken_ns)]
            if (
                summand is None
                or not result
                or self._view_sums_ns[_during(event, self._view_sums_ns)]
            ):
                continue
            next_ns = starts_ns[min(bisect_right(starts_ns, event.end_ns), len(events))]
            if self._freed_ns.get(summand, next_ns + 1) <= next_ns:
                event.name, event.written = "aten::add_", (summand,)
                merged[result[0].address] = merged.get(summand, summand)
                reused.add(summand)
        _merge(recording, events, merged, reused)


def _gradient_sums(events: list[Event]) -> list[Event]:
    return [
        child
        for event in events
        if event.name.startswith(NODE_PREFIX)
        for child in event.children
        if child.name == "aten::add" and child.addresses and _is_dense(child.inputs[0])
    ]


def _during(event: Event, times_ns: list[int]) -> slice:
    return slice(bisect_left(times_ns, event.start_ns), bisect_right(times_ns, event.end_ns))


def _merge(
    recording: Recording, events: list[Event], merged: dict[int, int], reused: set[int]
) -> None:
    """Let each of `merged` be the storage that it maps to, and keep those of `reused` alive."""
    for event in events:
        if not merged.keys().isdisjoint(event.addresses):
            event.addresses = tuple(a and merged.get(a, a) for a in event.addresses)
            event.written = tuple(a and merged.get(a, a) for a in event.written)
    recording.allocations = [
        a._replace(address=merged[a.address]) if a.address in merged else a
        for a in recording.allocations
        if a.address not in (merged if a.size_bytes > 0 else reused)
    ]
    recording.sightings = [
        s._replace(address=merged.get(s.address, s.address)) for s in recording.sightings
    ]


def _walk(events: list[Event]) -> list[Event]:
    found = list(events)
    for event in found:
        found += event.children
    return found


def _is_dense(tensor: object) -> bool:
    if not isinstance(tensor, TensorSpec) or tensor.strides is None:
        return False
    steps = zip(tensor.shape, tensor.strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) == tensor.numel
