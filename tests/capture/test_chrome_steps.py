"""Finding the steps of a profile, and their length."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from chrome_files import ChromeFile
from optracker import OpTrackerError, load_trace, predict
from optracker.capture.chrome.repeats import smallest_period

X = torch.ones(4, 8)


def profiled(iteration, times):
    with torch.profiler.profile(record_shapes=True) as profiler:
        for index in range(times):
            iteration(index)
    profiler.export_chrome_trace("profile.json")
    return load_trace("profile.json")


def counts(trace, name):
    return [sum(op.name == name for op in step.operations) for step in trace.records]


def train(model, optimizer, batches=1):
    optimizer.zero_grad()
    for _ in range(batches):
        loss = model(X).sum()
        loss.backward()
    optimizer.step()
    return loss.item()


@pytest.mark.parametrize("batches", [1, 3])
def test_updates_divide_a_profile_without_marks(batches):
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    one, many = (profiled(lambda _: train(model, optimizer, batches), n) for n in (1, 12))
    assert one.notes == ()
    assert counts(many, "aten::linear") in ([batches] * 12, [batches] * 11)  # less a slow first
    assert "12 rounds of the optimizer are taken as 12 steps" in many.notes[0]
    assert predict(many, "T4").fed_step_ms == pytest.approx(predict(one, "T4").fed_step_ms, rel=0.1)


def test_a_first_step_that_makes_the_optimizers_state_is_left_out():
    model = nn.Linear(8, 8)
    optimizer = torch.optim.Adam(model.parameters())
    trace = profiled(lambda _: optimizer.step(lambda: model(X).sum().backward()), 4)
    assert (trace.steps, counts(trace, "aten::zeros_like")) == ([1, 2, 3], [0, 0, 0])
    assert "warm-up" in trace.notes[0]


def test_two_optimizers_that_take_turns_make_one_step():
    models = nn.Linear(8, 1), nn.Sequential(nn.Linear(8, 4), nn.Tanh())
    pairs = [(model, torch.optim.SGD(model.parameters())) for model in models]
    one, many = (profiled(lambda _: [train(*pair) for pair in pairs], n) for n in (1, 4))
    assert counts(one, "aten::linear") == [2]
    assert counts(many, "aten::linear") in ([2] * 4, [2] * 3)


@torch.no_grad()
def test_repetition_divides_inference_also_with_batches_of_many_sizes():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    trace = profiled(lambda index: model(torch.ones(1 + index, 8)), 30)
    assert counts(trace, "aten::linear") in ([3] * 30, [3] * 29)


@torch.no_grad()
def test_other_work_before_the_repeats_does_not_hide_them():
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))
    trace = profiled(lambda index: model(X) if index else X @ X.T @ X, 11)
    assert counts(trace, "aten::linear") == [2] * 9


def test_many_updates_are_steps_though_one_differs():
    models = nn.Linear(8, 1), nn.Sequential(nn.Linear(8, 4), nn.Tanh())
    pairs = [(model, torch.optim.SGD(model.parameters())) for model in models]
    assert len(profiled(lambda index: train(*pairs[index == 6]), 10).steps) >= 9


@torch.no_grad()
def test_equal_layers_are_not_taken_for_steps_unless_a_loader_feeds_each():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    stack = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    bare = profiled(lambda _: stack(X), 1)
    assert len(bare.steps) == 1
    assert "If each is a step, every figure is 4 times too high" in bare.notes[0]
    with_a_head = nn.Sequential(stack, nn.Linear(8, 2))
    assert profiled(lambda _: with_a_head(X), 1).notes == ()
    without_one = nn.Sequential(nn.Embedding(5, 8), stack)
    assert profiled(lambda _: without_one(torch.arange(4)), 1).notes == ()
    batches = iter(DataLoader(torch.ones(20, 8), batch_size=4))
    assert len(profiled(lambda _: layer(next(batches)), 5).steps) >= 4


def test_replays_of_a_graph_are_steps_though_no_operator_runs():
    file = ChromeFile()
    file.range("benchmark", 0, 100)
    for index in range(10):
        launch = file.runtime("cudaGraphLaunch", 10 * index)
        file.kernel("sgemm", launch, 10 + 1000 * index, 1000)
    trace = file.load()
    assert (len(trace.steps), trace.run_time_ms) == (10, pytest.approx(1, rel=0.01))


@pytest.mark.parametrize("name", ["a100_ddp_train_no_shapes", "v100_resnet50_train_2021_schema"])
def test_a_real_profile_gives_the_same_steps_without_its_marks(measurements, name):
    path = measurements / "traces" / f"{name}.json.gz"
    document = json.loads(gzip.decompress(path.read_bytes()))
    events = [e for e in document["traceEvents"] if "ProfilerStep" not in e.get("name", "")]
    Path("bare.json").write_text(json.dumps(document | {"traceEvents": events}))
    marked, bare = load_trace(path), load_trace("bare.json")
    assert len(bare.steps) == len(marked.steps)
    assert bare.run_time_ms == pytest.approx(marked.run_time_ms, rel=0.02)


@given(st.lists(st.integers(0, 2), max_size=12))
def test_the_smallest_period(items):
    periods = (p for p in range(1, len(items) // 2 + 1) if items[p:] == items[:-p])
    assert smallest_period(items) == next(periods, None)


@pytest.mark.parametrize("ends_with_a_sync", [False, True])
def test_a_host_that_runs_ahead_does_not_shorten_the_step(ends_with_a_sync):
    file = ChromeFile()
    for index in range(3):
        waits = ends_with_a_sync and index == 2
        file.range(f"ProfilerStep#{index}", 1000 * index, 28_030 if waits else 1000)
        file.operator("aten::mm", 1000 * index + 10, 50, [8192, 8192], [8192, 8192])
        file.launch("sgemm", 1000 * index + 20, 30 + 10_000 * index, 10_000)
    if ends_with_a_sync:
        file.runtime("cudaDeviceSynchronize", 2100, 27_930)
    trace = file.load()
    assert [step.duration_ms for step in trace.records] == pytest.approx([10] * 3, rel=0.01)
    assert predict(trace, "H100").host_time_ms < 1.1


def test_steps_that_compute_nothing_are_skipped_and_a_file_of_them_is_refused():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 100)
    file.operator("aten::empty", 10, 5)
    file.operator("aten::copy_", 20, 10, [64], [64])
    file.kernel("Memcpy HtoD", file.runtime("cudaMemcpyAsync", 22), 30, 5, category="gpu_memcpy")
    file.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 200, 50)
    file.operator("aten::stack", 210, 10)
    with pytest.raises(OpTrackerError, match="no operators that compute anything"):
        file.load()
    file.range("ProfilerStep#1", 100, 200)
    file.operator("aten::mm", 110, 10)
    assert file.load().steps == [1]
