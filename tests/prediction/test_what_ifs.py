"""Each single-GPU what-if, against a trace of the real thing."""

import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import what_if_models as models
from dry_models import Lit
from optracker import OperationTracker, OpTrackerError, dry_run, load_trace, predict
from optracker.costs.quantized import NF4_BYTES
from tracing import leaf, track
from what_if_models import MODELS, checkpointed, reentrant, traced

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")
each_model = pytest.mark.parametrize("model", MODELS)


def assert_alike(source, what_ifs, real, **shared):
    for precision in ("32-true", "bf16-mixed"):
        changed = predict(source, "H100", precision=precision, **what_ifs, **shared)
        expected = predict(real, "H100", precision=precision, **shared)
        assert changed.run_time_ms == pytest.approx(expected.run_time_ms, rel=0.03)
        assert changed.device_time_ms == pytest.approx(expected.device_time_ms, rel=0.03)
        assert changed.model_flops == pytest.approx(expected.model_flops, rel=1e-3)
        assert changed.memory.allocated_bytes == pytest.approx(
            expected.memory.allocated_bytes, rel=0.03
        )


@each_model
def test_full_checkpointing(model):
    assert_alike(traced(model), {"checkpointing": "full"}, traced(model, run=checkpointed))
    plain, saving = (predict(traced(model), "H100", checkpointing=c) for c in (None, "full"))
    assert saving.memory.activations_bytes < plain.memory.activations_bytes / 2
    assert 1.2 < saving.device_time_ms / plain.device_time_ms < 1.4


@pytest.mark.parametrize(
    ("model", "run"),
    [("transformer", checkpointed), ("transformer", reentrant), ("convolutional", checkpointed)],
)
def test_no_checkpointing_on_a_trace_that_used_it(model, run):
    assert predict(traced(model, run=run), "H100").options.checkpointing == "full"
    assert_alike(traced(model, run=run), {"checkpointing": "none"}, traced(model))


def test_before_torch_2_1_a_rerun_does_not_stop_early():
    def flops(trace, **what_ifs):
        return sum(op.flops for op in predict(trace, "A100", **what_ifs).operations)

    new, old = (
        flops(traced("transformer"), checkpointing="full", torch_version=version)
        for version in ("2.1", "2.0")
    )
    assert new < old == pytest.approx(flops(traced("transformer", run=reentrant)), rel=0.01)


def test_selective_checkpointing_reruns_what_torchs_does():
    def selectively(block, x):
        matmuls = {False: 0, True: 0}

        def policy(context, op, *_, **__):
            matmuls[context.is_recompute] += op is torch.ops.aten.mm.default
            is_kept = "attention" in str(op) or (
                op is torch.ops.aten.mm.default and matmuls[context.is_recompute] % 2
            )
            return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

        return checkpointed(
            block, x, context_fn=partial(create_selective_checkpoint_contexts, policy)
        )

    def flops(run, **what_ifs):
        net, batch = models.transformer(run, 64, 4, 128), models.tokens(2, 16)
        if what_ifs:
            operations = predict(track(net, batch[0]), "H100", **what_ifs).operations
            return sum(op.flops for op in operations if op.name in ("aten::linear", "MmBackward0"))
        with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            net(batch[0]).sum().backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm]

    assert flops(None, checkpointing="selective") == flops(selectively) > flops(None)


@each_model
@pytest.mark.parametrize("small", [1, 2])
def test_batch_size(model, small):
    assert_alike(traced(model, small), {"batch_size": 16}, traced(model))


def test_batch_size_of_an_lstm_whose_batch_is_not_its_first_dimension():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(512, 512, 2), nn.Linear(512, 50)

        def forward(self, x):
            return self.head(self.lstm(x.transpose(0, 1))[0])

    small, large = (
        dry_run(lambda: Lit(Tagger()), partial(torch.empty, n, 20, 512)) for n in (3, 1024)
    )
    assert_alike(small, {"batch_size": 1024}, large)


