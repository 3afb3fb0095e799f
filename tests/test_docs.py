"""The manual is true: its commands run and print what it shows, and its links lead somewhere."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def code_blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def our_commands(script):
    """Those that start a server, or install, are left out. `make demo` gives its own."""
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words == ["make", "demo"]:
            recipe = re.search(
                r"^demo:.*?\$\(BIN\)/(.*?)@", (ROOT / "Makefile").read_text(), re.M | re.S
            )
            yield from our_commands(recipe[1])
        elif words[:1] == ["optracker"]:
            yield words[1:]


WITHOUT_HOST_WORK = """
from optracker.loops.ledger.ledger import Ledger
Ledger.step_parts = Ledger.occasional_costs = lambda *_: None
"""


def optracker(*arguments, **variables):
    if arguments[0] == "train":
        Path("start").mkdir(exist_ok=True)
        Path("start/sitecustomize.py").write_text(WITHOUT_HOST_WORK)
        paths = str(Path("start").resolve()), os.environ["PYTHONPATH"]
        variables["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "optracker", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def is_shown_by(sample, line):
    """The same words, and numbers within 3%, which is as much as libraries' versions move them."""
    if NUMBER.sub("0", sample).split() != NUMBER.sub("0", line).split():
        return False
    shown, printed = (
        [float(n.replace(",", "")) for n in NUMBER.findall(x)] for x in (sample, line)
    )
    return shown == pytest.approx(printed, rel=0.03)


def test_a_stale_sample_is_noticed():
    assert is_shown_by("H100  53.7  46-63 yes", "H100 53.9 46-63   yes")
    assert not is_shown_by("H100  53.7  46-63 yes", "H100 58.0 46-63 yes")
    assert not is_shown_by("H100  53.7  46-63 yes", "H100 53.7 46-63 NO")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/guides.md"])
def test_commands_print_their_samples(page):
    """A block without a language is a part of what the command before it prints."""
    Path("examples").symlink_to(ROOT / "examples")
    printed, samples = "", 0
    for language, text in code_blocks(ROOT / page):
        if language == "sh":
            for arguments in our_commands(text):
                # Only the loader's time and the host work depend on this machine.
                printed = optracker(*arguments, OPTRACKER_OVERRIDES="data_wait_ms=0")
        elif not language:
            lines, samples = iter(printed.splitlines()), samples + 1
            for sample in filter(str.strip, text.splitlines()):
                assert any(is_shown_by(sample, line) for line in lines), f"{sample}\n{printed}"
    assert samples


def test_the_worked_what_if_works():
    shutil.copytree(ROOT / "plugin", "plugin")
    package = Path("plugin/optracker")
    (_, field), (_, module) = code_blocks(ROOT / "CONTRIBUTING.md")

    def insert(file, before, text):
        (package / file).write_text((package / file).read_text().replace(before, text + before, 1))

    insert("what_ifs.py", "    data_wait_ms:", field)
    (package / "prediction/passes/syncs.py").write_text(module)
    insert(
        "prediction/features.py", "FEATURES:", "from optracker.prediction.passes.syncs import *\n"
    )
    insert("prediction/features.py", "DataWait(),", "Syncs(), ")

    def summary(*flags):
        trace = ROOT / "benchmarks/timings/traces/llama_130m-16-1024-32-true.json.gz"
        with_syncs = ["--optimizer", "8bit"]  # it waits after each tensor
        return optracker("predict", trace, *with_syncs, *flags, PYTHONPATH="plugin")

    def step_ms(*flags):
        return json.loads(summary("--json", *flags))["predictions"][0]["run_time_ms"]

    assert "no syncs" in summary("--no-syncs")
    assert step_ms("--no-syncs") < step_ms()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ], link
