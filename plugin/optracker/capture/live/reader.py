"""Turn the profiler's results into plain events.

Neither of its two views is complete: the tree has nesting, allocations and the tensors inside
lists, and the flat list has integer lists and the thread of a node's forward call.
"""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any

import torch

from optracker.capture.events import NODE_PREFIX, Allocation, Event
from optracker.capture.inspection import dtype_name
from optracker.capture.live.profiler import event_tree
from optracker.trace import Argument, TensorSpec
from optracker.trace.listing import NO_WORK

_COMPILING = re.compile(
    r"dynamo|entire_(frame|backward)_compile|.*\(dynamo_timed\)|[\w.]+_data: .*compile_id=.*"
)
# These change their running statistics, the fourth and fifth arguments, without saying so.
_BATCH_NORMS = frozenset({"aten::batch_norm", "aten::native_batch_norm"})
_ARITHMETIC = frozenset(
    f"aten::{name}{suffix}" for name in ("add", "sub", "mul", "div") for suffix in ("", "_")
)
_LOADING = "enumerate(DataLoader)#next"  # begins as torch's own range does, which readers know
_HOLD_NOTHING = frozenset(
    {"TorchDynamo Cache Lookup", "Pregraph bytecode", "AOTDispatcher Runtime Wrapper Prologue"}
)
_GRAPH_LAUNCHES = ("cudaGraphLaunch", "cuGraphLaunch", "hipGraphLaunch")
_PLAIN = (bool, int, float, str)


