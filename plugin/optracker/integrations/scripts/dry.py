"""A dry run of a script, or of the configs."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from optracker.dryrun.callers import is_own_code
from optracker.dryrun.failures import doubt
from optracker.dryrun.follower import DryFollower
from optracker.dryrun.guard import remarks
from optracker.dryrun.lightning_source import follow
from optracker.dryrun.patches import Patches
from optracker.dryrun.runner import pretending, run_dry
from optracker.dryrun.state import DryState
from optracker.dryrun.torch_source import DryTorchSource
from optracker.dryrun.transformers_source import follow_evaluation
from optracker.errors import OpTrackerError
from optracker.integrations.scripts.launch import print_traceback, run_as_main, script_path
from optracker.integrations.scripts.progress import progress
from optracker.jobs import JobSpec
from optracker.prediction import check_options
from optracker.settings import Settings
from optracker.trace import Trace

if TYPE_CHECKING:  # Only the two constructors need Hydra, which the GPU check does without.
    from optracker.integrations.scripts.options import ScriptOptions

GROUPS = ("optracker", "trainer", "logger")

_LAUNCHED = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class DryJob(NamedTuple):
    """A script of the user's, or the one that the configs describe.

    Attributes:
        name: How messages name it.
        run_name: The name of its MLflow run, unless the `logger` group gives one.
        folder: Where its own modules are.
        settings: Gives ours, from those of an OpTrackerCallback that the job has.
        script: Its path, as the user typed it.
        config: The sections that the job is built from, if the configs describe it.
    """

    name: str
    run_name: str
    folder: Path
    main: Callable[[], None]
    options: "ScriptOptions"
    settings: Callable[..., Settings]
    stage: str = "train"
    wants_largest_batch: bool = False
    script: str | None = None
    config: Mapping[str, Any] = {}

    @classmethod
    def of_script(
        cls, command: Sequence[str], overrides: Sequence[str], config_dir: str | None
    ) -> "DryJob":
        from optracker.integrations.scripts.options import read_options

        script, *arguments = command
        options, path = read_options(overrides, config_dir, GROUPS), script_path(script)
        main = partial(run_as_main, script, arguments)
        folder = path.resolve().parent
        return cls(path.name, path.name, folder, main, options, options.settings, script=script)

    @classmethod
    def of_configs(
        cls, overrides: Sequence[str], config_dir: str | None, stage: str = "train"
    ) -> "DryJob":
        from optracker.integrations.hydra.configs import compose_config, logger_of
        from optracker.integrations.hydra.script import run_configured
        from optracker.integrations.hydra.workload import Workload
        from optracker.integrations.scripts.options import ScriptOptions

        config = compose_config(overrides, config_dir)
        if not isinstance(largest := config.largest_batch, bool):
            raise OpTrackerError(f"largest_batch: expected true or false, not {largest!r}.")
        workload = Workload(config)
        return cls(
            "the configs",
            workload.name,
            Path.cwd(),
            partial(run_configured, workload, stage),
            ScriptOptions("", logger_of(config), {}),
            lambda *_: workload.settings.with_overrides(),
            stage,
            largest,
            config={"model": workload.model, "data": workload.data, "trainer": workload.trainer},
        )

    def trace(self) -> tuple[Trace, Settings]:
        """The trace, and our settings for it.

        Raises:
            SystemExit: If the job exits with an error, or fails. Its traceback is printed.
        """
        settings = self.settings()
        check_options(settings.main_device(), **settings.what_ifs)
        coded: list[Settings | None] = []

        def work(dry: DryState) -> Trace:
            dry.trainer_overrides, dry.stage = self.options.trainer, self.stage
            dry.owns_process = True
            dry.spec |= JobSpec(names={"script": self.script} if self.script else {})
            with _own_process_state(self.folder, _variables(dry)):
                trace = _trace(self, dry, DryFollower(dry, settings.listing, report))
            coded.append(dry.coded_settings)
            return trace

        with progress(f"running {self.name}") as report:
            trace = run_dry(work, settings)
        settings = self.settings(*coded)
        return replace(trace, listing=settings.listing), settings


def _trace(job: DryJob, dry: DryState, follower: DryFollower) -> Trace:
    """An error leaves without its traceback, which would keep the script's objects alive."""
    failure: BaseException
    try:
        with pretending(dry):
            _run(job, dry, follower)
            return follower.trace()
    except OpTrackerError as error:
        failure = OpTrackerError(*error.args)
    except SystemExit as leaving:
        failure = SystemExit(leaving.code)
    except Exception as error:
        print_traceback(error)
        hints = remarks.failed_programs(dry.sandbox.failed_programs)
        if isinstance(error, KeyError) and str(error).strip("'") in _LAUNCHED:
            hints.append("To start it as torchrun would, set optracker.gpus.")
        if isinstance(error, ModuleNotFoundError):
            hints.append("Install what the script imports, also in the code that needs a GPU.")
        if not hints and dry.mode.calls:
            hints.append(doubt(dry.mode.assumptions.latest))
        for hint in hints:
            print(f"optracker: {hint}", file=sys.stderr)
        failure = SystemExit(1)
    raise failure


