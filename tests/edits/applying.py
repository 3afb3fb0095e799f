"""Making the changes that a plan prints, from their text alone, as its reader would."""

import ast
import json
import re
import shlex
from collections import defaultdict
from pathlib import Path
from textwrap import indent

import yaml

_HEADING = re.compile(
    r"^# (?:(?P<file>\S+\.py)(?::(?P<line>\d+))?, (?P<words>.*)[:.]"
    r"|(?P<other>(?:Arguments of|Keys of|Flags of|Write this to|Launch it|Untested:).*))$",
    re.MULTILINE,
)


def apply(text, script):
    """Change the files of the working folder. Returns the command, with the script's new flags."""
    source, flags, command = _Source(Path(script).read_text()), [], None
    headings = list(_HEADING.finditer(text))
    assert not text[: headings[0].start()].replace("# The script needs no change.", "").strip()
    for heading, following in zip(headings, [*headings[1:], None], strict=True):
        body = text[heading.end() : following and following.start()].strip("\n")
        words = heading["other"]
        if words is None:
            assert heading["file"] == script
            source.change(int(heading["line"] or 0), heading["words"], body)
        elif words.startswith("Arguments of"):
            callee = words.split()[-1].rstrip(":")
            for line in source.lines_with(callee):
                source.change(line, f"arguments of {callee}", body)
        elif words.startswith("Keys of"):
            file = words.removeprefix("Keys of ").rstrip(":")
            _set_keys(Path(file.replace("DeepSpeed's config", "deepspeed.json")), body)
        elif words.startswith("Write this to"):
            Path(words.split()[-1].rstrip(":")).write_text(body)
        elif words.startswith("Flags of"):
            flags += shlex.split(body, comments=True)
        elif words.startswith("Launch it"):
            command = shlex.split(body.lstrip("# "))
    Path(script).write_text(str(source))
    return command, flags


def _set_keys(file, body):
    config = yaml.safe_load(file.read_text())
    for path, value in yaml.safe_load(body).items():
        *sections, name = path.split(".")
        section = config
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = value
    file.write_text(json.dumps(config) if file.suffix == ".json" else yaml.safe_dump(config))


class _Source:
    """A script. Its lines keep the numbers that they had when the plan was made."""

    def __init__(self, text):
        self._lines = ["", *text.splitlines()]
        self._before, self._after, self._blocks = (defaultdict(list) for _ in range(3))

    def change(self, line, words, body):
        if words == "add after the imports":
            imports = [n for n in self._tree().body if isinstance(n, ast.Import | ast.ImportFrom)]
            self._after[imports[-1].end_lineno].append((0, body))
        elif match := re.fullmatch(r"arguments of (?:the training )?(\w+)", words):
            self._set_arguments(self._call(line, match[1]), body)
        elif match := re.fullmatch(r"remove the call of (\w+), and keep its model", words):
            call = self._call(line, match[1])
            self._replace(call, ast.unparse(call.args[0]))
        elif match := re.fullmatch(r"indent (?:up to line (\d+)|this line), and put above", words):
            self._blocks[line].append((int(match[1] or line), body))
        elif words == "put the Trainer's model inside":
            model = self._call(line, "fit").args[0]
            self._replace(model, body.replace("...", ast.unparse(model)))
        elif match := re.fullmatch(r"put the call of (\w+) inside", words):
            call = self._call(line, match[1])
            self._replace(call, body.replace("...", ast.unparse(call)))
        elif words == "add before this line":
            self._before[line].append(body)
        elif words == "replace this line with":
            self._lines[line] = " " * self._depth(line) + body
        else:
            assert words in ("add after this statement", "then add after it")
            ends = (n.end_lineno for n in ast.walk(self._tree()) if getattr(n, "lineno", 0) == line)
            self._after[max(ends)].append((self._depth(line), body))

    def lines_with(self, callee):
        return [number for number, text in enumerate(self._lines) if f"{callee}(" in text]

    def __str__(self):
        lines, ends = [], []
        for number, text in enumerate(self._lines):
            depth = self._depth(number)
            lines += (indent(each, " " * (depth + 4 * len(ends))) for each in self._before[number])
            for end, header in sorted(self._blocks[number], reverse=True):
                lines.append(" " * (depth + 4 * len(ends)) + header)
                ends.append(end)
            lines.append(indent(text, " " * 4 * len(ends)))
            ends = [end for end in ends if end > number]
            lines += (indent(each, " " * (n + 4 * len(ends))) for n, each in self._after[number])
        return "\n".join(lines[1:])

    def _tree(self):
        return ast.parse("\n".join(self._lines[1:]))

    def _depth(self, line):
        return len(self._lines[line]) - len(self._lines[line].lstrip())

    def _call(self, line, name):
        calls = (node for node in ast.walk(self._tree()) if isinstance(node, ast.Call))
        (call,) = (c for c in calls if c.lineno == line and ast.unparse(c.func).endswith(name))
        return call

    def _set_arguments(self, call, body):
        for new in ast.parse(f"f(\n{body}\n)").body[0].value.keywords:
            if new.arg == "batch_size" and len(call.args) > 1:
                call.args[1] = new.value
            else:
                call.keywords = [*(old for old in call.keywords if old.arg != new.arg), new]
        self._replace(call, ast.unparse(call))

    def _replace(self, node, text):
        first, last = node.lineno, node.end_lineno
        line = (
            self._lines[first][: node.col_offset] + text + self._lines[last][node.end_col_offset :]
        )
        self._lines[first : last + 1] = [line, *[""] * (last - first)]
