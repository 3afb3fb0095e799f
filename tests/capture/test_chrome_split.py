"""The owners of an imported step's time, on timelines that are worked out by hand."""

import time
from dataclasses import replace

import pytest
import torch

from chrome_files import ChromeFile, stalling_steps
from optracker import load_trace, predict
from optracker.analysis.comparison import compare_predicted
from optracker.devices import get_device

FRAME, RANGE = "python_function", "user_annotation"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
DECODE = (FRAME, "frames.py(12): decode")
CALLBACK = (RANGE, "[pl][profile][Callback]Plots{'every': 1}.on_train_batch_end")


def in_scopes(*scopes, only_in=None):
    """The scopes nest, outermost first, and all but fill the stall."""

    def stall(file, start, step):
        for depth, (category, name) in enumerate(scopes if only_in in (None, step) else ()):
            file.add(category, name, start + depth, 30_000 - 2 * depth)

    return stall


def parts_ms(trace):
    parts = trace.facts.step_parts
    assert sum(part.time_ms for part in parts) == pytest.approx(trace.run_time_ms)
    return {(p.kind, p.name, p.source): round(p.time_ms, 1) for p in parts if p.time_ms > 0.05}


@pytest.mark.parametrize(
    ("scopes", "owner"),
    [
        ([], ("python", None, None)),
        ([(RANGE, "augment")], ("python", "augment", None)),
        ([(FRAME, "train.py(3): main"), DECODE], ("python", "decode", "frames.py:12")),
        (
            [DECODE, (FRAME, "PIL/Image.py(9): resize"), (FRAME, "json/decoder.py(3): decode")],
            ("python", "decode", "frames.py:12"),
        ),
        ([(RANGE, LOADER), DECODE], ("loader", None, None)),
        ([DECODE, (FRAME, "Python GC")], ("gc", None, None)),
        ([CALLBACK, DECODE], ("callback", "Plots", "frames.py:12")),
        ([DECODE, (FRAME, "wandb/sdk/wandb_run.py(8): log")], ("logger", "wandb", "frames.py:12")),
        ([CALLBACK, (RANGE, "[pl][profile]save_checkpoint")], ("checkpoint", None, None)),
        ([(FRAME, "torch/serialization.py(9): save")], ("checkpoint", None, None)),
        ([("cpu_op", "aten::unique")], ("launches", None, None)),
        ([("cpu_op", "MyFunction"), DECODE], ("python", "decode", "frames.py:12")),
    ],
)
def test_a_gpus_idle_time_goes_to_what_the_host_did(scopes, owner):
    file = stalling_steps(in_scopes(*scopes))
    if owner[0] == "launches":  # an operator that launches is not preprocessing
        for step in range(3):
            file.launch("tiny", 50_010 * step + 29_990, 50_010 * step + 29_995, 1)
    trace = file.load()
    assert parts_ms(trace) == {owner: 30, ("operators", None, None): 20}
    assert predict(trace, "H100").run_time_ms == pytest.approx(50.01, abs=0.02)


def test_preprocessing_with_tensors_on_the_host_is_not_launching():
    def stall(file, start, step):
        file.add(*DECODE, start, 30_000)
        for at in range(start, start + 30_000, 1000):
            file.operator("aten::mul", at, 600, [3, 224, 224], [])
            file.operator("aten::view", at + 700, 10, [3, 224, 224])

    assert parts_ms(stalling_steps(stall).load())["python", "decode", "frames.py:12"] == 30


def test_a_thread_that_pins_memory_does_not_hide_a_stall():
    def stall(file, start, step):
        for at in range(start, start + 30_000, 1000):
            file.operator("aten::pin_memory", at, 600, [8], thread=5)

    assert parts_ms(stalling_steps(stall).load())["python", None, None] == 30


