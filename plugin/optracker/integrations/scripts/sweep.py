"""`-m` for `dry-run` and `run`. Each job has a process of its own, as a script expects."""

import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override

from optracker.errors import OpTrackerError
from optracker.errors.redaction import public_uri, redact, redact_override
from optracker.integrations import run_folder
from optracker.integrations.answer import RUNS_FOLDER
from optracker.integrations.hydra.configs import (
    completed,
    compose_config,
    destination_of,
    hydra_session,
    plain,
    settings_of,
)
from optracker.integrations.mlflow.runs import compare_address
from optracker.integrations.mlflow.uploading import upload
from optracker.integrations.publishing import UPLOAD_LIMIT_S
from optracker.report import terminal, text
from optracker.report.sweep import Job, sweep_table
from optracker.signals import STOP_SIGNALS, deferred

MOST_JOBS = 1000
JOB_VARIABLE = "OPTRACKER_JOB"


def sweep(
    command: Sequence[str], overrides: Sequence[str], config_dir: str | None, script: Sequence[str]
) -> int:
    """The exit status: that of the worst job. `command` is its name and its flags."""
    choices = _choices(overrides)
    jobs = list(itertools.islice(itertools.product(*choices), MOST_JOBS + 1))
    if len(jobs) > MOST_JOBS:
        raise OpTrackerError(f"This sweep has more than {MOST_JOBS:,} jobs. Give fewer values.")
    configs = [compose_config(job, config_dir) for job in jobs]
    chosen = [settings_of(config).output_dir for config in configs][0]  # noqa: RUF015 (checks all)
    base = Path(chosen or Path(RUNS_FOLDER, time.strftime("%Y%m%d-%H%M%S-sweep"))).expanduser()
    flags = [] if config_dir is None else ["--config-dir", config_dir]
    rows, runs, statuses = [], [], []
    for number, (job, config) in enumerate(zip(jobs, configs, strict=True)):
        swept = [o for o, values in zip(job, choices, strict=True) if len(values) > 1]
        title = plain(config, "logger").get("run_name") or (script and Path(script[0]).name)
        values = (redact_override(override).removeprefix("optracker.") for override in swept)
        name = " ".join([redact(str(title or command[0])), *values])
        folder = base / str(number)
        ours = [f"optracker.output_dir={_quoted(folder)}", f"logger.run_name={_quoted(name)}"]
        terminal.show(f"\noptracker: starting {text.plain(name)}")
        sys.stdout.flush()
        start_ms = time.time() * 1000
        statuses.append(_run([*command, *flags, *job, *ours, *script]))
        rows.append(Job(name, {}, {}))
        # The job has said what went wrong, if anything has.
        with deferred([signal.SIGTERM]), suppress(OpTrackerError):
            manifest, files, _ = run_folder.read(folder)
            if manifest.time_ms >= start_ms:
                rows[-1] = Job(name, manifest.metrics, manifest.tags)
                uri, meant = destination_of(config, name).tracking_uri, manifest.destination
                if public_uri(uri) == meant.tracking_uri:  # The folder holds no password.
                    manifest = replace(manifest, destination=replace(meant, tracking_uri=uri))
                runs.append(upload(manifest, files, folder, UPLOAD_LIMIT_S))  # it finds the run
    terminal.show(f"\n{sweep_table(rows, compare_address(runs))}")
    return max(statuses)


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


def _choices(overrides: Sequence[str]) -> list[list[str]]:
    with hydra_session():
        hydra = GlobalHydra.instance().hydra
        assert hydra is not None
        typed = [completed([override], None)[-1] for override in overrides]
        parsed = OverridesParser.create(hydra.config_loader).parse_overrides(typed)
        return [_values(override) for override in parsed]


def _values(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.input_line or ""]
    if not override.is_discrete_sweep():
        raise OpTrackerError(
            f'"{override.input_line}" has no list of values. Give some, as in a,b.'
        )
    values = itertools.islice(override.sweep_string_iterator(), MOST_JOBS + 1)
    return [f"{override.key_or_group}={value}" for value in values]


def _quoted(value: object) -> str:
    return "'" + str(value).replace("'", r"\'") + "'"
