"""The tracked steps of a fit: their weights in the mix of batches, and what to say of them."""

from dataclasses import dataclass, field, replace

from optracker.loops.batches import BatchShapes
from optracker.loops.mix import Mix, level_of, redundant, step_weights
from optracker.trace import Step

_NOTABLE_GROWTH = 0.03


@dataclass
class Tracked:
    """The batches of one tracked step.

    Attributes:
        is_whole: False if tracking began with a large batch in the middle of the cycle. Such a
            step shows the memory, and has no weight.
        is_stand_in: It is tracked only in case that the fit stops after it.
        full_cycle: The batches of a step that does not end an epoch.
    """

    is_whole: bool = True
    is_stand_in: bool = False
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

    def weighted(self) -> tuple[Step, ...]:
        """The weights average 1, so that equal steps have the default."""
        whole = {index: step.level for index, step in self._tracked.items() if step.is_whole}
        whole = whole or {index: step.level for index, step in self._tracked.items()}
        weights = dict(zip(whole, step_weights(list(whole.values()), self._mix.steps), strict=True))
        return tuple(
            replace(step, weight=round(weights.get(step.index, 0.0) * len(whole), 9))
            for step in self._steps
        )

    def batch_size(self) -> int | None:
        """The median by weight: one that really occurred."""
        sizes = sorted(
            (samples, step.weight)
            for step in self.weighted()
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
        if 0 in self._tracked:
            notes.append("Step 0 includes one-off work, such as creating the optimizer's state.")
        if (growth := self._mix.missed_growth()) > _NOTABLE_GROWTH:
            notes.append(
                f"A batch was {growth:.0%} larger than the largest that was tracked, and needs "
                "more memory than is predicted."
            )
        return notes
