"""accelerate: on one CPU, and with no tracker. The Hugging Face Trainer runs on it too."""

import os
from functools import wraps
from typing import Any

from optracker.dryrun.patches import Patches, named_arguments
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.jobs.accelerate import from_accelerator

_LAUNCHER_VARIABLES = ("LOCAL_RANK", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_HERE = {
    "cpu": True,
    "mixed_precision": "no",
    "log_with": None,
    "deepspeed_plugin": None,
    "fsdp_plugin": None,
    "dynamo_backend": None,
    "dynamo_plugin": None,
}


@shim("accelerate")
def _accelerate(accelerate: Any, patches: Patches, dry: DryState) -> None:
    accelerator_class = accelerate.Accelerator
    patches.wrap(accelerator_class, "save_state", "save_model")(dry.unrecorded)
    patches.answer(accelerator_class, "load_state")
    states = accelerate.state  # every Accelerator of the process shares these
    for kind in (states.PartialState, states.AcceleratorState, states.GradientState):
        patches.callback(kind._shared_state.update, dict(kind._shared_state))
        patches.callback(kind._shared_state.clear)

    @patches.wrap(accelerate.PartialState, "__init__")
    def _(original: Any, self: Any, cpu: bool = False, **kwargs: Any) -> None:
        with Patches() as hidden:  # it would wait for the other processes
            hidden.wrap(type(os.environ), "get")(_without_launcher)
            original(self, True, **kwargs)

    @patches.wrap(accelerator_class, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, self, *args, **kwargs)
        dry.spec |= from_accelerator(given)
        original(**given | {key: value for key, value in _HERE.items() if key in given})

    @patches.wrap(accelerator_class, "prepare_model")
    def _(original: Any, self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(self, model, *args, **kwargs)
        if dry.spec.precision not in (None, "32-true"):
            patches.set(model, "forward", _in_mixed_precision(model))
        return model

    def _in_mixed_precision(model: Any) -> Any:
        forward = model.forward

        @wraps(forward)
        def autocast_forward(*args: Any, **kwargs: Any) -> Any:
            with dry.autocast_for(model):
                return forward(*args, **kwargs)

        return accelerate.utils.convert_outputs_to_fp32(autocast_forward)


def _without_launcher(get: Any, environment: Any, key: str, default: Any = None) -> Any:
    return default if key in _LAUNCHER_VARIABLES else get(environment, key, default)
