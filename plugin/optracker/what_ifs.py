"""Every what-if, declared once.

The keywords of `predict`, `plan` and the callback, the settings, the Hydra group, the flags and
the MLflow params all derive from `WhatIfs`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from optracker import parsing
from optracker.declarations import declarations, declared
from optracker.errors import OpTrackerError

_count = partial(parsing.whole_number, most=2**20)
_tokens = partial(parsing.whole_number, most=2**24)
_wait_ms = partial(
    parsing.number, expected="a number from 0 to 1e9", allowed=lambda ms: 0 <= ms <= 1e9
)
_STRATEGIES = ("ddp", "zero1", "zero2", "fsdp", "hsdp")
_LIGHTNING_STRATEGIES = {
    **{
        f"ddp{start}{unused}": "ddp"
        for start in ("", "_spawn", "_fork", "_notebook")
        for unused in ("", "_find_unused_parameters_true", "_find_unused_parameters_false")
    },
    "auto": "ddp",
    "deepspeed": "zero2",
    "deepspeed_stage_1": "zero1",
    "deepspeed_stage_2": "zero2",
    "deepspeed_stage_3": "fsdp",
    "zero3": "fsdp",
}
# These names also set `offload`. Lightning's third stage offloads the weights too.
_WITH_OFFLOAD = {
    "deepspeed_stage_1_offload": ("zero1", "optimizer"),
    "deepspeed_stage_2_offload": ("zero2", "optimizer"),
    "deepspeed_stage_3_offload": ("fsdp", "weights"),
    "fsdp_cpu_offload": ("fsdp", "weights"),
}


MODEL_PARALLEL = ("tensor_parallel", "context_parallel", "pipeline_parallel")
"""The what-ifs that divide `gpus` into data-parallel ranks."""


def gpus_per_rank(what_ifs: Mapping[str, Any]) -> int:
    """The GPUs that work on one batch together."""
    return math.prod(int(what_ifs.get(name) or 1) for name in MODEL_PARALLEL)


def _strategy(value: Any) -> str:
    if (name := str(value).lower()) in _WITH_OFFLOAD:
        return name  # `WhatIfs` takes it apart
    if "nvme" in name:
        raise OpTrackerError("offload to NVMe is not modelled. Name the strategy without _nvme.")
    return parsing.choice(value, _STRATEGIES, _LIGHTNING_STRATEGIES)


def _what_if(purpose: str, parse: Callable[[Any], Any], *choices: Any) -> Any:
    return declared(purpose, parse, choices=choices, group="what-ifs")


def _one_of(purpose: str, *choices: Any, aliases: Mapping[str, Any] | None = None) -> Any:
    parse = partial(parsing.choice, choices=choices, aliases=aliases or {})
    return _what_if(purpose, parse, *choices)


@dataclass(frozen=True, kw_only=True)
class WhatIfs:
    """What a prediction changes about the traced step. None means as recorded."""

    precision: str | None = _what_if(
        "The precision, by Lightning's name", parsing.precision, *parsing.PRECISIONS
    )
    tf32: bool | None = _what_if("TF32 for fp32 products", parsing.flag, False, True)
    channels_last: bool | None = _what_if(
        "Whether the model's convolutions are channels-last", parsing.flag, False, True
    )
    attention: str | None = _one_of(
        "The backend of scaled_dot_product_attention", "flash", "efficient", "cudnn", "math"
    )
    torch_version: str | None = _what_if("The version of torch, such as 2.4", parsing.torch_version)
    batch_size: int | None = _what_if("Samples in one batch on one data-parallel rank", _count)
    sequence_length: int | None = _what_if("Tokens in a sample", _tokens)
    accumulation: int | None = _what_if("Batches in a step", _count)
    checkpointing: str | None = _one_of(
        "What backward computes again",
        *("none", "full", "selective"),
        aliases={"true": "full", "false": "none"},
    )
    compile: bool | str | None = _one_of(
        "Whether the model is compiled; blocks is each by itself; reduce-overhead adds CUDA graphs",
        *(False, True, "blocks", "reduce-overhead"),
        aliases={**parsing.FLAGS, "default": True},
    )
    fused_kernels: bool | str | None = _one_of(
        "Liger's kernels; loss is only the output layer and cross-entropy, in chunks",
        *(False, "loss", True),
        aliases=parsing.FLAGS,
    )
    optimizer: str | None = _one_of(
        "How the optimizer updates the weights; 8bit and the paged ones are bitsandbytes'",
        *("loop", "foreach", "fused", "8bit", "paged", "paged_8bit"),
    )
    quantize: str | None = _one_of("The format of the frozen linear weights", "nf4", "int8")
    fp8: str | None = _one_of("The scaling of fp8 linear layers", "tensorwise", "rowwise", "mxfp8")
    gpus: int | None = _what_if("GPUs over all nodes", _count)
    nodes: int | None = _what_if("The nodes that hold the GPUs", _count)
    strategy: str | None = _what_if("How the ranks share the model", _strategy, *_STRATEGIES)
    offload: str | None = _one_of(
        "What lives in the host's memory; weights includes the optimizer",
        *("none", "optimizer", "weights"),
        aliases={"false": "none"},
    )
    tensor_parallel: int | None = _what_if("GPUs that share each layer", _count)
    sequence_parallel: bool | None = _what_if(
        "Whether tensor parallelism also splits the norms and the loss", parsing.flag, False, True
    )
    context_parallel: int | None = _what_if("GPUs that share a sequence", _count)
    expert_parallel: int | None = _what_if("Data-parallel ranks that share the experts", _count)
    pipeline_parallel: int | None = _what_if("Stages of a pipeline", _count)
    data_wait_ms: float | None = _what_if(
        "The wait for data in a step; 0 is a GPU that is always fed", _wait_ms
    )

    def __post_init__(self) -> None:
        for name, declaration in WHAT_IFS.items():
            if (value := getattr(self, name)) is not None:
                try:
                    object.__setattr__(self, name, declaration.parse(value))
                except OpTrackerError as error:
                    raise OpTrackerError(f'Setting "{name}": {error}') from None
        if self.strategy in _WITH_OFFLOAD:
            strategy, offload = _WITH_OFFLOAD[self.strategy]
            if self.offload == "none":
                raise OpTrackerError(f"strategy={self.strategy} contradicts offload=none.")
            object.__setattr__(self, "strategy", strategy)
            object.__setattr__(self, "offload", self.offload or offload)

    @property
    def what_ifs(self) -> dict[str, Any]:
        """The what-ifs that were set, as keywords for `predict`."""
        return {name: value for name in WHAT_IFS if (value := getattr(self, name)) is not None}


WHAT_IFS = declarations(WhatIfs)
