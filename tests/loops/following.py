"""One small job, run by Lightning under the callback or as a plain loop under torch's hooks."""

import gc
import time
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_jobs import QUIET, silent
from optracker import Trace
from optracker.loops.torch_source import TorchHooksSource
from optracker.settings import Settings


class Followed(NamedTuple):
    trace: Trace
    answers: list[Trace]
    readings: list
    weights: list


def small_model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


def batches(count):
    return DataLoader(torch.ones(4 * count, 8), 4)


def followed(job, **settings):
    """The models of other tests are hidden from the search."""
    answers, readings = [], []
    gc.freeze()
    source = TorchHooksSource(
        Settings(**settings),
        lambda: answers.append(source.follower.trace()),
        readings.append,
        lambda: True,
    )
    try:
        result = job()
    finally:
        source.end()
        gc.unfreeze()
    trace = source.follower.finish()
    assert source.follower.problem is None
    return Followed(trace, answers, readings, result)


def plain(data, in_step=None, epochs=1, scaler=None, **settings):
    """`in_step` gets the step's number and the model, and may return a factor for the loss."""

    def job():
        torch.manual_seed(0)
        model, step = small_model(), 0
        optimizer = torch.optim.Adam(model.parameters())
        scaling = scaler() if scaler else torch.amp.GradScaler("cpu", enabled=False)
        for _ in range(epochs):
            for batch in data:
                loss = model(batch).mean() * ((in_step and in_step(step, model)) or 1)
                scaling.scale(loss).backward()
                scaling.step(optimizer)
                scaling.update()
                optimizer.zero_grad()
                step += 1
        return [weight.tolist() for weight in model.parameters()]

    return followed(job, **settings) if settings.pop("enabled", True) else job()


def lightning(data, in_step=None, epochs=1, scaler=None, trainer=(), validation=None, **settings):
    class Job(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = small_model()

        def training_step(self, batch):
            loss = self.model(batch).mean()
            self.log("loss", loss)
            return loss * ((in_step and in_step(self.global_step, self.model)) or 1)

        def validation_step(self, batch):
            self.model(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    torch.manual_seed(0)
    job, callback, answers, readings = Job(), silent(**settings), [], []
    callback._deliver = lambda _, status: status == "RUNNING" and answers.append(callback.trace)

    class Listening(pl.Callback):
        def on_fit_start(self, *_):
            callback._fit.note_reading = readings.append

    arguments = QUIET | {"max_epochs": epochs} | dict(trainer)
    arguments["callbacks"] = [callback, Listening(), *arguments.get("callbacks", ())]
    if scaler:
        arguments["plugins"] = [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler())]
    gc.freeze()
    try:
        pl.Trainer(**arguments).fit(job, data, validation)
    finally:
        gc.unfreeze()
    weights = [weight.tolist() for weight in job.parameters()]
    return Followed(callback.trace, answers, readings, weights) if callback.trace else weights


class Stopwatch:
    """Times what a job plants, so that no test depends on this machine's speed."""

    def __init__(self):
        self.times_ms = []

    def __enter__(self):
        self._start_s = time.perf_counter()

    def __exit__(self, *_):
        self.times_ms.append((time.perf_counter() - self._start_s) * 1000)

    def allows(self, time_ms):
        """Whether a measured time lies among the true ones, give or take the samples' spacing."""
        return 0.7 * min(self.times_ms) - 3 <= time_ms <= 1.3 * max(self.times_ms) + 3
