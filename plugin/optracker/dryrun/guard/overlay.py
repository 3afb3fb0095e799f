"""A view of the disk in which every change goes to a scratch folder.

It works as Linux's overlayfs does. The real disk is the *lower* layer, and is only read. The
*upper* layer mirrors its paths in the scratch folder, and holds what the job has written. A *mark*
gives a name another lower path: none after a deletion, and the old one after a rename. So deleting
or renaming a large folder copies nothing.

All of that is on disk, so a process that the job forks shares the view.
"""

import errno
import functools
import mmap
import os
import shutil
import stat
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple, ParamSpec, TypeVar

from optracker.errors import OpTrackerError

P = ParamSpec("P")
T = TypeVar("T")

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC

_MARKS = ".optracker-marks"  # a folder in an upper folder, with a file for each marked name
_MOST_LINKS = 40
_NO_FOLLOW = getattr(os, "O_NOFOLLOW", 0)
_SEPARATORS = os.sep + (os.altsep or "")


class _State(threading.local):
    is_on_real_disk = False


state = _State()


def on_real_disk(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function whose paths are real ones, which the guard must not redirect."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        before, state.is_on_real_disk = state.is_on_real_disk, True
        try:
            return function(*args, **kwargs)
        finally:
            state.is_on_real_disk = before

    return call


class Entry(NamedTuple):
    """A file, folder or link as the job sees it.

    Attributes:
        path: The absolute path that the job knows it by, without links.
        upper: Where it is, or would be, in the scratch folder.
        lower: The real path behind it, which need not exist. None if a mark hides that.
        mode: Its `st_mode`, or 0 if nothing has this name.
    """

    path: str
    upper: str
    lower: str | None
    mode: int = 0
    is_upper: bool = False

    @property
    def real(self) -> str:
        """The path on the real disk that holds the entry's content."""
        if not self.mode:
            raise failure(errno.ENOENT)
        return self.upper if self.is_upper or self.lower is None else self.lower

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Overlay:
    """The job's view of the disk. Methods raise the system's errors, without a file's name.

    Attributes:
        cwd: The job's working folder, which may exist only in this view.
        has_moved: Whether the job has changed the working folder.
        temporary: A folder that is the same in the view and on the disk, for any program to use.
        changes: A count that rises whenever this process changes the view.
    """

    def __init__(self, scratch: str) -> None:
        self.scratch, self.cwd = os.path.realpath(scratch), os.getcwd()
        self.temporary = os.path.join(self.scratch, "tmp")
        self.changes, self.has_moved = 0, False
        self._upper = os.path.join(self.scratch, "upper")
        self._version = mmap.mmap(-1, 16)  # a new value after each change, also a fork's
        self._folder = functools.lru_cache(2**14)(self._find_folder)
        os.mkdir(self.temporary)
        os.mkdir(self._upper)

    @on_real_disk
    def find(self, path: str, follows: bool = True) -> Entry:
        """The last name need not exist. If it is a link, `follows` says whether to follow it."""
        if not path:
            raise failure(errno.ENOENT)
        follows |= path[-1] in _SEPARATORS
        path = os.path.join(self.cwd, path)
        parent, name = os.path.split(path)
        if name not in ("", os.curdir, os.pardir):  # a loader opens many files of few folders
            folder = self._folder(parent, self._version[:])
            if not (stat.S_ISLNK((entry := self._child(folder, name)).mode) and follows):
                return entry
        return self._walk(path, follows)

    @on_real_disk
    def names(self, folder: Entry) -> list[str]:
        """The names in a folder, without the scratch folder, which the job might else empty."""
        names = os.listdir(folder.real)
        if folder.is_upper:
            marks = dict(_marks_in(folder.upper))
            lower = os.listdir(folder.lower) if folder.lower and os.path.isdir(folder.lower) else []
            names += [name for name in lower if name not in marks]
            names += [name for name, target in marks.items() if target]
        hidden = _MARKS, os.path.basename(self.scratch)
        return [name for name in dict.fromkeys(names) if name not in hidden]

    @on_real_disk
    def open(self, path: str, flags: int) -> str:
        """The real path to give to `os.open` with these flags."""
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        entry = self.find(path, follows=not (is_exclusive or flags & _NO_FOLLOW))
        if is_exclusive or (flags & os.O_CREAT and not entry.mode):
            return self.new(entry)
        if not flags & (WRITE_FLAGS | os.O_CREAT):
            return entry.real
        if entry.is_folder:
            raise failure(errno.EISDIR)
        if not stat.S_ISREG(entry.mode):  # a device or a pipe stores nothing
            return entry.real
        return self.writable(entry, keeps_content=not flags & os.O_TRUNC)

    @on_real_disk
    def new(self, entry: Entry) -> str:
        """The real path at which to create something of this name."""
        if entry.mode:
            raise failure(errno.EEXIST)
        with self._changing(entry):
            return entry.upper

    @on_real_disk
    def writable(self, entry: Entry, keeps_content: bool = True) -> str:
        """The real path at which to change an existing entry. A real file is copied there."""
        if not entry.mode:
            raise failure(errno.ENOENT)
        if not entry.is_upper:
            with self._changing(entry):
                _mirror(entry) if entry.is_folder else self._copy(entry, keeps_content)
        return entry.upper

    @on_real_disk
    def remove(self, entry: Entry, is_folder: bool) -> None:
        self._check_removable(entry, is_folder)
        with self._changing(entry):
            if entry.is_upper:
                _delete(entry.upper)
            _mark(entry, None)

    @on_real_disk
    def rename(self, source: Entry, target: Entry) -> None:
        """Rename an entry, as `os.replace` does."""
        if not source.mode:
            raise failure(errno.ENOENT)
        if source.path == target.path:
            return
        if target.path.startswith(source.path + os.sep):
            raise failure(errno.EINVAL)
        if source.path.startswith(target.path + os.sep):
            raise failure(errno.ENOTEMPTY)
        if target.mode:
            self._check_removable(target, source.is_folder)
        with self._changing(source), self._changing(target):
            if target.is_upper and not (stat.S_ISREG(source.mode) and source.is_upper):
                _delete(target.upper)
            if source.is_upper:
                _move(source.upper, target.upper)
            shows_lower = source.is_folder or not source.is_upper
            _mark(target, source.lower if shows_lower and _mode(source.lower) else None)
            _mark(source, None)

    @on_real_disk
    def differences(self) -> tuple[dict[str, int], list[str]]:
        """The sizes in bytes of the files that were written, and the real paths that are gone."""
        written: dict[str, int] = {}
        removed: list[str] = []
        pending = [self._start(self.cwd)[0]]
        while pending:
            folder = pending.pop()
            if not folder.is_upper:
                continue
            for name in {*os.listdir(folder.upper), *dict(_marks_in(folder.upper))} - {_MARKS}:
                entry = self._child(folder, name)
                if entry.is_folder:
                    pending.append(entry)
                elif entry.is_upper:
                    written[entry.path] = os.lstat(entry.upper).st_size
                elif not entry.mode and _mode(entry.path):
                    removed.append(entry.path)
        return written, sorted(removed)

    def _find_folder(self, path: str, _version: bytes) -> Entry:
        if not (folder := self._walk(path, follows=True)).is_folder:
            raise failure(errno.ENOTDIR if folder.mode else errno.ENOENT)
        return folder

    def _walk(self, path: str, follows: bool) -> Entry:
        root, pending = self._start(path)
        trail, links = [root], 0
        while pending:
            name = pending.pop()
            if not trail[-1].is_folder:
                raise failure(errno.ENOTDIR if trail[-1].mode else errno.ENOENT)
            if name in (os.curdir, os.pardir):
                if name == os.pardir and len(trail) > 1:
                    trail.pop()
                continue
            entry = self._child(trail[-1], name)
            if not (stat.S_ISLNK(entry.mode) and (follows or pending)):
                trail.append(entry)
                continue
            if (links := links + 1) > _MOST_LINKS:
                raise failure(errno.ELOOP)
            root, names = self._start(os.path.join(trail[-1].path, os.readlink(entry.real)))
            trail, pending = [root], pending + names
        return trail[-1]

    def _copy(self, entry: Entry, keeps_content: bool) -> None:
        source, partial = entry.real, os.path.join(self.scratch, uuid.uuid4().hex)
        if keeps_content:
            self._check_room(entry)
            shutil.copyfile(source, partial, follow_symlinks=False)
        else:
            open(partial, "x").close()
        if not stat.S_ISLNK(entry.mode):
            _copy_status(source, partial)
        if not os.path.lexists(entry.upper):  # another thread may have been quicker
            _move(partial, entry.upper)

    def _start(self, path: str) -> tuple[Entry, list[str]]:
        """The root of an absolute path, and its names from the last to the first."""
        drive, rest = os.path.splitdrive(path)
        upper = os.path.join(self._upper, "".join(filter(str.isalnum, drive)).upper() or "root")
        root = Entry(drive + os.sep, upper, drive + os.sep, stat.S_IFDIR, bool(_mode(upper)))
        names = rest.replace(os.altsep or os.sep, os.sep).split(os.sep)
        return root, [name for name in reversed(names) if name]

    def _child(self, folder: Entry, name: str) -> Entry:
        path, upper = os.path.join(folder.path, name), os.path.join(folder.upper, name)
        if path == self.scratch:
            return Entry(path, path, None, stat.S_IFDIR, True)
        lower = folder.lower and os.path.join(folder.lower, name)
        if folder.is_upper:
            if _mode(mark := os.path.join(folder.upper, _MARKS, name)):
                lower = _read_mark(mark)
            if mode := _mode(upper):
                return Entry(path, upper, lower, mode, True)
        return Entry(path, upper, lower, _mode(lower))

    @contextmanager
    def _changing(self, entry: Entry) -> Iterator[None]:
        """Inside it, the entry's parent has an upper folder."""
        missing = []
        while not os.path.isdir(os.path.dirname(entry.upper)):
            missing.append(entry := self.find(os.path.dirname(entry.path)))
        try:
            for folder in reversed(missing):
                _mirror(folder)
            yield
        finally:
            self.changes += 1
            self._version[:] = uuid.uuid4().bytes

    def _check_removable(self, entry: Entry, is_folder: bool) -> None:
        if not entry.mode:
            raise failure(errno.ENOENT)
        if entry.is_folder != is_folder:
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.names(entry):
            raise failure(errno.ENOTEMPTY)

    def _check_room(self, entry: Entry) -> None:
        if 2 * os.lstat(entry.real).st_size > shutil.disk_usage(self.scratch).free:
            raise OpTrackerError(
                f'The job opens "{entry.path}" to change it. A dry run changes a copy, and has no '
                "room for that. Open the file read-only, or set TMPDIR to a larger disk."
            )


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _mode(path: str | None) -> int:
    try:
        return os.lstat(path).st_mode if path else 0
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _mirror(folder: Entry) -> None:
    """Make the upper twin of a real folder. Its times stay, and so do those of its parent."""
    parent = os.path.dirname(folder.upper)
    before = os.stat(parent)
    with suppress(FileExistsError):
        os.mkdir(folder.upper)
        _copy_status(folder.real, folder.upper, stat.S_IRWXU)
        os.utime(parent, ns=(before.st_atime_ns, before.st_mtime_ns))


def _copy_status(source: str, target: str, added_mode: int = 0) -> None:
    status = os.stat(source)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.chmod(target, stat.S_IMODE(status.st_mode) | added_mode)


def _move(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # before Linux 5.19, Landlock allows no move between folders
            raise
        if stat.S_ISDIR(_mode(source)):
            shutil.copytree(source, target, symlinks=True)
        else:
            with suppress(FileNotFoundError):
                os.unlink(target)
            shutil.copy2(source, target, follow_symlinks=False)
        _delete(source)


def _delete(path: str) -> None:
    """Delete a tree. The audit hook would refuse the relative paths of `shutil.rmtree`."""
    if not stat.S_ISDIR(_mode(path)):
        os.unlink(path)
        return
    for name in os.listdir(path):
        _delete(os.path.join(path, name))
    os.rmdir(path)


def _mark(entry: Entry, lower: str | None) -> None:
    """Let `lower` be the real path behind the entry's name."""
    if lower is None and not _mode(entry.lower):
        return
    folder, name = os.path.split(entry.upper)
    os.makedirs(os.path.join(folder, _MARKS), exist_ok=True)
    with open(os.path.join(folder, _MARKS, name), "wb") as file:
        file.write(os.fsencode(lower or ""))


def _read_mark(mark: str) -> str | None:
    with open(mark, "rb") as file:
        return os.fsdecode(file.read()) or None


def _marks_in(upper: str) -> Iterator[tuple[str, str | None]]:
    marks = os.path.join(upper, _MARKS)
    for name in os.listdir(marks) if _mode(marks) else ():
        yield name, _read_mark(os.path.join(marks, name))
