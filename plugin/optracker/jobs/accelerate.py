"""The reader of accelerate. The Hugging Face Trainer's FSDP options have its names too."""

import os
from collections.abc import Mapping
from typing import Any

from optracker.jobs.deepspeed import from_deepspeed
from optracker.jobs.fsdp import from_fsdp1
from optracker.jobs.spec import JobSpec

_PRECISIONS = {"bf16": "bf16-mixed", "fp16": "16-mixed", "fp8": "bf16-mixed"}
_WITH_GRAPHS = ("reduce-overhead", "max-autotune")


def from_accelerator(arguments: Mapping[str, Any]) -> JobSpec:
    """`arguments` are keywords of `Accelerator`."""
    mixed = str(arguments.get("mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION"))
    what_ifs: dict[str, Any] = {"fp8": "tensorwise"} if mixed == "fp8" else {}
    dynamo = arguments.get("dynamo_plugin")
    backend = getattr(dynamo, "backend", arguments.get("dynamo_backend"))
    if str(getattr(backend, "value", backend)).lower() not in ("none", "no"):
        what_ifs["compile"] = compile_mode(getattr(dynamo, "mode", None))
    spec = JobSpec(precision=_PRECISIONS.get(mixed), what_ifs=what_ifs)
    if (deepspeed := arguments.get("deepspeed_plugin")) is not None:
        spec |= from_deepspeed(deepspeed.deepspeed_config)
    if (fsdp := arguments.get("fsdp_plugin")) is not None:
        spec |= from_fsdp_plugin(vars(fsdp))
    if getattr(arguments.get("parallelism_config"), "total_size", 1) > 1:
        spec |= JobSpec(unmodelled=("parallelism_config",))
    return spec


def from_fsdp_plugin(options: Mapping[str, Any]) -> JobSpec:
    """`options` are the fields of `FullyShardedDataParallelPlugin`, for either version of FSDP."""
    chosen = options.get("sharding_strategy") or options.get("reshard_after_forward")
    name = str(getattr(chosen, "name", chosen)).upper()
    name = {"FALSE": "SHARD_GRAD_OP", "TRUE": "FULL_SHARD", "NONE": "FULL_SHARD"}.get(name, name)
    spec = from_fsdp1(
        {
            "sharding_strategy": name,
            "cpu_offload": options.get("cpu_offload"),
            "mixed_precision": options.get("mixed_precision_policy"),
        }
    )
    if str(options.get("activation_checkpointing")).lower() == "true":
        spec |= JobSpec(what_ifs={"checkpointing": "full"})
    return spec


def compile_mode(mode: str | None) -> bool | str:
    """The `compile` what-if for one of the modes of `torch.compile`."""
    return "reduce-overhead" if mode in _WITH_GRAPHS else True
