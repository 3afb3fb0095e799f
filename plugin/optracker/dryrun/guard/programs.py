"""The programs that a job starts. They see the real disk, and may not change it."""

import os
import subprocess
import weakref
from typing import Any

from optracker.capture.live.lines import frames
from optracker.dryrun.callers import asked_by_script, is_own_code
from optracker.dryrun.guard.overlay import Overlay, on_real_disk
from optracker.dryrun.patches import Function, Patches


def watch_programs(patches: Patches, overlay: Overlay, failed: list[str]) -> None:
    """Add the command of each program that the user's code starts, and that fails, to `failed`."""
    own: weakref.WeakSet[subprocess.Popen[Any]] = weakref.WeakSet()

    @patches.wrap(subprocess.Popen, "__init__")
    def _(original: Function, process: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("cwd") is not None and not _is_real_folder(kwargs["cwd"]):
            kwargs["cwd"] = overlay.find(os.fsdecode(kwargs["cwd"])).real
        original(process, *args, **kwargs)
        callers = (f for f in frames() if not str(f.f_globals.get("__name__")).startswith(_PASSING))
        if is_own_code(next(callers).f_code.co_filename):
            own.add(process)

    @patches.wrap(subprocess.Popen, "wait")
    def _(original: Function, process: Any, *args: Any, **kwargs: Any) -> Any:
        if (status := original(process, *args, **kwargs)) and process in own:
            own.remove(process)
            words = process.args if isinstance(process.args, list | tuple) else [process.args]
            failed.append(" ".join(map(os.fsdecode, words)))
        return status

    @patches.wrap(os, "system", aliases=True)
    def _(original: Function, command: Any) -> Any:
        if (status := original(command)) and asked_by_script():
            failed.append(os.fsdecode(command))
        return status


_PASSING = ("optracker.", "subprocess")
_is_real_folder = on_real_disk(os.path.isdir)
