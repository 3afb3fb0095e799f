"""Deny by default: a write of Python's that was not redirected is refused before it happens."""

import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from optracker.dryrun.guard.overlay import WRITE_FLAGS, on_real_disk, state
from optracker.dryrun.threads import Family, family
from optracker.errors import OpTrackerError

# The positions of the paths that each event changes: https://docs.python.org/3/library/audit_events.html
_CHANGED_PATHS = {
    **dict.fromkeys(("os.chflags", "os.chmod", "os.chown", "os.utime", "os.truncate"), (0,)),
    **dict.fromkeys(("os.mkdir", "os.remove", "os.rmdir", "os.setxattr", "os.removexattr"), (0,)),
    **dict.fromkeys(("os.link", "os.rename"), (0, 1)),
    **dict.fromkeys(("os.symlink", "_winapi.CopyFile2"), (1,)),
    **dict.fromkeys(("open", "sqlite3.connect"), (0,)),
}
_PROBE = "optracker.probe"


class Refused(OpTrackerError):
    """The job tried to change a real file."""


class Watch:
    """The one folder that a dry run's threads may change, and the paths that they were refused."""

    def __init__(self, threads: Family, scratch: str) -> None:
        _install()
        self.scratch, self.refused = scratch, list[str]()
        self._threads = threads
        _watches[threads] = self

    def close(self) -> None:
        del _watches[self._threads]


_watches: dict[Family, Watch] = {}


def is_system_path(path: str) -> bool:
    """Whether an absolute path names a device or a process's state. /dev/shm holds real files."""
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm")


@cache
def _install() -> None:
    """A hook cannot be removed, so there is one for the life of the process."""
    sys.addaudithook(_hook)
    answers: list[bool] = []
    sys.audit(_PROBE, answers.append)
    if not answers:
        raise OpTrackerError(
            "A dry run cannot protect your files here: this Python does not let it add an audit "
            "hook. The job was not started."
        )


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _CHANGED_PATHS:
        if (threads := family()) is not None:
            _check(event, arguments, _watches.get(threads))
    elif event == _PROBE:
        answer: Callable[[bool], None] = arguments[0]
        answer(True)


def _check(event: str, arguments: tuple[Any, ...], watch: Watch | None) -> None:
    if event == "open" and not arguments[2] & (WRITE_FLAGS | os.O_CREAT):
        return
    for position in _CHANGED_PATHS[event]:
        if isinstance(arguments[position], int):  # a file that is open already
            continue
        path = os.fsdecode(arguments[position])
        if watch is not None and state.is_on_real_disk and path.startswith(watch.scratch + os.sep):
            continue
        if not _is_harmless(event, path, watch):
            if watch is not None:
                watch.refused.append(path)
            raise Refused(
                f'A dry run changes no file, so it refused this call on "{path}" ({event}). It '
                "can redirect only Python's usual file functions to its scratch folder."
            )


@on_real_disk
def _is_harmless(event: str, path: str, watch: Watch | None) -> bool:
    if event == "sqlite3.connect" and (path in ("", ":memory:") or path.startswith("file:")):
        return True  # the shim of sqlite3 has dealt with a URI
    if event == "open":
        stores_nothing = os.path.exists(path) and not os.path.isfile(path)
        if stores_nothing or path == os.devnull or is_system_path(os.path.abspath(path)):
            return True
    if watch is None or not os.path.isabs(path):  # it may be relative to any open folder
        return False
    inside = watch.scratch + os.sep
    places = os.path.realpath(path), os.path.realpath(os.path.dirname(path)) + os.sep
    return all(place.startswith(inside) for place in places)
