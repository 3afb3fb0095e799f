"""The unit of cost: one kernel that a GPU would launch."""

from typing import NamedTuple

from optracker.trace import dtype_bytes


class Matmul(NamedTuple):
    """`[m, k] x [k, n]`, `batch` times. Tensor cores want rows that start on 16-byte bounds."""

    batch: int
    m: int
    n: int
    k: int
    aligned: bool = True


class Convolution(NamedTuple):
    """One of a convolution's three passes. Channels are per group; pixels include the batch."""

    direction: str  # "forward", "input_grad" or "weight_grad"
    groups: int
    in_channels: int
    out_channels: int
    in_pixels: int
    out_pixels: int
    taps: int
    channels_last: bool
    aligned: bool = True  # whether each channel of an image starts on a 16-byte bound
    dimensions: int = 2


class Attention(NamedTuple):
    backward: bool
    heads: int  # over the whole batch
    kv_heads: int
    queries: int
    keys: int
    head_dim: int
    causal: bool
    masked: bool
    dropout: bool
    backend: str | None = None
    rank: int = 4  # of the query
    contiguous: bool = True  # whether the last dimension of each input and of the mask is


class Rows(NamedTuple):
    """A kernel that gives each of `count` rows, or channels, to one thread block."""

    count: int  # type: ignore[assignment]
    length: int


class Work(NamedTuple):
    """A kernel. `kind` chooses its time model, and `shape` holds what that model needs.

    A work with several `launches` stands for that many equal kernels, and its figures are their
    sum. Tensors that share one kernel each take a fraction of a launch.
    """

    kind: str
    dtype: str
    flops: float
    moved_bytes: float
    elements: float = 0
    shape: Matmul | Convolution | Attention | Rows | None = None
    launches: float = 1

    @property
    def is_product(self) -> bool:
        """Whether its FLOPs are those of a matrix product, which count as the model's."""
        return isinstance(self.shape, (Matmul, Convolution, Attention))


def streaming(
    kind: str, elements: float, dtype: str, passes: float, flops_per_element: float = 0
) -> Work:
    """A kernel that reads or writes `elements` values `passes` times in all."""
    moved_bytes = elements * dtype_bytes(dtype) * passes
    return Work(kind, dtype, elements * flops_per_element, moved_bytes, elements)
