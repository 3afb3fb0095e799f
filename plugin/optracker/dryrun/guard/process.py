"""Keeping the job's code on the dry run's threads, where the guard holds.

Signal handlers, exit handlers and older thread pools would run it elsewhere, or later.
"""

import atexit
import copy
import logging
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from optracker.capture.fake.values import calling_frame
from optracker.dryrun.callers import asked_by_script, is_importing_a_package
from optracker.dryrun.guard.audit import Refused
from optracker.dryrun.patches import Function, Patches
from optracker.dryrun.threads import Family

_POOL_STATE = ("_work_queue", "_threads", "_idle_semaphore", "_shutdown_lock")


def contain_threads(patches: Patches, family: Family) -> None:
    @patches.wrap(threading.Thread, "start")
    def _(original: Function, thread: Any) -> None:
        work = thread.run

        def run() -> None:
            family.adopt_this_thread()
            vars(thread).pop("run", None)
            with suppress(Refused):  # the summary names it, unless the dry run is over
                work()

        thread.run, thread._daemonic = run, True  # the job will not get to stop it
        original(thread)

    twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    @patches.wrap(ThreadPoolExecutor, "submit")
    def _(original: Function, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A pool may be used before and after the dry run, so the job's tasks go to a twin."""
        if pool not in twins:
            twins[pool], fresh = copy.copy(pool), ThreadPoolExecutor()
            vars(twins[pool]).update({name: getattr(fresh, name) for name in _POOL_STATE})
        return original(twins[pool], *args, **kwargs)

    @patches.wrap(ThreadPoolExecutor, "shutdown")
    def _(original: Function, pool: Any, *args: Any, **kwargs: Any) -> None:
        if pool in twins:
            original(twins[pool], *args, **kwargs)

    @patches.callback
    def _() -> None:
        for twin in list(twins.values()):
            ThreadPoolExecutor.shutdown(twin, wait=False, cancel_futures=True)


def contain_signals(patches: Patches) -> None:
    """The job takes its first thread for the main one, and its handlers are never called."""
    first = threading.current_thread()
    handlers: dict[int, Any] = {}

    @patches.wrap(signal, "signal", aliases=True)
    def _(_: Function, number: int, handler: Any) -> Any:
        before, handlers[number] = signal.getsignal(number), handler
        return before

    patches.wrap(signal, "getsignal")(lambda original, n: handlers.get(n, original(n)))
    patches.callback(handlers.clear)
    patches.answer(threading, "main_thread", first)
    for name, answer in (("alarm", 0), ("setitimer", (0.0, 0.0)), ("set_wakeup_fd", -1)):
        if hasattr(signal, name):
            patches.answer(signal, name, answer)


def contain_exit_handlers(patches: Patches) -> None:
    """Drop the job's exit handlers. Python's own still run, and those that an import registers."""

    @patches.wrap(atexit, "register", aliases=True)
    def _(original: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        package = str(calling_frame().f_globals.get("__name__")).partition(".")[0]
        if package in sys.stdlib_module_names or is_importing_a_package():
            original(function, *args, **kwargs)
        return function

    @patches.wrap(weakref.finalize, "__init__")
    def _(original: Function, finalizer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(finalizer, *args, **kwargs)
        if asked_by_script():
            patches.callback(finalizer.detach)
        elif not is_importing_a_package():
            finalizer.atexit = False


def contain_log_files(patches: Patches) -> None:
    """A log file that was opened earlier is a real one, and one that the job opens will be gone."""
    own: weakref.WeakSet[logging.FileHandler] = weakref.WeakSet()

    @patches.wrap(logging.FileHandler, "__init__")
    def _(original: Function, handler: Any, *args: Any, **kwargs: Any) -> None:
        original(handler, *args, **kwargs)
        own.add(handler)

    patches.wrap(logging.FileHandler, "handle")(
        lambda original, handler, record: handler in own and original(handler, record)
    )

    @patches.callback
    def _() -> None:
        for handler in list(own):
            handler.close()
            for logger in (logging.root, *logging.root.manager.loggerDict.values()):
                if isinstance(logger, logging.Logger):
                    logger.removeHandler(handler)
