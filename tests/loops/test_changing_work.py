"""Steps that stand for no others are tracked again, and so is work that has changed."""

import math
import time

import pytest
import torch
from torch.utils.data import DataLoader

from loops.following import batches, lightning, plain
from optracker import predict

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
both_loops = pytest.mark.parametrize("run", [lightning, plain])

SMALL, LARGE = [torch.ones(4, 2, 8)] * 25, [torch.ones(4, 8, 8)] * 25
STATE_BYTES = 2 * 4 * (8 * 16 + 16 + 16 + 1)


def trainable(trace):
    return sum(math.prod(weight.shape) for weight in trace.parameters if weight.trainable)


def thawing(step, model):
    model[0].requires_grad_(step >= 20)


@both_loops
def test_unfrozen_weights_update_the_answer(run):
    result = run(batches(40), thawing)

    assert list(map(trainable, result.answers)) == [17, 161]
    assert min(result.trace.steps) > 20 and len(result.trace.steps) == 3
    assert predict(result.trace, "T4").memory.optimizer_bytes >= STATE_BYTES
    (note,) = result.trace.notes
    assert "161 weights train, not 17" in note and "backward operations, not" in note
    assert result.weights == run(batches(40), thawing, enabled=False)


def test_a_step_from_before_a_change_stays_if_it_needed_more_memory():
    def freezing(step, model):
        model[0].requires_grad_(step < 20)
        if step < 20:
            torch.ones(100_000)

    trace = lightning(batches(40), freezing).trace

    assert [step.weight for step in trace.records] == [0, 1, 1, 1]
    assert predict(trace, "T4").memory.activations_bytes >= 400_000


@pytest.mark.parametrize(
    ("steps", "told"), [([5], "is for the earlier work"), ([5, 35], "backward")]
)
def test_the_steps_that_the_user_chose_stay_and_the_change_is_told(steps, told):
    trace = lightning(batches(40), thawing, steps=steps).trace

    assert trace.steps == steps
    assert told in trace.notes[0]


def test_weights_that_a_step_switches_on_and_off_are_no_change():
    trace = plain(
        batches(40), lambda step, model: model[0].requires_grad_(step % 2 == 0) and 1
    ).trace

    assert (trace.steps, trace.notes) == ([5, 6, 7], ())


@both_loops
def test_inputs_that_grow_for_good_set_the_rest_of_the_run(run):
    result = run(DataLoader(SMALL + LARGE, None), total_steps=1000)

    trace = result.trace
    assert len(result.answers) == 2
    assert "4 times the numbers" in trace.notes[0]
    assert "inputs of 4x8x8, not 4x2x8" in trace.notes[0]
    assert sum(trace.step_weights[step] for step in trace.steps if step >= 25) == pytest.approx(
        0.975, abs=0.002
    )


def test_sizes_that_come_back_stay_a_mix():
    trace = lightning(DataLoader(SMALL + LARGE + SMALL, None), total_steps=1000).trace

    assert trace.step_weights[25] == pytest.approx(1 / 3)


@both_loops
def test_host_work_that_begins_later_is_carried_over(run):
    result = run(batches(56), lambda step, _: time.sleep(0.05) if step >= 22 else None)

    assert [predict(trace, "T4").host_work_ms > 40 for trace in result.answers] == [False, True]
    assert "a step takes" in result.trace.notes[0]
    assert not any(cost.every_steps for cost in result.trace.facts.occasional_costs or ())


def test_more_operators_on_the_same_batches_are_tracked_and_named():
    def heavier(step, model):
        start_s = time.perf_counter()
        for _ in range(step >= 22):
            torch.ones(500, 500) @ torch.ones(500, 500)
        while step >= 22 and time.perf_counter() < start_s + 0.04:
            torch.ones(300, 300) @ torch.ones(300, 300)

    trace = lightning(batches(56), heavier).trace

    assert min(trace.steps) > 22
    assert "new work at test_changing_work.py" in trace.notes[0]


def overflowing(*steps):
    return lambda step, _: math.inf if step in steps else 1


def scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024)


@both_loops
@pytest.mark.parametrize("skipped", [range(9), range(5), [6], [3, 4, 5, 6]])
def test_steps_whose_update_was_skipped_are_counted_and_not_kept(run, skipped):
    result = run(batches(24), overflowing(*skipped), scaler=scaler)

    trace = result.trace
    assert len(trace.steps) == 3 and not set(trace.steps) & set(skipped)
    assert (trace.facts.accumulation, trace.notes) == (1, ())
    assert len({len(step.operations) for step in trace.records}) == 1
    assert predict(trace, "T4").memory.optimizer_bytes >= STATE_BYTES
    assert result.readings[-1].step >= 22
    assert result.weights == run(batches(24), overflowing(*skipped), scaler=scaler, enabled=False)


@both_loops
def test_a_chosen_step_that_was_skipped_gives_way_to_a_later_one(run):
    (step,) = run(batches(12), overflowing(4), scaler=scaler, steps=[4]).trace.steps

    assert step in (5, 6)


def test_a_run_that_never_updates_says_so():
    trace = lightning(batches(8), overflowing(*range(8)), scaler=scaler).trace

    assert "was skipped after an overflow" in trace.notes[0]


def test_a_slow_start_is_not_carried_through_the_run():
    trace = plain(batches(70), lambda step, _: time.sleep(0.04) if step < 22 else None).trace

    assert predict(trace, "T4").host_work_ms < 20
    assert "The work changed" in trace.notes[0]
