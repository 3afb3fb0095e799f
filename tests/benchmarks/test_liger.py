"""The fused kernels stay near Liger's own measurements."""

import pytest

import liger

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning", "ignore:::lightning")


@pytest.mark.parametrize(
    ("kernel", "size"),
    [("fused_linear_cross_entropy", "16384"), ("geglu", "4096"), ("rope", "16384")],
)
def test_time_is_within_20_and_memory_within_10_percent(measurements, kernel, size):
    wanted = {"kernel": kernel, "value": size, "provider": "liger", "mode": "full"}
    rows = [row for row in liger.read_rows(measurements) if wanted.items() <= row.items()]
    errors = {what: abs(score.error) for what, _, score in liger.scores_of(rows)}
    assert errors["time"] < 0.2
    assert errors["memory"] < 0.1
