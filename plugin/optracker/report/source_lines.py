"""Names a line of source, and quotes the lines around it.

A trace may come from anyone and a report may go to anyone. A trace therefore cannot make us read
more than Python files of this project and its packages, and strings that may be secrets are hidden.
"""

import os
import re
import sys
import time
import tokenize
from collections.abc import Iterator
from functools import partial
from importlib.util import decode_source
from pathlib import Path
from typing import NamedTuple

from optracker.errors.redaction import HIDDEN, is_secret, redact
from optracker.files import working_folder
from optracker.report import text

_AROUND = 2
_LARGEST_BYTES = 2**20
_LONGEST_LINE = 160
_LONGEST_STRING = 24
_PACKAGE_FOLDERS = ("site-packages", "dist-packages", "src")
_STARTED_S = time.time()


class Quote(NamedTuple):
    """`lines` go by their numbers. `remark` says why there are none, or why they may be wrong."""

    lines: dict[int, str]
    number: int = 0
    remark: str = ""


def place(source: str) -> str:
    """The line with its package or else its folder: "transformers/.../modeling_llama.py:12"."""
    parts = source.replace("\\", "/").split("/")
    starts = [at + 1 for at, part in enumerate(parts[:-2]) if part in _PACKAGE_FOLDERS]
    # The profiler gives paths from the package's own folder on.
    is_relative = parts[0].isidentifier()
    parts = parts[starts[-1] if starts else 0 if is_relative else -2 :]
    return "/".join(parts if len(parts) <= 2 else [parts[0], "...", parts[-1]]).lstrip("/")


def quote(source: str | None, traced_s: float | None = None) -> Quote:
    """`traced_s` is when the trace was saved. By default it is of this process."""
    found = re.fullmatch(r"(.+\.py):([1-9][0-9]{0,6})", source or "")
    if found is None:
        return Quote({})
    number = int(found[2])
    try:
        path = _quotable(found[1])
        if path is None:
            return Quote({}, remark="Not quoted: the file is not in the working folder.")
        with path.open("rb") as file:
            lines = _around(decode_source(file.read(_LARGEST_BYTES)).split("\n"), number)
        is_edited = path.stat().st_mtime > (traced_s or _STARTED_S)
    except (OSError, ValueError, SyntaxError, LookupError, RuntimeError, tokenize.TokenError):
        return Quote({}, remark="Not quoted: the file cannot be read.")
    if lines.get(number, "").strip()[:1] in ("", "#"):
        return Quote({}, remark="Not quoted: the file has changed since the run.")
    doubt = "The file was saved after the run began, so its lines may have moved."
    return Quote(lines, number, doubt if is_edited else "")


def _quotable(file: str) -> Path | None:
    """The name is judged before the disk is asked, since a path can name another machine."""
    roots = [working_folder(), *(Path(root).absolute() for root in sys.path)]
    roots += [root.resolve() for root in roots]
    if not any(_is_in(Path(os.path.normpath(file)), root) for root in roots):
        return None
    path = Path(file).resolve()
    is_source = path.suffix == ".py" and any(_is_in(path, root) for root in roots)
    return path if is_source and path.is_file() else None


def _is_in(path: Path, root: Path) -> bool:
    """Hidden folders do not count. Nor do those of a home folder, which are other projects."""
    if not path.is_relative_to(root):
        return False
    parts = path.relative_to(root).parts
    if len(parts) > 1 and Path.home().is_relative_to(root):
        return False
    return not any(part.startswith(".") for part in parts)


def _around(lines: list[str], number: int) -> dict[int, str]:
    numbers = range(max(number - _AROUND, 1), min(number + _AROUND, len(lines)) + 1)
    shown = {at: lines[at - 1][: 4 * _LONGEST_LINE] for at in numbers}
    words = set(re.findall(r"\w+", " ".join([*lines[numbers.start - 2 :][:1], *shown.values()])))
    for token in reversed(list(_strings(lines, numbers))):
        (first, start), (last, end) = token.start, token.end
        is_long = first < last or len(token.string) > _LONGEST_STRING
        if is_long or any(is_secret(word, token.string) for word in words):
            for at in shown.keys() & range(first, last + 1):
                line = shown[at]
                head = line[:start] if at == first else line[: len(line) - len(line.lstrip())]
                shown[at] = f"{head}{HIDDEN}{line[end:] if at == last else ''}"
    shown = {at: redact(line).expandtabs(4).rstrip() for at, line in shown.items()}
    filled = [at for at, line in shown.items() if line]
    indent = min((len(shown[at]) - len(shown[at].lstrip()) for at in filled), default=0)
    return {
        at: text.shortened(line[indent:], _LONGEST_LINE)
        for at, line in shown.items()
        if filled and filled[0] <= at <= filled[-1]
    }


def _strings(lines: list[str], numbers: range) -> Iterator[tokenize.TokenInfo]:
    for token in tokenize.generate_tokens(partial(next, (f"{line}\n" for line in lines), "")):
        if token.start[0] >= numbers.stop:
            return
        is_string = tokenize.tok_name[token.type].endswith(("STRING", "STRING_MIDDLE"))
        if is_string and token.end[0] >= numbers.start:
            yield token
