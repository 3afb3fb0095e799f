"""`optracker train`: one job or a sweep, through Hydra's own launchers."""

import itertools
import json
import os
import sys
import traceback
from collections.abc import Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from omegaconf import DictConfig

from optracker.errors import OpTrackerError
from optracker.errors.redaction import redact
from optracker.integrations.hydra.configs import (
    CONFIG_NAME,
    PARENTS_OVERRIDES,
    completed,
    composed,
    hydra_session,
    settings_of,
)
from optracker.integrations.hydra.saved_configs import redact_saved_configs
from optracker.integrations.mlflow import store as mlflow_store
from optracker.integrations.mlflow.runs import compare_address
from optracker.prediction import check_options
from optracker.report import terminal, text
from optracker.report.sweep import Job, sweep_table

if TYPE_CHECKING:
    from optracker.integrations.hydra.job import JobResult


def train(overrides: Sequence[str], config_dir: str | None, multirun: bool) -> int:
    """The exit status: that of the worst job."""
    inherited = json.loads(os.environ.pop(PARENTS_OVERRIDES, "[]"))
    overrides = completed([*inherited, *overrides], config_dir)
    multirun = multirun or "hydra.mode=MULTIRUN" in overrides
    # Not @hydra.main: it reads sys.argv itself, exits by itself and fails on Python 3.14.
    with hydra_session():
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        if not multirun:
            _check(overrides)
            hydra.run(CONFIG_NAME, _single_job, overrides)
            return 0
        parsed = OverridesParser.create(hydra.config_loader).parse_overrides(overrides)
        for job in itertools.product(*map(_values_to_check, parsed)):
            _check([override for override in job if override])
        swept_keys = [override.key_or_group for override in parsed if override.is_sweep_override()]
        task = partial(_sweep_job, swept_keys)
        batches = hydra.multirun(CONFIG_NAME, task, [*overrides, "hydra.mode=MULTIRUN"])
    results = [job.return_value for batch in batches or () for job in batch]
    _print_table(results)
    return max((result.status for result in results), default=0)


def _values_to_check(override: Override) -> list[str]:
    """Every value of one of our settings, and one of anything else."""
    if not override.is_sweep_override():
        return [override.input_line or ""]
    if not override.is_discrete_sweep() or override.value_type == ValueType.GLOB_CHOICE_SWEEP:
        return [""]
    choices = [f"{override.get_key_element()}={v}" for v in override.sweep_string_iterator()]
    return choices if override.key_or_group.startswith("optracker") else choices[:1]


def _check(overrides: list[str]) -> None:
    """Refuse a wrong setting at once: before torch is imported, and before a sweep's first job."""
    config = composed(overrides)
    if config.largest_batch:
        raise OpTrackerError('largest_batch comes from dry runs: use "optracker dry-run".')
    settings = settings_of(config).with_overrides()
    if settings.enabled:
        check_options(settings.main_device(), **settings.what_ifs)


def _single_job(config: DictConfig) -> "JobResult":
    redact_saved_configs()
    from optracker.integrations.hydra.job import job_name, run_job

    return run_job(config, job_name(config, ()))


def _sweep_job(swept_keys: Collection[str], config: DictConfig) -> "JobResult":
    """A job that fails leaves the others, and the table, alone."""
    redact_saved_configs()
    from optracker.integrations.hydra.job import JobResult, job_name, run_job

    name = job_name(config, swept_keys)
    terminal.show(f"\noptracker: starting {text.plain(name)}")
    try:
        return run_job(config, name)
    except OpTrackerError as error:
        print(f"optracker: {name}: {error}", file=sys.stderr)
        return JobResult(Job(name, {}, {}), status=2)
    except Exception:
        print(redact(traceback.format_exc()), end="", file=sys.stderr)
        return JobResult(Job(name, {}, {}), status=1)


def _print_table(results: Sequence["JobResult"]) -> None:
    runs = [result.run for result in results if result.run is not None]
    address = compare_address(runs)
    hint = mlflow_store.viewing_hint(runs[0].tracking_uri) if address else ""
    terminal.show(f"\n{sweep_table([result.job for result in results], address)}{hint}")
