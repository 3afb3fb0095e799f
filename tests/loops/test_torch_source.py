"""A plain loop gets the callback's clocks and its validation, and trains as it would have."""

import sys
import time
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from loops import following


class Slow(Dataset):
    def __init__(self, length=40):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.randn(8)


def train(loader, epochs=1, accumulation=1, validation_batches=0, is_periodic=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(epochs):
        for number, batch in enumerate(loader, 1):
            model.train()(batch).sum().backward()
            if number % accumulation == 0:
                optimizer.step()
        with torch.no_grad():
            for _ in range(validation_batches if is_periodic or epoch + 1 == epochs else 0):
                model.eval()(torch.randn(64, 8))
    return [weight.tolist() for weight in model.parameters()]


def followed(job, **settings):
    result = following.followed(job, **settings)
    return result.trace, result.weights


def test_the_loader_is_timed_in_plain_steps_for_all_batches_of_a_step():
    def job():
        return train(DataLoader(Slow(80), 2, shuffle=True), epochs=2, accumulation=4)

    trace, weights = followed(job)

    assert weights == job()
    assert (trace.steps, trace.facts.accumulation) == ([5, 6, 7], 4)
    assert 4 * 2 * 5 <= trace.facts.data_wait_ms <= trace.facts.plain_step_ms * 2


def test_the_workers_rate_bounds_the_step():
    trace, _ = followed(lambda: train(DataLoader(Slow(160), 4, num_workers=1)))

    assert trace.facts.loader_workers == 1
    assert trace.facts.loader_slowest_ms >= 4 * 5 * 0.9


def test_a_tapped_iterator_is_freed_at_once():
    def job():
        batches = iter(DataLoader(torch.randn(40, 8), 2))
        train(batches)
        reference = weakref.ref(batches)
        del batches
        return reference()

    assert followed(job)[1] is None


@pytest.mark.parametrize(("is_periodic", "rate"), [(True, 5 / 10), (False, None)])
def test_validation_counts_for_time_only_if_training_follows_it(is_periodic, rate):
    def job():
        return train([torch.ones(4, 8)] * 10, 3, validation_batches=5, is_periodic=is_periodic)

    trace, weights = followed(job)

    assert weights == job()
    assert [step.operations[0].inputs[0].shape for step in trace.validation] == [(64, 8)]
    assert trace.facts.validation_batches_per_step == rate
    assert any("its time is left out" in note for note in trace.notes) != is_periodic
    assert (trace.facts.batch_size, trace.facts.batches_seen) == (4, None)


def test_a_short_gan_shows_a_whole_step():
    def job():
        nets = nn.ModuleList(nn.Sequential(nn.Linear(8, width)) for width in (8, 1))
        optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets]
        for _ in range(4):
            for net, optimizer in zip(nets, optimizers, strict=True):
                net(torch.ones(2, 8)).sum().backward()
                optimizer.step()

    trace, _ = followed(job)

    assert trace.steps == [1]
    assert [op.module for op in trace.operations if op.name == "aten::linear"] == ["0.0", "1.0"]


def test_no_hook_is_left_in_torch():
    followed(lambda: train([torch.ones(4, 8)] * 10, validation_batches=2), every_n_steps=3)

    assert not torch.nn.modules.module._global_forward_pre_hooks
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks


def test_an_update_of_each_group_apart_is_one_step():
    def job():
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD([{"params": [weight]} for weight in model.parameters()])
        for _ in range(10):
            model(torch.ones(2, 8)).sum().backward()
            groups = optimizer.param_groups
            for group in groups:  # as DeepSpeed does
                optimizer.param_groups = [group]
                optimizer.step()
            optimizer.param_groups = groups

    trace, _ = followed(job, steps=[8, 12])

    assert (trace.steps, trace.notes) == ([8], ("The fit ended before step 12.",))


def test_an_optimizer_that_the_script_has_replaced_is_freed():
    def job():
        model, references = nn.Linear(8, 8), []
        for _ in range(3):
            optimizer = torch.optim.Adam(model.parameters())
            references.append(weakref.ref(optimizer))
            for _ in range(10):
                model(torch.ones(2, 8)).sum().backward()
                optimizer.step()
        return [reference() is None for reference in references]

    assert followed(job)[1] == [True, True, False]
