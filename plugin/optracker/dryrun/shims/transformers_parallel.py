"""How transformers divides a model as it loads it: that is read, and the model stays whole.

This shim must come after that of transformers.py, which it wraps.
"""

from typing import Any

from torch import distributed
from torch.nn import Module

from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.jobs import JobSpec
from optracker.jobs.transformers import from_distributed_config


@shim("transformers.modeling_utils")
def _loading(module: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(module.PreTrainedModel, "from_pretrained")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.pop("distributed_config", None) or {}
        config = given if isinstance(given, dict) else vars(given)
        config = config | {
            key: kwargs.pop(key) for key in ("tp_plan", "tp_size") if kwargs.get(key)
        }
        if kwargs.pop("device_mesh", None) is not None and dry.spec.tensor_parallel:
            config["tp_size"] = dry.spec.tensor_parallel
        if kwargs.get("use_kernels"):
            dry.cannot_model("the kernels of the Hub")
        spec = from_distributed_config(config, dry.world_size)
        dry.spec |= spec | JobSpec(world_size=dry.spec.world_size or dry.settings.gpus)
        loaded = original(*args, **kwargs)
        if spec.world_size:
            distributed.init_process_group()
            Module.to(loaded[0] if isinstance(loaded, tuple) else loaded, "cuda")
        return loaded
