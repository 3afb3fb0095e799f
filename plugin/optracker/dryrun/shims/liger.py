"""Liger: it patches nothing, and the difference becomes a what-if. It need not be installed."""

from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from optracker.capture.live.lines import frames
from optracker.dryrun.patches import Patches, named_arguments
from optracker.dryrun.shims.gpu.packages import STAND_INS, Package
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.jobs import liger

_APPLY = "apply_liger_kernel_to_"
_LOSS = "LigerFusedLinearCrossEntropyLoss"
_BY_TYPE, _BY_MODEL = "_apply_liger_kernel", "_apply_liger_kernel_to_instance"


@shim("transformers.trainer", "transformers.integrations.liger")
def _trainer(module: Any, patches: Patches, dry: DryState) -> None:
    patches.answer(module, "is_liger_kernel_available", True)


@shim("transformers.loss.loss_utils")
def _loss_of_model(module: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(module, "fixed_cross_entropy")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        selves = (f.f_locals.get("self") for f in frames() if f.f_code.co_name == "forward")
        dry.model_takes_loss |= getattr(next(selves, None), "training", False)
        return original(*args, **kwargs)


@shim("liger_kernel.transformers.monkey_patch")
def _patching(module: Any, patches: Patches, dry: DryState) -> None:
    known = getattr(module, "MODEL_TYPE_TO_APPLY_LIGER_FN", ())

    def ask(model_type: str, switches: dict[str, Any]) -> None:
        """Liger passes on only the keywords that it knows."""
        if model_type in known or (not known and liger.supports(model_type)):
            dry.liger = {name: on for name, on in switches.items() if liger.SWITCHES.reads(name)}
        elif known:
            dry.notes.append(f"Liger has no kernels for {model_type}, and leaves it as it is.")
        else:
            dry.cannot_model(f"the kernels of a Liger that knows {model_type}, as 0.8 does not")

    patches.wrap(module, _BY_TYPE, aliases=True)(lambda _, model_type, **on: ask(model_type, on))
    patches.wrap(module, _BY_MODEL, aliases=True)(
        lambda _, model, **switches: ask(model.config.model_type, switches)
    )

    @patches.wrap(module, *[name for name in vars(module) if name.startswith(_APPLY)], aliases=True)
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, *args, **kwargs)
        dry.liger = given.pop("kwargs", {}) | given
        dry.liger.pop("model", None)


@shim("liger_kernel.transformers.fused_linear_cross_entropy")
def _fused_loss(module: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(getattr(module, _LOSS), "forward")
    def _(
        _: Any, self: Any, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Any = None
    ) -> Any:
        dry.ask(fused_kernels="loss")
        logits = functional.linear(_input, lin_weight, bias)
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        loss = functional.cross_entropy(
            logits, target, ignore_index=self.ignore_index, reduction=self.reduction
        )
        extras = [
            k.removeprefix("return_") for k, on in vars(self).items() if "return_" in k and on
        ]
        return (
            SimpleNamespace(loss=loss, **dict.fromkeys(extras, loss.detach())) if extras else loss
        )


def _fused_loss_class() -> type:
    def keep(self: Any, ce_weight: Any = None, ignore_index: int = -100, **options: Any) -> None:
        torch.nn.Module.__init__(self)
        vars(self).update({"softcap": None, "reduction": "mean"}, **options)
        self.ignore_index = ignore_index

    return type(_LOSS, (torch.nn.Module,), {"__init__": keep})


@cache
def _auto_class() -> type:
    from transformers import AutoModelForCausalLM

    def made(how: str, *args: Any, **kwargs: Any) -> Any:
        switches = {name: kwargs.pop(name) for name in list(kwargs) if liger.SWITCHES.reads(name)}
        model = getattr(AutoModelForCausalLM, how)(*args, **kwargs)
        getattr(import_module("liger_kernel.transformers"), _BY_MODEL)(model, **switches)
        return model

    makers = {
        how: staticmethod(lambda *args, how=how, **kwargs: made(how, *args, **kwargs))
        for how in ("from_pretrained", "from_config")
    }
    return type("AutoLigerKernelForCausalLM", (), makers)


def _look_up(name: str) -> Any:
    if name == "AutoLigerKernelForCausalLM":
        return _auto_class()
    if name == _LOSS or name.startswith((_APPLY, _BY_TYPE)):
        part = "fused_linear_cross_entropy" if name == _LOSS else "monkey_patch"
        return getattr(import_module(f"liger_kernel.transformers.{part}"), name)
    if name.lower().startswith("liger"):
        raise ImportError(f"A dry run has no stand-in for {name}. Install liger-kernel.")
    raise AttributeError(name)


def _fill(module: ModuleType) -> None:
    """The shims above give these names their meaning."""
    part = module.__name__.removeprefix("liger_kernel")
    if part == ".transformers.monkey_patch":
        for name in (_BY_TYPE, _BY_MODEL, *(_APPLY + each for each in liger.FAMILIES.split())):
            setattr(module, name, lambda **kwargs: None)
    elif part == ".transformers.fused_linear_cross_entropy":
        setattr(module, _LOSS, _fused_loss_class())
    elif part in ("", ".transformers", ".transformers.auto_model"):
        vars(module)["__getattr__"] = _look_up
    else:
        raise ModuleNotFoundError(f"No module named {module.__name__!r}", name=module.__name__)


STAND_INS["liger_kernel"] = Package("0.8.0", _fill)
