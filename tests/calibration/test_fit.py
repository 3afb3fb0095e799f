"""The fit, on timings made with known factors and on rows of the public tables."""

import itertools

import numpy as np
import pytest

from fitting.fit import Problem
from fitting.held_out import HeldOut, family_of, gpu_of, source_of
from fitting.observations import Observation, alone, circumstance, stretches_of
from optracker import get_device
from optracker.costs.matmul import gemm
from optracker.costs.work import Matmul, streaming
from optracker.prediction.timing.coefficients import Coefficients
from optracker.prediction.timing.host import Launch, time_host
from optracker.prediction.timing.kernels import time_kernel
from optracker.prediction.timing.terms import target_of

WORKS = [
    *(gemm(Matmul(1, *sizes), "float16") for sizes in itertools.product((200, 4096), repeat=3)),
    *(
        streaming(kind, 10**n, "float16", 2)
        for kind in ("elementwise", "gather")
        for n in (4, 7, 9)
    ),
]
TRUTH = Coefficients({"gather issue": 1.8, "issue @ ada": 1.1})


def observe(gpu, family=None, slowdown=1.0):
    target = target_of(get_device(gpu), None)
    times_ms = (slowdown * time_kernel(work, target, TRUTH).ms for work in WORKS)
    return [
        Observation(ms, target, alone([work]), 30, f"owner of {gpu}", family)
        for ms, work in zip(times_ms, WORKS, strict=True)
    ]


def test_the_fit_times_kernels_as_predictions_do():
    problem = Problem(observe("L4") + observe("H100"))
    errors, _ = problem.evaluate(np.log([TRUTH.factors.get(name, 1) for name in problem.names]))
    assert np.abs(errors).max() < 1e-9


def test_its_slopes_match_finite_differences():
    problem = Problem(observe("L4"))
    start = np.zeros(len(problem.names))
    direction = np.random.default_rng(0).normal(size=len(start))
    errors, slopes = problem.evaluate(start)
    moved, _ = problem.evaluate(start + 1e-6 * direction)
    assert (moved - errors) / 1e-6 == pytest.approx(slopes @ direction, abs=1e-3)


def test_it_finds_a_shared_factor_and_carries_it_to_a_gpu_that_it_never_saw():
    problem = Problem(observe("L4") + observe("H100") + observe("T4"))
    fitted = Coefficients(problem.factors(problem.solve()))
    target = target_of(get_device("A100"), None)
    found, true, plain = (
        time_kernel(WORKS[-1], target, c).ms for c in (fitted, TRUTH, Coefficients())
    )
    assert true > 1.4 * plain
    assert found == pytest.approx(true, rel=0.06)


def test_a_sync_keeps_the_host_from_running_ahead():
    target = target_of(get_device("H100"), None)
    long, idle = Launch((WORKS[-1],), "operator", syncs=True), Launch((), "operator")
    device_ms = time_kernel(WORKS[-1], target, Coefficients()).ms
    host_ms = 1000 * time_host(idle, target, Coefficients())
    assert 0.5 < host_ms / device_ms < 2
    step = Observation(device_ms + host_ms, target, stretches_of([long, *[idle] * 1000]), 1, "")
    problem = Problem([step])
    assert problem.evaluate(np.zeros(len(problem.names)))[0] == pytest.approx(0, abs=1e-6)


def test_how_a_source_measured_is_fitted_and_not_shipped():
    stopwatch = (circumstance("slow stopwatch", 1.0),)
    slow = [each._replace(factors=stopwatch) for each in observe("H100", slowdown=2)]
    problem = Problem(observe("H100") + slow)
    fitted = Coefficients(problem.factors(problem.solve()))
    found, true = (time_kernel(WORKS[-1], slow[0].target, c).ms for c in (fitted, TRUTH))
    assert found == pytest.approx(true, rel=0.03)


def fits(slowdown):
    return HeldOut(observe("T4", "a") + observe("H100", "b") + observe("L4", "c", slowdown), [])


def test_what_is_left_out_cannot_change_its_own_fit():
    usual, slow = fits(1), fits(3)
    for left_out in ((gpu_of, "L4"), (family_of, "c"), (source_of, "owner of L4")):
        assert usual.without(*left_out).factors == slow.without(*left_out).factors
    assert usual.without(family_of, "a").factors != slow.without(family_of, "a").factors


def test_the_range_covers_a_source_that_the_others_do_not_foretell():
    assert fits(1).on_everything().spreads["any kernel"] < 0.1
    assert sum(fits(3).on_everything().spreads.values()) > np.log(2.5)


def test_evidence_needs_four_machines_and_for_a_board_two_sources():
    gpus = ("T4", "L4", "A100", "H100", "H200")
    held = HeldOut([each for gpu in gpus for each in observe(gpu, "a")], [])

    timed = held.on_everything().timed["16-bit matmuls"]
    assert sorted(timed) == ["ada", "ampere", "hopper", "hopper at 700 W", "nvidia", "turing"]
    assert "ada" not in held.without(gpu_of, "L4").timed["16-bit matmuls"]
    assert fits(1).on_everything().timed == {}
