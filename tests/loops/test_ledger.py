"""Planted costs are found, with their owner and line, and carry over into the prediction."""

import gc
import json
import sys
import threading
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from loops.following import Stopwatch, batches, followed, lightning, plain, small_model
from optracker import load_trace, predict
from optracker.analysis import assess
from optracker.capture.backend import backend_of
from optracker.capture.live.stalls import LineUses
from optracker.loops.changes import ChangeWatch
from optracker.loops.ledger.frames import stack_of
from optracker.loops.plain_steps import PlainSteps
from optracker.report import terminal
from optracker.settings import Settings
from optracker.trace.timings import HOST_WORK

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
both_loops = pytest.mark.parametrize("run", [lightning, plain])

MATRIX = np.ones((500, 500))


def sleeping():
    time.sleep(0.03)


def looping():
    sum(1 for _ in range(60_000) if json.JSONEncoder() and json.JSONEncoder())


def in_numpy():
    MATRIX @ MATRIX @ MATRIX @ MATRIX


def in_torch():
    torch.ones(600, 600) @ torch.ones(600, 600) @ torch.ones(600, 600)


def line_in(function, offset=1):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def planted(action, watch, when=lambda step: True):
    def in_step(step, model):
        if when(step):
            with watch:
                action()
        if step in (5, 6, 7) and when(step):  # Tracking slows Python.
            watch.times_ms.pop()

    return in_step


def host_work(trace):
    return [part for part in trace.facts.step_parts if part.kind in HOST_WORK]


def cost_of(trace, kind):
    (cost,) = [cost for cost in trace.facts.occasional_costs if cost.kind == kind]
    return cost


def summary(trace, **settings):
    return " ".join(terminal.summary(assess(trace, Settings(targets=[], **settings))).split())


@both_loops
@pytest.mark.parametrize("action", [sleeping, looping, in_numpy])
def test_a_long_stretch_of_python_is_named_and_carries_over(run, action):
    watch = Stopwatch()
    trace = run(batches(14), planted(action, watch), steps=[5]).trace

    part = host_work(trace)[0]
    assert (part.kind, part.name, part.source) == ("python", action.__name__, line_in(action))
    assert watch.allows(part.time_ms)
    parts = trace.facts.step_parts
    assert sum(part.time_ms for part in parts) == pytest.approx(trace.run_time_ms)
    assert sum(p.time_ms for p in parts if p.kind == "unexplained") < 0.05 * trace.run_time_ms

    step = predict(trace, "H100", data_wait_ms=0)
    bare = predict(
        replace(trace, facts=replace(trace.facts, step_parts=None)), "H100", data_wait_ms=0
    )
    assert step.fed_step_ms == bare.run_time_ms
    assert step.run_time_ms == pytest.approx(bare.run_time_ms + step.host_work_ms, abs=0.1)
    assert step.low_ms < part.time_ms < step.high_ms
    assert step.bound_by == "host"


@both_loops
def test_operators_and_ordinary_python_do_not_carry_over(run):
    trace = run(batches(14), planted(in_torch, Stopwatch())).trace

    assert host_work(trace) == []
    assert predict(trace, "H100").host_work_ms == 0


def test_each_callback_and_logger_has_its_own_time():
    watches = {"Remote": Stopwatch(), "Plotter": Stopwatch()}

    class Remote(pl.loggers.logger.DummyLogger):
        def log_metrics(self, *_, **__):
            with watches["Remote"]:
                time.sleep(0.04)

    class Plotter(pl.Callback):
        def on_train_batch_start(self, *_):
            with watches["Plotter"]:
                time.sleep(0.015)

    class Averaging(pl.Callback):
        def on_train_batch_end(self, *_):
            in_torch()

    trainer = {"logger": Remote(), "log_every_n_steps": 1, "callbacks": [Plotter(), Averaging()]}
    trace = lightning(batches(14), trainer=trainer).trace

    parts = host_work(trace)
    assert [(p.kind, p.name) for p in parts] == [("logger", "Remote"), ("callback", "Plotter")]
    assert all(watches[part.name].allows(part.time_ms) for part in parts)
    assert "outside operators, in the logger Remote at test_ledger.py" in summary(trace)
    trace.save("trace.json.gz")
    assert load_trace("trace.json.gz").facts == trace.facts


