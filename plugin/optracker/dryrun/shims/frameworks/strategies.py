"""What Lightning's Trainer and Fabric share: their choice of devices, strategy and precision."""

import os
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import Module

from optracker.capture.fake.tensor import CUDA
from optracker.capture.inspection import dtype_name
from optracker.dryrun.patches import Patches, named_arguments
from optracker.dryrun.shims.bitsandbytes import quantize
from optracker.dryrun.shims.frameworks.meshes import device_mesh
from optracker.dryrun.shims.frameworks.sharding import choose_units, materialize, selected
from optracker.dryrun.sites import Call
from optracker.dryrun.state import DryState
from optracker.errors import OpTrackerError, did_you_mean
from optracker.jobs import JobSpec
from optracker.jobs.fp8 import from_transformer_engine
from optracker.jobs.lightning import PRECISION_PLUGIN, STRATEGIES, from_strategy, fsdp_keywords
from optracker.parsing import PRECISIONS
from optracker.what_ifs import WhatIfs

_TRUE = {"bfloat16": "bf16-true", "float16": "16-true", "float32": "32-true"}
_NEED_PACKAGES = ("BitsandbytesPrecision", "TransformerEnginePrecision")
_TRANSFORMER_ENGINE = {"transformer-engine": "bf16-true", "transformer-engine-float16": "16-true"}


