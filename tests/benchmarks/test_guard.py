"""Predictions do not move unnoticed, and do not get worse on the steps that we timed."""

import json
from pathlib import Path
from statistics import fmean

import pytest

import pinned
from timings.accuracy import scored
from timings.steps import read_steps


@pytest.mark.parametrize("path", pinned.RECIPES, ids=lambda path: "/".join(Path(path).parts[-3:]))
def test_the_pinned_predictions_stay(path):
    stored = json.loads(pinned.PINNED.read_text())[path]

    found = pinned.figures(path)

    assert found == {name: pytest.approx(figures, rel=1e-5) for name, figures in stored.items()}


@pytest.mark.slow
def test_the_errors_on_our_h200_steps_get_no_worse():
    """The limits are today's errors, rounded up. Lower them when the model improves."""
    rows = list(scored(read_steps()))

    by_gpu = [time for step, time, _ in rows if step.is_bound_by_gpu]
    by_host = [time for step, time, _ in rows if not step.is_bound_by_gpu]
    assert len(rows) == 118
    assert fmean(abs(time.error) for time in by_gpu) < 0.086
    assert fmean(abs(time.error) for time in by_host) < 0.192
    assert fmean(abs(memory.error) for *_, memory in rows) < 0.022
    assert fmean(time.inside for _, time, _ in rows) >= 0.8
