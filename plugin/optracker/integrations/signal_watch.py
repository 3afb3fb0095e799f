"""Lets `optracker run` know that a script was told to stop, whichever handlers the script sets.

While the watch is on, `signal.signal` and `signal.getsignal` keep the script's handlers for SIGINT
and SIGTERM in a table. The real handler notes each signal, and then does what the table says.
"""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from optracker.errors import forgiving
from optracker.signals import STOP_SIGNALS

echo_window_s = 0.0
"""A signal that repeats within this time is dropped. A sweep's job may get each one twice."""

_set_handler, _get_handler = signal.signal, signal.getsignal
_handlers: dict[int, Any] = {}
_arrived_s: dict[int, float] = {}
_last_actions: list[Callable[[], object]] = []


@contextmanager
def watching() -> Iterator[None]:
    _arrived_s.clear()
    try:
        for number in STOP_SIGNALS:
            if (handler := _get_handler(number)) is not None:
                _handlers[number] = handler
                _signal(number, handler)
        vars(signal).update(signal=_signal, getsignal=_getsignal)
        yield
    finally:
        _stop()


def arrived_since(start_s: float = -math.inf) -> bool:
    """Whether the script got SIGINT or SIGTERM after this reading of `time.monotonic`."""
    return any(arrived_s > start_s for arrived_s in _arrived_s.values())


def before_dying(action: Callable[[], object]) -> None:
    """Runs the action if a signal that has no handler is about to end the watched process."""
    if _handlers:
        _last_actions.append(action)


def _signal(number: int, handler: Any) -> Any:
    if number not in _handlers:
        return _set_handler(number, handler)
    is_relayed = callable(handler) or handler == signal.SIG_DFL
    _set_handler(number, _relay if is_relayed else handler)
    before, _handlers[number] = _handlers[number], handler
    return before


def _getsignal(number: int) -> Any:
    return _handlers[number] if number in _handlers else _get_handler(number)


def _relay(number: int, frame: FrameType | None) -> None:
    if time.monotonic() - _arrived_s.get(number, -math.inf) < echo_window_s and callable(
        _handlers[number]
    ):
        return
    _arrived_s[number] = time.monotonic()
    if callable(handler := _handlers[number]):
        handler(number, frame)
        return
    # Raising an exception here would run the script's `finally` blocks, as this signal does not.
    for other in STOP_SIGNALS:
        _signal(other, signal.SIG_IGN)
    try:
        for action in reversed(_last_actions):
            with forgiving("The run was not ended"):
                action()
    finally:
        _set_handler(number, signal.SIG_DFL)
        signal.raise_signal(number)
        os._exit(128 + number)  # A container's first process is not ended by a default action.


def _stop() -> None:
    if _handlers:
        vars(signal).update(signal=_set_handler, getsignal=_get_handler)
        for number, handler in _handlers.items():
            _set_handler(number, handler)
    _handlers.clear()
    _last_actions.clear()
    _arrived_s.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop)  # The run is not a forked worker's to end.
