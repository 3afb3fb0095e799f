"""Fetching the arguments of a running job, for the readers."""

import math
import os
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import distributed
from torch.nn import Module

from optracker.jobs import accelerate, fsdp, lightning, mesh, transformers
from optracker.jobs.accounting import defaults_of
from optracker.jobs.ddp import COMM_HOOK, DDP, from_ddp
from optracker.jobs.deepspeed import from_deepspeed
from optracker.jobs.fp8 import from_transformer_engine
from optracker.jobs.spec import JobSpec, is_kind

_ACCELERATOR_ARGUMENTS = """
    mixed_precision deepspeed_plugin fsdp_plugin parallelism_config dynamo_plugin
    megatron_lm_plugin torch_tp_plugin
"""
# Its replicas run on threads of their own, which the profiler does not follow.
_DATA_PARALLEL = JobSpec(unmodelled=("DataParallel, whose forward pass is not traced",))


def of_lightning(trainer: Any, updates_per_step: float) -> JobSpec:
    spec = JobSpec(world_size=trainer.world_size, nodes=trainer.num_nodes)
    spec |= _of_strategy(trainer.strategy, trainer.precision_plugin)
    spec |= lightning.from_schedule(trainer, updates_per_step) | lightning.from_trainer(trainer)
    spec |= of_model(trainer.lightning_module, is_distributed=trainer.world_size > 1)
    return spec | lightning.TRAINER.left_in(trainer, "Trainer")


def of_process(wrappers: Iterable[Module], hugging_face_trainer: Any = None) -> JobSpec:
    """What the launcher and the frameworks of any other loop say.

    Args:
        wrappers: The modules that the frameworks have put around the model.
    """
    spec = JobSpec(framework="torch")
    if distributed.is_available() and distributed.is_initialized():
        world_size = distributed.get_world_size()
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE") or world_size)
        spec |= JobSpec(world_size=world_size, nodes=math.ceil(world_size / per_node))
    if (trainer := hugging_face_trainer) is not None:
        spec |= transformers.from_training_arguments(trainer.args)
        follows_epochs = trainer.args.max_steps <= 0
        spec |= JobSpec(framework="transformers")
        spec |= JobSpec(planned_steps=trainer.state.max_steps, steps_follow_epochs=follows_epochs)
    states = sys.modules.get("accelerate.state")
    if states is not None and states.is_initialized():
        state = states.AcceleratorState()
        spec |= JobSpec(framework=None if trainer else "accelerate")
        names = _ACCELERATOR_ARGUMENTS.split()
        spec |= accelerate.from_accelerator({name: getattr(state, name, None) for name in names})
    for wrapper in wrappers:
        if is_kind(wrapper, "_FabricModule"):
            strategy: Any = wrapper._strategy
            spec |= _of_strategy(strategy, strategy.precision)
            spec |= JobSpec(framework="fabric", nodes=getattr(strategy, "num_nodes", None))
            spec |= lightning.from_package(strategy)
        elif is_kind(wrapper, "DeepSpeedEngine"):
            spec |= from_deepspeed(wrapper.config)
        elif _is_data_parallel(wrapper):
            spec |= _DATA_PARALLEL
        elif is_kind(wrapper, "DistributedDataParallel"):
            spec |= DDP.left_in(wrapper, "DistributedDataParallel")
            spec |= from_ddp({"gradient_as_bucket_view": wrapper.gradient_as_bucket_view})
            spec |= JobSpec(unmodelled=(COMM_HOOK,) if wrapper._comm_hooks else ())
    return spec


def of_layouts(layouts: Iterable[Any]) -> JobSpec:
    """What the device meshes and the pipeline schedules of this process say."""
    spec = JobSpec()
    for each in layouts if distributed.is_available() and distributed.is_initialized() else ():
        if is_kind(each, "DeviceMesh"):
            if each.size() == distributed.get_world_size():
                spec |= mesh.from_mesh(each.shape, each.mesh_dim_names)
        elif stages := list(filter(None, vars(each).get("_stages") or [vars(each).get("_stage")])):
            spec |= mesh.from_pipeline(each, stages[0].group_size, len(stages))
            spec |= JobSpec(arguments={"n_microbatches": each._n_microbatches})
    return spec


