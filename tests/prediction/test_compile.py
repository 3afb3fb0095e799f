"""The compile pass, on a few nodes and against Inductor's own count of bytes."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from functorch.compile import make_boxed_func
from torch import nn
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import what_if_models as models
from optracker import OperationTracker, get_device, predict
from optracker.costs.work import Attention, Convolution, Matmul
from optracker.prediction.predictor import launches_of
from tracing import Function, leaf, track


def kernels(trace, phase, **what_ifs):
    operations = predict(trace, "H100", **what_ifs).operations
    return [op for op in operations if op.phase == phase and op.kernel_count]


def test_a_chain_reads_and_writes_once_and_backward_computes_it_again():
    trace = track(
        Function(lambda x: (x.sin() * 2).tanh().exp()),
        leaf(512, 512),
        loss=lambda y: y @ y[0] @ y[1],
    )
    size_bytes = 4 * 512**2
    fused = kernels(trace, "forward", compile=True)[0]
    assert (fused.kernel_count, fused.moved_bytes) == (1, pytest.approx(2 * size_bytes, rel=1e-4))
    eager, compiled = (predict(trace, "H100", compile=c) for c in (False, True))
    assert compiled.memory.activations_bytes < eager.memory.activations_bytes


def test_only_the_parts_that_the_job_wrapped_are_fused():
    plain = models.traced("transformer")
    facts = replace(plain.facts, what_ifs={"compile": True}, compiled_modules=("net.blocks.1",))

    def launches(trace, block):
        return sum(op.kernel_count for op in kernels(trace, "forward") if block in op.module)

    wrapped = replace(plain, facts=facts)
    # Seven matmuls and attention; two norms, the gate, and the last addition.
    assert launches(wrapped, "blocks.1") == 8 + 4
    assert launches(wrapped, "blocks.2") == launches(plain, "blocks.2")


def test_cuda_graphs_leave_the_host_almost_nothing():
    ask = [
        predict(models.traced("convolutional"), "H100", compile=c, optimizer="fused")
        for c in (False, True, "reduce-overhead")
    ]
    assert min(ask[0].host_time_ms, ask[1].host_time_ms) > 4 * ask[2].host_time_ms
    assert ask[1].peak_memory_bytes < ask[2].peak_memory_bytes < 1.01 * ask[1].peak_memory_bytes


def shapes(trace, kind, gpu="H100", **what_ifs):
    works = (w for _, each in launches_of(trace, get_device(gpu), **what_ifs) for w in each.works)
    return [work.shape for work in works if isinstance(work.shape, kind)]


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    "layers",
    [
        [(96, 96, 3, 1), (96, 96, 3, 96)],
        [(96, 96, 3, 1), (96, 96, 3, 8)],
        [(96, 96, 1, 96), (96, 96, 3, 2)],
        [(96, 96, 3, 1), (96, 48, 3, 1)],
        [(96, 96, 3, 1), (96, 48, 1, 1)],
        [(64, 64, 3, 1)],
    ],
)
def test_convolutions_turn_channels_last_where_inductor_turns_them(
    layers, is_inference, monkeypatch
):
    model = nn.Sequential(*(nn.Conv2d(*sizes, groups=groups) for *sizes, groups in layers))
    x = torch.ones(1, layers[0][0], 6, 6)
    if is_inference:
        tracker = OperationTracker(model)
        with tracker.track(), torch.no_grad():
            model(x)
    trace = tracker.get_tracked_trace() if is_inference else track(model, x)
    graph = make_fx(model)(x)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)  # as on a GPU
    with V.set_fake_mode(FakeTensorMode()):
        expected = GraphLowering.decide_layout_opt(graph, is_inference=is_inference)
    found = shapes(trace, Convolution, compile=True)
    assert {shape.channels_last for shape in found} == {expected}


def test_neither_torch_2_0_nor_rocm_changes_the_layout_and_2_0_pads_nothing():
    trace = track(nn.Sequential(nn.Conv2d(96, 96, 3), nn.Linear(3, 5)), torch.ones(1, 96, 5, 5))
    for gpu, version, expected in (
        ("H100", "2.1", (True, True)),
        ("H100", "2.0", (False, False)),
        ("MI300X", "2.1", (False, True)),
    ):
        ask = partial(shapes, trace, gpu=gpu, compile=True, torch_version=version)
        assert (ask(Convolution)[0].channels_last, ask(Matmul)[0].aligned) == expected


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_transformers_compiled_whole_passes_the_mask_that_it_would_pass(family, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes, **heads)
    model, ones = transformers.AutoModel.from_config(config), torch.ones(2, 8, dtype=torch.long)
    eager = track(model, ones, ones, loss=lambda output: output[0].sum())
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    compiling = track(model, ones, ones, loss=lambda output: output[0].sum())
    monkeypatch.undo()

    ask = partial(shapes, kind=Attention, precision="bf16-mixed")
    assert ask(eager, compile=True) == ask(compiling) != ask(eager)
    assert ask(eager, compile="blocks") == ask(eager)
    whole = predict(eager, "H100", compile=True)
    assert not whole.syncs
    assert any("compile=blocks" in note for note in whole.notes)


def test_the_math_backend_is_fused_like_attention_that_is_written_out():
    def by_hand(x):
        return torch.dropout((x @ x.mT / 3).softmax(-1), 0.1, True) @ x

    def by_torch(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.1)

    def moved_bytes(function, **what_ifs):
        trace = track(Function(function), leaf(1, 2, 512, 9))  # no fused kernel takes such heads
        return sum(op.moved_bytes for op in predict(trace, "H100", **what_ifs).operations)

    expected = moved_bytes(by_hand, compile=True)
    assert moved_bytes(by_torch, compile=True) == pytest.approx(expected, rel=0.15)
    assert moved_bytes(by_torch) > 1.5 * expected


def inductors_bytes(function, x):
    """Inductor partitions, lowers and fuses as usual. It stops short of the C++ compiler."""
    counts = []

    def count_bytes(module, inputs, **_):
        module.graph.output_node().meta.pop("user_visible_output_idxs", None)
        graph = GraphLowering(module, inputs, shape_env=ShapeEnv())
        with DebugContext(), V.set_graph_handler(graph), V.set_fake_mode(detect_fake_mode(inputs)):
            graph.run(*inputs)
            graph._update_scheduler()
            counts.append(graph.count_bytes()[0])
        return make_boxed_func(module.forward)

    options = {"force_disable_caches": True, "cpp.vec_isa_ok": True}
    backend = partial(compile_fx, inner_compile=count_bytes, config_patches=options)
    torch.compile(function, backend=backend)(x).backward()
    assert len(counts) == 2
    return sum(counts)


def test_a_block_moves_as_many_bytes_as_inductor_counts():
    block, x = models.Block(128), leaf(4, 256, 128)
    eager, compiled = (
        sum(op.moved_bytes for op in predict(track(block, x), "H100", compile=c).operations)
        for c in (False, True)
    )
    counted = inductors_bytes(lambda x: block(x).sum(), x)
    assert compiled == pytest.approx(counted, rel=0.15)
    assert eager > 1.3 * counted
