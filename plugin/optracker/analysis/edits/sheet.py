"""The changes to a script, and their text: Python, with a comment that says where each goes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from textwrap import wrap
from typing import Any, NamedTuple

UNKNOWN: Any = object()
"""An old value that the trace does not tell."""

_WIDTH = 80


class Code(str):
    """A value that is printed as it is, without quotes."""

    @classmethod
    def call(cls, callee: str, *arguments: str) -> "Code":
        return cls("\n    ".join([f"{callee}(", *(f"{each}," for each in arguments)]) + "\n)")


class _Heading(NamedTuple):
    """Where some lines go, and how. Line 0 is the top of the file."""

    has_no_place: bool
    file: str
    line: int
    words: str

    def order(self) -> tuple[object, ...]:
        """Definitions come before their use, and what has no place comes last."""
        return self.has_no_place, self.line > 0, *self

    def __str__(self) -> str:
        if self.has_no_place:
            return f"# {self.words[0].upper()}{self.words[1:]}:"
        return f"# {self.file}{f':{self.line}' if self.line else ''}, {self.words}:"


class Sheet:
    """A `role` names a part of the script, as in `RunFacts.sites`. Its line may be unknown."""

    def __init__(self, sites: Mapping[str, str], names: Mapping[str, str]) -> None:
        self._sites, self._names = sites, names
        self.script = _shown(names.get("script", "SCRIPT.py"))
        self._imports: dict[_Heading, set[str]] = defaultdict(set)
        self._lines: dict[_Heading, list[str]] = defaultdict(list)
        self._warnings: list[str] = []
        self._advice: list[str] = []
        self._launcher: str | None = "python"

    def argument(
        self, role: str, callee: str, name: str, new: Any, old: Any = UNKNOWN, untested: str = ""
    ) -> None:
        """Set a keyword of a call, unless it has that value. `callee` is the call's usual name."""
        heading = self._heading(role, f"arguments of {self._names.get(role, callee)}")
        self._set(heading, f"{name}={_python(new)},", new, old, untested)

    def key(self, place: str, name: str, new: Any, old: Any = UNKNOWN, untested: str = "") -> None:
        """Set a key of a config file. A dot goes into a section."""
        heading = _Heading(True, "", 0, f"keys of {place}")
        self._set(heading, f"{name}: {json.dumps(new)}", new, old, untested)

    def flag(self, name: str, new: Any, old: Any = UNKNOWN, untested: str = "") -> None:
        heading = _Heading(True, "", 0, f"flags of {self.script}")
        self._set(heading, f"--{name} {new}", new, old, untested)

    def edit(self, role: str, words: str, *lines: str, elsewhere: str = "") -> None:
        """Say what to do at a line. `elsewhere` are the words for when that line is unknown."""
        self._lines[self._heading(role, words if role in self._sites else elsewhere)] += lines

    def define(self, role: str, *lines: str) -> None:
        """Put imports and definitions into the file that has the line of `role`."""
        site = self._sites.get(role)
        file = _shown(site.rpartition(":")[0]) if site else self.script
        heading = _Heading(False, file, 0, "add after the imports")
        imports = [line for line in lines if line.startswith(("import ", "from "))]
        self._imports[heading].update(imports)
        if body := [line for line in lines if line not in imports]:
            self._lines[heading] += ["", *body]

    def new_file(self, name: str, *lines: str) -> None:
        self._lines[_Heading(True, "", 0, f"write this to {name}")] += lines

    def advise(self, words: str) -> None:
        """A change that only words can describe, so that no test can apply it."""
        self._advice.append(words)

    def warn(self, words: str) -> None:
        self._warnings.append(words)

    def launch(self, launcher: str | None) -> None:
        self._launcher = launcher

    def mention(self, role: str, words: str) -> str:
        """The words, followed by the role's file and line. Nothing if those are unknown."""
        heading = self._heading(role, words)
        return "" if heading.has_no_place else f"{words} {heading.file}:{heading.line}"

    def line_of(self, role: str) -> int:
        return int(self._sites[role].rpartition(":")[2])

    def __str__(self) -> str:
        parts = [_comment(words) for words in self._warnings]
        for heading in sorted(self._lines.keys() | self._imports.keys(), key=_Heading.order):
            imports = _merged(self._imports.get(heading, ()))
            lines = "\n".join([*imports, *self._lines[heading]]).strip("\n")
            parts.append(f"{heading}\n{lines}" if lines else f"{str(heading)[:-1]}.")
        parts += [_comment(f"Untested: {words}") for words in dict.fromkeys(self._advice)]
        parts = parts or ["# The script needs no change."]
        if self._launcher:
            parts.append(
                f"# Launch it, with its own arguments:\n#   {self._launcher} {self.script}"
            )
        return "\n\n".join(parts)

    def _heading(self, role: str, words: str) -> _Heading:
        file, _, line = self._sites.get(role, "").rpartition(":")
        if not line.isdecimal():
            return _Heading(True, "", 0, words)
        return _Heading(False, _shown(file), int(line), words)

    def _set(self, heading: _Heading, line: str, new: Any, old: Any, untested: str) -> None:
        if new == old:
            return
        remarks = [] if old is UNKNOWN else [f"was {_python(old)}"]
        if untested:
            remarks.append(f"untested: {untested}")
        self._lines[heading].append(f"{line}  # {'; '.join(remarks)}" if remarks else line)


def _merged(imports: Iterable[str]) -> list[str]:
    """Sorted, and with one line for each module."""
    names = defaultdict(list)
    for line in sorted(imports, key=lambda line: (line.startswith("from"), line)):
        start, _, name = line.partition(" import ")
        names[start].append(name)
    return [f"{start} import {', '.join(n)}" if n[0] else start for start, n in names.items()]


def _python(value: Any) -> str:
    return json.dumps(value) if type(value) is str else str(value)


def _comment(words: str) -> str:
    return "\n".join(wrap(words, _WIDTH, initial_indent="# ", subsequent_indent="# "))


def _shown(file: str) -> str:
    """A path from the working folder, if it leads there. It stays on one line."""
    path, here = Path(file), Path.cwd()
    return " ".join(str(path.relative_to(here) if path.is_relative_to(here) else path).splitlines())