def of_model(model: Module, is_distributed: bool) -> JobSpec:
    """What only the wrapped model, and torch's own switches, show."""
    modules = dict(model.named_modules())
    syncs = is_distributed and any(is_kind(m, "SyncBatchNorm") for m in modules.values())
    spec = lightning.TRAINER.left_of({"sync_batchnorm": syncs}) | of_switches()
    spec |= transformers.from_models(model) | _of_script()
    for module in modules.values():
        spec |= _of_module(module)
    if any(map(_is_data_parallel, modules.values())):
        spec |= _DATA_PARALLEL
    first = {name: m for name, m in modules.items() if is_kind(m, "FullyShardedDataParallel")}
    second = {name: m for name, m in modules.items() if is_kind(m, "FSDPModule")}
    if first and not is_kind(model, "LightningModule"):  # whose strategy has said it already
        root = vars(next(iter(first.values())))
        names = defaults_of(distributed.fsdp.FullyShardedDataParallel)
        spec |= fsdp.from_fsdp1({name: root.get(name, root.get(f"_{name}")) for name in names})
    if second:
        from_the_inside = sorted(second, key=lambda name: not name)
        try:
            spec |= fsdp.from_fsdp2([_unit(second[name]) for name in from_the_inside])
        except AttributeError:
            spec |= JobSpec(
                strategy="fsdp", unmodelled=("FSDP2's options, which this torch hides",)
            )
    if first or second:
        spec |= JobSpec(sharded_modules=tuple(filter(None, first | second)))
    return spec


def of_switches() -> JobSpec:
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    switches = {"deterministic": is_deterministic, "detect_anomaly": torch.is_anomaly_enabled()}
    return lightning.TRAINER.left_of(switches)


def _of_module(module: Module) -> JobSpec:
    """What transformers or DeepSpeed has made of one module."""
    spec, own = JobSpec(), vars(module)
    if own.get("_device_mesh") and is_kind(module, "PreTrainedModel"):
        config = vars(getattr(module.config, "distributed_config", None) or SimpleNamespace())
        spec |= transformers.from_distributed_config(config, distributed.get_world_size())
    if type(module).__module__.startswith("deepspeed") and is_kind(module, "MoE"):
        spec |= mesh.parallel("expert_parallel", own["ep_size"])
    if is_kind(module, "PipelineModule"):
        spec |= mesh.parallel("pipeline_parallel", own.get("num_stages", 1))
    return spec


def _is_data_parallel(module: Module) -> bool:
    return isinstance(module, torch.nn.DataParallel) and len(module.device_ids) > 1


def _of_script() -> JobSpec:
    """A notebook or an installed command has no script of the user's."""
    file = str(getattr(sys.modules["__main__"], "__file__", ""))
    return JobSpec(
        names={"script": file} if file.endswith(".py") and "-packages" not in file else {}
    )


def _of_strategy(strategy: Any, precision_plugin: Any) -> JobSpec:
    precision = str(precision_plugin.precision)
    is_fsdp = is_kind(strategy, "FSDPStrategy")
    policy = strategy.mixed_precision_config if is_fsdp else None
    spec = JobSpec(precision=precision, sharded_modules=() if is_fsdp else None)
    if "lightning" in type(precision_plugin).__module__:  # the operations show what another does
        spec |= lightning.PRECISION_PLUGIN.left_in(precision_plugin)
    if is_kind(precision_plugin, "TransformerEnginePrecision"):
        spec |= from_transformer_engine(precision_plugin.recipe)
    if is_kind(strategy, "ModelParallelStrategy"):
        spec |= mesh.from_mesh(strategy.device_mesh.shape, strategy.device_mesh.mesh_dim_names)
    return spec | lightning.from_strategy(strategy, precision, policy)


def _unit(module: Any) -> dict[str, Any]:
    """torch has no public way to read back the arguments of `fully_shard`."""
    state = vars(module._get_fsdp_state())
    # A state has a list of groups in recent versions, and one or none before.
    group, *_ = state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]
    if group is None:  # all its weights belong to the units inside it
        return {}
    return {
        "reshard_after_forward": group.post_forward_mesh_info is not None,
        "mesh": SimpleNamespace(ndim=1 if group.mesh_info.replicate_mesh_dim is None else 2),
        "mp_policy": group.mp_policy,
        "offload_policy": group.offload_policy,
    }
