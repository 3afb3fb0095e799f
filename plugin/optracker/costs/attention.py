"""Scaled dot-product attention, as one fused kernel each way."""

import math

from optracker.costs.arguments import has_tensor, integer, number, tensor
from optracker.costs.matmul import gemm
from optracker.costs.registry import fused_backward, rule
from optracker.costs.work import Attention, Matmul, Rows, Work, streaming
from optracker.trace import Call, TensorSpec, dtype_bytes, tensors_in

SDPA = "aten::scaled_dot_product_attention"

_FLEX_BLOCK = 128

# The positions of the query, the mask, the dropout probability and the causal flag.
_ABSENT = 99
_SIGNATURES = {
    "scaled_dot_product_attention": (0, 3, 4, 5),
    "_scaled_dot_product_flash_attention": (0, _ABSENT, 3, 4),
    "_scaled_dot_product_flash_attention_backward": (1, _ABSENT, 10, 11),
    "_scaled_dot_product_flash_attention_for_cpu": (0, 5, 3, 4),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (1, 8, 6, 7),
    "_scaled_dot_product_efficient_attention": (0, 3, 5, 6),
    "_scaled_dot_product_efficient_attention_backward": (1, 4, 9, 11),
    "_scaled_dot_product_cudnn_attention": (0, 3, 5, 6),
    "_scaled_dot_product_cudnn_attention_backward": (1, 8, 13, 14),
}


def attend(shape: Attention, dtype: str) -> Work:
    scores: float = shape.heads * shape.queries * shape.keys
    if shape.causal:
        square = min(shape.queries, shape.keys)
        scores = shape.heads * square * (shape.queries - square / 2)
    rows = 2 * shape.heads * shape.queries + 2 * shape.kv_heads * shape.keys
    passes = 2 if shape.backward else 1
    flops = 4 * scores * shape.head_dim * passes
    moved_bytes = rows * shape.head_dim * dtype_bytes(dtype) * passes
    return Work("attention", dtype, flops, moved_bytes, scores, shape)


def has_window(shape: Attention) -> bool:
    return shape.backend == "flash" and shape.keys < shape.queries


