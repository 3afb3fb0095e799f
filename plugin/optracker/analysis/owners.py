"""The owners of measured time, in words."""

from optracker.analysis.labels import short_source
from optracker.trace import Trace
from optracker.trace.timings import HOST_WORK, OccasionalCost, StepPart, TimeKind

_OWNERS: dict[TimeKind, str] = {
    "operators": "operators",
    "launches": "gaps between launches",
    "loader": "the loader",
    "callback": "the callback",
    "logger": "the logger",
    "gc": "garbage collection",
    "compile": "compiling",
    "python": "Python",
    "checkpoint": "saving a checkpoint",
    "epoch": "the loader's start",
    "validation": "validation's loader",
    "unexplained": "unexplained time",
}


def owner_of(part: StepPart | OccasionalCost) -> str:
    """Such as "the logger Remote at train.py:12", or "Python in augment at data.py:40"."""
    words = [_OWNERS[part.kind]]
    if part.name:
        words.append(f"in {part.name}" if part.kind in ("python", "unexplained") else part.name)
    if part.source:
        words.append(f"at {short_source(part.source)}")
    return " ".join(words)


def host_work_parts(trace: Trace) -> list[StepPart]:
    """The parts of the measured step that carry over, largest first."""
    parts = [part for part in trace.facts.step_parts or () if part.kind in HOST_WORK]
    return sorted(parts, key=lambda part: -part.time_ms)
