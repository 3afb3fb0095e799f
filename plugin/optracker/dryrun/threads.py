"""A dry run has threads of its own, and nothing about it applies to any other thread.

The operating system's guard holds for a thread and all that it starts, and cannot be lifted. So
the job runs on a new thread, while the caller's thread waits and stays as it was.
"""

import contextvars
import ctypes
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_S = 0.05  # a signal that another thread receives does not wake a waiting one
_GRACE_S = 5.0  # for an interrupted job to unwind


class Family:
    """The threads of one dry run: the first, and those that it starts.

    Attributes:
        is_running: False once the dry run is over. A thread that outlives it may not write at all.
    """

    def __init__(self) -> None:
        self.is_running = True
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._process_id = os.getpid()

    def adopt_this_thread(self) -> None:
        _this_thread.family = self

    def run(self, work: Callable[[], T]) -> T:
        """The result of `work` on the family's first thread. Ctrl-C is passed on to it."""
        outcome: Future[T] = Future()

        def attempt() -> None:
            self.adopt_this_thread()
            try:
                _settle(outcome, work, BaseException)
            finally:
                self._errands.put(None)

        in_context = partial(contextvars.copy_context().run, attempt)
        first = threading.Thread(target=in_context, name="optracker-dry-run", daemon=True)
        try:
            first.start()
            self._serve()
        except BaseException:
            self._interrupt(first)
            raise
        return outcome.result()

    def outside(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Have the waiting thread make a call, for which nothing is pretended or redirected."""
        if os.getpid() != self._process_id:  # a fork has no waiting thread
            return function(*args, **kwargs)
        outcome: Future[T] = Future()
        self._errands.put(partial(_settle, outcome, partial(function, *args, **kwargs), Exception))
        while not outcome.done():
            wait([outcome], _POLL_S)  # Ctrl-C can reach this thread only between two waits
        return outcome.result()

    def _serve(self) -> None:
        while True:
            try:
                errand = self._errands.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if errand is None:
                return
            errand()

    @staticmethod
    def _interrupt(thread: threading.Thread) -> None:
        if thread.ident is not None and thread.is_alive():
            raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in_thread(ctypes.c_ulong(thread.ident), ctypes.py_object(KeyboardInterrupt))
            thread.join(_GRACE_S)


class _ThisThread(threading.local):
    family: Family | None = None


_this_thread = _ThisThread()


def family() -> Family | None:
    """The dry run that this thread belongs to, or once did."""
    return _this_thread.family


def in_dry_run() -> bool:
    return (own := _this_thread.family) is not None and own.is_running


def _settle(outcome: "Future[T]", work: Callable[[], T], caught: type[BaseException]) -> None:
    try:
        outcome.set_result(work())
    except caught as error:
        outcome.set_exception(error)
