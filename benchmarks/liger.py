"""Errors of `fused_kernels` on Liger's own benchmarks, none of which any fit has seen.

python benchmarks/liger.py MEASUREMENTS [--rows]

Each case is traced as plain PyTorch. Only Liger's rows are predicted with the what-if.
"""

import argparse
import csv
import gzip
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_moe import modeling_qwen3_moe as moe

from optracker import Prediction, Trace, dry_run, predict
from optracker.prediction.simulate.memory import MIB, WORKSPACE_BYTES
from scores import TITLES, Score, summary

Record = dict[str, str]

_STAGES = {"forward": ("forward",), "backward": ("backward",), "full": ("forward", "backward")}
# Below these times Liger's rows no longer change with the size. They time the benchmark's host.
_HOST_FLOOR_MS = {"forward": 0.0, "backward": 0.14, "full": 0.3}


class _Case(pl.LightningModule):
    """One call of Liger's benchmark. It retains the graph and never clears a weight's gradient.

    `run` returns the results, and `seeds` their gradients. Only the timings clear the input's.
    """

    def __init__(self, sizes: dict[str, Any], mode: str) -> None:
        super().__init__()
        self.automatic_optimization, self.sizes, self.mode = False, sizes, mode
        dtype = getattr(torch, sizes["dtype"].removeprefix("torch."))
        self.tensor = partial(torch.empty, dtype=dtype, device="cuda")

    def training_step(self, batch: Tensor) -> None:
        result = self.run()
        if self.mode != "forward":
            self.differentiate(result)
        if self.mode == "timed":
            self.x.grad = None

    def differentiate(self, result: Any) -> None:
        result.backward(self.seed, retain_graph=True)

    def configure_optimizers(self) -> None:
        return None


class _Loss(_Case):
    def __init__(self, sizes: dict[str, Any], mode: str) -> None:
        super().__init__(sizes, mode)
        layer = partial(nn.Linear, sizes["H"], sizes["V"], bias=False, dtype=torch.bfloat16)
        self.head, self.other_provider = layer(), layer()
        self.x = self.tensor(sizes["BT"], sizes["H"], requires_grad=True)
        self.targets = self.tensor(sizes["BT"], dtype=torch.long)

    def run(self) -> Tensor:
        return nn.functional.cross_entropy(self.head(self.x), self.targets)

    def differentiate(self, result: Tensor) -> None:
        result.backward()


class _Norm(_Case):
    def __init__(self, sizes: dict[str, Any], mode: str) -> None:
        super().__init__(sizes, mode)
        width = sizes.get("N") or sizes["H"]
        self.norm = nn.LayerNorm(width) if "N" in sizes else llama.LlamaRMSNorm(width)
        if sizes.get("is_liger"):  # Its result has the input's dtype, whatever the weight's is.
            self.norm.to(self.tensor(0).dtype)
        self.x = self.tensor(sizes["M"], width, requires_grad=True)
        self.seed = torch.empty_like(self.x)

    def run(self) -> Tensor:
        return self.norm(self.x)


class _Rotary(_Case):
    def __init__(self, sizes: dict[str, Any], mode: str) -> None:
        super().__init__(sizes, mode)
        length, heads = sizes.get("T") or sizes["seq_len"], sizes["num_q_heads"]
        width = (sizes.get("H") or sizes["hidden_size"]) // heads
        self.x = nn.Parameter(self.tensor(1, length, heads, width))
        self.keys = nn.Parameter(self.tensor(1, length, sizes["num_kv_heads"], width))
        self.seeds = [torch.empty_like(each).transpose(1, 2) for each in (self.x, self.keys)]
        self.tables = [self.tensor(1, length, width) for _ in range(2)]

    def run(self) -> Any:
        self.inputs = self.x.transpose(1, 2), self.keys.transpose(1, 2)
        return llama.apply_rotary_pos_emb(*self.inputs, *self.tables)

    def differentiate(self, result: Any) -> None:
        torch.autograd.grad(result, self.inputs, self.seeds, retain_graph=True)


class _Mlp(_Case):
    def __init__(self, sizes: dict[str, Any], mode: str) -> None:
        super().__init__(sizes, mode)
        names = ("hidden_size", "intermediate_size", "hidden_act")
        config = transformers.LlamaConfig(**{name: sizes[name] for name in names})
        self.mlp = llama.LlamaMLP(config).bfloat16()
        shape = sizes.get("bsz") or sizes["B"], sizes["T"], sizes["hidden_size"]
        self.x = self.tensor(shape, requires_grad=True)

    def run(self) -> Tensor:
        return self.mlp(self.x)

    def differentiate(self, result: Tensor) -> None:
        result.backward(torch.randn_like(result), retain_graph=True)


