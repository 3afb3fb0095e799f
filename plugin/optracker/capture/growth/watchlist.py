"""Watch, through weak references, when each storage that outlives a tracked step is freed."""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from optracker.capture.events import Recording
from optracker.capture.growth.heap import tensors_by_address
from optracker.capture.growth.statements import Store, stores_in
from optracker.capture.live.lines import History, Line
from optracker.trace import Step

SMALLEST_BYTES = 512
"""Storages up to this size, a GPU's smallest block, are not followed. Every loop has some."""

_MOST_COHORTS = 8
_STATE, _WORKING = ("parameter", "optimizer_state"), ("backward", "optimizer")

StorageRef = weakref.ref[torch.UntypedStorage]


@dataclass(slots=True, eq=False)
class Root:
    """A tensor whose autograd graph may hold a storage, and the line that last wrote to it."""

    address: int
    storage: StorageRef
    source: str | None


@dataclass(slots=True, eq=False)
class Survivor:
    """A storage that was alive at the end of the step that made it, or that got it as a batch.

    Attributes:
        position: Among the step's storages.
        maker: The name of the operation that made it.
        sources: The lines that made it and then read it.
        added_bytes: If `torch.cat` made it from an older storage: by how much it is larger.
        is_new: False for a batch that was loaded before the step, and may be much older.
        is_for_next: Whether it was made after the update, as the next step's batch is.
        watch: Refers to the storage or, if it `is_in_graph` alone, to a mark on that graph.
        freed_in: The step in which, or before which, it was freed.
    """

    position: int
    address: int
    size_bytes: int
    role: str
    device: str | None
    maker: str | None
    sources: list[str | None]
    time_ns: int
    added_bytes: int = 0
    root: Root | None = None
    watch: weakref.ref[Any] | None = None
    is_new: bool = True
    is_for_next: bool = False
    is_in_graph: bool = False
    freed_in: int | None = None

    @property
    def key(self) -> Hashable:
        return self.maker, self.sources[0]

    def outlives_next(self, born_in: int, now: int) -> bool:
        """Whether the step after the one that used it has not replaced it."""
        return (self.freed_in or now) > born_in + (2 if self.is_for_next else 1)


@dataclass(eq=False)
class Cohort:
    """The survivors of one tracked step, by what made them, and the lines that the step ran."""

    born_in: int
    index: int
    lines: dict[Line, int]
    survivors: dict[Hashable, list[Survivor]] = field(default_factory=lambda: defaultdict(list))

    @cached_property
    def stores(self) -> list[Store]:
        return stores_in(self.lines)


class _Mark:
    """Lives in the metadata of an autograd node, and so exactly as long as the node."""