@pytest.fixture(scope="module")
def accumulated():
    net = models.transformer(width=256, depth=4, vocabulary=512)
    optimizer, batch = torch.optim.AdamW(net.parameters()), models.tokens(1, 64)

    def trace(batches):
        tracker = OperationTracker(net)
        with tracker.track():
            for _ in range(batches):
                models.loss(net, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return tracker.get_tracked_trace()

    return [trace(batches) for batches in (1, 1, 5)][1:]


@pytest.mark.parametrize("strategy", [None, "ddp", "zero1", "zero2", "fsdp"])
def test_accumulation_either_way(accumulated, strategy):
    once, five_times = accumulated
    shared = {"gpus": 8, "strategy": strategy} if strategy else {}
    assert_alike(once, {"accumulation": 5}, five_times, **shared)
    assert_alike(five_times, {"accumulation": 1}, once, **shared)


def test_a_million_batches_cost_no_more_nodes_than_three(accumulated):
    few, more, many = (predict(accumulated[0], "H100", accumulation=n) for n in (3, 4, 10**6))
    each_ms = more.device_time_ms - few.device_time_ms
    assert many.device_time_ms == pytest.approx(few.device_time_ms + (10**6 - 3) * each_ms)
    assert many.memory == few.memory


@pytest.mark.parametrize(
    ("style", "flags"), [("fused", {"fused": True}), ("loop", {"foreach": False})]
)
def test_optimizer_either_way(style, flags):
    real = traced("transformer", 1, optimizer=partial(torch.optim.AdamW, **flags))
    assert predict(real, "H100").options.optimizer == style
    assert_alike(traced("transformer", 1), {"optimizer": style}, real, compile="reduce-overhead")
    changed, plain = (
        predict(t, "H100", optimizer="foreach") for t in (real, traced("transformer", 1))
    )
    assert changed.phase_ms["optimizer"] == pytest.approx(plain.phase_ms["optimizer"], rel=0.1)
    assert changed.memory.allocated_bytes == pytest.approx(plain.memory.allocated_bytes, rel=0.03)


def test_8_bit_state_is_as_large_as_bitsandbytes_keeps_it():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    net, x = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), torch.ones(1, 256)
    optimizer = bitsandbytes.optim.AdamW8bit(net.parameters())
    real = predict(track(net, x, optimizer=optimizer), "H100")
    plain = track(net, x, optimizer=torch.optim.AdamW(net.parameters()))
    changed = predict(plain, "H100", optimizer="8bit")

    assert (real.options.optimizer, real.unmodelled_ms) == ("8bit", {})
    assert changed.memory.optimizer_bytes == pytest.approx(real.memory.optimizer_bytes, rel=0.03)


def frozen(make_layer=nn.Linear):
    layers = [make_layer(256, 256, bias=False).requires_grad_(False) for _ in range(4)]
    return nn.Sequential(nn.Linear(256, 256), *layers, nn.Linear(256, 8)).bfloat16()


def test_nf4_is_as_large_and_as_slow_as_a_trace_of_bitsandbytes():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    x = torch.ones(64, 256).bfloat16()
    layer = partial(bitsandbytes.nn.Linear4bit, quant_type="nf4", compute_dtype=torch.bfloat16)
    quantized = frozen(layer).to("cpu")
    real = predict(track(quantized, x), "H100")
    changed = predict(track(frozen(), x), "H100", quantize="nf4")

    state = quantized[1].weight.quant_state
    stored_bytes = quantized[1].weight.nbytes + state.absmax.nbytes + state.state2.absmax.nbytes
    assert stored_bytes == pytest.approx(NF4_BYTES * 256**2, rel=0.001)
    assert changed.memory.weights_bytes == 2 * (256 + 1) * (256 + 8) + 4 * stored_bytes
    assert (real.options.quantize, real.unmodelled_ms) == ("nf4", {})
    assert real.model_flops == changed.model_flops


def test_quantized_weights_are_expanded_for_each_matmul_and_not_kept():
    trace = dry_run(lambda: Lit(frozen()), lambda: torch.empty(2**16, 256).bfloat16())
    plain, nf4, int8 = (predict(trace, "H100", quantize=form) for form in (None, "nf4", "int8"))

    def moved_bytes(prediction):
        return sum(op.moved_bytes for op in prediction.operations)

    assert moved_bytes(nf4) - moved_bytes(plain) == pytest.approx(8 * 256**2 * 2.5, rel=0.1)
    assert nf4.memory.activations_bytes - plain.memory.activations_bytes <= 2 * 256**2
    assert plain.memory.weights_bytes - int8.memory.weights_bytes == 4 * 256**2
    assert sum(int8.syncs.values()) == 4


@pytest.mark.parametrize("scaling", ["tensorwise", "rowwise"])
def test_fp8_pays_only_when_compiled_and_spares_the_output_layer(scaling):
    ask = partial(predict, traced("transformer"), "H100", precision="bf16-mixed", batch_size=64)
    assert ask(fp8=scaling).run_time_ms > ask().run_time_ms
    fast, plain = ask(fp8=scaling, compile=True), ask(compile=True)

    def products_ms(prediction, module):
        alike = (
            op for op in prediction.operations if op.module == module and op.name == "aten::linear"
        )
        return sum(op.run_time_ms for op in alike)

    assert products_ms(fast, "net.blocks.2.f") < 0.85 * products_ms(plain, "net.blocks.2.f")
    assert products_ms(fast, "net.head") == pytest.approx(products_ms(plain, "net.head"), rel=0.1)
    assert (fast.model_flops, fast.peak_tflops) == (plain.model_flops, plain.peak_tflops)


