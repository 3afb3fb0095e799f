"""The answer for one run: its files, its figures and its summary, all held in memory."""

import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from optracker.analysis import Assessment, assess
from optracker.errors import forgiving
from optracker.errors.redaction import redact_override
from optracker.files import encoded, working_folder
from optracker.integrations import run_folder
from optracker.integrations.mlflow.manifest import RUNNING, Manifest
from optracker.integrations.mlflow.runs import Destination
from optracker.integrations.ownership import TRACE_FILE
from optracker.report import logged, markdown, terminal
from optracker.report.folder import FILES
from optracker.settings import Settings
from optracker.trace import Trace
from optracker.trace.file import packed

RUNS_FOLDER = "optracker_runs"


class Answer:
    """An answer can be pickled, so that another process can complete it.

    Attributes:
        files: The content of each file, by its usual name.
        names: The name that each file got in the folder, by its usual name.
        summary: Its items for the terminal, or None while there are no predictions.
        figures: The summary's main figures, which show whether it is worth printing again.
    """

    def __init__(
        self, settings: Settings, destination: Destination, overrides: Sequence[str], model: str
    ) -> None:
        self._settings, self._overrides = settings, list(map(redact_override, overrides))
        run_id = uuid.uuid4().hex
        own_name = f"{model}-{run_id[:6]}"
        name = " ".join([model, *self._overrides])[:200] if overrides else own_name
        destination = replace(destination, run_name=destination.run_name or name)
        self.manifest = Manifest(id=run_id, time_ms=0, destination=destination, status=RUNNING)
        self.files: dict[str, bytes] = {}
        self.names: dict[str, str] = {}
        self.summary: list[terminal.Item] | None = None
        self.figures: tuple[list[float], list[float]] = ([], [])
        if settings.output_dir is not None:
            self.folder = Path(settings.output_dir).expanduser().absolute()
        else:
            name = time.strftime("%Y%m%d-%H%M%S-") + re.sub(r"[^\w-]", "_", own_name)[-48:]
            self.folder = working_folder() / RUNS_FOLDER / name

    @property
    def is_complete(self) -> bool:
        return self.summary is not None and self.files.keys() >= FILES.keys()

    @property
    def shown_folder(self) -> Path | None:
        """The folder as a message names it, or None if nothing has been written there."""
        if not self.names:
            return None
        here = Path.cwd()
        return self.folder.relative_to(here) if self.folder.is_relative_to(here) else self.folder

    def start_over(self, trace: Trace) -> None:
        """Drops all that was worked out from an earlier trace."""
        self.files, self.summary = {}, None
        # The revision skips one, which a process that still works on the earlier trace may use.
        self._revise(2, metrics={}, tags={}, description="")
        with forgiving("The trace was not saved"):
            self.files[TRACE_FILE] = packed(trace)
        with forgiving("The settings are not logged"):
            params = logged.params(self._settings, trace, None, self._overrides)
            self.manifest = replace(self.manifest, params=params)

    def predict(self, trace: Trace, extra_metrics: Mapping[str, float]) -> Assessment | None:
        """Adds the predictions and the summary."""
        assessment = None
        with forgiving("There are no predictions"):
            assessment = assess(trace, self._settings)
            self._revise(
                1,
                params=logged.params(self._settings, trace, assessment, self._overrides),
                metrics={**logged.metrics(assessment), **extra_metrics},
                tags=logged.tags(assessment),
                description=markdown.description(assessment),
            )
        if assessment is not None:
            with forgiving("The summary was not printed"):
                self.figures = _figures(assessment)
                self.summary = terminal.items_of(assessment, self.shown_folder)
        return assessment

    def add_reports(self, assessment: Assessment) -> None:
        """Renders the files. The page's plan takes longer than the summary did."""
        with forgiving("The reports were not all written"):
            for name, render in FILES.items():
                self.files[name] = encoded(render(assessment))

    def write(self) -> None:
        self.names = run_folder.write(self.folder, self.manifest, self.files) or self.names

    def _revise(self, by: int, **changes: Any) -> None:
        revision, time_ms = self.manifest.revision + by, time.time_ns() // 10**6
        self.manifest = replace(self.manifest, revision=revision, time_ms=time_ms, **changes)


def _figures(assessment: Assessment) -> tuple[list[float], list[float]]:
    """Returns the steady figures, and then the times that include the loader's noise."""
    run, trace = assessment.headline, assessment.trace
    step = run.prediction
    steady = step.fed_step_ms, run.validation_ms, step.peak_memory_bytes, trace.facts.batches_seen
    verdict = step.out_of_memory_step, step.fits, step.fits is None
    return (
        [figure or 0 for figure in (*steady, *verdict, run.steps, len(trace.notes))],
        [step.run_time_ms, step.high_ms],
    )
