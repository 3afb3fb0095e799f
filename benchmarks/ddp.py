"""What DDP adds to a step, on published runs that no fit has seen.

python benchmarks/ddp.py MEASUREMENTS CACHE
"""

import argparse
import gc
import gzip
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

import workloads
from optracker import Device, get_device, predict
from optracker.devices.links import usual_pcie
from scores import TITLES, Score, summary

# From October 2022 to February 2023, Lambda's script set NCCL_P2P_DISABLE=1. All its runs of torch
# 1.13 on several GPUs are of that time. Their bytes went through the host, as a GeForce's do.
_TORCH_WITHOUT_PEER_TO_PEER = "1.13"
_PCIE_GB_PER_S = {"volta": 16, "ampere": 32, "hopper": 64}
_PROFILED_STEPS = {"a100_ddp_train_no_shapes": 3, "a100_distributed_train": 6}
_SHORTEST_US = 15


def _as_it_ran(row: workloads.Row) -> Device:
    gpu = get_device(row.gpu)
    if row.record["torch"] != _TORCH_WITHOUT_PEER_TO_PEER or "GeForce" in row.gpu:
        return gpu
    rate = usual_pcie(_PCIE_GB_PER_S[gpu.architecture], is_geforce=True)
    return replace(gpu, interconnect="pcie", interconnect_gb_per_s=rate)


def slowdowns(measurements: Path, cache: Path) -> Iterator[tuple[workloads.Row, Score]]:
    """Each step's time over that of the same step on one GPU."""
    rows = [row for row in workloads.rows(measurements) if row.suite == "resnet50"]
    for row in (row for row in rows if row.options["gpus"] > 1):
        alone = {**row.options, "gpus": 1}
        base = next(each for each in rows if each.gpu == row.gpu and each.options == alone)
        trace, gpu = workloads.trace_of(row.workload, cache), _as_it_ran(row)
        several_ms, one_ms = (
            predict(trace, gpu, **how).run_time_ms for how in (row.options, alone)
        )
        yield row, Score(several_ms / one_ms, row.measured_ms / base.measured_ms)


def drag(path: Path, steps: int) -> tuple[int, float]:
    """The number of kernels that ran beside NCCL's, and how much longer than in other steps."""
    with gzip.open(path) as file:
        events = [each for each in json.load(file)["traceEvents"] if each.get("cat") == "kernel"]
    events.sort(key=lambda event: event["ts"])
    spans = [(each["ts"], each["ts"] + each["dur"]) for each in events if "nccl" in each["name"]]
    alike = defaultdict(list)
    for event in (each for each in events if "nccl" not in each["name"]):
        start, end = event["ts"], event["ts"] + event["dur"]
        beside_us = sum(max(min(end, last) - max(start, first), 0) for first, last in spans)
        alike[event["name"], str(event["args"]["grid"])].append((event["dur"], beside_us))
    sums: Counter[str] = Counter()
    for runs in (runs for runs in alike.values() if len(runs) % steps == 0):
        in_a_step = len(runs) // steps
        for same in (runs[place::in_a_step] for place in range(in_a_step)):
            alone_us = [us for us, beside_us in same if not beside_us]
            for us, beside_us in same:
                if alone_us and us > _SHORTEST_US and beside_us >= 0.9 * us:
                    sums.update(kernels=1, beside=us, alone=median(alone_us))
    return sums["kernels"], sums["beside"] / sums["alone"] - 1


def report(measurements: Path, cache: Path) -> None:
    by_gpu = defaultdict(list)
    for row, score in slowdowns(measurements, cache):
        by_gpu[row.gpu].append(score)
        setup = f"{row.options['gpus']} x {row.gpu}, {row.options['precision']}"
        print(
            f"{setup:<42}measured {score.measured - 1:+6.1%}, predicted {score.predicted - 1:+6.1%}"
        )
    print(TITLES)
    print(summary("A step over that of one GPU", (s for each in by_gpu.values() for s in each)))
    print(*(summary(f"  {gpu}", scores) for gpu, scores in by_gpu.items()), sep="\n")
    for name, steps in _PROFILED_STEPS.items():
        kernels, longer = drag(measurements / "traces" / f"{name}.json.gz", steps)
        print(f"{name}: {kernels} kernels beside NCCL's take {longer:.0%} longer")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cache", type=Path, help="a folder for the dry runs' traces")
    args = parser.parse_args()
    gc.freeze()  # or every collection walks all of torch
    report(args.measurements, args.cache)
