"""In the sandbox, any sequence of file operations goes as on a real disk, and leaves that alone."""

import glob
import io
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import pytest

from disk import snapshot
from optracker import OpTrackerError
from optracker.dryrun.guard import landlock
from optracker.dryrun.guard.sandbox import sandbox


def guarded(job):
    with sandbox() as box:
        return box.run(job), box.notes


def write(mode):
    def operation(path, other):
        with open(path, mode) as file:
            return file.write(other), file.name

    return operation


def save_safely(path, other):
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        file.write(other)
    try:
        os.replace(file.name, path)
    except OSError:
        os.remove(file.name)
        raise


def list_inside(path, _):
    start = os.getcwd()
    os.chdir(path)
    try:
        Path("here").write_text(os.path.relpath(os.getcwd(), start))
        return sorted(os.listdir()), Path("here").read_text()
    finally:
        os.chdir(start)


def scan(path, _):
    with os.scandir(path) as entries:
        return sorted((e.path, e.is_dir(), e.is_file(), e.is_symlink()) for e in entries)


def unless_inside(copy):
    """A copy of a folder into itself has no end."""
    real = os.path.realpath
    return lambda source, target: real(target).startswith(real(source)) or copy(source, target)


OPERATIONS = {
    **{f"open {mode}": write(mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda path, _: Path(path).read_text(),
    "save safely": save_safely,
    "touch": lambda path, _: Path(path).touch(),
    "truncate": lambda path, _: os.truncate(path, 2),
    "chmod": lambda path, _: os.chmod(path, 0o750),
    "utime": lambda path, _: (os.utime(path, (5, 7)), os.path.getmtime(path)),
    "remove": lambda path, _: os.remove(path),
    "mkdir": lambda path, _: os.mkdir(path),
    "makedirs": lambda path, _: os.makedirs(path, exist_ok=True),
    "rmdir": lambda path, _: os.rmdir(path),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "replace": lambda path, other: os.replace(path, other),
    "rename": lambda path, other: str(Path(path).rename(other)),
    "move": unless_inside(shutil.move),
    "copy": lambda path, other: shutil.copy2(path, other),
    "copytree": unless_inside(partial(shutil.copytree, symlinks=True)),
    "symlink": lambda path, other: os.symlink(other, path),
    "readlink": lambda path, _: os.readlink(path),
    "chdir": list_inside,
    "scandir": scan,
    "glob": lambda path, _: (sorted(glob.glob(f"{path}/*")), sorted(map(str, Path().glob("*/a")))),
    "ask": lambda path, _: (os.path.isfile(path), os.path.isdir(path), os.access(path, os.R_OK)),
}
PATHS = [
    "a",
    "b",
    "new",
    "link",
    "a/a",
    "a/b",
    "a/new",
    "a/b/a",
    "link/a",
    "new/a",
    "a/../b",
    "b/a",
]


def project(parent):
    root = Path(tempfile.mkdtemp(dir=parent))
    (root / "a" / "b").mkdir(parents=True)
    for name in ("a/a", "a/b/a", "b"):
        (root / name).write_text(f"the user's {name}")
    (root / "link").symlink_to("a/b")
    return root


def outcomes(steps):
    found = []
    for name, path, other in steps:
        try:
            found.append((name, path, other, OPERATIONS[name](path, other)))
        except OSError as error:
            named = None if name in ("save safely", "utime") else error.filename
            found.append((name, path, other, type(error), error.errno, named))
    return found + [
        (path, mode, content) for path, (mode, _, content) in sorted(snapshot().items())
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="the overlay raises Linux's errors")
@pytest.mark.parametrize("landlock_version", [None, 1], ids=["this system", "Linux 5.13"])
def test_the_job_sees_what_a_real_run_would_and_the_disk_stays(
    tmp_path, landlock_version, monkeypatch, recwarn
):
    if landlock_version and landlock.version():
        monkeypatch.setattr(landlock, "version", lambda: landlock_version)
    draw = random.Random(landlock_version or 0).choice
    sequences = [
        [(draw(list(OPERATIONS)), draw(PATHS), draw(PATHS)) for _ in range(40)] for _ in range(60)
    ]
    real, dry = ([project(tmp_path) for _ in sequences] for _ in range(2))

    def run_all(roots):
        return [os.chdir(root) or outcomes(s) for root, s in zip(roots, sequences, strict=True)]

    expected = run_all(real)
    before = snapshot(tmp_path)

    seen, _ = guarded(lambda: run_all(dry))

    for steps, ours, true in zip(sequences, seen, expected, strict=True):
        assert ours == true, steps
    assert snapshot(tmp_path) == before


def test_the_note_names_what_was_discarded_and_its_size():
    Path("old.pt").write_text("weights")

    def job():
        os.makedirs("data/raw")
        Path("data/raw/images").write_bytes(bytes(3_000_000))
        Path(tempfile.mkdtemp(), "temporary").write_text("not worth a word")
        os.remove("old.pt")

    assert guarded(job)[1] == [
        "Discarded: the files that the job wrote (3.0 MB: data/raw/images) and deleted or renamed "
        "(old.pt). The next dry run downloads or makes them again."
    ]
    assert guarded(lambda: os.mkdir("empty"))[1] == []


def test_a_large_file_is_renamed_without_a_copy_and_refused_if_its_copy_has_no_room():
    with open("huge", "wb") as file:
        file.truncate(shutil.disk_usage(tempfile.gettempdir()).free)  # a hole takes no room

    def job():
        os.rename("huge", "renamed")
        with pytest.raises(OpTrackerError, match=r'renamed" to change it.*no room'):
            open("renamed", "ab").close()
        return os.path.getsize("renamed")

    assert guarded(job)[0] == os.path.getsize("huge")


def test_archives_links_and_temporary_files_and_a_module_that_the_job_wrote(monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    Path("original").write_text("1")
    Path("users_module.py").write_text("ANSWER = 6")
    before = snapshot()

    def job():
        with zipfile.ZipFile("code.zip", "w") as archive:
            archive.writestr("generated/__init__.py", "ANSWER = 7")
        shutil.unpack_archive("code.zip")
        shutil.unpack_archive(shutil.make_archive("packed", "bztar", "generated"), "unpacked")
        os.link("original", "twin")
        Path("twin").write_text("2")
        with tempfile.NamedTemporaryFile(dir="."), tempfile.TemporaryFile(dir="."):
            pass
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "inside").touch()
        import generated
        import users_module

        product = generated.ANSWER * users_module.ANSWER
        return product, Path("original").read_text(), os.listdir("unpacked"), len(os.listdir())

    assert guarded(job)[0] == (42, "2", ["__init__.py"], 7)
    assert snapshot() == before
    del sys.modules["generated"], sys.modules["users_module"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_forked_worker_shares_the_view():
    Path("old").touch()

    def job():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.starmap(os.rename, [("old", "new")])
        return os.listdir()

    assert guarded(job)[0] == ["new"]
    assert os.listdir() == ["old"]


REAL = {name: getattr(os, name) for name in ("remove", "replace", "truncate", "chmod", "open")}


@pytest.mark.parametrize(
    "harm",
    [
        lambda: io.FileIO("best.pt", "w"),
        lambda: REAL["open"]("best.pt", os.O_RDONLY | os.O_TRUNC),
        lambda: REAL["remove"](os.path.abspath("best.pt")),
        lambda: REAL["replace"]("best.pt", os.path.join(tempfile.mkdtemp(), "moved")),
        lambda: REAL["truncate"]("best.pt", 0),
        lambda: REAL["chmod"]("best.pt", 0),
    ],
)
def test_a_write_that_goes_past_the_overlay_is_refused_by_name(harm, monkeypatch):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    Path("best.pt").write_text("weights")
    before = snapshot()

    with (
        pytest.warns(UserWarning, match="cannot stop other programs"),
        pytest.raises(OpTrackerError, match=r'refused .*best.pt"'),
    ):
        guarded(harm)

    assert snapshot() == before


def test_a_refusal_that_the_job_swallows_is_in_the_notes():
    def job():
        with pytest.raises(OpTrackerError):
            io.FileIO("scores.bin", "w")

    assert guarded(job)[1] == ["The job went on after it was refused to write scores.bin."]
