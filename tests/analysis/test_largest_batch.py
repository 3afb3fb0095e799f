"""The search for the largest batch that fits."""

import json
from dataclasses import replace
from functools import cache

import pytest
from torch import nn

from dry_models import dry
from optracker import OpTrackerError, get_device, predict
from optracker.analysis.largest_batch import MAX_BATCH_SIZE, largest_batch
from optracker.cli import main
from optracker.trace import Step, Trace


@cache
def trace_at(batch_size):
    """Up to a batch of about 30 the peak lies in the optimizer, and does not grow."""
    return dry(lambda: nn.Sequential(nn.Linear(8192, 8192), nn.GELU()), batch_size, 64, 8192)


def predicted(batch_size, gpu="T4", **options):
    return predict(trace_at(2), gpu, batch_size=batch_size, **options)


@pytest.mark.parametrize(
    ("start", "options"), [(1, {}), (2**14, {}), (1, {"precision": "16-mixed", "gpus": 2})]
)
def test_a_dry_run_of_the_answer_fits_and_one_of_a_sample_more_does_not(start, options):
    asked = []

    size = largest_batch(lambda n: asked.append(n) or predicted(n, **options), start)

    assert predict(trace_at(size), "T4", **options).fits
    assert not predict(trace_at(size + 1), "T4", **options).fits
    assert len(set(asked)) == len(asked) <= 7  # halving would take over 20


def test_a_saved_trace_has_a_largest_batch_too(capsys):
    trace_at(2).save("trace.json.gz")

    main(["plan", "trace.json.gz", "--largest-batch", "--device", "T4", "--gpus", "1", "--json"])

    (row,) = json.loads(capsys.readouterr().out)["options"]
    assert [predicted(row["batch_size"] + more).fits for more in (0, 1)] == [True, None]


def test_none_fits_where_the_weights_do_not():
    small = replace(get_device("T4"), memory_gib=1.0)

    assert largest_batch(lambda n: predicted(n, small), start=2**14) == 0


def test_memory_that_ignores_the_batch_ends_at_the_limit():
    assert largest_batch(lambda _: predicted(1)) == MAX_BATCH_SIZE


def test_a_sudden_jump_in_memory_is_found():
    assert largest_batch(lambda n: predicted(1 if n <= 777 else 2**14)) == 777


def test_unknown_memory_is_an_error():
    operations = (replace(op, reads=(), writes=()) for op in trace_at(2).operations[:1])
    blind = Trace((Step(1, tuple(operations)),))

    with pytest.raises(OpTrackerError, match="does not tell the memory"):
        largest_batch(lambda _: predict(blind, "T4"))
