"""peft needs little: its adapters are ordinary layers."""

from typing import Any

import torch

from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.bitsandbytes import QuantizedLinear
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState


@shim("peft")
def _peft(peft: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(peft, "prepare_model_for_kbit_training", aliases=True)
    def _(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """peft casts all but quantized weights to fp32, and would not know our stand-ins."""
        layers = [module for module in model.modules() if isinstance(module, QuantizedLinear)]
        weights = [layer.weight.data for layer in layers]
        model = original(model, *args, **kwargs)
        for layer, weight in zip(layers, weights, strict=True):
            layer.weight.data = weight
        return model

    @patches.wrap(peft.PeftModel, "load_adapter")
    def _(*_: Any, **__: Any) -> Any:
        return torch.nn.modules.module._IncompatibleKeys([], [])

    patches.wrap(peft.PeftModel, "save_pretrained")(dry.unrecorded)
    patches.answer(peft.PeftModel, "push_to_hub")
