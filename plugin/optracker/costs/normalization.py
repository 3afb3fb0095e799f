"""Norms, softmax and losses: kernels that reduce a row and then rewrite it."""

import math

from optracker.costs.arguments import (
    argument,
    dimension_order,
    integer,
    integers,
    is_channels_last,
    is_dense,
    tensor,
)
from optracker.costs.registry import fused_backward, rule
from optracker.costs.work import Rows, Work, streaming
from optracker.trace import Call, TensorSpec


def by_rows(kind: str, x: TensorSpec, length: int, passes: float, flops: float = 5) -> Work:
    rows = Rows(x.numel // max(length, 1), length)
    return streaming(kind, x.numel, x.dtype, passes, flops)._replace(shape=rows)


def _made_contiguous(x: TensorSpec) -> list[Work]:
    """The copy that a norm's kernel makes of an input that is not row-major."""
    order = dimension_order(x)
    if is_dense(x) and list(order) == sorted(order, reverse=True):
        return []
    kind = "strided" if order[0] == max(order) else "transpose"
    return [streaming(kind, x.numel, x.dtype, passes=2)]


def _row_length(call: Call, x: TensorSpec, position: int) -> int:
    return math.prod(integers(call, position) or x.shape[-1:])


@rule("native_layer_norm rms_norm _fused_rms_norm")
def layer_norm(call: Call) -> list[Work]:
    x = tensor(call, 0)
    return [*_made_contiguous(x), by_rows("layer_norm", x, _row_length(call, x, 1), passes=2)]


def _layer_norm_backward(x: TensorSpec, length: int) -> list[Work]:
    """One kernel for the input's gradient and one for the weights'."""
    return [by_rows("layer_norm_backward", x, length, passes=5, flops=10)._replace(launches=2)]


@rule("native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm_backward(call: Call) -> list[Work]:
    grad, x = tensor(call, 0), tensor(call, 1)
    copies = _made_contiguous(grad) + _made_contiguous(x)
    return copies + _layer_norm_backward(x, _row_length(call, x, 2))


@fused_backward("rms_norm")
def rms_norm_backward(call: Call) -> list[Work]:
    x = tensor(call, 0)
    return _layer_norm_backward(x, _row_length(call, x, 1))


def _by_channels(kind: str, x: TensorSpec, passes: float) -> Work:
    if is_channels_last(x) or math.prod(x.shape[2:]) == 1:
        return streaming(f"{kind}_nhwc", x.numel, x.dtype, passes, flops_per_element=5)
    return by_rows(kind, x, x.numel // max(x.shape[1], 1), passes)


@rule("batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit")
def batch_norm(call: Call) -> list[Work]:
    x = tensor(call, 0)
    if integer(call, 5, 1):  # the statistics need a pass of their own
        return [_by_channels("batch_norm", x, passes=3)]
    kind = "batch_norm_eval_nhwc" if is_channels_last(x) else "batch_norm_eval"
    return [streaming(kind, x.numel, x.dtype, passes=2, flops_per_element=2)]


@rule("native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward")
def batch_norm_backward(call: Call) -> list[Work]:
    x = tensor(call, 1 if "native" in call.name else 0)
    return [_by_channels("batch_norm_backward", x, passes=5)]


@rule("native_group_norm native_group_norm_backward")
def group_norm(call: Call) -> list[Work]:
    """A GPU has no channels-last kernel for it."""
    x = tensor(call, 0)
    backward = call.name.endswith("_backward")
    groups = x.shape[1] if backward else integer(call, 6, 1)
    length = math.prod(x.shape[1:]) // max(groups, 1)
    moments = by_rows("group_moments", x, length, passes=1 + backward)
    apply = streaming("strided", x.numel, x.dtype, passes=2 + backward, flops_per_element=2)
    return [*_made_contiguous(x), moments._replace(launches=2), apply]


@rule("_softmax _log_softmax _safe_softmax _masked_softmax")
def softmax(call: Call) -> list[Work]:
    x = tensor(call, 0)
    length = x.shape[integer(call, 1, -1)] if x.shape else 1
    passes = 3 if argument(call, 2) is True else 2  # half in, fp32 out
    return [*_made_contiguous(x), by_rows("softmax", x, length, passes)]


@rule("_softmax_backward_data _log_softmax_backward_data")
def softmax_backward(call: Call) -> list[Work]:
    y = tensor(call, 1)
    length = y.shape[integer(call, 2, -1)] if y.shape else 1
    works = [by_rows("softmax_backward", y, length, passes=3)]
    if "log" not in call.name:  # it multiplies the gradient by the output in a kernel before
        works.append(streaming("elementwise", y.numel, y.dtype, passes=3, flops_per_element=1))
    return works


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(call: Call) -> list[Work]:
    return [streaming("gather", tensor(call, 1).numel, "int64", passes=2, flops_per_element=1)]


@rule("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(call: Call) -> list[Work]:
    x, target = tensor(call, 1), tensor(call, 2)
    return [streaming("fill", x.numel, x.dtype, 1), streaming("scatter", target.numel, "int64", 2)]


@rule("""mse_loss smooth_l1_loss huber_loss binary_cross_entropy soft_margin_loss
    multi_margin_loss multilabel_margin_loss_forward""")
def pointwise_loss(call: Call) -> list[Work]:
    x = tensor(call, 0)
    losses = streaming("elementwise", x.numel, x.dtype, passes=3, flops_per_element=3)
    return [losses, streaming("reduction", x.numel, x.dtype, passes=1, flops_per_element=1)]


@rule("binary_cross_entropy_with_logits")
def loss_with_logits(call: Call) -> list[Work]:
    x = tensor(call, 0)
    losses = streaming("elementwise", x.numel, x.dtype, passes=10, flops_per_element=6)
    return [losses._replace(launches=4), streaming("reduction", x.numel, x.dtype, passes=1)]


@rule("_weight_norm_interface _weight_norm_interface_backward")
def weight_norm(call: Call) -> list[Work]:
    weight = tensor(call, 0)
    return [by_rows("layer_norm", weight, math.prod(weight.shape[1:]), passes=3)]
