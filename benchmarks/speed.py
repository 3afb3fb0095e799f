"""The CPU time of predicting and planning: the figures of docs/how-it-works.md.

    python benchmarks/speed.py [--cache FOLDER] [--against COMMIT]

Each figure is the best of three fresh processes, since a busy machine only ever adds time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from optracker import load_trace, predict
from optracker.devices import catalogue

_ROOT = Path(__file__).parents[1]
_REPEATS = 3
_LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_hidden_layers": 80,
}
_SHARDED: dict[str, Any] = {"gpus": 64, "nodes": 8, "strategy": "fsdp"}
_RECIPES: list[dict[str, Any]] = [
    {},
    {"checkpointing": "full"},
    {"checkpointing": "selective", "batch_size": 2},
    {"compile": True},
    {"optimizer": "fused", "accumulation": 8},
    {"gpus": 8},
    {"gpus": 8, "strategy": "zero2"},
    _SHARDED,
    _SHARDED | {"strategy": "hsdp", "checkpointing": "full"},
    _SHARDED | {"compile": True, "checkpointing": "full"},
    _SHARDED | {"tensor_parallel": 8},
    _SHARDED | {"tensor_parallel": 8, "compile": True, "fp8": "tensorwise"},
]


def decoder(cache: Path) -> Path:
    """The trace of a full training step of a Llama with 64 layers."""
    path = cache / "speed-64-layers.json.gz"
    if not path.exists():
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM

        from optracker import dry_run
        from recipes import Classifier

        config = LlamaConfig(num_hidden_layers=64, num_key_value_heads=8, use_cache=False)
        dry_run(
            lambda: Classifier(LlamaForCausalLM(config), torch.optim.AdamW),
            lambda: [torch.zeros(1, 4096, dtype=torch.long)] * 2,
        ).save(path)
    return path


def finetune(cache: Path, name: str, sizes: dict[str, int]) -> Path:
    """The trace of examples/finetune.py, with other `sizes` in its model's config."""
    path = cache / f"speed-finetune-{name}.json.gz"
    if not path.exists():
        from optracker.integrations.scripts.dry import DryJob

        config = json.loads((_ROOT / "examples/llama-8b/config.json").read_text())
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | sizes))
            command = [str(_ROOT / "examples/finetune.py"), "--model", folder]
            DryJob.of_script(command, [], None).trace()[0].save(path)
    return path


def predictions_s(part: str, path: str) -> float:
    """The CPU time of one part, without that of loading the trace. It runs in its own process."""
    trace = load_trace(path)
    cases = {
        "first": [("H100", {})],
        "all": [(gpu, {"precision": "16-mixed"}) for gpu in catalogue()],
        "recipes": [("H100", recipe) for recipe in _RECIPES],
    }
    start_s = time.process_time()
    for gpu, what_ifs in cases[part]:
        assert predict(trace, gpu, **{"precision": "bf16-mixed"} | what_ifs).fits is not None
    return time.process_time() - start_s


def _python(*arguments: Any, source: Path = _ROOT) -> str:
    environment = os.environ | {"PYTHONPATH": str(source / "plugin")}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def part_s(part: str, trace: Path, source: Path = _ROOT) -> float:
    return float(_python(__file__, "--part", part, trace, source=source))


def plan_s(trace: Path) -> float:
    """The whole command, with its imports."""
    before = os.times()
    _python("-m", "optracker", "plan", trace, "--device", "all")
    return sum(os.times()[2:4]) - sum(before[2:4])


def compare_with(commit: str, trace: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", commit, "plugin"], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        turns = [
            (part_s("recipes", trace, Path(folder)), part_s("recipes", trace))
            for _ in range(_REPEATS)
        ]
    old_s, new_s = map(min, zip(*turns, strict=True))
    print(f"The recipes at {commit}: {old_s:.2f} s, now {new_s:.2f} s: {old_s / new_s:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cache", type=Path, default=Path(".cache/traces"))
    parser.add_argument("--against", metavar="COMMIT", help="also time the recipes at this commit")
    parser.add_argument("--part", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part:
        print(predictions_s(*args.part))
        return
    trace = decoder(args.cache)
    print(f"64 layers, {len(load_trace(trace).operations):,} operations, time and memory:")
    for part, title in (("first", "One GPU"), ("all", "All GPUs"), ("recipes", "Twelve recipes")):
        print(f"{title}: {min(part_s(part, trace) for _ in range(_REPEATS)):.2f} s")
    if args.against:
        compare_with(args.against, trace)
    for name, sizes in (("8B", {}), ("70B", _LLAMA_70B)):
        trace = finetune(args.cache, name, sizes)
        print(f"plan --device all, {name}: {min(plan_s(trace) for _ in range(_REPEATS)):.1f} s")


if __name__ == "__main__":
    main()
