"""Reading the options of FSDP and DeepSpeed, which every framework passes on in the same form."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from optracker.capture.inspection import dtype_name
from optracker.dryrun.intent import Intent
from optracker.errors import OpTrackerError

OFFLOAD = "offload to the CPU"

_FSDP_STRATEGIES = {
    "FULL_SHARD": "fsdp",
    "SHARD_GRAD_OP": "zero2",
    "NO_SHARD": "ddp",
    "HYBRID_SHARD": "hsdp",
}
_ZERO_STAGES = ("ddp", "zero1", "zero2", "fsdp")


def read_fsdp(intent: Intent, model: Module, options: Mapping[str, Any]) -> None:
    """`options` are keywords of FullyShardedDataParallel."""
    name = getattr(options.get("sharding_strategy"), "name", "FULL_SHARD")
    intent.facts["strategy"] = _FSDP_STRATEGIES.get(name, "hsdp")
    intent.unmodelled += [] if name in _FSDP_STRATEGIES else [f"sharding_strategy={name}"]
    policy = options.get("auto_wrap_policy")
    intent.choose("sharded_modules", selected(model, policy))
    if any(kind.__name__ == "CheckpointWrapper" for kind in getattr(policy, "_module_classes", ())):
        intent.choose("sharded_modules", intent.chosen.get("checkpointed_modules", ()))
    read_dtypes(intent, options.get("mixed_precision"))
    if getattr(options.get("cpu_offload"), "offload_params", False):
        intent.unmodelled.append(OFFLOAD)


def read_dtypes(intent: Intent, policy: Any) -> None:
    for fact, option in (("gather_dtype", "param_dtype"), ("reduce_dtype", "reduce_dtype")):
        if (dtype := getattr(policy, option, None)) is not None:
            intent.facts[fact] = dtype_name(dtype)


def read_deepspeed(intent: Intent, config: Any) -> None:
    """`config` is DeepSpeed's own, or the path of its file."""
    if not isinstance(config, Mapping):
        try:
            config = json.loads(Path(config).read_bytes())
        except (OSError, ValueError) as error:
            raise OpTrackerError(f"DeepSpeed's config {config} cannot be read: {error}") from None
    zero = config.get("zero_optimization") or {}
    intent.facts["strategy"] = _ZERO_STAGES[int(zero.get("stage", 0))]
    for key in ("offload_optimizer", "offload_param"):
        if zero.get(key) and zero[key].get("device", "none") != "none":
            intent.unmodelled.append(OFFLOAD)


def selected(model: Module, policy: Any) -> list[Module]:
    """The modules below `model` that one of FSDP's wrapping policies chooses."""
    from torch.distributed.fsdp import wrap

    chosen: list[Module] = []

    def choose(module: Module, **_: Any) -> Module:
        chosen.append(module)
        return module

    if isinstance(policy, wrap._Policy):
        chosen += policy._run_policy(model, set(), {})
    elif policy is not None:
        wrap._recursive_wrap(model, policy, choose, set(), set(), only_wrap_children=True)
    return [module for module in chosen if module is not model]


def materialize(model: Module) -> Module:
    """Give the weights on the meta device a place, as sharding them does. Tied ones stay tied."""
    placed: dict[int, Any] = {}
    for module in model.modules():
        for name, tensor in [*module.named_parameters("", False), *module.named_buffers("", False)]:
            if tensor.is_meta:
                blank = torch.empty_like(tensor, device="cpu")
                if isinstance(tensor, torch.nn.Parameter):
                    blank = torch.nn.Parameter(blank, tensor.requires_grad)
                setattr(module, name, placed.setdefault(id(tensor), (blank, tensor))[0])
    return model
