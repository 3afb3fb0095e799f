"""Errors on published language-model runs, none of which any fit has seen.

PYTHONPATH=benchmarks python -m llm.accuracy MEASUREMENTS CACHE [--group NAME] [--source NAME]
    [--match TEXT] [--every N] [--rows]
"""

import argparse
import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

from llm.runs import Run, read_runs
from optracker import OpTrackerError
from scores import TITLES, Score, summary

_SWITCHES = {"compile": False, "fp8": None, "checkpointing": "none"}  # each with its value for off
_GROUPS = {
    "parallel": "Tensor, context, expert, pipeline",
    "offload": "Offload",
    "nanotron-pipelines": "nanotron's pipelines, several nodes",
    "bridge": "Megatron-Bridge",
    "beside-offload": "Offload's sources, without it",
    "paged": "Paged optimizers",
    "node": "llm.csv, one node",
    "nodes": "llm.csv, several nodes",
    "nanotron-nodes": "llm.csv, nanotron's several nodes",
}


def group_of(run: Run) -> str:
    if run.offloads:
        return "offload"
    if run.source == "nanotron" and run.nodes > 1:
        return "nanotron-pipelines" if run.is_of_parallel_table else "nanotron-nodes"
    if run.source == "megatron_bridge":
        return "bridge"
    if run.is_of_parallel_table:
        return "parallel" if run.splits_model else "beside-offload"
    if run.record["optimizer"].startswith("paged"):
        return "paged"
    return "nodes" if run.nodes > 1 else "node"


class Outcome(NamedTuple):
    run: Run
    time: Score | None
    memory: Score | None
    fits: bool | None

    def __str__(self) -> str:
        scores = [
            f"{score.measured:.1f} {unit} {score.error:+.0%}"
            for score, unit in ((self.time, "ms"), (self.memory, "GiB"))
            if score
        ]
        if self.time and not self.time.inside:
            scores.append("outside")
        if self.fits is None:
            scores.append("may not fit")
        elif self.fits == bool(self.run.number("oom")):
            scores.append("WRONG about running out")
        return f"{self.run}: {', '.join(scores)}"


def predict_runs(runs: Sequence[Run], cache: Path, left_out: Counter[str]) -> Iterator[Outcome]:
    by_model = defaultdict(list)
    for run in runs:
        by_model[run.shape, run.style, tuple(run.facts.items())].append(run)
    for alike in by_model.values():
        trace = alike[0].traced(cache)
        for run in alike:
            try:
                prediction = run.predict(trace)
            except OpTrackerError as error:
                left_out[f"refused: {error}"] += 1
                continue
            ms, gib, memory = run.record["ms"], run.record["peak_gib"], prediction.memory
            is_allocated = run.record["memory_kind"] == "allocated"
            predicted_gib = (
                memory.allocated_bytes if is_allocated else memory.reserved_bytes
            ) / 2**30
            yield Outcome(
                run,
                Score.of_time(prediction, float(ms) / run.flushes) if ms else None,
                Score(predicted_gib, float(gib)) if gib else None,
                prediction.fits,
            )


def speed_ups(outcomes: Sequence[Outcome], switch: str) -> Iterator[Score]:
    """Between timed runs of one model and GPU that differ in that what-if alone."""

    def all_else(run: Run) -> object:
        what_ifs = run.what_ifs | {switch: None}
        return run.source, run.record["gpu"], run.shape, *what_ifs.values()

    timed = [(outcome.run, outcome.time) for outcome in outcomes if outcome.time]
    off = {all_else(run): time for run, time in timed if run.what_ifs[switch] == _SWITCHES[switch]}
    for run, time in timed:
        if run.what_ifs[switch] != _SWITCHES[switch] and all_else(run) in off:
            yield off[all_else(run)].over(time)


def report(outcomes: Sequence[Outcome]) -> None:
    print(TITLES)
    for (group, title), kind in product(_GROUPS.items(), ("time", "memory")):
        chosen = (outcome for outcome in outcomes if group_of(outcome.run) == group)
        scores = [(o.run.source, score) for o in chosen if (score := getattr(o, kind))]
        if scores:
            print(summary(f"{title}: {kind}", (score for _, score in scores)))
        if len(sources := sorted({source for source, _ in scores})) > 1:
            for source in sources:
                print(summary(f"  {source}", (score for its, score in scores if its == source)))
    for switch in _SWITCHES:
        print(summary(f"Speed-up of {switch}", speed_ups(outcomes, switch)))
    for ran_out in (0, 1):
        said = Counter(o.fits for o in outcomes if o.run.number("oom") == ran_out)
        answers = f"{said[True]} fit, {said[None]} may, {said[False]} do not"
        print(f"Of {said.total()} that {'ran out' if ran_out else 'ran'}, we say: {answers}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cache", type=Path, help="a folder for the dry runs' traces")
    parser.add_argument("--group", action="append", choices=_GROUPS, help="only this line")
    parser.add_argument("--match", default="", help="only runs whose printed row has this text")
    parser.add_argument("--source", action="append", help="only this source")
    parser.add_argument("--every", type=int, default=1, help="only every Nth run")
    parser.add_argument("--rows", action="store_true", help="print each run")
    args = parser.parse_args()
    runs = [r for r in read_runs(args.measurements) if r.source in (args.source or [r.source])]
    runs = [r for r in runs if group_of(r) in (args.group or _GROUPS) and args.match in str(r)]
    left_out = Counter(filter(None, (run.left_out_for for run in runs)))
    gc.freeze()  # or every collection walks all of torch
    outcomes = []
    chosen = [run for run in runs if not run.left_out_for][:: args.every]
    for outcome in predict_runs(chosen, args.cache, left_out):
        outcomes.append(outcome)
        if args.rows:
            print(outcome, flush=True)
    report(outcomes)
    for reason, count in left_out.most_common():
        print(f"Left out: {count} for {reason}")


if __name__ == "__main__":
    main()
