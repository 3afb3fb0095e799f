"""Writing a script and dry-running it."""

from pathlib import Path
from textwrap import dedent

from optracker.integrations.scripts.dry import DryJob

IMPORTS = "import sys, torch\nfrom torch import nn\nfrom torch.utils.data import DataLoader\n"


def write(*parts, name="train.py"):
    Path(name).write_text(IMPORTS + "".join(map(dedent, parts)))
    return name


def dry_run_script(script, arguments=(), overrides=()):
    """The trace, and the settings."""
    return DryJob.of_script([script, *arguments], overrides, None).trace()


def traced(*parts, arguments=(), overrides=()):
    return dry_run_script(write(*parts), arguments, overrides)[0]


def calls(trace, name, step=0):
    return [op for op in trace.records[step].operations if op.name == name]


def written():
    """The files that a script left in its folder."""
    return sorted(str(p) for p in Path().rglob("*") if p.is_file() and ".py" not in p.suffix)
