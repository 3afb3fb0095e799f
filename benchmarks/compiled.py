"""Errors of `compile=True` on published compiled steps, none of which any fit has seen.

python benchmarks/compiled.py MEASUREMENTS CACHE [--training] [--rows]
"""

import argparse
import csv
import gc
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import workloads
from optracker import OpTrackerError, Trace, dry_run, load_trace, predict
from recipes import Classifier
from scores import TITLES, Score, summary

Record = dict[str, str]
Scores = Iterator[tuple[str, str, Score]]  # each with its group and its row's name

_COLUMNS = {"eager_ms": False, "ms": True, "cudagraphs_ms": "reduce-overhead"}
_TRACED_BATCH = 2
# Their nightly of spring 2023 had the Inductor of 2.0. Padding and channels-last came after it.
_DASHBOARD = ("inductor-hf", "inductor-timm")
# Its own GPT-2 calls causal attention without a mask, and its loop takes the loss in bf16.
_OWN_LOOP = "llms-from-scratch"
_LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
_GPT2 = {"tie_word_embeddings": False, "activation_function": "gelu_pytorch_tanh"}
# The class in transformers, and how its config differs from the default.
_CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    "AllenaiLongformerBase": (
        "LongformerForMaskedLM",
        {"vocab_size": 50265, "max_position_embeddings": 4098},
    ),
    "gpt2_untied": ("GPT2LMHeadModel", _GPT2),
    "gpt2_untied_vocab50304": ("GPT2LMHeadModel", _GPT2 | {"vocab_size": 50304}),
    "Llama-3.1-8B": ("LlamaForCausalLM", _LLAMA | {"intermediate_size": 14336}),
    "Llama-3.2-1B": (
        "LlamaForCausalLM",
        _LLAMA
        | {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192}
        | {"tie_word_embeddings": True},
    ),
}


class _WithOwnLoss(Classifier):
    def training_step(self, batch: Any) -> Any:
        return self.net(**batch).loss


class _SumOfLogits(Classifier):
    def training_step(self, batch: Any) -> Tensor:
        return self(batch).sum()


def _read(path: Path) -> list[Record]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def timm_inference(measurements: Path, cache: Path) -> Scores:
    """The trace is that of the eager step, at whatever batch size that was timed."""
    eager = {
        (row.model, row.workload.size): row.workload
        for row in workloads.rows(measurements)
        if row.suite == "timm_infer" and not row.workload.channels_last
    }
    by_workload = defaultdict(list)
    for record in _read(measurements / "recipes" / "timm_compiled.csv"):
        model, size = record["model"], int(record["size"])
        own = workloads.Workload("timm", model, "predict", int(record["batch"]), size)
        by_workload[eager.get((model, size), own)].append(record)
    for workload, records in by_workload.items():
        trace = workloads.trace_of(workload, cache)
        for record in records:
            prediction = predict(
                trace,
                record["gpu"],
                precision="16-mixed",
                torch_version=record["torch"],
                batch_size=int(record["batch"]),
                compile=True,
            )
            name = f"{record['model']} {record['gpu']} {record['torch']}"
            yield "timm, inference, compiled", name, Score.of_time(prediction, float(record["ms"]))


def training(measurements: Path, cache: Path) -> Scores:
    for record in _read(measurements / "recipes" / "compiled.csv"):
        if record["mode"] == "infer":
            continue
        try:
            trace = _trace_of(record, cache)
        except OpTrackerError as error:  # its step depends on the values in its batch
            print(f"Left out: {record['model']}. {error}")
            continue
        scores = {}
        for column, how in _COLUMNS.items():
            if record[column]:
                prediction = predict(
                    trace,
                    record["gpu"],
                    precision=record["precision"],
                    torch_version="2.0" if record["source"] in _DASHBOARD else record["torch"],
                    batch_size=int(record["batch"]),
                    checkpointing="full" if record["source"] == "ml-engineering" else None,
                    attention="flash" if record["source"] == _OWN_LOOP else None,
                    compile=how,
                )
                scores[how] = Score.of_time(prediction, float(record[column]))
                yield f"training, compile={how}", record["model"], scores[how]
        if False in scores:
            yield "training, speed-up of compile", record["model"], scores[False].over(scores[True])


def _trace_of(record: Record, cache: Path) -> Trace:
    path = cache / f"compiled-{record['model']}.json.gz"
    if not path.exists():
        sees_images = record["source"] in ("inductor-timm", "lightning")
        dry_run(*(_image_model if sees_images else _language_model)(record)).save(path)
    trace = load_trace(path)
    if record["source"] == _OWN_LOOP:
        return replace(trace, facts=replace(trace.facts, compiled_modules=("net",)))
    return trace


def _image_model(record: Record) -> Any:
    import timm
    from torchvision.models import inception_v3

    sgd = partial(torch.optim.SGD, lr=0.01)
    side = int(record["size"] or timm.get_pretrained_cfg(record["model"]).input_size[-1])
    batch = torch.zeros(_TRACED_BATCH, 3, side, side), torch.zeros(_TRACED_BATCH, dtype=torch.long)
    if record["source"] == "lightning":
        return lambda: _SumOfLogits(inception_v3(init_weights=False), sgd), lambda: batch
    return lambda: Classifier(timm.create_model(record["model"]), sgd), lambda: batch


def _language_model(record: Record) -> Any:
    import transformers

    class_name, changes = _CONFIGS.get(record["model"], (record["model"], {}))
    kind = getattr(transformers, class_name)
    config = kind.config_class(**changes)
    config.use_cache = False
    optimizer = partial(torch.optim.AdamW, fused=True) if record["mode"] == "train" else None
    if record["source"] == "inductor-hf":
        config._attn_implementation, optimizer = "eager", partial(torch.optim.SGD, lr=0.01)
    dtype = torch.bfloat16 if record["precision"] == "bf16-true" else torch.float32

    def make_batch() -> Any:
        tokens = torch.full((_TRACED_BATCH, int(record["size"])), 5)
        if record["source"] == _OWN_LOOP:
            return tokens, tokens
        if class_name.endswith("QuestionAnswering"):
            first = tokens[:, 0].clone()
            return {"input_ids": tokens, "start_positions": first, "end_positions": first}
        decoded = {"decoder_input_ids": tokens} if class_name.endswith("Generation") else {}
        return {"input_ids": tokens, "labels": tokens, **decoded}

    module = Classifier if record["source"] == _OWN_LOOP else _WithOwnLoss
    return lambda: module(kind(config).to(dtype), optimizer), make_batch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measurements", type=Path)
    parser.add_argument("cache", type=Path, help="a folder for the dry runs' traces")
    parser.add_argument("--training", action="store_true", help="leave timm's inference out")
    parser.add_argument("--rows", action="store_true", help="print each row")
    args = parser.parse_args()
    gc.freeze()  # or every collection walks all of torch
    groups = defaultdict(list)
    for suite in (training,) if args.training else (training, timm_inference):
        for group, name, score in suite(args.measurements, args.cache):
            groups[group].append(score)
            if args.rows:
                print(f"{group}: {name} {score.measured:.4g} {score.error:+.0%}", flush=True)
    print(TITLES, *(summary(*group) for group in groups.items()), sep="\n")
