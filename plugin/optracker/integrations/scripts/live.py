"""`optracker run`: a script for real and to its end, in this process, so with its own signals."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from optracker.errors import warn
from optracker.imports import on_import
from optracker.integrations import signal_watch
from optracker.integrations.mlflow.manifest import KILLED
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.scripts import factory
from optracker.integrations.scripts.launch import print_traceback, run_as_main, script_path
from optracker.integrations.scripts.options import ScriptOptions
from optracker.prediction import check_options
from optracker.settings import OVERRIDES_VARIABLE, Settings

if TYPE_CHECKING:
    from optracker.integrations.scripts.live_loop import LiveLoop

GROUPS = ("optracker", "logger")


def run_script(script: str, arguments: Sequence[str], options: ScriptOptions) -> int:
    """The script's exit status. Its `SystemExit` passes through."""
    script_path(script)
    settings = options.settings()
    check_options(settings.main_device(), **settings.what_ifs)
    os.environ[OVERRIDES_VARIABLE] = f"{options.overrides} {os.environ.get(OVERRIDES_VARIABLE, '')}"
    os.environ[factory.RUN_VARIABLE] = json.dumps(options.logger)
    try:
        with _following(settings) as outcome:
            run_as_main(script, arguments)
    except Exception as error:
        print_traceback(error)
        return 1
    if settings.enabled and not (outcome.has_trained or factory.has_trainer):
        warn(f"{script} never updated an optimizer in its own process, so nothing was tracked.")
    return 0


@dataclass
class _Outcome:
    has_trained: bool = False


@contextmanager
def _following(settings: Settings, is_first: bool = True) -> Iterator[_Outcome]:
    """Any loop in this process, and in those that torch spawns from it."""
    loops: list[LiveLoop] = []
    outcome, status, undo = _Outcome(), "FAILED", ExitStack()

    def follow(_: str) -> None:
        from optracker.integrations.scripts.live_loop import LiveLoop

        loops.append(LiveLoop(settings, chosen_destination, is_first))
        start = sys.modules["torch.multiprocessing"].start_processes

        def start_processes(fn: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            outcome.has_trained = True  # or the worker says so
            is_lightnings = factory.has_trainer  # whose workers get the callback
            return start(
                fn if is_lightnings else partial(_work, settings, fn), *arguments, **keywords
            )

        for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
            names = vars(sys.modules[name])
            undo.callback(names.update, start_processes=names["start_processes"])
            names["start_processes"] = start_processes

    def finish(status: str) -> None:
        outcome.has_trained |= any(loop.finish(status) for loop in loops)

    with signal_watch.watching():
        signal_watch.before_dying(partial(finish, KILLED))
        try:
            # torch is the script's to import, after it has set the variables that torch reads.
            with undo, on_import(["torch"] if settings.enabled else [], follow):
                yield outcome
            status = "FINISHED"
        except SystemExit as leaving:
            status = "FAILED" if leaving.code else "FINISHED"
            raise
        except KeyboardInterrupt:
            status = KILLED
            raise
        finally:
            try:
                finish(KILLED if signal_watch.arrived_since() else status)
            except KeyboardInterrupt:
                finish(KILLED)
                raise


def _work(settings: Settings, function: Callable[..., Any], rank: int, *arguments: Any) -> Any:
    with _following(settings, is_first=rank == 0):
        return function(rank, *arguments)


def chosen_destination() -> Destination | None:
    """The destination that this command's `logger` overrides give, if there are any."""
    logger = json.loads(os.environ.get(factory.RUN_VARIABLE, "{}"))
    return Destination.new(**logger) if any(logger.values()) else None
