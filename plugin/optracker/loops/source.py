"""What the follower may ask of the source of its events."""

from collections.abc import Sequence
from typing import Protocol

import torch

from optracker.trace import Step, Trace


class Source(Protocol):
    def optimizers(self) -> Sequence[torch.optim.Optimizer]: ...

    def batches_per_step(self) -> int:
        """How many batches arrive in a whole step."""

    def is_last_batch(self) -> bool:
        """Whether the batch that has just arrived is known to end its epoch."""

    def may_end_after(self, step: int) -> bool:
        """Whether the run may end with this step, which is about to begin."""

    def skipped_update(self, step: Step) -> bool:
        """Whether an overflow in fp16 has left this tracked step without an update."""

    def planned_steps(self, step_count: int) -> int | None: ...

    def steps_per_epoch(self) -> float | None: ...

    def set_tracking(self, is_tracking: bool) -> None:
        """Told when the profiler starts and stops, for hooks that an untracked step can spare."""

    def completed(self, trace: Trace, step_count: int) -> Trace:
        """The trace with the facts and notes that only the source knows."""

    def remove(self) -> None:
        """Remove every hook. No more events are wanted."""
