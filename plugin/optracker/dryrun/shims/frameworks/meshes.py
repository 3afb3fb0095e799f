"""Device meshes, and torch's tensor and context parallelism: the model and the batch stay whole."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import torch
from torch import distributed
from torch.nn import Module

from optracker.dryrun.patches import Patches, named_arguments
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.jobs.mesh import from_mesh, parallel, what_if_of
from optracker.jobs.spec import is_kind


def device_mesh(dry: DryState, shape: Sequence[int], names: Sequence[str] | None) -> Any:
    """A DeviceMesh on which each axis that divides the model or the sequence has the size 1."""
    spec = from_mesh(shape, names)
    dry.spec |= spec
    dry.axes |= spec.what_ifs
    if spec.tensor_parallel:
        dry.axes["tensor_parallel"] = spec.tensor_parallel
    distributed.init_process_group(world_size=dry.spec.world_size or math.prod(shape))
    axes = zip_longest(shape, names or (), fillvalue="")
    sizes = [1 if what_if_of(str(name)) else int(size) for size, name in axes]
    return mesh_of(dry, sizes, names)


def mesh_of(dry: DryState, sizes: Sequence[int], names: Sequence[str] | None) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    distributed.init_process_group()
    with dry.mode.aside():
        ranks = torch.arange(math.prod(sizes), device="cpu").view(sizes)
        return DeviceMesh("cpu", ranks, mesh_dim_names=tuple(names) if names else None)


def _named_for(mesh: Any) -> str | None:
    return next(filter(None, map(what_if_of, getattr(mesh, "mesh_dim_names", None) or ())), None)


def _use(dry: DryState, what_if: str, mesh: Any) -> None:
    """The job hands a mesh to torch. Its use counts for more than its name."""
    gpus, named = 1 if mesh is None else mesh.size(), _named_for(mesh)
    if named != what_if and named in dry.axes.keys() - dry.followed_axes:
        gpus *= dry.axes.pop(named)
        others = {name: value for name, value in dry.spec.what_ifs.items() if name != named}
        tensor = None if named == "tensor_parallel" else dry.spec.tensor_parallel
        dry.spec = replace(dry.spec, what_ifs=others, tensor_parallel=tensor)
    dry.spec |= parallel(what_if, gpus)
    dry.followed_axes.add(what_if)


@shim("torch.distributed.device_mesh")
def _device_mesh(module: Any, patches: Patches, dry: DryState) -> None:
    # transformers copies the keywords of `from_pretrained`, which may hold a mesh.
    patches.set(module.DeviceMesh, "__deepcopy__", lambda mesh, _: mesh)

    @patches.wrap(module, "init_device_mesh", aliases=True)
    def _(_: Any, device_type: str, mesh_shape: Any, mesh_dim_names: Any = None, **__: Any) -> Any:
        return device_mesh(dry, mesh_shape, mesh_dim_names)


@shim("torch.distributed.tensor.parallel")
def _tensor_parallel(tensor: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(tensor, "parallelize_module", aliases=True)
    def _(original: Any, module: Module, *args: Any, **kwargs: Any) -> Module:
        given = named_arguments(original, module, *args, **kwargs)
        mesh, plan = given["device_mesh"], given["parallelize_plan"]
        styles = plan.values() if isinstance(plan, dict) else [plan]
        if any(is_kind(style, "_ContextParallel") for style in styles):
            _use(dry, "context_parallel", mesh)
        elif _named_for(mesh) == "expert_parallel" or is_kind(plan, "ExpertParallel"):
            _use(dry, "expert_parallel", mesh)
        else:
            _use(dry, "tensor_parallel", mesh)
            is_split = any(isinstance(style, tensor.SequenceParallel) for style in styles)
            dry.ask(sequence_parallel=is_split or dry.spec.what_ifs.get("sequence_parallel", False))
        return module


@shim("torch.distributed.tensor")
def _distributed_tensors(tensor: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(tensor, "distribute_module", aliases=True)
    def _(_: Any, module: Module, device_mesh: Any = None, *__: Any, **___: Any) -> Module:
        if _named_for(device_mesh) == "expert_parallel":
            _use(dry, "expert_parallel", device_mesh)
        return module


@shim("torch.distributed.tensor.experimental._attention")
def _context_parallel(module: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(module, "context_parallel", aliases=True)
    def _(_: Any, mesh: Any, **__: Any) -> Any:
        _use(dry, "context_parallel", mesh)
        return nullcontext()

    def whole(_: Any, mesh: Any, buffers: Any, *__: Any, **___: Any) -> list[Any]:
        _use(dry, "context_parallel", mesh)
        return list(buffers)

    names = ("context_parallel_unshard", "_context_parallel_shard")  # the second is a recent one
    patches.wrap(module, *(name for name in names if hasattr(module, name)), aliases=True)(whole)
