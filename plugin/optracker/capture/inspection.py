"""Read the facts of a run from torch's switches, the model and the optimizers."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch

from optracker.trace import Optimizer, Parameter, Step

_MIXED = {"float16": "16-mixed", "bfloat16": "bf16-mixed"}
_TRUE = {"float16": "16-true", "bfloat16": "bf16-true", "float32": "32-true", "float64": "64-true"}


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def attention_backends() -> tuple[str, ...]:
    cuda = torch.backends.cuda
    switches = {
        "flash": cuda.flash_sdp_enabled(),
        "efficient": cuda.mem_efficient_sdp_enabled(),
        "cudnn": cuda.cudnn_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
    }
    return tuple(name for name, is_on in switches.items() if is_on)


def software_facts() -> dict[str, Any]:
    cudnn = torch.backends.cudnn
    facts = {
        "torch_version": str(torch.__version__),
        "matmul_tf32": _allows_tf32(torch.backends.cuda.matmul),
        "cudnn_tf32": _allows_tf32(getattr(cudnn, "conv", cudnn)),
        "cudnn_benchmark": bool(cudnn.benchmark),
    }
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        facts["world_size"] = torch.distributed.get_world_size()
    return facts


def _allows_tf32(backend: Any) -> bool:
    # Once the newer switch has been set, reading the older one raises.
    if hasattr(torch.backends, "fp32_precision"):
        return bool(backend.fp32_precision == "tf32")
    return bool(backend.allow_tf32)


def hardware_facts(device_types: Iterable[str]) -> dict[str, Any]:
    """What ran a step whose tensors were on these kinds of device."""
    accelerators = set(device_types) - {"cpu", "meta"}
    if "cuda" in accelerators:
        hardware = "rocm" if torch.version.hip else "cuda"
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        properties = {  # by the profiler's keys
            "numSms": gpu.multi_processor_count,
            "totalGlobalMem": gpu.total_memory,
            "computeMajor": gpu.major,
            "computeMinor": gpu.minor,
        }
        return {"hardware": hardware, "gpu": gpu.name, "gpu_properties": properties}
    if accelerators:
        return {"hardware": "other", "accelerator": min(accelerators)}
    return {"hardware": "cpu"}


def accelerator_of(model: torch.nn.Module | None) -> torch.device | None:
    """The device that holds the model, or else the GPU on which this process has most memory."""
    for weight in () if model is None else model.parameters():
        if weight.device.type not in ("cpu", "meta"):
            return weight.device
    if not torch.cuda.is_initialized():
        return None
    gpus = [torch.cuda.current_device(), *range(torch.cuda.device_count())]
    return torch.device("cuda", max(gpus, key=torch.cuda.memory_reserved))


def current_gpu(device: torch.device | None) -> AbstractContextManager[Any]:
    """Makes `device` the current one, if it is a GPU: `.to("cuda:1")` does not."""
    is_gpu = device is not None and device.type == "cuda"
    return torch.cuda.device(device) if is_gpu else nullcontext()


def model_facts(model: torch.nn.Module | None) -> dict[str, Any]:
    if model is None:
        return {}
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return {**model_facts(model.module), "strategy": "ddp"}
    return {"model": type(getattr(model, "_orig_mod", model)).__name__}


def precision_of(steps: Sequence[Step], parameters: Sequence[Parameter]) -> str | None:
    """Lightning's name for what the steps did."""
    for op in steps[-1].operations:
        if op.autocast in _MIXED:
            return _MIXED[op.autocast]
    floating = [parameter for parameter in parameters if parameter.dtype in _TRUE]
    if not floating:
        return None
    return _TRUE[max(floating, key=lambda parameter: torch.Size(parameter.shape).numel()).dtype]


def describe_optimizer(optimizer: torch.optim.Optimizer) -> Optimizer:
    group = optimizer.param_groups[0] if optimizer.param_groups else {}
    foreach, fused = (
        None if group.get(flag) is None else bool(group[flag]) for flag in ("foreach", "fused")
    )
    kind = type(optimizer)
    return Optimizer(f"{kind.__module__}.{kind.__qualname__}", foreach, fused)
