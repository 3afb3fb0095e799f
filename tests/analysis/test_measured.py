import csv
from dataclasses import replace

import pytest

from chrome_files import ChromeFile, small_step
from optracker import get_device
from optracker.analysis import assess
from optracker.analysis.measured import measured
from optracker.report.tables import operations_csv
from optracker.trace import Listing


def test_overlapping_streams_are_busy_once():
    file = small_step()
    file.operator("aten::copy_", 750, 10)
    file.launch("beside", 752, 670, 100, stream=9)
    file.kernel("left_over", 999, -40, 30)
    figures = measured(file.load())
    assert (figures.device_time_ms, figures.busy_ms, figures.idle_ms) == pytest.approx(
        (0.8, 0.75, 0.25)
    )
    assert figures.orphan_kernels == 1


def test_rates_are_set_against_the_peak_of_their_format():
    mm, triton, add = measured(small_step().load()).rates
    h100 = get_device("H100")
    assert mm.flops_per_s == pytest.approx(2 * 2048**3 / 400e-6)
    assert mm.share_of_peak_flops == pytest.approx(
        mm.flops_per_s / h100.peak_tflops["float32"] / 1e12
    )
    assert add.bytes_per_s == pytest.approx(3 * 4 * 4096**2 / 100e-6)
    assert add.share_of_peak_bandwidth == pytest.approx(
        add.bytes_per_s / h100.bandwidth_gb_per_s / 1e9
    )
    assert triton == ("triton_poi_fused_0", 0.2, None, None, None, None)


def test_an_unknown_gpu_has_rates_but_no_shares():
    mm = measured(small_step("Acme Z1").load()).rates[0]
    assert mm.flops_per_s > 0
    assert mm.share_of_peak_flops is None


def test_operators_under_the_threshold_have_no_rates():
    trace = replace(small_step().load(), listing=Listing(metrics_threshold_ms=0.2))
    assert [rate.name for rate in measured(trace).rates] == ["aten::mm"]


def test_a_cpu_trace_has_no_measured_gpu():
    file = ChromeFile()
    file.operator("aten::mm", 0, 10)
    assert measured(file.load()) is None


def rate_of(operator, duration_us, dtype="float"):
    file = ChromeFile()
    file.operator(operator, 0, 10, [4096, 4096], [4096, 4096], dtype=dtype)
    file.launch("unheard_of", 2, 5, duration_us)
    return measured(file.load()).rates[0]


def test_an_fp32_product_that_passes_its_peak_ran_on_tensor_cores():
    tf32_flops_per_s = get_device("H100").peak_tflops["tf32"] * 1e12
    share = rate_of("aten::mm", 500).share_of_peak_flops
    assert share == pytest.approx(2 * 4096**3 / 500e-6 / tf32_flops_per_s)


def test_no_rate_is_above_the_peak():
    assert rate_of("aten::mm", 100, "c10::BFloat16").flops_per_s is None
    cached = rate_of("aten::add", 30)
    assert (cached.bytes_per_s, cached.share_of_peak_bandwidth) == (None, None)


@pytest.mark.parametrize(("duration_us", "is_shown"), [(5000, True), (5, False)])
def test_the_table_of_operations_has_no_rate_above_the_peak(duration_us, is_shown):
    file = ChromeFile()
    file.operator("aten::mm", 0, 10, [4096, 4096], [4096, 4096])
    file.launch("unheard_of", 2, 5, duration_us)
    (row,) = csv.DictReader(operations_csv(assess(file.load())).splitlines())
    assert bool(row["measured_flops_per_s"]) == is_shown
