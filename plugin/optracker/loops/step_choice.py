"""Decides, as a batch arrives, whether its step is tracked."""

from optracker.loops.kept_steps import Tracked
from optracker.loops.mix import Mix
from optracker.loops.schedule import StepSchedule
from optracker.loops.source import Source


class StepChoice:
    """A step is tracked for the schedule, for its size, or because the run may end with it.

    Attributes:
        next_candidate: The next step that the schedule may want.
    """

    def __init__(self, schedule: StepSchedule, mix: Mix, source: Source, first_step: int) -> None:
        self._schedule, self._mix, self._source = schedule, mix, source
        if first_step > 1:
            schedule.delay(1, first_step - 1)
        self.next_candidate = schedule.next_from(first_step)

    def look_ahead(self, step: int) -> None:
        self.next_candidate = self._schedule.next_from(step)

    def choose(self, number: int, level: int, leads_step: bool) -> Tracked | None:
        """Why step `number` is tracked from this batch on, or None if it is not."""
        mix = self._mix
        is_candidate = leads_step and number >= self.next_candidate
        if is_candidate and not self._schedule.only_if_last(number):
            return Tracked(is_scheduled=True)
        if not self._schedule.is_default:
            mix.settled.add(level)
        elif (leads_step and mix.matters_for_time(level)) or mix.matters_for_memory(
            level, self._source.is_last_batch()
        ):
            return Tracked(is_whole=leads_step)
        if is_candidate and self._source.may_end_after(number):
            return Tracked(is_stand_in=True)
        return None