class _Experts(_Mlp):
    def __init__(self, sizes: dict[str, Any], mode: str) -> None:
        _Case.__init__(self, sizes, mode)
        config = transformers.Qwen3MoeConfig(
            hidden_size=sizes["H"],
            moe_intermediate_size=sizes["intermediate_dim"],
            num_experts=sizes["E"],
            experts_implementation="grouped_mm",
        )
        self.experts = moe.Qwen3MoeExperts(config).bfloat16()
        self.x = self.tensor(sizes["T"], sizes["H"], requires_grad=True)
        self.chosen = self.tensor(sizes["T"], sizes["K"], dtype=torch.long)
        self.shares = self.tensor(sizes["T"], sizes["K"])

    def run(self) -> Tensor:
        return self.experts(self.x, self.chosen, self.shares)


_CASES: dict[str, Callable[..., _Case]] = {
    "fused_linear_cross_entropy": _Loss,
    "rms_norm": _Norm,
    "layer_norm": _Norm,
    "rope": _Rotary,
    "geglu": _Mlp,
    "swiglu": _Mlp,
    "fused_moe": _Experts,
}


def read_rows(measurements: Path) -> list[Record]:
    """Those of the kernels that the what-if stands for.

    Of the experts' rows, a constant was fitted to the sweep over the tokens, and the plain ones
    loop in Python. Both are left out.
    """
    with gzip.open(measurements / "ops" / "liger.csv.gz", "rt", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["kernel"] in _CASES]
    return [row for row in rows if row["kernel"] != "fused_moe" or _is_new(row)]


def _is_new(row: Record) -> bool:
    """The sweep over the tokens has 128 experts."""
    return row["provider"] == "liger" and row["swept"] == "E" and row["value"] != "128"


@cache
def _traced(kernel: str, sizes: str, mode: str) -> Trace:
    return dry_run(partial(_CASES[kernel], json.loads(sizes), mode), partial(torch.zeros, 1))


def _predicted(row: Record, mode: str) -> Prediction:
    sizes = json.loads(row["fixed"]) | {row["swept"]: int(row["value"])}
    is_liger = row["provider"] == "liger"
    if row["kernel"] == "rms_norm":
        sizes["is_liger"] = is_liger
    trace = _traced(row["kernel"], json.dumps(sizes), mode)
    return predict(trace, row["gpu"], fused_kernels=is_liger)


def scores_of(rows: Iterable[Record]) -> Iterator[tuple[str, Record, Score]]:
    """Each score with what it measures: "time", "host-bound time" or "memory"."""
    for row in rows:
        mode = row["mode"]
        if row["ms"]:
            step = _predicted(row, "timed")
            nodes = (each for each in step.timed_steps[0].entries if each.stage in _STAGES[mode])
            kernels_ms = sum(each.timed.task.device_ms * each.runs for each in nodes)
            is_host_bound = row["provider"] == "liger" and float(row["ms"]) < _HOST_FLOOR_MS[mode]
            if not is_host_bound:
                yield "time", row, Score(kernels_ms, float(row["ms"]))
            elif mode == "full":
                yield "host-bound time", row, Score(step.run_time_ms, float(row["ms"]))
        if row["peak_mib"] and mode != "backward" and row["kernel"] != "fused_moe":
            memory = _predicted(row, mode).memory
            tensors_mib = (memory.allocated_bytes - WORKSPACE_BYTES) / MIB
            yield "memory", row, Score(tensors_mib, float(row["peak_mib"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("--rows", action="store_true", help="print each row too")
    arguments = parser.parse_args()
    groups = defaultdict(list)
    for what, row, score in scores_of(read_rows(arguments.measurements)):
        if arguments.rows:
            cells = [row[column] for column in ("kernel", "provider", "mode", "gpu", "value")]
            print(what, *cells, f"{score.measured:.4g} {score.error:+.0%}")
        groups[what, row["provider"], row["kernel"]].append(score)
        if row["kernel"] != "fused_moe":
            groups[what, row["provider"], "all but experts"].append(score)
    print(TITLES)
    for group, scores in sorted(groups.items()):
        print(summary(", ".join(group), scores))


if __name__ == "__main__":
    main()
