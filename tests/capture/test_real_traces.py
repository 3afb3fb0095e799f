"""The twelve traces from real GPUs, through the scoring of benchmarks/traces.py."""

import pytest

import traces as benchmark
from optracker import load_trace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def traces(measurements):
    return benchmark.load_all(measurements)


def test_every_kernel_is_kept_and_attributed(traces, measurements):
    totals = {name: benchmark.kernel_totals(trace) for name, trace in traces.items()}
    assert len(totals) == 12
    assert totals == benchmark.published_totals(measurements)
    assert min(map(benchmark.attributed_share, traces.values())) >= 0.99


def test_each_gives_its_measured_device_time_on_its_own_gpu(traces):
    for name, trace in traces.items():
        measured_ms = sum(op.run_time_ms for op in benchmark.all_operations(trace)) / len(
            trace.steps
        )
        assert benchmark.on_itself(trace).device_time_ms == pytest.approx(measured_ms, rel=1e-3), (
            name
        )


def test_the_replay_gives_the_measured_step_where_no_work_was_queued(traces):
    clean = [t for t in traces.values() if not any(step.orphan_kernels for step in t.records)]
    assert len(clean) == 9
    for trace in clean:
        assert benchmark.on_itself(trace).run_time_ms == pytest.approx(trace.run_time_ms, rel=0.03)


@pytest.mark.parametrize(
    ("name", "least", "most"), [("h100_vgg13_train", 0.45, 0.5), ("h100_bert_small_infer", 0, 0.05)]
)
def test_faster_kernels_help_only_a_step_that_the_gpu_limits(traces, name, least, most):
    before, after = (
        benchmark.on_itself(t).run_time_ms
        for t in (traces[name], benchmark.with_halved_kernels(traces[name]))
    )
    assert least <= round(1 - after / before, 6) <= most


def test_the_2021_schema_gives_phases_links_and_strides(traces):
    trace = traces["v100_resnet50_train_2021_schema"]
    operations = trace.records[0].operations
    convolutions = [op for op in operations if op.name == "aten::conv2d"]
    # ResNet-50 has 4.09 billion multiply-adds for each of the 32 images.
    assert sum(op.metrics["flops"] for op in convolutions) == pytest.approx(
        2 * 4.09e9 * 32, rel=0.005
    )
    nodes = [op for op in operations if op.name == "CudnnConvolutionBackward"]
    assert operations[nodes[-1].forward] is convolutions[0]
    assert len(nodes) == len(convolutions) == 53
    assert len(trace.parameters) == 161
    assert trace.facts.data_wait_ms == pytest.approx(45.46, abs=0.01)


def test_facts_come_from_the_evidence(traces):
    vgg = traces["h100_vgg13_train"].facts
    assert (vgg.precision, vgg.cudnn_tf32, vgg.matmul_tf32) == ("32-true", True, False)
    assert vgg.optimizers == (("torch.optim.adam.Adam", True, None),)
    resnet = traces["mi300x_resnet_checkpointed_train"].facts
    assert (resnet.hardware, resnet.precision) == ("rocm", "bf16-true")
    assert (resnet.world_size, resnet.strategy) == (8, "ddp")
    assert "cudnn" not in traces["h100_qwen_infer"].facts.attention_backends


def test_an_imported_trace_saves_and_loads_equal(traces):
    traces["b200_infer"].save("trace.json.gz")
    assert load_trace("trace.json.gz") == traces["b200_infer"]
