"""One `fit` and what comes of it: the early answer, and the last. No fault gets past here."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from optracker.analysis import Assessment
from optracker.capture.observers import Observer
from optracker.errors import describe, warn
from optracker.integrations.lightning.fit_tracker import FitTracker
from optracker.integrations.publishing import Publisher
from optracker.integrations.signals import deferred
from optracker.settings import Settings
from optracker.trace import Trace

_TIMED = ("plain_step_ms", "data_wait_ms", "loader_ms", "loader_slowest_ms")
_NOISE_SHARE, _NOISE_MS = 0.05, 0.05
_OUT_OF_MEMORY = (
    'it ran out of memory. "optracker dry-run SCRIPT" needs none, and says where the job fits.'
)


class Fit:
    """
    Attributes:
        problem: Why steps are missing, or None if there is nothing to say.
    """

    def __init__(self, settings: Settings, overrides: str = "", trace: Trace | None = None) -> None:
        self.settings, self.overrides, self.trace = settings, overrides, trace
        self.tracker: FitTracker | None = None
        self.assessment: Assessment | None = None
        self.problem: str | None = "the fit ran no training step."
        self.is_open = False
        self.started_s = time.monotonic()
        self._publisher: Publisher | None = None
        self._loader_started_s = time.perf_counter()
        self._has_started = False

    def note_loader(self, trainer: Any) -> None:
        """Its workers start when it is set up, which can be at any of several points."""
        if trainer.train_dataloader is None:
            self._loader_started_s = time.perf_counter()

    def start(
        self, trainer: Any, observers: Sequence[Observer], on_answer: Callable[[], None]
    ) -> None:
        if self.is_open and not self._has_started:
            self._has_started = True
            try:
                self.tracker = FitTracker(trainer, self.settings, observers, on_answer)
            except Exception as error:
                self.problem = f"tracking could not start ({describe(error)})."

    def start_training(self) -> None:
        if self.tracker is not None:
            self.tracker.tell(self.tracker.start_training, self._loader_started_s)

    def take_trace(self) -> None:
        """Of the steps so far."""
        if self.tracker is not None:
            self.trace, self.assessment = self.tracker.trace(), None

    @deferred()
    def stop(self, exception: BaseException | None = None) -> None:
        tracker = self.tracker
        if tracker is None:
            if exception is not None and self.trace is None:
                self.problem = None  # training had not begun
            return
        try:
            trace = tracker.finish()
            self.problem = tracker.problem
            if trace is not None and (self.trace is None or _has_changed(self.trace, trace)):
                self.trace, self.assessment = trace, None
        except Exception as error:
            self.problem = f"it could not be built ({describe(error)})."
        self.tracker = None
        if self.trace is None and isinstance(exception, torch.OutOfMemoryError | MemoryError):
            self.problem = _OUT_OF_MEMORY

    def publish(self, new_publisher: Callable[[], Publisher], status: str) -> None:
        """Begins the early answer while the fit runs. Once it has stopped, only saves the trace."""
        if self.trace is not None:
            self._publisher = self._publisher or new_publisher()
            if self.tracker is not None:
                self._publisher.begin(self.trace)
            else:
                self._publisher.save(self.trace, status)

    def finish(self, status: str) -> None:
        if self.trace is not None and self._publisher is not None:
            self.assessment = self._publisher.finish(self.trace, status).assessment
        self._publisher = None  # it holds the Trainer

    def warn_of_problem(self) -> None:
        if self.problem is not None:
            outcome = "There is no trace" if self.trace is None else "Some steps are missing"
            warn(f"{outcome}: {self.problem}")
            self.problem = None


def _has_changed(old: Trace, new: Trace) -> bool:
    """By more than the noise in what was timed."""

    def outline(trace: Trace) -> list[Any]:
        steps = [(step.index, step.weight) for step in trace.records + trace.validation]
        return [steps, trace.notes, replace(trace.facts, **untimed)]

    def is_noise(name: str) -> bool:
        a, b = (getattr(trace.facts, name) or 0.0 for trace in (old, new))
        return math.isclose(a, b, rel_tol=_NOISE_SHARE, abs_tol=_NOISE_MS)

    untimed: dict[str, Any] = dict.fromkeys(_TIMED)
    return outline(old) != outline(new) or not all(map(is_noise, _TIMED))
