"""The memory of a live run, beyond what one tracked step shows."""

import math
from collections import deque
from dataclasses import replace
from itertools import pairwise
from typing import Any

from optracker.capture.backend import Backend
from optracker.capture.session import Session
from optracker.jobs.lightning import batches_per_step
from optracker.trace import Trace
from optracker.trace.growth import Growth

_FIRST_READING = 8  # steps. The optimizer's state and the libraries' workspaces exist by then.
_READINGS = 4
_NOTABLE_BYTES = 2**16  # in each step


class MemoryWatch:
    """Tells the watchlist the step's number, and reads the allocator when that has doubled."""

    def __init__(self, session: Session, backend: Backend) -> None:
        self._session, self._backend = session, backend
        self._watchlist = session.growth.training
        self._readings = deque[tuple[int, int]](maxlen=_READINGS)
        self._next_reading = _FIRST_READING

    def step_ended(self, step: int, was_tracked: bool) -> None:
        """Called after every step, so it must cost next to nothing."""
        self._watchlist.now = step + 1
        if step >= self._next_reading:
            self._next_reading = 2 * step
            if (totals := self._backend.memory()) is not None:
                self._readings.append((step, totals.allocated_bytes))

    def completed(self, trace: Trace) -> Trace:
        session, is_lightning = self._session, trace.facts.framework == "lightning"
        epoch_steps, validation_batches = None, session.validation_length or None
        if is_lightning:
            trainer: Any = session.model and session.model.trainer
            epoch_steps, validation_batches = periods_of(trainer, batches_per_step(trainer))
        session.growth.look()
        trace = session.growth.completed(trace, epoch_steps, validation_batches, is_lightning)
        known = trace.facts.growth or ()
        rest_bytes = self._steady_rise_bytes() - sum(each.size_bytes for each in known)
        if rest_bytes < max([_NOTABLE_BYTES, *(each.size_bytes for each in known)]):
            return trace
        growth = (*known, Growth(round(rest_bytes), "unknown"))
        return replace(trace, facts=replace(trace.facts, growth=growth))

    def _steady_rise_bytes(self) -> float:
        """What the allocator gains in a step, also from untracked ones and inside libraries."""
        rates = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in pairwise(self._readings)]
        is_steady = len(rates) == _READINGS - 1 and max(rates) < 2 * min(rates)
        return rates[-1] if is_steady else 0.0


def periods_of(trainer: Any, step_batches: int) -> tuple[int | None, int | None]:
    """The steps of a Lightning Trainer's epoch and the batches of its validation, if known."""
    steps, batches = trainer.num_training_batches / step_batches, sum(trainer.num_val_batches)
    return (
        math.ceil(steps) if 0 < steps < math.inf else None,
        int(batches) if 0 < batches < math.inf else None,
    )
