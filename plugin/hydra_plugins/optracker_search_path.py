"""Lets any Hydra app put the `optracker` group in its defaults list."""

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.plugins.search_path_plugin import SearchPathPlugin

from optracker.integrations.folders import config_folder
from optracker.settings import SETTINGS

_DEFAULTS = {name: declaration.default for name, declaration in SETTINGS.items()}
ConfigStore.instance().store("optracker_settings", _DEFAULTS, provider="optracker")


class OpTrackerSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        search_path.append(provider="optracker", path=f"file://{config_folder() / 'public'}")
