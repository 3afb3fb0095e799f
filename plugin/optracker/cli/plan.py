"""optracker plan: the ways to run a job, ranked by cost or time."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from optracker.analysis.planning import at_largest_batches, search
from optracker.analysis.savings import best_saving, other_framework
from optracker.capture.loading import load_trace
from optracker.cli import flags
from optracker.errors import OpTrackerError
from optracker.report import terminal, text
from optracker.report.ranking import plan_json, plan_summary, plan_table
from optracker.settings import Settings
from optracker.trace import Trace
from optracker.what_ifs import WHAT_IFS

TAKES_SCRIPT = True

_ROWS = 20
_NOTHING_WILL_DO = 1
_OVERRIDE = re.compile(r"[^=]+=|~\w")


class _Subject(NamedTuple):
    trace: Trace
    settings: Settings
    wants_largest_batch: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    forms = ("TRACE [options]", "KEY=VALUE... [options]", "[options] [KEY=VALUE...] SCRIPT [ARGS]")
    parser.usage = "\n       ".join(f"%(prog)s {form}" for form in forms)
    parser.epilog = "Exits with 1 if nothing fits and meets the limits, and 2 for a usage error."
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="TRACE | KEY=VALUE",
        help="a saved trace, or Hydra overrides such as model=gpt for a dry run of the configs",
    )
    flags.add_devices(parser)
    flags.add_gpu(parser)
    parser.add_argument("--config-dir", metavar="FOLDER", help="more Hydra configs of your own")
    parser.add_argument(
        "--largest-batch",
        action="store_true",
        help="run each choice at the largest batch that fits it",
    )
    parser.add_argument(
        "--top",
        type=flags.count,
        metavar="N",
        help="list the N best rows (default: those worth choosing among)",
    )
    flags.add_json(parser)
    flags.add_what_ifs(parser, lists=True)
    flags.add_run(parser)


def run(args: argparse.Namespace) -> int:
    is_trace = not args.script and _names_trace(args)
    trace, settings, wants_largest_batch = (_from_trace if is_trace else _from_dry_run)(args)
    wants_largest_batch |= args.largest_batch
    typed = {name: getattr(args, name) for name in WHAT_IFS}
    lists = {name: flags.items(each) for name, each in typed.items() if isinstance(each, list)}
    if not wants_largest_batch:
        progress, shows_beaten = partial(_with_progress, "Planning"), bool(args.json or args.top)
        plan = search(trace, settings, lists, progress=progress, refine_beaten=shows_beaten)
        savings = (
            best_saving(plan, partial(_with_progress, "Trying less precision")),
            other_framework(plan, lists, partial(_with_progress, "Trying other layouts")),
        )
    else:
        plan = at_largest_batches(trace, settings, lists, partial(_with_progress, "Planning"))
        savings = None, None
    if args.json:
        terminal.show(plan_json(plan, savings))
    elif wants_largest_batch:
        terminal.show(plan_table(plan, args.top or _ROWS, batches=True))
    else:
        terminal.show(plan_summary(plan, savings, args.top))
    if plan.allowed:
        return 0
    print("", *text.wrapped(f"optracker: {plan.recommendation}"), sep="\n", file=sys.stderr)
    return _NOTHING_WILL_DO


def _names_trace(args: argparse.Namespace) -> bool:
    args.sources = args.sources or list(filter(None, [flags.swallowed_trace(args)]))
    files = [source for source in args.sources if not _is_override(source)]
    if not args.sources and args.config_dir is None:
        raise OpTrackerError("Plan what? Give a trace, a script, or overrides such as model=gpt.")
    if files and len(args.sources) > 1:
        raise OpTrackerError(
            f'"{files[0]}" is not an override. Give either one trace, with flags such as '
            "--deadline-hours 12, or only KEY=VALUE overrides."
        )
    return bool(files)


def _is_override(source: str) -> bool:
    """A path can hold "=" too, as Hydra's and Lightning's folders do."""
    return bool(_OVERRIDE.match(source)) and not os.path.exists(source)  # noqa: PTH110


def _from_trace(args: argparse.Namespace) -> _Subject:
    if args.config_dir:
        raise OpTrackerError(
            "--config-dir needs the model, which a trace does not hold. "
            "Give overrides instead, such as model._target_=my_file.MyModule."
        )
    settings = flags.settings(args)
    return _Subject(load_trace(args.sources[0], gpu=args.gpu), settings)


def _from_dry_run(args: argparse.Namespace) -> _Subject:
    from optracker.integrations.scripts.dry import DryJob  # which imports torch
    from optracker.integrations.scripts.understood import understood

    if args.gpu is not None:
        raise OpTrackerError("--gpu names the GPU that ran a trace. Plan for one with --device.")
    flags.settings(args)  # a wrong flag should not wait for the dry run
    if args.script:
        job = DryJob.of_script(args.script, args.sources, args.config_dir)
    else:
        job = DryJob.of_configs(args.sources, args.config_dir)
    with contextlib.redirect_stdout(sys.stderr):  # the job's prints are no part of the plan
        trace, settings = job.trace()
        settings = flags.settings(args, settings)
        terminal.show(f"{understood(job.name, trace, settings)}\n")
    return _Subject(trace, settings, job.wants_largest_batch)


def _with_progress(title: str, among: Sequence[Any]) -> Iterable[Any]:
    """The bar is for a person at a terminal, and leaves nothing behind."""
    if not sys.stderr.isatty():
        return among
    from rich.console import Console
    from rich.progress import track

    return track(among, title, console=Console(stderr=True), transient=True)
