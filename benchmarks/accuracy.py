"""Score the predictor on measurements that its fit did not see: the tables of docs/accuracy.md.

python benchmarks/accuracy.py MEASUREMENTS [--cache FOLDER]
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from itertools import groupby
from math import exp, log
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import refit
import traces
import workloads
from fitting.held_out import HeldOut, family_of, gpu_of, source_of
from optracker import Prediction, get_device, predict
from optracker.prediction.timing import coefficients
from real.jobs import predict_job
from real.what_ifs import with_host
from scores import TITLES, Score, summary
from timings import steps

_OTHER_JOBS = ("kaggle_t4", "lambda_waveglow", "xhmy_3d")


class Result(NamedTuple):
    """What is needed of a prediction, so that its trace can be let go."""

    ms: float
    low_ms: float
    high_ms: float
    unmodelled_share: float


class Scored(NamedTuple):
    """A row, predicted by fits without its source, its family and its GPU."""

    row: workloads.Row
    by_source: Result
    by_family: Result
    by_gpu: Result
    roofline_ms: float


def _result(p: Prediction) -> Result:
    unmodelled = sum(p.unmodelled_ms.values()) / p.run_time_ms
    return Result(p.run_time_ms, p.low_ms, p.high_ms, unmodelled)


def _roofline_ms(p: Prediction) -> float:
    """Each operator at the datasheet's peak or bandwidth, whichever takes longer."""
    flops_per_ms, bytes_per_ms = p.peak_tflops * 1e9, p.device.bandwidth_gb_per_s * 1e6
    return sum(max(op.flops / flops_per_ms, op.moved_bytes / bytes_per_ms) for op in p.operations)


def score(fits: HeldOut, rows: list[workloads.Row], cache_folder: Path) -> list[Scored]:
    without = cache(fits.without)
    scored = []
    for workload, alike in groupby(rows, key=lambda row: row.workload):
        trace = workloads.trace_of(workload, cache_folder)
        for row in alike:
            gpu = get_device(row.gpu)
            parts = {source_of: row.source, family_of: refit.family_of(row), gpu_of: gpu.name}
            results = []
            for part, name in parts.items():
                with coefficients.using(without(part, name)):
                    prediction = predict(trace, gpu, **row.options)
                results.append(_result(prediction))
            by_source, by_family, by_gpu = results
            scored.append(Scored(row, by_source, by_family, by_gpu, _roofline_ms(prediction)))
    return scored


def score_known_hosts(fits: HeldOut) -> dict[str, list[Score]]:
    """Our steps that wait for the host, with its measured speed and their family left out."""
    without, traced, scores = cache(fits.without), lru_cache(1)(steps.trace_of), defaultdict(list)
    for step in sorted(steps.read_steps(), key=lambda step: step.job.traced.name):
        if not step.is_bound_by_gpu:
            job, device = step.job, with_host(get_device(step.gpu), step.layer_launch_us)
            with coefficients.using(without(family_of, workloads.family_of_own(job.model))):
                found = predict_job(
                    job, traced(job.traced), device, torch_version=step.torch_version
                )
            title = "eager" if job.is_plain else "with a what-if"
            scores[f"Known host, family left out, {title}"].append(Score.of_time(found, step.ms))
    return scores


def _error(rows: Sequence[Scored], ms: Callable[[Scored], float]) -> str:
    return f"{fmean(abs(ms(each) / each.row.measured_ms - 1) for each in rows):.1%}"


def _peer(rows: Sequence[Scored], column: str) -> str:
    return (
        _error(rows, lambda s: float(s.row.record[column])) if column in rows[0].row.record else ""
    )


def _unseen(rows: Sequence[Scored]) -> list[object]:
    """With the source left out: the rows, their error and bias, and how the range did."""
    pairs = [(each.by_source, each.row.measured_ms) for each in rows]
    bias = exp(fmean(log(result.ms / ms) for result, ms in pairs)) - 1
    inside = fmean(result.low_ms <= ms <= result.high_ms for result, ms in pairs)
    width = median((result.high_ms - result.low_ms) / result.ms for result, _ in pairs)
    error = _error(rows, lambda s: s.by_source.ms)
    return [len(rows), error, f"{bias:+.1%}", f"{inside:.0%}", f"{width:.0%}"]