class Reader:
    """Reads one or more stretches of recording.

    Args:
        resolve: For fake tensors, which have no memory: gives the address behind a tensor's
            implementation at a time.
        accelerator: The type of device that holds the model.
    """

    def __init__(
        self, resolve: Callable[[int, int], int | None] | None = None, accelerator: str = "cpu"
    ) -> None:
        self.events: list[Event] = []
        self.allocations: list[Allocation] = []
        self.compiled = False  # whether torch.compile was at work, whose calls are left out
        self.replays_graphs = False  # whether a CUDA graph was launched
        self.peak_gpu_bytes = 0  # the most that a GPU's allocator had handed out
        self.tensors: dict[Event, list[int]] = {}  # only where allocations go unreported
        self._accelerator = accelerator
        self._names_tensors = False
        self._resolve = resolve
        self._specs: dict[tuple[Any, ...], TensorSpec] = {}
        self._flat: dict[tuple[int, int], Any] = {}

    @property
    def device_types(self) -> set[str]:
        return {spec.device for spec in self._specs.values() if spec.device}

    def read(self, results: Any) -> None:
        tree = event_tree(results)
        profiler = torch._C._profiler
        self._operator = profiler._ExtraFields_TorchOp
        self._allocation = profiler._ExtraFields_Allocation
        self._tensor = profiler._TensorMetadata
        scopes = profiler.RecordScope
        self._range_scopes = (scopes.USER_SCOPE, scopes.TORCHSCRIPT_FUNCTION)
        # A GPU's events are numbered apart from operators, so the number alone is ambiguous.
        flat = results.events()
        self._flat = {(e.correlation_id(), e.start_ns()): e for e in flat}
        self._names_tensors = self._resolve is None and not any(
            e.name() == "[memory]" and e.device_type().name.lower() in (self._accelerator, "hip")
            for e in flat
        )
        self.replays_graphs |= any(e.name().startswith(_GRAPH_LAUNCHES) for e in flat)
        self._read_all(tree, self.events)
        self._flat = {}

    def leave_to_loader(self, spans_ns: Sequence[tuple[int, int]]) -> None:
        """Mark stretches in which calls were muted. Allocations cannot be, so they go here."""
        for start_ns, end_ns in spans_ns:
            thread = self.events[0].thread if self.events else 0
            self.events.append(Event(_LOADING, thread, start_ns, end_ns, is_range=True))
            self.allocations = [
                a for a in self.allocations if a.size_bytes < 0 or not start_ns < a.time_ns < end_ns
            ]

    def _read_all(self, nodes: list[Any], events: list[Event], parent: str = "") -> None:
        for node in nodes:
            fields = node.extra_fields
            kind = type(fields)
            if kind is self._allocation:
                device = fields.device.type
                self.allocations.append(
                    Allocation(node.start_time_ns, fields.ptr, fields.alloc_size, device)
                )
                if device == "cuda":
                    self.peak_gpu_bytes = max(self.peak_gpu_bytes, fields.total_allocated)
            elif kind is self._operator:
                name = node.name
                if name == "aten::to" and parent in _ARITHMETIC and not fields.inputs[0].sizes:
                    continue  # a CPU converts the 2 in `x * 2`: a third of all events with Adam
                if self._resolve and (name == "PythonDispatchMode" or name.startswith("prim::")):
                    continue
                if not name.startswith("aten::") and _COMPILING.fullmatch(name):
                    self.compiled = True
                    continue
                event = self._event(name, node, fields)
                events.append(event)
                if event.children and not name.startswith("aten::"):
                    events += _take_strays(event)
            else:  # a GPU's event, or a call into its runtime, under which operators can land
                self._read_all(node.children, events)

    def _event(self, name: str, node: Any, fields: Any) -> Event:
        start_ns = node.start_time_ns
        event = Event(name, node.start_tid, start_ns, max(node.end_time_ns, start_ns))
        if (sequence := fields.sequence_number) >= 0:
            event.sequence = sequence
        if not name.startswith("aten::"):
            event.is_range = fields.scope in self._range_scopes
            if name.startswith(NODE_PREFIX) or sequence >= 0:
                flat = self._flat.get((node.correlation_id, event.start_ns))
                event.forward_thread = (flat.fwd_thread_id() or None) if flat else None
        if inputs := fields.inputs:
            self._read_inputs(event, node, inputs)
        if children := node.children:
            self._read_all(children, event.children, name)
        return event

    def _read_inputs(self, event: Event, node: Any, inputs: list[Any]) -> None:
        arguments: list[Argument] = []
        addresses: list[int | None] = []
        written: list[int | None] = []
        targets = _written_arguments(event.name, getattr(node, "overload_name", ""))
        concrete = None
        for position, value in enumerate(inputs):
            kind, first = type(value), len(addresses)
            if kind is self._tensor:
                arguments.append(self._spec(value, event, addresses))
            elif kind is list:
                arguments.append(tuple([self._spec(item, event, addresses) for item in value]))
            elif value is None:
                if concrete is None:
                    flat = self._flat.get((node.correlation_id, event.start_ns))
                    concrete = flat.concrete_inputs() if flat else []
                value = concrete[position] if position < len(concrete) else None
                arguments.append(None if value is None else _plain(value))
            else:
                arguments.append(value if kind is int or kind is bool else _plain(value))
            if position in targets:
                written += addresses[first:]
        event.inputs, event.addresses = tuple(arguments), tuple(addresses)
        if written and (event.name not in _BATCH_NORMS or arguments[5]):
            event.written = tuple(written)

    def _spec(self, tensor: Any, event: Event, addresses: list[int | None]) -> TensorSpec:
        if self._resolve:
            # An operator's inputs are known once it has run. A node's may be gone by then.
            when_ns = event.end_ns if event.forward_thread is None else event.start_ns
            addresses.append(self._resolve(tensor.impl_ptr, when_ns))
        else:
            addresses.append(tensor.storage_data_ptr or None)
            if self._names_tensors:
                self.tensors.setdefault(event, []).append(tensor.impl_ptr)
        key = (tuple(tensor.sizes), tensor.dtype, tuple(tensor.strides), tensor.device)
        spec = self._specs.get(key)
        if spec is None or not key[2]:  # only tensors without strides can differ in layout
            shape, dtype, strides, device = key
            is_strided = tensor.layout == torch.strided
            is_sparse = not is_strided and "sparse" in str(tensor.layout)
            device_type = device.type
            if self._resolve:  # a dry run's GPU is a CPU with an index
                device_type = "cpu" if device.index is None else "cuda"
            found = TensorSpec(
                shape, dtype_name(dtype), strides if is_strided else None, device_type, is_sparse
            )
            if found != spec:
                spec = self._specs[key] = found
        return spec


def _take_strays(event: Event) -> list[Event]:
    """The profiler nests all that follows under an event whose end it lost, as around a graph."""
    end_ns = event.start_ns if event.name in _HOLD_NOTHING else event.end_ns
    first = bisect_left(event.children, end_ns, key=attrgetter("start_ns"))
    strays, event.children = event.children[first:], event.children[:first]
    return strays


def _plain(value: Any) -> Argument:
    if isinstance(value, list | tuple):
        return tuple([_plain(item) for item in value])
    if value != value:  # every NaN must be the same object, or equal calls would differ
        return math.nan
    return value if type(value) in _PLAIN else None


@cache
def _written_arguments(name: str, overload: str) -> frozenset[int]:
    if name in _BATCH_NORMS:
        return frozenset({3, 4})
    namespace, _, operator = name.partition("::")
    try:
        schema = torch._C._get_schema(name, overload)
    except (AttributeError, RuntimeError):
        is_in_place = namespace == "aten" and operator.endswith("_") and operator[-2] != "_"
        return frozenset({0} if is_in_place else ())
    if name in NO_WORK:  # `t_` and its like change a tensor and not its storage
        return frozenset()
    return frozenset(
        position
        for position, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
