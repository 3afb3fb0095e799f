"""`optracker run`."""

import argparse
from collections.abc import Sequence

from optracker.errors import OpTrackerError
from optracker.errors.redaction import remember_overrides

TAKES_SCRIPT = True

_EXAMPLES = """\
All that follows the script is its own, and so is the exit status.

examples:
  optracker run train.py --epochs 3
  optracker run optracker.device=H100 optracker.batch_size=64 train.py --batch-size 2
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.usage = "%(prog)s [options] [KEY=VALUE ...] SCRIPT.py [ARGS ...]"
    add_overrides(parser, "optracker and logger")


def add_overrides(parser: argparse.ArgumentParser, groups: str) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="KEY=VALUE", help=f"Hydra overrides of {groups}"
    )
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="run a job for each combination of values"
    )
    parser.add_argument("--config-dir", metavar="FOLDER", help="a folder with configs of your own")


def check_overrides(overrides: Sequence[str]) -> None:
    remember_overrides(overrides)
    for word in overrides:
        if "=" not in word and not word.startswith("~"):
            raise OpTrackerError(
                f'"{word}" is neither KEY=VALUE nor a script, whose name ends in .py. Give the '
                "script alone, without python or torchrun before it."
            )


def run(args: argparse.Namespace) -> int:
    check_overrides(args.overrides)
    if not args.script:
        raise OpTrackerError('Run what? Give a script, as in "optracker run train.py --epochs 3".')
    if args.multirun:
        from optracker.integrations.scripts.sweep import sweep

        return sweep(["run"], args.overrides, args.config_dir, args.script)

    from optracker.integrations.scripts.live import GROUPS, run_script
    from optracker.integrations.scripts.options import read_options

    script, *arguments = args.script
    return run_script(script, arguments, read_options(args.overrides, args.config_dir, GROUPS))
