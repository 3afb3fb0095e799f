"""The flags that the commands on traces share. Each is the setting of the same name."""

import argparse
import os
from dataclasses import fields, replace
from typing import Any

from optracker import parsing
from optracker.capture.loading import load_trace
from optracker.devices import catalogue
from optracker.devices.document import is_yaml_path
from optracker.errors import OpTrackerError
from optracker.settings import SETTINGS, Settings, group
from optracker.trace import Trace
from optracker.what_ifs import WHAT_IFS

TRACE_HELP = "a trace.json.gz of ours, a Chrome trace from the PyTorch profiler, or their folder"

# These take spaces between their values, as --device does. The other lists take only commas.
_SPACED_LISTS = ("precision", "gpus")


def add_trace(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s TRACE [options]"
    parser.add_argument("trace", metavar="TRACE", nargs="?", help=TRACE_HELP)


def add_gpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", help="the GPU that ran a Chrome trace which does not name it")


def add_devices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        nargs="+",
        action="extend",
        metavar="GPU",
        help='names, device files or "all" (default: the trace\'s own GPU and some rented ones)',
    )


def add_what_ifs(parser: argparse.ArgumentParser, *, lists: bool = False) -> None:
    default = (
        "lists take commas; default: searched or as recorded" if lists else "default: as recorded"
    )
    add = parser.add_argument_group(f"what-ifs ({default})").add_argument
    for name, declared in WHAT_IFS.items():
        flag, choices = _flag(name), declared.choices
        listed = f": {', '.join(str(choice).lower() for choice in choices)}" if choices else ""
        if choices == (False, True):
            add(flag, action=argparse.BooleanOptionalAction, help=declared.help)
            continue
        # A bare flag switches on what can be switched on.
        values: dict[str, Any] = {"nargs": "?", "const": "true"} if True in choices else {}
        if lists and name in _SPACED_LISTS:
            values = {"nargs": "+", "action": "extend"}
        elif lists:
            values |= {"action": "append"}
        add(flag, metavar="VALUE", help=declared.help + listed, **values)
    title = "the links, in GB/s in one direction (default: the instance's, or the typical)"
    _add_settings(parser, "links", title)


def add_run(parser: argparse.ArgumentParser) -> None:
    _add_settings(parser, "run", "the whole run")


def _add_settings(parser: argparse.ArgumentParser, name: str, title: str) -> None:
    add = parser.add_argument_group(title).add_argument
    for setting in group(name):
        declared = SETTINGS[setting]
        if declared.default is False:
            add(_flag(setting), action="store_const", const=True, help=declared.help)
        else:
            add(_flag(setting), metavar="VALUE", help=declared.help)


def _flag(setting: str) -> str:
    return f"--{setting.replace('_', '-')}"


def add_assessment(parser: argparse.ArgumentParser) -> None:
    add_trace(parser)
    add_devices(parser)
    add_gpu(parser)
    parser.add_argument(
        "--no-anchor",
        dest="anchor",
        action="store_false",
        help="predict from operators and shapes alone, also for a trace from a GPU",
    )
    add_what_ifs(parser)
    add_run(parser)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def count(text: str) -> int:
    try:
        return parsing.whole_number(text)
    except OpTrackerError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_top(parser: argparse.ArgumentParser, default: int, what: str) -> None:
    purpose = f"the {what} that the table shows (default: {default})"
    parser.add_argument("--top", type=count, default=default, metavar="N", help=purpose)


def items(values: list[str] | None) -> list[str]:
    """A list flag's values, whether spaces or commas part them."""
    parts = (str(item).strip() for value in values or () for item in parsing.items(value))
    return [part for part in parts if part]


def settings(args: argparse.Namespace, base: Settings | None = None) -> Settings:
    """`base`, beaten by the flags that hold one value. The first `--device` is the headline."""
    given = {field.name: getattr(args, field.name, None) for field in fields(Settings)}
    changes = {key: v for key, v in given.items() if v is not None and not isinstance(v, list)}
    if isinstance(args.device, list):
        devices: list[Any] = items(args.device)
        if [name.casefold() for name in devices] == ["all"]:
            changes["targets"] = catalogue()
        elif devices:
            changes |= {"device": devices[0], "targets": devices[1:]}
    return replace(base or Settings(), **changes)


def swallowed_trace(args: argparse.Namespace) -> str | None:
    """Take the trace back out of a list flag, as in "--device H100 TRACE"."""
    for name in ("device", *_SPACED_LISTS):
        listed = getattr(args, name)
        is_list = isinstance(listed, list) and len(listed) > 1
        if is_list and _is_trace(listed[-1]):
            return str(listed.pop())
    return None


def _is_trace(word: str) -> bool:
    return not is_yaml_path(word) and (word.endswith((".json", ".gz")) or os.path.exists(word))  # noqa: PTH110


def trace_and_settings(args: argparse.Namespace) -> tuple[Trace, Settings]:
    args.trace = args.trace or swallowed_trace(args)
    if args.trace is None:
        raise OpTrackerError(f"Which trace? Give {TRACE_HELP}.")
    chosen = settings(args)
    return load_trace(args.trace, gpu=args.gpu), chosen
