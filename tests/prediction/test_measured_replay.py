"""The replay of measured steps, against timelines worked out by hand."""

from dataclasses import replace

import pytest

from chrome_files import ChromeFile
from optracker import predict
from optracker.prediction.anchor.roles import step_roles
from optracker.prediction.anchor.timeline import Pace, Timeline
from optracker.prediction.simulate.replay import Replay
from optracker.trace import RunFacts
from optracker.trace.timings import StepPart


def replayed_us(file, scale=1.0, **facts):
    (step,) = file.load().records
    timeline = Timeline(step, step_roles(step), RunFacts(**{"origin": "imported"} | facts))
    kernels_ms = [scale * k.duration_us / 1e3 for op in step.operations for k in op.kernels]
    return (
        1e3
        * Replay(timeline.tasks(kernels_ms, {}, Pace()), timeline.transfers(kernels_ms)).time_ms()
    )


def step_with_a_sync():
    """100 us of host, a kernel of 1,000 us that `item` waits for, and 400 us more of host."""
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 1500)
    file.operator("aten::mm", 0, 100, [2048, 2048], [2048, 2048])
    file.launch("sgemm", 98, 100, 1000)
    file.operator("aten::item", 100, 1000, [])
    file.runtime("cudaStreamSynchronize", 101, 999)
    return file


@pytest.mark.parametrize(("scale", "expected_us"), [(1, 1500), (0.5, 1000), (3, 3500)])
def test_the_wait_of_a_sync_is_worked_out_again(scale, expected_us):
    assert replayed_us(step_with_a_sync(), scale) == pytest.approx(expected_us)


def test_the_operation_that_waited_is_named():
    assert predict(step_with_a_sync().load(), "L4").syncs == {"aten::item": 1}


def test_the_trackers_own_last_sync_holds_nothing_up():
    file = step_with_a_sync()
    file.events = [event for event in file.events if event["name"] != "aten::item"]
    assert replayed_us(file) == pytest.approx(1500)
    assert replayed_us(file, origin="live") == pytest.approx(1100)
    file.runtime("cudaDeviceSynchronize", 1101, 1)  # the first release closed with two
    assert replayed_us(file, origin="live") == pytest.approx(1100)


def test_the_first_releases_pauses_between_accumulated_batches_hold_nothing_up():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 2600)
    for start in (0, 1500):
        file.operator("aten::mm", start, 100, [2048, 2048], [2048, 2048])
        file.launch("sgemm", start + 98, start + 100, 1000)
        file.runtime("cudaDeviceSynchronize", start + 101, 998)
        file.runtime("cudaDeviceSynchronize", start + 1099, 1)
    assert replayed_us(file, origin="live") == pytest.approx(2600, abs=2)
    assert replayed_us(file, origin="live", accumulation=2) == pytest.approx(2100)


def test_waiting_for_room_in_the_queue_is_not_the_hosts_work():
    file = ChromeFile()
    file.operator("aten::mm", 0, 9000)
    for n in range(1000):
        file.launch("queued", 2 * n, 100 * n + 2, 100)
    file.kernel("last", file.runtime("cudaLaunchKernel", 2000, 7000), 100_002, 100)
    file.range("ProfilerStep#0", 0, 9000)
    assert replayed_us(file) == pytest.approx(100_102)
    assert replayed_us(file, 0.01) == pytest.approx(2000 + 2 * 8, abs=2)  # two waits of 8 us


def test_a_host_that_runs_ahead_hides_even_its_slow_start():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 5000)
    file.operator("aten::mm", 4000, 100)
    file.launch("sgemm", 4090, 30_000, 20_000)
    assert replayed_us(file) == pytest.approx(20_000)
    assert replayed_us(file, 0.1) == pytest.approx(5000, abs=10)
    assert any("25.9 ms after its launch" in note for note in predict(file.load(), "H100").notes)


