"""The `optracker` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import atexit
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from optracker.errors import OpTrackerError, did_you_mean

COMMANDS = {
    "train": "train a model from the Hydra configs, track it and log to MLflow",
    "dry-run": "predict a script or the configs, without a GPU, memory or weights",
    "run": "run a training script as it is, and track it",
    "predict": "predict a saved trace on other GPUs",
    "plan": "find what to rent and what to set, by cost or time",
    "compare": "list what changed between two traces or MLflow runs",
    "report": "write the HTML report of a saved trace",
    "devices": "list the GPUs that can be predicted",
    "calibrate": "time kernels on this machine's GPU and write a device file",
    "upload": "log a run's local folder to MLflow",
}

_USAGE_ERROR = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
    except OpTrackerError as error:
        print(f"optracker: {error}", file=sys.stderr)
        return _USAGE_ERROR
    except MemoryError:
        advice = "Allow this process more, or record fewer or shorter steps."
        print(f"optracker: Out of memory. {advice}", file=sys.stderr)
        return _USAGE_ERROR
    except KeyboardInterrupt:
        if argv is None and arguments[:1] == ["run"]:
            raise  # Python then ends by the signal, as it would have for the script
        return _INTERRUPTED
    except BrokenPipeError:
        # As after `| head`. Python flushes once more at exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    finally:
        if argv is None and (guard := sys.modules.get("optracker.dryrun.guard.sandbox")):
            atexit.register(guard.seal_this_process)  # the last to be registered runs first
    return status


def _dispatch(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print(_overview())
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(f"optracker {version('lightning-optracker')}")
        return 0
    if name not in COMMANDS:
        hint = did_you_mean(name, COMMANDS)
        raise OpTrackerError(f'Unknown command "{name}".{hint} "optracker --help" lists them all.')

    command = import_module(f"optracker.cli.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        prog=f"optracker {name}",
        description=f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}.",
        allow_abbrev=False,  # an abbreviation would stop working when a flag is added
    )
    command.add_arguments(parser)
    own, script = arguments[1:], []
    if getattr(command, "TAKES_SCRIPT", False):
        at = next((at for at, word in enumerate(own) if _is_script(word)), len(own))
        own, script = own[:at], own[at:]
    return int(command.run(parser.parse_intermixed_args(own, argparse.Namespace(script=script))))


def _is_script(word: str) -> bool:
    """Whether a word names the script. An override's value may end in .py too."""
    return word.endswith(".py") and ("=" not in word or Path(word).is_file())


def _overview() -> str:
    return "\n".join(
        [
            "usage: optracker [--version] COMMAND ...",
            "",
            "Track every operator of a training step and predict its time on other GPUs.",
            "",
            "commands:",
            *(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items()),
            "",
            '"optracker COMMAND --help" describes one command.',
        ]
    )
