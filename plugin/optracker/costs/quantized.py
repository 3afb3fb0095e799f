"""Numbers in eight bits or fewer: the operators of bitsandbytes, and the matmuls that take them."""

from optracker.costs.arguments import scalar_type, sized, tensor
from optracker.costs.matmul import gemm
from optracker.costs.registry import rule
from optracker.costs.work import Matmul, Work, streaming
from optracker.trace import Call, TensorSpec, dtype_bytes, tensors_in

NF4_BYTES = 0.5 + 1 / 64 + 4 / (64 * 256)
"""For each weight: half a byte, a byte of scale for 64, and a float of scale for 256 of those."""


def dequantize(elements: float, bytes_each: float, dtype: str) -> Work:
    return Work(
        "dequantize", dtype, elements, elements * (bytes_each + dtype_bytes(dtype)), elements
    )


def quantize_rows(elements: float, dtype: str) -> list[Work]:
    """The work of quantizing rows, which starts by looking for the columns that hold outliers."""
    search = streaming("elementwise", elements, dtype, 4)._replace(launches=4)
    return [search, streaming("cast", elements, dtype, 1.5)]


def in_8_bits(product: Work, dtype: str, result: str) -> Work:
    assert isinstance(product.shape, Matmul)
    batch, m, n, k, _ = product.shape
    moved_bytes = batch * (m * k + k * n + m * n * dtype_bytes(result)) * product.launches
    return product._replace(dtype=dtype, moved_bytes=moved_bytes)


@rule("bitsandbytes::dequantize_4bit")
def dequantize_4bit(call: Call) -> list[Work]:
    return [dequantize(2 * tensor(call, 0).size_bytes, NF4_BYTES, scalar_type(call, 5, "bfloat16"))]


@rule("bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit")
def gemm_4bit(call: Call) -> list[Work]:
    x, weights = tensor(call, 0), sized(call, 2)
    k = x.shape[-1]
    product = gemm(Matmul(1, x.numel // k, weights // k, k), x.dtype)
    return [dequantize(weights, NF4_BYTES, x.dtype), product]


@rule("""bitsandbytes::dequantize_blockwise bitsandbytes::quantize_blockwise
    bitsandbytes::quantize_4bit bitsandbytes::int8_vectorwise_dequant""")
def convert_blocks(call: Call) -> list[Work]:
    return [dequantize(tensor(call, 0).numel, 1, "float32")]


@rule("bitsandbytes::int8_vectorwise_quant")
def int8_rows(call: Call) -> list[Work]:
    return quantize_rows(tensor(call, 0).numel, tensor(call, 0).dtype)


def _int8_product(call: Call, first: int) -> Work:
    x, weight = tensor(call, first), tensor(call, first + 1)
    n, k = weight.shape
    return in_8_bits(gemm(Matmul(1, x.numel // k, n, k), "int8"), "int8", "int32")


@rule("bitsandbytes::int8_linear_matmul")
def int8_matmul(call: Call) -> list[Work]:
    return [_int8_product(call, 0)]


@rule("bitsandbytes::int8_scaled_mm bitsandbytes::int8_mixed_scaled_mm")
def int8_scaled_matmul(call: Call) -> list[Work]:
    product = _int8_product(call, 1 if "mixed" in call.name else 0)
    return [product, streaming("cast", product.elements, "float16", 3)]


@rule("bitsandbytes::int8_mm_dequant")
def int8_result(call: Call) -> list[Work]:
    return [streaming("cast", tensor(call, 0).numel, "float16", 3)]


def update_in_8_bits(weight: TensorSpec, passes: float) -> Work:
    """An 8-bit update looks each new state up in a table of 256 values, as slowly as a sort."""
    return streaming("sort", weight.numel, weight.dtype, passes / 2)


@rule("bitsandbytes::optimizer_update_8bit_blockwise")
def update_8_bit(call: Call) -> list[Work]:
    weight = tensor(call, 2)
    return [update_in_8_bits(weight, 3 + 4 / dtype_bytes(weight.dtype))]


@rule("bitsandbytes::optimizer_update_32bit")
def update_32_bit(call: Call) -> list[Work]:
    return [streaming("elementwise", tensor(call, 2).numel, "float32", 7)]


@rule("_scaled_mm _scaled_mm_v2 _int_mm")
def scaled_matmul(call: Call) -> list[Work]:
    left, right = tensor(call, 0), tensor(call, 1)
    m, k = left.shape
    product = in_8_bits(
        gemm(Matmul(1, m, right.shape[1], k), left.dtype),
        left.dtype,
        "int32" if left.dtype == "int8" else "bfloat16",
    )
    has_rows = any(spec.numel > 1 for spec in tensors_in(call.inputs[2:3]))
    return [product._replace(kind="gemm_rowwise") if has_rows else product]