def test_work_beside_the_main_stream_adds_only_what_sticks_out():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 10)
    file.operator("aten::mm", 0, 10)
    file.launch("main", 0, 2, 500)
    file.launch("main", 2, 502, 500)
    file.launch("beside", 4, 802, 300, stream=9)
    assert replayed_us(file) == pytest.approx(1102)


def with_plain_step(file, plain_ms):
    trace = file.load()
    return replace(trace, facts=replace(trace.facts, plain_step_ms=plain_ms))


@pytest.mark.parametrize("plain_ms", [1.25, 1.75])
def test_the_host_is_scaled_so_that_the_replay_gives_the_plain_step(plain_ms):
    prediction = predict(with_plain_step(step_with_a_sync(), plain_ms), "H100")
    assert prediction.run_time_ms == pytest.approx(plain_ms, rel=0.002)
    assert prediction.host_time_ms == pytest.approx(plain_ms - 1, rel=0.03)
    assert prediction.device_time_ms == pytest.approx(1)


def test_a_plain_step_that_waited_for_the_loaders_workers_is_not_blamed_on_the_host():
    trace = with_plain_step(step_with_a_sync(), 40)
    trace = replace(trace, facts=replace(trace.facts, loader_ms=40, loader_slowest_ms=40))
    assert predict(trace, "H100").run_time_ms == pytest.approx(40)
    assert predict(trace, "H100", data_wait_ms=0).run_time_ms < 1.5


def test_without_a_plain_step_the_range_reaches_down_to_the_gpus_own_time():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 50_000)
    file.operator("aten::mm", 0, 45_000, [8192, 8192], [8192, 8192])
    file.launch("sgemm", 30_000, 30_010, 10_000)
    assert predict(file.load(), "H100").low_ms == pytest.approx(10)
    assert predict(with_plain_step(file, 50), "H100").low_ms > 40


def test_noise_in_a_gpu_bound_plain_step_is_not_blamed_on_the_host():
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, 1000)
    file.operator("aten::mm", 0, 1000, [8192, 8192], [8192, 8192])
    file.launch("sgemm", 0, 2, 20_000)
    prediction = predict(with_plain_step(file, 20.6), "H100")
    assert prediction.run_time_ms == pytest.approx(20.6, rel=0.002)
    assert prediction.host_time_ms <= 1


def live_with_a_logger(file, logger_ms, plain_ms):
    trace = with_plain_step(file, plain_ms)
    parts = (StepPart("logger", *[logger_ms] * 3),)
    return replace(trace, facts=replace(trace.facts, origin="live", step_parts=parts))


def step_that_logs(start_us, length_us):
    """1 ms of host, a kernel of 20 ms, and an `item` that waits for it from `start_us` on."""
    file = ChromeFile()
    file.range("ProfilerStep#0", 0, length_us)
    file.operator("aten::mm", 0, 1000, [8192, 8192], [8192, 8192])
    file.launch("sgemm", 998, 1000, 20_000)
    file.operator("aten::item", start_us, 21_000 - start_us, [])
    file.runtime("cudaStreamSynchronize", start_us + 1, 20_999 - start_us)
    return file


@pytest.mark.parametrize("tracked_us", [21_000, 221_000, 421_000])
def test_live_host_work_counts_once_whatever_the_tracked_step_shows_of_it(tracked_us):
    prediction = predict(live_with_a_logger(step_that_logs(1000, tracked_us), 200, 220.8), "H100")
    assert prediction.run_time_ms == pytest.approx(220.8, abs=0.01)
    assert prediction.fed_step_ms == pytest.approx(20.8, abs=0.01)
    assert prediction.host_time_ms == pytest.approx(0.8, abs=0.02)


def test_live_host_work_that_a_kernel_hides_shows_only_on_a_faster_gpu():
    trace = live_with_a_logger(step_that_logs(19_000, 21_000), 18, 20.8)
    assert predict(trace, "H100").run_time_ms == pytest.approx(20.8, abs=0.01)
    faster = predict(trace, "H100", precision="bf16-true")
    assert faster.fed_step_ms < 10
    assert faster.run_time_ms == pytest.approx(18.8, abs=0.1)