def lengthened(shape: Attention, queries: int, keys: int) -> Attention:
    """The same attention at other lengths. Under a window, `shape.keys` are those of a query."""
    if shape.backend == "flex" and abs(2 * shape.keys - shape.queries - _FLEX_BLOCK) < 2:
        keys = min((queries + _FLEX_BLOCK) // 2, queries)  # causal, in whole blocks
    if not has_window(shape):
        return shape._replace(queries=queries, keys=keys)
    # The first queries see less than the window, so that their mean is w - w * (w - 1) / 2q.
    middle = shape.queries + 0.5
    window = min(middle - math.sqrt(max(middle**2 - 2 * shape.queries * shape.keys, 0)), queries)
    keys = max(round(window - window * (window - 1) / (2 * queries)), 1)
    kv_heads = max(round(shape.kv_heads * shape.keys * queries / shape.queries / keys), 1)
    return shape._replace(queries=queries, keys=keys, kv_heads=kv_heads)


def _has_dense_rows(spec: TensorSpec) -> bool:
    return not spec.strides or spec.shape[-1] == 1 or spec.strides[-1] == 1


def _read(call: Call, backward: bool) -> list[Work]:
    first, mask, dropout, causal = _SIGNATURES[call.name.removeprefix("aten::")]
    query, key, value = (tensor(call, first + offset) for offset in range(3))
    shape = Attention(
        backward=backward,
        heads=math.prod(query.shape[:-2]),
        kv_heads=math.prod(key.shape[:-2]),
        queries=query.shape[-2],
        keys=key.shape[-2],
        head_dim=(query.shape[-1] + value.shape[-1]) // 2,
        causal=bool(integer(call, causal, 0)),
        masked=has_tensor(call, mask),
        dropout=number(call, dropout, 0) > 0,
        rank=len(query.shape),
        contiguous=all(_has_dense_rows(spec) for spec in tensors_in(call.inputs[first:][:4])),
    )
    return [attend(shape, query.dtype)]


@rule(" ".join(_SIGNATURES))
def attention(call: Call) -> list[Work]:
    return _read(call, backward=call.name.endswith("_backward"))


@fused_backward("scaled_dot_product_attention")
def attention_backward(call: Call) -> list[Work]:
    return _read(call, backward=True)


@rule("optracker::flex_attention optracker::flex_attention_backward")
def flex_attention(call: Call) -> list[Work]:
    """A dry run's stand-in. Its last argument is the share of the scores that the mask keeps."""
    backward = call.name.endswith("_backward")
    inputs = call.inputs[backward : backward + 3]
    ((*_, shape, _),) = _read(Call(SDPA, inputs), backward)
    assert isinstance(shape, Attention)
    keys = max(round(shape.keys * number(call, -1, 1.0)), 1)
    return [attend(shape._replace(keys=keys, backend="flex"), tensor(call, backward).dtype)]


@rule("optracker::flash_attention optracker::flash_attention_backward")
def flash_attention(call: Call) -> list[Work]:
    """A dry run's stand-in. It is told a document's queries, and the keys that each one sees."""
    backward = call.name.endswith("_backward")
    query, key, value = (tensor(call, backward + offset) for offset in range(3))
    queries, keys = (max(number(call, at, 1), 1) for at in (-4, -3))
    query_rows, key_rows = math.prod(query.shape[:-1]), math.prod(key.shape[:-1])
    heads = max(round(query_rows / queries), 1)
    stretch = math.sqrt(query_rows / queries / heads)  # keeps the number of scores
    shape = Attention(
        backward=backward,
        heads=heads,
        kv_heads=max(round(key_rows / keys), 1),
        queries=max(round(queries * stretch), 1),
        keys=max(round(keys * stretch), 1),
        head_dim=(query.shape[-1] + value.shape[-1]) // 2,
        causal=bool(integer(call, -2, 0)),
        masked=False,
        dropout=bool(integer(call, -1, 0)),
        backend="flash",
    )
    return [attend(shape, query.dtype)]


def unfused(shape: Attention, dtype: str, compute_dtype: str) -> list[Work]:
    """The kernels of torch's math backend, which writes the whole score matrix."""
    heads, queries, keys, head_dim = shape.heads, shape.queries, shape.keys, shape.head_dim
    scores = heads * queries * keys
    operands = heads * (queries + keys) * head_dim
    aligned = keys * dtype_bytes(compute_dtype) % 16 == 0
    to_scores = gemm(Matmul(heads, queries, keys, head_dim, aligned), compute_dtype)
    from_scores = gemm(Matmul(heads, queries, head_dim, keys, aligned), compute_dtype)
    rows = Rows(heads * queries, keys)
    # It scales the query and the key, and copies all three operands to make them one batch.
    copies = streaming("strided", 2.5 * operands, compute_dtype, passes=2)._replace(launches=5)
    works = [to_scores, from_scores, copies]
    if compute_dtype != dtype:
        works.append(streaming("cast", 2 * operands, dtype, passes=3)._replace(launches=4))
    if shape.dropout:
        works.append(streaming("dropout", scores, compute_dtype, passes=2.25))
    if shape.backward:
        softmax = streaming("softmax_backward", scores, compute_dtype, passes=6)
        return [*works, to_scores, from_scores, softmax._replace(shape=rows)]
    if shape.causal or shape.masked:
        works.append(streaming("strided", scores, compute_dtype, passes=2))
    # The safe softmax also looks for rows that are masked whole, and zeroes them.
    check = streaming("strided", scores, compute_dtype, passes=3.5)._replace(launches=3)
    return [*works, streaming("softmax", scores, compute_dtype, 2)._replace(shape=rows), check]


@rule("_transform_bias_rescale_qkv")
def split_heads(call: Call) -> list[Work]:
    packed = tensor(call, 0)
    return [streaming("strided", packed.numel, packed.dtype, passes=2, flops_per_element=1)]
