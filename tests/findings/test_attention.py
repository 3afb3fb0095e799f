"""Attention by hand or in the math backend, against twins that call the fused kernels."""

import inspect
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from dry_models import Lit, dry, live
from optracker import diagnose, dry_run, predict

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
sdpa = functional.scaled_dot_product_attention
HALF = {"precision": "bf16-mixed"}


class Layer(nn.Module):
    def __init__(self, attend, head):
        super().__init__()
        self.attend, self.head = attend, head
        self.qkv, self.out = nn.Linear(4 * head, 12 * head), nn.Linear(4 * head, 4 * head)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, self.head)).permute(2, 0, 3, 1, 4).unbind()
        return x + self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))


def traced(attend, depth=1, head=64):
    layers = lambda: nn.Sequential(*(Layer(attend, head) for _ in range(depth)))  # noqa: E731
    return dry(layers, 64, 1024, 4 * head)


def found(trace, kind="handwritten_attention", **what_ifs):
    return [each for each in diagnose(trace, "A100", **what_ifs) if each.kind == kind]


def check(mistake, twin, kind="handwritten_attention", **what_ifs):
    (finding,) = found(mistake, kind, **what_ifs)
    before, after = (predict(trace, "A100", **what_ifs) for trace in (mistake, twin))
    assert finding.saved_ms == pytest.approx(before.run_time_ms - after.run_time_ms, rel=0.25)
    saved_bytes = before.peak_memory_bytes - after.peak_memory_bytes
    assert finding.saved_bytes == pytest.approx(saved_bytes, rel=0.25)
    assert found(twin, kind, **what_ifs) == []
    return finding


def first_line(function):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + 1}"


def causal(q, k, v):
    scores = q @ k.transpose(-2, -1) * 0.125
    scores = scores.masked_fill(torch.ones(scores.shape[-2:]).tril() == 0, float("-inf"))
    return functional.dropout(scores.softmax(-1), 0.1) @ v


def by_einsum(q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q / 8, k)
    scores = scores - scores.amax(-1, keepdim=True).detach()
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


def padding(q):
    return torch.zeros(len(q), 1, 1, q.shape[2])


def by_bmm(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, (-1, 4))
    scores += padding(q)
    weights = scores.float().softmax(-1).to(v.dtype)
    return torch.bmm(weights.flatten(0, 1), v.flatten(0, 1)).view_as(q)


@pytest.mark.parametrize(
    ("by_hand", "fused", "depth"),
    [
        (causal, partial(sdpa, dropout_p=0.1, is_causal=True), 4),
        (by_einsum, sdpa, 1),
        (by_bmm, lambda q, k, v: sdpa(q, k, v, padding(q)), 1),
    ],
)
def test_attention_by_hand(by_hand, fused, depth):
    finding = check(traced(by_hand, depth), traced(fused, depth), **HALF)
    assert finding.source == first_line(by_hand)
    assert ("is_causal" in finding.message) == (by_hand is causal)


def test_attention_that_checkpointing_runs_again():
    pair = (traced(partial(checkpoint, f, use_reentrant=False)) for f in (by_einsum, sdpa))
    check(*pair, **HALF)


def test_a_live_trace_under_autocast():
    make = lambda: Lit(Layer(causal, 8))  # noqa: E731
    trace = live(make, lambda: torch.randn(2, 128, 32), **HALF)
    (finding,) = found(trace, batch_size=4096, data_wait_ms=0)
    assert finding.source == first_line(causal)


def test_multihead_attention_that_returns_its_weights():
    def with_weights(need_weights):
        def loss(net, x):
            return net(x, x, x, need_weights=need_weights)[0].mean()

        return dry(lambda: nn.MultiheadAttention(256, 4), 1024, 32, 256, loss=loss)

    assert "need_weights=False" in check(with_weights(True), with_weights(False), **HALF).message


def test_eager_attention_of_transformers():
    transformers = pytest.importorskip("transformers")

    def llama(implementation):
        sizes = {"hidden_size": 512, "intermediate_size": 512, "vocab_size": 64}
        heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 1}
        config = transformers.LlamaConfig(**sizes, **heads, attn_implementation=implementation)
        model = partial(transformers.LlamaForCausalLM, config)
        return dry_run(
            lambda: Lit(model(), lambda net, ids: net(ids, labels=ids).loss),
            lambda: torch.randint(64, (8, 2048)),
        )

    assert 'attn_implementation="sdpa"' in check(llama("eager"), llama("sdpa"), **HALF).message


@pytest.mark.parametrize("use", ["penalty", "kept", "capped", "over queries"])
def test_what_the_fused_kernels_cannot_do_is_left_alone(use):
    kept = []

    def attend(q, k, v):
        scores = (q @ k.mT).tanh() if use == "capped" else q @ k.mT
        weights = scores.softmax(-2 if use == "over queries" else -1)
        kept[:] = [weights.detach()] if use == "kept" else []
        return weights @ v + (weights.square().mean() if use == "penalty" else 0)

    assert found(traced(attend), **HALF) == []


def test_the_reasons_for_the_math_backend():
    def shared(q, k, v):
        return sdpa(q, k[:, :2], v[:, :2], enable_gqa=True)

    def repeated(q, k, v):
        return sdpa(q, k[:, :2].repeat_interleave(2, 1), v[:, :2].repeat_interleave(2, 1))

    def padded(*inputs):
        return sdpa(*(functional.pad(each, (0, 6)) for each in inputs), scale=50**-0.5)[..., :50]

    def limited(*backends):
        def attend(q, k, v):
            with sdpa_kernel(list(backends)) if backends else nullcontext():
                return sdpa(q, k, v, padding(q))

        return traced(attend)

    kind = "math_attention"
    finding = check(traced(shared), traced(repeated), kind, torch_version="2.8")
    assert "shared key and value heads in float32" in finding.message
    assert finding.source == first_line(shared)
    assert "head size is 50" in check(traced(sdpa, head=50), traced(padded, head=50), kind).message
    flash_only = limited(SDPBackend.FLASH_ATTENTION, SDPBackend.MATH)
    assert "flash takes no mask" in check(flash_only, limited(), kind, **HALF).message
