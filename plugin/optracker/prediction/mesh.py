"""The GPUs of a job, arranged along named axes as torchtitan's device mesh is."""

import math
from typing import Literal, NamedTuple

from optracker.prediction.graph import Group

MeshAxis = Literal["data", "shard", "tensor"]


class Mesh(NamedTuple):
    """The size of each axis, outermost first. Neighbours along `tensor` are nearest to each other.

    Attributes:
        data: Ranks that each hold a whole replica, or the same shard.
        shard: Ranks that divide the weights, gradients or optimizer state between them.
        tensor: GPUs that share each layer.
    """

    data: int
    shard: int
    tensor: int
    gpus_per_node: int

    def group(self, axis: MeshAxis) -> Group:
        """The GPUs that take part in one collective along `axis`."""
        gpus, *inner = self[self._fields.index(axis) : -1]
        spacing = math.prod(inner)
        nodes = min(math.ceil(gpus * spacing / self.gpus_per_node), gpus)
        return Group(gpus, nodes, min(spacing, self.gpus_per_node) if nodes > 1 else 1)
