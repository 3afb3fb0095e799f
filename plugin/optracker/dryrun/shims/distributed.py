"""torch.distributed, as rank 0 of a job whose other ranks never start and get nothing sent."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from optracker.dryrun.callers import asked_for_script
from optracker.dryrun.patches import Patches, named_arguments
from optracker.dryrun.shims.compiler import inner_names
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.shims.sharding import choose_units, materialize, selected
from optracker.dryrun.state import DryState
from optracker.jobs import JobSpec
from optracker.jobs.fsdp import Unit, from_fsdp1, from_mesh, is_tensor_axis

_COLLECTIVES = """
    all_reduce reduce broadcast all_gather all_gather_into_tensor reduce_scatter gather scatter
    reduce_scatter_tensor all_to_all all_to_all_single
"""
_OWN_COLLECTIVES = "The script's own calls of torch.distributed take no time in this prediction."


class MeshStandIn:
    """A DeviceMesh. Its tensor-parallel side has the size 1, so that the model stays whole."""

    device_type = "cuda"

    def __init__(self, dry: DryState, shape: Sequence[int], names: Sequence[str] = ()) -> None:
        self._dry, self.mesh_dim_names, self.ndim = dry, tuple(names), len(shape)
        dry.spec |= from_mesh(shape, names)
        axes = zip_longest(shape, names, fillvalue="")
        self.shape = tuple(1 if is_tensor_axis(str(name)) else int(size) for size, name in axes)

    def __getitem__(self, names: str | tuple[str, ...]) -> "MeshStandIn":
        names = (names,) if isinstance(names, str) else names
        return MeshStandIn(
            self._dry, [self.size(self.mesh_dim_names.index(n)) for n in names], names
        )

    def size(self, mesh_dim: int | None = None) -> int:
        return math.prod(self.shape) if mesh_dim is None else self.shape[mesh_dim]

    def get_rank(self, *_: Any, **__: Any) -> int:
        return 0

    get_local_rank = get_rank

    def get_group(self, *_: Any, **__: Any) -> None:
        return None


class Replica(Module):
    """What DistributedDataParallel and its kin become: a wrapper that only passes calls on."""

    module: Module
    named_modules = inner_names

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        inner = self._modules["module"]
        return inner if name == "module" else getattr(inner, name)

    def no_sync(self) -> Any:
        return nullcontext()

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.utils.clip_grad_norm_(self.parameters(), *args, **kwargs)


def _become_replica(wrapper: Any, module: Module) -> None:
    wrapper.__class__ = Replica
    Module.__init__(wrapper)
    wrapper._modules["module"] = module


@shim("torch.distributed")
def _process_group(dist: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(dist, "init_process_group")
    def _(_: Any, *__: Any, world_size: int = -1, **___: Any) -> None:
        dry.spec |= JobSpec(world_size=world_size if world_size > 0 else dry.world_size)

    @patches.wrap(dist, "is_initialized")
    def _(original: Any) -> Any:
        return dry.spec.world_size is not None if asked_for_script() else original()

    @patches.wrap(dist, *_COLLECTIVES.split())
    def _(*_: Any, **__: Any) -> Any:
        dry.notes.append(_OWN_COLLECTIVES)
        return SimpleNamespace(wait=lambda: True)

    @patches.wrap(dist, "all_gather_object")
    def _(_: Any, object_list: list[Any], obj: Any, *__: Any, **___: Any) -> None:
        object_list[:] = [obj] * len(object_list)

    patches.wrap(dist, "get_world_size")(lambda *_, **__: dry.world_size)
    patches.answer(dist, "get_rank get_node_local_rank", 0)
    patches.answer(dist, "get_backend", "nccl")
    patches.answer(dist, "barrier broadcast_object_list new_group destroy_process_group")
    patches.wrap(torch.multiprocessing, "spawn")(lambda _, fn, args=(), *__, **___: fn(0, *args))

    @patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
    def _(_: Any, self: Any, module: Module, *__: Any, **___: Any) -> None:
        _become_replica(self, module)
        self.register_comm_hook = lambda *_, **__: dry.cannot_model("ddp_comm_hook")

    @patches.wrap(torch.nn.DataParallel, "__init__")
    def _(_: Any, self: Any, module: Module, *__: Any, **___: Any) -> None:
        if dry.world_size > 1:
            dry.cannot_model("DataParallel")
        _become_replica(self, module)


@shim("torch.distributed.device_mesh")
def _device_mesh(module: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(module, "init_device_mesh", aliases=True)
    def _(
        _: Any, device_type: str, mesh_shape: Any, mesh_dim_names: Any = None, **__: Any
    ) -> MeshStandIn:
        dry.spec |= JobSpec(world_size=math.prod(mesh_shape))
        return MeshStandIn(dry, mesh_shape, mesh_dim_names or ())


@shim("torch.distributed.fsdp")
def _fsdp(fsdp: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(fsdp.FullyShardedDataParallel, "__init__")
    def _(_: Any, self: Any, module: Module, **options: Any) -> None:
        dry.spec |= from_fsdp1(options)
        choose_units(dry, materialize(module), options.get("auto_wrap_policy"))
        dry.choose("sharded_modules", [module])
        _become_replica(self, module)

    @patches.wrap(fsdp, "fully_shard", aliases=True)
    def _(_: Any, module: Any, mesh: Any = None, **options: Any) -> Any:
        unit = Unit(
            reshards=options.get("reshard_after_forward") is not False,
            is_hybrid=mesh is not None and mesh.ndim == 2,
            mp_policy=options.get("mp_policy"),
            offload_policy=options.get("offload_policy"),
        )
        dry.fsdp2_units.append(unit)
        dry.choose("sharded_modules", module if isinstance(module, list) else [module])
        return module


@shim("torch.distributed.tensor.parallel")
def _tensor_parallel(parallel: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(parallel, "parallelize_module", aliases=True)
    def _(_: Any, module: Module, device_mesh: Any = None, *__: Any, **___: Any) -> Module:
        if device_mesh is not None and device_mesh.size() > 1:
            dry.spec |= JobSpec(tensor_parallel=device_mesh.size())
        return module


@shim("torch.distributed.algorithms._checkpoint.checkpoint_wrapper")
def _checkpointing(wrappers: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(wrappers, "checkpoint_wrapper", aliases=True)
    def _(_: Any, module: Module, *__: Any, context_fn: Any = None, **___: Any) -> Module:
        dry.checkpoint([module])
        if context_fn is not None:  # a policy that keeps some results
            dry.ask(checkpointing="selective")
        return module

    @patches.wrap(wrappers, "apply_activation_checkpointing", aliases=True)
    def _(original: Any, model: Module, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, model, *args, **kwargs)
        if given["auto_wrap_policy"] is None:
            chosen = [m for m in model.modules() if m is not model and given["check_fn"](m)]
        else:
            chosen = selected(model, given["auto_wrap_policy"])
        dry.checkpoint(chosen)
        for module in chosen:
            given["checkpoint_wrapper_fn"](module)