def _grouped(
    rows: Iterable[Scored], key: Callable[[workloads.Row], str]
) -> dict[str, list[Scored]]:
    groups = defaultdict(list)
    for each in rows:
        groups[key(each.row)].append(each)
    return dict(sorted(groups.items()))


def _suite(row: workloads.Row) -> str:
    """Ours are split by what the GPU's own kernel times showed, and Milabench's by vendor."""
    if row.source == workloads.OWN:
        return f"own, bound by the {row.record['bound_by']}"
    return row.suite + ", AMD" * ("AMD" in row.gpu)


def _table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    for cells in (header, ["---"] * len(header), *lines):
        print("| " + " | ".join(map(str, cells)) + " |")
    print()


def _print_unseen(title: str, groups: dict[str, list[Scored]]) -> None:
    header = [title, "Rows", "Error", "Bias", "Inside the range", "Median width"]
    _table(header, ([name, *_unseen(rows)] for name, rows in groups.items()))


def _print_others(suites: dict[str, list[Scored]]) -> None:
    _table(
        ["Suite", "Family left out", "GPU left out", "NeuSight", "Habitat", "Roofline"],
        (
            [
                suite,
                _error(rows, lambda s: s.by_family.ms),
                _error(rows, lambda s: s.by_gpu.ms),
                *(_peer(rows, column) for column in ("neusight_ms", "habitat_ms")),
                _peer(rows, "roofline_ms") or _error(rows, lambda s: s.roofline_ms),
            ]
            for suite, rows in suites.items()
        ),
    )


def _recipe(row: workloads.Row) -> str:
    if row.suite == "milabench":
        return f"{_suite(row)}, {row.model}, {row.record['precision']}"
    return f"{row.suite}, channels-{'last' if row.workload.channels_last else 'first'}"


def _print_attention_order(rows: Sequence[Scored]) -> None:
    shapes = defaultdict(list)
    for each in sorted(rows, key=lambda s: s.row.measured_ms):
        shapes[each.row.workload].append(each)
    for name in ("by_source", "by_gpu"):
        times = [[getattr(each, name).ms for each in shape] for shape in shapes.values()]
        right = sum(ms == sorted(ms) for ms in times)
        print(f"Attention backends in their measured order, {name}: {right} of {len(times)} shapes")


def print_tables(scored: Sequence[Scored]) -> None:
    suites = _grouped(scored, _suite)
    usual = [s for s in scored if "AMD" not in s.row.gpu and s.row.suite != "roberta_lightning"]
    older = [each for each in usual if each.row.suite not in _OTHER_JOBS]
    pooled = {"NVIDIA, torch 1.12 or later": usual, "The same without other_jobs": older}
    _print_unseen("Suite, source left out", suites | pooled)
    _print_others(suites)
    in_detail = (each for each in scored if each.row.source in ("milabench", "timm"))
    _print_unseen("Recipe, source left out", _grouped(in_detail, _recipe))
    as_traced = [each for each in suites["timm_train"] if each.row.family != "tresnet"]
    error = _error(as_traced, lambda s: s.by_family.ms)
    print(f"timm's training without TResNet, which has changed since, family left out: {error}")
    _print_attention_order(suites["llama_bf16"])
    worst = max(scored, key=lambda each: each.by_source.unmodelled_share)
    share = worst.by_source.unmodelled_share
    print(f"Most time without a cost rule: {share:.2%} ({worst.row.model})\n")


def main() -> None:
    args = refit.arguments("Score the predictor on rows left out of its fit.")
    fits = refit.held_out(args.measurements, args.cache)
    rows = [row for row in refit.single_gpu_rows(args.measurements) if row.suite != "own_what_ifs"]
    print_tables(score(fits, rows, args.cache))
    print(TITLES, *(summary(*each) for each in score_known_hosts(fits).items()), "", sep="\n")
    print(traces.report(args.measurements, lambda n: fits.without(family_of, refit.TRACES[n][0])))


if __name__ == "__main__":
    main()
