"""What happens to a trace: it is saved, predicted, reported and logged. Faults are warnings."""

import copy
import math
import random
import shlex
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from optracker.analysis import Assessment
from optracker.errors import OpTrackerError, forgiving, warn
from optracker.errors.redaction import public_uri
from optracker.integrations.answer import Answer
from optracker.integrations.early_answer import EarlyAnswer, News
from optracker.integrations.folders import hydra_overrides
from optracker.integrations.mlflow import curve_file
from optracker.integrations.mlflow import store as mlflow_store
from optracker.integrations.mlflow.manifest import KILLED, RUNNING
from optracker.integrations.mlflow.runs import Destination, LoggedRun
from optracker.integrations.mlflow.uploading import upload
from optracker.integrations.news import NOISE_MS, has_news, spread_ms
from optracker.integrations.ownership import TRACE_FILE, renaming_notes
from optracker.report import terminal, text
from optracker.settings import Settings
from optracker.signals import STOP_SIGNALS, deferred
from optracker.trace import RunFacts, Trace

__all__ = ["UPLOAD_LIMIT_S", "Published", "Publisher", "deferred_for_end", "forgiving"]

UPLOAD_LIMIT_S = 9.0

_WORTH_REPEATING = 0.03

_Shown = tuple[list[float], list[float], RunFacts]
"""The figures of a summary, and the facts of its trace."""


@dataclass
class Published:
    """What came of a trace. A part is None if it failed, or if another process worked it out."""

    assessment: Assessment | None = None
    folder: Path | None = None
    run: LoggedRun | None = None


def deferred_for_end(status: str) -> AbstractContextManager[None]:
    """SIGTERM waits for a run's end. So does Ctrl-C, if the run has been told to stop already."""
    return deferred(STOP_SIGNALS if status == KILLED else [signal.SIGTERM])


