"""Composing the Hydra configs, for every command that takes overrides."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from optracker.errors import OpTrackerError, did_you_mean
from optracker.errors.redaction import remember_config, remember_overrides
from optracker.integrations.folders import config_folder
from optracker.integrations.mlflow.runs import Destination
from optracker.parsing import whole_number
from optracker.settings import Settings

CONFIG_NAME = "train"
PARENTS_OVERRIDES = "OPTRACKER_TRAIN_OVERRIDES"
"""Brings a job's overrides to DDP's children. Other users could read them on a command line."""

# These keys are a constructor's arguments, or names of the user's choice, so no file lists them
# all. They need no "+": what is built from them says which ones it does not know.
_OPEN_KEY = re.compile(r"^\+*(?=(?:model|data|trainer|optracker)\.[^=]+=)")

# Hydra would read 200.000 as the number 200.
_GROUPED_DIGITS = re.compile(
    r"\+*optracker\.(total_steps|every_n_steps|batch_size|accumulation)=\d+\.\d{3}"
)


def compose_config(
    overrides: Sequence[str], config_dir: str | os.PathLike[str] | None = None
) -> DictConfig:
    try:
        with hydra_session():
            config = compose(CONFIG_NAME, completed(overrides, config_dir))
    except UnicodeDecodeError as error:
        raise OpTrackerError(f"A config file is not UTF-8 ({error}). Save it as UTF-8.") from None
    # Another key may refer to a secret, and then holds it under an innocent name.
    remember_config(OmegaConf.to_container(config), "")
    return config


@contextmanager
def hydra_session() -> Iterator[Any]:
    """Hydra, set up on our configs, with its complaints turned into ours."""
    try:
        with initialize_config_dir(str(config_folder()), job_name="train", version_base="1.3"):
            yield GlobalHydra.instance().hydra
    except (HydraException, OmegaConfBaseException, YAMLError) as error:
        raise OpTrackerError(_explanation(error)) from None


def completed(overrides: Sequence[str], config_dir: str | os.PathLike[str] | None) -> list[str]:
    """The user's overrides, as Hydra needs them."""
    remember_overrides(overrides)
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    added = ["model=own"] if "model._target_" in keys and "model" not in keys else []
    if "trainer.max_epochs" in keys and keys.isdisjoint({"trainer", "trainer.max_steps"}):
        added.append("trainer.max_steps=-1")  # or the demo's 10 steps would end the run
    for override in filter(_GROUPED_DIGITS.fullmatch, overrides):
        try:
            whole_number(override.partition("=")[2])
        except OpTrackerError as error:
            raise OpTrackerError(f"{override.partition('=')[0]}: {error}") from None
    if config_dir is not None:
        folder = Path(config_dir).expanduser().resolve()
        if not folder.is_dir():
            raise OpTrackerError(f'The config folder "{config_dir}" does not exist.')
        quoted = folder.as_posix().replace("'", r"\'")
        added.append(f"hydra.searchpath=['file://{quoted}']")
    return added + [_OPEN_KEY.sub("++", _versions_quoted(override)) for override in overrides]


def _versions_quoted(override: str) -> str:
    """Hydra would read version 2.10 as the number 2.1."""
    if not override.lstrip("+").startswith("optracker.torch_version="):
        return override
    return re.sub(r"(?<=[=,])\s*(\d+\.\d+)\s*(?=,|$)", r"'\1'", override)


def plain(config: DictConfig, key: str) -> dict[str, Any]:
    """A section of the config as plain containers, with its interpolations resolved."""
    try:
        section = config[key]
        if not isinstance(section, DictConfig):
            raise OpTrackerError(
                f'"{key}" must be a mapping, not {section!r}. Set {key}.KEY=VALUE.'
            )
        values = OmegaConf.to_container(section, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise OpTrackerError(_explanation(error)) from None
    remember_config(values, key)
    return cast(dict[str, Any], values)


def settings_of(config: DictConfig) -> Settings:
    values = plain(config, "optracker")
    values.pop("_target_", None)
    return Settings.from_mapping(values)


def logger_of(config: DictConfig) -> dict[str, str | None]:
    """The `logger` group, as keywords of `Destination.new`."""
    return {key: value and str(value) for key, value in plain(config, "logger").items()}


def destination_of(config: DictConfig, run_name: str) -> Destination:
    """The destination of a new run, as the `logger` group gives it."""
    logger = logger_of(config)
    return Destination.new(run_name, logger.get("tracking_uri"), logger.get("experiment_name"))


def _explanation(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, OverrideParseException):
        return (
            f'The override "{error.override.lstrip("+")}" is malformed. Write key=value, as in '
            "'optracker.steps=[3, 4]', and quote a value that holds brackets, = or other scripts."
        )
    if isinstance(error, MissingConfigException) and error.options:
        name = str(error.missing_cfg_file)
        hint = did_you_mean(name.rpartition("/")[2], error.options)
        return f'There is no config "{name}".{hint} The choices are {", ".join(error.options)}.'
    if first_line.startswith("Ambiguous value"):
        return f"{first_line.replace('++', '')}. Add -m for a sweep, or brackets for a list."
    if isinstance(error, OmegaConfBaseException):
        return first_line
    return " ".join(str(error).split())
