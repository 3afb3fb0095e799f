"""Rounds of tracking: when a tracked step will not do, and when the work has changed."""

from collections import Counter
from dataclasses import dataclass

from optracker.loops.changes import Change
from optracker.loops.kept_steps import KeptSteps, Tracked
from optracker.loops.plain_steps import PlainSteps
from optracker.loops.schedule import StepSchedule
from optracker.trace import Step

_MAX_RETRIES = 16
_MAX_ROUNDS = {"time": 8, "weights": 32, "compile": 8, "size": 8}
_TOLD_CHANGES = 2


@dataclass
class _Changed:
    """`differences` is None until a step after the change has been tracked."""

    change: Change
    differences: list[str] | None = None
    is_followed: bool = False


class Rounds:
    """Under the default schedule, a change of the work has new steps tracked in place of the old.

    Attributes:
        awaits_answer: Whether an answer is due once the round's steps are tracked.
    """

    def __init__(self, schedule: StepSchedule, kept: KeptSteps, plain: PlainSteps) -> None:
        self.awaits_answer = True
        self._schedule, self._kept, self._plain = schedule, kept, plain
        self._retries = 0
        self._rounds: Counter[str] = Counter()
        self._changes: list[_Changed] = []

    def keep(self, step: Step, tracked: Tracked, has_compiled: bool, next_step: int) -> None:
        """Add the session's newest step, or track another in its place."""
        schedule, kept = self._schedule, self._kept
        is_early = has_compiled or (step.index > 0 and _makes_optimizer_state(step))
        is_unsteady = tracked.was_skipped or (
            is_early and schedule.is_default and tracked.is_scheduled
        )
        if is_unsteady and not tracked.is_stand_in and self._retries < _MAX_RETRIES:
            self._retries += 1
            tracked.is_stand_in = True
            if schedule.is_default and schedule.is_first(step.index):
                self._plain.clock.restart()
                schedule.start_over(next_step)
            elif tracked.is_scheduled:
                schedule.add_one(next_step)
        if is_unsteady and tracked.is_stand_in and kept.has_steady:
            kept.drop_newest()
            return
        kept.add(step.index, tracked, thin_out=schedule.is_default)
        latest = self._changes[-1] if self._changes else None
        if latest and latest.differences is None and step.index >= latest.change.step:
            latest.differences = kept.differences(latest.change.step)
            if latest.is_followed and (latest.differences or latest.change.kind != "time"):
                kept.retire(latest.change.step)

    def meet(self, change: Change, step: int) -> bool:
        """Act on a change before `step`. Whether the answer can be brought up to date at once."""
        schedule, kept = self._schedule, self._kept
        self._rounds[change.kind] += 1
        is_allowed = self._rounds[change.kind] <= _MAX_ROUNDS[change.kind]
        if not kept.has_steady or (is_allowed and (schedule.is_default or schedule.open_ended)):
            self._plain.restart(keeps_times=change.kind == "size")
        if not kept.has_steady or (change.kind == "time" and not is_allowed):
            return False
        changed = _Changed(change)
        self._changes = [*self._changes, changed][-_TOLD_CHANGES:]
        if change.kind == "size":  # The mix of sizes has had such a step tracked, if it may.
            changed.differences = kept.differences_of_size(change.level)
            return True
        self.awaits_answer = True
        if schedule.is_default and is_allowed:
            changed.is_followed, self._retries = True, 0
            schedule.start_over(step)
        return False

    def notes(self) -> list[str]:
        return list(map(_told, self._changes))


def _told(changed: _Changed) -> str:
    change, differences = changed.change, changed.differences
    start = f"The work changed near step {change.step}: {change.sign}."
    if differences is None:
        return f"{start} No step has been tracked since, so the answer is for the earlier work."
    if not differences:
        return f"{start} A step that was tracked since has the same operators."
    end = " The answer is for the new work." if changed.is_followed else ""
    return f"{start} A step that was tracked since has {'; '.join(differences)}.{end}"


def _makes_optimizer_state(step: Step) -> bool:
    state = [storage for storage in step.storages if storage.role == "optimizer_state"]
    return bool(state) and all(storage.allocated_us is not None for storage in state)
