"""Measure what tracking costs, beside a plain step and torch.profiler.

    python benchmarks/overhead.py [--repeats 15] [--only step pipeline ...]

Whatever is compared runs in turns on one thread, in CPU time, and each ratio is the median over the
turns, so that a busy machine changes it little. Only the hooks are in wall time.
"""

import argparse
import gc
import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader

from optracker import OperationTracker, OpTrackerCallback, Trace, predict
from optracker.integrations import publishing
from optracker.loops import lightning_taps as taps

GPUS = ("T4", "L4", "A10G", "L40S", "V100", "A100", "H100", "H200")
_EMPTY_HOOK = "on_before_backward"  # Lightning's own, which shows what timing a call costs


class Row(NamedTuple):
    what: str
    figure: float
    unit: str
    target: float | None = None
    detail: str = ""


class Workload:
    def __init__(self, model: nn.Module, batch: torch.Tensor) -> None:
        self.model = model
        self.batch = batch
        self.optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            self.step()

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()


def small_operators(layers: int = 6) -> Workload:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return Workload(nn.TransformerEncoder(layer, layers), torch.randn(4, 16, 64))


def resnet18() -> Workload:
    from torchvision import models

    return Workload(models.resnet18(), torch.randn(8, 3, 128, 128))


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "small operators": small_operators,
    "ResNet-18": resnet18,
}
RUN_TARGETS = {"small operators": 8.0, "ResNet-18": 1.3}
STEP_TARGETS = {"small operators": 2.0, "ResNet-18": 1.2}


def time_ms(action: Callable[[], object]) -> float:
    start_s = time.process_time()
    action()
    return (time.process_time() - start_s) * 1e3


def time_with_garbage_ms(action: Callable[[], object]) -> float:
    """Freeing what it made counts too, whether it does that at once or leaves it in cycles."""
    return time_ms(action) + time_ms(gc.collect)


def in_turns(
    ours: Callable[[], float], theirs: Callable[[], float], repeats: int
) -> tuple[float, str]:
    """The median ratio of two timings in milliseconds, and both medians in words."""
    ours(), theirs()  # imports and caches
    gc.collect()
    gc.freeze()  # or a turn would pay, by chance, for a collection that walks all of torch
    pairs = [(ours(), theirs()) for _ in range(repeats)]
    gc.unfreeze()
    ours_ms, theirs_ms = (statistics.median(side) for side in zip(*pairs, strict=True))
    return statistics.median(a / b for a, b in pairs), f"{ours_ms:.1f} against {theirs_ms:.1f} ms"


def track(workload: Workload) -> Trace:
    tracker = OperationTracker(workload.model)
    with tracker.track():
        workload.step()
    return tracker.get_tracked_trace()


def tracked_step_ms(workload: Workload) -> float:
    with OperationTracker(workload.model).track():
        return time_ms(workload.step)


def our_pipeline(workload: Workload, folder: Path) -> None:
    trace = track(workload)
    for gpu in GPUS:
        predict(trace, gpu)
    trace.save(folder / "trace.json.gz")


def torch_pipeline(workload: Workload, folder: Path) -> None:
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
        workload.step()
    profile.export_chrome_trace(str(folder / "torch.json"))
    profile.key_averages().table()


def step_rows(repeats: int, folder: Path) -> Iterator[Row]:
    for name, make in WORKLOADS.items():
        yield from _step_rows(name, make(), repeats)


def _step_rows(name: str, workload: Workload, repeats: int) -> Iterator[Row]:
    def plain_ms() -> float:
        return time_ms(workload.step)

    ratio, detail = in_turns(lambda: tracked_step_ms(workload), plain_ms, repeats)
    yield Row(f"Tracked step, {name}", ratio, "x", STEP_TARGETS[name], detail)
    ratio, detail = in_turns(lambda: time_ms(lambda: track(workload)), plain_ms, repeats)
    yield Row("  with building its trace", ratio, "x", None, detail)


def pipeline_rows(repeats: int, folder: Path) -> Iterator[Row]:
    for name, make in WORKLOADS.items():
        yield _pipeline_row(name, make(), repeats, folder)


def _pipeline_row(name: str, workload: Workload, repeats: int, folder: Path) -> Row:
    ratio, detail = in_turns(
        lambda: time_with_garbage_ms(lambda: our_pipeline(workload, folder)),
        lambda: time_with_garbage_ms(lambda: torch_pipeline(workload, folder)),
        repeats,
    )
    return Row(f"Track, predict 8 GPUs, save / torch.profiler, {name}", ratio, "x", 0.5, detail)


