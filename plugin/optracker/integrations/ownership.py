"""Tells our files from the user's, in a folder or an MLflow run, and finds free names for ours.

A file is ours only while its content has a fingerprint that we recorded when we wrote it.
"""

import hashlib
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from itertools import count

TRACE_FILE = "trace.json.gz"
REPORT_FILE = "report.html"

Fingerprints = dict[str, list[str]]
"""Each file's fingerprint, by its name. A file has two while it is being replaced."""

_PREFIX = re.compile(r"^optracker-(\d+-)?")
# Versions 0.1 and 0.2 recorded no fingerprints. Each of their files holds this near its start.
_OLD_MARKS = {
    TRACE_FILE: b'{"format":"optracker-trace"',
    REPORT_FILE: b"<title>optracker: ",
    "predictions.csv": b"gpu,step_ms,fits,low_ms,high_ms,cost_usd",
    "operations.csv": b"step,name,phase,module,source,inputs,measured_ms",
    "summary.svg": b'font-family="system-ui, Helvetica, Arial, sans-serif">\n<rect x="0.0" y="0"',
    "timeline.json": b'{"displayTimeUnit":"ms","traceEvents":[\n{"ph":',
}
_HEAD_BYTES = 2000
_LARGEST_OLD_BYTES = 2**30


def fingerprint(content: bytes) -> str:
    """The size comes first, so that most other files can be told apart without reading them."""
    return f"{len(content)}:{hashlib.sha256(content).hexdigest()[:32]}"


def may_be_ours(name: str, size_bytes: int | None, recorded: Fingerprints | None) -> bool:
    """Whether a file is worth reading. `recorded` is None where an old version wrote the files."""
    if recorded is None:
        return name in _OLD_MARKS and 0 < (size_bytes or 0) < _LARGEST_OLD_BYTES
    return any(known.startswith(f"{size_bytes}:") for known in recorded.get(name, []))


def is_ours(name: str, content: bytes, recorded: Fingerprints | None) -> bool:
    if recorded is not None:
        return fingerprint(content) in recorded.get(name, [])
    head = content[:_HEAD_BYTES]
    if name == TRACE_FILE:
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD_BYTES)
        except zlib.error:
            return False
    return name in _OLD_MARKS and _OLD_MARKS[name] in head


def names_for(usual: str) -> Iterator[str]:
    """Yields report.html, optracker-report.html, optracker-2-report.html and so on."""
    yield usual
    yield f"optracker-{usual}"
    yield from (f"optracker-{number}-{usual}" for number in count(2))


def usual_name(name: str) -> str:
    return _PREFIX.sub("", name)


def choose_name(usual: str, ours: Mapping[str, object], is_taken: Callable[[str], bool]) -> str:
    """Returns the name that our file has already, or else the first name that is free."""
    own = (name for name in ours if usual_name(name) == usual)
    return next(own, None) or next(name for name in names_for(usual) if not is_taken(name))


def renaming_notes(names: Mapping[str, str], place: str) -> list[str]:
    """`names` gives the name that each file got, by its usual one."""
    return [
        f"optracker: {usual} in {place} is not ours, so ours is {name}."
        for usual, name in names.items()
        if name != usual
    ]
