"""Bringing the trace back from a spawned worker, whose copy of the callback dies with it."""

import multiprocessing
import os
import shutil
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import NamedTuple

from optracker.capture.loading import load_trace
from optracker.files import write_atomically
from optracker.integrations.ownership import TRACE_FILE
from optracker.integrations.signal_watch import before_dying
from optracker.trace import Trace

_OVERRIDES_FILE = "overrides.txt"


class Parcel(NamedTuple):
    trace: Trace | None
    overrides: str


class Handover:
    """A temporary folder that both sides know by name. It exists only once a worker has written."""

    def __init__(self) -> None:
        self._name = f"optracker-{uuid.uuid4().hex}"
        self._owner = os.getpid()
        before_dying(weakref.finalize(self, _remove, self._name, self._owner))

    @property
    def in_worker(self) -> bool:
        """Whether this process is a worker of the one that made the handover."""
        parent = multiprocessing.parent_process()
        return parent is not None and parent.pid == self._owner

    def send(self, parcel: Parcel) -> None:
        if (parent := multiprocessing.parent_process()) is not None and not parent.is_alive():
            return  # The main process is gone, so nobody would remove the folder.
        folder = _folder(self._name)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)
        if parcel.trace is not None:
            parcel.trace.save(folder / TRACE_FILE)
        write_atomically(folder / _OVERRIDES_FILE, parcel.overrides)

    def receive(self) -> Parcel | None:
        folder = _folder(self._name)
        if os.getpid() != self._owner or not (folder / _OVERRIDES_FILE).exists():
            return None
        trace = load_trace(folder / TRACE_FILE) if (folder / TRACE_FILE).exists() else None
        parcel = Parcel(trace, (folder / _OVERRIDES_FILE).read_text("utf-8"))
        shutil.rmtree(folder, ignore_errors=True)
        return parcel


def _folder(name: str) -> Path:
    try:
        return Path(tempfile.gettempdir(), name)
    except OSError:  # no folder can be written to
        return Path(name)


def _remove(name: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(_folder(name), ignore_errors=True)
