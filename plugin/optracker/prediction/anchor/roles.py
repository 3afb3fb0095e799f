"""What accounts for each measured kernel of a step. Every kernel gets exactly one role."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from operator import attrgetter

from optracker.costs import count
from optracker.costs.registry import UNKNOWN
from optracker.prediction.anchor.names import is_collective, is_product
from optracker.trace import Call, Kernel, Operation, Range, Step, Trace
from optracker.trace.caching import computed_once

_COMMUNICATES = re.compile(r"[nr]ccl:|_?c10d|record_param_comms|\w+::all_(reduce|gather)")
_KIND = re.compile(
    r"(?P<replicas>all_?reduce|broadcast)|(?P<shards>all_?gather|reduce_?scatter)"
    r"|(?P<other>all_?to_?all|send|recv)",
    re.IGNORECASE,
)


class Role(Enum):
    RULED = auto()  # an operator with a cost rule launched it
    GUESSED = auto()  # an operator without one did, and the bytes of its inputs are a fair guess
    UNSEEN = auto()  # no shapes stand for it: it is a CUDA graph's, say, or a custom product
    HOST_COPY = auto()
    REPLICAS = auto()  # a collective of the kind that keeps replicas equal
    SHARDS = auto()  # one of the kind that gathers or scatters shards
    EXCHANGE = auto()  # any other, such as an all-to-all


COLLECTIVES = (Role.REPLICAS, Role.SHARDS, Role.EXCHANGE)
_ROLE_OF_KIND = {"replicas": Role.REPLICAS, "shards": Role.SHARDS, "other": Role.EXCHANGE}


@computed_once
def trace_roles(trace: Trace) -> list[list[list[Role]]]:
    """The role of each kernel, by step and operation."""
    return [step_roles(step) for step in trace.records]


def step_roles(step: Step) -> list[list[Role]]:
    ranges: dict[int, list[Range]] = defaultdict(list)
    for each in sorted(step.ranges, key=attrgetter("start_us")):
        if _COMMUNICATES.match(each.name):
            ranges[each.thread].append(each)
    return [list(_roles(op, ranges[op.thread])) if op.kernels else [] for op in step.operations]


def _roles(op: Operation, ranges: list[Range]) -> Iterator[Role]:
    nested = _Nested(op)
    for kernel in op.kernels:
        launch_us = op.end_us if kernel.launch_us is None else kernel.launch_us
        calls = [op.call, *nested.around(launch_us)]
        begun = bisect_right(ranges, launch_us, key=attrgetter("start_us"))
        launchers = [r.name for r in ranges[begun - 1 : begun] if launch_us <= r.end_us]
        launchers += [call.name for call in reversed(calls) if _COMMUNICATES.match(call.name)]
        yield _role(kernel, calls, launchers)


def _role(kernel: Kernel, calls: list[Call], launchers: list[str]) -> Role:
    """`calls` enclose its launch, and `launchers` are the names of the collectives that do."""
    if kernel.kind == "copy" and ("HtoD" in kernel.name or "DtoH" in kernel.name):
        return Role.HOST_COPY
    if not is_collective(kernel):
        for works in (count(call) for call in calls if call.name.startswith("aten::")):
            is_known = bool(works) and all(work.kind != UNKNOWN for work in works)
            if is_known and (not is_product(kernel) or any(work.is_product for work in works)):
                return Role.RULED
        if not launchers or kernel.kind != "kernel":
            is_sized = any(work.kind == UNKNOWN and work.moved_bytes for work in count(calls[-1]))
            return Role.GUESSED if is_sized and not is_product(kernel) else Role.UNSEEN
    # NCCL has named every kernel SendRecv, and RCCL names them all Generic.
    kind = next(filter(None, map(_KIND.search, [*launchers, kernel.name])), None)
    return _ROLE_OF_KIND[kind.lastgroup or ""] if kind else Role.REPLICAS


class _Nested:
    """The calls below an operation, to look up by time."""

    def __init__(self, op: Operation) -> None:
        self._calls = list(op.call.walk())[1:] if op.child_spans_us else []
        self._starts_us, self._ends_us = op.child_spans_us[::2], op.child_spans_us[1::2]
        self._parents: list[int] = []
        for at, start_us in enumerate(self._starts_us):
            self._parents.append(next(self._open(at - 1, start_us), -1))

    def around(self, time_us: float) -> list[Call]:
        """Outermost first."""
        time_us -= 1e-4  # a launch may return in the instant in which its caller does
        begun = bisect_right(self._starts_us, time_us) - 1
        return [self._calls[at] for at in self._open(begun, time_us)][::-1]

    def _open(self, at: int, time_us: float) -> Iterator[int]:
        while at >= 0:
            if self._ends_us[at] > time_us:
                yield at
            at = self._parents[at]
