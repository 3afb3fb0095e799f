"""Traces or times one script. Neither needs Hydra or MLflow."""

import json
import logging
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import pytorch_lightning as pl
import torch

from optracker import Device, OpTrackerCallback, Trace, load_trace
from optracker.integrations.scripts.dry import DryJob
from optracker.settings import Settings
from real.training import release_memory
from twins.pair import Pair

ON_GPU = torch.cuda.is_available()

_QUIET = dict.fromkeys(
    ("enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False
)
_WARM_UP_STEPS, _TIMED_STEPS = 8, 32


class Measured(NamedTuple):
    """`step_ms` is a mean, so that it holds the costs that come now and then."""

    step_ms: float
    peak_bytes: int


def traced(pair: Pair, script: Path, device: Device) -> Trace:
    if pair.is_live:
        return load_trace(_launch("track", script, pair.gpus))
    options: Any = SimpleNamespace(trainer={})
    settings = Settings(device=device)
    job = DryJob(
        script.name, "", script.parent, partial(_run, script), options, lambda *_: settings
    )
    with _isolated():
        return job.trace()[0]


def timed(pair: Pair, script: Path) -> Measured:
    return Measured(*json.loads(_launch("time", script, pair.gpus).read_text()))


class _Tracker(OpTrackerCallback):
    def __init__(self, result: Path) -> None:
        super().__init__()
        self._result = result

    def _deliver(self, trainer: Any, status: str) -> None:
        """Saves the trace alone, without reports."""
        if status == "FINISHED" and self.trace is not None:
            self.trace.save(self._result)


class _Clock(pl.Callback):
    def __init__(self, result: Path) -> None:
        self._result = result
        self._warm_up, self._steps = (_WARM_UP_STEPS, _TIMED_STEPS) if ON_GPU else (1, 2)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.epoch_loop.max_steps = self._warm_up + self._steps + 1

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """Only the two ends wait for the GPU. A wait in each step would hide a planted sync."""
        if trainer.global_step not in (self._warm_up, self._warm_up + self._steps):
            return
        if ON_GPU:
            torch.cuda.synchronize()
        if trainer.global_step == self._warm_up:
            if ON_GPU:
                torch.cuda.reset_peak_memory_stats()
            self._start_s = time.perf_counter()
        elif trainer.is_global_zero:
            step_ms = (time.perf_counter() - self._start_s) * 1e3 / self._steps
            peak_bytes = torch.cuda.max_memory_allocated() if ON_GPU else 0
            self._result.write_text(json.dumps(Measured(step_ms, peak_bytes)))


def _launch(task: str, script: Path, processes: int) -> Path:
    """Lightning starts further ranks with this process's command, so those get their own."""
    if processes == 1:
        _train(task, script)
    else:
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        command = [sys.executable, __file__, task, str(script)]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})
    return _result_of(task, script)


def _result_of(task: str, script: Path) -> Path:
    return script.with_suffix(".json.gz" if task == "track" else ".json")


def _train(task: str, script: Path) -> None:
    """Runs the script, with one more callback in its Trainer."""
    callback = (_Tracker if task == "track" else _Clock)(_result_of(task, script))
    make = pl.Trainer.__init__

    def make_watched(trainer: Any, callbacks: Any = (), **arguments: Any) -> None:
        ours = {"accelerator": "gpu" if ON_GPU else "cpu", "logger": False, **_QUIET}
        make(trainer, callbacks=[callback, *callbacks], **ours | arguments)

    with _isolated(), patch.object(pl.Trainer, "__init__", make_watched):
        _run(script)


def _run(script: Path) -> None:
    exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})


@contextmanager
def _isolated() -> Iterator[None]:
    """A script's global settings must not reach the next one, nor its chatter the table."""
    precision, tunes = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            warnings.simplefilter("ignore")
            with torch.backends.mkldnn.flags(enabled=False):  # It has no bf16 LSTM on some CPUs.
                yield
    finally:
        logging.disable(logging.NOTSET)
        torch.set_float32_matmul_precision(precision)
        torch.backends.cudnn.benchmark = tunes
        torch.autograd.set_detect_anomaly(False)
        torch.compiler.reset()
        release_memory()


if __name__ == "__main__":
    _train(sys.argv[1], Path(sys.argv[2]))
