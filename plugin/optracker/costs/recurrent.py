"""RNNs as cuDNN runs them: one product for all inputs of a layer, then one for each time step."""

from collections.abc import Iterator
from typing import NamedTuple

from optracker.costs.arguments import argument, integer, integers, tensor, tensor_list
from optracker.costs.matmul import gemm
from optracker.costs.registry import fused_backward, rule
from optracker.costs.work import Matmul, Work, streaming
from optracker.trace import Call, TensorSpec, tensors_in

_NAMES = "lstm gru rnn_tanh rnn_relu"


class _Layer(NamedTuple):
    """One direction of one layer. `tokens` is the sum of the batch sizes over the time steps."""

    tokens: int
    steps: int
    inputs: int
    hidden: int
    gates: int  # the width of all gates together
    dtype: str


def _layers(call: Call) -> Iterator[_Layer]:
    x = tensor(call, 0)
    for nested in call.walk():  # on a GPU, autocast acts only on the call into cuDNN
        if nested.name == "aten::_cudnn_rnn" and nested.inputs:
            x = x._replace(dtype=tensor(nested, 0).dtype)
    packed = len(x.shape) == 2
    if packed:
        batch_sizes = argument(call, 1)
        tokens = x.shape[0]
        steps = batch_sizes.numel if isinstance(batch_sizes, TensorSpec) else len(integers(call, 1))
    else:
        tokens, steps = x.shape[0] * x.shape[1], x.shape[integer(call, 8, 0)]
    state = tensor_list(call, 1 + packed)
    hidden, cell = state[0].shape[-1], state[-1].shape[-1]
    directions = 2 if integer(call, 7 + packed, 0) else 1
    gates = cell * {"aten::lstm": 4, "aten::gru": 3}.get(call.name, 1)
    if hidden != cell:  # a projection is one more product of the hidden width
        yield _Layer(tokens * state[0].shape[0], steps, 0, hidden, cell, x.dtype)
    for position in range(min(state[0].shape[0], 1024)):
        inputs = x.shape[-1] if position < directions else hidden * directions
        yield _Layer(tokens, steps, inputs, hidden, gates, x.dtype)


def _in_each_step(layer: _Layer, n: int, k: int, passes: float) -> list[Work]:
    batch = -(-layer.tokens // layer.steps)
    product = gemm(Matmul(1, batch, n, k), layer.dtype, layer.steps)
    product = product._replace(kind="recurrence", flops=2 * layer.tokens * n * k)
    cell = streaming("rnn_cell", layer.tokens * layer.gates, layer.dtype, passes)
    return [product, cell._replace(launches=layer.steps)]


def _forward(layer: _Layer) -> list[Work]:
    inputs = gemm(Matmul(1, layer.tokens, layer.gates, layer.inputs), layer.dtype)
    return [inputs, *_in_each_step(layer, layer.gates, layer.hidden, passes=4)]


def _backward(layer: _Layer) -> list[Work]:
    tokens, _, inputs, hidden, gates, dtype = layer
    return [
        *_in_each_step(layer, hidden, gates, passes=4),
        gemm(Matmul(1, tokens, inputs, gates), dtype),
        gemm(Matmul(1, gates, inputs, tokens), dtype),
        gemm(Matmul(1, gates, hidden, tokens), dtype),
        streaming("reduction", tokens * gates, dtype, passes=1),
    ]


@rule(_NAMES)
def rnn(call: Call) -> list[Work]:
    return [work for layer in _layers(call) for work in _forward(layer)]


@fused_backward(_NAMES)
def rnn_backward(call: Call) -> list[Work]:
    return [work for layer in _layers(call) for work in _backward(layer)]


@rule("_cudnn_rnn_backward")
def cudnn_backward(call: Call) -> list[Work]:
    """The backward of an RNN in a GPU's trace. cuDNN's modes are two plain RNNs, LSTM and GRU."""
    name = ("rnn_relu", "rnn_tanh", "lstm", "gru")[integer(call, 10, 4)]
    x, states = tensor(call, 0), tuple(tensors_in(call.inputs[4:6]))
    packed = (argument(call, 18),) if len(x.shape) == 2 else ()
    flags = (argument(call, 17), argument(call, 14))  # bidirectional, batch first
    return rnn_backward(Call(f"aten::{name}", (x, *packed, states, *[None] * 5, *flags)))


@rule("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def cpu_layer(call: Call) -> list[Work]:
    x = tensor(call, 0)
    steps, batch, inputs = x.shape
    gates, hidden = tensor(call, 2).shape
    layer = _Layer(steps * batch, steps, inputs, hidden, gates, x.dtype)
    return _backward(layer) if call.name.endswith("_backward") else _forward(layer)


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell _thnn_fused_gru_cell_backward")
def cell(call: Call) -> list[Work]:
    gates = tensor(call, 0)
    return [streaming("elementwise", gates.numel, gates.dtype, passes=4, flops_per_element=4)]
