"""What a trace can and cannot make a report quote."""

import os
import time
from pathlib import Path

import pytest

from optracker.report.source_lines import place, quote

CODE = "def step(x):\n    a = 1\n    b = 2\n    c = x.item()\n    d = 4\n    e = 5\n    f = 6\n"


def written(name, content=CODE):
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path


def quoted(path, number=4):
    return quote(f"{path}:{number}", time.time() + 60)


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("/v/lib/site-packages/timm/models/vit.py:7", "timm/.../vit.py:7"),
        ("C:\\v\\Lib\\site-packages\\peft\\model.py:7", "peft/model.py:7"),
        ("/home/me/peft/src/peft/tuners/lora.py:7", "peft/.../lora.py:7"),
        ("timm/models/vit.py:7", "timm/.../vit.py:7"),
        ("/home/me/job/models/base.py:7", "models/base.py:7"),
        ("/train.py:7", "train.py:7"),
        ("", ""),
    ],
)
def test_a_line_is_named_with_its_package(source, shown):
    assert place(source) == shown


def test_two_lines_on_each_side_are_quoted_without_their_indent():
    lines = {2: "a = 1", 3: "b = 2", 4: "c = x.item()", 5: "d = 4", 6: "e = 5"}
    assert quoted(written("job/train.py")) == (lines, 4, "")


def test_only_python_files_of_the_project_are_quoted(monkeypatch):
    other = written("other/settings.py")
    project = written("job/train.py").parent
    monkeypatch.chdir(project)
    monkeypatch.setattr("sys.path", [])
    Path("outside.py").symlink_to(other)
    Path("text.py").symlink_to(written("notes.txt"))
    os.mkfifo("pipe.py")
    Path("binary.py").write_bytes(b"\xff\x00\n" * 9)
    names = ["outside.py", "text.py", "pipe.py", "binary.py", "notes.txt", "missing.py", "a\0.py"]
    paths = [project / name for name in (*names, "../other/settings.py")]
    for path in (*paths, other, written(".private/keys.py"), "train.py"):
        assert quoted(path).lines == {}, path
    monkeypatch.setattr("sys.path", [str(other.parent)])
    assert quoted(other).lines


def test_a_home_folder_does_not_open_the_projects_in_it(monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())  # noqa: PTH109
    monkeypatch.setattr("sys.path", [])
    assert quoted(written("train.py")).lines
    assert not quoted(written("site/settings.py")).lines


@pytest.mark.parametrize(
    "code",
    [
        'password = "hunter22"',
        'api_key: str = "hunter22"',
        'os.environ["HF_TOKEN"] = f"hunter22{x}"',
        'password = (\n"hunter22"\n)',
        'login("hunter22-0123456789abcdefghij")',
        'text = """\n\n\n\nhunter22\n"""',
        "# password=hunter22",
    ],
)
def test_secrets_beside_the_line_are_hidden(code):
    path = written("train.py", f"{code}\nloss.item()\n")
    lines = quoted(path, code.count("\n") + 2).lines
    assert "loss.item()" in lines.values()
    assert "***" in str(lines) and "hunter22" not in str(lines)


def test_a_file_that_has_changed_is_not_quoted_with_confidence():
    path = written("train.py")
    assert "may have moved" in quote(f"{path}:4", time.time() - 60).remark
    for shorter in ("x = 1\n", "x = 1\n\n\n# a comment\n"):
        assert quoted(written("train.py", shorter))[::2] == (
            {},
            "Not quoted: the file has changed since the run.",
        )


def test_a_long_line_is_cut():
    assert len(quoted(written("train.py", "x = " + "1 + " * 10**4 + "1\n"), 1).lines[1]) == 160
