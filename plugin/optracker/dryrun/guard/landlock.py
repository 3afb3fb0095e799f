"""Landlock: Linux stops the writes of compiled code and of other programs, without privileges.

The constants are those of <linux/landlock.h>, as https://docs.kernel.org/userspace-api/landlock.html
describes them.
"""

import ctypes
import os
import struct
import sys
from contextlib import suppress

from optracker.errors import OpTrackerError

COMPLETE_VERSION = 3
"""From Linux 6.2 on, Landlock also stops a program from truncating a file."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

_WRITE_FILE, _REMOVE_FILE, _MAKE_FILE, _REFER, _TRUNCATE = (1 << bit for bit in (1, 5, 8, 13, 14))
_REMOVE_OR_MAKE_ANY = sum(1 << bit for bit in range(4, 13))
# Terminals and GPUs are opened for writing, and semaphores and shared tensors are files.
_SYSTEM = {
    "/dev": _WRITE_FILE | _TRUNCATE,
    "/proc": _WRITE_FILE | _TRUNCATE,
    "/dev/shm": _MAKE_FILE | _REMOVE_FILE,
}


def version() -> int:
    """The version of Landlock that this system offers, or 0."""
    if sys.platform != "linux":
        return 0
    try:
        return _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:  # the kernel is too old, has it switched off, or a container hides it
        return 0


def confine_this_thread(writable_folder: str | None) -> None:
    """Confine this thread for good, with all that it starts. Without Landlock, do nothing."""
    if not (offered := version()):
        return
    handled = _WRITE_FILE | _REMOVE_OR_MAKE_ANY
    if offered >= 2:
        handled |= _REFER
    if offered >= COMPLETE_VERSION:
        handled |= _TRUNCATE
    try:
        ruleset = _call("syscall", _CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
        try:
            for path, rights in _SYSTEM.items():
                with suppress(FileNotFoundError):
                    _allow(ruleset, path, rights & handled)
            for output in filter(os.path.isfile, ("/dev/stdout", "/dev/stderr")):
                with suppress(OSError):  # it is a file without a name
                    _allow(ruleset, output, (_WRITE_FILE | _TRUNCATE) & handled)
            if writable_folder is not None:
                _allow(ruleset, writable_folder, handled)
            _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            _call("syscall", _RESTRICT_SELF, ruleset, 0)
        finally:
            os.close(ruleset)
    except OSError as error:
        raise OpTrackerError(
            f"A dry run cannot protect your files here: Landlock failed with {error}. "
            "The job was not started."
        ) from None


def _allow(ruleset: int, path: str, rights: int) -> None:
    descriptor = os.open(path, os.O_PATH)
    try:
        rule = struct.pack("=Qi", rights, descriptor)
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(descriptor)


def _call(function: str, *arguments: int | bytes) -> int:
    words = [ctypes.c_long(a) if isinstance(a, int) else a for a in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
