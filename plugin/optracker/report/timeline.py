"""timeline.json: the tracked steps in Chrome's trace format, which Perfetto opens.

A measured trace shows the host's threads and the GPU's streams as they were recorded. A dry run has
no times, so it shows the predicted kernels end to end. Events are written as text and each distinct
call is encoded once, which is several times faster than `json.dumps` of them all.
"""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import count

from optracker.analysis import Assessment
from optracker.analysis.labels import PerCall, arguments
from optracker.prediction import Prediction
from optracker.prediction.operations import BLACKLISTED
from optracker.report import wording
from optracker.trace import Kernel, Operation, Step, Trace

_HOST, _GPU = 1, 2
_STEPS, _WAITS = 0, 1  # the host's first two tracks; its threads follow
_GAP_US = 100.0  # between steps, which need not have been consecutive

_quoted = lru_cache(maxsize=4096)(json.dumps)


def timeline_json(assessment: Assessment) -> str:
    trace = assessment.trace
    if trace.facts.origin == "dry":
        events = _predicted_events(assessment.headline.prediction)
    else:
        events = _MeasuredTimeline(trace).events()
    return '{"displayTimeUnit":"ms","traceEvents":[\n' + ",\n".join(events) + "\n]}\n"


def _span(
    name: str, kind: str, pid: int, tid: int, start_us: float, end_us: float, args: str = ""
) -> str:
    return (
        f'{{"ph":"X","name":{_quoted(name)},"cat":"{kind}","pid":{pid},"tid":{tid},'
        f'"ts":{start_us:.3f},"dur":{end_us - start_us:.3f},"args":{{{args}}}}}'
    )


def _title(name: str, pid: int, tid: int | None = None) -> str:
    kind = "process_name" if tid is None else "thread_name"
    return json.dumps(
        {"ph": "M", "name": kind, "pid": pid, "tid": tid or 0, "args": {"name": name}}
    )


def _place(op: Operation, inputs: str) -> str:
    place = f'"module":{_quoted(op.module)},"source":{_quoted(op.source)},"inputs":{inputs}'
    if op.caller:
        place += f',"caller":{_quoted(op.caller)}'
    return f'{place},"recomputed":true' if op.recomputed else place


def _predicted_events(step: Prediction) -> Iterator[str]:
    yield _title(f"{step.device.name} (predicted, kernels end to end)", _GPU)
    inputs = PerCall(lambda call: json.dumps(arguments(call)))
    start_us = 0.0
    for predicted in step.operations:
        op, end_us = predicted.recorded, round(start_us + predicted.run_time_ms * 1000, 3)
        yield _span(op.name, op.phase, _GPU, 0, start_us, end_us, _place(op, inputs(op.call)))
        start_us = end_us


class _MeasuredTimeline:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._listed = set(map(id, trace.operations))
        self._inputs = PerCall(lambda call: json.dumps(arguments(call)))
        self._nested = PerCall(lambda call: [child.name for child in call.walk()][1:])
        self._tracks: dict[int, int] = {}
        self._streams: set[int] = set()
        self._flows = count(1)

    def events(self) -> Iterator[str]:
        zero_us = 0.0
        for step in self._trace.records:
            yield from self._step(step, zero_us)
            zero_us += _length_us(step) + _GAP_US
        yield _title("Host (measured, under the profiler)", _HOST)
        yield _title("steps", _HOST, _STEPS)
        for thread, track in self._tracks.items():
            yield _title(f"thread {thread}", _HOST, track)
        if self._streams:
            yield _title("waits for the GPU", _HOST, _WAITS)
            yield _title(f"{wording.hardware(self._trace)} (measured)", _GPU)
        for stream in sorted(self._streams):
            yield _title(f"stream {stream}", _GPU, stream)

    def _track(self, thread: int) -> int:
        return self._tracks.setdefault(thread, _WAITS + 1 + len(self._tracks))

    def _step(self, step: Step, zero_us: float) -> Iterator[str]:
        yield _span(
            f"step {step.index}", "step", _HOST, _STEPS, zero_us, zero_us + _length_us(step)
        )
        for name, thread, start_us, end_us in step.ranges:
            track = self._track(thread)
            yield _span(name, "range", _HOST, track, zero_us + start_us, zero_us + end_us)
        for start_us, end_us, _ in step.waits:
            yield _span("wait", "wait", _HOST, _WAITS, zero_us + start_us, zero_us + end_us)
        for op in step.operations:
            if id(op) in self._listed:
                yield from self._operation(op, zero_us)
            else:  # its kernels stay, or the GPU would look idle
                yield from (self._kernel(kernel, zero_us, BLACKLISTED) for kernel in op.kernels)
        for kernel in step.orphan_kernels:
            yield self._kernel(kernel, zero_us, "(launched before the trace)")

    def _operation(self, op: Operation, zero_us: float) -> Iterator[str]:
        track, start_us = self._track(op.thread), zero_us + op.start_us
        place = _place(op, self._inputs(op.call))
        yield _span(op.name, op.phase, _HOST, track, start_us, zero_us + op.end_us, place)
        times_us = iter(op.child_spans_us)
        for name, begin_us, end_us in zip(self._nested(op.call), times_us, times_us, strict=False):
            yield _span(name, "nested", _HOST, track, zero_us + begin_us, zero_us + end_us)
        for kernel in op.kernels:
            yield self._kernel(kernel, zero_us, op.name)
            arrow = f'"name":"launch","cat":"launch","id":{next(self._flows)}'
            yield f'{{"ph":"s",{arrow},"pid":{_HOST},"tid":{track},"ts":{start_us:.3f}}}'
            yield (
                f'{{"ph":"f","bp":"e",{arrow},"pid":{_GPU},"tid":{kernel.stream},'
                f'"ts":{zero_us + kernel.start_us:.3f}}}'
            )

    def _kernel(self, kernel: Kernel, zero_us: float, operation: str) -> str:
        self._streams.add(kernel.stream)
        details = {
            "operation": operation,
            "grid": kernel.grid,
            "block": kernel.block,
            "registers": kernel.registers,
            "shared_memory_bytes": kernel.shared_memory_bytes,
        }
        args = ",".join(f'"{key}":{_quoted(v)}' for key, v in details.items() if v is not None)
        start_us = zero_us + kernel.start_us
        end_us = start_us + kernel.duration_us
        return _span(kernel.name, kernel.kind, _GPU, kernel.stream, start_us, end_us, args)


def _length_us(step: Step) -> float:
    ends_us = [op.end_us for op in step.operations]
    ends_us += [k.start_us + k.duration_us for op in step.operations for k in op.kernels]
    return max([(step.duration_ms or 0.0) * 1000, *ends_us])
