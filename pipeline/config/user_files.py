"""Reading a user's YAML files as editors really save them.

Hydra's own reader takes only UTF-8, and behind a byte-order mark it silently misses the `# @package` line.
"""

import io
import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from refit.pipeline.errors import ConfigError

_SCHEME, _ROOT = "refit-file", "refit_with_user_config"
_PACKAGE = re.compile(r"#\s*@package\s+(\S+)\s*(#.*)?")


class UserConfigSource(FileConfigSource):
    @staticmethod
    def scheme() -> str:
        return _SCHEME

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        text = _read(path)
        stream = io.StringIO(text)  # errors in a stream quote no text, which could be a secret
        try:
            config = OmegaConf.load(stream)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            advice = " YAML takes spaces, not tabs." if "\\t" in str(error.problem) else ""
            raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}.{advice}") from None
        except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
            raise ConfigError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None
        if not isinstance(config, DictConfig):
            raise ConfigError(f"{path} holds a list, where `key: value` lines are expected.")
        return ConfigResult(self.provider, self.full_path(), config, {"package": _package(text, path)})


def searching(overrides: Sequence[str], config_dir: str | None = None) -> list[str]:
    """The same overrides, with `config_dir` and the folders of `hydra.searchpath` read by `UserConfigSource`."""
    places, rest = [], []
    if config_dir is not None:
        if not os.path.isdir(folder := os.path.abspath(os.path.expanduser(config_dir))):
            raise ConfigError(f"The config folder {folder} does not exist.")
        places.append(folder)
    for override in overrides:
        if override.lstrip("+").startswith("hydra.searchpath="):
            value = OverridesParser.create().parse_override(override).value()
            places += map(str, value if isinstance(value, list) else [value])
        else:
            rest.append(override)
    if not places:
        return rest
    Plugins.instance().register(UserConfigSource)
    places = [place.removeprefix("file://") for place in places]
    quoted = (QuotedString(own if "://" in own else f"{_SCHEME}://{own}", Quote.single) for own in places)
    return [f"hydra.searchpath=[{','.join(own.with_quotes() for own in quoted)}]", *rest]


def main_config(name: str | None, config_dir: str | None) -> str:
    """The name of a config that lays the user's file `name` over ours, whether or not that file says to."""
    if name is None:
        return "config"
    source = UserConfigSource("user", os.path.expanduser(config_dir or "."))
    if config_dir is None or not source.is_config(name):
        raise ConfigError(f"There is no config {name!r} in {config_dir or 'reach'}. Give --config-dir its folder.")
    if name.removesuffix(".yaml") == "config":
        raise ConfigError(f"Refit's own config is called config too. Give {config_dir}/config.yaml another name.")
    defaults = OmegaConf.select(source.load_config(name).config, "defaults") or ()
    includes_ours = {"config", "/config"} & set(map(str, defaults))
    ConfigStore.instance().store(_ROOT, {"defaults": [name] if includes_ours else ["config", name]}, provider="refit")
    return _ROOT


def _read(path: Path) -> str:
    try:
        data = path.read_bytes().removesuffix(b"\x1a")
        text = yaml.reader.Reader(data).prefix(len(data)).strip("\ufeff\0")
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path} is not UTF-8 text, at position {error.position}. Save it as UTF-8.") from None
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines())  # PyYAML refuses a tab at the end of a line


def _package(text: str, path: Path) -> str | None:
    """Hydra's header, anywhere among the comments that open the file."""
    opening = True
    for number, line in enumerate(text.split("\n"), 1):
        if found := _PACKAGE.fullmatch(line.strip()):
            if not opening:
                raise ConfigError(f"{path}, line {number}: `# @package` counts only above the first key. Move it up.")
            return found[1]
        opening &= line.strip() in ("", "---") or line.lstrip().startswith("#")
    return None
