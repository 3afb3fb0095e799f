"""What a GPU does in one step: an ordered list of nodes, and the values that they pass on.

Passes rewrite a graph. Time and memory read the result, and know nothing of the passes.
"""

from optracker.prediction.graph.ir import (
    ACCUMULATE_GRAD,
    AUTOCAST,
    BATCH_COPY,
    DDP_COPY,
    FSDP_COPY,
    FUSED,
    HOST,
    NOTHING,
    UNKNOWN,
    Action,
    Added,
    CollectiveOp,
    Draft,
    Fold,
    Graph,
    Group,
    Node,
    Stage,
    Value,
)

__all__ = [
    "ACCUMULATE_GRAD",
    "AUTOCAST",
    "BATCH_COPY",
    "DDP_COPY",
    "FSDP_COPY",
    "FUSED",
    "HOST",
    "NOTHING",
    "UNKNOWN",
    "Action",
    "Added",
    "CollectiveOp",
    "Draft",
    "Fold",
    "Graph",
    "Group",
    "Node",
    "Stage",
    "Value",
]
