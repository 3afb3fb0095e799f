"""Each published run as a model to trace and the what-ifs to predict it with."""

import csv
import gc
import gzip
import hashlib
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from llm.decoder import Decoder, Shape, Style
from llm.triton_attention import reload_queries
from optracker import Device, Prediction, Trace, dry_run, get_device, load_trace
from optracker.devices.machines import link_ends
from optracker.jobs import JobSpec
from optracker.prediction.fix import Fix, Pass
from optracker.prediction.predictor import predict_fixed

_PARALLEL = "llm_parallel.csv.gz"
_TRACED_BATCH = 2
_TRACED_LENGTH = 1920  # for LLM Foundry, whose models each ran at many. No width is a multiple.
_TRANSFORMERS = Style(rotary="plain", repeats_kv=True)
_MEGATRON = Style(norm="fused", rotary="fused", loss="fused", merges=True, fuses_gate=True)
_STYLES = {
    "llm_foundry": Style(norm="fused", metrics=2),
    "torchtitan": Style(repeats_kv=True),
    "torchao": Style(repeats_kv=True),
    "fms_acceleration": _TRANSFORMERS._replace(loss="shifted fp32"),
    # The length of a packed sample is not stated. Alpaca's fit in two of flex attention's blocks.
    "torchtune": Style(clips=False, repeats_kv=True, document=256),
    "litgpt": Style(rotary="plain", clips=False, repeats_kv=True),
    "nanotron": _MEGATRON._replace(loss="in place", fuses_gate=False),
    "automodel": Style(norm="fused", rotary="fused", clips=False),
    "ml_engineering": Style(rotary="plain", clips=False),
    "simumax": _MEGATRON,
    "megatron_bridge": _MEGATRON,
    "fsdp_qlora": _TRANSFORMERS._replace(loss="shifted fp32", keeps_logits=True, clips=False),
    "universal_llm_trainer": _TRANSFORMERS._replace(
        loss="shifted bf16", keeps_logits=True, masks=True
    ),
}
_NOT_MODELLED = {
    "activation": "offloaded activations",
    "async_tp": "asynchronous tensor parallelism",
    "optimizer_in_backward": "the optimizer in backward",
}
_OPTIMIZERS = {"paged-adamw": "paged", "paged-adamw-8bit": "paged_8bit"}
_RENTED = ("fsdp_qlora", "universal_llm_trainer")  # the sources that ran on no training cluster
_GPUS = {
    "A5000 24GB": "RTX-A5000",
    "RTX 6000 Ada 48GB": "RTX-6000-Ada",
    "A100 40GB SXM": "A100-SXM-40GB",
    "H100 80GB SXM": "H100-SXM",
}
_NIGHTLIES = {"2024-04": "2.4", "2024-08": "2.5", "2024-12": "2.6", "2025-06": "2.8"}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


