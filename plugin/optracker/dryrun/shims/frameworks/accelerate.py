"""accelerate: on the pretended GPU, and with no tracker. The Hugging Face Trainer uses it."""

import os
import re
from collections.abc import MutableMapping
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from optracker.dryrun.patches import Patches, forget_answers, named_arguments
from optracker.dryrun.shims.frameworks.meshes import mesh_of
from optracker.dryrun.shims.frameworks.sharding import choose_units, selected
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.sites import Call, called, model_is_ready
from optracker.dryrun.state import DryState
from optracker.jobs import JobSpec
from optracker.jobs.accelerate import from_accelerator, is_fp8_recipe
from optracker.jobs.accelerate_launch import FILE_VARIABLE, config_file, from_config_file
from optracker.jobs.accounting import is_off
from optracker.jobs.mesh import ULYSSES
from optracker.jobs.transformers import untied_embeddings
from optracker.parsing import PRECISIONS

_HERE = {
    "cpu": False,
    "log_with": None,
    "deepspeed_plugin": None,
    "deepspeed_plugins": None,
    "fsdp_plugin": None,
    "megatron_lm_plugin": None,
    "torch_tp_plugin": None,
    "parallelism_config": None,
}
_LAUNCHERS = re.compile(r"ACCELERATE_|FSDP_|PARALLELISM_CONFIG_|(LOCAL_)?(RANK|WORLD_SIZE)$")
# The argument that each of the launcher's switches stands for, and its class.
_SWITCHES = {
    "ACCELERATE_USE_DEEPSPEED": ("deepspeed_plugin", "DeepSpeedPlugin"),
    "ACCELERATE_USE_FSDP": ("fsdp_plugin", "FullyShardedDataParallelPlugin"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": ("parallelism_config", "ParallelismConfig"),
    "ACCELERATE_USE_MEGATRON_LM": ("megatron_lm_plugin", "MegatronLMPlugin"),
}


def launch(dry: DryState) -> set[str]:
    """Set the variables that `accelerate launch` would. Its switches are returned, and hidden."""
    if dry.launched_with is None:
        dry.launched_with = set()
        if path := config_file():
            spec, variables = from_config_file(path)
            if dry.settings.gpus or dry.spec.world_size:
                spec = replace(spec, world_size=None, nodes=None)
            elif spec.world_size:
                sizes = {"WORLD_SIZE": spec.world_size, "RANK": 0, "LOCAL_RANK": 0}
                sizes["LOCAL_WORLD_SIZE"] = max(spec.world_size // (spec.nodes or 1), 1)
                os.environ.update({name: str(size) for name, size in sizes.items()})
            dry.spec |= spec | JobSpec(sites={"launch_config": str(path)})
            os.environ.update(variables | dict(os.environ))
            dry.notes.append(f"accelerate's config {path} was read. {FILE_VARIABLE} names another.")
    dry.launched_with |= {name for name in _SWITCHES if not is_off(os.environ.pop(name, None))}
    return dry.launched_with


@shim("accelerate")
def _accelerate(accelerate: Any, patches: Patches, dry: DryState) -> None:
    accelerator_class = accelerate.Accelerator
    patches.wrap(accelerator_class, "save_state", "save_model")(dry.unrecorded)
    patches.answer(accelerator_class, "load_state")
    states = accelerate.state  # every Accelerator of the process shares these
    for kind in (states.PartialState, states.AcceleratorState, states.GradientState):
        patches.callback(kind._shared_state.update, dict(kind._shared_state))
        patches.callback(kind._shared_state.clear)
        kind._shared_state.clear()

    forget_answers(accelerate.utils.imports, patches)
    patches.callback(_restore_variables, dict(os.environ))
    patches.answer(states, "check_cuda_p2p_ib_support", True)  # it would run nvidia-smi

    @patches.wrap(accelerate.PartialState, "__init__")
    def _(original: Any, self: Any, cpu: bool = False, **kwargs: Any) -> None:
        launch(dry)
        original(self, False, **kwargs | {"backend": None})

    for plugin in (accelerate.DeepSpeedPlugin, accelerate.FullyShardedDataParallelPlugin):

        @patches.wrap(plugin, "__post_init__")
        def _(original: Any, self: Any) -> None:
            launch(dry)
            dry.note_call("strategy", Call.making(self))
            if hasattr(self, "zero_stage"):
                file = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE")
                dry.spec |= JobSpec(arguments={"takes_stage": not (self.hf_ds_config or file)})
            original(self)

    def after_launch(original: Any, self: Any) -> None:
        launch(dry)
        original(self)

    if hasattr(accelerate, "ParallelismConfig"):
        patches.wrap(accelerate.ParallelismConfig, "__post_init__")(after_launch)

    @patches.wrap(accelerator_class, "__init__")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        given = named_arguments(original, self, *args, **kwargs)
        for name, kind in map(_SWITCHES.__getitem__, sorted(launch(dry))):
            if not (given.get(name) or given.get(f"{name}s")):
                given[name] = (vars(accelerate.utils) | vars(accelerate))[kind]()
        spec = from_accelerator(given)
        if dry.spec.deepspeed and not spec.deepspeed:  # the Trainer's config has set the precision
            spec = replace(spec, precision=None)
        if dry.spec.upcasts_weights is False:  # transformers has sharded the model itself
            spec = replace(spec, upcasts_weights=None)
        parallelism = given.get("parallelism_config")
        if parallelism is not None and not (dry.spec.world_size or dry.settings.gpus):
            spec |= JobSpec(world_size=parallelism.total_size)
        dry.spec |= spec | called("accelerator", Call.making(self))
        if dry.spec.what_ifs.get("fp8"):
            given["mixed_precision"] = "bf16"
            handlers = given["kwargs_handlers"] or ()
            given["kwargs_handlers"] = [each for each in handlers if not is_fp8_recipe(each)]
        original(**given | {key: value for key, value in _HERE.items() if key in given})
        self._asked_fsdp = given["fsdp_plugin"]
        if parallelism is not None and parallelism.total_size > 1:
            _show_layout(dry, self.state, parallelism)
            self._drops_masks = parallelism.cp_enabled
        if dry.spec.deepspeed:
            self.native_amp, self.scaler = False, None
            batches = getattr(given["deepspeed_plugin"], "gradient_accumulation_steps", "auto")
            if batches != "auto":
                self.gradient_accumulation_steps = int(batches)

    for name in ("TERecipeKwargs", "AORecipeKwargs"):  # each would look for its package
        if hasattr(accelerate.utils, name):
            patches.answer(getattr(accelerate.utils, name), "__post_init__")
    if hasattr(accelerator_class, "fp8_backend"):
        patches.compute(accelerator_class, "fp8_backend", lambda _: "NO")
    patches.wrap(accelerator_class, "maybe_context_parallel")(lambda *_, **__: nullcontext())

    @patches.wrap(accelerate.accelerator, "prepare_data_loader")
    def _(original: Any, loader: Any, *args: Any, **kwargs: Any) -> Any:
        """The GPUs that work on one batch together all get that batch."""
        if ULYSSES in dry.spec.unmodelled:
            loader.collate_fn = partial(_with_shifted_labels, loader.collate_fn)
        if "torch_device_mesh" in kwargs:
            kwargs["torch_device_mesh"] = None
        return original(loader, *args, **kwargs | {"num_processes": dry.ranks})

    @patches.wrap(accelerator_class, "prepare")
    def _(original: Any, self: Any, *given: Any, **kwargs: Any) -> Any:
        models = [at for at, each in enumerate(given) if isinstance(each, Module)]
        if models and dry.spec.framework is None:
            call = Call.of("prepare")
            dry.spec |= model_is_ready(call, model=call and call.argument(models[0]))
            together = any(isinstance(each, torch.optim.Optimizer) for each in given)
            arguments = {"has_optimizer": together, "split_batches": self.split_batches}
            dry.spec |= JobSpec(framework="accelerate", arguments=arguments)
        if any(isinstance(each, torch.optim.lr_scheduler.LRScheduler) for each in given):
            dry.spec |= JobSpec(arguments={"scheduler": True})
        return original(self, *given, **kwargs)

    @patches.wrap(accelerator_class, "prepare_model")
    def _(original: Any, self: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
        if dry.spec.deepspeed and dry.spec.precision not in (None, "32-true"):
            dtype = getattr(torch, PRECISIONS[str(dry.spec.precision)][0])
            model.to(dtype).register_forward_pre_hook(partial(_cast, dtype), with_kwargs=True)
        elif self._asked_fsdp is not None:
            _choose_units(dry, model, copy(self._asked_fsdp))
        if getattr(self, "_drops_masks", False):  # torch's context parallelism is only causal
            accelerate.big_modeling._attach_context_parallel_hooks(model)
        return original(self, model, *args, **kwargs)

    @patches.wrap(accelerator_class, "accumulate")
    def _(original: Any, self: Any, *models: Module) -> Any:
        dry.spec |= JobSpec(arguments={"accumulate": True})
        if not self.gradient_state.plugin_kwargs.get("sync_each_batch"):
            dry.defer_reduction()
        return original(self, *models)


def _show_layout(dry: DryState, state: Any, parallelism: Any) -> None:
    """Scripts read the mesh. The config that libraries see leaves the model and the batch whole."""
    state.device_mesh = parallelism.build_device_mesh("cuda")
    if ULYSSES in dry.spec.unmodelled:  # scripts gather a loss from each GPU of a sequence
        state.device_mesh = mesh_of(dry, (dry.ranks, parallelism.sp_size), ("dp", "sp"))
    dry.followed_axes.add("context_parallel")
    state.parallelism_config = whole = copy(parallelism)
    vars(whole).update(tp_size=1, cp_size=1, sp_size=1)


def _with_shifted_labels(collate: Any, samples: Any) -> Any:
    """Ulysses' loader adds them to each batch."""
    batch = collate(samples)
    if isinstance(batch, MutableMapping) and "labels" in batch and "shift_labels" not in batch:
        batch["shift_labels"] = torch.nn.functional.pad(
            batch["labels"][..., 1:], (0, 1), value=-100
        )
    return batch


def _restore_variables(before: dict[str, str]) -> None:
    """`launch` and accelerate set the launcher's variables, which a later real run would obey."""
    for name in filter(_LAUNCHERS.match, {*before, *os.environ}):
        os.environ.update({name: before[name]}) if name in before else os.environ.pop(name)


def _choose_units(dry: DryState, model: Module, plugin: Any) -> None:
    """Note the modules that the FSDP plugin would shard and checkpoint."""
    plugin.set_auto_wrap_policy(model)
    choose_units(dry, model, plugin.auto_wrap_policy)
    if plugin.activation_checkpointing:
        dry.checkpoint(selected(model, plugin.auto_wrap_policy))
    if getattr(plugin, "fsdp_version", 1) == 2:
        dry.choose("sharded_modules", untied_embeddings(model))


def _cast(dtype: torch.dtype, _: Module, args: Any, kwargs: Any) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, cast, (args, kwargs))
