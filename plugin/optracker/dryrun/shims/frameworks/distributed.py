"""torch.distributed, as rank 0 under torch's fake process group. The other ranks never start.

Groups, meshes and collectives are torch's own. The wrappers that replicate or shard a model are
not: they leave it whole and note what they were asked, so that one trace serves every layout.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from optracker.capture.fake.memory import GPU
from optracker.capture.fake.tensor import DryTensor
from optracker.dryrun.patches import Patches, named_arguments, names_in
from optracker.dryrun.shims.compiler import inner_names
from optracker.dryrun.shims.frameworks.sharding import choose_units, materialize, selected
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.sites import Call
from optracker.dryrun.state import DryState
from optracker.jobs import JobSpec
from optracker.jobs.ddp import COMM_HOOK, from_ddp
from optracker.jobs.fsdp import from_fsdp1

_COLLECTIVES = """
    all_reduce reduce broadcast all_gather all_gather_into_tensor reduce_scatter gather scatter
    reduce_scatter_tensor all_to_all all_to_all_single
"""


class Replica(Module):
    """What DistributedDataParallel and its kin become: a wrapper that only passes calls on."""

    module: Module
    named_modules = inner_names
    require_backward_grad_sync = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._moves_inputs:
            args, kwargs = tree_map_only(torch.Tensor, _uploaded, (args, kwargs))
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        inner = self._modules["module"]
        return inner if name == "module" else getattr(inner, name)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        self._on_no_sync()
        yield

    def clip_grad_norm_(self, *args: Any, **kwargs: Any) -> Any:
        return torch.nn.utils.clip_grad_norm_(self.parameters(), *args, **kwargs)


def _uploaded(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.device == GPU else tensor.to(GPU, non_blocking=True)


@cache
def _passing_on(wrapper: type) -> type:
    """A subclass, since scripts ask `isinstance`. Module's methods stand in for the wrapper's."""
    plain = {name: value for name, value in vars(Module).items() if name in vars(wrapper)}
    methods = {name: value for name, value in plain.items() if name not in vars(Replica)}
    return type(wrapper.__name__, (Replica, wrapper), methods)


def _become_replica(wrapper: Any, module: Module, dry: DryState) -> None:
    wrapper.__class__ = _passing_on(wrapper.__class__)
    Module.__init__(wrapper)
    wrapper._modules["module"] = module
    wrapper._on_no_sync = lambda: dry.defer_reduction()  # a copy of the model must not copy `dry`
    wrapper._moves_inputs = any(weight.device == GPU for weight in module.parameters())


@shim("torch.distributed")
def _process_group(dist: Any, patches: Patches, dry: DryState) -> None:
    for classes in (_passing_on, _sharded_kind):  # A script's class holds all its variables.
        patches.callback(classes.cache_clear)
    if dist.is_initialized():  # the group is a real one of the caller's, whose ranks would wait
        patches.answer(dist, _COLLECTIVES, SimpleNamespace(wait=lambda: True))
        patches.answer(dist, "new_group destroy_process_group")

    @patches.wrap(dist, "init_process_group", aliases=True)
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        asked = named_arguments(original, *args, **kwargs)["world_size"]
        dry.spec |= JobSpec(world_size=asked if asked > 0 else dry.world_size)
        if not dist.is_initialized():
            patches.callback(_end_group, sys.excepthook)
            with dry.mode.aside():
                original("fake", rank=0, world_size=dry.world_size, store=FakeStore())

    @patches.wrap(dist, "new_group", aliases=True)
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(named_arguments(original, *args, **kwargs)["ranks"])

    @patches.wrap(dist, "all_gather_object")
    def _(_: Any, object_list: list[Any], obj: Any, *__: Any, **___: Any) -> None:
        object_list[:] = [obj] * len(object_list)

    @patches.wrap(dist, "gather_object")
    def _(_: Any, obj: Any, object_gather_list: Any = None, *__: Any, **___: Any) -> None:
        if object_gather_list is not None:
            object_gather_list[:] = [obj] * len(object_gather_list)

    patches.answer(dist, "get_node_local_rank", 0)
    patches.answer(dist, "get_backend", "nccl")
    patches.answer(dist, "is_nccl_available", True)
    patches.answer(dist, "barrier monitored_barrier broadcast_object_list")
    patches.wrap(torch.multiprocessing, "spawn")(lambda _, fn, args=(), *__, **___: fn(0, *args))

    @patches.wrap(torch.nn.parallel.DistributedDataParallel, "__init__")
    def _(original: Any, self: Any, module: Module, *args: Any, **kwargs: Any) -> None:
        dry.spec |= from_ddp(named_arguments(original, self, module, *args, **kwargs))
        dry.note_call("ddp", Call.of("DistributedDataParallel", "DDP"))
        _become_replica(self, module, dry)
        self.register_comm_hook = lambda *_, **__: dry.cannot_model(COMM_HOOK)
        self._set_static_graph = lambda: None

    @patches.wrap(torch.nn.DataParallel, "__init__")
    def _(_: Any, self: Any, module: Module, *__: Any, **___: Any) -> None:
        if dry.world_size > 1:
            dry.cannot_model("DataParallel")
        _become_replica(self, module.to(GPU), dry)

    @patches.wrap(torch.nn.SyncBatchNorm, "forward")
    def _(_: Any, layer: Any, input: torch.Tensor) -> Any:
        if dry.world_size > 1:
            dry.cannot_model("sync_batchnorm")
        return torch.nn.modules.batchnorm._BatchNorm.forward(layer, input)


def _end_group(excepthook: Any) -> None:
    sys.excepthook = excepthook  # torch has wrapped it, to name the rank
    with suppress(AssertionError, ValueError):  # the job has ended it
        distributed.destroy_process_group()


@shim("torch.distributed._functional_collectives")
def _functional_collectives(module: Any, patches: Patches, dry: DryState) -> None:
    patches.answer(module, "_are_we_tracing", True)  # they then return plain tensors


@shim("torch.distributed.fsdp")
def _fsdp(fsdp: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(fsdp.FullyShardedDataParallel, "__init__")
    def _(original: Any, self: Any, module: Module, *args: Any, **kwargs: Any) -> None:
        options = named_arguments(original, self, module, *args, **kwargs)
        dry.spec |= from_fsdp1(options)
        dry.note_call("strategy", Call.of("FullyShardedDataParallel", "FSDP"))
        choose_units(dry, materialize(module), options.get("auto_wrap_policy"))
        dry.choose("sharded_modules", [module])
        _become_replica(self, module.to(GPU), dry)

    def switch(when_off: Callable[[], None]) -> Callable[..., None]:
        def set_to(*args: Any, recurse: bool = True, **kwargs: Any) -> None:
            if not (*args, *kwargs.values())[0]:
                when_off()

        return set_to

    switches = {"set_requires_gradient_sync": switch(dry.defer_reduction)}
    for name in ("reshard_after_forward", "reshard_after_backward"):
        switches[f"set_{name}"] = switch(partial(dry.cannot_model, f"{name}=False"))

    patches.answer(fsdp, "register_fsdp_forward_method", aliases=True)

    @patches.wrap(fsdp, "fully_shard", aliases=True)
    def _(_: Any, module: Any, mesh: Any = None, **options: Any) -> Any:
        distributed.init_process_group()
        if not dry.fsdp2_units:  # a weight is whole, and stands for its own shard
            for name in ("to_local", "full_tensor"):
                patches.set(DryTensor, name, lambda weight, **_: weight)
            dry.note_call("fully_shard", Call.of("fully_shard"))
        dry.fsdp2_units.append(options | {"mesh": mesh})
        modules = module if isinstance(module, list) else [module]
        dry.choose("sharded_modules", modules)
        for each in modules:
            each.__class__ = _sharded_kind(each.__class__, fsdp.FSDPModule)
            each._apply(lambda tensor: tensor if tensor.is_meta else tensor.to(GPU))
            each.register_forward_pre_hook(_upload_inputs, with_kwargs=True)
            names_in(each).update(switches)
        return module


@cache
def _sharded_kind(kind: type, fsdp_module: type) -> type:
    """The class that `fully_shard` gives a module. Its methods have nothing to do here."""
    idle = {name: lambda *_, **__: None for name in vars(fsdp_module) if not name.startswith("_")}

    def apply(module: Module, *args: Any, **kwargs: Any) -> Module:
        """Scripts look at how the weights are sharded."""
        kind._apply(module, *args, **kwargs)  # type: ignore[attr-defined]
        for weight in module.parameters():
            vars(weight)["placements"] = (distributed.tensor.Shard(0),)
        return module

    own = {"__new__": kind.__new__, "_apply": apply, "__module__": kind.__module__}
    return type(kind.__name__, (kind, fsdp_module), idle | own)


def _upload_inputs(_: Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(torch.Tensor, _uploaded, (args, kwargs))


@shim("torch.distributed._composable.replicate")
def _replicate(composable: Any, patches: Patches, dry: DryState) -> None:
    @patches.wrap(composable, "replicate", aliases=True)
    def _(_: Any, module: Module, **options: Any) -> Module:
        dry.spec |= from_ddp(options)
        names_in(module)["set_requires_gradient_sync"] = lambda _: None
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
