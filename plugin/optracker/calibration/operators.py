"""The operators that calibration times, each set up as a call without arguments.

`prediction.timed_operators` has the kernels that the model expects of the same names and sizes.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Run = Callable[[], object]
Random = Callable[..., Tensor]  # makes a tensor of some shape, in the format and on the GPU to time

LAYERS = 32


def _pass(forward: Callable[[], Tensor], inputs: Sequence[Tensor], backward: bool) -> Run:
    """The forward pass as training runs it, or the gradients of `inputs` alone."""
    for tensor in inputs:
        tensor.requires_grad_()
    if not backward:
        return forward
    output = forward()
    return partial(torch.autograd.grad, output, inputs, torch.randn_like(output), retain_graph=True)


def _laid_out(image: Tensor, channels_last: int) -> Tensor:
    return image.to(memory_format=torch.channels_last) if channels_last else image


def _matmul(random: Random, batch: int, m: int, n: int, k: int) -> Run:
    left, right = random(batch, m, k).squeeze(0), random(batch, n, k).squeeze(0)
    return partial(torch.matmul, left, right.mT)


def _convolution(
    gradient: str | None,
    random: Random,
    batch: int,
    in_channels: int,
    out_channels: int,
    groups: int,
    side: int,
    window: int,
    stride: int,
    channels_last: int,
) -> Run:
    x = _laid_out(random(batch, in_channels, side, side), channels_last)
    weight = _laid_out(random(out_channels, in_channels // groups, window, window), channels_last)
    forward = partial(functional.conv2d, x, weight, None, stride, window // 2, groups=groups)
    return _pass(forward, [x if gradient == "input" else weight], backward=gradient is not None)


def _attention(
    backend: SDPBackend,
    backward: bool,
    random: Random,
    batch: int,
    heads: int,
    length: int,
    head_dim: int,
    causal: int,
) -> Run:
    query, key, value = (random(batch, heads, length, head_dim) for _ in range(3))

    def forward() -> Tensor:
        with sdpa_kernel(backend):
            return functional.scaled_dot_product_attention(
                query, key, value, is_causal=bool(causal)
            )

    return _pass(forward, [query, key, value], backward)


def _batch_norm(
    backward: bool, random: Random, batch: int, channels: int, side: int, channels_last: int
) -> Run:
    x = _laid_out(random(batch, channels, side, side), channels_last)
    norm = nn.BatchNorm2d(channels, device=x.device)  # its weights stay fp32, as under autocast
    return _pass(partial(norm, x), [x, *norm.parameters()], backward)


def _layer_norm(backward: bool, random: Random, rows: int, length: int) -> Run:
    x, weight, bias = random(rows, length), random(length), random(length)
    forward = partial(functional.layer_norm, x, (length,), weight, bias)
    return _pass(forward, [x, weight, bias], backward)


def _softmax(backward: bool, random: Random, rows: int, length: int) -> Run:
    x = random(rows, length)
    return _pass(partial(x.softmax, -1), [x], backward)


def _rnn(
    kind: type[nn.LSTM | nn.GRU],
    backward: bool,
    random: Random,
    batch: int,
    length: int,
    hidden: int,
) -> Run:
    x = random(length, batch, hidden)
    rnn = kind(hidden, hidden, device=x.device, dtype=x.dtype)
    return _pass(lambda: rnn(x)[0], [x, *rnn.parameters()], backward)


def _adam(fused: bool, random: Random, tensors: int, elements: int) -> Run:
    weights = [random(elements) for _ in range(tensors)]
    for weight in weights:
        weight.grad = random(elements)
    return torch.optim.Adam(weights, foreach=not fused, fused=fused).step


def tiny_layers(random: Random) -> Run:
    """A step of `LAYERS` layers that are so small that only the host's time counts."""
    x = random(8, 8).requires_grad_()
    layers = (layer for _ in range(LAYERS) for layer in (nn.Linear(8, 8), nn.ReLU()))
    model = nn.Sequential(*layers).to(x.device)

    def step() -> None:
        model.zero_grad()
        model(x).sum().backward()

    return step


def _both_ways(name: str, set_up: Callable[..., Run], *first: object) -> dict[str, partial[Run]]:
    return {name: partial(set_up, *first, False), f"{name}_backward": partial(set_up, *first, True)}


SET_UP: dict[str, Callable[..., Run]] = {
    "matmul": _matmul,
    "convolution": partial(_convolution, None),
    "convolution_input_grad": partial(_convolution, "input"),
    "convolution_weight_grad": partial(_convolution, "weight"),
    **_both_ways("flash_attention", _attention, SDPBackend.FLASH_ATTENTION),
    **_both_ways("efficient_attention", _attention, SDPBackend.EFFICIENT_ATTENTION),
    **_both_ways("cudnn_attention", _attention, SDPBackend.CUDNN_ATTENTION),
    **_both_ways("lstm", _rnn, nn.LSTM),
    **_both_ways("gru", _rnn, nn.GRU),
    **_both_ways("batch_norm", _batch_norm),
    **_both_ways("layer_norm", _layer_norm),
    **_both_ways("softmax", _softmax),
    "add": lambda random, rows, length: partial(
        torch.add, random(rows, length), random(rows, length)
    ),
    "add_bias": lambda random, rows, length: partial(
        torch.add, random(rows, length), random(length)
    ),
    "sum": lambda random, rows, length: partial(torch.sum, random(rows, length), 0),
    "foreach_adam": partial(_adam, False),
    "fused_adam": partial(_adam, True),
}
