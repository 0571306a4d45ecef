"""Reading a user's YAML files as editors really save them.

Hydra's own reader takes only UTF-8, and behind a byte-order mark it silently misses the `# @package` line.
"""

import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from refit.pipeline.errors import ConfigError

_SCHEME = "refit-file"
_PACKAGE = re.compile(r"#\s*@package\s+(\S+)\s*(#.*)?")
# A word processor's or web page's spaces and quotes. YAML would take them for part of a key or a value.
_LOOKALIKE = re.compile(r"(?:^|[:\-\[,])[ \t]*([\u00a0\u2000-\u200b\u202f\u3000\ufeff\u2018\u201c\u201e])")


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


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # YAML and JSON tell Unicode encodings apart in the same way
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    lines = re.split(r"\r\n|\r|\n", text.removesuffix("\x1a"))
    lines = [line.rstrip() for line in lines]
    for number, line in enumerate(lines, 1):
        if found := _LOOKALIKE.search(re.split(r"""(?:^|\s)#|['"]""", line)[0]):
            raise ConfigError(
                f"{path}, line {number} has U+{ord(found[1]):04X}, which only looks like a space or a quote. "
                "Type a plain one in its place."
            )
    return "\n".join(lines) + "\n"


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
