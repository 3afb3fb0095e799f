"""An operation as a prediction lists it."""

from collections.abc import Mapping
from typing import NamedTuple

from optracker.trace import Argument, Operation

BLACKLISTED = "(blacklisted)"


class PredictedOperation(NamedTuple):
    """An operation on the target GPU.

    Attributes:
        recorded: The trace's operation. The blacklisted work of a step is one made-up operation.
        run_time_ms: Predicted device time.
        modelled: False if a part of it had no cost rule and was estimated from the bytes moved.
        metrics: The figures that the trace's listing asks for, at the predicted time.
    """

    recorded: Operation
    run_time_ms: float
    flops: float
    moved_bytes: float
    kernel_count: int
    modelled: bool
    metrics: Mapping[str, float]

    @property
    def name(self) -> str:
        return self.recorded.name

    @property
    def step(self) -> int:
        return self.recorded.step

    @property
    def phase(self) -> str:
        return self.recorded.phase

    @property
    def module(self) -> str | None:
        return self.recorded.module

    @property
    def source(self) -> str | None:
        return self.recorded.source

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return self.recorded.inputs
