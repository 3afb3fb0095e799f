"""The what-ifs of one prediction, with every "as recorded" filled in."""

import math
import re
from dataclasses import dataclass, field

from optracker.prediction.fix import Pass
from optracker.prediction.mesh import Mesh
from optracker.trace import Trace
from optracker.trace.caching import computed_once
from optracker.what_ifs import WhatIfs


@dataclass(frozen=True, kw_only=True)
class Options(WhatIfs):
    """A value that the trace cannot tell stays None.

    Attributes:
        attention: None is torch's own choice.
        torch_version: None is the newest.
        traced_parts, traced_context: Between how many GPUs the traced run itself divided the model,
            and each sequence. The trace is then one GPU's part.
        asked: The names of the what-ifs that the user or the job set.
        passes: Those of a fix that is being priced.
    """

    precision: str = "32-true"
    torch_version: tuple[int, int] | None = None  # type: ignore[assignment]
    accumulation: int = 1
    checkpointing: str = "none"
    compile: bool | str = False
    fused_kernels: bool | str = False
    gpus: int = 1
    nodes: int = 1
    strategy: str = "ddp"
    offload: str = "none"
    tensor_parallel: int = 1
    sequence_parallel: bool = True
    context_parallel: int = 1
    expert_parallel: int = 1
    pipeline_parallel: int = 1
    traced_parts: int = 1
    traced_context: int = 1
    matmul_tf32: bool = False
    cudnn_tf32: bool = True
    passes: tuple[Pass, ...] = ()
    asked: frozenset[str] = field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        """The values are parsed already."""

    def has_torch(self, major: int, minor: int) -> bool:
        return self.torch_version is None or self.torch_version >= (major, minor)

    @property
    def ranks(self) -> int:
        """The number of data-parallel ranks, each of which runs a batch."""
        return max(self.replicas // (self.context_parallel * self.traced_context), 1)

    @property
    def replicas(self) -> int:
        """The GPUs that run the same part of the model, and so must sum its gradients."""
        parts = self.tensor_parallel * self.pipeline_parallel * self.traced_parts
        return max(self.gpus // parts, 1)

    @property
    def gpus_per_node(self) -> int:
        return math.ceil(self.gpus / self.nodes)

    @property
    def is_sharded(self) -> bool:
        return self.strategy != "ddp" and self.replicas > 1

    @property
    def mesh(self) -> Mesh:
        """HSDP shards inside each node, and the other sharding strategies over all replicas."""
        shards = self.replicas if self.is_sharded else 1
        if self.strategy == "hsdp":
            shards = math.gcd(shards, max(self.gpus_per_node // self.tensor_parallel, 1))
        return Mesh(
            self.pipeline_parallel,
            *(self.replicas // shards, shards, self.tensor_parallel, self.gpus_per_node),
            *(self.context_parallel, self.expert_parallel),
        )


@computed_once
def called_names(trace: Trace) -> set[str]:
    """The names of the trace's operations, and of all calls below them."""
    calls = {id(op.call): op.call for step in trace.records for op in step.operations}.values()
    return {each.name for call in calls for each in call.walk()}


def parse_version(text: object) -> tuple[int, int] | None:
    match = re.match(r"(\d{1,3})\.(\d{1,3})", text.strip()) if isinstance(text, str) else None
    return (int(match[1]), int(match[2])) if match else None
