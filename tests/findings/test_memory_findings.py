"""Findings about memory, each on a job with one mistake and on its mended twin."""

import linecache
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dry_models import Lit, live
from optracker import diagnose, dry_run, predict
from optracker.trace.growth import Growth

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")

WIDTH, VOCABULARY, GIB = 1024, 2**17, 2**30
MIXED = {"precision": "bf16-mixed"}
KINDS = {
    *("growth", "logits", "huge_temporary", "fp32_weights", "unquantized_weights", "batch_size"),
    *("checkpointing", "needless_checkpointing", "idle_checkpointing"),
}


def traced(make_net, loss, *shape):
    def optimizer(weights):
        return torch.optim.AdamW([each for each in weights if each.requires_grad], fused=True)

    return dry_run(lambda: Lit(make_net(), loss, optimizer), lambda: torch.randn(shape))


def kinds(trace, gpu="L4", **what_ifs):
    return {each.kind for each in diagnose(trace, gpu, **what_ifs)} & KINDS


def check(kind, mistake, twin, gpu="L4", code=None, **what_ifs):
    [found] = [each for each in diagnose(mistake, gpu, **what_ifs)[:3] if each.kind == kind]
    before, after = (predict(trace, gpu, **what_ifs) for trace in (mistake, twin))
    saved_bytes = max(before.peak_memory_bytes - after.peak_memory_bytes, 0)
    assert found.saved_bytes == pytest.approx(saved_bytes, rel=0.25)
    if not saved_bytes:
        assert found.saved_ms == pytest.approx(before.run_time_ms - after.run_time_ms, rel=0.25)
    if code:
        file, _, number = found.source.rpartition(":")
        assert code in linecache.getline(file, int(number))
    assert kind not in kinds(twin, gpu, **what_ifs)
    return found


def chunked(function, *tensors):
    chunks = zip(*(tensor.chunk(8) for tensor in tensors), strict=True)
    return sum(checkpoint(function, *each, use_reentrant=False) for each in chunks)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.teacher = nn.Linear(WIDTH, VOCABULARY).requires_grad_(False)


def cross_entropy(net, hidden, x):
    logits = net.head(hidden)
    return functional.cross_entropy(logits.float(), x.argmax(1))


def by_hand(net, hidden, x):
    logits = (hidden @ net.head.weight.T / 30).tanh() * 30
    return -logits.log_softmax(1).gather(1, x.argmax(1, keepdim=True)).mean()


def distilled(net, hidden, x):
    wanted = net.teacher(x).softmax(1)
    return functional.kl_div(net.head(hidden).log_softmax(1), wanted, reduction="batchmean")


def distances(net, hidden, x):
    differences = hidden[:, None] - net.head.weight[:256].detach()
    return differences.square().sum(2).min(1).values.mean()


@pytest.mark.parametrize(
    ("loss", "kind", "code"),
    [
        (cross_entropy, "logits", "cross_entropy("),
        (by_hand, "logits", "log_softmax("),
        (distilled, "logits", "kl_div("),
        (distances, "huge_temporary", "differences ="),
    ],
)
def test_a_huge_temporary_is_computed_in_chunks(loss, kind, code):
    mistake = traced(Heads, lambda net, x: loss(net, net.body(x), x), 16411, WIDTH)
    twin = traced(Heads, lambda net, x: chunked(partial(loss, net), net.body(x), x), 16411, WIDTH)
    assert check(kind, mistake, twin, code=code, **MIXED).saving.makes_fit


class Stack(nn.Module):
    """Its switch works as that of transformers does."""

    def __init__(self, switch=False, width=WIDTH, norm=nn.LayerNorm):
        super().__init__()
        self.gradient_checkpointing = switch
        self.blocks = nn.ModuleList(
            nn.Sequential(norm(width), nn.Linear(width, width), nn.GELU()) for _ in range(6)
        )

    def forward(self, x):
        for block in self.blocks:
            is_on = self.gradient_checkpointing and self.training
            x = checkpoint(block, x, use_reentrant=False) if is_on else block(x)
        return x


@cache
def stack(switch=False, training=True, norm=nn.LayerNorm):
    return traced(lambda: Stack(switch, norm=norm).train(training), None, 6 * 2**16, WIDTH)


def test_checkpointing_is_missing_only_where_the_job_does_not_fit():
    check("checkpointing", stack(), stack(True))
    assert not kinds(stack(), "H100")


def test_checkpointing_is_needless_where_the_job_fits_without():
    check("needless_checkpointing", stack(True), stack(), "H100", **MIXED)
    assert not kinds(stack(True))


def test_eval_mode_switches_checkpointing_off():
    assert check("idle_checkpointing", stack(True, False), stack(True)).module == "net"
    assert kinds(stack(True, False), "H100") == {"idle_checkpointing"}
    trace = live(lambda: Lit(Stack(True, 8).eval()), lambda: torch.randn(2, 8))
    assert trace.facts.idle_checkpointed_modules == ("net",)


def test_a_batch_is_split_unless_its_samples_are_mixed():
    [found] = [each for each in diagnose(stack(), "L4") if each.kind == "batch_size"]
    assert found.lead.fix.what_ifs == {"batch_size": 3 * 2**16, "accumulation": 2}
    assert "batch_size" not in kinds(stack(norm=nn.BatchNorm1d))


class Taught(nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.student = nn.Linear(8 * WIDTH, 8, bias=False)
        self.teacher = Stack(width=8 * WIDTH).to(dtype).requires_grad_(False)


def teach(net, x, autocasts=True):
    with torch.autocast("cuda", torch.bfloat16):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
            features = net.teacher(x)
        return net.student(features).square().mean()


def average(net, x):
    for weight in net.teacher.parameters():
        weight.mul_(0.99)
    return teach(net, x)


def test_frozen_weights_are_loaded_in_half_only_where_that_works():
    def job(loss, dtype=torch.float32):
        return traced(partial(Taught, dtype), loss, 64, 8 * WIDTH)

    found = check("fp32_weights", job(teach), job(teach, torch.bfloat16))
    assert found.module == "net.teacher.blocks" and found.changes_arithmetic
    assert not kinds(job(average)) and not kinds(job(partial(teach, autocasts=False)))


def test_weights_that_quantization_has_skipped_are_named():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(64, WIDTH, WIDTH), requires_grad=False)
            self.out = nn.Linear(WIDTH, WIDTH).requires_grad_(False)

        def forward(self, x):
            return self.out(x @ self.weight)

    def make():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(Experts() for _ in range(8)))

    found = diagnose(traced(make, None, 64, 4, WIDTH), "L4", quantize="nf4")
    [saved_bytes] = [each.saved_bytes for each in found if each.kind == "unquantized_weights"]
    # Of 2 GiB an eighth stays, and the layer that runs is expanded again.
    assert saved_bytes == pytest.approx((2 - 0.25 - 0.25) * GIB, rel=0.15)


def test_growth_is_told_with_the_step_at_which_the_gpu_is_full():
    trace = stack()
    kept = Growth(2**22, "never", source="train.py:58", holder="self.outputs")
    leaking = replace(trace, facts=replace(trace.facts, growth=(kept,), planned_steps=10**5))
    step = predict(trace, "H100")
    full = int((step.device.memory_gib * GIB - step.peak_memory_bytes) // 2**22) + 1
    found = diagnose(leaking, "H100")[0]
    assert (found.kind, found.source, found.saved_bytes) == ("growth", "train.py:58", 2**22)
    assert found.message.startswith(
        f"self.outputs grows by 4.0 MiB in every step, so the GPU is full near step {full:,}."
    )
