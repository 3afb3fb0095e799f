"""One recorded step: its operations, their kernels and the storages that flow between them.

Times in microseconds count from the start of the step. None always means unknown.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from optracker.trace.arguments import arguments_text
from optracker.trace.calls import Argument, Call

Phase = Literal["forward", "backward", "optimizer", "other"]
Role = Literal["parameter", "buffer", "gradient", "optimizer_state", "input", "activation"]


_COLUMNS = ("step", "name", "phase", "module", "source", "caller", "recomputed", "run_time_ms")


class Kernel(NamedTuple):
    """Work that was measured on a GPU."""

    name: str
    kind: Literal["kernel", "copy", "memset"]
    stream: int
    start_us: float
    duration_us: float
    launch_us: float | None = None  # when the host's launch call returned
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    registers: int | None = None  # per thread
    shared_memory_bytes: int | None = None


class Wait(NamedTuple):
    """A stretch in which the host was blocked until the GPU had caught up."""

    start_us: float
    end_us: float
    stream: int | None = None  # None: the whole device


class Storage(NamedTuple):
    """One allocation. Operations refer to it by its position in `Step.storages`."""

    size_bytes: int
    role: Role
    dtype: str | None = None
    allocated_us: float | None = None  # None: before the step
    freed_us: float | None = None  # None: it outlives the step
    producer: int | None = None  # position of the operation that allocated it
    parameter: int | None = None  # position in `Trace.parameters`, for weights, gradients, state
    device: str | None = None
    growth: int | None = None  # position in the fact `growth`, if later steps do not free it


@dataclass(slots=True, repr=False)
class Operation:
    """An outermost operator call, or an autograd node.

    Attributes:
        module: A name from `model.named_modules()`; the model itself is "".
        source: The innermost line outside Python, torch and Lightning, as "file:line".
        run_time_ms: Measured: device time on a GPU, host time on a CPU, None in a dry run.
        forward: For an autograd node, the position in the step of the operation that made it.
        recomputed: Whether this is forward work that activation checkpointing ran again.
        autocast: The dtype that autocast was set to, or None where it was off.
        user_range: The innermost enclosing `record_function` range.
        reads: For an operator, the storage of each of `tensors_in(inputs)`. For an autograd
            node, every storage that its nested calls read.
        writes: The storages that it changed in place or allocated and left alive.
        child_spans_us: Start and end of each nested call, in the order of `Call.walk`.
        missing_kernels: Launches for which the profiler gave no kernel, or one of no length.
        batch: Which batch of the step's accumulation cycle it works on, from 0.
        compiled: Whether the job had it inside `torch.compile`, although it ran by itself.
        nested_reads: For an autograd node or a Python function, which only call operators: the
            storage of each tensor of each of those, in order.
        caller: If `source` is in a library, the innermost line of the user's own that led there.
            A line that runs the whole step, such as `trainer.train()`, does not count.
        python_lines: The lines that ran since the operation before began, outside torch, Lightning
            and Python's own library. None where they were not counted.
    """

    name: str = field(init=False)
    call: Call
    step: int
    phase: Phase
    module: str | None = None
    source: str | None = None
    thread: int = 0
    start_us: float = 0.0
    end_us: float = 0.0
    run_time_ms: float | None = None
    forward: int | None = None
    recomputed: bool = False
    autocast: str | None = None
    user_range: str | None = None
    reads: tuple[int | None, ...] = ()
    writes: tuple[int, ...] = ()
    child_spans_us: tuple[float, ...] = ()
    kernels: tuple[Kernel, ...] = ()
    missing_kernels: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    batch: int | None = None
    compiled: bool = False
    nested_reads: tuple[int | None, ...] = ()
    caller: str | None = None
    python_lines: int | None = None

    def __post_init__(self) -> None:
        self.name = self.call.name

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return self.call.inputs

    @property
    def children(self) -> tuple[Call, ...]:
        return self.call.children

    def place_at(self, other: "Operation") -> None:
        """Take the module and the lines of another operation."""
        self.module, self.source, self.caller = other.module, other.source, other.caller

    def as_row(self) -> dict[str, object]:
        """The columns of `to_pandas`."""
        own = {name: getattr(self, name) for name in _COLUMNS}
        return {**own, "inputs": arguments_text(self.inputs), **self.metrics}

    def __repr__(self) -> str:
        return f"Operation({self.name!r}, step={self.step}, {self.phase}, module={self.module!r})"


class Range(NamedTuple):
    """A `record_function` range."""

    name: str
    thread: int
    start_us: float
    end_us: float


@dataclass(slots=True, repr=False)
class Step:
    """One optimizer iteration.

    Attributes:
        operations: All of them, blacklisted ones too, in the order in which they ran.
        duration_ms: Wall time of this step under the profiler, which slows it.
        orphan_kernels: Kernels whose launch was not recorded. They are not this step's work.
        weight: How much of the run it stands for, against the other steps of its trace.
    """

    index: int
    operations: tuple[Operation, ...]
    storages: tuple[Storage, ...] = ()
    duration_ms: float | None = None
    ranges: tuple[Range, ...] = ()
    waits: tuple[Wait, ...] = ()
    orphan_kernels: tuple[Kernel, ...] = ()
    weight: float = 1.0
