"""All that is measured of the steps that are not tracked."""

from collections.abc import Callable, Mapping
from typing import Any

from optracker.capture.backend import Backend
from optracker.capture.live.stalls import LineUses
from optracker.loops.changes import Change, ChangeWatch
from optracker.loops.compiles import Compiles
from optracker.loops.ledger.ledger import Ledger
from optracker.loops.ledger.stacks import Place, owner_of
from optracker.loops.readings import Reading, Readings
from optracker.loops.step_clock import StepClock

_NOTABLE_SLOWDOWN = 1.05
_MOST_HELD = 8  # readings, while steps are timed


class PlainSteps:
    """The clock times a step on its device, and the ledger gives the host's time to its owners.

    Attributes:
        change: A change of the work that has been noticed, for the follower to take.
        is_slowed: Whether the steps after the profiler have proved slower than those before it.
    """

    def __init__(
        self,
        backend: Backend,
        uses: LineUses,
        changes: ChangeWatch,
        on_reading: Callable[[Reading], None],
        started_s: float,
    ) -> None:
        self.clock = StepClock(backend)
        self.readings = Readings(backend, uses, on_reading)
        self.ledger = Ledger(uses, self._note_whole_step)
        self.change: Change | None = None
        self.is_slowed, self.on_gpu = False, backend.is_slowed_by_profiler
        self.changes, self._compiles = changes, Compiles(started_s)
        self._uses, self._level = uses, 0
        self._may_be_slowed = backend.is_slowed_by_profiler

    def begin_step(self, number: int, level: int, is_timed: bool) -> None:
        """Call as its first batch arrives. `level` is that batch's."""
        self.ledger.begin(number, is_whole=is_timed)
        if is_timed:
            self.clock.start_step(level)
        if len(self.readings.due) > (_MOST_HELD if self.clock.timing else 0):
            self.readings.tell()
            self.clock.interrupt()

    def end_step(self, number: int, level: int, is_steady: bool) -> None:
        self._level, given_up = level, len(self._compiles.given_up)
        for owner, seconds in (compilations := self._compiles.news()):
            self.ledger.note_compiling(owner, seconds)
        if self.clock.timing:
            self.clock.end_step(level, is_steady and not compilations)
            if self._may_be_slowed and self.clock.has_first_steps and self.clock.has_profiled:
                self._may_be_slowed = False
                self.is_slowed = (self.clock.slowdown() or 1) > _NOTABLE_SLOWDOWN
        if len(self._compiles.given_up) > given_up:
            self.change = Change("compile", number, "a function runs uncompiled")
        elif change := self.changes.of_weights(number):
            self.change = change

    def restart(self, keeps_times: bool) -> None:
        """`keeps_times` if only the size has changed, by which the clock goes anyway."""
        self.ledger.restart()
        if not keeps_times:
            self._uses.is_outdated = True
            self.clock.restart()
            self.changes.restart()

    def finish(self) -> None:
        self.ledger.end()
        self.readings.close_window()
        self.readings.tell()

    def facts(self, seen: Mapping[int, int], steps_per_epoch: float | None) -> dict[str, Any]:
        facts = self.clock.facts(seen)
        if facts:
            facts["step_parts"] = self.ledger.step_parts(facts["plain_step_ms"])
        return facts | {"occasional_costs": self.ledger.occasional_costs(steps_per_epoch) or None}

    def notes(self) -> list[str]:
        notes = list(self._compiles.notes())
        if (slowdown := self.clock.slowdown() or 1) > _NOTABLE_SLOWDOWN:
            notes.append(
                f"Steps have been {slowdown - 1:.0%} slower since they were tracked. torch's "
                "profiler can have that effect, so run a long job without optracker. The "
                "predictions go by the steps before."
            )
        return notes

    def _note_whole_step(
        self, number: int, duration_s: float, times_s: Mapping[Place, float]
    ) -> None:
        self.readings.add(number, duration_s, times_s)
        outside_s = 0.0
        for place, seconds in times_s.items():
            if owner_of(place, seconds, self._uses).kind != "operators":
                outside_s += seconds
        self.change = (
            self.changes.of_step(number, self._level, duration_s, outside_s) or self.change
        )
