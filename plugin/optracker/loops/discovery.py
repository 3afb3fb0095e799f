"""Finding the model, its wrappers and its loaders in a loop that names none of them."""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.amp import GradScaler
from torch.nn import Module, ModuleDict

from optracker.capture.live.lines import frames
from optracker.jobs.spec import is_kind

# Where the wrappers of torch.compile, DistributedDataParallel and Fabric keep the model.
_INNER = ("_orig_mod", "module", "_forward_module")
_LAYOUTS = (
    ("torch.distributed.device_mesh", "DeviceMesh"),
    ("torch.distributed.pipelining.schedules", "_PipelineSchedule"),
)


class Found(NamedTuple):
    """What a search of the process has found.

    Attributes:
        model: All modules that share a device with the trained weights: teachers and averages too.
        wrappers: The outermost module of each, and those between that and the model.
        iterators: The iterators of DataLoaders.
        layouts: The device meshes and the pipeline schedules.
    """

    model: Module
    wrappers: list[Module]
    iterators: list[Any]
    scalers: list[GradScaler]
    layouts: list[Any]


def discover(optimizers: Iterable[torch.optim.Optimizer], is_dry: bool = False) -> Found:
    """A live run passes over the models of earlier dry runs, which a library may still hold."""
    weights = (w for o in optimizers for group in o.param_groups for w in group["params"])
    devices = {weight.device for weight in weights}
    iterator = torch.utils.data.dataloader._BaseDataLoaderIter
    layouts = tuple(vars(sys.modules[at])[name] for at, name in _LAYOUTS if at in sys.modules)
    kinds = Module, iterator, GradScaler, *layouts
    gc.collect()
    objects = [item for item in gc.get_objects() if issubclass(type(item), kinds)]
    modules = [item for item in objects if isinstance(item, Module) and "_modules" in vars(item)]
    held = {id(child) for module in modules for child in module.children()}
    chains = [list(from_the_outside(module)) for module in modules if id(module) not in held]
    chains = [c for c in chains if any(weight.device in devices for weight in c[-1].parameters())]
    if not is_dry:
        chains = [c for c in chains if not any(is_kind(w, "DryTensor") for w in c[-1].parameters())]
    return Found(
        _joined({id(chain[-1]): chain[-1] for chain in chains}),
        [module for chain in chains for module in chain],
        [item for item in objects if isinstance(item, iterator)],
        [item for item in objects if isinstance(item, GradScaler)],
        [item for item in objects if isinstance(item, layouts)],
    )


def running_hugging_face_trainer() -> Any:
    """The Trainer of transformers that has called us, if one has."""
    if "transformers.trainer" not in sys.modules:
        return None
    kind = sys.modules["transformers.trainer"].Trainer
    selves = (f.f_locals.get("self") for f in frames() if "self" in f.f_code.co_varnames)
    return next((each for each in selves if issubclass(type(each), kind)), None)


def keywords_of_call() -> Any:
    """torch shows a global hook no keyword arguments, and transformers' models get only those."""
    call = next((frame for frame in frames() if frame.f_code.co_name == "_call_impl"), None)
    return call and call.f_locals.get("kwargs")


def _joined(roots: dict[int, Module]) -> Module:
    """The one model, or several in a container that names them as the script does."""
    if len(roots) == 1:
        return next(iter(roots.values()))
    variables = _variables()
    named: dict[str, Module] = {}
    for number, (key, root) in enumerate(roots.items()):
        name = variables.get(key, type(root).__name__)
        named[f"{name}_{number}" if name in named or hasattr(ModuleDict, name) else name] = root
    kind = "+".join(dict.fromkeys(type(root).__name__ for root in roots.values()))
    return type(kind or "Model", (ModuleDict,), {})(named)  # type: ignore[no-any-return]


def from_the_outside(module: Module) -> Iterator[Module]:
    """The module and, if it is a wrapper, all that is inside it down to the model."""
    yield module
    children = dict(module.named_children())
    inner = next((children[name] for name in _INNER if name in children), None)
    is_wrapper = type(module).__module__.startswith(("torch.", "lightning", "optracker."))
    if inner is not None and is_wrapper:
        yield from from_the_outside(inner)


def _variables() -> dict[int, str]:
    """What the script calls its modules."""
    names: dict[int, str] = {}
    for frame in frames():
        if frame.f_globals.get("__name__") == "__main__":
            for name, value in frame.f_locals.items():
                if issubclass(type(value), Module) and name != "self":
                    *_, model = from_the_outside(value)
                    names.setdefault(id(model), name)
    return names
