"""Stages and stores from other installed packages.

A package names its folder of YAML files in the entry point group `refit.configs`. Those files then join ours, so a
name such as `transfer=http` means the same in a script, on the command line and inside an inference server.
"""

import logging
from functools import cache
from importlib.metadata import entry_points
from importlib.resources import files
from importlib.resources.abc import Traversable

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

OURS = "refit.conf"


class InstalledConfigs(SearchPathPlugin):
    """Puts the registered packages after ours on the search path, so that none can replace a built-in name."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if any(place.path == f"pkg://{OURS}" for place in search_path.get_path()):  # and not a host program's own
            for package in _registered():
                search_path.append(package, f"pkg://{package}")


def register_installed() -> None:
    """Call this before Hydra is initialised."""
    Plugins.instance().register(InstalledConfigs)
    folders = [folder / "store" / "schemes" for folder in _registered().values()]
    names = {file.name for folder in folders if folder.is_dir() for file in folder.iterdir()}
    schemes = sorted(name.removesuffix(".yaml") for name in names if name.endswith(".yaml"))
    # A uri's scheme picks the store, so every registered one is part of every config.
    defaults = [{f"/store/schemes@store.schemes.{scheme}": scheme} for scheme in schemes]
    ConfigStore.instance().store("stores", {"defaults": defaults}, "refit_installed", "_global_", "refit")


@cache
def _registered() -> dict[str, Traversable]:
    found = {}
    for entry in sorted(entry_points(group="refit.configs"), key=lambda entry: entry.name):
        try:
            found[entry.module] = files(entry.module)
        except Exception as error:  # one broken package must not stop those who do not use it
            logging.getLogger("refit").warning("The configs of %s cannot be loaded: %r", entry.name, error)
    return found
