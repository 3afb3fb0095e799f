"""The measured iterations of the published sources, each with the workload that was timed.

python benchmarks/workloads.py MEASUREMENTS CACHE    # dry-runs all of them ahead of time
"""

import argparse
import csv
import gc
import gzip
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from optracker import Trace, get_device, load_trace


class Workload(NamedTuple):
    """All that decides a trace. `size` is the side of an image or the length of a sequence."""

    recipe: str
    model: str
    stage: str
    batch: int
    size: int
    channels_last: bool = False


@dataclass(frozen=True, eq=False)
class Row:
    """One measurement. `options` are keywords for `predict`, and `record` is the line as read."""

    suite: str
    family: str
    gpu: str
    measured_ms: float
    workload: Workload
    options: Mapping[str, Any]
    record: Mapping[str, str]

    @property
    def model(self) -> str:
        return self.workload.model

    @property
    def source(self) -> str:
        return _SOURCES[self.suite]

    @property
    def batch(self) -> int:
        return self.workload.batch


Record = dict[str, str]
OWN = "own"
_SOURCES = {
    "own": OWN,
    "own_what_ifs": OWN,
    "transformers_fp32": "neusight",
    "timm_train": "timm",
    "timm_infer": "timm",
    "resnet50": "lambda",
    "llama_bf16": "cudnn-frontend",
    "roberta_lightning": "tlkh",
    "milabench": "milabench",
    "kaggle_t4": "kaggle",
    "lambda_waveglow": "lambda",
    "xhmy_3d": "xhmy",
}
_STAGES = {"train": "train", "infer": "predict"}


# The family of one of our own models, by a part of its name. The first that is found decides.
_OWN_FAMILIES = {
    **{name: name for name in ("convnext", "efficientnet", "regnet", "mobilenetv3", "densenet")},
    **{name: name for name in ("vgg", "reformer", "lstm", "t5", "llama", "bert")},
    "resne": "resnet",
    "maxvit": "maxxvit",
    "vit_": "vision_transformer",
    "swin": "swin_transformer",
    "mixer": "mlp_mixer",
    "gpt2": "opt_13",
    "mixtral": "llama",
}


def rows(measurements: Path) -> list[Row]:
    found = []
    for name, read in _READERS.items():
        opener = gzip.open if name.endswith(".gz") else open
        with opener(measurements / name, "rt", newline="") as file:
            found += map(read, csv.DictReader(file))
    return found


def own_rows() -> list[Row]:
    """The steps that we timed. Those with a what-if besides the precision are a suite apart."""
    from timings.steps import read_steps

    found = []
    for step in read_steps():
        job = step.job
        if job.by_block:  # Its blocks are no what-if.
            continue
        traced = job.traced
        workload = Workload(
            OWN, traced.name, job.stage, job.batch_size, job.size, job.channels_last
        )
        options = job.what_ifs | {"torch_version": step.torch_version}
        record = {"name": job.name, "bound_by": "GPU" if step.is_bound_by_gpu else "host"}
        suite, family = "own" if job.is_plain else "own_what_ifs", family_of_own(job.model)
        found.append(Row(suite, family, step.gpu, step.ms, workload, options, record))
    return found


def family_of_own(name: str) -> str:
    return next(family for part, family in _OWN_FAMILIES.items() if part in name)


def trace_of(workload: Workload, cache: Path) -> Trace:
    """The workload's dry run, which is in fp32 unless the recipe is pure bf16."""
    if workload.recipe == OWN:
        from timings import steps

        jobs = (step.job for step in steps.read_steps())
        return steps.trace_of(next(j for j in jobs if j.traced.name == workload.model))
    path = cache_path(workload, cache)
    if path.exists():
        return load_trace(path)
    import recipes  # torch takes seconds to import, and a full cache needs none

    trace = recipes.trace(workload)
    trace.save(path)
    return trace


def cache_path(workload: Workload, cache: Path) -> Path:
    *fields, channels_last = workload
    name = "-".join(map(str, fields)) + ("-nhwc" if channels_last else "")
    return cache / f"{name}.json.gz"


def _row(suite: str, family: str, record: Record, workload: Workload, **options: Any) -> Row:
    return Row(suite, family, record["gpu"], float(record["ms"]), workload, options, record)


