"""Rounds of tracking: when a tracked step will not do, and when the work has changed."""

from dataclasses import dataclass

from optracker.loops.changes import Change
from optracker.loops.kept_steps import KeptSteps, Tracked
from optracker.loops.plain_steps import PlainSteps
from optracker.loops.schedule import StepSchedule
from optracker.trace import Step

_MAX_RETRIES = 16
_FREE_ROUNDS = {"weights": 32}  # Of the other kinds 4. Then the run must double before the next.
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
        self._rounds: dict[str, tuple[int, int]] = {}  # by kind: how many, and the latest's step
        self._changes: list[_Changed] = []
        self._suspected: Change | None = None

    def keep(self, step: Step, tracked: Tracked, has_compiled: bool, next_step: int) -> None:
        """Add the session's newest step, or track another in its place."""
        schedule, kept = self._schedule, self._kept
        is_early = has_compiled or (step.index > 0 and _makes_optimizer_state(step))
        is_early &= schedule.is_default and tracked.is_scheduled
        is_unsteady = is_early or tracked.was_skipped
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
        if self._suspected and tracked.is_scheduled:
            change, self._suspected = self._suspected, None
            if not kept.differences(tracked, change.step):
                kept.drop_newest()
                return
            self._follow(change, next_step)
        latest = self._changes[-1] if self._changes else None
        if latest and latest.differences is None and tracked.is_whole:
            latest.differences = kept.differences(tracked, latest.change.step)
        else:
            latest = None
        kept.add(step.index, tracked, thin_out=schedule.is_default)
        if (
            latest
            and latest.is_followed
            and (latest.differences or latest.change.kind == "weights")
        ):
            kept.retire(latest.change.step)

    def meet(self, change: Change, next_step: int) -> bool:
        """Act on a change. Whether the answer can be brought up to date at once."""
        if not self._kept.has_steady:
            if change.kind != "time":
                self._plain.restart(keeps_times=change.kind == "size")
        elif change.kind == "size":  # The mix of sizes has had such a step tracked, if it may.
            self._plain.restart(keeps_times=True)
            self._note(_Changed(change, self._kept.differences_of_size(change.level)))
            return True
        elif change.kind == "time" and not self._plain.on_gpu:
            # A busy machine shifts a CPU's time too. One tracked step shows whether the work has.
            if self._schedule.is_default and self._is_allowed(change):
                self._suspected = change
                self._schedule.add_one(next_step)
        elif self._is_allowed(change):
            self._follow(change, next_step)
        elif change.kind != "time":
            self._note(_Changed(change))
        return False

    def notes(self) -> list[str]:
        return list(map(_told, self._changes))

    def _is_allowed(self, change: Change) -> bool:
        count, step = self._rounds.get(change.kind, (0, 0))
        if is_allowed := count < _FREE_ROUNDS.get(change.kind, 4) or change.step > 2 * step:
            self._rounds[change.kind] = count + 1, change.step
        return is_allowed

    def _follow(self, change: Change, next_step: int) -> None:
        schedule = self._schedule
        self._note(_Changed(change, is_followed=schedule.is_default))
        self.awaits_answer, self._retries, self._suspected = True, 0, None
        if schedule.is_default or schedule.open_ended:
            self._plain.restart(keeps_times=False)
        if schedule.is_default:
            schedule.start_over(next_step)

    def _note(self, changed: _Changed) -> None:
        self._changes = [*self._changes, changed][-_TOLD_CHANGES:]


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
