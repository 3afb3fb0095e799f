"""Opening a trace of either kind, ours or the PyTorch profiler's, from a file or a folder."""

import codecs
import dataclasses
import gzip
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from optracker.capture.chrome import Imported, check_chrome_trace, read_chrome_trace, read_ranks
from optracker.devices import get_device
from optracker.errors import OpTrackerError, quoted
from optracker.trace import Trace, limits
from optracker.trace.collector import collector_paused
from optracker.trace.file import FORMAT
from optracker.trace.limits import BadTrace, damaged
from optracker.trace.trace import read_trace

_CHUNK_BYTES = 2**18
_OUR_FORMAT = re.compile(rb'"format"\s*:\s*"%s"' % FORMAT.encode())
_PROFILE = re.compile(rb'"(traceEvents|deviceProperties|distributedInfo)"|\A\s*\[\s*\{[^}]*"ph"')


def load_trace(path: str | os.PathLike[str], *, gpu: str | None = None) -> Trace:
    """Load a saved trace, or a Chrome trace of the PyTorch profiler; plain or gzipped.

    Args:
        path: A file, the folder of one of our runs, or a folder with a profile for each rank.
        gpu: The GPU that ran the trace, where the file does not say, or names one that the
            catalogue does not know.
    """
    try:
        with collector_paused():
            source = Path(path).expanduser()
            trace = _read_folder(source) if source.is_dir() else _read(source)
    except BadTrace as problem:
        raise OpTrackerError(f'"{path}" {problem}') from None
    except MemoryError:
        raise OpTrackerError(f'"{path}" {limits.no_room()}') from None
    except OSError as error:
        raise OpTrackerError(
            f'Cannot read the trace "{error.filename or path}": {error.strerror}.'
        ) from None
    return trace if gpu is None else _with_gpu(trace, gpu)


def _read(path: Path) -> Trace:
    head, chunks = _opened(path)
    return read_trace(chunks) if _OUR_FORMAT.search(head) else _imported(path, head, chunks).trace


def _read_folder(folder: Path) -> Trace:
    """Its subfolders are looked into only if it holds no trace itself."""
    ours, profiles = _traces_among(folder.iterdir())
    if not ours and not profiles:
        ours, profiles = _traces_among(folder.glob("*/*"))
    if ours:
        # Our own timeline is a Chrome trace too, but has none of the profiler's header.
        others = [*ours[1:], *(path for path, has_header in profiles.items() if has_header)]
        if others:
            first, second = (quoted(str(path.relative_to(folder))) for path in (ours[0], others[0]))
            raise BadTrace(f"holds more than one trace, such as {first} and {second}. Name one.")
        return _read(ours[0])
    if not profiles:
        raise BadTrace(
            "holds no trace. Name the folder of one run, or one that holds the .json or .json.gz "
            "files of the PyTorch profiler."
        )
    return read_ranks(list(profiles), lambda path: _imported(path, *_opened(path)))


def _traces_among(paths: Iterable[Path]) -> tuple[list[Path], dict[Path, bool]]:
    """Our traces, and the Chrome traces with whether each begins with the profiler's header."""
    ours, profiles = [], {}
    for path in sorted(paths):
        if path.name.endswith((".json", ".json.gz")) and path.is_file() and path.stat().st_size:
            try:
                head, _ = _opened(path)
            except BadTrace:  # reading it as a profile reports the fault
                profiles[path] = False
                continue
            if _OUR_FORMAT.search(head):
                ours.append(path)
            elif _PROFILE.search(head):
                profiles[path] = b'"deviceProperties"' in head or b'"distributedInfo"' in head
    return ours, profiles


def _opened(path: Path) -> tuple[bytes, Iterator[bytes]]:
    """The start of a file, and all of it."""
    chunks = _unpacked_chunks(path)
    head = next(chunks, b"").removeprefix(codecs.BOM_UTF8)
    if not head.strip():
        raise BadTrace("is empty.")
    return head, chain([head], chunks)


def _imported(path: Path, head: bytes, chunks: Iterator[bytes]) -> Imported:
    if head.lstrip()[:1] in b"[{" and path.is_file():  # a pipe can be read only once
        check_chrome_trace(_unpacked_chunks(path))
    return read_chrome_trace(chunks)


def _unpacked_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        unpacked_bytes = 0
        try:
            while chunk := stream.read(_CHUNK_BYTES):
                unpacked_bytes += len(chunk)
                if unpacked_bytes > limits.PACKING_CHECKED_FROM_BYTES and file.seekable():
                    _check_packing(unpacked_bytes, file.tell())
                yield chunk
        except EOFError:
            raise damaged("it is truncated") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise damaged(f"it cannot be unpacked ({error})") from None


def _check_packing(unpacked_bytes: int, packed_bytes: int) -> None:
    """Refuses a small file that unpacks without end long before a limit on size would."""
    if unpacked_bytes > limits.MAX_PACKING * packed_bytes:
        raise BadTrace(
            f"is past the limit of {limits.MAX_PACKING} times its size unpacked, "
            "which no real trace comes near."
        )


def _with_gpu(trace: Trace, gpu: str) -> Trace:
    name = get_device(gpu).name
    if not trace.ran_on_gpu:
        raise OpTrackerError(
            f'"{gpu}" was named as the GPU that ran the trace, but it did not run on a GPU. '
            "Name the GPU to predict for as the device instead."
        )
    facts = dataclasses.replace(trace.facts, gpu=name, gpu_properties=None)
    return dataclasses.replace(trace, facts=facts)
