"""Scores the memory model: against torch's CPU allocator, and on workloads that really ran.

python benchmarks/memory.py MEASUREMENTS CACHE
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from optracker import predict
from workloads import Row, rows, trace_of

# timm's benchmark starts at this batch and shrinks it until it fits.
_TIMM_STARTING_BATCH = 512


class Case(NamedTuple):
    row: Row
    batch: int
    share: float  # the predicted peak, over the GPU's memory
    fits: bool | None

    def __str__(self) -> str:
        layout = ", channels-last" if self.row.workload.channels_last else ""
        return f"{self.row.model}{layout}, batch {self.batch}, {self.row.gpu}: {self.share:.0%}"


def case_of(row: Row, cache: Path, times: int = 1) -> Case:
    workload = row.workload._replace(batch=row.batch * times)
    prediction = predict(trace_of(workload, cache), row.gpu, **row.options)
    assert prediction.peak_memory_bytes is not None
    memory_bytes = prediction.device.memory_gib * 2**30
    return Case(row, workload.batch, prediction.peak_memory_bytes / memory_bytes, prediction.fits)


def fills_its_gpu(row: Row) -> bool:
    is_shrunk = row.suite == "timm_train" and row.batch < _TIMM_STARTING_BATCH
    return is_shrunk or row.suite == "resnet50"


def report(measurements: Path, cache: Path) -> str:
    """A Markdown table, and each miss with its predicted share of the GPU's memory."""
    measured = list(rows(measurements))
    checks = {
        ("fits", 1): measured,
        ("does not fit", 2): list(filter(fills_its_gpu, measured)),
    }
    table = ["| Rows | Batch | Expected | Right | In doubt | Wrong |", "|---|---|---|---|---|---|"]
    misses = []
    for (expected, times), chosen in checks.items():
        for suite in dict.fromkeys(row.suite for row in chosen):
            cases = [case_of(row, cache, times) for row in chosen if row.suite == suite]
            wrong = [case for case in cases if case.fits is (expected != "fits")]
            table.append(f"| {suite} | x{times} | {expected} | {_score(cases, wrong)} |")
            misses += [f"- {suite}, x{times}: {case}" for case in wrong]
    return "\n".join([*table, "", *misses])


def _score(cases: Sequence[Case], wrong: Sequence[Case]) -> str:
    in_doubt = sum(case.fits is None for case in cases)
    return f"{len(cases) - len(wrong) - in_doubt} | {in_doubt} | {len(wrong)}"


def driver_report(measurements: Path, cache: Path) -> str:
    """The peak beside the most that the driver showed in Milabench.

    Its ResNet-50 figures include an earlier pass in fp32, and on AMD its ConvNeXt's include
    MIOpen's searches.
    """
    errors = defaultdict(list)
    for row in rows(measurements):
        is_amd = "AMD" in row.gpu
        if row.suite != "milabench" or row.family in ("resnet", "convnext" * is_amd):
            continue
        peak_bytes = predict(
            trace_of(row.workload, cache), row.gpu, **row.options
        ).peak_memory_bytes
        assert peak_bytes is not None
        error = peak_bytes / 2**20 / int(row.record["used_mib"]) - 1
        for group in ["AMD"] if is_amd else ["NVIDIA", f"{row.model}, {row.options['precision']}"]:
            errors[group].append(error)
    lines = (
        f"| {group} | {len(each)} | {fmean(map(abs, each)):.1%} | {fmean(each):+.1%} |"
        for group, each in sorted(errors.items())
    )
    return "\n".join(["| Milabench | Rows | Error | Bias |", "|---|---|---|---|", *lines])


def allocator_report() -> str:
    from allocator import comparisons

    table = ["| Model | Checkpointing | Allocator, MiB | Live | Dry |", "|---|---|---|---|---|"]
    table += [
        f"| {name} | {'yes' if checkpoints else 'no'} | {peaks.allocator_bytes / 2**20:.1f} "
        f"| {peaks.live_error:+.1%} | {peaks.dry_error:+.1%} |"
        for name, checkpoints, peaks in comparisons()
    ]
    return "\n".join(table)


def main() -> None:
    parser = argparse.ArgumentParser(description="Score the memory model.")
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cache", type=Path, help="a folder for the dry runs")
    args = parser.parse_args()
    print(allocator_report(), end="\n\n", flush=True)
    print(driver_report(args.measurements, args.cache), end="\n\n", flush=True)
    print(report(args.measurements, args.cache))


if __name__ == "__main__":
    main()
