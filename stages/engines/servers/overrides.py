"""The overrides that travel to a server's ranks, to open the subscribers there."""

import os
import re
from collections.abc import Sequence

from refit.pipeline.config.compose import compose, resolved
from refit.pipeline.errors import ConfigError

PATHS = ("uri", "seed", "spill_dir", "cache_dir", "control.token_file", "control.ca_file")
_PLAIN = re.compile(r"(?!hydra)([a-z][\w.]*|\+branches)=[^{]*", re.DOTALL)


def for_ranks(overrides: Sequence[str]) -> list[str]:
    """The same overrides with local paths made absolute, because the ranks have another working directory."""
    check_plain(overrides)
    config = compose(overrides)
    typed = {key: str(resolved(config, key) or "") for key in PATHS}
    paths = {key: os.path.expanduser(path) for key, path in typed.items() if path and "://" not in path}
    # A path that is not here may be one on the server's machine. A history may just not have begun yet.
    absolute = {key: os.path.abspath(path) for key, path in paths.items() if key == "uri" or os.path.exists(path)}
    changed = {key: path for key, path in absolute.items() if path != typed[key]}
    kept = [override for override in overrides if override.partition("=")[0] not in changed]
    return [*kept, *(f"{key}={path}" for key, path in changed.items())]


def check_plain(overrides: Sequence[str]) -> None:
    """Overrides reach the ranks over the network, and Hydra would import whatever a `_target_` names.

    A stage is therefore chosen by its name, among those of the packages that are installed beside the engine.
    """
    for override in overrides:
        if not _PLAIN.fullmatch(override) or "_target_" in override:
            raise ConfigError(
                f"A server takes only plain key=value overrides, with no _target_, ${{...}} or braces, but one sets "
                f"{override.partition('=')[0]!r}."
            )
