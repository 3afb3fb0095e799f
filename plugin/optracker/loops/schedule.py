"""Chooses the steps of a fit that are tracked."""

import math
import random
from bisect import bisect_left, insort
from itertools import count

from optracker.settings import Settings

DEFAULT_STEPS = (5, 6, 7)
MAX_KEPT_STEPS = 32
_SOON = 10
_PLAIN_STEPS_FIRST = 2


class StepSchedule:
    def __init__(self, settings: Settings) -> None:
        self._interval = settings.every_n_steps
        self._probability = settings.sample_probability
        self.open_ended = self._interval is not None or self._probability is not None
        self.is_default = settings.steps is None and not self.open_ended
        self._listed = list(settings.steps or DEFAULT_STEPS)
        # Our own, so that training is undisturbed; seeded, so that ranks and reruns agree.
        self._random = random.Random(0)

    def next_from(self, step: int) -> float:
        """The first step from this one on that may be tracked; infinity if there is none."""
        if self._interval is not None:
            # Step 0 allocates the optimizer's state, so it stands for no other.
            first = step if self._interval == 1 else max(step, 1)
            return first + -first % self._interval
        if self._probability is not None:
            return step + self._failures_before_a_draw(self._probability)
        if self.only_if_last(step):
            return step
        position = bisect_left(self._listed, step)
        return self._listed[position] if position < len(self._listed) else math.inf

    def start_over(self, step: int) -> None:
        """Track the default number of steps again, once a few from `step` on have been timed."""
        first = step + _PLAIN_STEPS_FIRST
        self._listed = list(range(first, first + len(DEFAULT_STEPS)))

    def add_one(self, step: int) -> None:
        """Track one more step, the first from `step` on that is not chosen yet."""
        insort(self._listed, next(n for n in count(step) if n not in self._listed))

    def delay(self, step: int, skipped: int) -> None:
        """So many steps from `step` on have passed unseen. Those that were chosen come later."""
        later = [each for each in self._listed if each >= step]
        self._listed = [each for each in self._listed if each < step]
        for each in later:
            self.add_one(each + skipped if self.is_default else max(each, step + skipped))

    def is_first(self, step: int) -> bool:
        return step == self._listed[0]

    def only_if_last(self, step: int) -> bool:
        """A run that ends before the default steps tracks its last."""
        return self.is_default and step < self._listed[0]

    def _failures_before_a_draw(self, probability: float) -> float:
        """Make one geometric draw, in place of a coin tossed in every untracked step."""
        if probability in (0, 1):
            return 0 if probability else math.inf
        return math.log1p(-self._random.random()) // math.log1p(-probability)

    @property
    def max_kept(self) -> int | None:
        return MAX_KEPT_STEPS if self.open_ended else None

    def answers_after(self, step: int, kept: int, upcoming: float) -> bool:
        """Whether enough is tracked for a first answer: three steps, or all for a long while."""
        if self.only_if_last(step) or (self.is_default and step < self._listed[-1]):
            return False
        return kept >= len(DEFAULT_STEPS) or upcoming > step + _SOON

    def unreached(self, step_count: int) -> list[int]:
        """The steps that the user listed and the run never got to."""
        if self.open_ended or self.is_default:
            return []
        return [step for step in self._listed if step >= step_count]

    def why_none(self, step_count: int) -> str:
        """Why a fit of this length tracked nothing, and what to do."""
        if step_count == 0:
            return "the fit finished no training step."
        ran = f"the fit ended after {step_count} step(s), counted from 0,"
        advice = f"Set steps=[{step_count - 1}] to track its last."
        if self.is_default:
            return f"{ran} before step {self._listed[0]} was tracked. {advice}"
        if self._interval is not None:
            return f"{ran} too few for every_n_steps={self._interval}. {advice}"
        if self._probability is not None:
            return f"{ran} and sample_probability={self._probability:g} drew none. {advice}"
        return f"{ran} before step {self._listed[0]}. {advice}"
