"""timm and torchvision: a pretrained model is built, and its weights are not fetched."""

from typing import Any

import torch

from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState


@shim("timm.models._builder")
def _timm(builder: Any, patches: Patches, dry: DryState) -> None:
    patches.answer(builder, "load_pretrained load_custom_pretrained")


class _Unread(dict[str, Any]):
    """The state dict that was not downloaded. Any module takes it."""


@shim("torch.hub")
def _downloads(hub: Any, patches: Patches, dry: DryState) -> None:
    """torchvision gets all its weights through here."""
    patches.wrap(hub, "load_state_dict_from_url", aliases=True)(lambda *_, **__: _Unread())

    @patches.wrap(torch.nn.Module, "load_state_dict")
    def _(original: Any, self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(state_dict, _Unread):
            return original(self, {}, strict=False)
        return original(self, state_dict, *args, **kwargs)
