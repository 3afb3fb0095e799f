"""What a GPU would launch for a step that a CPU ran."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from optracker import OperationTracker, OpTrackerError, get_device, predict
from optracker.prediction.graph.unfold import unfolded
from optracker.prediction.libraries import libraries_of
from optracker.prediction.passes import autocast
from optracker.prediction.pipeline import graph_of
from optracker.prediction.resolving import resolve_options
from optracker.trace import Call, Operation, Step, Storage, TensorSpec, Trace
from tracing import Function, leaf, track


def kernels(trace, gpu="A100", phase=None, **what_ifs):
    options = resolve_options(trace, **what_ifs)
    libraries = libraries_of(trace, get_device(gpu), options)
    graph = graph_of(trace, 0, options, libraries)
    nodes = [graph.nodes[at] for at in unfolded(graph).nodes]
    return [w for n in nodes if phase in (None, n.stage) for w in libraries.launch(n.action.works)]


def kinds(works):
    return [(work.kind, work.dtype) for work in works]


def block():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 8))


@pytest.fixture(scope="module")
def attention():
    model = Function(lambda *qkv: F.scaled_dot_product_attention(*qkv, dropout_p=0.1))
    return track(model, *(leaf(2, 4, 32, 16) for _ in range(3)))


def test_dropout_is_one_kernel_each_way():
    trace = track(nn.Dropout(0.5), leaf(64, 64))
    assert kinds(kernels(trace, phase="forward"))[0] == ("dropout", "float32")
    nodes = [op for op in predict(trace, "A100").operations if op.name == "MulBackward0"]
    assert [(op.kernel_count, op.moved_bytes) for op in nodes] == [(1, 4096 * (4 + 1 + 4))]


@pytest.mark.parametrize(
    ("gpu", "options", "backend"),
    [
        ("A100", {}, "efficient"),
        ("A100", {"precision": "bf16-mixed"}, "flash"),
        ("T4", {"precision": "16-mixed"}, "efficient"),
        ("H100", {"precision": "bf16-mixed", "torch_version": "2.9"}, "cudnn"),
        ("H100", {"precision": "bf16-mixed", "torch_version": "2.4"}, "flash"),
        ("H100", {"precision": "bf16-mixed", "attention": "efficient"}, "efficient"),
    ],
)
def test_the_attention_backend_follows_dtype_gpu_and_version(attention, gpu, options, backend):
    fused = [work.shape for work in kernels(attention, gpu, **options) if work.kind == "attention"]
    assert [(shape.backend, shape.backward) for shape in fused] == [
        (backend, False),
        (backend, True),
    ]


def test_math_attention_runs_six_products(attention):
    assert kinds(kernels(attention, attention="math")).count(("gemm", "float32")) == 6


def test_a_backend_that_cannot_run_the_model_says_why(attention):
    with pytest.raises(OpTrackerError, match=r"attention=flash .* needs half precision"):
        predict(attention, "A100", attention="flash")


def test_adam_becomes_foreach_unless_the_user_or_the_version_says_no():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(24)))

    def launches(version=None, **flags):
        trace = track(model, leaf(4, 8), optimizer=torch.optim.Adam(model.parameters(), **flags))
        assert predict(trace, "A100").syncs == {}  # its step counters live on the host
        return sum(w.launches for w in kernels(trace, phase="optimizer", torch_version=version))

    # lerp, mul, addcmul, sqrt, div, add and addcdiv, on 48 tensors
    assert launches() == pytest.approx(7)
    assert launches(foreach=False) == launches("1.13") == 7 * 48


def test_autocast_casts_into_products_and_out_to_norms():
    trace = track(block(), torch.randn(4, 16))
    cast_down, cast_up = ("downcast", "float32"), ("cast", "bfloat16")
    assert kinds(kernels(trace, phase="forward", precision="bf16-mixed")) == [
        *[cast_down] * 3,  # input, weight, bias
        ("gemm", "bfloat16"),
        ("elementwise", "bfloat16"),
        cast_up,
        ("layer_norm", "float32"),
        *[cast_down] * 3,
        ("gemm", "bfloat16"),
        ("reduction", "float32"),
    ]
    backward = kinds(kernels(trace, phase="backward", precision="bf16-mixed"))
    # Back to fp32: four parameters and the norm's output. Down to bf16: the norm's input.
    assert (backward.count(cast_up), backward.count(cast_down)) == (5, 1)


@pytest.mark.parametrize("precision", ["bf16-mixed", "32-true", "bf16-true"])
def test_a_step_recorded_under_cpu_autocast_is_lowered_like_an_fp32_one(precision):
    model, x = block(), torch.randn(4, 16)
    plain = track(model, x)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        mixed = track(model, x)
    assert predict(mixed, "A100").options.precision == "bf16-mixed"
    both = (kinds(kernels(trace, precision=precision)) for trace in (mixed, plain))
    from_mixed, from_plain = (sorted(k for k in each if k[0] != "fill") for each in both)
    assert from_mixed == from_plain


def test_another_half_precision_leaves_the_jobs_own_fp32_alone():
    model = nn.Sequential(nn.Linear(64, 4096).bfloat16())
    model.scale = nn.Parameter(torch.ones(1))
    model.register_forward_hook(lambda module, _, output: output.float() * module.scale)
    trace = track(model, torch.randn(256, 64).bfloat16())
    own, other = (predict(trace, "A100", precision=p).memory for p in ("bf16-true", "16-true"))
    assert other.activations_bytes == own.activations_bytes


def test_a_true_half_precision_has_no_casts():
    works = kernels(track(block(), torch.randn(4, 16)), precision="bf16-true")
    assert {work.dtype for work in works} == {"bfloat16"}
    assert "cast" not in {work.kind for work in works}


def test_only_fp16_needs_the_grad_scaler_and_its_sync():
    model = block()
    trace = track(model, leaf(4, 16), optimizer=torch.optim.SGD(model.parameters()))
    assert sum(predict(trace, "A100", precision="16-mixed").syncs.values()) == 1
    assert predict(trace, "A100", precision="bf16-mixed").syncs == {}
    assert predict(trace, "A100", precision="16-mixed", optimizer="fused").syncs == {}


def test_tf32_is_on_for_convolutions_and_off_for_matmuls_by_default():
    trace = track(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(6, 8)), leaf(2, 8, 8, 8))

    def formats(gpu, **options):
        return {w.kind: w.dtype for w in kernels(trace, gpu, **options) if w.is_product}

    assert formats("A100") == {"convolution": "tf32", "gemm": "float32"}
    assert formats("A100", tf32=True) == {"convolution": "tf32", "gemm": "tf32"}
    assert formats("A100", tf32=False) == formats("T4") == dict.fromkeys(formats("T4"), "float32")


def test_reading_a_result_syncs_and_reading_a_host_number_does_not():
    def forward(x):
        torch.rand([]).item()
        return x * x.sum().item()

    ((line, times),) = predict(track(Function(forward), leaf(8)), "T4").syncs.items()
    assert times == 1
    assert line.endswith(f"test_lowering.py:{forward.__code__.co_firstlineno + 2}")


@pytest.mark.parametrize(
    ("macro", "ours"),
    [
        ("AT_FORALL_LOWER_PRECISION_FP", autocast.IN_HALF),
        ("AT_FORALL_FP32", autocast.IN_FP32),
        ("AT_FORALL_FP32_SET_OPT_DTYPE", autocast.WIDENING),
    ],
)
def test_our_autocast_lists_hold_torchs_own(macro, ours):
    header = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    body = re.search(rf"#define {macro}\(_\)((?:.*\\\n)+.*)", header.read_text())[1]
    theirs = {f"aten::{name}" for name in re.findall(r"_\((\w+)", body)}
    assert len(theirs) > 5
    assert theirs - ours == set()


def test_a_weight_cast_to_the_activations_dtype_keeps_the_activation_narrow():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.scale = nn.Linear(16, 16), nn.Parameter(torch.ones(16))

        def forward(self, x):
            x = self.linear(x)
            return x * self.scale.to(x.dtype)

    works = kernels(track(Scaled(), torch.randn(4, 16)), phase="forward", precision="bf16-mixed")
    assert ("strided", "bfloat16") in kinds(works)


def test_a_compiled_graph_that_hides_its_kernels_is_estimated_and_says_so():
    x = TensorSpec((512, 512), "float32")
    graph = Operation(Call("CompiledFunction", (x,), (Call("aten::mm", (x, x)),)), 0, "forward")
    storages = (Storage(x.size_bytes, "activation", "float32", producer=0),) * 3
    trace = Trace((Step(0, (graph,), storages),))
    assert [(work.kind, work.moved_bytes) for work in kernels(trace)] == [
        ("gemm", 3 * x.size_bytes),
        ("unknown", 6 * x.size_bytes),
    ]
    prediction = predict(trace, "A100")
    assert list(prediction.unmodelled_ms) == ["CompiledFunction"]
    assert "estimated from the memory" in prediction.notes[0]


def test_a_compiled_graph_that_shows_its_operators_is_predicted_from_them():
    model, x = block(), torch.randn(4, 16)
    eager = predict(track(model, x), "A100")
    compiled = predict(track(torch.compile(model, backend="aot_eager"), x), "A100")
    assert compiled.model_flops == eager.model_flops
    assert "operator by operator" in compiled.notes[0]


def test_a_what_if_adds_no_work_to_the_views_that_listings_leave_out():
    model = block()
    trace = track(model, torch.randn(2, 4, 16), optimizer=torch.optim.AdamW(model.parameters()))
    listed = predict(trace, "A100", precision="16-mixed").operations
    assert "(blacklisted)" not in {op.name for op in listed}


def test_the_host_takes_no_longer_for_a_gpu_with_tensor_cores():
    trace = track(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1)), torch.randn(2, 3, 10, 10))
    assert predict(trace, "H100").host_time_ms == predict(trace, "T4").host_time_ms


def test_a_gpu_trace_in_fp16_without_a_grad_scaler_gets_none():
    model = block()
    trace = track(model, leaf(4, 16), optimizer=torch.optim.SGD(model.parameters()))
    on_gpu = replace(trace, facts=replace(trace.facts, hardware="cuda", precision="16-mixed"))
    assert predict(on_gpu, "A100", anchor=False).syncs == {}


def casts_of(trace, phase, **what_ifs):
    works = kernels(trace, phase=phase, precision="bf16-mixed", **what_ifs)
    return sorted(work.elements for work in works if "cast" in work.kind)


def test_autocast_casts_the_weights_again_in_each_accumulated_batch():
    model = nn.Linear(16, 8, bias=False)
    tracker = OperationTracker(model)
    with tracker.track():
        for _ in range(3):
            (model(torch.ones(2, 16)) + model(torch.ones(2, 16))).sum().backward()
    assert casts_of(tracker.get_tracked_trace(), "forward").count(16 * 8) == 3


def test_a_frozen_weight_has_no_gradient_to_cast_back():
    model = nn.Sequential(nn.Linear(16, 8, bias=False), nn.Linear(8, 4, bias=False))
    model[1].requires_grad_(False)
    assert casts_of(track(model, torch.ones(3, 16)), "backward") == [16 * 8]


@pytest.mark.parametrize(
    ("widen", "dtype"), [(lambda x: x, "bfloat16"), (torch.Tensor.float, "float32")]
)
def test_cross_entropy_takes_the_log_softmax_in_the_dtype_that_it_is_given(widen, dtype):
    labels = torch.zeros(4, dtype=torch.long)
    trace = track(
        nn.Linear(16, 32), torch.ones(4, 16), loss=lambda y: F.cross_entropy(widen(y), labels)
    )
    found = kinds(kernels(trace, precision="bf16-mixed"))
    assert [pair for pair in found if "softmax" in pair[0]] == [
        ("softmax", dtype),
        ("softmax_backward", dtype),
    ]
    assert (
        casts_of(trace, "forward").count(4 * 32) == casts_of(trace, "backward").count(4 * 32) == 1
    )


def test_all_products_of_an_rnn_follow_cudnns_switch():
    trace = track(nn.LSTM(16, 16), leaf(5, 2, 16), loss=lambda y: y[0].sum())
    assert {work.dtype for work in kernels(trace) if work.is_product} == {"tf32"}


@pytest.mark.parametrize(("version", "fused"), [("2.13", 0), ("2.14", 2)])
@pytest.mark.parametrize("shapes", [[(4, 32, 16)] * 3, [(1, 4, 32, 16), *[(1, 2, 32, 16)] * 2]])
def test_grouped_heads_and_three_dimensions_follow_the_version(shapes, version, fused):
    model = Function(lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=qkv[0].ndim == 4))
    works = kernels(track(model, *(leaf(*shape) for shape in shapes)), torch_version=version)
    assert sum(work.kind == "attention" for work in works) == fused


@pytest.mark.skipif(not hasattr(torch.optim, "Adafactor"), reason="came with torch 2.5")
def test_adafactor_stays_a_loop_and_a_fused_optimizer_is_one_launch():
    model, x = nn.Linear(8, 8), leaf(4, 8)
    looped = kernels(track(model, x, optimizer=torch.optim.Adafactor(model.parameters())))
    assert "foreach" not in {work.kind for work in looped}
    fused = track(model, x, optimizer=torch.optim.AdamW(model.parameters(), fused=True))
    assert [work.launches for work in kernels(fused, phase="optimizer")] == [1]


@pytest.mark.parametrize(
    ("arguments", "size_bytes"), [((10,), 80), ((5, 25), 160), ((5, 25, 2), 80), ((0, 1, 0.25), 16)]
)
def test_arange_writes_its_numbers(arguments, size_bytes):
    trace = track(Function(lambda x: x + torch.arange(*arguments).sum()), leaf(1))
    assert kernels(trace)[0].moved_bytes == size_bytes


@pytest.mark.parametrize("function", [torch.linalg.eigh, torch.linalg.qr, torch.linalg.svd])
def test_an_operator_that_shows_only_copies_is_named_as_unmodelled(function):
    step = predict(track(Function(lambda x: x + function(x.detach())[0]), leaf(64, 64)), "A100")
    assert [name for name in step.unmodelled_ms if function.__name__ in name]


def test_an_unknown_precision_is_named_and_widens_the_range():
    plain = track(block(), torch.randn(4, 16))
    odd = replace(plain, facts=replace(plain.facts, precision="transformer-engine"))
    known, unknown = predict(plain, "H100"), predict(odd, "H100")
    assert 'precision "transformer-engine"' in unknown.notes[0]
    assert unknown.high_ms > 1.2 * known.high_ms


def test_products_that_autocast_leaves_in_fp32_are_named_and_lower_the_mfu():
    left, right = TensorSpec((4096, 1024), "float32"), TensorSpec((8, 1024, 4096), "float32")
    experts = Operation(Call("aten::_grouped_mm", (left, right)), 0, "forward")
    step = predict(Trace((Step(0, (experts,)),)), "A100", precision="bf16-mixed")
    assert list(step.fp32_ms) == ["aten::_grouped_mm"]
    assert step.peak_tflops == step.device.peak_tflops["bfloat16"]


@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_the_batchs_move_to_the_device_is_a_transfer(precision):
    trace = track(Function(lambda x, w: x.to("cpu") * w), torch.ones(64, 64), leaf(1))
    assert [
        work.moved_bytes for work in kernels(trace, precision=precision) if work.kind == "transfer"
    ] == [4 * 64**2]


class Gated(nn.Module):
    """As a mixture's router does, it weighs in fp32 and casts back to its input's dtype."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 16)

    def forward(self, x):
        return (x * self.gate(x).float().softmax(-1)).to(x.dtype)


def test_half_weights_multiply_as_a_real_half_model_does_after_a_stretch_in_fp32():
    def products(dtype, **what_ifs):
        model = nn.Sequential(Gated(), Gated(), Gated()).to(dtype)
        trace = track(model, torch.randn(8, 16, dtype=dtype))
        return [work.dtype for work in kernels(trace, **what_ifs) if work.kind == "gemm"]

    real = products(torch.bfloat16)
    assert set(real) == {"bfloat16"}
    assert products(torch.float32, precision="bf16-true") == real
