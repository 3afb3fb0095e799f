"""A pair of scripts, as edits of a tuned one."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent, indent

SCRIPTS = Path(__file__).with_name("scripts")
MARK = "# mistake"

Edits = Mapping[str, str]
"""Each key is the start of one line. Its value replaces that line, which it may quote as `...`."""

_TOY_SIZES = {
    "gpt": "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 2, 16, 16, 2, 2",
    "llama": "BATCH, LENGTH, WIDTH, LAYERS, HEADS = 2, 32, 64, 2, 2",
    "resnet": "BATCH, SIZE, WIDTH, CLASSES = 2, 32, 4, 8",
    "unet": "BATCH, SIZE, WIDTH, CLASSES = 2, 16, 2, 2",
    "vit": "BATCH, SIZE, WIDTH, LAYERS, HEADS = 2, 32, 16, 2, 2",
    "lstm": "BATCH, LENGTH, WIDTH, VOCABULARY = 2, 8, 8, 32",
    "mlp": "BATCH, WIDTH, LAYERS = 4, 8, 1",
}


@dataclass(frozen=True)
class Pair:
    """One planted mistake.

    Attributes:
        kind: That of the finding which should name it.
        mistake: Plants it. Each line at which a user would accept the finding ends in `MARK`.
        both, mended: Edits that both scripts get first, and edits of the twin alone.
        is_setting: Whether a finding without a line is right too.
        is_live: Whether it shows only in measured time, so that the scripts must really run.
        saves: "time" or "memory".
        needs: The packages that the scripts import, besides torch and Lightning.
    """

    name: str
    kind: str
    script: str
    mistake: Edits
    both: Edits = field(default_factory=dict)
    mended: Edits = field(default_factory=dict)
    is_setting: bool = False
    is_live: bool = False
    saves: str = "time"
    device: str = "H100"
    gpus: int = 1
    needs: tuple[str, ...] = ()

    @property
    def missing(self) -> list[str]:
        return [package for package in self.needs if find_spec(package) is None]

    def write(self, folder: Path, toy: bool = False) -> tuple[Path, Path]:
        """The script with the mistake, and its twin."""
        shared = _edited((SCRIPTS / f"{self.script}.py").read_text(), self.both)
        paths = folder / f"{self.name}.py", folder / f"{self.name}_mended.py"
        for path, edits in zip(paths, (self.mistake, self.mended), strict=True):
            text = _edited(shared, edits)
            path.write_text(_edited(text, {"BATCH, ": _TOY_SIZES[self.script]}) if toy else text)
        return paths


def marked_lines(script: Path) -> set[str]:
    """Each as "file:line". A mark on a call's argument also marks the call's first line."""
    text = script.read_text()
    marked = {number for number, line in enumerate(text.splitlines(), 1) if line.endswith(MARK)}
    calls = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call)]
    marked |= {c.lineno for c in calls if marked.intersection(range(c.lineno, c.end_lineno + 1))}
    return {f"{script}:{number}" for number in marked}


def _edited(text: str, edits: Edits) -> str:
    for start, new in edits.items():
        (found,) = re.finditer(rf"^( *)({re.escape(start)}.*)", text, re.MULTILINE)
        lines = indent(dedent(new).strip("\n").rstrip().replace("...", found[2]), found[1])
        text = text[: found.start()] + lines + text[found.end() :]
    return text
