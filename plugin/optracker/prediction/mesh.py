"""The GPUs of a job, arranged along named axes as torchtitan's device mesh is."""

import math
from typing import Literal, NamedTuple

from optracker.prediction.graph import Group

MeshAxis = Literal["pipeline", "data", "shard", "context", "expert", "tensor"]


class Mesh(NamedTuple):
    """The size of each axis. The first four multiply to all GPUs, and come outermost first.

    `context` and `expert` take no GPUs of their own. Each groups the nearest of the
    `data * shard` GPUs that run the same part of the model.

    Attributes:
        pipeline: Stages, each with some of the blocks.
        data: GPUs that each hold a whole replica, or the same shard.
        shard: GPUs that divide the weights, gradients or optimizer state between them.
        tensor: GPUs that share each layer.
        context: GPUs that share each sequence.
        expert: GPUs that share the experts.
    """

    pipeline: int
    data: int
    shard: int
    tensor: int
    gpus_per_node: int
    context: int = 1
    expert: int = 1

    def group(self, axis: MeshAxis) -> Group:
        """The GPUs that take part in one collective along `axis`."""
        outer = {"pipeline": self.data * self.shard, "data": self.shard}
        gpus, spacing = getattr(self, axis), 1
        if axis != "tensor":
            spacing = outer.get(axis, 1) * self.tensor
        nodes = min(math.ceil(gpus * spacing / self.gpus_per_node), gpus)
        return Group(gpus, nodes, min(spacing, self.gpus_per_node) if nodes > 1 else 1)
