"""A live run and what comes of it: the early answer, and the last. No fault gets past here."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from optracker.analysis import Assessment
from optracker.errors import describe, warn
from optracker.integrations.publishing import Publisher
from optracker.loops.follower import LiveFollower
from optracker.loops.readings import Reading
from optracker.settings import Settings
from optracker.signals import deferred
from optracker.trace import Trace

_TIMED = ("plain_step_ms", "data_wait_ms", "loader_ms", "loader_slowest_ms")
_NOISE_SHARE, _NOISE_MS = 0.05, 0.05
_OUT_OF_MEMORY = (
    'it ran out of memory. "optracker dry-run SCRIPT" needs none, and says where the job fits.'
)


class LiveRun:
    """The trace of a loop that is followed, and the publishing of it.

    Attributes:
        follower: None before the loop is followed, and once it has stopped.
        problem: Why steps are missing, or None if there is nothing to say.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.follower: LiveFollower | None = None
        self.trace: Trace | None = None
        self.assessment: Assessment | None = None
        self.problem: str | None = None
        self._publisher: Publisher | None = None

    def note_reading(self, reading: Reading) -> None:
        """Called on the training thread, at a bounded rate."""

    def take_trace(self) -> None:
        """Build the trace of the steps so far."""
        if self.follower is not None:
            self.trace, self.assessment = self.follower.trace(), None

    @deferred()
    def stop(self, exception: BaseException | None = None) -> None:
        follower = self.follower
        if follower is None:
            if exception is not None and self.trace is None:
                self.problem = None  # training had not begun
            return
        try:
            trace = follower.finish()
            self.problem = follower.problem
            if trace is not None and (self.trace is None or _has_changed(self.trace, trace)):
                self.trace, self.assessment = trace, None
        except Exception as error:
            self.problem = f"it could not be built ({describe(error)})."
        self.follower = None
        if self.trace is None and isinstance(exception, torch.OutOfMemoryError | MemoryError):
            self.problem = _OUT_OF_MEMORY

    def publish(self, new_publisher: Callable[[], Publisher], status: str) -> None:
        """Begin the early answer while the loop runs. Once it has stopped, only save the trace."""
        if self.trace is not None:
            self._publisher = self._publisher or new_publisher()
            if self.follower is not None:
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
    """Whether the traces differ by more than the noise in what was timed."""

    def outline(trace: Trace) -> list[Any]:
        steps = [(step.index, step.weight) for step in trace.records + trace.validation]
        return [steps, trace.notes, replace(trace.facts, **untimed)]

    def is_noise(name: str) -> bool:
        a, b = (getattr(trace.facts, name) or 0.0 for trace in (old, new))
        return math.isclose(a, b, rel_tol=_NOISE_SHARE, abs_tol=_NOISE_MS)

    untimed: dict[str, Any] = dict.fromkeys(_TIMED)
    return outline(old) != outline(new) or not all(map(is_noise, _TIMED))
