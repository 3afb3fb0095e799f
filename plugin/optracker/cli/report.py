"""optracker report: the HTML report of a saved trace."""

import argparse
import os
from pathlib import Path

from optracker.analysis import assess
from optracker.cli import flags
from optracker.errors import OpTrackerError
from optracker.files import encoded
from optracker.integrations import ownership
from optracker.integrations.ownership import REPORT_FILE
from optracker.report import terminal, text
from optracker.report.folder import write_file
from optracker.report.page import report_html

_STAMP = "<!-- optracker report {} -->\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_assessment(parser)
    parser.add_argument(
        "-o",
        "--output",
        default=".",
        metavar="PATH",
        help=f"a file or folder (default: {REPORT_FILE})",
    )


def run(args: argparse.Namespace) -> int:
    trace, settings = flags.trace_and_settings(args)
    path = Path(args.output).expanduser()
    is_folder = path.is_dir() or args.output.endswith(("/", "\\"))
    if path.is_file() and path.samefile(Path(args.trace).expanduser()):
        raise OpTrackerError(f'"{path}" is the trace itself. Give --output another name.')
    page = (
        report_html(
            assess(trace, settings, anchor=args.anchor), Path(args.trace).expanduser().absolute()
        )
        + "\n"
    )
    if is_folder:
        path = next(filter(_is_free, (path / name for name in ownership.names_for(REPORT_FILE))))
        if path.name != REPORT_FILE:
            terminal.show(f"optracker: {REPORT_FILE} was not written by this command, so it stays.")
    write_file(path, page + _STAMP.format(ownership.fingerprint(encoded(page))))
    terminal.show(f"Wrote {text.plain(str(path))}")
    return 0


def _is_free(path: Path) -> bool:
    """An earlier report of this command may be replaced, if its stamp shows it to be unchanged."""
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return False
    *page, stamp = path.read_bytes().splitlines(keepends=True) or [b""]
    return stamp == _STAMP.format(ownership.fingerprint(b"".join(page))).encode()
