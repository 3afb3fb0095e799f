"""Build a step from its events. Live runs, dry runs and imported traces all come through here."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TypeAlias

from optracker.capture.build.dataflow import Dataflow
from optracker.capture.build.outermost import ACCUMULATE_GRAD, COMPILED_GRAPHS, find_outermost, walk
from optracker.capture.build.phases import Spans, assign_batches, assign_phases, spans_named
from optracker.capture.events import Event, Recording
from optracker.trace import Argument, Call, Listing, Operation, Range, Step

COMPILED_RANGE = "optracker::compiled"
"""A dry run puts it around what the job would compile."""

CallTable: TypeAlias = dict[object, Call]
"""Makes equal calls one object. Share one between the steps of a trace."""


def build_step(recording: Recording, index: int, calls: CallTable | None = None) -> Step:
    """The step, without kernels and metrics. The recording's events are used up."""
    calls = {} if calls is None else calls
    zero_ns = recording.start_ns
    found, ranges = find_outermost(recording.events, bool(recording.parameter_modules))
    phases = assign_phases(found, ranges, recording)
    batches = assign_batches(found, phases, recording)
    compiled = Spans(spans_named(ranges, COMPILED_RANGE))
    dataflow = Dataflow(recording, [outermost.event for outermost in found])

    operations: list[Operation] = []
    first_runs = _FirstRuns()
    lines = _increments([outermost.event.lines_run for outermost in found])
    for position, (outermost, phase) in enumerate(zip(found, phases, strict=True)):
        event = outermost.event
        tree = walk(event)
        op = Operation(
            _intern(event, calls),
            index,
            phase,
            module=event.module,
            source=event.source,
            thread=event.thread,
            start_us=(event.start_ns - zero_ns) / 1e3,
            end_us=(event.end_ns - zero_ns) / 1e3,
            run_time_ms=(event.end_ns - event.start_ns) / 1e6 if recording.timed else None,
            forward=outermost.forward,
            recomputed=outermost.recomputed,
            autocast=None if outermost.is_node else event.autocast,
            user_range=outermost.user_range,
            child_spans_us=_spans_us(tree[1:], zero_ns),
            batch=batches[position],
            compiled=compiled.end_of(event.start_ns) is not None,
            caller=event.caller,
            python_lines=lines[position],
        )
        dataflow.follow(position, op, tree, outermost.is_node)
        if op.forward is not None:
            op.place_at(operations[op.forward])
        elif outermost.is_node and op.name == ACCUMULATE_GRAD:
            _place_gradient(op, operations, dataflow, recording)
        elif op.recomputed:
            first_runs.place(op, ((outermost.first_run_end_ns or event.start_ns) - zero_ns) / 1e3)
        elif phase == "forward":
            op.module = recording.default_module if op.module is None else op.module
            first_runs.add(op)
        elif phase == "optimizer":
            op.module = None
        if op.name.startswith(COMPILED_GRAPHS):
            _place_by_weights(op, operations, dataflow, recording)
        operations.append(op)

    _drop_launching_lines(operations)
    recording.addresses = dataflow.addresses()
    return Step(
        index,
        tuple(operations),
        dataflow.storages(),
        (recording.end_ns - zero_ns) / 1e6 if recording.timed else None,
        tuple(
            Range(event.name, event.thread, *_spans_us([event], zero_ns))
            for event in sorted(ranges, key=lambda event: event.start_ns)
        ),
    )


def with_metrics(
    step: Step, listing: Listing, time_ms: Callable[[Operation], float | None] | None = None
) -> Step:
    """Fill in each operation's metrics, by its measured time unless `time_ms` gives another."""
    from optracker.costs import operation_metrics

    for op in step.operations:
        op.metrics = operation_metrics(op.call, time_ms(op) if time_ms else op.run_time_ms, listing)
    return step


class _FirstRuns:
    """A rerun starts inside `backward()`, away from the module and line that first ran it."""

    def __init__(self) -> None:
        self._by_source: dict[tuple[str, str | None], list[Operation]] = defaultdict(list)
        self._by_module: dict[tuple[str, str | None], list[Operation]] = defaultdict(list)

    def add(self, op: Operation) -> None:
        self._by_source[op.name, op.source].append(op)
        self._by_module[op.name, op.module].append(op)

    def place(self, op: Operation, region_end_us: float) -> None:
        def nearest(runs: list[Operation]) -> Operation:
            return runs[max(bisect_right(runs, region_end_us, key=attrgetter("start_us")) - 1, 0)]

        if runs := self._by_source.get((op.name, op.source)):
            first = nearest(runs)
            op.module = first.module if op.module is None else op.module
            op.caller = first.caller
        elif runs := self._by_module.get((op.name, op.module)):  # it passed no line of the user's
            op.place_at(nearest(runs))


def _increments(counts: Sequence[int | None]) -> list[int | None]:
    """How much a counter has risen since its reading before. None stands for no reading."""
    rises: list[int | None] = []
    highest = 0
    for count in counts:
        rises.append(None if count is None else max(count - highest, 0))
        highest = max(highest, count or 0)
    return rises


def _drop_launching_lines(operations: Sequence[Operation]) -> None:
    """A line that runs both the model and the update says less than the library's own line."""
    updating = {op.caller or op.source for op in operations if op.phase == "optimizer"}
    launching = updating & {op.caller for op in operations if op.forward is not None}
    for op in operations:
        if op.caller in launching:
            op.caller = None


def _intern(event: Event, calls: CallTable) -> Call:
    children = tuple([_intern(child, calls) for child in event.children]) if event.children else ()
    # Children are interned already, so their identity stands for their whole trees.
    key = (event.name, event.inputs, _types(event.inputs), *map(id, children))
    call = calls.get(key)
    if call is None:
        call = calls[key] = Call(event.name, event.inputs, children)
    return call


def _types(arguments: tuple[Argument, ...]) -> tuple[object, ...]:
    """1, 1.0 and True are equal, and still different arguments."""
    return tuple([tuple(map(type, a)) if type(a) is tuple else type(a) for a in arguments])


def _spans_us(events: Sequence[Event], zero_ns: int) -> tuple[float, ...]:
    return tuple([(ns - zero_ns) / 1e3 for e in events for ns in (e.start_ns, e.end_ns)])


def _place_gradient(
    op: Operation, earlier: Sequence[Operation], dataflow: Dataflow, recording: Recording
) -> None:
    """Give `AccumulateGrad`, which has no link, the module of its parameter."""
    # Autograd runs it as soon as its gradient is ready, so right after the node that made that.
    if earlier and earlier[-1].phase == "backward":
        op.place_at(earlier[-1])
    parameter = dataflow.parameter_of(op.writes + op.reads, "gradient")
    if parameter is not None and parameter < len(recording.parameter_modules):
        op.module = recording.parameter_modules[parameter]


def _place_by_weights(
    op: Operation, earlier: Sequence[Operation], dataflow: Dataflow, recording: Recording
) -> None:
    """Give a part of a compiled graph the module of the weight or gradient in it."""
    if earlier and earlier[-1].name == op.name and op.start_us - earlier[-1].end_us < 0.01:
        op.module = earlier[-1].module  # the part before, of the same call
    parameter = dataflow.parameter_of(
        (*op.nested_reads[::-1], *op.writes[::-1]), "parameter", "gradient"
    )
    if parameter is not None and parameter < len(recording.parameter_modules):
        op.module = recording.parameter_modules[parameter]
