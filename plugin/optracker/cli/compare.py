"""optracker compare: what changed between two traces, and a gate on it for CI."""

import argparse
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from optracker.analysis import units
from optracker.analysis.comparison import Comparison, compare_measured, compare_predicted
from optracker.capture.loading import load_trace
from optracker.cli import flags
from optracker.errors import OpTrackerError
from optracker.report import changes, terminal
from optracker.report.changes_json import comparison_json
from optracker.report.changes_markdown import comparison_markdown
from optracker.trace import Trace

_REGRESSION = 1
_RUN_ID = re.compile(r"[0-9a-f]{32}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s A B [options]"
    parser.epilog = "Exits with 1 for a regression and 2 for a usage error."
    parser.add_argument(
        "before", metavar="A", help="the baseline: a trace, its folder or an MLflow run id"
    )
    parser.add_argument("after", metavar="B", help="what is compared with it")
    parser.add_argument("--device", metavar="GPU", help="the GPU to predict for (default: A's own)")
    flags.add_gpu(parser)
    parser.add_argument(
        "--measured", action="store_true", help="compare the measured times, noise and all"
    )
    parser.add_argument(
        "--fail-above",
        type=_percentage,
        metavar="PERCENT",
        help="a regression is a step that is longer by more than this, such as 5%%",
    )
    parser.add_argument(
        "--fail-memory-above",
        type=_percentage,
        metavar="PERCENT",
        help="so is memory that is larger by more than this. With either flag, so is a step that "
        "stops fitting",
    )
    flags.add_top(parser, changes.TOP, "modules and lines")
    flags.add_json(parser)
    parser.add_argument(
        "--markdown", action="store_true", help="print a comment for a pull request"
    )
    flags.add_what_ifs(parser)


def run(args: argparse.Namespace) -> int:
    if args.json and args.markdown:
        raise OpTrackerError("--json and --markdown each choose the output. Give only one.")
    comparison = _compare(args)
    regressions = list(_regressions(comparison, args.fail_above, args.fail_memory_above))
    if args.json:
        terminal.show(comparison_json(comparison, regressions))
    else:
        render = comparison_markdown if args.markdown else changes.comparison_table
        terminal.show(render(comparison, (args.before, args.after), args.top, regressions))
    return _REGRESSION if regressions else 0


def _regressions(
    comparison: Comparison, time_percent: float | None, memory_percent: float | None
) -> Iterator[str]:
    """Without a limit the command only lists, so nothing is a regression."""
    if comparison.stops_fitting and (time_percent, memory_percent) != (None, None):
        yield "Regression: the memory runs out."
    if time_percent is not None and comparison.change > time_percent / 100:
        yield f"Regression: {units.figure(comparison.change * 100)}% is above {time_percent:g}%."
    if memory_percent is None:
        return
    for steps in (0, comparison.run_steps):
        if (change := comparison.memory_change_after(steps)) is None:
            side = "B" if comparison.before.peak_bytes else "A"
            raise OpTrackerError(
                f"Trace {side} does not tell its memory, so --fail-memory-above cannot judge it. "
                "Compare the predictions of two dry runs, or leave that flag out."
            )
        if change > memory_percent / 100:
            when = f" after {steps:,.0f} steps" if steps else ""
            more = f"{units.figure(change * 100)}% more memory{when}"
            yield f"Regression: {more} is above {memory_percent:g}%."
            return


def _compare(args: argparse.Namespace) -> Comparison:
    settings = flags.settings(args)
    if args.measured and (settings.what_ifs or args.device):
        raise OpTrackerError("--measured predicts nothing: leave out --device and the what-ifs.")
    before, after = (_load(source, args.gpu) for source in (args.before, args.after))
    if args.measured:
        return compare_measured(before, after)
    device = settings.main_device(before.facts.gpu)
    return compare_predicted(before, after, device, settings.what_ifs)


def _percentage(text: str) -> float:
    """A bare 0.05 could mean 5% or 0.05%, and a gate must not guess."""
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf or (0 < value < 1 and "%" not in text):
        raise argparse.ArgumentTypeError(f'expected a percentage such as 5% or 0.5%, not "{text}"')
    return value


def _load(source: str, gpu: str | None) -> Trace:
    if not _RUN_ID.fullmatch(source.lower()) or Path(source).exists():
        return load_trace(source, gpu=gpu)
    from optracker.integrations.mlflow.runs import download_trace  # MLflow takes seconds to import

    with tempfile.TemporaryDirectory() as folder:
        return load_trace(download_trace(source.lower(), folder))