def test_tokens_and_samples_follow_the_what_ifs():
    asked = {"batch_size": 4, "accumulation": 3, "gpus": 8, "tensor_parallel": 2}
    step = predict(traced("transformer"), "H100", **asked)
    assert (step.samples_per_step, step.tokens_per_step) == (4 * 3 * 4, 4 * 3 * 4 * 768)
    assert predict(traced("convolutional"), "H100").tokens_per_step is None


def test_the_jobs_own_what_ifs_stand_unless_others_are_given():
    plain = traced("transformer")
    job = replace(plain, facts=replace(plain.facts, what_ifs={"accumulation": 4, "later": 1}))
    assert predict(job, "L4").run_time_ms == predict(plain, "L4", accumulation=4).run_time_ms
    assert predict(job, "L4", accumulation=1).run_time_ms == predict(plain, "L4").run_time_ms


def test_all_what_ifs_combine_and_the_rows_add_up():
    step = predict(
        traced("transformer"),
        "H100",
        precision="bf16-mixed",
        batch_size=2,
        accumulation=7,
        optimizer="fused",
        checkpointing="selective",
        compile=True,
        fp8="rowwise",
        attention="flash",
        gpus=32,
        nodes=4,
        strategy="hsdp",
        tensor_parallel=2,
    )
    plain = predict(traced("transformer"), "H100")
    assert step.model_flops == pytest.approx(plain.model_flops * (2 / 16) * 7 / 2)
    assert sum(op.run_time_ms for op in step.operations) == pytest.approx(step.device_time_ms)
    assert "(blacklisted)" not in {op.name for op in step.operations}
    assert pickle.loads(pickle.dumps(step)).memory.reserved_bytes == step.memory.reserved_bytes


@pytest.mark.parametrize(
    ("gpu", "what_ifs", "message"),
    [
        ("A100", {"fp8": "rowwise"}, "has no fp8"),
        ("H100", {"fp8": "mxfp8"}, "Use fp8=rowwise"),
        ("H100", {"fp8": "rowwise"}, "linear layers .* the trace has none"),
        ("H100", {"quantize": "nf4"}, "frozen linear layers.*optimizer=8bit"),
        ("H100", {"gpus": 2, "tensor_parallel": 2}, 'strategy="fsdp" shards any model'),
        ("H100", {"gpus": 3, "tensor_parallel": 2}, "Set gpus to a multiple"),
        ("H100", {"strategy": "deepspeed_stage_3_offload_nvme"}, "NVMe is not modelled"),
    ],
)
def test_what_the_gpu_or_the_model_cannot_have_is_refused(gpu, what_ifs, message):
    with pytest.raises(OpTrackerError, match=message):
        predict(traced("convolutional"), gpu, **what_ifs)


def test_what_the_trace_lacks_is_named(measurements):
    imported = load_trace(measurements / "traces" / "h100_vgg13_train.json.gz")
    with pytest.raises(OpTrackerError, match="checkpointing=full needs the dataflow"):
        predict(imported, "H100", checkpointing="full")
    twice, once = (predict(imported, "H100", accumulation=n).run_time_ms for n in (2, 1))
    assert 1.9 < twice / once < 2.01


def test_a_model_without_blocks_or_batch_size_is_told_so():
    trace = track(nn.Linear(8, 8), leaf(2, 8), loss=lambda y: functional.relu(y).sum())
    with pytest.raises(OpTrackerError, match="ModuleList or Sequential"):
        predict(trace, "H100", checkpointing="full")
    with pytest.raises(OpTrackerError, match="does not tell which axis"):
        predict(trace, "H100", batch_size=4)


def test_products_that_do_not_follow_the_batch_are_named_and_widen_the_range():
    class Squared(nn.Linear):
        def forward(self, x):
            return x @ (self.weight @ self.weight)

    trace = dry_run(lambda: Lit(Squared(64, 64, bias=False)), lambda: torch.empty(96, 64))
    plain, larger = (predict(trace, "T4", batch_size=n) for n in (None, 960))
    # Forward and backward of the square are three products of 64 rows; of the batch, two of 96.
    assert any(note.startswith("50% of the products") for note in larger.notes)
    assert larger.high_ms / larger.run_time_ms > plain.high_ms / plain.run_time_ms
