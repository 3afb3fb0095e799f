"""Sending tensors to the GPU. Torch's Python bindings would start CUDA, so they get `cpu:0`."""

from functools import cache
from typing import Any

import torch
from torch.nn.parameter import UninitializedTensorMixin, is_lazy  # type: ignore[attr-defined]
from torch.utils import _device

from optracker.capture.fake.memory import GPU, HOST, is_on_gpu, names_gpu
from optracker.capture.fake.tensor import CUDA, DryTensor
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.sites import Call
from optracker.dryrun.state import DryState

_KINDS = ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Bool", "Byte")
_TENSOR_TYPES = [f"{kind}Tensor" for kind in _KINDS]
_FROM_DATA = ("tensor", "as_tensor", "asarray")
_NEW_TENSORS = ("new_empty", "new_full", "new_ones", "new_zeros")


def _placed(value: Any) -> Any:
    """`value`, or the pretended GPU if it names one."""
    return GPU if names_gpu(value) else value


def _moved(original: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _placed(kwargs["device"])
    return original(subject, *map(_placed, args[:1]), *args[1:], **kwargs)


def _with_numbered_device(original: Any, *args: Any, **kwargs: Any) -> Any:
    if type(kwargs.get("device")) is int:
        kwargs["device"] = GPU
    return original(*args, **kwargs)


def _numbered_device(original: Any, *args: Any, **kwargs: Any) -> Any:
    is_number = len(args) == 1 and type(args[0]) is int
    return original("cuda", *args) if is_number else original(*args, **kwargs)


def _default_device() -> torch.device | None:
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def _from_data(original: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    """Make a tensor from data as CUDA does: on the host, then copied to the GPU with a sync."""
    given = args[0] if args else None
    if device is None:
        device = GPU if torch.is_tensor(given) and is_on_gpu(given) else _default_device()
    if not names_gpu(device):
        return original(*args, device=device, **kwargs)
    requires_grad = kwargs.pop("requires_grad", False)
    is_there = bool(args) and torch.is_tensor(args[-1])
    tensor = original(*args, device=args[-1].device if is_there else HOST, **kwargs).to(GPU)
    return tensor.requires_grad_() if requires_grad else tensor


@shim("torch")
def _devices(_torch: Any, patches: Patches, dry: DryState) -> None:
    _device._device_constructors()  # it keeps what it finds, which must be the originals
    if not torch.cuda.is_available():  # a factory's call then reaches the mode, which places it
        patches.answer(torch.cuda, "_lazy_init")
    patches.wrap(torch, *_FROM_DATA)(_from_data)
    patches.wrap(torch.Tensor, "new_tensor")(_from_data)
    if torch._C._get_accelerator().type == "cpu":  # this build cannot take a number for a device
        factories = {each.__name__ for each in _device._device_constructors()} - set(_FROM_DATA)
        likes = (name for name in vars(torch) if name.endswith("_like"))
        patches.wrap(torch, *factories & vars(torch).keys(), *likes)(_with_numbered_device)
        patches.wrap(torch.Tensor, *_NEW_TENSORS)(_with_numbered_device)
        if dry.owns_process:  # else the annotations of what it imports would keep our class
            patches.wrap(torch, "device")(_numbered_device)
    patches.wrap(torch.Tensor, "to")(_moved)
    patches.wrap(torch.nn.Module, "to")(_moved)
    patches.wrap(_device.DeviceContext, "__init__")(_moved)
    patches.wrap(torch, "get_default_device")(lambda get: CUDA if names_gpu(get()) else get())
    patches.wrap(torch.Tensor, "pin_memory")(lambda _, tensor, *__, **___: tensor)
    patches.answer(torch.Tensor, "record_stream")
    patches.wrap(torch, "Generator")(lambda original, device="cpu": original())

    for owner in (torch, torch.Tensor):  # only its CUDA kernel counts integers
        patches.wrap(owner, "histc")(
            lambda original, input, *a, **k: original(input.float(), *a, **k).to(input.dtype)
        )

    @patches.wrap(torch.Tensor, "cuda")
    def _(_: Any, tensor: Any, device: Any = None, non_blocking: bool = False, **kw: Any) -> Any:
        return tensor.to(GPU, non_blocking=non_blocking, **kw)

    allowed = [*UninitializedTensorMixin._allowed_methods, torch.Tensor.to, torch.Tensor.cuda]
    patches.set(UninitializedTensorMixin, "_allowed_methods", allowed)  # of a lazy parameter

    @patches.wrap(torch.nn.Module, "_apply")
    def _(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        original(module, *args, **kwargs)
        dry.is_set_up |= any(map(is_on_gpu, module.parameters(recurse=False)))
        return module


@shim("torch")
def _tensor_types(_torch: Any, patches: Patches, dry: DryState) -> None:
    """Older code names a dtype and a device in one, as in `torch.cuda.FloatTensor`."""
    patches.wrap(torch.cuda, *_TENSOR_TYPES)(lambda kind, *a, **k: _on_host(kind)(*a, **k).to(GPU))
    for name in _TENSOR_TYPES:
        getattr(torch.cuda, name).__name__ = f"torch.cuda.{name}"

    @patches.wrap(torch, "set_default_tensor_type")
    def _(original: Any, kind: Any) -> None:
        original(_on_host(kind))
        torch.set_default_device(GPU if "cuda" in _name(kind) else None)

    @patches.wrap(torch.Tensor, "type")
    def _(original: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            return original(tensor).replace(".", ".cuda." if is_on_gpu(tensor) else ".")
        if isinstance(dtype, torch.dtype):
            return original(tensor, dtype, *args, **kwargs)
        device = GPU if "cuda" in _name(dtype) else HOST
        return original(tensor.to(device), _on_host(dtype), *args, **kwargs)


def _name(kind: Any) -> str:
    return str(getattr(kind, "__name__", kind))


def _on_host(kind: Any) -> Any:
    name = _name(kind).rpartition(".")[2]
    return getattr(torch, name) if name in _TENSOR_TYPES else kind


@shim("torch")
def _subclasses(_torch: Any, patches: Patches, dry: DryState) -> None:
    """A tensor of a library's class, such as torchvision's boxes, must stay one of ours too."""
    patches.callback(_dry_kind.cache_clear)

    @patches.wrap(torch.Tensor, "as_subclass")
    def _(original: Any, tensor: Any, cls: type) -> Any:
        if not isinstance(tensor, DryTensor):
            return original(tensor, cls)
        with torch._C.DisableTorchFunctionSubclass():
            alias = torch.ops.aten.alias(tensor)
        alias.__class__ = _dry_kind(cls)
        return alias


@cache
def _dry_kind(kind: type) -> type:
    if kind is torch.Tensor or issubclass(kind, DryTensor):
        return DryTensor if kind is torch.Tensor else kind
    function = vars(next(k for k in kind.__mro__ if "__torch_function__" in vars(k)))
    return type(
        kind.__name__, (kind, DryTensor), {"__torch_function__": function["__torch_function__"]}
    )


@shim("torch")
def _optimizers(_torch: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(torch.optim.Optimizer, "__init__")
    def _(original: Any, self: Any, params: Any, defaults: dict[str, Any]) -> None:
        dry.optimizers.add(self)
        dry.is_set_up = True
        dry.note_call("optimizer", Call.making(self))
        original(self, params, defaults | dict.fromkeys({"capturable"} & set(defaults), False))

    @patches.wrap(torch.optim.Optimizer, "add_param_group")
    def _(original: Any, self: Any, group: dict[str, Any]) -> None:
        """Trained weights are unknown, however few they are."""
        original(self, group)
        weights = self.param_groups[-1]["params"]
        dry.mode.storages.forget(w for w in weights if not (is_lazy(w) or w.is_meta))