def scaling_rows(repeats: int, folder: Path) -> Iterator[Row]:
    small, large = small_operators(6), small_operators(60)
    counts = [len(track(workload).records[0].operations) for workload in (large, small)]
    ratio, detail = in_turns(
        lambda: time_with_garbage_ms(lambda: our_pipeline(large, folder)),
        lambda: time_with_garbage_ms(lambda: our_pipeline(small, folder)),
        max(repeats // 3, 1),
    )
    yield Row(f"{counts[0]:,} against {counts[1]:,} operations: time", ratio, "x", 12, detail)
    large_mb, small_mb = (_peak_mb(workload, folder) for workload in (large, small))
    detail = f"{large_mb:.1f} against {small_mb:.1f} MB"
    yield Row("  peak memory of Python objects", large_mb / small_mb, "x", 12, detail)


def _peak_mb(workload: Workload, folder: Path) -> float:
    tracemalloc.start()
    our_pipeline(workload, folder)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


class _Training(pl.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.starts_s: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        self.starts_s.append(time.process_time())
        return self.model(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def _fit(model: pl.LightningModule, batches: list[Any], callbacks: list[Any]) -> None:
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no trace, and that there are no workers
        trainer.fit(model, DataLoader(batches, batch_size=None))


def untracked_rows(repeats: int, folder: Path) -> Iterator[Row]:
    """Time all that Lightning calls of ours in a step, inside a real fit that tracks nothing."""
    steps = 1000 * repeats
    times_us: dict[str, list[float]] = {}

    def timed(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            start_ns = time.perf_counter_ns()
            result = method(*arguments)
            times_us.setdefault(name, []).append((time.perf_counter_ns() - start_ns) / 1e3)
            return result

        return run

    hooks = [
        (OpTrackerCallback, _EMPTY_HOOK),
        (OpTrackerCallback, "on_train_batch_start"),
        (OpTrackerCallback, "on_train_batch_end"),
        (taps._ProfilerTap, "start"),
        (taps._ProfilerTap, "stop"),
        (taps._InputTap, "__call__"),
    ]
    with ExitStack() as patches:
        for owner, name in hooks:
            patches.enter_context(mock.patch.object(owner, name, timed(name, getattr(owner, name))))
        batches = [(torch.randn(4, 8), torch.randn(4))] * steps
        _fit(_Training(nn.Linear(8, 1)), batches, [OpTrackerCallback(steps=[steps + 1])])
    stopwatch_us = statistics.median(times_us.pop(_EMPTY_HOOK))
    per_step_us = sum(us - stopwatch_us for times in times_us.values() for us in times) / steps
    yield Row("Untracked step, in our hooks", per_step_us, " us", 100, f"the mean of {steps} steps")


def run_rows(repeats: int, folder: Path) -> Iterator[Row]:
    for name, make in WORKLOADS.items():
        yield from _run_rows(name, make(), repeats, folder)


def _run_rows(name: str, workload: Workload, repeats: int, folder: Path) -> Iterator[Row]:
    """One fit that tracks every third step, each timed from its start to that of the next."""
    model, callback = (
        _Training(workload.model),
        OpTrackerCallback(every_n_steps=3, output_dir=folder),
    )
    answers_ms = []
    for method in ("_answer", "_close"):
        hook = getattr(callback, method)
        setattr(
            callback, method, lambda *a, hook=hook: answers_ms.append(time_ms(lambda: hook(*a)))
        )
    # The early answer is another process's work, and no step waits for MLflow.
    with (
        mock.patch.object(publishing, "EarlyAnswer"),
        mock.patch.object(publishing.Publisher, "_log", return_value=None),
        redirect_stdout(None),
    ):
        _fit(model, [(workload.batch,)] * (3 * repeats + 3), [callback])
    steps_ms = [(later - earlier) * 1e3 for earlier, later in pairwise(model.starts_s)]
    plain_ms = statistics.median(steps_ms[1::3])
    per_tracked_ms = (sum(steps_ms[2:]) - answers_ms[0] - 2 * repeats * plain_ms) / repeats
    detail = f"{per_tracked_ms:.0f} against {plain_ms:.1f} ms"
    yield Row(
        f"A run, for each tracked step, {name}",
        per_tracked_ms / plain_ms,
        "x",
        RUN_TARGETS[name],
        detail,
    )
    yield Row("  saving the trace, once", answers_ms[0] / 1e3, " s")
    yield Row("  the last, after training", answers_ms[-1] / 1e3, " s", None, f"{repeats} steps")


def memory_rows(repeats: int, folder: Path) -> Iterator[Row]:
    workload, process = small_operators(60), psutil.Process()
    track(small_operators(1))  # imports
    gc.collect()
    before_bytes = process.memory_info().rss
    count = len(track(workload).records[0].operations)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    per_operation_kb = (peak_bytes - before_bytes) / count / 1e3
    yield Row(
        "Peak resident memory, for an operation", per_operation_kb, " KB", None, f"of {count:,}"
    )


def command_rows(repeats: int, folder: Path) -> Iterator[Row]:
    path = folder / "small.json.gz"
    track(small_operators(1)).save(path)
    for arguments in (["--help"], ["devices"], ["predict", str(path)]):
        yield _command_row(arguments, max(repeats // 3, 1))


def _children_s() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _command_row(arguments: list[str], repeats: int) -> Row:
    def run(*options: str) -> str:
        command = [sys.executable, *options, "-m", "optracker", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr

    imported = {line.rpartition("|")[2].strip() for line in run("-X", "importtime").splitlines()}
    heavy = " and ".join(sorted(imported & {"torch", "mlflow"})) or "neither torch nor MLflow"
    seconds = statistics.median(timeit.repeat(run, timer=_children_s, number=1, repeat=repeats))
    return Row(f"optracker {arguments[0]}", seconds, " s", 1, f"imports {heavy}")


PARTS = {
    "memory": memory_rows,  # first, while the process's peak is its own
    "run": run_rows,
    "untracked": untracked_rows,
    "step": step_rows,
    "pipeline": pipeline_rows,
    "scaling": scaling_rows,
    "commands": command_rows,
}


def format_row(row: Row) -> str:
    target = ""
    if row.target is not None:
        target = f"{row.target:g}{row.unit}" + (" (missed)" if row.figure > row.target else "")
    return f"| {row.what} | {row.figure:.2f}{row.unit} | {target} | {row.detail} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=15, help="turns of each comparison")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args(argv)
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {sys.version.split()[0]}\n")
    print("| What | Measured | Target | Medians |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for part in args.only:
            for row in PARTS[part](args.repeats, Path(folder)):
                print(format_row(row), flush=True)


if __name__ == "__main__":
    main()
