"""Peak memory on a target GPU, against counts by hand and against torch's CPU allocator."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint_sequential

import allocator
from dry_models import Apply, Lit, dry, live
from optracker import OperationTracker, dry_run, get_device, load_trace, predict
from optracker.prediction.simulate.memory import (
    LARGEST_SLACK,
    NCCL_BYTES,
    SLACK,
    WORKSPACE_BYTES,
    context_bytes,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning"),
]

CONTEXT_BYTES = context_bytes(get_device("H100"))
ROWS, WIDTH, DEPTH = 2**16, 256, 16
ELEMENTS = ROWS * WIDTH  # of one activation; the weights are next to nothing beside it
about = partial(pytest.approx, rel=0.01)


def memory(trace, gpu="H100", **options):
    return predict(trace, gpu, **options).memory


def bytes_per_layer(make_layer, *shape, loss=None, gpu="H100", **options):
    """What one more layer adds to the activations, which cancels all that is held only briefly."""
    deep, shallow = (
        memory(_stack(make_layer, depth, shape or (ROWS, WIDTH), loss), gpu, **options)
        for depth in (4, 2)
    )
    return (deep.activations_bytes - shallow.activations_bytes) / 2


def _stack(make_layer, depth, shape, loss):
    def make_net():
        return nn.Sequential(nn.Linear(shape[-1], shape[-1]), *(make_layer() for _ in range(depth)))

    return dry(make_net, *shape, loss=loss)


def normed():
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))


@pytest.mark.parametrize(
    ("make_layer", "precision", "bytes_per_element"),
    [
        (nn.Dropout, "32-true", 1),  # the mask alone; a CPU keeps four bytes of it
        (partial(nn.RMSNorm, WIDTH), "32-true", 4),  # its input alone
        (normed, "32-true", 4 + 4),  # the input of each
        (normed, "bf16-true", 2 + 2),
        (normed, "bf16-mixed", 4 + 2),  # autocast's copies, and neither original
        # The softmax keeps its fp32 result, and the linear layer a copy of that.
        (lambda: nn.Sequential(nn.Softmax(-1), nn.Linear(WIDTH, WIDTH)), "16-mixed", 4 + 2),
    ],
)
def test_activations_follow_the_targets_kernels(make_layer, precision, bytes_per_element):
    counted = bytes_per_layer(make_layer, precision=precision, torch_version="2.9")
    assert counted == about(bytes_per_element * ELEMENTS)


@pytest.mark.parametrize(
    ("precision", "bytes_per_element"), [("bf16-mixed", 4 + 2), ("32-true", 4 + 4)]
)
def test_a_step_that_autocast_on_a_cpu_is_counted_by_the_gpus_rules(precision, bytes_per_element):
    def in_bf16(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            return net(x).float().square().mean()

    counted = bytes_per_layer(normed, loss=in_bf16, precision=precision)

    assert counted == about(bytes_per_element * ELEMENTS)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_only_math_attention_keeps_the_scores(dropout):
    def attention():
        return Apply(lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout))

    heads, length, width = 8, 4096, 64
    fused, math = (
        bytes_per_layer(attention, 1, heads, length, width, attention=backend)
        for backend in ("efficient", "math")
    )

    assert fused == about(4 * heads * length * (width + 1))  # the output, and a float a row
    scores_bytes = heads * length**2 * (4 + 4 + 1 if dropout else 4)
    assert math == about(scores_bytes + 3 * 4 * heads * length * width, rel=0.02)


def test_an_lstm_keeps_its_gates():
    def lstm():
        return nn.Sequential(nn.LSTM(WIDTH, WIDTH), Apply(lambda result: result[0]))

    # Four gates and two states, and the output.
    assert bytes_per_layer(lstm, 64, ROWS // 64, WIDTH) == about(7 * 4 * ELEMENTS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_frees_activations(reentrant):
    def in_segments(net, x):
        return checkpoint_sequential(net[1:], 4, net[0](x), use_reentrant=reentrant).sum()

    plain, saving = (
        memory(_stack(normed, DEPTH, (ROWS, WIDTH), loss), precision="bf16-mixed").activations_bytes
        for loss in (None, in_segments)
    )

    # One segment of four layers is whole, and the others leave their inputs in bf16.
    assert plain > DEPTH * 6 * ELEMENTS
    assert (4 * 6 + 3 * 2) * ELEMENTS < saving < plain - 9 * 6 * ELEMENTS


def blocks():
    return nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(DEPTH)))


LAYER_BYTES = 4 * 4096**2
MODEL_BYTES = DEPTH * LAYER_BYTES


@pytest.fixture(scope="module")
def heavy():
    return dry(blocks, 1, 4096)


@pytest.mark.parametrize(
    ("flags", "copies"),
    [({}, 3), ({"foreach": True}, 3), ({"foreach": False}, 2 + 3 / DEPTH), ({"fused": True}, 2)],
)
def test_adam_holds_two_states_and_foreach_a_third(flags, copies):
    counted = memory(dry(blocks, 1, 4096, optimizer=partial(torch.optim.AdamW, **flags)))

    assert counted.weights_bytes == counted.gradients_bytes == MODEL_BYTES
    assert counted.optimizer_bytes + counted.activations_bytes == about(copies * MODEL_BYTES)


def test_autocast_keeps_a_copy_of_every_weight():
    trace = dry(blocks, 1, 4096, stage="predict")

    assert memory(trace, precision="bf16-mixed").activations_bytes == about(MODEL_BYTES / 2)
    assert memory(trace, precision="bf16-true").weights_bytes == MODEL_BYTES / 2


def test_the_allowances_are_the_stated_ones(heavy):
    counted = memory(heavy)

    allocated_bytes = 5 * MODEL_BYTES + WORKSPACE_BYTES
    assert counted.allocated_bytes == about(allocated_bytes)
    cache_bytes = counted.reserved_bytes - counted.allocated_bytes
    assert cache_bytes == about(SLACK * allocated_bytes + LARGEST_SLACK * 4 * 4096)
    assert counted.peak_bytes - counted.reserved_bytes == about(CONTEXT_BYTES)


def test_ddp_adds_its_buckets(heavy):
    alone, together = memory(heavy), memory(heavy, gpus=8)

    assert together[:4] == alone[:4]
    assert together.other_bytes - alone.other_bytes == about(NCCL_BYTES + MODEL_BYTES * (1 + SLACK))


def test_a_trace_taken_under_ddp_is_not_charged_its_buckets_twice(tmp_path):
    def traced(wrap):
        net = wrap(nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512)))
        optimizer, tracker = torch.optim.SGD(net.parameters()), OperationTracker(net)
        for is_tracked in (False, False, True):  # DDP settles its buckets in the second step
            with tracker.track() if is_tracked else nullcontext():
                optimizer.zero_grad()
                net(torch.ones(1, 512)).sum().backward()
                optimizer.step()
        return tracker.get_tracked_trace()

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        under_ddp = traced(nn.parallel.DistributedDataParallel)
    finally:
        distributed.destroy_process_group()

    expected = memory(traced(lambda net: net), gpus=2)
    assert memory(under_ddp, gpus=2) == pytest.approx(expected, abs=2**15)


def test_fsdp_holds_a_share_and_a_few_whole_layers(heavy):
    counted = memory(heavy, gpus=8, strategy="fsdp", optimizer="fused")

    assert counted.weights_bytes == MODEL_BYTES / 8
    assert counted.optimizer_bytes == about(2 * MODEL_BYTES / 8)
    # Near the end of backward: a layer's weights, its gradient, and two packed gradients.
    held_bytes = 4 * MODEL_BYTES / 8 + 4 * LAYER_BYTES
    assert counted.allocated_bytes == about(held_bytes + WORKSPACE_BYTES, rel=0.03)


def test_an_8b_llama_fits_eight_h100s_only_when_sharded():
    pytest.importorskip("transformers")
    from architectures import llama_8b

    trace = dry_run(*llama_8b()[1:])
    ddp, fsdp = (predict(trace, "H100", gpus=8, strategy=name) for name in ("ddp", "fsdp"))

    assert (ddp.fits, fsdp.fits) == (False, True)
    layer = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336 + 2 * 4096
    share_bytes = 4 * (32 * layer + 2 * 128256 * 4096 + 4096) / 8
    assert fsdp.memory[:3] == pytest.approx((share_bytes, share_bytes, 2 * share_bytes), rel=1e-6)


def test_live_and_dry_traces_agree_on_the_target():
    def make_module():
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        return Lit(nn.Sequential(nn.Conv1d(32, 32, 3, padding=1), layer, nn.GRU(64, 64)), first_sum)

    def first_sum(net, x):
        return net(x)[0].sum()

    lived, dried = (run(make_module, lambda: torch.randn(8, 32, 64)) for run in (live, dry_run))

    for precision in ("32-true", "bf16-mixed"):
        assert memory(lived, precision=precision) == about(memory(dried, precision=precision))


def test_a_trace_without_storages_cannot_tell(measurements):
    trace = load_trace(measurements / "traces" / "h100_vit_infer.json.gz")
    prediction = predict(
        replace(trace, facts=replace(trace.facts, peak_allocated_bytes=None)), "H200"
    )

    assert (prediction.peak_memory_bytes, prediction.fits) == (None, None)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"gpus": 4, "strategy": "fsdp"}, 1),
        ({"gpus": 8, "strategy": "fsdp"}, 1 / 2),
        ({"gpus": 1}, 4),
    ],
)
def test_a_sharded_trace_holds_a_share_of_the_weights(heavy, options, share):
    facts = replace(heavy.facts, origin="live", strategy="fsdp", world_size=4)

    assert memory(replace(heavy, facts=facts), **options).weights_bytes == share * MODEL_BYTES


@pytest.mark.parametrize(
    ("library", "makers", "checkpoints"),
    [
        ("torch", allocator.mlp, False),
        ("torch", allocator.mlp, True),
        pytest.param("torchvision", allocator.resnet18, False, marks=pytest.mark.vision),
        ("transformers", partial(allocator.gpt2, n_layer=2, n_embd=96, vocab_size=512), True),
    ],
    ids=["mlp", "checkpointed mlp", "resnet18", "checkpointed gpt2"],
)
def test_the_recorded_peak_is_the_cpu_allocators(library, makers, checkpoints):
    pytest.importorskip(library)

    peaks = allocator.compare(*makers(checkpoints))

    assert len(peaks.live_bytes) == 3
    assert max(abs(peaks.live_error), abs(peaks.dry_error)) < 0.03
