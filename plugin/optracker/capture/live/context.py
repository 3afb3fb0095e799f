"""What the profiler does not record about a call: its module, its line and autocast's state."""

import linecache
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils.rnn import PackedSequence
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from optracker.capture.clock import now_ns
from optracker.capture.events import Event
from optracker.capture.inspection import attention_backends, dtype_name
from optracker.capture.live import profiler
from optracker.capture.live.lines import (
    History,
    Line,
    LineTracer,
    Watcher,
    is_installed,
    line_of,
    own_line,
    users_frames,
)
from optracker.errors import warn
from optracker.trace import TensorSpec

_RECURRENT = frozenset({"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"})
_OPTIMIZERS = ("adam", "adamw", "adagrad", "rmsprop", "sgd")
# The profiler's clock is fitted to ours, so a call is looked up a little after its start.
_CLOCK_MARGIN_NS = 2_000

_installed: "weakref.WeakSet[Context]" = weakref.WeakSet()


class Context:
    """Watches one step, between `install` and `remove`, and then annotates its events.

    Args:
        names: The path of each module, by its `id`.
        autocast_device: The device type whose autocast state counts.
        on_update: Called with each optimizer that has made a step.
        give_up: Called with the reason why the step cannot be recorded any further.
        max_operations: How many the step may have.
    """

    def __init__(
        self,
        names: Mapping[int, str],
        autocast_device: str,
        on_update: Callable[[torch.optim.Optimizer], None],
        give_up: Callable[[str], None],
        max_operations: float,
    ) -> None:
        self.optimizer_spans: list[tuple[int, int]] = []
        self.attention_backends = attention_backends()
        self.lines_are_exact = True
        self._names = names
        self._autocast_device = autocast_device
        self._on_update = on_update
        self._thread = threading.get_ident()
        self._modules = History[str | None](None)
        self._lines = History[Line](None)
        self._own_lines = History[Line](None)
        self._autocast = History[str | None](None)
        self._batch_sizes = History[torch.Tensor | None](None)
        self._outer: list[tuple[str | None, Line, Line, str | None]] = []
        self._is_resting = False
        self._handles: list[RemovableHandle] = []
        self._give_up = give_up
        self._max_operations = max_operations
        self._nodes_before = profiler.autograd_nodes_made()
        self._tracer = LineTracer(self._lines, self._own_lines, self._watchers(), self._check_size)

    @property
    def course(self) -> object:
        """The modules, lines and autocast states that the step went through."""
        packed = len(self._batch_sizes.values) > 1 and now_ns()  # their values set the cost
        lines = self._lines.values, self._own_lines.values
        return self._modules.values, lines, self._autocast.values, packed

    @property
    def lines(self) -> History[Line]:
        return self._lines

    def watch_exceptions(self, watcher: Callable[[BaseException, Line], None]) -> None:
        """Tell `watcher` of each exception that reaches a line of the user's."""
        self._tracer.on_exception = watcher

    def install(self) -> None:
        _installed.add(self)
        self._is_resting = False
        self._note_autocast()
        self._add_hooks()
        profiler.never_compile(*self._tracer.functions)
        self.lines_are_exact &= self._tracer.start()

    def remove(self) -> None:
        self._tracer.stop()
        self._remove_hooks()
        _installed.discard(self)
        self.lines_are_exact &= not self._tracer.overflowed

    def annotate(self, event: Event) -> None:
        """Fill in `event`, and those below it that may turn out to be outermost calls."""
        when_ns = min(event.start_ns + _CLOCK_MARGIN_NS, (event.start_ns + event.end_ns) // 2)
        event.module = self._modules.at(when_ns)
        event.source = _source(line := self._lines.at(when_ns))
        if line and is_installed(line[0]):
            event.caller = _source(self._own_lines.at(when_ns))
        event.autocast = self._autocast.at(when_ns)
        if self.lines_are_exact:
            event.lines_run = self._lines.changes_until(when_ns)
        if event.name in _RECURRENT:
            _put_batch_sizes(event, self._batch_sizes.at(when_ns))
        elif not event.name.startswith("aten::"):
            for child in event.children:
                self.annotate(child)

    def clear(self) -> None:
        """Let go of packed sequences' batch sizes, and of the cycle that leads to the model."""
        self._tracer.forget_watchers()
        self._batch_sizes = History(None)

    def _check_size(self) -> None:
        """The profiler has no count while it runs. A node stands for two operations, at least."""
        if threading.get_ident() == self._thread and not torch.compiler.is_compiling():
            nodes = profiler.autograd_nodes_made() - self._nodes_before
            if max(2 * nodes, len(self._modules.values) // 2) > self._max_operations:
                self._give_up(too_large(self._max_operations))

    # Global hooks, unlike a module's own, leave fused paths such as TransformerEncoder's on.

    def _add_hooks(self) -> None:
        self._handles = [
            register_module_forward_pre_hook(self._before_module),
            register_module_forward_hook(self._after_module, always_call=True),
            register_optimizer_step_post_hook(self._after_update),
        ]

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _before_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or not profiler.records_this_thread():
            return
        self._enter(module)
        if args and type(args[0]) is PackedSequence:
            self._batch_sizes.set(args[0].batch_sizes)
        if not self._tracer.is_tracing:  # autograd's own thread, or one under a debugger
            frames = users_frames()
            self._lines.set(next(map(line_of, frames), None))
            self._own_lines.set(own_line(frames))
            self._note_autocast()
            self._check_size()

    def _after_module(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and profiler.records_this_thread():
            self._leave()

    def _after_update(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            was_tracing, self._is_resting = self._is_resting or self._tracer.is_tracing, False
            self._tracer.stop()
            try:
                self._on_update(optimizer)
            except Exception as error:  # this runs inside the user's `optimizer.step()`
                warn(f"The trace will not tell gradients from activations: {error!r}")
            if was_tracing:
                self._tracer.start()

    def _enter(self, module: object) -> None:
        outer = self._modules.values[-1]
        lines = self._lines.values[-1], self._own_lines.values[-1]
        self._outer.append((outer, *lines, self._autocast.values[-1]))
        self._modules.set(self._names.get(id(module), outer))

    def _leave(self) -> None:
        if self._outer:
            module, line, own, autocast = self._outer.pop()
            self._modules.set(module)
            if threading.get_ident() != self._thread:
                self._lines.set(line)
                self._own_lines.set(own)
                self._autocast.set(autocast)

    # A few of torch's functions are watched through the line tracer, which patches nothing.

    def _watchers(self) -> dict[str, dict[str, Watcher]]:
        watched: list[tuple[str, str, Watcher]] = [
            ("amp/autocast_mode.py", "__enter__ __exit__", lambda _: self._note_autocast),
            ("amp/grad_scaler.py", "unscale_ step update", self._as_optimizer),
            ("nn/utils/clip_grad.py", "clip_grad_norm_ clip_grad_value_", self._as_optimizer),
            ("nn/attention/__init__.py", "sdpa_kernel", self._watch_attention),
            ("_dynamo/eval_frame.py", "__call__ compile_wrapper _fn", self._hide_from_compiler),
            ("autograd/profiler.py", "_prepare_trace _start_trace", self._meet_rival),
            ("cuda/graphs.py", "capture_begin", self._meet_capture),
        ]
        for file, functions, _ in watched:
            _check_defined(file, functions)
        watched += [(f"optim/{name}.py", "_init_group", self._rest) for name in _OPTIMIZERS]
        folder = Path(torch.__file__).parent
        return {
            str(folder / file): dict.fromkeys(functions.split(), watcher)
            for file, functions, watcher in watched
        }

    def _meet_rival(self, frame: FrameType) -> None:
        self._give_up("another profiler started during it.")

    def _meet_capture(self, frame: FrameType) -> None:
        """Stopping the profiler is a sync, which is safe only before the capture has begun."""
        self._give_up("the script captured a CUDA graph during it.")

    def _note_autocast(self) -> None:
        device = self._autocast_device
        is_on = torch.is_autocast_enabled(device)
        self._autocast.set(dtype_name(torch.get_autocast_dtype(device)) if is_on else None)

    def _as_optimizer(self, frame: FrameType) -> Callable[[], None]:
        start_ns = now_ns()
        return lambda: self.optimizer_spans.append((start_ns, now_ns()))

    def _rest(self, frame: FrameType) -> None:
        """An update is much Python and none of it the user's: let it run at full speed."""
        self._is_resting = True
        self._tracer.stop()

    def _watch_attention(self, frame: FrameType) -> Callable[[], None]:
        def keep_the_narrowest() -> None:
            self.attention_backends = min(self.attention_backends, attention_backends(), key=len)

        return keep_the_narrowest

    def _hide_from_compiler(self, frame: FrameType) -> Callable[[], None] | None:
        """Take the hooks out for a compiled call: torch warns of them, and may guard on them."""
        if frame.f_code.co_name == "_fn" and "callback" not in frame.f_code.co_freevars:
            return None  # this wrapper turns compiling off. Before torch 2.8 both had its name
        variables = frame.f_locals
        profiler.never_compile(*self._tracer.functions)
        self._enter(getattr(variables.get("fn"), "__self__", variables.get("self")))
        self._tracer.muted += 1
        self._remove_hooks()

        def come_back() -> None:
            self._tracer.muted -= 1
            self._leave()
            if self in _installed:
                self._add_hooks()

        return come_back


def too_large(max_operations: float) -> str:
    return (
        f"it has over {max_operations:,.0f} operations, which would take gigabytes of memory to "
        "record. Track a step with fewer accumulated batches, and predict with accumulation=N."
    )


@cache
def _source(line: Line) -> str | None:
    return None if line is None else f"{line[0]}:{line[1]}"


def _put_batch_sizes(event: Event, batch_sizes: torch.Tensor | None) -> None:
    """Replace a packed RNN's second argument by its values, which set the cost."""
    argument = event.inputs[1] if len(event.inputs) > 1 else None
    if batch_sizes is None or not isinstance(argument, TensorSpec):
        return
    if argument.shape == batch_sizes.shape:
        with suppress(RuntimeError):  # a fake tensor may have no values
            sizes = tuple(map(int, batch_sizes.tolist()))
            event.inputs = (event.inputs[0], sizes, *event.inputs[2:])
            event.addresses = event.addresses[:1] + event.addresses[2:]


def _remove_in_child() -> None:
    """A DataLoader worker that is forked in a tracked step would record for its whole life."""
    for context in list(_installed):
        context.remove()
        profiler.record_this_thread(False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_in_child)


@cache
def _check_defined(file: str, functions: str) -> None:
    """A function that torch has moved would never be seen, and nothing else would show it."""
    source = "".join(linecache.getlines(str(Path(torch.__file__).parent / file)))
    if not any(f"def {name}(" in source for name in functions.split()):
        warn(f"torch/{file} has none of {functions}, so steps may be misread. Upgrade optracker.")
