"""torch.cuda, as on a machine with the GPU. Whatever is sent there stays where it is."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin, is_lazy  # type: ignore[attr-defined]
from torch.utils._device import DeviceContext, _device_constructors

from optracker.capture.fake.tensor import contiguous, hollow
from optracker.devices.builtin import traits_of
from optracker.dryrun.callers import asked_by_script, asked_for_script
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState

_HOUSEKEEPING = """
    set_device set_device_index empty_cache reset_peak_memory_stats reset_max_memory_allocated
    reset_accumulated_memory_stats set_per_process_memory_fraction ipc_collect set_stream
"""
_TENSOR_TYPES = [f"{k}Tensor" for k in ("Float", "Half", "BFloat16", "Long", "Int", "Bool", "Byte")]
_GAUGES = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved utilization"


def on_cpu(value: Any) -> Any:
    """`value`, or the CPU if it names a GPU."""
    is_gpu = type(value) is int or (
        isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps"))
    )
    return torch.device("cpu") if is_gpu else value


def _with_cpu(original: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = on_cpu(kwargs["device"])
    return original(*args, **kwargs)


def _moved(original: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_cpu(original, subject, *map(on_cpu, args[:1]), *args[1:], **kwargs)


@shim("torch")
def _tensors(_torch: Any, patches: Patches, dry: DryState) -> None:
    _device_constructors()  # it keeps what it finds, which must be the originals
    if not torch.cuda.is_available():  # a factory's call then reaches the mode, which moves it
        patches.answer(torch.cuda, "_lazy_init")
    patches.wrap(torch, "tensor", "as_tensor", "asarray")(_with_cpu)
    patches.wrap(torch.Tensor, "new_tensor")(_with_cpu)
    patches.wrap(torch.Tensor, "to")(_moved)
    patches.wrap(torch.nn.Module, "to")(_moved)
    patches.wrap(DeviceContext, "__init__")(_moved)
    patches.wrap(torch.Tensor, "cuda")(lambda _, tensor, *__, **___: tensor.to("cpu"))
    patches.wrap(torch.Tensor, "pin_memory")(lambda _, tensor, *__, **___: tensor)
    patches.answer(torch.Tensor, "record_stream")
    allowed = [*UninitializedTensorMixin._allowed_methods, torch.Tensor.to, torch.Tensor.cuda]
    patches.set(UninitializedTensorMixin, "_allowed_methods", allowed)  # of a lazy parameter
    patches.compute(torch.Tensor, "is_cuda", lambda _: asked_by_script())
    patches.wrap(torch, "Generator")(lambda original, device="cpu": original(on_cpu(device)))
    patches.wrap(torch.cuda, *_TENSOR_TYPES)(lambda kind, *a, **k: _cpu_type(kind)(*a, **k))
    patches.wrap(torch, "set_default_tensor_type")(lambda original, t: original(_cpu_type(t)))
    for name in _TENSOR_TYPES:
        getattr(torch.cuda, name).__name__ = f"torch.cuda.{name}"  # `Tensor.type` goes by this

    @patches.wrap(torch.Tensor, "type")
    def _(original: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(tensor, _cpu_type(dtype), *args, **kwargs)


def _cpu_type(kind: Any) -> Any:
    """`kind`, or the CPU's type in place of one like `torch.cuda.FloatTensor`."""
    name = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
    return getattr(torch, name) if name in _TENSOR_TYPES else kind


@shim("torch")
def _mixed_precision(_torch: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(torch.autocast, "__init__")
    def _(original: Any, self: Any, device_type: str, dtype: Any = None, *a: Any, **k: Any) -> None:
        if device_type.startswith("cuda"):
            device_type, dtype = "cpu", dtype or torch.float16
        original(self, device_type, dtype, *a, **k)

    # Its kernels are a GPU's own, which `predict` adds to 16-mixed.
    patches.wrap(torch.amp.GradScaler, "__init__")(
        lambda original, self, *_, **__: original(self, "cpu", enabled=False)
    )

    @patches.wrap(torch.optim.Optimizer, "__init__")
    def _(original: Any, self: Any, params: Any, defaults: dict[str, Any]) -> None:
        dry.optimizers, dry.is_set_up = dry.optimizers + 1, True
        original(self, params, defaults | dict.fromkeys({"capturable"} & set(defaults), False))

    @patches.wrap(torch.optim.Optimizer, "add_param_group")
    def _(original: Any, self: Any, group: dict[str, Any]) -> None:
        """Trained weights are unknown, however few they are."""
        original(self, group)
        weights = self.param_groups[-1]["params"]
        dry.mode.storages.forget(w for w in weights if not (is_lazy(w) or w.is_meta))


@shim("torch")
def _attention_backends(_torch: Any, patches: Patches, dry: DryState) -> None:
    """A step may force a backend that only GPUs have. A CPU then needs one to fall back on."""
    if not torch._C._get_math_sdp_enabled():
        patches.callback(torch._C._set_sdp_use_math, False)
        torch._C._set_sdp_use_math(True)
    patches.answer(torch._C, "_set_sdp_use_math")


@shim("torch")
def _machine(_torch: Any, patches: Patches, dry: DryState) -> None:
    gpu = dry.settings.main_device()
    memory_bytes = int(gpu.memory_gib * 2**30)
    major, minor = traits_of(gpu).capabilities[0]
    properties = SimpleNamespace(
        name=gpu.name,
        major=major,
        minor=minor,
        total_memory=memory_bytes,
        multi_processor_count=gpu.sm_count,
    )
    for_scripts = {
        "is_available": True,
        "is_initialized": True,
        "device_count": dry.visible_gpus,
        "current_accelerator": torch.device("cuda"),
    }
    for_all = {
        "current_device current_device_index " + _GAUGES: 0,
        "get_device_name": gpu.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "is_bf16_supported": "bfloat16" in gpu.peak_tflops,
        "mem_get_info": (memory_bytes, memory_bytes),
        "memory_summary": "",
        "current_stream default_stream": _Queue(),
        "stream": nullcontext(),
        _HOUSEKEEPING: None,
    }
    for module in (torch.cuda, torch.accelerator):
        for name, answer in for_scripts.items():
            _tell_scripts(patches, module, name, answer)
        for names, answer in for_all.items():
            patches.answer(module, names, answer)
        patches.wrap(module, "synchronize")(lambda *_, **__: _wait())
    _tell_scripts(patches, torch.backends.mps, "is_available", False)
    patches.answer(torch.cuda.nvtx, "range_push range_pop mark")
    patches.wrap(torch.cuda, "Event", "Stream", "device")(_Queue)


def _tell_scripts(patches: Patches, module: Any, name: str, answer: Any) -> None:
    truth = cache(lambda original, *args, **kwargs: original(*args, **kwargs))  # it is slow
    patches.wrap(module, name)(lambda *a, **k: answer if asked_for_script() else truth(*a, **k))


def _wait() -> None:
    """A trace shows a wait for the device as the reading of a number."""
    hollow(contiguous((), torch.float32)).item()


class _Queue:
    """Stands in for an event, a stream and a device's context."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    record = wait = wait_stream = wait_event = __enter__ = __exit__ = __init__

    def synchronize(self) -> None:
        _wait()

    def elapsed_time(self, _end: Any) -> float:
        return 1.0
