"""`fused_kernels`, against autograd functions that allocate as Liger's do, and by hand."""

from collections import Counter
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from dry_models import Lit
from optracker import OperationTracker, OpTrackerError, diagnose, dry_run, predict
from optracker.prediction import pipeline
from optracker.prediction.passes.fused.loss import chunks_of
from optracker.prediction.simulate.memory import WORKSPACE_BYTES
from tracing import track

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")

TOKENS, WIDTH, HIDDEN, CLASSES = 64, 32, 96, 512


def graph_of(trace, **what_ifs):
    return predict(trace, "H100", **{"fused_kernels": True} | what_ifs).timed_steps[0].graph


def kernels_in(graph, stage="forward"):
    names = Counter()
    for node in graph.nodes:
        if node.stage == stage and node.action.call.name.startswith("fused "):
            names[node.action.call.name.split()[1]] += graph.copies_of(node)
    return names


def tensor_bytes(step):
    return step.memory.allocated_bytes - WORKSPACE_BYTES


class LigerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.empty_like(ctx.saved_tensors[1])


class LigerGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        ctx.save_for_backward(gate, up)
        return torch.empty_like(gate)

    @staticmethod
    def backward(ctx, _):
        return ctx.saved_tensors


class Mlps(nn.Module):
    def __init__(self, is_fused):
        super().__init__()
        self.is_fused, self.stem = is_fused, nn.Linear(WIDTH, WIDTH)
        self.scales = nn.ParameterList(torch.ones(WIDTH) for _ in range(3))
        self.a, self.b, self.c = (
            nn.Linear(*sides) for sides in [(WIDTH, HIDDEN)] * 2 + [(HIDDEN, WIDTH)]
        )

    def forward(self, x):
        x = self.stem(x)
        for scale in self.scales:
            if self.is_fused:
                y = LigerNorm.apply(x, scale)
                x = x + self.c(LigerGate.apply(self.a(y), self.b(y)))
            else:
                y = scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
                x = x + self.c(functional.silu(self.a(y)) * self.b(y))
        return x


def test_norms_and_gates_keep_what_ligers_functions_keep():
    plain, real = (track(Mlps(each), torch.randn(1024, WIDTH)) for each in (False, True))
    fused, expected = predict(plain, "H100", fused_kernels=True), predict(real, "H100")
    assert tensor_bytes(fused) == pytest.approx(tensor_bytes(expected), rel=0.03)
    assert tensor_bytes(predict(plain, "H100")) > 1.3 * tensor_bytes(expected)
    assert any("no rotary embedding in" in note for note in fused.notes)

    assert expected.options.fused_kernels is True
    assert not kernels_in(graph_of(real))
    with pytest.raises(OpTrackerError, match="ran Liger's kernels"):
        predict(real, "H100", fused_kernels=False)


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, CLASSES, bias=False)
        self.loss, self.targets = loss, torch.zeros(TOKENS, dtype=torch.long)

    def forward(self, x):
        return self.loss(self.head(self.body(x)), self.targets)


def with_head(loss, is_frozen=False):
    model = Head(loss)
    model.head.requires_grad_(not is_frozen)
    return track(model, torch.randn(TOKENS, WIDTH))


def capped(logits, targets):
    return functional.cross_entropy((logits / 30).tanh() * 30, targets, label_smoothing=0.1)


def by_token(logits, targets):
    return functional.cross_entropy(logits, targets, reduction="none")


def with_accuracy(logits, targets):
    (logits.argmax(1) == targets).sum()
    return functional.cross_entropy(logits, targets)


@pytest.mark.parametrize(
    ("loss", "is_frozen", "matmuls"),
    [
        (functional.cross_entropy, False, 3),
        (functional.cross_entropy, True, 2),
        (capped, False, 3),
        (by_token, False, 4),
    ],
)
def test_the_loss_never_holds_more_than_a_chunk_of_the_logits(loss, is_frozen, matmuls):
    graph = graph_of(with_head(loss, is_frozen), fused_kernels="loss")
    own = [node for node in graph.nodes if node.action.call.name == "fused loss"]
    products = [work for node in own for work in node.action.works if work.is_product]
    assert [(work.flops, work.launches) for work in products] == matmuls * [
        (2 * TOKENS * WIDTH * CLASSES, CLASSES // WIDTH)
    ]
    made = {graph.values[value].elements for node in graph.nodes for value in node.writes}
    assert max(made) == (TOKENS if is_frozen else CLASSES) * WIDTH


def test_chunks_are_a_power_of_two_long():
    assert chunks_of(4 * 4096, 4096, 32000) == 8  # the example in Liger's source
    assert chunks_of(3000, 4096, 128256) == 24  # of 128 tokens
    assert chunks_of(100, 2048, 1000) == 1


def test_logits_that_a_metric_reads_stay_with_a_note():
    trace = with_head(with_accuracy)
    step = predict(trace, "H100", fused_kernels="loss")
    assert step.run_time_ms == predict(trace, "H100").run_time_ms
    assert any("also used by argmax at test_fused_kernels.py" in note for note in step.notes)


@pytest.mark.parametrize(
    ("framework", "loss", "has_logits"),
    [
        ("lightning", functional.cross_entropy, True),
        ("transformers", functional.cross_entropy, False),
        ("transformers", with_accuracy, True),
    ],
)
def test_only_the_trainer_validates_without_logits(framework, loss, has_logits):
    model, x = Head(loss), torch.randn(TOKENS, WIDTH)
    tracker = OperationTracker(model)
    with tracker.track(), torch.no_grad():
        model(x)
    trace = with_head(loss)
    facts = replace(trace.facts, framework=framework)
    trace = replace(trace, facts=facts, validation=tracker.get_tracked_trace().records)
    step = predict(trace, "H100", fused_kernels="loss")
    graph = pipeline.graph_after(trace, 1, step.options, step.device, "fused_kernels")
    made = {graph.values[value].elements for node in graph.nodes for value in node.writes}
    assert (TOKENS * CLASSES in made) == has_logits
    assert any("Validation" in note for note in step.notes) == (framework == "lightning")


def by_halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def as_complex(x, cos, sin):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(cos, sin))


