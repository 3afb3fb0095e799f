"""The run's course, read at a bounded rate."""

from typing import NamedTuple

from optracker.capture.backend import AllocatorTotals
from optracker.trace.timings import StepPart


class Reading(NamedTuple):
    """The means of the plain steps since the reading before.

    Attributes:
        step: The number of the last of them, and `steps` their count.
        step_ms: By the host's clock, with all that came between the steps.
        parts: They add up to `step_ms`.
        samples_per_s: Of this process. None until a tracked step has shown the batch size.
        memory: At the end of the last step.
    """

    step: int
    steps: int
    step_ms: float
    parts: tuple[StepPart, ...]
    samples_per_s: float | None
    memory: AllocatorTotals | None
