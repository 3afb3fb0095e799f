"""Launching the jobs of `dry-run -m` and `run -m`, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from optracker.errors import OpTrackerError
from optracker.errors.redaction import public_uri
from optracker.integrations import run_folder
from optracker.integrations.answer import RUNS_FOLDER
from optracker.integrations.hydra.configs import (
    compose_config,
    destination_of,
    plain,
    settings_of,
)
from optracker.integrations.hydra.sweep import JobResult, Sweep, announce, job_name, run_sweep
from optracker.integrations.mlflow.uploading import upload
from optracker.integrations.publishing import UPLOAD_LIMIT_S
from optracker.report.sweep import Job
from optracker.signals import STOP_SIGNALS, deferred

JOB_VARIABLE = "OPTRACKER_JOB"


def sweep(
    command: Sequence[str], overrides: Sequence[str], config_dir: str | None, script: Sequence[str]
) -> int:
    """The exit status: that of the worst job. `command` is its name and its flags."""
    flags = [] if config_dir is None else ["--config-dir", config_dir]
    new_folder = Path(RUNS_FOLDER, time.strftime("%Y%m%d-%H%M%S-sweep"))

    def launch(jobs: Sweep) -> Iterator[JobResult]:
        for override in jobs.unlisted:
            raise OpTrackerError(f'"{override}" has no list of values. Give some, as in a,b.')
        for number, job in enumerate(jobs.jobs):
            config = compose_config(job, config_dir)
            title = plain(config, "logger").get("run_name") or Path((script or command)[0]).name
            name = job_name(title, job, jobs.keys)
            folder = Path(settings_of(config).output_dir or new_folder, str(number)).expanduser()
            ours = [f"optracker.output_dir={_quoted(folder)}", f"logger.run_name={_quoted(name)}"]
            announce(name)
            start_ms = time.time() * 1000
            status = _run([*command, *flags, *job, *ours, *script])
            yield _result(config, name, folder, start_ms)._replace(status=status)

    return run_sweep(overrides, lambda job: settings_of(compose_config(job, config_dir)), launch)


def _result(config: DictConfig, name: str, folder: Path, start_ms: float) -> JobResult:
    """Read from the job's folder. The job has said what went wrong, if anything has."""
    result = JobResult(Job(name, {}, {}))
    with deferred([signal.SIGTERM]), suppress(OpTrackerError):
        manifest, files, _ = run_folder.read(folder)
        if manifest.time_ms >= start_ms:
            result = JobResult(Job(name, manifest.metrics, manifest.tags))
            uri, meant = destination_of(config, name).tracking_uri, manifest.destination
            if public_uri(uri) == meant.tracking_uri:  # The folder holds no password.
                manifest = replace(manifest, destination=replace(meant, tracking_uri=uri))
            run = upload(manifest, files, folder, UPLOAD_LIMIT_S)  # This finds the job's own run.
            result = result._replace(run=run)
    return result


def _run(arguments: list[str]) -> int:
    """A signal goes to the job first. It ends the sweep once the job has ended."""
    command = [sys.executable, "-m", "optracker.cli.job"]
    environment, arrived = os.environ | {JOB_VARIABLE: json.dumps(arguments)}, []
    with ExitStack() as handlers, subprocess.Popen(command, env=environment) as job:

        def pass_on(number: int, _: object) -> None:
            arrived.append(number)
            if number != signal.SIGINT or not _has_the_keyboard():
                job.send_signal(number)

        for number in STOP_SIGNALS:
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                handlers.callback(signal.signal, number, signal.signal(number, pass_on))
        status = job.wait()
    if arrived:
        sys.exit(128 + arrived[0])
    return status if status >= 0 else 128 - status


def _has_the_keyboard() -> bool:
    """Whether Ctrl-C comes from a terminal, which sends it to the job as well."""
    try:
        return sys.platform == "win32" or os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _quoted(value: object) -> str:
    return "'" + str(value).replace("'", r"\'") + "'"