def centred(x, *_):
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(x.var(-1, keepdim=True) + 1e-5)


def over_the_batch(x, *_):
    return x * torch.rsqrt(x.pow(2).mean(0) + 1e-5)


@pytest.mark.parametrize(
    ("function", "kinds"),
    [(by_halves, ["rotary"]), (as_complex, ["rotary"]), (centred, ["norm"]), (over_the_batch, [])],
)
def test_other_ways_to_write_a_layer(function, kinds):
    tables = torch.ones(2, TOKENS, CLASSES // 2)
    graph = graph_of(with_head(lambda x, _: function(x, *tables)))
    assert list(kernels_in(graph)) == list(kernels_in(graph, "backward")) == kinds


@cache
def decoder(family, layers=1, is_checkpointed=False):
    sizes = {"hidden_size": 512, "num_attention_heads": 4, "vocab_size": 65536, "use_cache": False}
    if family != "gpt2":
        sizes |= {"intermediate_size": 1024, "num_key_value_heads": 2, "head_dim": 128}
    if family == "qwen3_moe":
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}

    def module():
        config = transformers.AutoConfig.for_model(family, num_hidden_layers=layers, **sizes)
        net = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        if is_checkpointed:
            net.gradient_checkpointing_enable()
        return Lit(net, lambda net, x: net(input_ids=x, labels=x).loss, torch.optim.SGD)

    return dry_run(module, lambda: torch.zeros(16, 1024, dtype=torch.long))


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("gemma", {"norm": 3, "rotary": 1, "gate": 1}),
        ("gpt2", {"norm": 3}),
        ("qwen3_moe", {"norm": 5, "rotary": 1, "gate": 1, "routing": 1}),
    ],
)
def test_the_layers_of_transformers_models_are_found(family, expected):
    for what_ifs in ({}, {"precision": "bf16-mixed", "gpus": 2, "strategy": "fsdp"}):
        found = kernels_in(graph_of(decoder(family), **what_ifs))
        assert found.pop("loss")
        assert found == expected


def test_a_recorded_checkpoint_is_fused_as_the_what_if_is():
    real = predict(decoder("gemma", is_checkpointed=True), "H100", fused_kernels=True)
    changed = predict(decoder("gemma"), "H100", fused_kernels=True, checkpointing="full")
    assert kernels_in(real.timed_steps[0].graph, "rerun") == {"norm": 2, "rotary": 1, "gate": 1}
    assert changed.device_time_ms == pytest.approx(real.device_time_ms, rel=0.03)
    assert tensor_bytes(changed) == pytest.approx(tensor_bytes(real), rel=0.03)


@pytest.mark.parametrize("what_ifs", [{}, {"compile": True, "gpus": 2, "tensor_parallel": 2}])
def test_folded_blocks_are_fused_as_whole_ones_are(what_ifs, monkeypatch):
    trace = decoder("llama", 6)
    folded = predict(trace, "H100", fused_kernels=True, **what_ifs)
    monkeypatch.setattr(pipeline, "fold_blocks", lambda graph: graph)
    whole = predict(replace(trace), "H100", fused_kernels=True, **what_ifs)
    assert folded.timed_steps[0].graph.folds and not whole.timed_steps[0].graph.folds
    assert folded.run_time_ms == pytest.approx(whole.run_time_ms)
    assert tensor_bytes(folded) == pytest.approx(tensor_bytes(whole))


def test_liger_is_advised_once_and_only_where_it_works():
    def advised(family, gpu, **what_ifs):
        found = diagnose(decoder(family), gpu, **what_ifs)
        return [each.kind for each in found if "liger-kernel" in each.message]

    assert advised("gemma", "L4", batch_size=32) == ["logits"]
    assert advised("gemma", "H100") == ["fused_kernels"]
    assert not advised("gemma", "L4", fused_kernels=True)
    assert not advised("gpt2", "L4")
    assert not advised("gemma", "P100")
