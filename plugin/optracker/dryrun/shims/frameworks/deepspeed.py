"""`deepspeed.initialize`: its config is read, and its engine trains the whole model on one rank."""

import argparse
from importlib import import_module
from itertools import chain, repeat
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_map_only

from optracker.capture.fake.memory import GPU
from optracker.capture.fake.tensor import CUDA
from optracker.capture.fake.values import caller
from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.frameworks import deepspeed_pipeline
from optracker.dryrun.shims.frameworks.distributed import Replica
from optracker.dryrun.shims.frameworks.sharding import materialize
from optracker.dryrun.shims.gpu.packages import STAND_INS, Package
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState
from optracker.jobs import JobSpec
from optracker.jobs.deepspeed import from_deepspeed, loaded
from optracker.jobs.spec import is_kind
from optracker.parsing import PRECISIONS

_MICRO_BATCH = "train_micro_batch_size_per_gpu"


class EngineStandIn(Replica):
    """Stands in for DeepSpeed's engine. What it lacks is looked up on the model."""

    local_rank = global_rank = 0
    device = CUDA

    def __init__(self, module: Module, config: Any, world_size: int, ranks: int) -> None:
        super().__init__()
        self._modules["module"], self._moves_inputs = module, False
        self.config, self.world_size, self.micro_steps = config, world_size, 0
        total, size, batches = (
            value if isinstance(value := config.get(name), int) else None
            for name in ("train_batch_size", _MICRO_BATCH, "gradient_accumulation_steps")
        )
        self._batches = batches or (total // (size * ranks) if total and size else 1)
        self._size = size or (total or ranks) // (self._batches * ranks)
        self.dp_world_size = ranks
        self.optimizer: Any = None

    def backward(self, loss: torch.Tensor, **_: Any) -> torch.Tensor:
        (loss / self._batches).backward()
        return loss

    def step(self, **_: Any) -> None:
        if self.is_gradient_accumulation_boundary():
            if limit := self.config.get("gradient_clipping"):
                torch.nn.utils.clip_grad_norm_(self.parameters(), 1.0 if limit == "auto" else limit)
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.micro_steps += 1

    def is_gradient_accumulation_boundary(self) -> bool:
        return (self.micro_steps + 1) % self._batches == 0

    def gradient_accumulation_steps(self) -> int:
        return self._batches

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._size

    def train_batch_size(self) -> int:
        return self._size * self._batches * self.dp_world_size

    def fp16_enabled(self) -> bool:
        return next(self.parameters()).dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return next(self.parameters()).dtype == torch.bfloat16

    def save_checkpoint(self, *_: Any, **__: Any) -> bool:
        return True

    def load_checkpoint(self, *_: Any, **__: Any) -> tuple[None, None]:
        return None, None


class PipelineEngineStandIn(EngineStandIn):
    """Its one stage is the first and the last."""

    stage_id = 0
    data_iterator: Any = None
    module: Any

    def train_batch(self, data_iter: Any = None) -> torch.Tensor:
        self.module.train()
        for _ in range(self._batches):
            loss = self.backward(self._loss(data_iter))
            self.step()
        return loss.detach()

    def eval_batch(self, data_iter: Any, **_: Any) -> Any:
        self.module.eval()
        with torch.no_grad():
            return self._loss(data_iter)

    def _loss(self, data_iter: Any) -> Any:
        batch = self._batch_fn(next(self.data_iterator if data_iter is None else data_iter))
        inputs, labels = tree_map_only(torch.Tensor, lambda tensor: tensor.to(GPU), batch[:2])
        output = self(tuple(inputs) if isinstance(inputs, list) else inputs)
        return self.module.loss_fn(output, labels) if self.module.loss_fn else output

    def _batch_fn(self, batch: Any) -> Any:
        return batch

    def set_batch_fn(self, fn: Any) -> None:
        vars(self)["_batch_fn"] = fn

    def set_dataloader(self, loader: Any) -> None:
        self.data_iterator = _repeating(loader)

    def set_dataiterator(self, iterator: Any) -> None:
        self.data_iterator = iterator

    def is_first_stage(self) -> bool:
        return True

    is_last_stage = is_first_stage


def _repeating(loader: Any) -> Any:
    return chain.from_iterable(repeat(loader))


@shim("deepspeed")
def _deepspeed(deepspeed: Any, patches: Patches, dry: DryState) -> None:
    patches.wrap(deepspeed, "init_distributed")(
        lambda *_, **__: torch.distributed.init_process_group()
    )

    @patches.wrap(deepspeed, "initialize", aliases=True)
    def _(_: Any, args: Any = None, model: Any = None, optimizer: Any = None, **given: Any) -> Any:
        torch.distributed.init_process_group()
        named = given.get("config") or given.get("config_params")
        config = loaded(named or getattr(args, "deepspeed_config", None), "DeepSpeed's config")
        dry.spec |= from_deepspeed(config)
        materialize(model).to(GPU, getattr(torch, PRECISIONS[str(dry.spec.precision)][0]))
        kind = PipelineEngineStandIn if is_kind(model, "PipelineModule") else EngineStandIn
        engine = kind(model, config, dry.world_size, dry.ranks)
        weights = given.get("model_parameters") or model.parameters()
        if optimizer is None:
            optimizer = torch.optim.AdamW(weights, fused=True)
        engine.optimizer = optimizer(weights) if callable(optimizer) else optimizer
        loader = None
        if (data := given.get("training_data")) is not None:
            dry.spec |= JobSpec(arguments={"training_data": True})
            loader = torch.utils.data.DataLoader(
                data,
                engine.train_micro_batch_size_per_gpu(),
                sampler=torch.utils.data.DistributedSampler(data, dry.ranks, 0),
                collate_fn=given.get("collate_fn"),
            )
        if isinstance(engine, PipelineEngineStandIn):
            engine.set_dataloader(loader)
            if (config.get("pipeline") or {}).get("activation_checkpoint_interval"):
                dry.checkpoint(model.children())
        return engine, engine.optimizer, loader, given.get("lr_scheduler")


@shim("deepspeed.ops.adam")
def _optimizers(module: Any, patches: Patches, dry: DryState) -> None:
    """These compile their kernels when they are made."""
    patches.wrap(module, "FusedAdam", "DeepSpeedCPUAdam", aliases=True)(
        lambda _, params, lr=1e-3, *__, **___: torch.optim.AdamW(params, lr, fused=True)
    )


@shim("deepspeed.accelerator.real_accelerator")
def _accelerator(module: Any, patches: Patches, dry: DryState) -> None:
    """The package finds no GPU here, and scripts ask it for the name of their device."""

    @patches.wrap(module, "get_accelerator", aliases=True)
    def _(original: Any) -> Any:
        return original() if caller().startswith("deepspeed") else _GPU


class _Accelerator:
    def device_name(self, index: int | None = None) -> str:
        return "cuda" if index is None else f"cuda:{index}"

    def current_device_name(self) -> str:
        return str(CUDA)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


_GPU = _Accelerator()


def _add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true")
    parser.add_argument("--deepspeed_config")
    return parser


def _fill(module: ModuleType) -> None:
    """The shims above give these names their meaning."""
    names = {
        "deepspeed": ("initialize", "init_distributed"),
        "deepspeed.ops": (),
        "deepspeed.ops.adam": ("FusedAdam", "DeepSpeedCPUAdam"),
        "deepspeed.accelerator": (),
        "deepspeed.pipe": (),
        "deepspeed.utils": (),
    }.get(module.__name__)
    if names is None:
        raise ModuleNotFoundError(f"No module named {module.__name__!r}", name=module.__name__)
    vars(module).update({name: lambda: None for name in names})
    vars(module).update(add_config_arguments=_add_config_arguments, get_accelerator=lambda: _GPU)
    if module.__name__ == "deepspeed":
        vars(module)["PipelineModule"] = import_module("deepspeed.pipe").PipelineModule
    elif module.__name__ == "deepspeed.utils":
        vars(module)["RepeatingLoader"] = _repeating
    elif module.__name__ == "deepspeed.pipe":
        for name in ("PipelineModule", "LayerSpec", "TiedLayerSpec"):
            setattr(module, name, getattr(deepspeed_pipeline, name))


STAND_INS["deepspeed"] = Package("0.18.0", _fill)
