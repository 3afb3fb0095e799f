"""The model, its data, its Trainer and our settings, built from a composed config."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig

from optracker.errors import OpTrackerError, did_you_mean
from optracker.files import working_folder
from optracker.integrations.hydra.configs import plain, settings_of
from optracker.integrations.lightning.packages import lightning_classes, package_of

_VALUE_TYPES = {int: (int,), float: (int, float), bool: (bool,)}


class Workload:
    """The model, data and Trainer that a Hydra config describes.

    Attributes:
        name: The name of the model's class.
        model, data, trainer: The arguments that each is built from.
    """

    def __init__(self, config: DictConfig) -> None:
        self.settings = settings_of(config)
        self.model, self.data, self.trainer = (
            plain(config, k) for k in ("model", "data", "trainer")
        )
        self.name = str(self.model.get("_target_")).rpartition(".")[2]

    def make_module(self) -> Any:
        module = _build("model", self.model)
        if not isinstance(module, lightning_classes("LightningModule")):
            kind = type(module).__name__
            raise OpTrackerError(f"model._target_ must give a LightningModule, not a {kind}.")
        return module

    def make_data(self, module: Any) -> Any:
        """The configured data, or None if the model brings its own."""
        if self.data:
            return _build("data", self.data)
        bases = lightning_classes("LightningModule")
        if any(type(module).train_dataloader is base.train_dataloader for base in bases):
            raise OpTrackerError(
                f"{self.name} has no train_dataloader. Add one, or set data._target_ to a "
                "LightningDataModule or a function that returns a DataLoader."
            )
        return None

    def make_trainer(self, module: Any, **changes: Any) -> Any:
        package = package_of(module)
        check_arguments("trainer", package.Trainer, self.trainer)
        if self.trainer.get("accumulate_grad_batches", 1) < 1:
            raise OpTrackerError("trainer.accumulate_grad_batches: expected a number from 1 up.")
        arguments = {"logger": False} | instantiate(self.trainer, _convert_="all") | changes
        refusal = package.utilities.exceptions.MisconfigurationException
        try:
            return package.Trainer(**arguments)
        except (refusal, ValueError, TypeError) as error:
            raise OpTrackerError(f"trainer: {error}") from None


def _build(section: str, config: Mapping[str, Any]) -> Any:
    path = config.get("_target_")
    if not isinstance(path, str):
        raise OpTrackerError(f"Set {section}._target_ to a class, such as my_file.MyClass.")
    folder = str(working_folder())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        target = get_object(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        raise OpTrackerError(f'{section}._target_: cannot import "{path}": {cause}') from None
    check_arguments(section, target, config)
    try:
        return instantiate(config, _convert_="all")
    except InstantiationException as error:
        raise error.__cause__ or error from None


def check_arguments(section: str, target: Callable[..., Any], given: Mapping[str, Any]) -> None:
    """A constructor's signature is the type of its config."""
    if not callable(target):
        raise OpTrackerError(f"{section}._target_ must be a class or a function.")
    parameters = inspect.signature(target).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    for key, value in given.items():
        if key not in parameters and not (takes_any or key.startswith("_")):
            hint = did_you_mean(key, parameters) or f" It takes {', '.join(parameters) or 'none'}."
            raise OpTrackerError(f"{section}.{key}: {target.__name__} has no such argument.{hint}")
        annotation = parameters[key].annotation if key in parameters else None
        if annotation in (int, float, bool) and type(value) not in _VALUE_TYPES[annotation]:
            raise OpTrackerError(f"{section}.{key}: expected {annotation.__name__}, not {value!r}.")
    for name, parameter in parameters.items():
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and parameter.default is parameter.empty and not {name, "_args_"} & set(given):
            raise OpTrackerError(
                f"{target.__name__} needs an argument: set {section}.{name}=VALUE."
            )