def test_garbage_collection_is_timed_exactly():
    watch, garbage = Stopwatch(), []

    def collecting():
        gc.collect()

    def in_step(step, model):
        garbage.extend([] for _ in range(0 if garbage else 200_000))
        planted(collecting, watch)(step, model)

    (part,) = host_work(lightning(batches(14), in_step).trace)

    assert (part.kind, part.source) == ("gc", line_in(collecting))
    assert watch.allows(part.time_ms)


@both_loops
def test_a_cost_every_n_steps_is_part_of_the_run_and_not_of_the_step(run):
    watch = Stopwatch()
    trace = run(batches(42), planted(sleeping, watch, lambda step: step % 10 == 9)).trace

    cost = cost_of(trace, "python")
    assert (cost.every_steps, cost.occurrences, cost.source) == (10, 4, line_in(sleeping))
    assert watch.allows(cost.time_ms)
    assert host_work(trace) == []
    trace = replace(trace, facts=replace(trace.facts, occasional_costs=(cost,)))
    estimate = assess(trace, Settings(targets=[], total_steps=1000)).headline
    total_ms = 1000 * estimate.prediction.run_time_ms + 100 * cost.time_ms
    assert estimate.hours * 3.6e6 == pytest.approx(total_ms)


def test_a_cost_that_has_stopped_is_not_expected_again():
    trace = plain(batches(40), planted(sleeping, Stopwatch(), lambda step: 10 <= step < 14)).trace

    assert not any(cost.every_steps for cost in trace.facts.occasional_costs or ())


def test_operators_of_a_rare_step_are_shown_and_not_carried_over():
    def heavy():
        for _ in range(3):
            torch.ones(600, 600) @ torch.ones(600, 600) @ torch.ones(600, 600)

    trace = plain(batches(42), planted(heavy, Stopwatch(), lambda step: step % 10 == 9)).trace

    assert cost_of(trace, "unexplained").every_steps == 10
    trace = replace(
        trace, facts=replace(trace.facts, occasional_costs=(cost_of(trace, "unexplained"),))
    )
    assert assess(trace, Settings(targets=[])).headline.occasional_ms == 0
    assert "(not in the run's time)" in summary(trace)


def start_slowly(worker):
    time.sleep(0.25)


@both_loops
@pytest.mark.parametrize("is_persistent", [False, True])
def test_workers_that_start_in_each_epoch(run, is_persistent):
    options = {"worker_init_fn": start_slowly, "persistent_workers": is_persistent}
    trace = run(DataLoader(torch.ones(48, 8), 4, num_workers=1, **options), epochs=3).trace

    starts = [
        c for c in trace.facts.occasional_costs or () if c.kind == "epoch" and c.time_ms > 200
    ]
    assert [(c.every_steps, c.follows_epochs) for c in starts] == [(12, True)] * (not is_persistent)
    if not is_persistent:
        assert "in each epoch (persistent_workers=True" in summary(trace)
        trace = replace(trace, facts=replace(trace.facts, occasional_costs=tuple(starts)))
        doubled = assess(trace, Settings(targets=[], batch_size=8)).headline
        assert doubled.occasional_ms == pytest.approx(starts[0].time_ms / 6)


