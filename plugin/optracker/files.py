"""Finding the files that users name, and writing ours whole."""

import errno
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def working_folder() -> Path:
    """The folder where the user started the program, also when Hydra has moved into a job's."""
    hydra = sys.modules.get("hydra.core.hydra_config")
    if hydra is not None and hydra.HydraConfig.initialized():
        return Path(hydra.HydraConfig.get().runtime.cwd)
    return Path.cwd()


def find_file(typed: str | os.PathLike[str]) -> Path | None:
    """The file of this name, here or where the user started the program."""
    # Unlike pathlib, os.path does not raise for text that cannot be a path.
    path = os.path.expanduser(typed)  # noqa: PTH111
    places = (Path(path), working_folder() / path)
    return next((place for place in places if os.path.isfile(place)), None)  # noqa: PTH113


def write_atomically(path: str | os.PathLike[str], content: bytes | str) -> None:
    """The final name never holds half of the content."""
    with partial_file(Path(path).parent, encoded(content)) as partial:
        partial.replace(path)


def encoded(content: bytes | str) -> bytes:
    return content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content


@contextmanager
def partial_file(folder: Path, content: bytes) -> Iterator[Path]:
    """Gives a hidden file with this content. It is deleted afterwards, unless it was moved."""
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content)
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def place_new(partial: Path, path: Path) -> None:
    """Gives a whole file its final name, or raises `FileExistsError` if that name is taken."""
    try:
        os.link(partial, path)
    except OSError:  # The name is taken, or this file system has no hard links.
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path)) from None
        partial.rename(path)
