"""The tracked steps of a fit: their weights in the mix of batches, and what to say of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate

from optracker.loops.batches import BatchShapes
from optracker.loops.changes import differences
from optracker.loops.mix import Mix, level_of, redundant, step_weights
from optracker.trace import Step

_NOTABLE_GROWTH = 0.03


@dataclass
class Tracked:
    """The batches of one tracked step.

    Attributes:
        is_whole: False if tracking began with a large batch in the middle of the cycle. Such a
            step shows the memory, and has no weight.
        is_stand_in: It is kept only in case that no better one follows.
        is_scheduled: It was chosen by its number, and not for its size.
        was_skipped: Its update was skipped after an overflow.
        full_cycle: The batches of a step that does not end an epoch.
    """

    is_whole: bool = True
    is_stand_in: bool = False
    is_scheduled: bool = False
    was_skipped: bool = False
    full_cycle: int = 1
    batches: list[BatchShapes] = field(default_factory=list)
    elements: list[int] = field(default_factory=list)

    @property
    def level(self) -> int:
        return level_of(sum(self.elements))


class KeptSteps:
    """`steps` is the session's own list."""

    def __init__(self, steps: list[Step], mix: Mix) -> None:
        self._steps = steps
        self._mix = mix
        self._tracked: dict[int, Tracked] = {}

    def add(self, index: int, tracked: Tracked, thin_out: bool) -> None:
        known = self._tracked | {index: tracked}
        self._steps[:] = [
            step for step in self._steps if step.index == index or not known[step.index].is_stand_in
        ]
        largest = [level_of(max(known[step.index].elements)) for step in self._steps]
        if thin_out and (position := redundant(largest)) is not None:
            del self._steps[position]
        self._tracked = {step.index: known[step.index] for step in self._steps}

    @property
    def has_steady(self) -> bool:
        return any(step.is_whole and not step.is_stand_in for step in self._tracked.values())

    def drop_newest(self) -> None:
        """Drop the session's newest step, which has not been added."""
        self._steps.pop()
        self._tracked = {step.index: self._tracked[step.index] for step in self._steps}
        self._tell_mix()

    def differences(self, tracked: Tracked, index: int) -> list[str]:
        """How the session's newest step, not added yet, differs from those before step `index`."""
        *others, newest = self._steps
        earlier = [step for step in others if step.index < index] or others
        alike = [step for step in earlier if self._tracked[step.index].level == tracked.level]
        return differences(alike or earlier, newest, with_sizes=bool(alike))

    def differences_of_size(self, level: int) -> list[str] | None:
        """How a step of this level differs from the one before it, if both were tracked."""
        alike = [step for step in self._steps if self._tracked[step.index].level == level]
        others = [step for step in self._steps if alike and step.index < alike[0].index]
        return differences(others[-1:], alike[0], with_sizes=True) if others else None

    def retire(self, index: int) -> None:
        """Drop the steps before `index`. One that needed more memory stays, without a weight."""
        fullest = max(self._steps, key=_peak_bytes)
        if fullest.index < index:
            self._tracked[fullest.index].is_whole = False
            if _peak_bytes(fullest) < (1 + _NOTABLE_GROWTH) * _peak_bytes(self._steps[-1]):
                fullest = self._steps[-1]
        self._steps[:] = [step for step in self._steps if step.index >= index or step is fullest]
        self._tracked = {step.index: self._tracked[step.index] for step in self._steps}
        self._tell_mix()

    def _tell_mix(self) -> None:
        self._mix.forget_tracked()
        for tracked in self._tracked.values():
            for position, elements in enumerate(tracked.elements):
                self._mix.note_tracked(level_of(elements), tracked.is_whole and not position)

    def weighted(self, seen: Mapping[int, int]) -> tuple[Step, ...]:
        """The weights average 1, so that equal steps have the default."""
        whole = {index: step.level for index, step in self._tracked.items() if step.is_whole}
        whole = whole or {index: step.level for index, step in self._tracked.items()}
        weights = dict(zip(whole, step_weights(list(whole.values()), seen), strict=True))
        return tuple(
            replace(step, weight=round(weights.get(step.index, 0.0) * len(whole), 9))
            for step in self._steps
        )

    def batch_size(self, seen: Mapping[int, int]) -> int | None:
        """The median by weight: one that really occurred."""
        sizes = sorted(
            (samples, step.weight)
            for step in self.weighted(seen)
            for batch in self._tracked[step.index].batches
            if (samples := batch.samples(step))
        )
        remaining = sum(weight for _, weight in sizes) / 2
        for samples, weight in sizes:
            remaining -= weight
            if remaining < 0:
                return samples
        return None

    def accumulation(self) -> int:
        return max(len(step.batches) for step in self._tracked.values())

    def notes(self) -> list[str]:
        notes = []
        whole = {index: step for index, step in self._tracked.items() if step.is_whole}
        full_cycle = self._tracked[max(self._tracked)].full_cycle
        if short := [index for index, step in whole.items() if len(step.batches) < full_cycle]:
            notes.append(f"Steps {short} ended an epoch with fewer than {full_cycle} batches.")
        if skipped := [index for index, step in self._tracked.items() if step.was_skipped]:
            notes.append(
                f"The update of step {skipped[0]} was skipped after an overflow in fp16, so its "
                "time and the optimizer's state may be missing. Run more steps."
            )
        if 0 in self._tracked:
            notes.append("Step 0 includes one-off work, such as creating the optimizer's state.")
        if (growth := self._mix.missed_growth()) > _NOTABLE_GROWTH:
            notes.append(
                f"A batch was {growth:.0%} larger than the largest that was tracked, and needs "
                "more memory than is predicted."
            )
        return notes


def _peak_bytes(step: Step) -> int:
    moments = [(s.allocated_us or -1.0, s.size_bytes) for s in step.storages]
    moments += [(s.freed_us, -s.size_bytes) for s in step.storages if s.freed_us is not None]
    return max(accumulate(size_bytes for _, size_bytes in sorted(moments)), default=0)
