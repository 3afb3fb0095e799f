"""The trace file: versioned JSON, gzipped. Reading it runs no code and checks every value."""

import gzip
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from optracker.errors import OpTrackerError
from optracker.files import write_atomically
from optracker.trace import limits, schema
from optracker.trace.collector import collector_paused
from optracker.trace.contents import Contents
from optracker.trace.facts_schema import FACTS
from optracker.trace.limits import BadTrace, damaged, too_large
from optracker.trace.steps import Step
from optracker.trace.tables import TableReader, TableWriter, check_expanded, check_shape
from optracker.trace.upgrade import upgraded

FORMAT = "optracker-trace"
VERSION = 1

# What Python's objects take, by the character that shows one. A key's quotes make no new string.
_BYTES_BY_MARK = {b",": 32, b'"': 28, b":": -16, b"[": 64, b"{": 200}
_WITH_A_PREDICTION = 3  # measured: the graphs of a summary take twice what the trace does
_BYTES_PER_CALL = 200  # in a prediction, each time that it is made


def packed(trace: Contents) -> bytes:
    """The content of the trace's file."""
    with collector_paused():
        text = json.dumps(_to_document(trace), separators=(",", ":"), allow_nan=False).encode()
    try:
        # A file that could not be read back would be found out only when the run is long gone.
        _check_size(len(text), _parsed_bytes(text))
        if sum(len(step.operations) for step in trace.records) > limits.MAX_OPERATIONS:
            raise too_large(f"{limits.MAX_OPERATIONS:,} operations")
    except BadTrace as problem:
        raise OpTrackerError(f"The trace was not saved: it {problem}") from None
    return gzip.compress(text, compresslevel=3, mtime=0)


def write_contents(trace: Contents, path: str | os.PathLike[str]) -> None:
    content = packed(trace)
    try:
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, content)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise OpTrackerError(f'Cannot write the trace to "{path}": {reason}.') from error


def read_contents(chunks: Iterable[bytes]) -> Contents:
    """The trace in an unpacked file. Raises `BadTrace`."""
    content = bytearray()
    parsed_bytes = 0
    for chunk in chunks:
        content += chunk
        parsed_bytes += _parsed_bytes(chunk)
        _check_size(len(content), parsed_bytes)
    limits.check_room(parsed_bytes * _WITH_A_PREDICTION)
    try:
        document = json.loads(content)
    except RecursionError:
        raise too_large(f"{limits.MAX_JSON_DEPTH} levels of nested lists") from None
    except ValueError as error:
        raise damaged(f"its JSON is invalid or truncated ({error})") from None
    _check_version(document)
    return _from_document(document)


def _parsed_bytes(text: bytes) -> int:
    objects = sum(size * text.count(mark) for mark, size in _BYTES_BY_MARK.items())
    return 2 * len(text) + max(objects, 0)


def _check_size(unpacked_bytes: int, parsed_bytes: int) -> None:
    if unpacked_bytes > limits.MAX_UNPACKED_BYTES:
        raise too_large(f"{limits.MAX_UNPACKED_BYTES // 2**20} MiB unpacked")
    if parsed_bytes > limits.MAX_PARSED_BYTES:
        raise too_large(f"{limits.MAX_PARSED_BYTES // 2**30} GiB of JSON values in memory")


def _check_version(document: Any) -> None:
    if type(document) is not dict or document.get("format") != FORMAT:
        raise damaged(f'its "format" is not "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise damaged("it has no valid format version")
    if version > VERSION:
        raise BadTrace(
            f"has format version {version}, and this optracker reads up to version {VERSION}. "
            "Upgrade lightning-optracker."
        )


def _to_document(trace: Contents) -> dict[str, Any]:
    writer = TableWriter()
    codec = schema.steps(writer.text, writer.call)
    steps, validation = codec.encode(trace.records), codec.encode(trace.validation)
    return {
        "format": FORMAT,
        "version": VERSION,
        "facts": FACTS.encode([trace.facts])[0],
        "listing": schema.LISTING.encode([trace.listing])[0],
        "notes": trace.notes,
        "modules": trace.modules,
        "parameters": schema.PARAMETERS.encode(trace.parameters),
        **writer.tables(),
        "steps": steps,
        **({"validation": validation} if trace.validation else {}),
    }


def _from_document(document: dict[str, Any]) -> Contents:
    reader = TableReader(document)
    codec = schema.steps(reader.text, reader.call)
    validation = document.get("validation")
    trace = Contents(
        records=tuple(codec.decode(document.get("steps"), "steps")),
        validation=() if validation is None else tuple(codec.decode(validation, "validation")),
        facts=FACTS.decode([document.get("facts")], "facts")[0],
        parameters=tuple(schema.PARAMETERS.decode(document.get("parameters"), "parameters")),
        modules=schema.MODULES.decode([document.get("modules")], "modules")[0],
        listing=schema.LISTING.decode([document.get("listing")], "listing")[0],
        notes=tuple(schema.TEXT.decode(document.get("notes"), "notes")),
    )
    steps = (*trace.records, *trace.validation)
    check_expanded(sum(reader.value_count(op.call) for s in steps for op in s.operations))
    call_count = sum(reader.call_count(op.call) for step in steps for op in step.operations)
    limits.check_room(call_count * _BYTES_PER_CALL)
    for parameter in trace.parameters:
        check_shape(parameter.shape)
    for step in steps:
        _check_step(step, len(trace.parameters), reader)
    return upgraded(trace)


def _check_step(step: Step, parameter_count: int, reader: TableReader) -> None:
    operations, storages = step.operations, step.storages
    _check_positions((op.forward for op in operations), len(operations), "an operation")
    _check_positions((s.producer for s in storages), len(operations), "an operation")
    _check_positions((s.parameter for s in storages), parameter_count, "a parameter")
    used = (position for op in operations for position in (*op.reads, *op.writes, *op.nested_reads))
    _check_positions(used, len(storages), "a storage")
    for op in operations:
        if op.step != step.index:
            raise damaged(f"step {step.index} holds an operation of step {op.step}")
        if op.end_us < op.start_us:
            raise damaged(f"an operation of step {step.index} ends before it starts")
        if len(op.child_spans_us) not in (0, 2 * (reader.call_count(op.call) - 1)):
            raise damaged(
                f"an operation of step {step.index} has times for calls that it did not make"
            )


def _check_positions(positions: Iterable[int | None], count: int, what: str) -> None:
    if max((p for p in positions if p is not None), default=-1) >= count:
        raise damaged(f"it refers to {what} that does not exist")
