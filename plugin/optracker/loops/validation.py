"""Tracks a batch of the validation loop, and more if their sizes vary."""

from dataclasses import replace
from typing import Any

from optracker.capture.session import Session, profiler_is_running
from optracker.loops.batches import elements_of
from optracker.loops.mix import Mix, level_of, redundant, step_weights
from optracker.trace import Step


class ValidationTracker:
    """The first batch is cold, and stands in until a better one comes."""

    def __init__(self, session: Session) -> None:
        self.tracking = False
        self.mix = Mix()
        self._session = session
        self._levels: list[int] = []  # of the batches that the session keeps
        self._level = self._count = 0
        self._after_step = self._first = 0  # the latest validation's step and its first batch
        self._is_stand_in = self._replaces = True

    def arrive(self, batch: Any) -> None:
        level, mix, is_cold = level_of(elements_of(batch)), self.mix, not self._count
        self._note_arrival()
        wanted = (
            self._is_stand_in
            or mix.matters_for_time(level)
            or mix.matters_for_memory(level, is_last=False)
        )
        mix.see(level)
        if not wanted or self._session.active or profiler_is_running():
            return
        self._level, self._replaces = level, self._is_stand_in
        self._is_stand_in = is_cold
        if not self._is_stand_in:
            mix.note_tracked(level, leads_step=True)
        self._session.start(self._count - 1, validating=True)
        self.tracking = True
        self._session.note_batch(batch)

    def _note_arrival(self) -> None:
        session, step = self._session, self._session.growth.training.now
        if step != self._after_step:
            self._after_step, self._first = step, self._count
        session.growth.validation.now = self._count
        self._count += 1
        session.validation_length = max(session.validation_length, self._count - self._first)

    def end_batch(self) -> None:
        self.tracking = False
        if self._session.stop() is not None:
            if self._replaces:
                del self._levels[:], self._session.validation[:-1]
            self._levels.append(self._level)
            if (position := redundant(self._levels)) is not None:
                del self._levels[position], self._session.validation[position]

    def steps(self, training: Step) -> tuple[Step, ...]:
        """Weighted. A batch that came before the optimizer was known gets its state."""
        state = tuple(
            storage._replace(allocated_us=None, producer=None)
            for storage in training.storages
            if storage.role == "optimizer_state" and storage.freed_us is None
        )
        weights = step_weights(self._levels, self.mix.batches) if self._levels else []
        steps = []
        for step, weight in zip(self._session.validation, weights, strict=True):
            has_state = any(storage.role == "optimizer_state" for storage in step.storages)
            storages = step.storages if has_state else step.storages + state
            steps.append(replace(step, storages=storages, weight=weight * len(weights)))
        return tuple(steps)
