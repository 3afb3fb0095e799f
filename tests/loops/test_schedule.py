import math

import pytest

from optracker.loops.schedule import StepSchedule
from optracker.settings import Settings


def chosen(length, **settings):
    schedule, steps = StepSchedule(Settings(**settings)), [-1]
    while (step := schedule.next_from(steps[-1] + 1)) < length:
        steps.append(step)
    return steps[1:]


@pytest.mark.parametrize("probability", [0.01, 0.5, 0.9])
def test_each_step_is_drawn_with_the_probability(probability):
    length = 20_000
    steps = chosen(length, sample_probability=probability)
    deviation = math.sqrt(length * probability * (1 - probability))
    assert abs(len(steps) - length * probability) < 4 * deviation
    assert steps == chosen(length, sample_probability=probability)


def test_the_smallest_probability_draws_nothing():
    assert chosen(10**9, sample_probability=5e-324) == []


def test_an_interval_leaves_out_step_0():
    assert chosen(10, every_n_steps=3) == [3, 6, 9]
