"""The measured time of a run that is not in its tracked steps' operations."""

from typing import Literal, NamedTuple

TimeKind = Literal[
    "operators",  # with the ordinary Python between them. In a GPU's profile, its busy time.
    "launches",  # a GPU's short gaps between two kernels
    "loader",
    "callback",
    "logger",
    "gc",
    "compile",
    "python",  # a long stretch of the host's time without an operator
    "checkpoint",
    "epoch",  # the loader's start and end
    "validation",  # its loader
    "unexplained",
]

HOST_WORK: frozenset[TimeKind] = frozenset({"callback", "logger", "gc", "python", "checkpoint"})
"""The parts of a step that carry over into a prediction, beside the loader's own facts."""


class StepPart(NamedTuple):
    """One owner's time in a usual step. The parts of a trace add up to its measured step.

    Attributes:
        low_ms, high_ms: The quartiles over the steps that were measured.
        name: The class of a callback, the library of a logger, or a function.
        source: The line that took most of the time, as "file:line".
    """

    kind: TimeKind
    time_ms: float
    low_ms: float
    high_ms: float
    name: str | None = None
    source: str | None = None


class OccasionalCost(NamedTuple):
    """Time that only some steps spend.

    Attributes:
        time_ms: The mean of one occurrence.
        occurrences: How many were seen.
        every_steps: The steps from one to the next, or None if no more are expected.
        follows_epochs: Whether it comes so many times an epoch, not every so many steps.
    """

    kind: TimeKind
    time_ms: float
    occurrences: int
    every_steps: float | None
    follows_epochs: bool = False
    name: str | None = None
    source: str | None = None


class Rank(NamedTuple):
    """What one process of a job measured. Times are per step, and None is unknown.

    Attributes:
        last_step: The latest step that it reported. A rank that has died stays behind.
        data_wait_ms: Its time in the loader, with any wait for workers.
        host_work_ms: The sum of its parts that are `HOST_WORK`, and `host_work` the largest.
        computing_ms: Its operators or kernels, without collectives.
        waiting_ms, transfer_ms: Its collectives before the last rank has joined them, and after.
        peak_bytes: The allocator's on a GPU, and the resident memory on a CPU.
    """

    rank: int
    last_step: int | None = None
    step_ms: float | None = None
    data_wait_ms: float | None = None
    host_work_ms: float | None = None
    host_work: StepPart | None = None
    computing_ms: float | None = None
    waiting_ms: float | None = None
    transfer_ms: float | None = None
    peak_bytes: int | None = None

    @property
    def host_ms(self) -> float:
        return (self.data_wait_ms or 0.0) + (self.host_work_ms or 0.0)
