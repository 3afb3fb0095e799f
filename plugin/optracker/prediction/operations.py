"""An operation as a prediction lists it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from optracker.prediction.graph import BATCH_COPY, DDP_COPY, FSDP_COPY
from optracker.prediction.syncs import uploads
from optracker.trace import Argument, Operation
from optracker.trace.arguments import arguments_text

BLACKLISTED = "(blacklisted)"
COMMUNICATION = "(communication)"  # the owner of measured collectives


@dataclass(slots=True, repr=False)
class AddedOperation(Operation):
    """Work that has no operation of its own in the trace.

    Attributes:
        owner: What stands in for a module in tables, such as "(FSDP)".
    """

    owner: str | None = None


def outside_owner(op: Operation) -> str | None:
    """What an operation works for if that is no module, whichever module's call it ran in."""
    if isinstance(op, AddedOperation) and op.owner:
        return op.owner
    if op.user_range and op.user_range.startswith("FSDP::"):
        return FSDP_COPY.owner
    if op.name.startswith("torch.distributed.ddp.reducer::"):
        return DDP_COPY.owner
    is_copy = op.name in ("aten::to", "aten::copy_") and op.phase != "optimizer"
    return BATCH_COPY.owner if is_copy and not op.module and uploads(op.call) else None


class PredictedOperation(NamedTuple):
    """An operation on the target GPU. Its first fields are those of `recorded`.

    Attributes:
        added: Whether the trace has no such operation, as with FSDP's copies under a what-if.
        run_time_ms: Predicted device time.
        modelled: False if a part of it had no cost rule and was estimated from the bytes moved.
        metrics: The figures that the trace's listing asks for, at the predicted time.
        recorded: The trace's operation, or a made-up one for added and for blacklisted work.
    """

    step: int
    name: str
    phase: str
    module: str | None
    source: str | None
    caller: str | None
    recomputed: bool
    added: bool
    run_time_ms: float
    flops: float
    moved_bytes: float
    kernel_count: int
    modelled: bool
    metrics: Mapping[str, float]
    recorded: Operation

    @property
    def inputs(self) -> tuple[Argument, ...]:
        return self.recorded.inputs

    def as_row(self) -> dict[str, object]:
        """The columns of `to_pandas`."""
        own = dict(zip(self._fields[:-2], self, strict=False))
        more = {"inputs": arguments_text(self.inputs), "measured_ms": self.recorded.run_time_ms}
        return {**own, **more, **self.metrics}
