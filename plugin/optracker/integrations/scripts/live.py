"""`optracker run`: a script for real and to its end, in this process, so with its own signals."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from optracker.errors import warn
from optracker.imports import on_import
from optracker.integrations import signal_watch
from optracker.integrations.mlflow.manifest import KILLED
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.scripts import factory
from optracker.integrations.scripts.launch import (
    print_traceback,
    run_as_main,
    script_path,
    unmute_warnings,
)
from optracker.integrations.scripts.options import ScriptOptions
from optracker.prediction import check_options
from optracker.settings import OVERRIDES_VARIABLE, Settings

if TYPE_CHECKING:
    from optracker.integrations.scripts.live_loop import LiveLoop

GROUPS = ("optracker", "logger")

_WITH_THE_CALLBACK = ("lightning.pytorch.", "pytorch_lightning.")


def run_script(script: str, arguments: Sequence[str], options: ScriptOptions) -> int:
    """The script's exit status. Its `SystemExit` passes through."""
    script_path(script)
    settings = options.settings()
    check_options(settings.main_device(), **settings.what_ifs)
    os.environ[OVERRIDES_VARIABLE] = f"{options.overrides} {os.environ.get(OVERRIDES_VARIABLE, '')}"
    os.environ[factory.RUN_VARIABLE] = json.dumps(options.logger)
    try:
        with _following(settings, script):
            run_as_main(script, arguments)
    except Exception as error:
        print_traceback(error)
        return 1
    return 0


@contextmanager
def _following(settings: Settings, name: str, is_first: bool = True) -> Iterator[None]:
    """Any loop in this process, which messages call `name`, and in those that torch spawns."""
    loops: list[LiveLoop] = []
    has_trained, status, undo = False, "FAILED", ExitStack()

    def follow(_: str) -> None:
        from optracker.integrations.scripts.live_loop import LiveLoop

        loops.append(LiveLoop(settings, chosen_destination, is_first))
        start = sys.modules["torch.multiprocessing"].start_processes

        def start_processes(fn: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            nonlocal has_trained
            has_trained = True  # or the worker says so
            is_lightnings = str(getattr(fn, "__module__", "")).startswith(_WITH_THE_CALLBACK)
            return start(
                fn if is_lightnings else partial(_work, settings, fn), *arguments, **keywords
            )

        for module in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
            names = vars(sys.modules[module])
            undo.callback(names.update, start_processes=names["start_processes"])
            names["start_processes"] = start_processes

    def finish(status: str) -> None:
        nonlocal has_trained
        unmute_warnings()
        has_trained |= any(loop.finish(status) for loop in loops)

    with signal_watch.watching():
        signal_watch.before_dying(partial(finish, KILLED))
        try:
            # torch is the script's to import, after it has set the variables that torch reads.
            with undo, on_import(["torch"] if settings.enabled else [], follow):
                yield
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
            is_expected = settings.enabled and is_first and status == "FINISHED"
            if is_expected and not (has_trained or factory.has_fit):
                warn(
                    f"{name} never updated an optimizer in its own process, so it was not tracked."
                )


def _work(settings: Settings, function: Callable[..., Any], rank: int, *arguments: Any) -> Any:
    with _following(settings, "The first spawned worker", is_first=rank == 0):
        return function(rank, *arguments)


def chosen_destination() -> Destination | None:
    """The destination that this command's `logger` overrides give, if there are any."""
    logger = json.loads(os.environ.get(factory.RUN_VARIABLE, "{}"))
    return Destination.new(**logger) if any(logger.values()) else None
