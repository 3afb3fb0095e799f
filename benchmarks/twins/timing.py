"""Times each pair for real, and sets the measured saving beside the predicted one."""

import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from optracker import Device, OpTrackerError
from twins.pair import Pair
from twins.running import ON_GPU, timed
from twins.score import amount, chosen, print_row, saving_of, score

_TITLES = (
    *("Pair", "Measured ms", "Twin's ms", "Measured saving"),
    *("Predicted between the twins", "The finding's saving"),
)


def report(names: Sequence[str], device: Device, toy: bool) -> None:
    pairs = chosen(names)
    print_row(_TITLES)
    print_row(["---"] * len(_TITLES))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        # On CUDA the steps after a profiled one are slower, so all are timed before any is tracked.
        measured = [_measured(pair, folder, toy) for pair in pairs]
        for pair, cells in zip(pairs, measured, strict=True):
            if len(cells) > 1:
                cells += _predicted(pair, folder, device, toy)
            print_row([pair.name, *cells])


def _measured(pair: Pair, folder: Path, toy: bool) -> list[str]:
    if pair.missing:
        return [f"not run: needs {pair.missing[0]}"]
    if pair.gpus > max(torch.cuda.device_count(), 1) and (ON_GPU or not pair.is_live):
        return [f"not run: needs {pair.gpus} GPUs"]
    runs = []
    for script in pair.write(folder, toy):
        try:
            runs.append(timed(pair, script))
        except torch.OutOfMemoryError:
            runs.append(None)
        except (RuntimeError, subprocess.CalledProcessError) as error:
            return [f"failed: {str(error).partition(chr(10))[0]}"]
    cells = [f"{run.step_ms:.2f}" if run else "out of memory" for run in runs]
    job, twin = runs
    if job is None or twin is None:
        return [*cells, ""]
    if pair.saves == "time":
        return [*cells, amount(pair, job.step_ms - twin.step_ms)]
    return [*cells, amount(pair, job.peak_bytes - twin.peak_bytes) if ON_GPU else "no GPU"]


def _predicted(pair: Pair, folder: Path, device: Device, toy: bool) -> list[str]:
    try:
        scored = score(pair, folder, device, toy)
    except OpTrackerError as error:
        return [f"refused: {error}"]
    found = amount(pair, saving_of(pair, scored.finding)) if scored.finding else "not found"
    return [amount(pair, scored.difference), found]
