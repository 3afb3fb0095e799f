"""Errors of the what-ifs on the steps that we timed, by coefficients that never saw them.

PYTHONPATH=benchmarks python -m timings.accuracy [--rows]
"""

import argparse
import gc
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from optracker import get_device
from optracker.prediction.timing import coefficients
from real.jobs import Job, predict_job
from real.what_ifs import with_host
from scores import TITLES, Score, summary
from timings.steps import TimedStep, read_steps, trace_of

_WITHOUT_OURS = Path(__file__).parents[1] / "fitting" / "without_own_timings.json"
_KINDS = ("fp8", "quantize", "compile", "checkpointing", "optimizer", "accumulation", "lora_rank")


def _kind(job: Job) -> str | None:
    """The first what-if that it uses."""
    return next((kind for kind in _KINDS if getattr(job, kind) != Job._field_defaults[kind]), None)


def scored(steps: list[TimedStep]) -> Iterator[tuple[TimedStep, Score, Score]]:
    """Each step with the scores of its time and its allocated memory."""
    traced = lru_cache(1)(trace_of)
    with coefficients.using(coefficients.load(_WITHOUT_OURS)):
        for step in sorted(steps, key=lambda step: step.job.traced.name):
            device = with_host(get_device(step.gpu), step.layer_launch_us)
            trace = traced(step.job.traced)
            prediction = predict_job(step.job, trace, device, torch_version=step.torch_version)
            memory = Score(prediction.memory.allocated_bytes, step.allocated_bytes)
            yield step, Score.of_time(prediction, step.ms), memory


def report(shows_rows: bool) -> None:
    groups = defaultdict(list)
    for step, time, memory in scored([step for step in read_steps() if _kind(step.job)]):
        bound = f"Time, bound by the {'GPU' if step.is_bound_by_gpu else 'host'}"
        for title, score in ((bound, time), ("Allocated memory", memory)):
            groups[title, ""].append(score)
            groups[title, _kind(step.job)].append(score)
        if shows_rows:
            print(f"{step.job.name}: {step.ms} ms {time.error:+.0%}, memory {memory.error:+.0%}")
    print(TITLES)
    for (title, kind), scores in sorted(groups.items()):
        print(summary(f"  {kind}" if kind else title, scores))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", action="store_true", help="print each step")
    gc.freeze()  # or every collection walks all of torch
    report(parser.parse_args().rows)
