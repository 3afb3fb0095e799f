"""The loader's rate, against a simulated DataLoader whose true one is known."""

import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from lightning_jobs import loader, tracked
from lightning_jobs import store as store
from optracker import predict
from optracker.loops.loader_clock import LoaderClock


def simulate(workers, batch_s, step_s, steps, lead_s=0.0, prefetch=2):
    """Each worker takes its batches in turn, and is asked for one more as one is handed over."""
    now = [lead_s]
    pool = SimpleNamespace(num_workers=workers, prefetch_factor=prefetch)
    clock = LoaderClock({"a": [pool]}, 0.0, lambda: now[0])
    ready_s, handed_s = [], []
    for k in range(steps):
        asked_s = handed_s[k - workers * prefetch] if k >= workers * prefetch else 0.0
        ready_s.append(max(asked_s, ready_s[k - workers] if k >= workers else 0.0) + batch_s)
        clock.start_fetch()
        now[0] = max(now[0], ready_s[k]) + 0.0002
        clock.end_fetch()
        handed_s.append(now[0])
        now[0] += step_s + (20 * batch_s if k in (5, 6, 7) else 0)  # tracking lets it catch up
    return clock.facts(1)


@given(
    workers=st.integers(1, 8),
    batch_ms=st.integers(1, 2000),
    step_ms=st.integers(1, 2000),
    steps=st.sampled_from([8, 9, 30, 200]),
    lead_s=st.sampled_from([0, 5]),
)
def test_the_true_rate_lies_between_the_bounds(workers, batch_ms, step_ms, steps, lead_s):
    facts = simulate(workers, batch_ms / 1000, step_ms / 1000, steps, lead_s)
    true_ms = batch_ms / workers
    assert facts["loader_ms"] <= true_ms * 1.01 + 0.3
    assert facts["loader_slowest_ms"] >= true_ms * 0.94


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_loader_that_training_waits_for_is_measured_and_not_added(workers):
    facts = simulate(workers, batch_s=0.2, step_s=0.01, steps=8)
    assert (
        facts["loader_ms"] == facts["loader_slowest_ms"] == pytest.approx(200 / workers, rel=0.02)
    )
    assert facts["data_wait_ms"] == pytest.approx(0.2)


def test_a_slow_step_says_nothing_against_the_loader():
    facts = simulate(4, batch_s=0.04, step_s=3.0, steps=8)
    assert (facts["loader_ms"], facts["loader_slowest_ms"]) == pytest.approx((0, 10), abs=0.1)


class Busy(list):
    def __getitem__(self, index):
        until_s = time.process_time() + 0.03
        while time.process_time() < until_s:
            pass
        return super().__getitem__(index)


@pytest.mark.usefixtures("store")
def test_no_gpu_steps_faster_than_a_real_worker():
    def data():
        return DataLoader(Busy(loader(9)), None, num_workers=1, multiprocessing_context="fork")

    callback = tracked(data=data)
    step, facts = callback.predictions["H100"], callback.trace.facts
    assert facts.loader_workers == 1
    assert step.high_ms >= 28 and step.run_time_ms > 15 > 3 * step.fed_step_ms
    assert predict(callback.trace, "H100", data_wait_ms=0).run_time_ms == step.fed_step_ms
