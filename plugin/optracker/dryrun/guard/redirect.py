"""Python's file functions, redirected to the overlay.

`pathlib`, `shutil`, `tempfile`, `zipfile` and most libraries are built on these.
"""

import builtins
import errno
import genericpath
import importlib
import inspect
import io
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from optracker.dryrun.guard.audit import is_system_path
from optracker.dryrun.guard.overlay import Entry, Overlay, failure, on_real_disk, state
from optracker.dryrun.patches import Function, Patches, modules

# Each takes one path. Not every system has all of them.
_READERS = ("stat", "lstat", "readlink", "statvfs", "pathconf", "getxattr", "listxattr")
_CHANGERS = ("chmod", "chown", "lchown", "chflags", "utime", "truncate", "setxattr", "removexattr")
_CREATORS = ("mkdir", "mkfifo", "mknod")
_NEVER_FOLLOWING = ("lstat", "readlink", "lchown")
_WITHOUT_A_NAME = getattr(os, "O_TMPFILE", None)


def redirect_files(patches: Patches, overlay: Overlay) -> None:
    calls = _Calls(overlay)
    redirected = {
        **dict.fromkeys(_READERS, calls.read),
        **dict.fromkeys(_CHANGERS, calls.change),
        **dict.fromkeys(_CREATORS, calls.create),
        **dict.fromkeys(("remove", "unlink", "rmdir"), calls.remove),
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **{name: getattr(calls, name) for name in ("open", "access", "listdir", "scandir")},
        **{name: getattr(calls, name) for name in ("link", "symlink", "chdir", "getcwd")},
    }
    for name, replacement in redirected.items():
        if hasattr(os, name):
            patches.wrap(os, name, aliases=True)(_as_the_system_would(name, replacement))
    for name in ("exists", "lexists", "isdir", "isfile", "islink"):
        if inspect.isbuiltin(getattr(os.path, name)):  # on Windows these do without os.stat
            patches.wrap(os.path, name, aliases=True)(calls.check)
    patches.wrap(builtins, "open", aliases=True)(_open)
    patches.wrap(io, "open_code", aliases=True)(lambda _, path: builtins.open(path, "rb"))  # noqa: SIM115
    _redirect_temporary_files(patches, overlay)
    patches.answer(SourceFileLoader, "set_data")  # it writes __pycache__
    patches.callback(importlib.invalidate_caches)  # the importers have listed the overlay


def classes_that_hold_file_functions() -> list[type]:
    holders = (vars(module) for module in modules(("pathlib", "glob")))
    return [value for names in holders for value in names.values() if type(value) is type]


def _redirect_temporary_files(patches: Patches, overlay: Overlay) -> None:
    @patches.wrap(tempfile, "_sanitize_params")
    def _(original: Function, prefix: Any, suffix: Any, folder: Any) -> Any:
        """Compiled code and other programs can use a temporary file at the path that they get."""
        prefix, suffix, chosen, kind = original(prefix, suffix, folder)
        ours = overlay.temporary if kind is str else os.fsencode(overlay.temporary)
        return prefix, suffix, ours if folder is None else chosen, kind

    closer = tempfile._TemporaryFileCloser  # type: ignore[attr-defined]
    name = "cleanup" if hasattr(closer, "cleanup") else "close"
    if "unlink" in inspect.signature(getattr(closer, name)).parameters:  # it keeps the real one
        patches.wrap(closer, name)(lambda original, self: original(self, unlink=os.unlink))


def _open(original: Function, file: Any, *args: Any, **kwargs: Any) -> Any:
    """`open`, through `os.open`."""
    if hasattr(file, "__index__") or state.is_on_real_disk:
        return original(file, *args, **kwargs)
    file = os.fspath(file)
    given = args[6] if len(args) > 6 else kwargs.pop("opener", None)
    opener = given or (lambda path, flags: os.open(path, flags, 0o666))
    try:
        # The audit hook sees this name, which is never opened.
        opened = original(os.devnull, *args[:6], **kwargs, opener=lambda _, f: opener(file, f))
    except IsADirectoryError as error:
        error.filename = file
        raise
    binary: Any = getattr(opened, "buffer", opened)
    getattr(binary, "raw", binary).name = file
    return opened


def _as_the_system_would(name: str, replacement: Function) -> Function:
    """Pass on what is not the overlay's business, and give errors the job's own paths."""
    paths = ("src", "dst") if name in ("rename", "replace", "link", "symlink") else ("path",)
    redirected = on_real_disk(replacement)

    def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if state.is_on_real_disk:
            return original(*args, **kwargs)
        args += tuple(kwargs.pop(key) for key in paths[len(args) :] if key in kwargs)
        try:
            return redirected(original, *args, **kwargs)
        except OSError as error:
            for attribute, path in zip(("filename", "filename2"), args[: len(paths)], strict=False):
                setattr(error, attribute, path if isinstance(path, int | None) else os.fspath(path))
            raise

    return call


