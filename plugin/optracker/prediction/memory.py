"""One GPU's memory in a prediction: its parts, what holds them, and its course over the step."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from optracker.trace import Operation, dtype_bytes

NOT_SPLIT = "not split"
"""The role of the bytes of which a profile tells only the total."""

CACHE = "cache"
"""The role of the allocator's free blocks, and the `stream` of a value that stands for some."""

MEMORY_ERROR = 0.05
"""The share by which a real peak may differ from the predicted one, as docs/memory.md checks."""


class HeldTensor(NamedTuple):
    """`count` equal tensors, of `size_bytes` each.

    Attributes:
        operator: The one that made them, or None if they were there before the step.
    """

    size_bytes: int
    dtype: str | None
    shape: tuple[int, ...] | None
    operator: str | None
    count: int  # type: ignore[assignment]

    @property
    def elements(self) -> float:
        return self.size_bytes / dtype_bytes(self.dtype or "float32")


class Holder(NamedTuple):
    """What one line of one module keeps alive at the peak, or an allowance.

    Attributes:
        role: As docs/memory.md lists them.
        module: Equal blocks are summed, as in "blocks.[0-11].mlp".
        source: The user's line that made the tensors, or the first that uses a weight.
        tensors: The largest first. An allowance has none.
        module_bytes: The size again, by the real name of each module that `module` stands for.
    """

    size_bytes: int
    role: str
    module: str | None = None
    source: str | None = None
    tensors: tuple[HeldTensor, ...] = ()
    module_bytes: tuple[tuple[str, int], ...] = ()


class Moment(NamedTuple):
    """The memory while one operation runs.

    Attributes:
        position: The share of the step's operators that have run before it.
        role_bytes: With the allowances, which are taken to stay the same.
        phase: The operation's, or "rerun" where checkpointing runs forward work again.
    """

    position: float
    role_bytes: Mapping[str, int]
    phase: str
    module: str | None
    operation: Operation | None
    is_peak: bool

    @property
    def size_bytes(self) -> int:
        return sum(self.role_bytes.values())


class _Parts(NamedTuple):
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    other_bytes: int  # context, workspaces, communication buffers and allocator slack


class Memory(_Parts):
    """One GPU's memory at the peak of the step. The parts add up to what the driver would show.

    Attributes:
        allocated_bytes: What `torch.cuda.max_memory_allocated()` would say.
        reserved_bytes: That, and the allocator's cache.
        growth_bytes: What each step keeps for good, with its share of validation. It is in no part.
        not_split_bytes: What a profile tells only as a total. It counts in `activations_bytes`,
            although the gradients and the optimizer's state are in it too.
        in_validation: Whether the peak is that of a validation batch.
        rank: Under pipeline parallelism, the fullest one. The first has the first stage.
        has_run: Whether the traced job ran on this kind of GPU, as it is predicted.
    """

    allocated_bytes: int
    reserved_bytes: int
    growth_bytes: int = 0
    not_split_bytes: int = 0
    in_validation: bool = False
    rank: int = 0
    has_run: bool = False
    # Searches ask only for the totals, so the tensors are listed on demand.
    list_holders: Callable[[], list[Holder]]
    list_moments: Callable[[], list[Moment]]
    steady: tuple[Holder, ...] = ()  # those that are no tensors of the step, except the cache

    @property
    def peak_bytes(self) -> int:
        return sum(self)

    @property
    def cache_bytes(self) -> int:
        """The allocator's free blocks. It returns what it can of them before it fails."""
        return self.reserved_bytes - self.allocated_bytes

    @property
    def parts(self) -> dict[str, int | None]:
        """The parts by their names, with `not_split_bytes`. Those that it hides are None."""
        hidden = self._fields[1:4] if self.not_split_bytes else ()
        return {**self._asdict(), **dict.fromkeys(hidden), "not_split_bytes": self.not_split_bytes}

    @cached_property
    def holders(self) -> list[Holder]:
        """What is alive at the peak, the largest first. They add up to `peak_bytes`."""
        known = [*self.list_holders(), *self.steady]
        known.append(Holder(self.peak_bytes - sum(each.size_bytes for each in known), CACHE))
        return sorted((h for h in known if h.size_bytes), key=lambda each: -each.size_bytes)

    @cached_property
    def module_bytes(self) -> dict[str, int]:
        """The bytes at the peak that each module holds itself, without those of its children."""
        return _summed(pair for holder in self.holders for pair in holder.module_bytes)

    @cached_property
    def course(self) -> list[Moment]:
        """At most 200 moments of the step, in order. It is empty if the trace has no storages."""
        others = [*self.steady, *(each for each in self.holders if each.role == CACHE)]
        rest = [(each.role, each.size_bytes) for each in others]
        return [
            each._replace(role_bytes=_summed([*each.role_bytes.items(), *rest]))
            for each in self.list_moments()
        ]

    def holding(self, kept: Iterable[Holder]) -> "Memory":
        """With tensors that earlier steps have left, which count among the other bytes."""
        kept = tuple(kept)
        held_bytes = sum(each.size_bytes for each in kept)
        memory = self._reserving(held_bytes)
        memory.allocated_bytes += held_bytes
        memory.steady += kept
        return memory

    def after_run_in(self, capacity_bytes: float) -> "Memory":
        """The memory of a job that ran within `capacity_bytes`. Its cache is cut to fit."""
        excess_bytes = max(self.peak_bytes - int(capacity_bytes), 0)
        memory = self._reserving(-min(excess_bytes, self.cache_bytes))
        memory.has_run = True
        return memory

    def _reserving(self, more_bytes: int) -> "Memory":
        memory = Memory(*self[:-1], self.other_bytes + more_bytes)
        vars(memory).update({k: v for k, v in vars(self).items() if k not in _LISTED})
        memory.reserved_bytes += more_bytes
        return memory

    def __repr__(self) -> str:
        return f"Memory({', '.join(f'{name}={size}' for name, size in self.parts.items())})"


_LISTED = ("holders", "module_bytes", "course")


def _summed(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    sizes = Counter[str]()
    for name, size_bytes in pairs:
        sizes[name] += size_bytes
    return {name: size_bytes for name, size_bytes in sizes.most_common() if size_bytes}
