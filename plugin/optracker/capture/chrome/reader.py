"""Reads a Chrome trace in one pass, and keeps the few kinds of event that matter."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from optracker.capture.build.kernels import DeviceEvent, RuntimeCall, launch_configuration
from optracker.capture.chrome.context import Frame, frame_of, lines_in
from optracker.capture.chrome.inputs import Distinct, InputReader
from optracker.capture.chrome.json_stream import JsonStream
from optracker.capture.chrome.owners import GARBAGE_COLLECTION, LONG_NS, Scope, compiles
from optracker.capture.events import NODE_PREFIX, Event
from optracker.trace import limits
from optracker.trace.limits import BadTrace, damaged, too_large
from optracker.trace.stretches import LOADING_RANGE

_HOST = ("cpu_op", "operator", "user_annotation")
_RUNTIME = re.compile(r"(?:([a-z0-9]{1,20})_)?(?:runtime|driver)")  # after its backend's name
_DEVICE: dict[str, Literal["kernel", "copy", "memset"]] = {
    "kernel": "kernel",
    "mtia_ccp_events": "kernel",
    "gpu_memcpy": "copy",
    "memcpy": "copy",
    "gpu_memset": "memset",
    "memset": "memset",
}
_HEADER_KEYS = ("deviceProperties", "distributedInfo")
_STEP = re.compile(r"ProfilerStep#(\d{1,18})$")
_RANGE_PREFIXES = ("Optimizer.", LOADING_RANGE, "[pl]")
_HOST_BACKENDS = ("gloo:", "mpi:")
_GROUP_KEYS = ("Collective name", "Process Group Name", "Process Group Ranks")
_ACCUMULATE = "torch::autograd::AccumulateGrad"
_LATEST_US = 1e16  # three centuries from 1970
_LONGEST_US = 1e12
_LONGEST_FRAME = 1000


class Collective(NamedTuple):
    """Those with equal keys come in the same order on all ranks that take part in them."""

    key: str
    start_ns: int
    end_ns: int


@dataclass
class Profile:
    """What a Chrome trace holds. No list is in any order."""

    header: dict[str, Any] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    steps: list[tuple[int, int, int]] = field(default_factory=list)  # start, end, number
    frames: list[Frame] = field(default_factory=list)
    long_calls: list[Scope] = field(default_factory=list)  # of any Python function
    host_collectives: list[Collective] = field(default_factory=list)
    groups: dict[int, str] = field(default_factory=dict)  # of collective kernels, by correlation
    calls: list[RuntimeCall] = field(default_factory=list)
    device_events: list[DeviceEvent] = field(default_factory=list)
    devices: set[int] = field(default_factory=set)
    accelerator: str | None = None  # where that is not a CUDA or ROCm GPU
    peak_allocated_bytes: int = 0  # on one device


def read_profile(chunks: Iterator[bytes]) -> Profile:
    stream, reader = JsonStream(chunks), _EventReader()
    if stream.peek() not in ("[", "{"):
        raise BadTrace("is not a trace: it is not JSON, plain or gzipped.")
    try:
        if stream.peek() == "[":
            reader.read(stream.items())
        else:
            _read_object(stream, reader)
    except RecursionError:
        raise too_large(f"{limits.MAX_JSON_DEPTH} levels of nested lists") from None
    if stream.peek():  # which also reads a gzipped file's checksum
        raise damaged("something follows the end of its JSON")
    return reader.finish()


def _read_object(stream: JsonStream, reader: "_EventReader") -> None:
    has_events = False
    for key in stream.keys():  # noqa: SIM118 (not a dict)
        if key == "traceEvents" and stream.peek() == "[":
            reader.read(stream.items())
            has_events = True
        elif key in _HEADER_KEYS:
            reader.profile.header[key] = stream.value()
        else:
            stream.value()
    if not has_events:
        raise BadTrace(
            'is JSON, but not a trace: it has no list of "traceEvents". Pass a file from '
            "trace.save() or from the PyTorch profiler's export_chrome_trace()."
        )


class _EventReader:
    def __init__(self) -> None:
        self.profile = Profile()
        self._distinct = Distinct()
        self._inputs = InputReader(self._distinct)
        self._threads: dict[str, int] = {}
        self._kept = 0
        self._bare_nodes: list[Event] = []
        self._unnamespaced: list[Event] = []
        self._marks_ranges = False

    def read(self, entries: Iterator[Any]) -> None:
        for entry in entries:
            if type(entry) is not dict:
                raise BadTrace("is JSON, but not a trace: its list does not hold events.")
            if entry.get("ph") == "X":
                self._add(entry)
                if self._kept > limits.MAX_EVENTS:
                    raise too_large(f"{limits.MAX_EVENTS:,} events")
            elif entry.get("name") == "[memory]" and type(args := entry.get("args")) is dict:
                self._add_memory(args)

    def finish(self) -> Profile:
        """Bring traces from before torch 1.12 into today's form."""
        events = self.profile.events
        if not self._marks_ranges:
            for event in self._unnamespaced:
                event.is_range = True
        if not any(event.name.startswith(NODE_PREFIX) for event in events):
            events[:0] = [
                Event(NODE_PREFIX + n.name, n.thread, n.start_ns, n.end_ns, sequence=n.sequence)
                for n in self._bare_nodes
            ]
        return self.profile

    def _add(self, entry: dict[str, Any]) -> None:
        category, name = str(entry.get("cat")).lower(), entry.get("name")
        args = entry.get("args") or {}
        if type(name) is not str or type(args) is not dict:
            raise damaged("an event's name or arguments are of the wrong type")
        if category in _HOST:
            self._add_host(self._distinct.name(name), category, entry, args)
        elif runtime := _RUNTIME.fullmatch(category):
            if runtime[1] not in (None, "cuda", "hip"):
                self.profile.accelerator = runtime[1]
            correlation = _integer(args.get("correlation"), -1)
            call = RuntimeCall(
                self._distinct.name(name), self._thread(entry), *_span(entry), correlation
            )
            self.profile.calls.append(call)
        elif category in _DEVICE:
            self._add_device(self._distinct.name(name), category, entry, args)
        elif category != "python_function" or not self._add_call(name[:_LONGEST_FRAME], entry):
            return
        self._kept += 1

    def _add_call(self, name: str, entry: Any) -> bool:
        """Keep a Python call that is the user's, a module's, or long. Returns whether it did."""
        duration_us = entry.get("dur")
        is_long = isinstance(duration_us, int | float) and duration_us * 1e3 >= LONG_NS
        if may_own := is_long or name == GARBAGE_COLLECTION:
            call = Scope(*_span(entry), self._thread(entry), self._distinct.name(name), False)
            self.profile.long_calls.append(call)
        if frame := frame_of(name):
            self.profile.frames.append(Frame(*_span(entry), self._thread(entry), *frame))
        return may_own or frame is not None

    def _add_host(self, name: str, category: str, entry: Any, args: dict[str, Any]) -> None:
        annotation = category == "user_annotation"
        self._marks_ranges |= annotation
        if step := _STEP.match(name):
            self.profile.steps.append((*_span(entry), int(step[1])))
            return
        event = Event(name, self._thread(entry), *_span(entry))
        self.profile.events.append(event)
        if name.startswith(_HOST_BACKENDS):
            # Two threads run them, so those of different sizes can swap places.
            sizes = "" if "all_to_all" in name else str(args.get("Input Dims"))[:_LONGEST_FRAME]
            key = self._distinct.name(f"{name} {sizes}")
            self.profile.host_collectives.append(Collective(key, event.start_ns, event.end_ns))
        event.is_range = annotation or name.startswith(_RANGE_PREFIXES) or compiles(name)
        if event.is_range:
            return
        event.inputs = self._inputs.read(args)
        if (sequence := _integer(args.get("Sequence number"), -1)) >= 0:
            event.sequence = sequence
        if type(stack := args.get("Call stack")) is str:
            event.source, event.caller = lines_in(stack[: 10 * _LONGEST_FRAME])
        if name == _ACCUMULATE or (event.sequence is not None and args.get("Fwd thread id")):
            self._bare_nodes.append(event)
        elif "Trace name" in args and "::" not in name and event.sequence is None:
            self._unnamespaced.append(event)

    def _add_device(self, name: str, category: str, entry: Any, args: dict[str, Any]) -> None:
        start_ns, end_ns = _span(entry)
        if category.startswith("mtia"):
            self.profile.accelerator = "mtia"
        if _GROUP_KEYS[0] in args:
            group = " ".join(str(args.get(key))[:_LONGEST_FRAME] for key in _GROUP_KEYS)
            self.profile.groups[_integer(args.get("correlation"), -2)] = self._distinct.name(group)
        self.profile.devices.add(_integer(args.get("device"), 0))
        self.profile.device_events.append(
            DeviceEvent(
                name,
                _DEVICE[category],
                _integer(args.get("stream"), _integer(entry.get("tid"), 0)),
                start_ns,
                end_ns - start_ns,
                _integer(args.get("correlation"), -2),
                *launch_configuration(args),
            )
        )

    def _add_memory(self, args: dict[str, Any]) -> None:
        """Note an allocation. Only a GPU's allocator counts what it held before the profile."""
        if _integer(args.get("Device Type"), 0) > 0:
            held_bytes = _integer(args.get("Total Allocated"), 0)
            self.profile.peak_allocated_bytes = max(self.profile.peak_allocated_bytes, held_bytes)

    def _thread(self, entry: dict[str, Any]) -> int:
        """Threads are numbered as they come: old files name them, and processes reuse numbers."""
        return self._threads.setdefault(
            f"{entry.get('pid')} {entry.get('tid')}"[:100], len(self._threads)
        )


def _span(entry: dict[str, Any]) -> tuple[int, int]:
    start_us, duration_us = entry.get("ts"), entry.get("dur", 0)
    if not isinstance(start_us, int | float) or not isinstance(duration_us, int | float):
        raise damaged("an event's times are not numbers")
    if not (abs(start_us) < _LATEST_US and abs(duration_us) < _LONGEST_US):
        raise damaged("an event has an impossible time")
    start_ns = round(start_us * 1000)
    return start_ns, start_ns + max(round(duration_us * 1000), 0)


def _integer(value: Any, default: int) -> int:
    return value if type(value) is int and abs(value) < limits.MAX_INTEGER else default
