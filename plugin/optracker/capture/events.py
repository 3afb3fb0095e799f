"""The plain events that live runs, dry runs and imported traces all become.

Times are nanoseconds on the profiler's clock, which is `time.time_ns()`. An address names a
storage while it lives, and may name another one after it is freed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from optracker.trace import Argument
from optracker.trace.steps import Phase, Role

NODE_PREFIX = "autograd::engine::evaluate_function: "


@dataclass(slots=True, eq=False)
class Event:
    """A call on the host, under the profiler's own name for it.

    Attributes:
        is_range: Whether it is a `record_function` range and not an operator or autograd node.
        sequence: Autograd's sequence number, which links a node to the call that made it.
        forward_thread: For a node, the `thread` of that call. None matches any thread.
        addresses: The storage of each of `tensors_in(inputs)`, or nothing if unknown.
        written: The addresses of the arguments that it changes in place.
        module, source, caller, autocast: As in `Operation`. Only outermost calls need them.
        lines_run: How many lines of Python had run when it started, where they were counted.
    """

    name: str
    thread: int
    start_ns: int
    end_ns: int
    inputs: tuple[Argument, ...] = ()
    is_range: bool = False
    sequence: int | None = None
    forward_thread: int | None = None
    addresses: tuple[int | None, ...] = ()
    module: str | None = None
    source: str | None = None
    autocast: str | None = None
    written: tuple[int | None, ...] = ()
    children: list[Event] = field(default_factory=list)
    caller: str | None = None
    lines_run: int | None = None


class Allocation(NamedTuple):
    """Memory was taken or, with a negative size, given back."""

    time_ns: int
    address: int
    size_bytes: int
    device: str = "cpu"
    dtype: str | None = None


class Sighting(NamedTuple):
    """An observation that a storage is a weight, a gradient, a batch or the like at `time_ns`.

    If no allocation in the step accounts for it, it existed before the step.
    """

    time_ns: int
    address: int
    size_bytes: int
    role: Role
    dtype: str
    device: str = "cpu"
    parameter: int | None = None  # position in `Trace.parameters`
    freed_ns: int | None = None


@dataclass(slots=True)
class Recording:
    """The raw events of one step.

    Attributes:
        events: The outermost events of all threads, with the others nested below them.
        timed: Whether the times are those of real work. In a dry run they give only the order.
        optimizer_spans: Stretches, besides torch's own `Optimizer.` ranges, that count as the
            optimizer's work, such as gradient clipping.
        hints: Times at which the training loop said that a phase begins.
        default_module: The module of forward work that is inside no module's call.
        parameter_modules: The module of each of `Trace.parameters`.
        addresses: Of each storage of the step. Building the step fills them in.
    """

    events: list[Event]
    start_ns: int
    end_ns: int
    timed: bool = True
    allocations: Sequence[Allocation] = ()
    sightings: Sequence[Sighting] = ()
    optimizer_spans: Sequence[tuple[int, int]] = ()
    hints: Sequence[tuple[int, Phase]] = ()
    default_module: str | None = None
    parameter_modules: Sequence[str | None] = ()
    addresses: Sequence[int] = ()


def nest(events: Iterable[Event]) -> list[Event]:
    """Put each event below the one that encloses it on its thread, and return the outermost."""
    outermost: list[Event] = []
    stacks: dict[int, list[Event]] = {}
    for event in sorted(events, key=lambda event: (event.start_ns, -event.end_ns)):
        stack = stacks.setdefault(event.thread, [])
        while stack and stack[-1].end_ns <= event.start_ns:
            stack.pop()
        (stack[-1].children if stack else outermost).append(event)
        stack.append(event)
    return outermost