class Publisher:
    """Publishes one run: with `begin` for each answer during training, and then with `finish`.

    Args:
        overrides: The Hydra job's overrides. By default, those of this process's job.
    """

    def __init__(
        self,
        settings: Settings,
        destination: Destination | None = None,
        show: Callable[[str], None] = terminal.show,
        overrides: Sequence[str] | None = None,
    ) -> None:
        self.published = Published()
        overrides = hydra_overrides() if overrides is None else overrides
        self._new_answer = partial(
            Answer, settings, destination or Destination.default(), overrides
        )
        self._show = show
        self._trace: Trace | None = None
        self._answer: Answer | None = None
        self._early: EarlyAnswer | None = None
        self._swapping = threading.Lock()  # The early answer comes on another thread.
        self._shown: _Shown | None = None
        self._has_failed = False
        self._summary: list[terminal.Item] = []
        self._said: set[str] = set()

    @property
    def curves_path(self) -> Path | None:
        """Where the run's curves belong, once it has a folder."""
        folder, answer = self.published.folder, self._answer
        return curve_file.path_in(folder, answer.manifest.id) if folder and answer else None

    def begin(self, trace: Trace) -> None:
        """Saves the trace, and leaves the rest to another process."""
        if trace is self._trace:
            return
        with deferred():
            answer = self.save(trace, RUNNING)
            if self.published.folder is not None:
                with forgiving("There is no answer before the end"):
                    self._early = self._early or EarlyAnswer(UPLOAD_LIMIT_S, self._hear)
                    self._early.start(answer)

    def save(self, trace: Trace, status: str) -> Answer:
        """Writes the trace to the run's folder, unless this very trace is there already."""
        with deferred(), self._swapping:
            if self._early is not None:
                self._early.cancel()
            answer = self._answer or self._new_answer(trace.facts.model or "model")
            if trace is not self._trace:
                answer.manifest = replace(answer.manifest, status=status)
                answer.start_over(trace)
                self._answer, self._trace, self.published.assessment = answer, trace, None
                self._write(answer)
            return answer

    def finish(
        self, trace: Trace, status: str, extra_metrics: Mapping[str, float] | None = None
    ) -> Published:
        """Ctrl-C can interrupt this once the trace is saved. It may then be called again.

        SIGTERM waits only for the writing and the upload. A live run defers it for longer itself.
        """
        answer = self.save(trace, status)
        limit_s = UPLOAD_LIMIT_S - self._wait_for_early_answer(answer)
        answer = self._answer or answer
        answer.manifest = replace(answer.manifest, status=status)
        if not answer.is_complete:
            self.published.assessment = answer.predict(trace, extra_metrics or {})
            if self.published.assessment is not None:
                self._summarise(answer, trace)
                answer.add_reports(self.published.assessment)
        with deferred_for_end(status):
            with deferred():
                self._write(answer)
            self._summarise(answer, trace)
            with forgiving("Nothing was logged to MLflow"):
                self._log(answer, max(limit_s, UPLOAD_LIMIT_S / 3))
        return self.published

    def _write(self, answer: Answer) -> None:
        if TRACE_FILE not in answer.files:
            return
        try:
            answer.write()
        except (OSError, ValueError, NotImplementedError) as error:
            reason = getattr(error, "strerror", None) or error
            problem = f'Cannot write "{answer.folder}": {reason}.'
            if not _moved_to_temporary_folder(answer):
                self._once(warn, problem)
                return
            warn(f"{problem} The files are in {answer.folder} instead.")
        self.published.folder = answer.folder

    def _hear(self, news: News) -> None:
        with forgiving("The early answer was not printed"):
            if isinstance(news, str):
                if not self._has_failed:
                    self._show(f"optracker: {text.plain(news)}. It is tried again later.")
                self._has_failed = True
            elif isinstance(news, LoggedRun):
                self._show_run(news)
            elif news.is_complete:
                with self._swapping:
                    if (trace := self._trace) is None or not self._is_still_wanted(news):
                        return
                    self._answer = copy.copy(news)  # The next trace will start it over.
                self._summarise(news, trace)

    def _is_still_wanted(self, early: Answer) -> bool:
        return self._answer is not None and early.manifest.revision > self._answer.manifest.revision

    def _wait_for_early_answer(self, answer: Answer) -> float:
        """Returns the seconds that it took."""
        start_s = time.monotonic()
        if self._early is not None:
            uri = answer.manifest.destination.tracking_uri
            self._early.wait(mlflow_store.limit_for(uri, UPLOAD_LIMIT_S * 2 / 3))
            self._early = None
        return time.monotonic() - start_s

    def _log(self, answer: Answer, limit_s: float) -> None:
        if self.published.folder is None:
            return
        user_state = random.getstate()  # MLflow's retries draw from it
        try:
            self._show_run(upload(answer.manifest, answer.files, answer.folder, limit_s))
        except OpTrackerError as error:
            uri = answer.manifest.destination.tracking_uri
            first = (
                "" if public_uri(uri) == uri else "set MLFLOW_TRACKING_URI to the whole URI and "
            )
            command = f"optracker upload {shlex.quote(str(answer.folder))}"
            warn(f"{error}. The files are on disk. To log them later, {first}run: {command}")
        finally:
            random.setstate(user_state)

    def _summarise(self, answer: Answer, trace: Trace) -> None:
        with forgiving("The summary was not printed"):
            shown = *answer.figures, trace.facts
            place = text.plain(str(answer.shown_folder))
            if answer.summary is None:
                if self.published.folder is not None:
                    self._show(f"optracker: the trace is in {place}")
            elif self._shown is None or _differ(self._shown, shown):
                news = terminal.joined(answer.summary)
                if self._shown is not None:
                    news = terminal.update(self._summary, answer.summary)
                self._shown, self._summary = shown, answer.summary
                if news:
                    self._show(f"\n{news}")
            for note in renaming_notes(answer.names, place):
                self._once(self._show, note)

    def _show_run(self, run: LoggedRun) -> None:
        self.published.run = run
        hint = mlflow_store.viewing_hint(run.tracking_uri)
        for line in (*run.renaming_notes, f"MLflow: {text.plain(run.report_address)}{hint}"):
            self._once(self._show, line)

    def _once(self, say: Callable[[str], None], message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            say(message)


def _moved_to_temporary_folder(answer: Answer) -> bool:
    meant = answer.folder
    try:
        answer.folder = Path(tempfile.mkdtemp(prefix="optracker-"))
        answer.write()
    except OSError:
        if answer.folder != meant:
            shutil.rmtree(answer.folder, ignore_errors=True)
        answer.folder = meant
    return answer.folder != meant


def _differ(old: _Shown, new: _Shown) -> bool:
    """Whether a reader of the old summary would want the new one."""
    is_close = partial(math.isclose, rel_tol=_WORTH_REPEATING)
    noise_ms = NOISE_MS + max(spread_ms(old[2]), spread_ms(new[2]))
    return has_news(old[2], new[2]) or not (
        all(map(is_close, old[0], new[0]))
        and all(map(partial(is_close, abs_tol=noise_ms), old[1], new[1]))
    )