class _Calls:
    """The replacements of the functions of `os`. Each gets the original, and then its arguments."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay
        self._open_folders: dict[int, str] = {}  # by descriptor

    def read(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        return self._on_entry(lambda entry: entry.real, original, path, args, options)

    def change(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        return self._on_entry(self._overlay.writable, original, path, args, options)

    def create(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        entry = self._find(path, options.pop("dir_fd", None), follows=False)
        return original(self._overlay.new(entry), *args, **options)

    def access(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        try:
            return self.read(original, path, *args, **options)
        except OSError:
            return False

    def check(self, original: Function, path: Any) -> Any:
        return getattr(genericpath, original.__name__.removeprefix("_path_"))(path)

    def open(
        self, original: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> int:
        name = self._absolute(path, dir_fd)
        if is_system_path(name):
            real = name
        elif _WITHOUT_A_NAME is not None and flags & _WITHOUT_A_NAME == _WITHOUT_A_NAME:
            real = self._overlay.temporary + os.sep
        else:
            real = self._overlay.open(name, flags)
        descriptor: int = original(real, flags, mode)
        self._open_folders[descriptor] = name
        return descriptor

    def remove(self, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        self._overlay.remove(self._find(path, dir_fd, False), original.__name__ == "rmdir")

    def rename(
        self, _: Function, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None
    ) -> None:
        self._overlay.rename(self._find(src, src_dir_fd, False), self._find(dst, dst_dir_fd, False))

    def link(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        source = self._find(src, options.pop("src_dir_fd", None), False)
        real = self._overlay.writable(source)
        target = self._find(dst, options.pop("dst_dir_fd", None), False)
        original(real, self._overlay.new(target), **options)

    def symlink(self, original: Function, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        target = self._find(dst, options.pop("dir_fd", None), False)
        original(src, self._overlay.new(target), *args, **options)

    def listdir(self, original: Function, path: Any = None) -> Any:
        if self._is_foreign(path):
            return original(path)
        names = self._overlay.names(self._find(os.curdir if path is None else path))
        is_bytes = not isinstance(path, int | None) and isinstance(os.fspath(path), bytes)
        return list(map(os.fsencode, names)) if is_bytes else names

    def scandir(self, original: Function, path: Any = None) -> Any:
        if self._is_foreign(path):
            return original(path)
        path = os.curdir if path is None else path
        folder = self._find(path)
        with original(folder.real) as real:  # these know their kind without a further call
            kinds = {entry.name: entry for entry in real}
        shown = "" if isinstance(path, int) else os.fspath(path)
        names = self._overlay.names(folder)
        return _Listing(_DirEntry(shown, folder.path, name, kinds.get(name)) for name in names)

    def chdir(self, original: Function, path: Any) -> None:
        """Compiled code reads relative paths from the real folder, if there is one."""
        folder = self._find(path)
        is_real = folder.is_folder and folder.lower and os.path.isdir(folder.lower)
        original(folder.lower if is_real else folder.real)
        self._overlay.cwd, self._overlay.has_moved = folder.path, True

    def getcwd(self, _: Function) -> str:
        return self._overlay.cwd

    def _on_entry(
        self, real: Callable[[Entry], str], original: Function, path: Any, args: Any, options: Any
    ) -> Any:
        if isinstance(path, int) or self._is_foreign(path, options.get("dir_fd")):
            return original(path, *args, **options)
        follows = options.get("follow_symlinks", original.__name__ not in _NEVER_FOLLOWING)
        found = real(self._find(path, options.pop("dir_fd", None), follows))
        is_bytes = isinstance(os.fspath(path), bytes)
        return original(os.fsencode(found) if is_bytes else found, *args, **options)

    def _is_foreign(self, path: Any, dir_fd: int | None = None) -> bool:
        """Whether a path is the system's, or starts at a folder that the job did not open."""
        descriptor = path if isinstance(path, int) else dir_fd
        if descriptor is not None and descriptor not in self._open_folders:
            return True
        return path is not None and is_system_path(self._absolute(path, dir_fd))

    def _find(self, path: Any, dir_fd: int | None = None, follows: bool = True) -> Entry:
        return self._overlay.find(self._absolute(path, dir_fd), follows)

    def _absolute(self, path: Any, dir_fd: int | None) -> str:
        if isinstance(path, int):
            path, dir_fd = os.curdir, path
        if dir_fd is not None and dir_fd not in self._open_folders:
            raise failure(errno.EBADF)
        folder = self._overlay.cwd if dir_fd is None else self._open_folders[dir_fd]
        return (name := os.fsdecode(path)) and os.path.join(folder, name)


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator["_DirEntry"]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Listing":
        return self

    __enter__ = __iter__

    def __next__(self) -> "_DirEntry":
        return next(self._entries)

    def close(self, *_: Any) -> None:
        self._entries = iter(())

    __exit__ = close


class _DirEntry:
    """An `os.DirEntry` of the overlay."""

    def __init__(self, shown: Any, folder: str, name: str, real: "os.DirEntry[str] | None") -> None:
        self.name = os.fsencode(name) if isinstance(shown, bytes) else name
        self.path = os.path.join(shown, self.name)
        self._whole = self.path if shown else os.path.join(folder, name)
        self._real = real if real is not None and not real.is_symlink() else None

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def is_symlink(self) -> bool:
        return self._real is None and stat.S_ISLNK(self._mode(False))

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._real.is_dir() if self._real else stat.S_ISDIR(self._mode(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._real.is_file() if self._real else stat.S_ISREG(self._mode(follow_symlinks))

    def is_junction(self) -> bool:
        return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def _mode(self, follows: bool) -> int:
        try:
            return self.stat(follow_symlinks=follows).st_mode
        except FileNotFoundError:
            return 0
