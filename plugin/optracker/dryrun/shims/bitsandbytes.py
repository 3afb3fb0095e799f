"""bitsandbytes: its layers and optimizers become torch's own, and the difference a what-if."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, functional

from optracker.dryrun.patches import Patches, named_arguments
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState


class QuantizedLinear(Linear):
    """A quantized layer's stand-in. It computes in its weight's dtype and returns the input's."""

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.weight.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return functional.linear(input.to(dtype), self.weight, bias).to(input.dtype)


def quantize(
    dry: DryState, model: Module, kind: str, dtype: torch.dtype | None, skipped: Collection[str]
) -> None:
    """`dtype` is the one to compute in. `skipped` holds names, or parts of them."""
    dry.ask(quantize=kind)
    for name, module in model.named_modules():
        if isinstance(module, Linear) and not any(f".{part}." in f".{name}." for part in skipped):
            module.weight.requires_grad_(False)
            module.weight.data = module.weight.data.to(dtype or module.weight.dtype)
            if type(module) is Linear:
                module.__class__ = QuantizedLinear


@shim("bitsandbytes")
def _bitsandbytes(bnb: Any, patches: Patches, dry: DryState) -> None:
    def become_linear(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, self, *args, **kwargs)
        kind = "nf4" if isinstance(self, bnb.nn.Linear4bit) else "int8"
        self.__class__ = QuantizedLinear
        self.__init__(given["input_features"], given["output_features"], given["bias"])
        quantize(dry, self, kind, given.get("compute_dtype") or torch.float16, ())

    def become_optimizer(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, self, *args, **kwargs)
        if given.get("is_paged"):
            dry.ask(optimizer="paged_8bit" if given["optim_bits"] == 8 else "paged")
        elif given["optim_bits"] == 8:
            dry.ask(optimizer="8bit")
        # Each of its updates is one kernel, with as many tensors of state as these have.
        if isinstance(self, bnb.optim.optimizer.Optimizer2State):
            self.__class__, options = torch.optim.AdamW, {}
        else:
            self.__class__, options = torch.optim.SGD, {"momentum": 0.9}
        self.__init__(given["params"], given["lr"], fused=True, **options)

    for layer in (bnb.nn.Linear4bit, bnb.nn.Linear8bitLt):
        patches.wrap(layer, "__init__")(become_linear)
    for optimizer in (bnb.optim.optimizer.Optimizer1State, bnb.optim.optimizer.Optimizer2State):
        patches.wrap(optimizer, "__init__")(become_optimizer)
