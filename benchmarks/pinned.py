"""Predictions that a change of the code's structure must leave as they are.

    python benchmarks/pinned.py    # rewrites pinned.json, after a change that is meant to move them

The commit that does so says which figures moved, and why.
"""

import json
from pathlib import Path
from typing import Any

from optracker import load_trace, predict

PINNED = Path(__file__).with_suffix(".json")

_ROOT = Path(__file__).parents[1]
_DRY, _FIXTURES = "benchmarks/timings/traces/{}.json.gz", "tests/fixtures/traces/{}.json.gz"
_BF16: dict[str, Any] = {"precision": "bf16-mixed"}
_ONE_GPU: dict[str, Any] = {"gpus": 1, "nodes": 1, "strategy": "ddp"}

# Each trace's recipes: a GPU, and the what-ifs.
RECIPES: dict[str, list[tuple[str, dict[str, Any]]]] = {
    _DRY.format("llama_130m-16-1024-32-true"): [
        ("H100", {}),
        ("T4", {"precision": "16-mixed", "batch_size": 4}),
        ("A100", {"tf32": True, "attention": "math", "torch_version": "2.1"}),
        ("H100", _BF16 | {"gpus": 8, "accumulation": 4}),
        ("H100", _BF16 | {"gpus": 8, "strategy": "zero1", "optimizer": "fused"}),
        ("L40S", _BF16 | {"gpus": 4, "strategy": "zero2", "checkpointing": "selective"}),
        ("H100", _BF16 | {"gpus": 64, "nodes": 8, "strategy": "fsdp", "checkpointing": "full"}),
        ("B200", _BF16 | {"gpus": 16, "nodes": 2, "strategy": "hsdp", "compile": True}),
        ("H200", _BF16 | {"gpus": 8, "tensor_parallel": 4, "compile": True, "fp8": "rowwise"}),
        ("MI300X", {"precision": "bf16-true", "optimizer": "8bit"}),
    ],
    _DRY.format("llama_8b_4_layers-2-4096-bf16-true-lora_rank=16"): [
        ("L4", {"quantize": "nf4", "checkpointing": "full", "batch_size": 1}),
        ("A100", {"quantize": "int8"}),
        ("H100", {"gpus": 8, "strategy": "fsdp", "accumulation": 2}),
    ],
    _DRY.format("gpt2_odd_vocabulary-8-1024-32-true"): [
        ("A100", _BF16),
        ("H100", _BF16 | {"compile": "reduce-overhead", "fp8": "tensorwise"}),
    ],
    _DRY.format("t5_small-32-512-32-true"): [("V100", {"precision": "16-mixed", "gpus": 4})],
    _DRY.format("mixtral_small-8-1024-bf16-true"): [("H100", {"gpus": 8, "strategy": "fsdp"})],
    _DRY.format("lstm-128-128-32-true"): [
        ("T4", {"batch_size": 32}),
        ("A10G", {"precision": "16-mixed", "optimizer": "loop"}),
    ],
    _DRY.format("torchvision.resnet50-128-224-32-true"): [
        ("V100", {"gpus": 8}),
        ("L4", _BF16 | {"batch_size": 32, "compile": True}),
        ("H100", _BF16 | {"checkpointing": "full"}),
    ],
    _DRY.format("timm.efficientnet_b0-256-224-32-true-channels_last"): [("A100", _BF16)],
    _DRY.format("timm.swin_tiny_patch4_window7_224-128-224-32-true"): [
        ("L40S", _BF16 | {"batch_size": 64})
    ],
    _DRY.format("timm.vit_base_patch16_224-128-224-32-true-stage=predict"): [
        ("T4", {"precision": "16-true", "batch_size": 8}),
        ("H100", _BF16 | {"compile": True}),
    ],
    _FIXTURES.format("sharded"): [
        ("H100", {"gpus": 16, "nodes": 2, "strategy": "fsdp"}),
        ("A100", {"gpus": 8, "strategy": "fsdp", "tensor_parallel": 2, "checkpointing": "none"}),
    ],
    _FIXTURES.format("accumulated"): [
        ("A100", {"gpus": 2}),
        ("H100", _BF16 | {"accumulation": 8, "batch_size": 64}),
    ],
    _FIXTURES.format("checkpointed"): [
        ("L4", {}),
        ("H100", {"checkpointing": "none", "precision": "32-true", "batch_size": 32}),
    ],
    _FIXTURES.format("convolutional"): [("T4", {"batch_size": 256, "precision": "16-mixed"})],
    _FIXTURES.format("varying"): [("A100", {"batch_size": 128, "data_wait_ms": 5})],
    "tests/fixtures/trace-v1.json.gz": [("A100", {}), ("H100", {"anchor": False})],
    "tests/released/0.1.0/run/trace.json.gz": [("L4", {}), ("H100", _BF16 | {"gpus": 8})],
    "tests/released/0.2.0/run/trace.json.gz": [("L4", {}), ("H100", {"batch_size": 4096})],
}
_FIGURES = (
    *("run_time_ms", "low_ms", "high_ms", "device_time_ms", "host_time_ms"),
    *("communication_ms", "peak_memory_bytes"),
)


def figures(path: str) -> dict[str, dict[str, float | None]]:
    """The figures of each recipe of one trace."""
    trace, found = load_trace(_ROOT / path), {}
    for gpu, what_ifs in RECIPES[path]:
        prediction = predict(trace, gpu, **_ONE_GPU | what_ifs)
        name = " ".join([gpu, *(f"{key}={value}" for key, value in what_ifs.items())])
        values = {figure: getattr(prediction, figure) for figure in _FIGURES}
        found[name] = {key: value and float(f"{value:.7g}") for key, value in values.items()}
    return found


if __name__ == "__main__":
    PINNED.write_text(json.dumps({path: figures(path) for path in RECIPES}, indent=1) + "\n")
