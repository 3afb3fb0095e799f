"""The overrides before a script: our settings, where its run goes, and its Trainer's arguments."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optracker.errors import OpTrackerError
from optracker.integrations.hydra.configs import compose_config, logger_of, plain, settings_of
from optracker.settings import Settings


class ScriptOptions(NamedTuple):
    """The overrides that come before a script's name.

    Attributes:
        overrides: The settings that were given, as OPTRACKER_OVERRIDES takes them. They beat those
            of a callback in the script, and leave its others alone.
        logger: The `logger` group, as keywords of `Destination.new`.
    """

    overrides: str
    logger: dict[str, str | None]
    trainer: dict[str, Any]

    def settings(self, coded: Settings | None = None) -> Settings:
        return (coded or Settings()).with_overrides(self.overrides).with_overrides()


def read_options(
    overrides: Sequence[str], config_dir: str | None, groups: Sequence[str]
) -> ScriptOptions:
    keys = [override.partition("=")[0].lstrip("+~") for override in overrides]
    for key, override in zip(keys, overrides, strict=True):
        if key.partition(".")[0] not in groups or key == "trainer":
            ours = f' Did you mean "optracker.{override}"?' if key in Settings.names() else ""
            raise OpTrackerError(
                f'"{override}" comes before the script, so it is for optracker, which takes '
                f"{', '.join(f'{group}.KEY=VALUE' for group in groups)}.{ours} "
                "The script's own arguments go after it."
            )
    if not overrides and config_dir is None:
        return ScriptOptions("", {"run_name": None}, {})
    config = compose_config(overrides, config_dir)
    settings_of(config)  # a wrong one is refused before the script starts
    defaults, trainer = plain(compose_config([]), "optracker"), plain(config, "trainer")
    given = {
        key: value
        for key, value in plain(config, "optracker").items()
        if value != defaults.get(key) or f"optracker.{key}" in keys
    }
    if given.get("output_dir"):  # the script may move to another folder
        given["output_dir"] = str(Path(str(given["output_dir"])).expanduser().absolute())
    return ScriptOptions(
        " ".join(f"{key}={_as_typed(value)}" for key, value in given.items()),
        logger_of(config),
        {key: value for key, value in trainer.items() if f"trainer.{key}" in keys},
    )


def _as_typed(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_as_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_typed, value))}]"
    return "'" + value.replace("'", r"\'") + "'" if isinstance(value, str) else json.dumps(value)
