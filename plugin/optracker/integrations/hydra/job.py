"""One job of `optracker train`."""

import json
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from optracker.analysis import assess
from optracker.errors import OpTrackerError, forgiving, warn
from optracker.integrations.hydra.configs import PARENTS_OVERRIDES, destination_of, plain
from optracker.integrations.hydra.logger import impatient_logger
from optracker.integrations.hydra.sweep import JobResult, job_name
from optracker.integrations.hydra.workload import Workload
from optracker.integrations.lightning.callback import OpTrackerCallback
from optracker.integrations.lightning.packages import installed_packages, package_of
from optracker.integrations.mlflow.runs import Destination, LoggedRun, open_run
from optracker.report import logged
from optracker.report.sweep import Job
from optracker.settings import Settings

_OPEN_LIMIT_S = 4.0  # for a call. With the upload's limit, a dead server costs a job under 15 s


class _JobCallback(OpTrackerCallback):
    """Knows where the job's run belongs, also when that run could not be opened."""

    destination: Destination

    def _destination(self, trainer: Any) -> Destination:
        return self.destination


def name_of(config: DictConfig, swept_keys: Collection[str]) -> str:
    """The model's name, or the chosen one, and the values that differ from job to job."""
    hydra = HydraConfig.get()
    model = hydra.runtime.choices.get("model", "own")
    if model == "own":
        model = str(config.model.get("_target_", model)).rpartition(".")[2]
    chosen = plain(config, "logger").get("run_name")
    keys = {*swept_keys, *(key.lstrip("+") for key in hydra.sweeper.get("params") or ())}
    keys -= {"logger.run_name"} if chosen else {"model", "model._target_"}
    return job_name(chosen or model, hydra.overrides.task, keys)


def run_job(config: DictConfig, name: str) -> JobResult:
    with _own_process_state():
        workload = Workload(config)
        installed_packages()[0].seed_everything(_seed(config), verbose=False)
        module = workload.make_module()
        data, trainer = workload.make_data(module), workload.make_trainer(module)
        settings = _job_settings(workload, trainer)
        callback = _JobCallback(**{key: getattr(settings, key) for key in Settings.names()})
        trainer.callbacks.insert(0, callback)
        callback.destination, run = _attach_logger(package_of(module), trainer, config, name)
        trainer.fit(module, data)
    metrics, tags = {}, {}
    if (trace := callback.trace) is not None and HydraConfig.get().mode == RunMode.MULTIRUN:
        with forgiving(f"The job {name} has no row in the table"):
            assessment = assess(trace, settings.with_overrides())
            metrics, tags = logged.metrics(assessment), logged.tags(assessment)
    return JobResult(Job(name, metrics, tags), run)


def _seed(config: DictConfig) -> int:
    if type(config.seed) is not int or not 0 <= config.seed < 2**32:
        raise OpTrackerError(f"seed: expected a whole number from 0 up, not {config.seed!r}.")
    return config.seed


def _job_settings(workload: Workload, trainer: Any) -> Settings:
    settings, hydra = workload.settings, HydraConfig.get()
    if settings.output_dir is not None and hydra.mode == RunMode.MULTIRUN:
        settings = replace(settings, output_dir=str(Path(settings.output_dir, str(hydra.job.num))))
    asked_for_fp16 = str(workload.trainer.get("precision")) in ("16", "16-mixed")
    if asked_for_fp16 and trainer.precision != "16-mixed":  # on a CPU, Lightning runs it as bf16
        settings = replace(settings, precision=settings.precision or "16-mixed")
    settings.with_overrides()  # a wrong one is refused before a run is opened for it
    return settings


def _attach_logger(
    package: ModuleType, trainer: Any, config: DictConfig, name: str
) -> tuple[Destination, LoggedRun | None]:
    """Open the run ourselves: Lightning's logger races on a new store and hangs on a dead one."""
    destination = destination_of(config, name)
    run = None
    if trainer.is_global_zero:
        try:
            run = open_run(destination, _OPEN_LIMIT_S)
        except OpTrackerError as error:
            warn(f"{error}. Training goes on, and its loss is not logged.")
    if run is None:
        stand_in = import_module(f"{package.__name__}.loggers.logger").DummyLogger()
        trainer.loggers = [*trainer.loggers, stand_in]
        return destination, None
    logger = impatient_logger(package, run, _OPEN_LIMIT_S)
    sections = {key: plain(config, key) for key in ("model", "data", "trainer")}
    logger.log_hyperparams({"config": {"seed": config.seed, **sections}})
    trainer.loggers = [*trainer.loggers, logger]
    return replace(destination, run_id=run.run_id), run


@contextmanager
def _own_process_state() -> Iterator[None]:
    """DDP's children rerun the command line: show them this job alone, and leave none of it."""
    overrides = HydraConfig.get().overrides
    search_path = [o for o in overrides.hydra if o.startswith("hydra.searchpath=")]
    argv, environment = sys.argv, dict(os.environ)
    sys.argv = [argv[0], "train"]
    os.environ[PARENTS_OVERRIDES] = json.dumps([*overrides.task, *search_path])
    try:
        yield
        launched_here = "LOCAL_RANK" not in environment
        if (
            launched_here
            and torch.distributed.is_available()
            and torch.distributed.is_initialized()
        ):
            torch.distributed.destroy_process_group()
    finally:
        sys.argv = argv
        for variable in os.environ.keys() - environment.keys():
            del os.environ[variable]
        os.environ.update(environment)