class Run(NamedTuple):
    """`record` is the line as read, and `options` its last free-form column."""

    record: dict[str, str]
    options: dict[str, str]

    def __str__(self) -> str:
        record = self.record
        degrees = [f"{n}{record[n]}" for n in ("tp", "cp", "ep", "pp", "vp") if self.number(n) > 1]
        shown = "micro_batch seq accumulation compile checkpointing fp8 lora_rank quant offload"
        cells = [record[column] for column in ("source", "model", "gpu", "gpus", "strategy")]
        return " ".join(filter(None, [*cells, *degrees, *map(record.get, shown.split())]))

    def number(self, column: str) -> int:
        return int(float(self.record.get(column) or self.options.get(column) or 0))

    @property
    def source(self) -> str:
        return self.record["source"]

    @property
    def nodes(self) -> int:
        """A rack whose GPUs share one NVLink is one node."""
        per_node = self.number("gpus_per_node") or self.device.gpus_per_node
        return math.ceil(self.number("gpus") / per_node)

    @property
    def is_of_parallel_table(self) -> bool:
        return "pp" in self.record

    @property
    def splits_model(self) -> bool:
        return any(self.number(column) > 1 for column in ("tp", "cp", "ep", "pp"))

    @property
    def offloads(self) -> bool:
        return bool(self.record.get("offload")) or "cpu_offload" in self.options

    @property
    def flushes(self) -> int:
        """How often a step empties its pipeline. Each time is predicted as a step of its own."""
        samples = self.number("micro_batch") * self.number("accumulation")
        return samples // (self.number("local_batch") or samples)

    @property
    def left_out_for(self) -> str | None:
        text = self.record["options"] + self.record.get("offload", "")
        reasons = [reason for word, reason in _NOT_MODELLED.items() if word in text]
        return reasons[0] if reasons else None if self.record["compile"] else "compile not stated"

    @property
    def shape(self) -> Shape:
        shape = Shape(self.record["arch"], *map(self.number, Shape._fields[1:]))
        return shape._replace(seq=_TRACED_LENGTH) if self.source == "llm_foundry" else shape

    @property
    def style(self) -> Style:
        style = _STYLES[self.source]
        chunks = "chunks of 128" if self.source == "litgpt" else "8 chunks"
        is_fused = "fused_rmsnorm" in self.options or self.record["arch"] == "gpt"
        if is_santacoder := self.record["model"] == "santacoder":  # whose class has its own loss
            style = style._replace(loss="shifted bf16")
        is_compiled_whole = self.source == "ml_engineering" and bool(self.number("compile"))
        return style._replace(
            norm="fused" if is_fused else style.norm,
            loss=self.options.get("loss", style.loss).replace("chunked", chunks),
            # Compiled whole, transformers passes a mask, and repeats the KV heads for it.
            masks=style.masks or is_compiled_whole,
            repeats_kv=style.repeats_kv or is_compiled_whole,
            dropout=0.1 if is_santacoder else 0.0,
            # Autocast runs a LayerNorm in fp32.
            widens="fp32_norms" in self.options or (is_santacoder and "autocast" in self.options),
            holds_inputs=self.source == "litgpt" and bool(self.record["quant"]),
            fuses_gate=style.fuses_gate or "deepep" in self.options,
            lora_rank=self.number("lora_rank"),
            lora_targets=self.record["lora_targets"],
            lora_dropout=float(self.options.get("lora_dropout", 0)),
        )

    @property
    def device(self) -> Device:
        """Where no rate is stated, a training cluster has the fastest usual one."""
        name = self.record["gpu"]
        if name == "H100 96GB HBM2e 500W":
            changes = {"memory_gib": 95, "bandwidth_gb_per_s": 2400, "power_w": 500}
            device = link_ends(get_device("H100"))[1]
            return replace(device, name=name, extends="H100-SXM", aliases=(), **changes)
        if name == "RTX 3090 280W":  # whose PCIe is said to be slow
            device = link_ends(get_device("RTX-3090"))[0]
            return replace(device, name=name, extends="RTX-3090", aliases=(), power_w=280)
        device = get_device(_GPUS.get(name, name))
        device = device if self.source in _RENTED else link_ends(device)[1]
        stated = re.search(r"(\d+) Gb/s per node", self.record["network"])
        return replace(device, network_gb_per_s=int(stated[1]) / 8) if stated else device

    @property
    def what_ifs(self) -> dict[str, Any]:
        record = self.record
        how = _OPTIMIZERS.get(record["optimizer"]) or record["optimizer"].partition("-")[2]
        is_megatron = self.job.gradient_dtype is not None
        graphs = self.options.get("compile_mode") in ("reduce-overhead", "max-autotune")
        every_second_block = self.options.get("ac") == "every_2nd_layer"
        return {
            "precision": "bf16-true" if is_megatron else record["precision"],
            "torch_version": self._torch_version,
            "attention": "flash" if record["attention"].startswith("fl") else None,
            "batch_size": self.number("micro_batch"),
            "sequence_length": None if self.shape.seq == self.number("seq") else self.number("seq"),
            "accumulation": self.number("accumulation") // self.flushes,
            "checkpointing": "full" if every_second_block else record["checkpointing"] or "none",
            "compile": "reduce-overhead" if graphs else self.number("compile") == 1,
            "optimizer": how or ("fused" if is_megatron else "foreach"),
            "quantize": record["quant"] or None,
            "fp8": "tensorwise" if record["fp8"] == "te" else record["fp8"] or None,
            "gpus": self.number("gpus"),
            "nodes": self.nodes,
            "strategy": record["strategy"].replace("single", "ddp"),
            "tensor_parallel": self.number("tp"),
            "context_parallel": self.number("cp") or 1,
            "expert_parallel": self.number("ep") or 1,
            "pipeline_parallel": self.number("pp") or 1,
            "offload": "weights" if self.offloads else "none",
        }

    @property
    def _torch_version(self) -> str | None:
        stated = self.record["torch"]
        if stated.startswith("nightly"):
            return _NIGHTLIES[stated.split()[1][:7]]
        if self.source == "nanotron":
            return "2.5"  # the latest when its runs were made
        version = ".".join(stated.split(".")[:2])
        return "2.0" if version == "1.13" else version or None  # the first with a flash kernel

    @property
    def job(self) -> JobSpec:
        """What a dry run of the job itself would have noted."""
        options, blocks = self.options, tuple(f"blocks.{n}" for n in range(self.shape.layers))
        job = JobSpec(
            stages_per_rank=self.number("vp") or None,
            balanced_routing="balanced" in options or None,
        )
        if framework := next((name for name in ("megatron", "nanotron") if name in options), None):
            # nanotron overlaps only through DDP, which its ZeRO does without.
            overlaps = self.source == "megatron_bridge" or self.record["strategy"] == "ddp"
            job |= JobSpec(
                framework=framework, gradient_dtype="float32", overlaps_reduction=overlaps
            )
        elif self.record["precision"] == "bf16-mixed":
            job |= JobSpec(gather_dtype="bfloat16", reduce_dtype=_DTYPES[options["reduce"]])
        if self.source in _RENTED:
            job |= JobSpec(framework="torch")
        if self.source in _RENTED or "fsdp1" in options:
            job |= JobSpec(fsdp_version=1, sharded_modules=blocks)
        if "cpu_offload" in options:  # as torchtune's config of that run has it
            job |= JobSpec(sharded_modules=(*blocks, "embedding", "head"))
        if self.record["fp8"] and (framework or "te_delayed_scaling" in options):
            job |= JobSpec(fp8_library="transformer_engine")
        if options.get("ac") == "every_2nd_layer":
            job |= JobSpec(checkpointed_modules=blocks[1::2])
        if self.number("compile") and self.source != "ml_engineering":
            with_loss = "compiled_loss" in options or self.source == "torchtune"
            job |= JobSpec(compiled_modules=(*blocks, "loss") if with_loss else blocks)
        return job

    @property
    def facts(self) -> dict[str, Any]:
        return self.job.facts(is_dry=True)

    def traced(self, cache: Path) -> Trace:
        """Its model's dry run, with its job's facts. Under FSDP1, each adapter is a unit."""
        trace, facts = trace_of(self.shape, self.style, cache), self.facts
        if facts.get("fsdp_version") == 1:
            adapters = (each.module for each in trace.parameters if "lora_" in each.module)
            facts["sharded_modules"] += tuple(adapters)
        return replace(trace, facts=replace(trace.facts, **facts))

    def predict(self, trace: Trace) -> Prediction:
        is_triton = self.record["attention"] == "flash-triton"
        fix = Fix(passes=(Pass(reload_queries, after="attention"),) if is_triton else ())
        return predict_fixed(trace, self.device, fix, True, self.what_ifs)


def read_runs(measurements: Path) -> list[Run]:
    folder = measurements / "recipes"
    with (folder / "llm.csv").open() as plain, gzip.open(folder / _PARALLEL, "rt") as parallel:
        return [
            Run(record, dict(option.partition("=")[::2] for option in record["options"].split(";")))
            for record in (*csv.DictReader(plain), *csv.DictReader(parallel))
        ]


def trace_of(shape: Shape, style: Style, cache: Path) -> Trace:
    """One dry run in bf16 stands for every batch size and what-if."""
    chosen = sorted(style._asdict().items() - Style()._asdict().items())
    digest = hashlib.sha256(repr((shape, chosen)).encode()).hexdigest()[:8]
    path = cache / f"llm-{shape.hidden}x{shape.layers}-{shape.seq}-{digest}.json.gz"
    if path.exists():
        return load_trace(path)
    tokens = torch.zeros(_TRACED_BATCH, shape.seq, dtype=torch.long)
    trace = dry_run(lambda: Decoder(shape, style), tokens.clone)
    for op in trace.records[0].operations:  # Our decoder's Python is not that of the sources.
        op.python_lines = None
    cache.mkdir(parents=True, exist_ok=True)
    trace.save(path)
    gc.collect()
    return trace