class SlowItems(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.ones(8)


class SlowToSave:
    def __reduce__(self):
        time.sleep(0.08)
        return int, ()


def test_validations_loader_and_checkpoints_count_by_the_true_epoch():
    class Saving(pl.Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["slow"] = SlowToSave()

    trainer = {"enable_checkpointing": True, "callbacks": [Saving()], "max_steps": 30}
    validation = DataLoader(SlowItems(), 4)
    trace = lightning(batches(12), epochs=9, trainer=trainer, validation=validation).trace

    loading, saving = cost_of(trace, "validation"), cost_of(trace, "checkpoint")
    assert (loading.every_steps, saving.every_steps) == (12, 12)
    assert loading.time_ms > 100 and saving.time_ms > 70
    assert "without start-up." in summary(trace)


def test_a_plain_loops_checkpoints_have_their_line():
    def saving():
        torch.save(SlowToSave(), "weights.pt")

    trace = plain(batches(14), planted(saving, Stopwatch(), lambda step: step == 9)).trace

    cost = cost_of(trace, "checkpoint")
    assert (cost.every_steps, cost.source) == (10, line_in(saving))


def test_recompiling_is_named_and_the_eager_steps_after_it_are_predicted():
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.calls = small_model(), 0

        def forward(self, batch):
            self.calls += 1
            return self.model(batch) * self.calls

    def job():
        model = torch.nn.Sequential(
            torch.nn.Linear(8, 8), torch.compile(Counting(), backend="eager")
        )
        optimizer = torch.optim.SGD(model.parameters())
        for batch in batches(16):
            model(batch).sum().backward()
            optimizer.step()

    torch._dynamo.reset()
    trace = followed(job).trace

    (note,) = trace.notes
    assert "recompiled forward at test_ledger.py" in note and "7 times" in note
    assert "self.calls == 6" in note and "gave up" in note
    assert min(trace.steps) > 8
    compiles = [cost for cost in trace.facts.occasional_costs if cost.kind == "compile"]
    assert compiles and not any(cost.every_steps for cost in compiles)


def test_plain_steps_that_disagree_are_said_to():
    def uneven(step, model):
        for _ in range(step % 2):
            in_torch()

    assert "plain steps disagree" in summary(plain(batches(16), uneven).trace)


@both_loops
def test_nothing_is_left_behind_and_the_weights_are_the_same(run):
    def state():
        samplers = [each for each in threading.enumerate() if each.name == "optracker-sampler"]
        return sys.getswitchinterval(), list(gc.callbacks), samplers

    untracked, before = run(batches(12), enabled=False), state()

    assert run(batches(12)).weights == untracked
    assert state() == before


@both_loops
def test_readings_cover_the_plain_steps_at_a_bounded_rate(run):
    readings = run(batches(300)).readings

    assert [reading.step for reading in readings if 1 < reading.step < 10] == [2, 3, 4, 8, 9]
    assert readings[-1].step >= 298
    seconds = sum(reading.steps * reading.step_ms / 1000 for reading in readings)
    assert len(readings) <= 31 + seconds
    for reading in readings:
        assert sum(part.time_ms for part in reading.parts) == pytest.approx(reading.step_ms)
        assert reading.samples_per_s == pytest.approx(4000 / reading.step_ms)


def test_memory_stays_flat_over_many_steps():
    steps = PlainSteps(backend_of(None), LineUses(), ChangeWatch(list), id, time.time())

    def run(numbers):
        for number in numbers:
            steps.begin_step(number, level=100, is_timed=True)
            if steps.clock.timing:
                steps.clock.start_batch()
                steps.clock.end_batch()
            steps.end_step(number, 100, is_steady=True)

    try:
        run(range(1000))
        tracemalloc.start()
        run(range(1000, 21_000))
        kept_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        steps.ledger.sampler.close()
    assert kept_bytes < 100_000  # A pointer for each step would be 160,000.


def test_reading_a_running_threads_frames_never_collects_garbage():
    """A collection would run Python code, during which the frames that are being read can end."""
    collected_in_read, is_done = [], threading.Event()

    def recurse(depth):
        return recurse(depth - 1) if depth else None

    def train():
        while not is_done.is_set():
            recurse(60)

    def on_collection(phase, info):
        collected_in_read.append(gc.isenabled())

    (thread := threading.Thread(target=train)).start()
    thresholds, switch_s = gc.get_threshold(), sys.getswitchinterval()
    gc.callbacks.append(on_collection)
    gc.set_threshold(1, 10**6, 10**6)
    sys.setswitchinterval(1e-5)
    try:
        stacks = [[frame.f_code.co_name for frame in stack_of(thread.ident)] for _ in range(2000)]
    finally:
        gc.set_threshold(*thresholds)
        sys.setswitchinterval(switch_s)
        gc.callbacks.remove(on_collection)
        is_done.set()
        thread.join()

    assert all(stack[-3:] == ["run", "_bootstrap_inner", "_bootstrap"] for stack in stacks)
    assert collected_in_read and all(collected_in_read) and gc.isenabled()


def test_reading_frames_leaves_a_collector_that_is_off_alone():
    gc.disable()
    try:
        assert stack_of(threading.get_ident()) and not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("epochs", [2, 3])
def test_a_plain_loops_cost_at_each_epochs_end_counts_in_a_short_trial(epochs):
    def job():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(epochs):
            for batch in batches(12):
                model(batch).sum().backward()
                optimizer.step()
            time.sleep(0.1)

    cost = cost_of(followed(job).trace, "python")

    assert (cost.every_steps, cost.follows_epochs) == (12, True)


def test_the_calls_of_a_module_in_a_rare_step_are_shown_with_their_line():
    def rarely(step, model):
        if step % 10 == 9:
            model(torch.ones(400_000, 8))

    cost = cost_of(plain(batches(42), rarely).trace, "unexplained")

    assert (cost.every_steps, cost.source) == (10, line_in(rarely, 2))
