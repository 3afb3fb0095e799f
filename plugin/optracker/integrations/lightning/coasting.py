"""The steady stretches of a long fit, in which a step costs us only a look at its batch."""

from typing import Any

from optracker.integrations.steps.batches import elements_of

# The loader is timed in these steps: all of the first, then a few in each period.
_FIRST_STEPS = 200
_PERIOD, _STEPS_PER_PERIOD = 1000, 32


class Coast:
    """Notes the sizes of batches that are no reason to track or time a step.

    A training step empties the processor's caches, so each line run beside it costs ten times what
    it does later, in one loop over all that was noted.
    """

    def __init__(self) -> None:
        self.is_on = False
        self._usual: set[int] = set()
        self._sizes: list[int] = []
        self._room = 0

    def start(self, step: int, elements: int, next_tracked: float) -> bool:
        """After `step`, whose batch is a usual one. False if the next needs full attention."""
        self._usual.add(elements)
        self._room = int(min(next_tracked - step, _PERIOD - step % _PERIOD)) - 1
        self.is_on = step >= _FIRST_STEPS and step % _PERIOD >= _STEPS_PER_PERIOD and self._room > 0
        return self.is_on

    def takes(self, batch: Any) -> bool:
        elements = elements_of(batch)
        if self._room and elements in self._usual:
            self._room -= 1
            self._sizes.append(elements)
            return True
        return False

    def stop(self) -> list[int]:
        """The numbers in each batch that it took."""
        sizes, self._sizes, self.is_on = self._sizes, [], False
        return sizes