def test_host_work_is_carried_once_and_left_out_of_the_fed_step():
    trace = stalling_steps(in_scopes(DECODE)).load()
    trace.save("trace.json.gz")
    assert load_trace("trace.json.gz") == trace
    own, faster = predict(trace, "H100", data_wait_ms=0), predict(trace, "B200")
    assert (own.run_time_ms, own.fed_step_ms, own.host_work_ms) == pytest.approx((50, 20, 30), 0.01)
    assert own.run_time_without_ms("host") == pytest.approx(50, rel=0.01)
    assert faster.run_time_ms == pytest.approx(30 + faster.device_time_ms, rel=0.01)
    by_shapes = predict(trace, "H100", anchor=False)
    assert by_shapes.run_time_ms - by_shapes.fed_step_ms == pytest.approx(30, rel=0.01)
    quick = replace(trace, facts=replace(trace.facts, step_parts=None))
    assert compare_predicted(quick, trace, get_device("H100"), {}).change == 0


@pytest.mark.parametrize("first_syncs", [False, True])
def test_only_what_queued_kernels_do_not_hide_is_idle_time(first_syncs):
    file = stalling_steps(in_scopes(DECODE), syncs=False)
    for step in range(3 * first_syncs):  # as the copy of a batch does
        file.runtime("cudaStreamSynchronize", 31_000 * step + 30_001, 1)
    trace = file.load()
    assert parts_ms(trace) == {
        ("python", "decode", "frames.py:12"): 11,
        ("operators", None, None): 20,
    }
    assert "hide 19 ms a step" in trace.notes[0]
    assert predict(trace, "H100").run_time_ms == pytest.approx(31, abs=0.02)
    assert predict(trace, "B200").run_time_ms == pytest.approx(31, abs=0.02)
    assert predict(trace, "B200").run_time_without_ms("host") == pytest.approx(30, abs=0.02)
    slower = predict(trace, "T4")
    assert slower.run_time_ms == pytest.approx(slower.device_time_ms, rel=0.01)


def test_a_loader_that_is_shorter_than_the_launches_is_still_why_the_gpu_idles():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 100_000)
    file.range(LOADER, 0, 30_000)
    for at in range(30_000, 100_000, 1000):
        file.operator("aten::mm", at, 1000, [2048, 2048], [2048, 2048])
        file.launch("sgemm", at + 8, at + 10, 950)
    trace = file.load()
    assert parts_ms(trace)["loader", None, None] == 30
    assert predict(trace, "H100").bound_by == "data"
    assert predict(trace, "H100", data_wait_ms=0).run_time_ms == pytest.approx(70)


def test_a_gpu_that_is_busy_with_collectives_is_not_bound_by_the_host():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 20_000)
    file.operator("aten::mm", 0, 17_000)
    file.launch("sgemm", 0, 2, 8000)
    file.launch("ncclKernel_AllReduce", 4, 8002, 11_990, stream=20)
    assert predict(file.load(), "H100").bound_by == "communication"


def test_a_gpu_that_idles_with_work_queued_is_not_held_up_by_the_host():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 30_000)
    file.operator("aten::mm", 0, 10)
    file.launch("sgemm", 5, 20_000, 10_000)
    assert parts_ms(file.load()) == {("unexplained", None, None): 20, ("operators", None, None): 10}


def test_cheaper_launches_do_not_shorten_a_wait_for_another_stream():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 30_000)
    file.operator("aten::mm", 0, 30_000)
    for at in (0, 4):
        file.launch("sgemm", at, 10 + 250 * at, 1000)
    file.launch("beside", 8, 29_990, 10, stream=9)
    file.runtime("cudaStreamSynchronize", 10, 29_990)
    assert predict(file.load(), "H100").run_time_without_ms("host") == pytest.approx(30, abs=0.05)


def steps_with_one_stall(category, name):
    """Four steps of 10 ms. The third takes 100 ms more, with a matmul on fake or host tensors."""
    file, start = ChromeFile(), 0
    for step, stall in enumerate((0, 0, 100_000, 0)):
        file.range(f"ProfilerStep#{step}", start, stall + 10_000)
        if stall:
            file.add(category, name, start, stall)
            file.operator("aten::bmm", start + 50_000, 10, [2, 8, 8], [2, 8, 8])
        file.operator("aten::mm", start + stall, 10, [2048, 2048], [2048, 2048])
        file.launch("sgemm", start + stall, start + stall + 2, 9998)
        file.runtime("cudaDeviceSynchronize", start + stall + 10, 9990)
        start += stall + 10_000
    return file.load()


