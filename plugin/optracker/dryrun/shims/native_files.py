"""Libraries whose compiled code opens files by itself are given the overlay's real paths.

This list is a convenience. The guard refuses the writes of any library that is not on it.
"""

import os
from contextlib import suppress
from functools import partial, reduce
from typing import Any, Literal, NamedTuple
from urllib.parse import parse_qs, quote, unquote, urlsplit

from optracker.dryrun.guard.overlay import Overlay, on_real_disk
from optracker.dryrun.patches import Function, Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState

_LARGEST_COPY_BYTES = 2**28  # of a file that numpy maps


class _PathArgument(NamedTuple):
    """Where a native function takes a path. For access "by mode", the next argument is the mode."""

    functions: str
    position: int
    name: str
    access: Literal["read", "write", "by mode"]


_PATH_ARGUMENTS = {
    "torch": [
        _PathArgument("jit.load", 0, "f", "read"),
        _PathArgument("jit.save", 1, "f", "write"),
        _PathArgument("jit.ScriptModule.save", 1, "f", "write"),
    ],
    "tokenizers": [
        _PathArgument("Tokenizer.from_file", 0, "path", "read"),
        _PathArgument("Tokenizer.save", 1, "path", "write"),
        _PathArgument("models.Model.save", 1, "folder", "write"),
    ],
    "pyarrow": [
        _PathArgument("memory_map OSFile", 0, "path", "by mode"),
        _PathArgument("input_stream", 0, "source", "read"),
        _PathArgument("output_stream", 0, "source", "write"),
    ],
    "pyarrow.parquet": [
        _PathArgument("read_table", 0, "source", "read"),
        _PathArgument("ParquetFile.__init__", 1, "source", "read"),
        _PathArgument("ParquetWriter.__init__", 1, "where", "write"),
    ],
    "pyarrow.feather": [
        _PathArgument("read_table", 0, "source", "read"),
        _PathArgument("write_feather", 1, "dest", "write"),
    ],
    "h5py": [_PathArgument("File.__init__", 1, "name", "by mode")],
}


def for_reading(overlay: Overlay, path: Any) -> Any:
    """The real path of what the job sees at `path`. Anything but a local path stays as it is."""
    if not _is_local(path):
        return path
    try:
        entry = overlay.find(os.fspath(path))
        real = entry.lower if entry.is_folder and _is_real_folder(entry.lower or "") else entry.real
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    return path if real == os.path.abspath(path) else real


def for_writing(overlay: Overlay, path: Any, keeps_content: bool = True) -> Any:
    if not _is_local(path):
        return path
    try:
        entry = overlay.find(os.fspath(path))
        if entry.is_folder:
            return overlay.writable(entry)
        return overlay.open(
            entry.path, os.O_RDWR | os.O_CREAT | (0 if keeps_content else os.O_TRUNC)
        )
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def _is_local(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and "://" not in str(path)


_is_real_folder = on_real_disk(os.path.isdir)


@shim(*_PATH_ARGUMENTS)
def _libraries(module: Any, patches: Patches, dry: DryState) -> None:
    for argument in _PATH_ARGUMENTS[module.__name__]:
        for function in argument.functions.split():
            *parents, name = function.split(".")
            with suppress(AttributeError):  # this version of the library lacks it
                owner = reduce(getattr, parents, module)
                translated = partial(_translated, dry.sandbox.overlay, argument)
                patches.wrap(owner, name, aliases=owner is module)(translated)


def _translated(
    overlay: Overlay, argument: _PathArgument, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    at = argument.position
    mode = "w" if argument.access == "write" else "r"
    if argument.access == "by mode":
        mode = args[at + 1] if len(args) > at + 1 else kwargs.get("mode") or "r"

    def real(path: Any) -> Any:
        if mode in ("r", "rb"):
            return for_reading(overlay, path)
        return for_writing(overlay, path, keeps_content=mode not in ("w", "wb"))

    if len(args) > at:
        args = (*args[:at], real(args[at]), *args[at + 1 :])
    elif argument.name in kwargs:
        kwargs[argument.name] = real(kwargs[argument.name])
    return original(*args, **kwargs)


@shim("safetensors", is_guard=True)
def _safetensors(module: Any, patches: Patches, dry: DryState) -> None:
    argument = _PathArgument("serialize_file", 1, "filename", "write")
    patches.wrap(module, "serialize_file", aliases=True)(
        partial(_translated, dry.sandbox.overlay, argument)
    )


@shim("sqlite3", is_guard=True)
def _sqlite(module: Any, patches: Patches, dry: DryState) -> None:
    overlay = dry.sandbox.overlay

    @patches.wrap(module, "connect", aliases=True)
    def _(original: Function, database: Any, *args: Any, **kwargs: Any) -> Any:
        path, query = os.fsdecode(database), ""
        if path.startswith("file:"):
            parts = urlsplit(path)
            path, query = unquote(parts.path), parts.query
        mode = parse_qs(query).get("mode", ["rwc"])[0]
        if path in ("", ":memory:") or mode == "memory":
            return original(database, *args, **kwargs)
        journals = [path + end for end in ("-wal", "-journal") if os.path.exists(path + end)]
        if mode == "ro" and not journals and not overlay.find(path).is_upper:
            real, query = for_reading(overlay, path), f"{query}&immutable=1"  # it needs no copy
        else:
            real, *_ = (for_writing(overlay, each) for each in (path, *journals))
        return original(f"file:{quote(os.fspath(real))}?{query}", *args, **kwargs | {"uri": True})


@shim("numpy")
def _memory_maps(numpy: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(numpy.memmap, "__new__")
    def _(
        original: Function,
        cls: Any,
        filename: Any,
        dtype: Any = "uint8",
        mode: str = "r+",
        *a: Any,
        **k: Any,
    ) -> Any:
        """Scripts often read a large data set in the default mode, which would have it copied."""
        if mode == "r+" and _is_local(filename):
            is_large = os.path.getsize(filename) > _LARGEST_COPY_BYTES
            if is_large and not dry.sandbox.overlay.find(os.fspath(filename)).is_upper:
                mode = "c"  # changes stay in memory
        return original(cls, filename, dtype, mode, *a, **k)
