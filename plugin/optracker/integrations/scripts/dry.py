"""A dry run of a script."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from optracker.dryrun.callers import is_own_code
from optracker.dryrun.guard import remarks
from optracker.dryrun.intent import Intent
from optracker.dryrun.patches import Patches
from optracker.dryrun.runner import pretending, run_dry
from optracker.errors import OpTrackerError
from optracker.integrations.scripts.dry_loop import DryLoop
from optracker.integrations.scripts.dry_steps import DrySteps
from optracker.integrations.scripts.launch import print_traceback, run_as_main, script_path
from optracker.integrations.scripts.options import Options, read_options
from optracker.integrations.scripts.progress import progress
from optracker.prediction import check_options
from optracker.settings import Settings
from optracker.trace import Trace

GROUPS = ("optracker", "trainer", "logger")

_LAUNCHED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def dry_run_script(
    script: str,
    arguments: Sequence[str] = (),
    overrides: Sequence[str] = (),
    config_dir: str | None = None,
) -> tuple[Trace, Settings]:
    """The settings are those of the script's callback, if it has one, beaten by `overrides`.

    Raises:
        SystemExit: If the script exits with an error, or fails. Its traceback is printed.
    """
    return trace_script(script, arguments, read_options(overrides, config_dir, GROUPS))


def trace_script(script: str, arguments: Sequence[str], options: Options) -> tuple[Trace, Settings]:
    settings = options.settings()
    check_options(settings.main_device(), **settings.what_ifs)
    coded: list[Settings | None] = []

    def job(intent: Intent) -> Trace:
        intent.trainer_overrides = options.trainer
        with _own_process_state(script, _variables(intent)):
            trace = _trace(script, arguments, intent, DrySteps(intent, settings.listing, report))
        coded.append(intent.coded_settings)
        return trace

    script_path(script)
    with progress(f"running {script}") as report:
        trace = run_dry(job, settings)
    settings = options.settings(*coded)
    return replace(trace, listing=settings.listing), settings


def _trace(script: str, arguments: Sequence[str], intent: Intent, steps: DrySteps) -> Trace:
    """An error leaves without its traceback, which would keep the script's objects alive."""
    failure: BaseException
    try:
        with pretending(intent):
            _run(script, arguments, intent, steps)
            return steps.trace()
    except OpTrackerError as error:
        failure = OpTrackerError(*error.args)
    except SystemExit as leaving:
        failure = SystemExit(leaving.code)
    except Exception as error:
        print_traceback(error)
        hints = remarks.failed_programs(intent.sandbox.failed_programs)
        if isinstance(error, KeyError) and str(error).strip("'") in _LAUNCHED:
            hints.append("To start it as torchrun would, set optracker.gpus.")
        for hint in hints:
            print(f"optracker: {hint}", file=sys.stderr)
        failure = SystemExit(1)
    raise failure


def _run(script: str, arguments: Sequence[str], intent: Intent, steps: DrySteps) -> None:
    loop = DryLoop(intent, steps)
    intent.mode.computes_data = True
    with Patches() as loop_patches, ExitStack() as cleanup:

        def follow_trainer(trainer: Any) -> None:
            from optracker.integrations.lightning.dry_hooks import follow

            loop_patches.close()
            follow(trainer, intent, steps)

        intent.on_fit = follow_trainer
        loop.install(loop_patches)
        cleanup.callback(steps.discard)
        with steps.ending():
            try:
                run_as_main(script, arguments)
            except SystemExit as leaving:
                if leaving.code and not steps.has_trace:
                    raise
            if loop.rhythm.is_between_steps:  # its last step was the traced one
                steps.end()
    if intent.trainer_overrides and loop.rhythm.step:
        raise OpTrackerError(
            f"{script} has no Lightning Trainer that could take trainer.KEY=VALUE. Use our own "
            "settings, such as optracker.gpus and optracker.total_steps."
        )
    if not steps.has_trace:
        raise OpTrackerError(
            f"{script} ended before a steady training step, so there is nothing to predict. A dry "
            "run needs it to update an optimizer twice, in its own process. Check its arguments."
        )


def _variables(intent: Intent) -> dict[str, str]:
    """What the script, and the programs that it starts, find in the environment."""
    variables = {
        "HYDRA_FULL_ERROR": "1",  # or Hydra would print our errors as faults
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "PYTHONDONTWRITEBYTECODE": "1",
        **dict.fromkeys(("TMPDIR", "JOBLIB_TEMP_FOLDER"), intent.sandbox.overlay.temporary),
    }
    if intent.settings.gpus is not None:
        values = "0", "0", str(intent.settings.gpus), str(intent.visible_gpus)
        variables.update(zip(_LAUNCHED, values, strict=True))
    return variables


@contextmanager
def _own_process_state(script: str, variables: Mapping[str, str]) -> Iterator[None]:
    """The script's process would end with it. Ours goes on, to write files where it started."""
    folder, modules = str(script_path(script).resolve().parent), dict(sys.modules)
    argv, path, environment = sys.argv, list(sys.path), dict(os.environ)
    streams = sys.stdout, sys.stderr
    os.environ.update(variables)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        sys.argv, sys.path[:], sys.modules["__main__"] = argv, path, modules["__main__"]
        sys.stdout, sys.stderr = streams
        os.environ.clear()
        os.environ.update(environment)
        for name in sys.modules.keys() - modules.keys():
            file = str(vars(sys.modules[name]).get("__file__")) if sys.modules[name] else ""
            if file.startswith(folder + os.sep) and is_own_code(file):
                del sys.modules[name]
