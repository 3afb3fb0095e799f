"""The compile pass, on a few nodes and against Inductor's own count of bytes."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._guards import detect_fake_mode
from torch._inductor.compile_fx import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import what_if_models as models
from optracker import predict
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
    assert ask[0].host_time_ms > ask[1].host_time_ms > 4 * ask[2].host_time_ms
    assert ask[1].peak_memory_bytes < ask[2].peak_memory_bytes < 1.01 * ask[1].peak_memory_bytes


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
