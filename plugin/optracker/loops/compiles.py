"""What torch.compile did during a run, from the records that it keeps of itself."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from optracker.errors.redaction import redact
from optracker.loops.ledger.stacks import Owner

_NOTABLE_RECOMPILES = 3
_REASON_LENGTH = 100


class Compiles:
    """`since_s` is the wall-clock time at which the run began.

    Attributes:
        given_up: The functions that torch no longer compiles, because they changed too often.
    """

    def __init__(self, since_s: float) -> None:
        self.given_up: set[Owner] = set()
        self._since_us = since_s * 1e6
        self._latest: Any = None
        self._functions: dict[str, Owner] = {}  # by torch's number for them
        self._recompiles: Counter[Owner] = Counter()
        self._reasons: dict[Owner, str] = {}

    def news(self) -> list[tuple[Owner, float]]:
        """The seconds of each compilation since the last call. A recompilation has a name."""
        records = _records()
        if not records or records[-1] is self._latest:
            return []
        known = next((at for at, record in enumerate(records) if record is self._latest), -1)
        self._latest = records[-1]
        fresh = (r for r in records[known + 1 :] if (r.start_time or 0) * 1e6 >= self._since_us)
        return [(self._read(record), (record.duration_us or 0) / 1e6) for record in fresh]

    def notes(self) -> Iterator[str]:
        for function, count in self._recompiles.most_common(2):
            if function.line and (count >= _NOTABLE_RECOMPILES or function in self.given_up):
                file, number = function.line
                place = (
                    f"{function.name} at {file.replace(chr(92), '/').rpartition('/')[2]}:{number}"
                )
                cause = (
                    f", last since this no longer held: {r}"
                    if (r := self._reasons[function])
                    else ""
                )
                end = " torch then gave up, and runs it uncompiled." * (function in self.given_up)
                yield f"torch.compile recompiled {place} {count} times{cause}.{end}"

    def _read(self, record: Any) -> Owner:
        frame, _, version = str(record.compile_id).partition("/")
        if record.co_name:
            line = record.co_filename, record.co_firstlineno
            self._functions[frame] = Owner("compile", record.co_name, line)
        if version in ("", "0") or (function := self._functions.get(frame)) is None:
            return Owner("compile")
        if record.fail_type:
            self.given_up.add(function)
        elif record.co_name:
            self._recompiles[function] += 1
            guard = str(getattr(record, "recompile_reason", None) or "").partition(": ")[2]
            reason = guard.partition("\n")[0].partition(" #")[0].strip()
            self._reasons[function] = redact(reason)[:_REASON_LENGTH]
        return function


def _records() -> list[Any]:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.get_compilation_metrics() if dynamo else []
