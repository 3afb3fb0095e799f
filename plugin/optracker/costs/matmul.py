"""Matrix products. `linear`, `matmul` and `einsum` reach these through their nested calls."""

import math

from optracker.costs.arguments import has_tensor, tensor
from optracker.costs.registry import rule
from optracker.costs.work import Matmul, Work, streaming
from optracker.trace import Call, TensorSpec, dtype_bytes, tensors_in


def gemm(shape: Matmul, dtype: str, launches: int = 1) -> Work:
    batch, m, n, k, _ = shape
    flops = 2 * batch * m * n * k * launches
    moved_bytes = batch * (m * k + k * n + m * n) * dtype_bytes(dtype) * launches
    return Work("gemm", dtype, flops, moved_bytes, batch * m * n * launches, shape, launches)


def _row_length(matrix: TensorSpec) -> int:
    return max(matrix.strides[-2:]) if matrix.strides else matrix.shape[-1]


def _product(left: TensorSpec, right: TensorSpec) -> Work:
    *batch, m, k = left.shape
    n = right.shape[-1]
    row_lengths = (_row_length(left), _row_length(right), n)
    aligned = all(length * dtype_bytes(left.dtype) % 16 == 0 for length in row_lengths)
    return gemm(Matmul(math.prod(batch), m, n, k, aligned), left.dtype)


@rule("mm bmm")
def mm(call: Call) -> list[Work]:
    return [_product(tensor(call, 0), tensor(call, 1))]


@rule("addmm addmm_ _addmm_activation baddbmm baddbmm_ addbmm addbmm_")
def addmm(call: Call) -> list[Work]:
    product = _product(tensor(call, 1), tensor(call, 2))
    # A bias rides in the epilogue; a whole matrix is first copied into the output.
    if has_tensor(call, 0) and len(tensor(call, 0).shape) > 1:
        return [streaming("elementwise", product.elements, product.dtype, passes=3), product]
    return [product]


@rule("_grouped_mm _scaled_grouped_mm transformers::grouped_mm_fallback")
def grouped_mm(call: Call) -> list[Work]:
    """The experts of a mixture, taken to share their tokens evenly."""
    left, right = tensor(call, 0), tensor(call, 1)
    m, k, n = left.shape[-2], left.shape[-1], right.shape[-1]
    if len(right.shape) == 3:
        groups = right.shape[0]
        m = m if len(left.shape) == 3 else -(-m // groups)
    elif len(left.shape) == 3:
        groups = left.shape[0]
        n = -(-n // groups)
    else:  # the weights' gradient: the tokens are what is summed over
        groups = tensors_in(call.inputs)[-1].numel
        k = -(-k // groups)
    return [gemm(Matmul(groups, m, n, k), left.dtype)]


@rule("transformers::grouped_mm_fallback_backward")
def grouped_mm_backward(call: Call) -> list[Work]:
    """The gradients of the tokens and of the weights, from the arguments of the forward call."""
    rows, (groups, k, n) = tensor(call, 0).shape[0], tensor(call, 1).shape
    m, dtype = -(-rows // groups), tensor(call, 0).dtype
    return [gemm(Matmul(groups, m, k, n), dtype), gemm(Matmul(groups, k, n, m), dtype)]


@rule("mv addmv addmv_")
def mv(call: Call) -> list[Work]:
    matrix = tensor(call, 0 if call.name == "aten::mv" else 1)
    m, k = matrix.shape
    return [gemm(Matmul(1, m, 1, k), matrix.dtype)]


@rule("dot vdot")
def dot(call: Call) -> list[Work]:
    vector = tensor(call, 0)
    return [streaming("reduction", vector.numel, vector.dtype, passes=2, flops_per_element=2)]
