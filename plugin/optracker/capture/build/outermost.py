"""Find a step's operations among its events, and link each autograd node to its forward one."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from optracker.capture.events import NODE_PREFIX, Event

ACCUMULATE_GRAD = "AccumulateGrad"
COMPILED_GRAPHS = ("CompiledFunction", "CompiledFxGraph")

_PRODUCT = re.compile(r"^aten::(\w*mm$|convolution|_scaled_dot_product)")
_COMPILED_REGION = "Torch-Compiled Region"
_COMPILED_GRAPH = "## Call CompiledFxGraph"

# The profiler's own remarks. They do no work and enclose none.
_REMARKS = frozenset(
    {
        "detach",
        "detach_",
        "TorchDynamo Cache Lookup",
        "Pregraph bytecode",
        "AOTDispatcher Runtime Wrapper Prologue",
    }
)
_DISPATCH_FRAMES = frozenset({"PythonDispatchMode", "PythonSubclass"})


@dataclass(slots=True)
class Outermost:
    """An operation to be. Only operator calls are left below its event."""

    event: Event
    user_range: str | None
    is_node: bool = False
    recomputed: bool = False
    forward: int | None = None
    first_run_end_ns: int | None = None  # of a rerun: about when its region first ended


def find_outermost(
    events: Iterable[Event], knows_weights: bool = False
) -> tuple[list[Outermost], list[Event]]:
    """The operations in the order in which they started, and the ranges. It consumes `events`."""
    finder = _Finder(knows_weights)
    for event in sorted(_without_remarks(events), key=lambda event: event.start_ns):
        finder.visit(event, None)
    return finder.in_order(), finder.ranges


def walk(event: Event) -> list[Event]:
    """`event` and all below it, in the order of `Call.walk`."""
    found, pending = [], [event]
    while pending:
        event = pending.pop()
        found.append(event)
        if event.children:
            pending += event.children[::-1]
    return found


def _without_remarks(events: Iterable[Event]) -> Iterator[Event]:
    return (event for event in events if event.name not in _REMARKS)


def _is_range(event: Event) -> bool:
    return event.is_range or event.name.startswith(_COMPILED_REGION)


def _is_node(event: Event) -> bool:
    return event.name.startswith(NODE_PREFIX)


def _is_checkpoint(name: str) -> bool:
    return name.endswith("CheckpointFunction")


class _Finder:
    def __init__(self, knows_weights: bool) -> None:
        self._knows_weights = knows_weights
        self.found: list[Outermost] = []
        self.ranges: list[Event] = []
        # Per thread, the operation of each sequence number. Calls that make no node share the
        # number of the next one that does, so the last call with a number is its owner.
        self._owners: dict[int, dict[int, Outermost]] = defaultdict(dict)

    def visit(self, event: Event, user_range: str | None, recomputed: bool = False) -> None:
        if event.name.startswith(_COMPILED_GRAPH):
            # Without gradients nothing else stands for the graph, whose fused kernels are unseen.
            graph = replace(event, name="CompiledFxGraph", is_range=False)
            self._add(Outermost(graph, user_range, recomputed=recomputed))
        elif _is_range(event):
            self.ranges.append(event)
            for child in _without_remarks(event.children):
                self.visit(child, event.name, recomputed)
        elif _is_node(event):
            self._visit_node(event, user_range)
        elif _is_checkpoint(event.name) or event.name in _DISPATCH_FRAMES:
            before = len(self.found)
            for child in _without_remarks(event.children):
                self.visit(child, user_range, recomputed)
            if event.sequence is not None and len(self.found) > before:
                self._owners[event.thread][event.sequence] = self.found[-1]
        else:
            self._add(Outermost(event, user_range, recomputed=recomputed))

    def _visit_node(self, wrapper: Event, user_range: str | None) -> None:
        name = wrapper.name.removeprefix(NODE_PREFIX)
        node = replace(wrapper, name=name.removeprefix("torch::autograd::"), children=[])
        for child in _without_remarks(wrapper.children):
            if child.name == name:
                node.inputs, node.addresses = child.inputs, child.addresses
                node.children += _without_remarks(child.children)
                if node.sequence is None:
                    node.sequence, node.forward_thread = child.sequence, child.forward_thread
            else:
                node.children.append(child)

        count = self._count_hoisted(node)
        hoisted, node.children = node.children[:count], node.children[count:]
        if hoisted:
            before, owner = len(self.found), self._owner_of(node)
            for child in hoisted:
                self.visit(child, user_range, recomputed=True)
            for rerun in self.found[before:]:
                rerun.first_run_end_ns = owner.event.end_ns if owner else None
            node.start_ns = hoisted[-1].end_ns
        if node.children or not _is_checkpoint(name.removesuffix("Backward")):
            self._add(Outermost(node, user_range, is_node=True))

    def _count_hoisted(self, node: Event) -> int:
        """How many of a node's first calls are not its own work, but checkpointing's."""
        last_node = last_differentiable = 0
        names = set()
        for position, child in enumerate(node.children, 1):
            for call in _calls_at_top(child):
                if _is_node(call):
                    last_node = position
                elif call.sequence is not None:
                    last_differentiable = position
                    names.add(call.name)
        if last_node or not last_differentiable:
            return last_node
        # Without reentry, the node that first needs a dropped tensor reruns the forward pass, its
        # own operator included, and then works without gradients. Under `create_graph`, which also
        # puts differentiable calls in a node, neither is so.
        forward = self._owner_of(node)
        if forward is None or forward.event.name not in names:
            return 0
        is_builtin = forward.event.name.startswith("aten::")
        if is_builtin and last_differentiable == len(node.children):
            return 0
        return last_differentiable

    def _add(self, outermost: Outermost) -> None:
        top = outermost.event
        owners = self._owners[top.thread]
        if top.sequence is not None and not outermost.is_node:
            owners[top.sequence] = outermost
        self._keep_calls(top, owners, outermost)
        if self._knows_weights and top.name.startswith(COMPILED_GRAPHS):
            self._cut_after_products(outermost)
        self.found.append(outermost)

    def _cut_after_products(self, graph: Outermost) -> None:
        """A compiled graph calls no module, but the weights of each product tell whose it is."""
        event, calls = graph.event, []
        for call in event.children[:]:
            calls.append(call)
            if _PRODUCT.search(call.name) and call is not event.children[-1]:
                part = replace(event, end_ns=call.end_ns, inputs=(), addresses=(), children=calls)
                self.found.append(replace(graph, event=part))
                event.start_ns, calls = call.end_ns + 1, []
        event.children = calls

    def _keep_calls(self, event: Event, owners: dict[int, Outermost], top: Outermost) -> None:
        """Leave only operator calls below `event`, and note their sequence numbers."""
        calls = []
        for child in event.children:
            if child.name in _REMARKS:
                continue
            is_node = child.forward_thread is not None or _is_node(child)
            if child.sequence is not None and not is_node:
                owners[child.sequence] = top
            if child.children:
                self._keep_calls(child, owners, top)
            if _is_range(child):
                self.ranges.append(child)
                calls += child.children
            elif child.name in _DISPATCH_FRAMES:
                calls += child.children
            else:
                calls.append(child)
        event.children = calls

    def _threads_for(self, node: Event) -> list[int]:
        if node.forward_thread is not None:
            return [node.forward_thread]
        return [node.thread, *self._owners]

    def _owner_of(self, node: Event) -> Outermost | None:
        for thread in self._threads_for(node):
            if node.sequence in (owners := self._owners.get(thread, {})):
                return owners[node.sequence]
        return None

    def in_order(self) -> list[Outermost]:
        # A range on one thread can enclose the work of another, so the visit was not in order.
        self.found.sort(key=lambda outermost: outermost.event.start_ns)
        positions = {id(outermost): position for position, outermost in enumerate(self.found)}
        numbers = {thread: sorted(owners) for thread, owners in self._owners.items()}
        for position, outermost in enumerate(self.found):
            if outermost.is_node and outermost.event.name != ACCUMULATE_GRAD:
                owner = self._owner_of(outermost.event) or self._maker_of(outermost.event, numbers)
                if owner is not None and positions[id(owner)] < position:
                    outermost.forward = positions[id(owner)]
        return self.found

    def _maker_of(self, node: Event, numbers: dict[int, list[int]]) -> Outermost | None:
        """Find the call that made a node. A write to a view makes several under one number."""
        if node.sequence is not None:
            for thread in self._threads_for(node):
                if below := bisect_right(numbers.get(thread, []), node.sequence):
                    return self._owners[thread][numbers[thread][below - 1]]
        return None


def _calls_at_top(event: Event) -> Iterator[Event]:
    if _is_range(event):
        for child in event.children:
            yield from _calls_at_top(child)
    else:
        yield event
