"""Follow which of the user's lines is running.

The profiler's own stacks name only lines that call a function, so not `x + y`, and they time every
Python call. A trace function that leaves library code alone is exact, and cheaper.
"""

import importlib.util
import inspect
import os
import re
import sys
import sysconfig
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeAlias, TypeVar

from optracker.capture.clock import now_ns

MAX_LINES = 2_000_000
"""Lines followed in one step. A step that is mostly a Python loop must not fill the memory."""

_LIBRARIES = (
    "torch",
    "functorch",
    "triton",
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "pytorch_lightning",
    "torchmetrics",
    "typing_extensions",
    "hydra",
    "mlflow",
    "rich",
    "tqdm",
)
_TRACING_COPIES_LOCALS = sys.version_info < (3, 11)
_MAIN = "__main__"
_OURS = Path(__file__).parents[2]
_DEMO_MODELS = str(_OURS / "integrations" / "demo")
_INSTALLED = re.compile(r"-packages\b|\b(transformers|diffusers)_modules\b|\btorch[/\\]hub\b")

T = TypeVar("T")
Line: TypeAlias = tuple[str, int] | None
Watcher: TypeAlias = Callable[[FrameType], Callable[[], None] | None]
"""Called as a library function starts. What it returns is called as that function ends."""


class History(Generic[T]):
    """A value that changes over time."""

    def __init__(self, initial: T) -> None:
        self.times_ns = [0]
        self.values = [initial]

    def set(self, value: T) -> None:
        self.values.append(value)
        self.times_ns.append(now_ns())

    def at(self, when_ns: int) -> T:
        return self.values[self.changes_until(when_ns)]

    def changes_until(self, when_ns: int) -> int:
        return bisect_right(self.times_ns, when_ns) - 1


@cache
def _library_paths() -> tuple[str, ...]:
    launchers = sysconfig.get_path("scripts")
    paths = [f"{_OURS}{os.sep}", f"{launchers}{os.sep}", "<frozen ", "<eval_with_key>"]
    for name in _LIBRARIES:
        spec = importlib.util.find_spec(name) if name not in sys.modules else None
        origin = spec.origin if spec else getattr(sys.modules.get(name), "__file__", None)
        if origin:
            paths.append(origin.removesuffix("__init__.py"))
    return tuple(paths)


@cache
def is_users(filename: str) -> bool:
    """Whether a file is neither Python's, torch's, Lightning's nor ours."""
    if filename.startswith(_DEMO_MODELS):
        return True
    if filename.startswith(_library_paths()) or "torchinductor_" in filename:
        return False
    return "-packages" in filename or not filename.startswith(sysconfig.get_path("stdlib") + os.sep)


@cache
def is_installed(filename: str) -> bool:
    """Whether a file that `is_users` is of a library, or is a model's code from a hub."""
    return bool(_INSTALLED.search(filename)) and not filename.startswith(_DEMO_MODELS)


def frames() -> Iterator[FrameType]:
    """This thread's frames, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_frames() -> list[FrameType]:
    return [frame for frame in frames() if is_users(frame.f_code.co_filename)]


def line_of(frame: FrameType) -> Line:
    return frame.f_code.co_filename, frame.f_lineno


def own_line(stack: Sequence[FrameType]) -> Line:
    """The line of the first of the user's frames that is not in an installed library."""
    return next((line_of(f) for f in stack if not is_installed(f.f_code.co_filename)), None)


class LineTracer:
    """Writes the running line of this thread to `lines`, and tells `watchers` of library calls.

    While that line is in an installed library, `own_lines` has the user's own line that led there.
    `watchers` go by file, then by function name. `now_and_then` is called every 1,024 lines.
    """

    def __init__(
        self,
        lines: History[Line],
        own_lines: History[Line],
        watchers: Mapping[str, Mapping[str, Watcher]],
        now_and_then: Callable[[], None],
    ) -> None:
        self._now_and_then = now_and_then
        self.on_exception: Callable[[BaseException, Line], None] = lambda *_: None
        self.muted = 0  # while above zero, calls are not followed
        self._lines, self._own_lines = lines, own_lines
        self._watchers = dict(watchers)
        self._callers: list[tuple[Line, Line]] = []  # the two lines that each return restores
        self._on_call, self._on_line = self._trace_functions()

    @property
    def is_tracing(self) -> bool:
        """Whether this thread is being followed."""
        return sys.gettrace() is self._on_call

    @property
    def overflowed(self) -> bool:
        return len(self._lines.values) > MAX_LINES

    @property
    def functions(self) -> tuple[Callable[..., Any], ...]:
        """What runs between the user's own calls."""
        return self._on_call, self._on_line

    def start(self) -> bool:
        """False if a debugger or a coverage tool has the thread's one trace function."""
        frames = users_frames()
        self._lines.set(line_of(frames[0]) if frames else None)
        self._own_lines.set(own_line(frames))
        if sys.gettrace() is not None:
            return False
        outer = range(len(frames) - 1, 0, -1)
        self._callers[:] = [(line_of(frames[at]), own_line(frames[at:])) for at in outer]
        for frame in frames:
            frame.f_trace = self._on_line
        sys.settrace(self._on_call)
        return True

    def stop(self) -> None:
        if self.is_tracing:
            sys.settrace(None)
        for frame in users_frames():
            if frame.f_trace is self._on_line:
                frame.f_trace = None
                if _TRACING_COPIES_LOCALS and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                    frame.f_locals.clear()  # only the copy, which would keep tensors alive

    def forget_watchers(self) -> None:
        self._watchers.clear()
        self._now_and_then, self.on_exception = lambda: None, lambda *_: None

    def _trace_functions(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Closures, because they run for every call and line, and attributes are slower."""
        lines, callers, watchers = self._lines.values, self._callers, self._watchers
        add_line, add_time = lines.append, self._lines.times_ns.append
        own_lines, set_own_line = self._own_lines.values, self._own_lines.set
        ignored: set[str] = set()

        def on_call(frame: FrameType, event: str, arg: Any) -> Any:
            filename = frame.f_code.co_filename
            if filename in ignored or self.muted:
                return None
            if filename == "<string>" and frame.f_globals.get("__name__", _MAIN) != _MAIN:
                return None  # It is generated code, such as the constructor of a named tuple.
            if is_users(filename):
                caller = lines[-1]
                callers.append((caller, own_lines[-1]))
                if is_installed(filename) and caller and not is_installed(caller[0]):
                    set_own_line(caller)
                return on_line
            if filename not in watchers:
                ignored.add(filename)
            elif watcher := watchers[filename].get(frame.f_code.co_name):
                frame.f_trace_lines = False
                return _at_return(watcher(frame))
            return None

        def on_line(frame: FrameType, event: str, arg: Any) -> Any:
            if event == "line":
                add_line((frame.f_code.co_filename, frame.f_lineno))
            elif event == "return":
                caller, own = callers.pop() if callers else (None, None)
                add_line(caller)
                if own is not own_lines[-1]:
                    set_own_line(own)
            else:
                if event == "exception":
                    self.on_exception(arg[1].with_traceback(arg[2]), line_of(frame))
                return on_line
            add_time(now_ns())
            if len(lines) > MAX_LINES:
                sys.settrace(None)
                self._lines.set(None)
            elif not len(lines) % 1024:
                self._now_and_then()
            return on_line

        return on_call, on_line


def _at_return(action: Callable[[], None] | None) -> Callable[..., Any] | None:
    if action is None:
        return None

    def on_event(frame: FrameType, event: str, arg: Any) -> None:
        if event == "return":
            action()

    return on_event
