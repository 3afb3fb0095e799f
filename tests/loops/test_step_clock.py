import pytest
import torch

from optracker.capture.backend import backend_of
from optracker.loops.mix import level_of
from optracker.loops.step_clock import StepClock


class Run:
    """Drives a StepClock on a fake clock."""

    def __init__(self, device="cpu"):
        self.now_ms = 0.0
        backend = backend_of(torch.device(device))
        backend.now_s = lambda: self.now_ms / 1000
        self.clock = StepClock(backend)

    def step_ms(self, seen=()):
        return self.clock.facts(dict(seen)).get("plain_step_ms")

    def step(self, *batches, size=1):
        """Each batch is a wait and some work. Whether the step was timed."""
        self.clock.start_step(level_of(size))
        if is_timed := self.clock.timing:
            for wait_ms, work_ms in batches:
                if wait_ms is None:
                    self.clock.interrupt()
                self.now_ms += 1000 if wait_ms is None else wait_ms
                self.clock.start_batch()
                self.now_ms += work_ms
                self.clock.end_batch()
            self.clock.end_step(level_of(size))
        return is_timed


def test_an_outlier_does_not_count_but_a_burst_of_waiting_does():
    run = Run()
    for batch in [(500, 10), (0, 10), (0, 300), (0, 10), (40, 10)]:
        run.step(batch)
    assert run.step_ms() == pytest.approx(20)


def test_a_step_is_a_whole_cycle_and_validation_is_no_wait():
    run = Run()
    for _ in range(3):
        run.step((2, 10), (None, 15))
    run.step((2, 15))  # the shorter cycle at an epoch's end
    assert run.step_ms() == pytest.approx(29)


def test_later_only_new_sizes_are_timed_and_the_time_is_that_of_the_mix():
    run = Run()
    assert run.step_ms() is None
    assert [run.step((0, 10), size=100) for _ in range(201)] == [True] * 200 + [False]
    assert [run.step((0, 40), size=400) for _ in range(4)] == [True] * 3 + [False]
    seen = {level_of(100): 2, level_of(200): 1, level_of(400): 1}
    assert run.step_ms(seen) == pytest.approx((10 + 10 + 20 + 40) / 4, rel=0.01)


def test_a_macs_queued_work_is_waited_for(monkeypatch):
    run, queued_ms = Run("mps"), []

    def drain():
        run.now_ms += queued_ms.pop() if queued_ms else 0

    monkeypatch.setattr(torch.mps, "synchronize", drain)
    run.clock.start_step(0)
    run.clock.start_batch()
    queued_ms.append(30)
    run.clock.end_batch()
    run.clock.end_step(0)
    assert run.step_ms() == pytest.approx(30)
