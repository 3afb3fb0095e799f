"""Experiment trackers start no run."""

from typing import Any

from optracker.dryrun.patches import Patches
from optracker.dryrun.shims.registry import shim
from optracker.dryrun.state import DryState

_MLFLOW_VERBS = (
    "log_",
    "set_",
    "start_",
    "end_",
    "create_",
    "register_",
    "delete_",
    "autolog",
    "active_run",
)


class Inert:
    """Takes any call, and has any attribute."""

    def __call__(self, *_: Any, **__: Any) -> "Inert":
        return self

    __enter__ = __getitem__ = __setitem__ = __call__

    def __getattr__(self, name: str) -> "Inert":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __exit__(self, *_: Any) -> None:
        pass


@shim("wandb", is_guard=True)
def _wandb(wandb: Any, patches: Patches, dry: DryState) -> None:
    """Use wandb's disabled mode, which keeps the config that scripts read their settings from."""
    patches.answer(wandb, "login", True)
    patches.wrap(wandb, "init", aliases=True)(
        lambda init, *a, **k: init(*a, **k | {"mode": "disabled"})
    )


@shim("mlflow", is_guard=True)
def _mlflow(mlflow: Any, patches: Patches, dry: DryState) -> None:
    for owner in (mlflow, mlflow.MlflowClient):
        names = {name for name in vars(owner) if name.startswith(_MLFLOW_VERBS)}
        patches.answer(owner, " ".join(names | {"log_metric"}), Inert(), aliases=owner is mlflow)
    patches.answer(mlflow.MlflowClient, "__init__")


@shim("mlflow.pytorch", "mlflow.transformers", is_guard=True)
def _mlflow_flavours(flavour: Any, patches: Patches, dry: DryState) -> None:
    patches.answer(flavour, "autolog log_model save_model", Inert())


@shim("torch.utils.tensorboard", "tensorboardX", is_guard=True)
def _tensorboard(module: Any, patches: Patches, dry: DryState) -> None:
    methods = [name for name in vars(module.SummaryWriter) if name.startswith("add_")]
    patches.answer(module.SummaryWriter, " ".join(["__init__", "flush", "close", *methods]))