def _transformers_fp32(record: Record) -> Row:
    model, stage = record["model"], _STAGES[record["mode"]]
    workload = Workload("neusight", model, stage, int(record["batch"]), int(record["seq"]))
    options = {"precision": "32-true", "tf32": False, "torch_version": "2.1"}
    return _row("transformers_fp32", model.removesuffix("_large"), record, workload, **options)


def _llama_bf16(record: Record) -> Row:
    workload = Workload("llama", "llama_1b", "train", int(record["batch"]), int(record["seq"]))
    options = {"precision": "bf16-true", "attention": record["attention"], "torch_version": "2.7"}
    return _row("llama_bf16", "llama", record, workload, **options)


def _resnet50(record: Record) -> Row:
    workload = Workload("torchvision", "resnet50", "train", int(record["batch"]), 224)
    options = {
        "precision": record["precision"],
        "tf32": "tf32" in get_device(record["gpu"]).peak_tflops,
        "torch_version": record["torch"],
        "gpus": int(record["gpus"]),
    }
    return _row("resnet50", "resnet", record, workload, **options)


def _roberta_lightning(record: Record) -> Row:
    batch, length = int(record["batch"]), int(record["seq"])
    workload = Workload("roberta", record["model"], "train", batch, length)
    options = {"precision": "16-mixed", "torch_version": "1.7"}
    return _row("roberta_lightning", "bert", record, workload, **options)


def _timm_amp(record: Record) -> Row:
    mode, batch, size = record["mode"], int(record["batch"]), int(record["size"])
    channels_last = record["channels_last"] == "True"
    workload = Workload("timm", record["model"], _STAGES[mode], batch, size, channels_last)
    options = {"precision": "16-mixed", "torch_version": record["torch"]}
    return _row(f"timm_{mode}", record["family"], record, workload, **options)


def _milabench(record: Record) -> Row:
    model, precision = record["model"], record["precision"]
    batch, size = int(record["batch"]), int(record["size"])
    workload = Workload("milabench", model, "train", batch, size, model == "resnet50")
    options = {
        "precision": "16-mixed" if precision == "16-mixed" else "32-true",
        "tf32": precision != "fp32" and "AMD" not in record["gpu"],  # there it changed nothing
        "torch_version": record["torch"],
    }
    family = model.split("_")[0].removesuffix("50")
    return _row("milabench", family, record, workload, **options)


def _other_job(record: Record) -> Row:
    source, model = record["source"], "_".join(filter(None, (record["model"], record["variant"])))
    workload = Workload(source, model, "train", int(record["batch"]), int(record["size"]))
    is_tf32 = record["precision"] == "tf32"
    options = {
        "precision": "32-true" if is_tf32 else record["precision"],
        "tf32": is_tf32,
        "torch_version": record["torch"] or "2.10",  # the release of that month
    }
    family = {"modernbert_base": "bert", "vgg3d": "vgg", "waveglow": "waveglow"}
    return _row(source, family.get(record["model"], "llama"), record, workload, **options)


_READERS: dict[str, Callable[[Record], Row]] = {
    "steps/transformers_fp32.csv": _transformers_fp32,
    "steps/llama_bf16.csv": _llama_bf16,
    "steps/resnet50.csv": _resnet50,
    "steps/roberta_lightning.csv": _roberta_lightning,
    "steps/timm_amp.csv": _timm_amp,
    "recipes/milabench.csv": _milabench,
    "recipes/other_jobs.csv.gz": _other_job,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Dry-run every measured workload into a cache.")
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cache", type=Path)
    args = parser.parse_args()
    in_order = sorted(rows(args.measurements), key=lambda row: row.suite == "timm_infer")
    workloads = dict.fromkeys(row.workload for row in in_order)
    for number, workload in enumerate(workloads, 1):
        path = cache_path(workload, args.cache)
        if not path.exists():
            trace_of(workload, args.cache)
            print(f"{number}/{len(workloads)} {path.name}", flush=True)
            gc.collect()
            gc.freeze()  # or every collection walks all of torch, timm and transformers


if __name__ == "__main__":
    main()
