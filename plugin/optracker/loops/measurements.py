"""All that a live run has measured, and the trace that is made of it."""

from collections import Counter
from dataclasses import replace

from optracker.capture.backend import Backend
from optracker.capture.session import Session
from optracker.loops.kept_steps import KeptSteps
from optracker.loops.loader_clock import LoaderClock
from optracker.loops.memory_watch import MemoryWatch
from optracker.loops.mix import Mix
from optracker.loops.padding import Padding
from optracker.loops.plain_steps import PlainSteps
from optracker.loops.rounds import Rounds
from optracker.loops.schedule import StepSchedule
from optracker.loops.source import Source
from optracker.loops.validation import ValidationTracker
from optracker.trace import Trace


class Measurements:
    """The follower fills each part as the loop's events arrive.

    Attributes:
        has_met_capture: Whether an event came while the script captured a CUDA graph.
    """

    def __init__(
        self,
        source: Source,
        session: Session,
        backend: Backend,
        schedule: StepSchedule,
        plain: PlainSteps,
        total_steps: int | None,
    ) -> None:
        self._source, self._session, self._total_steps = source, session, total_steps
        self.plain, self.mix, self.padding = plain, Mix(), Padding()
        self.kept = KeptSteps(session.steps, self.mix)
        self.rounds = Rounds(schedule, self.kept, plain)
        self.validation = ValidationTracker(session)
        self.loader = LoaderClock(None, 0.0)
        self.memory = MemoryWatch(session, backend)
        self.pins_memory: bool | None = None
        self.has_met_capture = False

    def trace(self, step_count: int) -> Trace:
        seen, accumulation = self._expected_steps(step_count), self.kept.accumulation()
        steps = self.kept.weighted(seen)
        trace = self._session.trace(
            batch_size=self.kept.batch_size(seen),
            accumulation=accumulation,
            batches_seen=self.mix.batches.total() if self.mix.varies else None,
            loader_pins_memory=self.pins_memory,
            **self.padding.facts(),
            **self.plain.facts(seen, self._source.steps_per_epoch()),
            **self.loader.facts(accumulation * self.loader.fetches_per_batch),
        )
        notes = [*self.rounds.notes(), *self.plain.notes(), *trace.notes, *self.kept.notes()]
        if seen is not self.mix.steps:
            notes.append("The rest of the run is taken to have batches of the latest size.")
        if self.has_met_capture:
            notes.append("The script captures CUDA graphs. Only its steps outside them are seen.")
        validation = self.validation.steps(steps[-1])
        trace = replace(trace, records=steps, validation=validation, notes=tuple(notes))
        return self.memory.completed(self._source.completed(trace, step_count))

    def _expected_steps(self, step_count: int) -> Counter[int]:
        """The steps of the run by level: those seen and, after a change of size, those to come."""
        if (level := self.plain.changes.lasting_level) is not None:
            total = self._total_steps or self._source.planned_steps(step_count) or 0
            if total > step_count:
                return self.mix.steps + Counter({level: total - step_count})
        return self.mix.steps