def test_a_stall_in_one_step_keeps_the_mean_right():
    trace = steps_with_one_stall(FRAME, "Python GC")
    assert parts_ms(trace)["gc", None, None] == 25
    assert "every 4 steps" in trace.notes[0]
    prediction = predict(trace, "H100")
    assert prediction.run_time_ms == pytest.approx(35, rel=0.001)
    assert prediction.low_ms < 11 < 35 < prediction.high_ms


def test_compiling_is_a_cost_of_its_own_and_its_calls_are_no_work():
    trace = steps_with_one_stall("cpu_op", "entire_frame_compile")
    ((kind, time_ms, occurrences, every_steps, *_),) = trace.facts.occasional_costs
    assert (kind, round(time_ms), occurrences, every_steps) == ("compile", 100, 1, None)
    assert {op.name for op in trace.operations} == {"aten::mm"}
    assert parts_ms(trace) == {("operators", None, None): 10}
    assert predict(trace, "H100").run_time_ms == pytest.approx(10, rel=0.001)


def test_a_cpus_operators_and_collectives_are_not_carried():
    file = ChromeFile(gpu=None)
    file.range("ProfilerStep#0", 0, 100_000)
    file.add(*DECODE, 0, 30_000)
    for at in range(30_000, 60_000, 1000):
        file.operator("aten::mm", at, 100, [64, 64], [64, 64])
    file.add(RANGE, "gloo:all_reduce", 59_500, 40_500, thread=3)
    trace = file.load()
    assert parts_ms(trace) == {
        ("python", "decode", "frames.py:12"): 30,
        ("operators", None, None): 70,
    }
    assert predict(trace, "H100").host_work_ms == pytest.approx(30)


def test_a_profile_that_lacks_its_devices_work_is_not_split():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 100_000)
    file.operator("aten::mm", 0, 10, [64, 64], [64, 64])
    file.runtime("cudaLaunchKernel", 2)
    assert file.load().facts.step_parts is None


def test_torchs_own_profile_names_the_range_that_stalls():
    with torch.profiler.profile(record_shapes=True) as profiler:
        x = torch.ones(8, 8) @ torch.ones(8, 8)
        with torch.profiler.record_function("augment"):
            time.sleep(0.02)
        x.relu()
    profiler.export_chrome_trace("profile.json")
    assert parts_ms(load_trace("profile.json"))["python", "augment", None] >= 19


TF32, FP32 = "cutlass_80_tensorop_s1688gemm_128x128_32x5_tn_align4", "ampere_sgemm_128x64_tn"


@pytest.mark.parametrize(
    ("launches", "expected"),
    [
        ([("aten::mm", "float", TF32)], (True, None)),
        (
            [("aten::addmm", "float", FP32), ("aten::convolution_backward", "float", TF32)],
            (False, True),
        ),
        ([("aten::mm", "c10::Half", "turing_fp16_s1688gemm_fp16_256x128")], (None, None)),
        ([("custom::op", "float", "sm90_xmma_fprop_implicit_gemm_tf32f32")], (None, True)),
    ],
)
def test_tf32_is_seen_in_products_that_are_nested_anywhere(launches, expected):
    file = ChromeFile()
    file.operator("CompiledFunction", 0, 1000)
    for at, (operator, dtype, kernel) in enumerate(launches, 1):
        file.operator(operator, 100 * at, 50, [64, 64], [64, 64], dtype=dtype)
        file.launch(kernel, 100 * at + 10, 100 * at + 20, 30)
    facts = file.load().facts
    assert (facts.matmul_tf32, facts.cudnn_tf32) == expected
