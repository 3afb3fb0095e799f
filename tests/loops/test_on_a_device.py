"""What a live run does on a GPU, with the backend replaced."""

import math
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_jobs import our_warnings
from loops.following import batches, followed, lightning, plain, small_model
from optracker import predict
from optracker.capture import backend
from optracker.capture.live import profiler

pytestmark = pytest.mark.filterwarnings("ignore:::pytorch_lightning")
both_loops = pytest.mark.parametrize("run", [lightning, plain])


@pytest.fixture
def gpu(monkeypatch):
    """A device with a clock of its own, which a job advances. A sync during a capture fails."""

    class Gpu(backend.Backend):
        is_slowed_by_profiler = True
        clock_s, capturing, profiled, slowdown = 0.0, False, False, 1.0

        def now_s(self):
            return Gpu.clock_s

        def synchronize(self):
            assert not Gpu.capturing

        def is_capturing(self):
            return Gpu.capturing

        @staticmethod
        def compute(*_):
            Gpu.profiled |= profiler.records_this_thread()
            Gpu.clock_s += 0.01 * (Gpu.slowdown if Gpu.profiled else 1)

    # The watch for changes reads the real clock, which a busy machine shifts.
    monkeypatch.setattr("optracker.loops.changes._SHIFT_S", math.inf)
    monkeypatch.setitem(backend.BACKENDS, "cpu", Gpu)
    monkeypatch.setattr(profiler.Profiler, "synchronize", Gpu.synchronize)
    return Gpu


@both_loops
@pytest.mark.parametrize("slowdown", [1.0, 1.2])
def test_steps_that_the_profiler_left_slower_are_told_and_not_used(gpu, run, slowdown):
    gpu.slowdown = slowdown
    result = run(batches(60), gpu.compute)

    facts = result.trace.facts
    assert (facts.plain_step_ms, facts.plain_steps) == (pytest.approx(10), 4)
    assert (facts.step_after_tracking_ms or 10) == pytest.approx(10 * slowdown)
    told = [any("20% slower since" in note for note in t.notes) for t in result.answers]
    assert told == ([False, True] if slowdown > 1 else [False])


def test_validation_is_not_tracked_before_the_plain_steps(gpu):
    profiled = []
    trainer = {"val_check_interval": 2}

    def in_step(step, model):
        profiled.append(gpu.profiled)

    def note_profiler(*_):
        gpu.profiled |= profiler.records_this_thread()

    with nn.modules.module.register_module_forward_hook(note_profiler):
        trace = lightning(batches(10), in_step, trainer=trainer, validation=batches(2)).trace

    assert profiled.index(True) == 5
    assert trace.validation


@pytest.mark.parametrize("warm_up", [7, 11])
def test_nothing_syncs_during_the_scripts_capture_of_a_graph(gpu, warm_up):
    def job():
        model = small_model()
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(warm_up + 1):
            if step == warm_up:
                with suppress(TypeError):  # torch's own function runs up to its call of the driver
                    torch.cuda.CUDAGraph.capture_begin(SimpleNamespace(_tracker=None))
                gpu.capturing = True
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
        gpu.capturing = False
        return profiler.records_this_thread()

    with our_warnings() as messages:
        result = followed(job)

    assert not result.weights  # The profiler does not run on through the replays.
    assert result.trace.steps == ([5] if warm_up == 7 else [5, 6, 7])
    assert ["captured a CUDA graph" in message for message in messages] == [True] * (warm_up == 7)
    assert any("captures CUDA graphs" in note for note in result.trace.notes)


def test_data_parallel_on_several_gpus_is_named():
    def job():
        model = nn.DataParallel(small_model())
        model.device_ids = [0, 1]
        optimizer = torch.optim.SGD(model.parameters())
        for batch in batches(10):
            model.module(batch).sum().backward()
            optimizer.step()

    step = predict(followed(job).trace, "T4")

    assert step.fits is None
    assert any("DataParallel" in note for note in step.notes)
