"""Who owns a stretch of the host's time, by the ranges and Python calls that are open in it."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from optracker.capture.chrome.context import TRACKERS, frame_of, is_own
from optracker.trace.stretches import LOADING_RANGE
from optracker.trace.timings import TimeKind

LONG_NS = 2_000_000
"""Ordinary Python reaches its next operator sooner, also on a slow host under the profiler."""

GARBAGE_COLLECTION = "Python GC"
_COMPILING = re.compile(
    r"(dynamo|entire_(frame|backward)_compile)$"
    r"|.*\b(compile_inner|bw_compiler|_backward_impl) \(dynamo_timed\)$"
)

# Each pattern is searched for in a range's or a call's name. The first kind that is open wins.
_KINDS: dict[TimeKind, re.Pattern[str]] = {
    "loader": re.compile(f"^{re.escape(LOADING_RANGE)}"),
    "compile": re.compile(f"^(?:{_COMPILING.pattern})"),
    "checkpoint": re.compile(
        r"^\[pl\]\[profile\]save_checkpoint|: save_(checkpoint|pretrained)$"
        r"|torch/(serialization|distributed/checkpoint/\w+)\.py\(\d+\): (async_)?save$"
        r"|safetensors/\w+\.py\(\d+\): save"
    ),
    "gc": re.compile(f"^{GARBAGE_COLLECTION}$|^<built-in function collect>$"),
    # The host waits for a device whose work the profile does not hold.
    "unexplained": re.compile(r"torch/\w+/(__init__|streams)\.py\(\d+\): synchronize$"),
    "logger": re.compile(
        rf"(?:^|-packages/|python[\d.]+/|torch/utils/)(?P<name>{TRACKERS})/.*\.py\("
        r"|/logger_connector\.py\(\d+\): log_metrics$"
    ),
    "callback": re.compile(r"^\[pl\]\[profile\]\[Callback\](?P<name>\w+)"),
}
_LIGHTNING_PREFIX = re.compile(r"^\[pl\]\[\w+\](\[\w+\])?")
_LONGEST_NAME = 100


class Scope(NamedTuple):
    """A range, or a call of a Python function."""

    start_ns: int
    end_ns: int
    thread: int
    name: str
    is_range: bool


class Owner(NamedTuple):
    kind: TimeKind
    name: str | None = None
    source: str | None = None


def owner_of(scopes: Iterable[Scope]) -> Owner:
    """The owner of a moment at which `scopes` are open."""
    inner_first = sorted(scopes, key=lambda scope: (-scope.start_ns, scope.end_ns))
    names = [scope.name.replace("\\", "/") for scope in inner_first]
    own = [scope for scope in inner_first if scope.is_range or _users_line(scope.name)]
    source = next((_users_line(scope.name) for scope in own if not scope.is_range), None)
    for kind, pattern in _KINDS.items():
        if found := next(filter(None, map(pattern.search, reversed(names))), None):
            has_line = kind in ("logger", "callback", "checkpoint")
            return Owner(kind, found.groupdict().get("name"), source if has_line else None)
    if not own:
        return Owner("python")
    name = own[0].name
    name = _LIGHTNING_PREFIX.sub("", name) if own[0].is_range else name.rpartition("): ")[2]
    return Owner("python", name[:_LONGEST_NAME] or None, source)


@lru_cache(maxsize=4096)
def compiles(name: str) -> bool:
    """The profiler files these ranges as operators. The calls in them are on fake tensors."""
    return bool(_COMPILING.match(name))


@lru_cache(maxsize=4096)
def owns_its_operators(name: str) -> bool:
    """Whether a scope of this name owns its time even where it calls operators."""
    kinds: tuple[TimeKind, ...] = ("loader", "compile", "checkpoint", "gc")
    return any(_KINDS[kind].search(name.replace("\\", "/")) for kind in kinds)


def _users_line(call: str) -> str | None:
    line, module_class = frame_of(call) or (None, None)
    return line if line and not module_class and is_own(line) else None