def keep_arguments(package: Any, patches: Patches, dry: DryState) -> None:
    """Let the classes that need a GPU machine's packages do no more than keep their arguments."""

    def keep(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        self.given = SimpleNamespace(**named_arguments(original, self, *args, **kwargs))
        if isinstance(self, package.strategies.DeepSpeedStrategy):
            self.config = _deepspeed_config(self.given)
            dry.note_call("strategy", Call.making(self))
            dry.spec |= JobSpec(arguments={"takes_stage": not self.given.config})

    for name in ("FSDPStrategy", "ModelParallelStrategy"):

        @patches.wrap(getattr(package.strategies, name), "__init__")
        def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
            dry.note_call("strategy", Call.making(self))
            original(self, *args, **kwargs)

    plugins = [getattr(package.plugins, name) for name in _NEED_PACKAGES]
    for kind in (package.strategies.DeepSpeedStrategy, *plugins):
        patches.wrap(kind, "__init__")(keep)


class Hardware:
    """Reads what a Trainer or a Fabric was asked for, and gives it the pretended GPU in its place.

    Attributes:
        arguments: Those that replace the job's own.
        world_size: The processes that the job asked for.
    """

    def __init__(self, package: Any, given: dict[str, Any], dry: DryState) -> None:
        self.package, self._dry = package, dry
        self._quantization: Any = None
        self._fp8 = JobSpec()
        self._asked = self._strategy(given.get("strategy", "auto"))
        plugins = given.get("plugins") or []
        plugins = list(plugins) if isinstance(plugins, list | tuple) else [plugins]
        self._precision = self._read_precision(given.get("precision"), plugins)
        if self._is("DeepSpeedStrategy"):
            dry.spec |= STRATEGIES["DeepSpeedStrategy"].left_of(vars(self._asked.given))
            self._precision = str(from_strategy(self._asked, self._precision).precision)
        if self._asked is not None and "lightning" not in type(self._asked).__module__:
            dry.cannot_model(type(self._asked).__name__)  # its code does not run here
        if isinstance(name := given.get("strategy", "auto"), str):
            dry.spec |= JobSpec(arguments={"strategy": name})
        if given.get("accelerator") in ("cpu", "mps"):
            dry.spec |= JobSpec(arguments={"accelerator": given["accelerator"]})
        self._nodes = _count("num_nodes", given.get("num_nodes", 1))
        self._devices = _devices(given.get("devices", "auto"), dry)
        self.world_size = self._devices * self._nodes
        self._stand_in = self._single_device()
        self.arguments = {
            "accelerator": self._accelerator(),
            "devices": 1,
            "num_nodes": 1,
            "strategy": self._stand_in,
            "precision": None,
            "plugins": [self._precision_plugin()],
        }

    def start(self) -> None:
        """The job's processes would start now."""
        dry = self._dry
        precision = None if self._precision == "32-true" else self._precision  # it may autocast
        dry.spec |= JobSpec(world_size=self.world_size, nodes=self._nodes, precision=precision)
        dry.spec |= self._fp8
        if self.world_size > 1:
            torch.distributed.init_process_group()
        if self._is("ModelParallelStrategy"):
            sizes = self._asked._data_parallel_size, self._asked._tensor_parallel_size
            automatic = self._nodes, self._devices
            shape = [
                a if size == "auto" else size for size, a in zip(sizes, automatic, strict=True)
            ]
            if shape[0] * shape[1] != self.world_size:
                raise OpTrackerError(
                    f"ModelParallelStrategy: {shape[0]} data-parallel times {shape[1]} "
                    f"tensor-parallel ranks are not the {self.world_size} GPUs of the job. "
                    f"Set optracker.gpus={shape[0] * shape[1]}, or change the sizes."
                )
            self._stand_in.device_mesh = device_mesh(
                dry, shape, ("data_parallel", "tensor_parallel")
            )
        self._stand_in.distributed_sampler_kwargs = {"num_replicas": dry.ranks, "rank": 0}

    def take(self, model: Module) -> Module:
        """Note how the strategy would wrap the finished model."""
        asked, dry = self._asked, self._dry
        dry.is_set_up = True
        if hasattr(asked, "_parallelize_fn"):
            model = asked._parallelize_fn(model, self._stand_in.device_mesh)
        materialize(model)
        if (given := self._quantization) is not None:
            kind = "int8" if given.mode.startswith("int8") else "nf4"
            quantize(dry, model, kind, None, given.ignore_modules or ())
        default_policy = None
        if self._is("FSDPStrategy"):
            choose_units(dry, model, fsdp_keywords(asked).get("auto_wrap_policy"))
            policy = asked._activation_checkpointing_kwargs
            dry.checkpoint(selected(model, policy.get("auto_wrap_policy")))
            dry.checkpoint(filter(policy.get("check_fn", lambda _: False), model.modules()))
            with suppress(ValueError):  # it has none for fp64
                plugin = self.package.plugins.FSDPPrecision(self._precision)
                default_policy = plugin.mixed_precision_config
        dry.spec |= from_strategy(asked, self._precision, default_policy)
        return model

    def _is(self, *kinds: str) -> bool:
        return isinstance(self._asked, tuple(getattr(self.package.strategies, k) for k in kinds))

    def _strategy(self, strategy: Any) -> Any:
        if not isinstance(strategy, str):
            return strategy
        strategies, name = self.package.strategies, strategy.lower()
        registry = getattr(strategies, "StrategyRegistry", None) or strategies.STRATEGY_REGISTRY
        if name not in (*registry, "auto"):
            hint = did_you_mean(name, registry)
            raise OpTrackerError(f'strategy: Lightning has no "{strategy}".{hint}')
        return None if name == "auto" or name.startswith(("ddp", "single")) else registry.get(name)

    def _read_precision(self, precision: Any, plugins: list[Any]) -> str:
        kinds = self.package.plugins
        plugins = [*plugins, getattr(self._asked, "_precision_plugin", None)]
        plugin = next((p for p in plugins if isinstance(p, kinds.Precision)), None)
        if given := getattr(plugin, "given", None):
            self._dry.spec |= PRECISION_PLUGIN.left_of(vars(given))
        elif plugin is not None and "lightning" in type(plugin).__module__:
            self._dry.spec |= PRECISION_PLUGIN.left_in(plugin)
        if isinstance(plugin, kinds.BitsandbytesPrecision):
            self._quantization = plugin.given
            return _TRUE[dtype_name(plugin.given.dtype or torch.bfloat16)]
        if isinstance(plugin, kinds.TransformerEnginePrecision):
            self._fp8 = from_transformer_engine(plugin.given.recipe)
            return _TRUE[dtype_name(plugin.given.weights_dtype)]
        if precision in _TRANSFORMER_ENGINE:
            self._fp8 = from_transformer_engine()
            return _TRANSFORMER_ENGINE[precision]
        if plugin is not None and "lightning" not in type(plugin).__module__:
            self._dry.cannot_model(type(plugin).__name__)
        return WhatIfs(precision=getattr(plugin, "precision", precision)).precision or "32-true"

    def _precision_plugin(self) -> Any:
        kinds = self.package.plugins
        if PRECISIONS[self._precision][1] is None and self._precision != "32-true":
            is_double = self._precision == "64-true"
            return kinds.DoublePrecision() if is_double else kinds.HalfPrecision(self._precision)
        plugin = kinds.Precision()
        plugin.precision = self._precision
        if half := PRECISIONS[self._precision][1]:
            plugin.forward_context = lambda: torch.autocast("cuda", getattr(torch, half))
        return plugin

    def _accelerator(self) -> Any:
        accelerator = import_module(f"{self.package.__name__}.accelerators").CPUAccelerator()
        accelerator.setup_device = lambda _: None  # it would refuse the GPU
        return accelerator

    def _single_device(self) -> Any:
        """A one-device strategy that reports the job's world size, and splits data by it."""
        hardware = self
        base: Any = import_module(f"{self.package.__name__}.strategies").SingleDeviceStrategy

        fabric = "lightning.fabric" if "." in self.package.__name__ else "lightning_fabric"
        gather = import_module(f"{fabric}.utilities.distributed")._all_gather_ddp_if_available

        class StandIn(base):  # type: ignore[misc]
            world_size = property(lambda _: hardware.world_size, lambda *_: None)
            is_distributed = hardware.world_size > 1
            num_nodes = property(lambda _: hardware._nodes, lambda *_: None)
            num_processes = hardware._devices
            distributed_sampler_kwargs = None
            root_device = CUDA

            def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
                return gather(tensor, group=group, sync_grads=sync_grads)

            def setup(self, trainer: Any) -> None:
                hardware.take(self.model)
                super().setup(trainer)

        return StandIn("cpu")


def _deepspeed_config(given: Any) -> Any:
    if config := given.config or os.environ.get("PL_DEEPSPEED_CONFIG_PATH"):
        return config
    names = (
        "stage",
        "contiguous_gradients",
        "overlap_comm",
        "reduce_bucket_size",
        "sub_group_size",
    )
    zero = {name: getattr(given, name) for name in names}
    if given.offload_optimizer:
        zero["offload_optimizer"] = {"device": given.offload_optimizer_device}
    if given.offload_parameters:
        zero["offload_param"] = {"device": given.offload_params_device}
    return {
        "zero_optimization": zero if given.zero_optimization else {},
        "activation_checkpointing": {"cpu_checkpointing": given.cpu_checkpointing},
    }


def _devices(devices: Any, dry: DryState) -> int:
    if str(devices).strip() in ("auto", "-1"):
        return dry.visible_gpus
    if isinstance(devices, str) and "," in devices:
        devices = [index for index in devices.split(",") if index.strip()]
    is_list = hasattr(devices, "__len__") and not isinstance(devices, str)
    return _count("devices", len(devices) if is_list else devices)


def _count(name: str, value: Any) -> int:
    if not str(value).strip().isdecimal() or not 1 <= int(value) <= 2**20:
        raise OpTrackerError(f"{name}: expected a whole number from 1 to 1,048,576, not {value!r}.")
    return int(value)