def _run(job: DryJob, dry: DryState, follower: DryFollower) -> None:
    loop = DryTorchSource(dry, follower)
    dry.mode.computes_data = True
    with Patches() as loop_patches, ExitStack() as cleanup:

        def follow_trainer(trainer: Any) -> None:
            loop_patches.close()
            follow(trainer, dry, follower)

        dry.on_fit = follow_trainer
        loop.install(loop_patches)
        cleanup.callback(follower.discard)
        with follower.ending():
            try:
                job.main()
            except SystemExit as leaving:
                if leaving.code and not follower.has_trace:
                    raise
            loop.end()
        dry.notes += loop.notes()
        loop_patches.close()
        if dry.evaluation is not None and follower.has_trace:
            follow_evaluation(dry.evaluation, dry, follower)
    if dry.trainer_overrides and loop.detector.step:
        raise OpTrackerError(
            f"{job.name} has no Lightning Trainer that could take trainer.KEY=VALUE. Use our own "
            "settings, such as optracker.gpus and optracker.total_steps."
        )
    if not follower.has_trace:
        raise OpTrackerError(
            f"{job.name} ended before a steady training step, so there is nothing to predict. "
            "A dry run needs two updates of a module's weights, in its own process. "
            "Check its arguments."
        )


def _variables(dry: DryState) -> dict[str, str]:
    """What the script, and the programs that it starts, find in the environment."""
    variables = {
        "HYDRA_FULL_ERROR": "1",  # or Hydra would print our errors as faults
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "PYTHONDONTWRITEBYTECODE": "1",
        **dict.fromkeys(("TMPDIR", "JOBLIB_TEMP_FOLDER"), dry.sandbox.overlay.temporary),
    }
    if dry.settings.gpus is not None:
        values = "0", "0", str(dry.settings.gpus), str(dry.visible_gpus)
        variables.update(zip(_LAUNCHED, values, strict=True))
    return variables


@contextmanager
def _own_process_state(folder: Path, variables: Mapping[str, str]) -> Iterator[None]:
    """The script's process would end with it. Ours goes on, to write files where it started."""
    modules = dict(sys.modules)
    argv, path, environment = sys.argv, list(sys.path), dict(os.environ)
    streams = sys.stdout, sys.stderr
    os.environ.update(variables)
    try:
        with warnings.catch_warnings():
            yield
    finally:
        sys.argv, sys.path[:], script = argv, path, sys.modules["__main__"]
        # Importing `multiprocess` gives the script a second name.
        names = [name for name, module in sys.modules.copy().items() if module is script]
        sys.modules.update(dict.fromkeys(names, modules["__main__"]))
        sys.stdout, sys.stderr = streams
        os.environ.clear()
        os.environ.update(environment)
        for name in sys.modules.keys() - modules.keys():
            file = str(vars(sys.modules[name]).get("__file__")) if sys.modules[name] else ""
            if file.startswith(f"{folder}{os.sep}") and is_own_code(file):
                del sys.modules[name]
