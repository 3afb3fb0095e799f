"""Turns a run's readings into the points of its curves, and saves them off the training thread."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import get_args

from optracker.analysis.units import GIB
from optracker.files import write_atomically
from optracker.loops.readings import Reading
from optracker.trace.timings import TimeKind

_KINDS = [kind for kind in get_args(TimeKind) if kind != "launches"]  # Only profiles have those.
_KEYS = [
    *(f"curves/{name}" for name in ("step_ms", "samples_per_s", "memory_gib")),
    *(f"curves/{name}" for name in ("peak_allocated_gib", "reserved_gib")),
    *(f"curves_split_ms/{kind}" for kind in _KINDS),
]
# A point covers at least this share of the steps so far, so a million steps make under 2,000.
_LEAST_SHARE = 1 / 200


class Curves:
    """The curves of one fit.

    Attributes:
        first_step: Where the fit's step 0 lies on the x axis.
    """

    def __init__(self) -> None:
        self.first_step = 0
        self._lines = [",".join(["step", "time_ms", *_KEYS])]
        self._sums: dict[str, float] = defaultdict(float)  # They begin at the last point.
        self._latest: tuple[Reading, int] | None = None
        self._path: Path | None = None
        self._writer: threading.Thread | None = None

    def add(self, reading: Reading, resident_bytes: int) -> None:
        sums, total_ms = self._sums, reading.step_ms * reading.steps
        sums["steps"] += reading.steps
        sums["total_ms"] += total_ms
        for part in reading.parts:
            sums[part.kind] += part.time_ms * reading.steps
        if reading.samples_per_s is not None:
            sums["samples"] += reading.samples_per_s * total_ms / 1000
            sums["sampled_ms"] += total_ms
        self._latest = reading, resident_bytes
        if sums["steps"] >= _LEAST_SHARE * reading.step:
            self._end_point()
            self.save_to(self._path)

    def save_to(self, path: Path | None) -> None:
        """Keeps this file up to date from now on."""
        self._path = path
        if path is not None and not (self._writer and self._writer.is_alive()):
            self._writer = threading.Thread(target=self._write, name="optracker-curves")
            self._writer.start()

    def close(self, path: Path | None) -> None:
        """Writes the last point too, on this thread."""
        if self._writer is not None:
            self._writer.join()
        self._end_point()
        self._path = path
        self._write()

    def _end_point(self) -> None:
        sums, self._sums = self._sums, defaultdict(float)
        if self._latest is None or not sums["steps"]:
            return
        (reading, resident_bytes), steps = self._latest, sums["steps"]
        memory = reading.memory
        values = [
            sums["total_ms"] / steps,
            sums["samples"] / sums["sampled_ms"] * 1000 if sums["sampled_ms"] else None,
            (memory.allocated_bytes if memory else resident_bytes) / GIB,
            memory.peak_allocated_bytes / GIB if memory else None,
            memory.reserved_bytes / GIB if memory else None,
            *(sums[kind] / steps for kind in _KINDS),
        ]
        cells = ("" if value is None else f"{value:.6g}" for value in values)
        step, time_ms = self.first_step + reading.step, time.time_ns() // 10**6
        self._lines.append(",".join([str(step), str(time_ms), *cells]))

    def _write(self) -> None:
        written = 1  # The header alone is not worth a file.
        with suppress(OSError):  # The answer's own files warn of a folder that cannot be written.
            while self._path is not None and written < len(self._lines):
                written = len(self._lines)
                write_atomically(self._path, "\n".join(self._lines))
