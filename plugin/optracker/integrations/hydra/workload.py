"""The model, its data and our settings, built from a composed config."""

import inspect
import operator
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from lightning_utilities.core.apply_func import apply_to_collection
from omegaconf import DictConfig

from optracker.dryrun.shims.loaders import check_batch_size
from optracker.errors import OpTrackerError, did_you_mean
from optracker.files import working_folder
from optracker.integrations.hydra.configs import compose_config, plain, settings_of
from optracker.integrations.lightning.packages import lightning_classes
from optracker.integrations.steps.batches import batch_size_of

_VALUE_TYPES = {int: (int,), float: (int, float), bool: (bool,)}


class Workload:
    """One job of the configs. `make_module` and `make_batch` are what `dry_run` takes.

    Attributes:
        name: The model's class.
        trainer: The arguments for Lightning's Trainer.
        batches_per_epoch: Known once a batch has been made, if the loader has a length.
    """

    def __init__(self, config: DictConfig) -> None:
        self.settings = settings_of(config)
        self.trainer = plain(config, "trainer")
        self._model = plain(config, "model")
        self._data = plain(config, "data")
        self.name = str(self._model.get("_target_")).rpartition(".")[2]
        self.batches_per_epoch: int | None = None
        self._module: Any = None
        self._batch: Any = None

    @classmethod
    def compose(
        cls, overrides: Sequence[str], config_dir: str | os.PathLike[str] | None = None
    ) -> "Workload":
        return cls(compose_config(overrides, config_dir))

    def make_module(self) -> Any:
        module = _build("model", self._model)
        if not isinstance(module, lightning_classes("LightningModule")):
            kind = type(module).__name__
            raise OpTrackerError(f"model._target_ must give a LightningModule, not a {kind}.")
        self._module = module
        return module

    def make_data(self) -> Any:
        """The configured data, or None if the model brings its own."""
        if self._data:
            return _build("data", self._data)
        module = self.make_module() if self._module is None else self._module
        bases = lightning_classes("LightningModule")
        if any(type(module).train_dataloader is base.train_dataloader for base in bases):
            raise OpTrackerError(
                f"{self.name} has no train_dataloader. Add one, or set data._target_ to a "
                "LightningDataModule or a function that returns a DataLoader."
            )
        return None

    def make_batch(self, batch_size: int | None = None) -> Any:
        """Tensors shaped like the first training batch, or like one of `batch_size`."""
        batch = self._first_batch()
        own_size = self.batch_size or 1

        def resized(tensor: torch.Tensor) -> torch.Tensor:
            if batch_size is None or tensor.shape[:1] != (own_size,):
                return tensor.clone()
            if tensor.is_floating_point():
                return torch.empty((batch_size, *tensor.shape[1:]), dtype=tensor.dtype)
            return tensor[torch.arange(batch_size) % own_size]  # models read masks and lengths

        return apply_to_collection(batch, torch.Tensor, resized, allow_frozen=True)

    @property
    def batch_size(self) -> int | None:
        """The data's own. Ask after a dry run: before one, the model may be built for real."""
        return batch_size_of(self._first_batch())

    def check_batch_size(self) -> None:
        """Before a dry run loads one for real."""
        for section in (self._model, self._data):
            check_batch_size(section.get("batch_size"))

    def _first_batch(self) -> Any:
        if self._batch is None:
            if not self._data and self._module is None:
                self.make_module()
            # A loader needs real values, and fake tensors reach no further than their own thread.
            with ThreadPoolExecutor(1) as thread:
                self._batch = thread.submit(self._load_batch).result()
        return self._batch

    def _load_batch(self) -> Any:
        data = self.make_data()
        source = self._module if data is None else data
        if hasattr(source, "train_dataloader"):
            source.prepare_data()
            if data is not None:  # a module's own setup is for whoever runs it
                source.setup("fit")
            source = source.train_dataloader()
        self.batches_per_epoch = operator.length_hint(source) or None
        for batch in source:
            return batch
        raise OpTrackerError("The training data holds no batch.")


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
