"""Refit every coefficient of the predictor and write it into the package.

python benchmarks/refit.py MEASUREMENTS [--cache FOLDER]
"""

import argparse
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

import workloads
from fitting import fit_collectives, own_kernels, page
from fitting.held_out import HeldOut, source_of
from fitting.observations import Observation, Stretch, circumstance, of_kernels, stretches_of
from fitting.tables import read_tables
from optracker import get_device, load_trace
from optracker.prediction.options import parse_version
from optracker.prediction.predictor import launches_of
from optracker.prediction.timing import coefficients, factors
from optracker.prediction.timing.factors import Factor
from optracker.prediction.timing.host import TINY_LAYER
from optracker.prediction.timing.terms import target_of

DEFAULT_CACHE = Path(".cache/traces")
WITHOUT_OWN_TIMINGS = Path(__file__).parent / "fitting" / "without_own_timings.json"

# timm has most rows but few GPUs, so a row of the small suites counts for more.
_WEIGHTS = {
    "timm_train": 1,
    "timm_infer": 0.7,
    "transformers_fp32": 4,
    "resnet50": 4,
    "llama_bf16": 3,
    "roberta_lightning": 0.1,
    "milabench": 0.5,
    "kaggle_t4": 4,
    "lambda_waveglow": 3,
    "xhmy_3d": 3,
    "own": 2,
    "own_what_ifs": 1,
}
_CALIBRATION_WEIGHT = 10

# The traces with shapes: each one's family, and its torch where that is not a current one.
TRACES = {
    "h100_bert_small_infer": ("bert", None),
    "mi300x_bert_small_infer": ("bert", None),
    "h100_qwen_infer": ("llama", None),
    "mi300x_qwen_infer": ("llama", None),
    "h100_vit_infer": ("vision_transformer", None),
    "mi300x_vit_infer": ("vision_transformer", None),
    "h100_vgg13_train": ("vgg", None),
    "mi300x_resnet_checkpointed_train": ("resnet", None),
    "v100_resnet50_train_2021_schema": ("resnet", "1.8"),
}
_HOST_BOUND = ("bert_small", "vit")

# Near relatives are left out together.
_RELATIVES = {
    "deit": "vision_transformer",
    "vision_transformer_hybrid": "vision_transformer",
    "vision_transformer_relpos": "vision_transformer",
    "hardcorenas": "efficientnet",
    "pnasnet": "nasnet",
    "senet": "resnet",
}


def family_of(row: workloads.Row) -> str:
    return _RELATIVES.get(row.family, row.family)


def single_gpu_rows(measurements: Path) -> list[workloads.Row]:
    rows = [row for row in workloads.rows(measurements) if row.options.get("gpus", 1) == 1]
    return sorted(rows + workloads.own_rows(), key=lambda row: row.workload)


def observe_steps(rows: list[workloads.Row], cache: Path) -> list[Observation]:
    observations = []
    for workload, alike in groupby(rows, key=lambda row: row.workload):
        trace = workloads.trace_of(workload, cache)
        for row in alike:
            launches = launches_of(trace, get_device(row.gpu), **row.options)
            observations.append(observe_step(row, stretches_of(each for _, each in launches)))
    return observations


def observe_step(row: workloads.Row, stretches: list[Stretch]) -> Observation:
    # RoBERTa's steps take twice what their work explains, on host and device alike.
    unexplained = (circumstance("steps of tlkh", 0.7),) if row.source == "tlkh" else ()
    return Observation(
        row.measured_ms,
        target_of(get_device(row.gpu), parse_version(row.options["torch_version"])),
        stretches,
        _WEIGHTS[row.suite],
        row.source,
        family_of(row),
        factors=unexplained,
        host_factors=host_of(row.source),
    )


def host_of(source: str) -> tuple[Factor, ...]:
    # Rented GPUs sit in servers, whose cores are slower than those of timm's desktops.
    desktop = (circumstance("desktop", 0.5),) if source == "timm" else ()
    return circumstance(f"host of {source}", 0.3, "gpu"), *desktop


def observe_calibrations() -> Iterator[Observation]:
    """They tie the time that `optracker calibrate` takes of a host to its time in real steps."""
    from timings.steps import read_steps

    for gpu, layer_us in {(step.gpu, step.layer_launch_us) for step in read_steps()}:
        yield Observation(
            layer_us / 1e3,
            target_of(get_device(gpu), None),
            [Stretch({}, Counter(TINY_LAYER))],
            _CALIBRATION_WEIGHT,
            workloads.OWN,
            host_factors=(*host_of(workloads.OWN), factors.TINY_LAYER),
        )


def observe_traces(measurements: Path) -> list[Observation]:
    observations = []
    for name, (family, torch_version) in TRACES.items():
        trace = load_trace(measurements / "traces" / f"{name}.json.gz")
        trace = replace(trace, records=trace.records[-1:])
        device = get_device(trace.facts.gpu)
        launches = launches_of(trace, device, torch_version=torch_version)
        target = target_of(device, parse_version(torch_version or trace.facts.torch_version))
        like = Observation(0, target, [], 25, "traces", family)
        observations += of_kernels(trace.records[0], launches, like)
        if any(part in name for part in _HOST_BOUND):  # the profiler about doubles the host's work
            stretches = stretches_of(each for _, each in launches)
            on_host = [each._replace(kernels={}) for each in stretches]
            ms, roughly = (trace.run_time_ms or 0) / 2, (circumstance("profiler", 0.5),)
            observations.append(
                like._replace(ms=ms, stretches=on_host, weight=2, host_factors=roughly)
            )
    return observations


def held_out(measurements: Path, cache: Path) -> HeldOut:
    cache.mkdir(parents=True, exist_ok=True)
    rows = single_gpu_rows(measurements)
    observed = list(zip(rows, observe_steps(rows, cache), strict=True))
    # A what-if widens the range by itself, so its errors do not set the model's.
    steps = [step for row, step in observed if row.suite != "own_what_ifs"]
    others = [step for row, step in observed if row.suite == "own_what_ifs"]
    others += [*observe_traces(measurements), *read_tables(measurements)]
    others += [*own_kernels.read(), *own_kernels.read_sustained(), *observe_calibrations()]
    return HeldOut(steps, others)


def write(fits: HeldOut) -> None:
    save(fits.on_everything(), coefficients.PATH)
    save(fits.without(source_of, workloads.OWN), WITHOUT_OWN_TIMINGS)
    page.PATH.write_text(page.text(fits))


def save(fitted: coefficients.Coefficients, path: Path) -> None:
    path.write_text(json.dumps(asdict(fitted), indent=1) + "\n")


def arguments(description: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("measurements", type=Path, help="the folder with ops/, steps/ and traces/")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE, help="keeps the dry runs")
    return parser.parse_args()


def main() -> None:
    args = arguments("Refit the predictor.")
    write(held_out(args.measurements, args.cache))
    fit_collectives.refit(args.measurements)
    print(f"Wrote {coefficients.PATH.parent}")


if __name__ == "__main__":
    main()
