"""Clipping takes all gradients at once, as it does for real tensors."""

from typing import Any

from optracker.capture.fake.tensor import DryTensor
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState


@shim("torch.nn.utils.clip_grad")
def _clipping(clip_grad: Any, patches: Patches, dry: DryState) -> None:
    """torch loops over tensors of any subclass, and a dry run's are of one."""

    @patches.wrap(clip_grad, "_has_foreach_support")
    def _(original: Any, tensors: Any, device: Any) -> Any:
        return original([each for each in tensors if not isinstance(each, DryTensor)], device)
