"""Batches that vary in size, against a prediction of every one of them."""

import functools
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_jobs import Net, fit, silent
from optracker import predict
from optracker.analysis import assess
from optracker.loops.batches import elements_of
from optracker.report import terminal

LENGTHS = (torch.randn(150, generator=torch.Generator().manual_seed(0)) * 0.7 + 4).exp()
LENGTHS = LENGTHS.clamp(8, 400).long().tolist()


class Attending(Net):
    """Its scores cost the square of the length."""

    def loss(self, batch):
        hidden = self.body(batch)
        return self.head(nn.functional.softmax(hidden @ hidden.mT, -1) @ hidden).mean()

    def validation_step(self, batch, batch_idx):
        self.loss(batch)


def run(lengths, settings=None, **job):
    batches = [torch.ones(2, length, 6) for length in lengths]
    fit([callback := silent(**settings or {})], Attending, lambda: DataLoader(batches, None), **job)
    return callback.trace


def figures(trace):
    step = predict(trace, "T4")
    return step.model_flops, step.memory.activations_bytes


@functools.cache
def longest():
    return figures(run([max(LENGTHS)] * 2))[1]


def true_flops(length):
    """Two layers, the first without its input's gradient, and two products, for 2 samples."""
    return 2 * 2 * length * (2 * 6 * 12 + 3 * 12 + 3 * 2 * 12 * length)


@functools.cache
def mean_device_ms():
    """From a trace of every length."""
    distinct = sorted(set(LENGTHS))
    trace = run([8, *distinct], {"steps": range(1, len(distinct) + 1)})
    steps = (replace(trace, records=(step,)) for step in trace.records)
    times_ms = dict(zip(distinct, (predict(s, "T4").device_time_ms for s in steps), strict=True))
    return fmean(times_ms[length] for length in LENGTHS)


@pytest.mark.parametrize("lengths", [LENGTHS, sorted(LENGTHS)], ids=["shuffled", "sorted"])
def test_time_is_that_of_the_mix_and_memory_that_of_the_largest(lengths):
    trace = run(lengths)
    flops, activations_bytes = figures(trace)
    assert flops == pytest.approx(fmean(map(true_flops, lengths)), rel=0.05)
    assert predict(trace, "T4").device_time_ms == pytest.approx(mean_device_ms(), rel=0.05)
    assert activations_bytes == pytest.approx(longest(), rel=0.02)
    assert len(trace.records) <= 16
    assert "mix of the 150 that were seen" in " ".join(terminal.summary(assess(trace)).split())


def test_a_large_batch_inside_a_cycle_gives_the_memory_and_no_time():
    trace = run([20] * 19 + [max(LENGTHS)] + [20] * 4, accumulate_grad_batches=2)
    assert [(step.index, step.weight > 0) for step in trace.records[2:]] == [(7, True), (9, False)]
    assert figures(trace)[1] == pytest.approx(longest(), rel=0.02)


def test_steps_that_the_user_chose_get_no_others_but_a_note():
    trace = run([20, 20, 20, 60], {"steps": [1]})
    assert trace.steps == [1]
    assert any("larger than the largest that was tracked" in note for note in trace.notes)


def test_equal_batches_are_no_mix():
    trace = run([20] * 12)
    assert ([step.weight for step in trace.records], trace.facts.batches_seen) == ([1, 1, 1], None)


def test_a_batchs_numbers_are_found_in_any_nest():
    batch = {"images": [torch.ones(3, 4), torch.ones(3, 5)], "names": ["a"] * 999, "y": None}
    assert elements_of(batch) == 27
    assert elements_of([torch.ones(2)] * 1000) == 2000


@pytest.mark.parametrize("validates", [False, True])
def test_a_long_fit_counts_every_batch_and_still_catches_a_large_one(validates):
    """Past step 200, a usual batch is only noted."""
    lengths = [20, 20, 20, 40] * 75
    lengths[260] = max(LENGTHS)
    job = {"validation": lambda: DataLoader([torch.ones(2, 9, 6)], None), "val_check_interval": 70}
    trace = run(lengths, **job if validates else {})
    assert (trace.facts.batches_seen, trace.steps[-1]) == (300, 260)
    flops, activations_bytes = figures(trace)
    assert flops == pytest.approx(fmean(map(true_flops, lengths)), rel=0.002)
    assert activations_bytes == pytest.approx(longest(), rel=0.02)
    assert len(trace.validation) == validates


def test_a_step_chosen_late_in_a_long_fit_is_the_one_that_is_tracked():
    lengths = [20] * 150
    lengths[110] = 21
    trace = run(lengths, {"steps": [259, 260, 299]}, max_epochs=2)
    firsts = [next(op for op in s.operations if op.name == "aten::linear") for s in trace.records]
    assert [(op.step, op.inputs[0].shape[1]) for op in firsts] == [(259, 20), (260, 21), (299, 20)]
