"""`optracker train`: one job or a sweep, through Hydra's own launchers."""

import json
import os
import sys
import traceback
from collections.abc import Collection, Sequence
from functools import partial

from omegaconf import DictConfig

from optracker.errors import OpTrackerError
from optracker.errors.redaction import redact
from optracker.integrations.hydra.configs import (
    CONFIG_NAME,
    PARENTS_OVERRIDES,
    completed,
    compose_config,
    hydra_session,
    settings_of,
)
from optracker.integrations.hydra.saved_configs import redact_saved_configs
from optracker.integrations.hydra.sweep import JobResult, Sweep, announce, run_sweep
from optracker.prediction import check_options
from optracker.report.sweep import Job


def train(overrides: Sequence[str], config_dir: str | None, multirun: bool) -> int:
    """The exit status: that of the worst job."""
    overrides = [*json.loads(os.environ.pop(PARENTS_OVERRIDES, "[]")), *overrides]
    if multirun or "hydra.mode=MULTIRUN" in overrides:
        check = partial(_check, config_dir=config_dir)
        return run_sweep(overrides, check, partial(_launch, completed(overrides, config_dir)))
    _check(overrides, config_dir)
    # Not @hydra.main: it reads sys.argv itself, exits by itself and fails on Python 3.14.
    with hydra_session() as hydra:
        hydra.run(CONFIG_NAME, _single_job, completed(overrides, config_dir))
    return 0


def _launch(overrides: list[str], sweep: Sweep) -> list[JobResult]:
    with hydra_session() as hydra:
        task = partial(_sweep_job, sweep.keys)
        batches = hydra.multirun(CONFIG_NAME, task, [*overrides, "hydra.mode=MULTIRUN"])
    return [job.return_value for batch in batches or () for job in batch]


def _check(overrides: Sequence[str], config_dir: str | None) -> None:
    """Refuse a wrong setting at once, before torch is imported."""
    config = compose_config(overrides, config_dir)
    if config.largest_batch:
        raise OpTrackerError('largest_batch comes from dry runs: use "optracker dry-run".')
    settings = settings_of(config).with_overrides()
    if settings.enabled:
        check_options(settings.main_device(), **settings.what_ifs)


def _single_job(config: DictConfig) -> JobResult:
    redact_saved_configs()
    from optracker.integrations.hydra.job import name_of, run_job

    return run_job(config, name_of(config, ()))


def _sweep_job(swept_keys: Collection[str], config: DictConfig) -> JobResult:
    """A job that fails leaves the others, and the table, alone."""
    redact_saved_configs()
    from optracker.integrations.hydra.job import name_of, run_job

    name = name_of(config, swept_keys)
    announce(name)
    try:
        return run_job(config, name)
    except OpTrackerError as error:
        print(f"optracker: {name}: {error}", file=sys.stderr)
        return JobResult(Job(name, {}, {}), status=2)
    except Exception:
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        return JobResult(Job(name, {}, {}), status=1)