class Watchlist:
    """The survivors of the tracked steps of one loop: training's, or validation's.

    Attributes:
        now: The number of the step that is going on, or of the next. The loop's follower sets it.
    """

    def __init__(self, address_of: Callable[[torch.Tensor], int], is_dry: bool) -> None:
        self.now = 0
        self.cohorts: list[Cohort] = []
        self._address_of, self._is_dry = address_of, is_dry

    def tensors(self) -> dict[int, tuple[torch.Tensor, ...]]:
        return tensors_by_address(self._address_of, self._is_dry)

    def add(
        self,
        step: Step,
        recording: Recording,
        lines: History[Line],
        seen: Mapping[int, StorageRef],
        may_have_grown: bool,
    ) -> None:
        """Call as the step ends. Storages that were `seen` in it need no search of the heap."""
        survivors = _survivors(step, recording, seen)
        if not any(each.added_bytes > 0 for each in survivors):
            replaced = self._just_replaced()
            if not may_have_grown or all(each.key in replaced for each in survivors):
                survivors = []
        tensors = self.tensors() if any(s.address not in seen for s in survivors) else {}
        roots = _roots(step, recording, tensors) if tensors else {}
        cohort = Cohort(self.now, step.index, dict(zip(lines.values, lines.times_ns, strict=True)))
        for survivor in survivors:
            root, key = roots.get(survivor.position), survivor.key
            survivor.root = root
            watched: Any = seen[survivor.address]() if survivor.address in seen else None
            if watched is None and survivor.address in tensors:
                watched = tensors[survivor.address][0].untyped_storage()
            if watched is None and root is not None:
                node: Any = next(t.grad_fn for t in tensors[root.address] if t.grad_fn is not None)
                watched, key = node.metadata.setdefault(__name__, _Mark()), ("graph", root.source)
                survivor.is_in_graph = True
            elif watched is None or watched.nbytes() > survivor.size_bytes:
                continue  # it was freed unseen, a library keeps it, or it is a data set
            self._watch(survivor, watched)
            cohort.survivors[key].append(survivor)
        older = {recording.addresses[at]: root for at, root in roots.items()}
        for earlier in self.cohorts[-1].survivors.values() if self.cohorts else ():
            for each in earlier:
                if each.is_for_next and each.freed_in is None:
                    each.root = each.root or older.get(each.address)
        self.cohorts.append(cohort)
        if len(self.cohorts) > _MOST_COHORTS:
            del self.cohorts[_MOST_COHORTS // 2]  # the oldest have been watched the longest

    def _just_replaced(self) -> set[Hashable]:
        """What a step or two ago made only tensors that have been replaced since."""
        return {
            key
            for cohort in self.cohorts
            for key, survivors in cohort.survivors.items()
            if self.now - cohort.born_in <= 2
            and all(s.freed_in and not s.outlives_next(cohort.born_in, self.now) for s in survivors)
        }

    def _watch(self, survivor: Survivor, watched: object) -> None:
        def note_free(_: object) -> None:
            survivor.freed_in = self.now

        survivor.watch = weakref.ref(watched, note_free)


def _survivors(step: Step, recording: Recording, seen: Mapping[int, StorageRef]) -> list[Survivor]:
    found = {}
    working = (op.end_us for op in reversed(step.operations) if op.phase in _WORKING)
    end_us = next(working, math.inf)
    for position, storage in enumerate(step.storages):
        size_bytes, role, address = storage.size_bytes, storage.role, recording.addresses[position]
        if storage.freed_us is not None or size_bytes <= SMALLEST_BYTES or role in _STATE:
            continue
        if storage.allocated_us is None and not (role == "input" and address in seen):
            continue
        op = None if storage.producer is None else step.operations[storage.producer]
        time_ns = recording.start_ns + round(1e3 * (storage.allocated_us or 0))
        maker, source = (op.name, op.source) if op else (None, None)
        found[position] = survivor = Survivor(
            position, address, size_bytes, role, storage.device, maker, [source], time_ns
        )
        survivor.is_new = storage.allocated_us is not None
        survivor.is_for_next = (storage.allocated_us or 0) > end_us
        if op is not None and op.name in ("aten::cat", "aten::concat", "aten::concatenate"):
            parts = (step.storages[read] for read in op.reads if read is not None)
            older = [part.size_bytes for part in parts if part.allocated_us is None]
            survivor.added_bytes = size_bytes - max(older, default=size_bytes)
    for op in step.operations:
        for read in found.keys() & op.reads if op.phase != "backward" else ():
            found[read].sources.append(op.source)
    # A step that ends with the next batch has had its own from the step before.
    has_next = any(each.is_for_next and each.role == "input" for each in found.values())
    return [each for each in found.values() if each.is_new or not has_next]


def _roots(
    step: Step, recording: Recording, tensors: Mapping[int, tuple[torch.Tensor, ...]]
) -> dict[int, Root]:
    """For each storage, the last tensor that was computed from it and still has its graph."""
    roots: dict[int, Root] = {}
    for op in reversed(step.operations):
        if op.phase == "backward":
            continue
        for written in op.writes:
            address = recording.addresses[written]
            is_alive = step.storages[written].freed_us is None and written not in roots
            for tensor in tensors.get(address, ()) if is_alive else ():
                if tensor.requires_grad and not tensor.is_leaf:
                    storage = weakref.ref(tensor.untyped_storage())
                    roots[written] = Root(address, storage, op.source)
        if root := next((roots[written] for written in op.writes if written in roots), None):
            for position in (*op.reads, *op.writes):
                if position is not None:
                    roots.setdefault(position, root)
    return roots
