"""Reading a user's YAML files as editors really save them.

Hydra's own reader takes only UTF-8, and behind a byte-order mark it silently misses the `# @package` line.
"""

import difflib
import io
import json
import logging
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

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
_PLAIN_NODES = ("store", "retention", "snapshot")  # other nodes have a constructor to refuse unknown keys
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


def main_config(name: str, config_dir: str | None) -> str:
    """The name of a config that lays the user's file `name` over ours, whether or not that file says to."""
    source = UserConfigSource("user", os.path.expanduser(config_dir or "."))
    if config_dir is None or not source.is_config(name):
        raise ConfigError(f"There is no config {name!r} in {config_dir or 'reach'}. Give --config-dir its folder.")
    if name.removesuffix(".yaml") == "config":
        raise ConfigError(f"Refit's own config is called config too. Give {config_dir}/config.yaml another name.")
    defaults = OmegaConf.select(source.load_config(name).config, "defaults") or ()
    includes_ours = {"config", "/config"} & set(map(str, defaults))
    ConfigStore.instance().store(_ROOT, {"defaults": [name] if includes_ours else ["config", name]}, provider="refit")
    return _ROOT


def check_keys(config: DictConfig, overrides: Sequence[str]) -> None:
    """Hydra lets a YAML file add any key, so a misspelt one would silently do nothing."""
    values: Any = OmegaConf.to_container(config)
    if values.get("experiment"):
        raise ConfigError("config: an experiment's file must start with the line `# @package _global_`.")
    added, known, text = {own.partition("=")[0].lstrip("+") for own in overrides}, _known_keys(), repr(values)
    for key in _dotted(values):
        if key in known or any(f"{own}.".startswith(f"{key}.") for own in added) or _is_used(key, text):
            continue
        if close := difflib.get_close_matches(key, known, 1, 0.8):
            raise ConfigError(f"config: a YAML file sets {key}, which nothing reads. Did you mean {close[0]}?")
        if "." in key:
            raise ConfigError(f"config: a YAML file sets {key}, which nothing reads. Remove it.")
        logging.getLogger("refit").warning("A YAML file sets %s, which nothing reads.", key)


def _is_used(key: str, text: str) -> bool:
    return re.search(rf"\$\{{(oc\.\w+:)?{re.escape(key)}\b", text) is not None


def _dotted(values: dict[Any, Any]) -> Iterator[str]:
    for key, value in values.items():
        yield str(key)
        if key in _PLAIN_NODES and isinstance(value, dict):
            yield from (f"{key}.{own}" for own in value)


@cache
def _known_keys() -> frozenset[str]:
    """One file may serve several commands, so the keys of all count."""
    conf, known = Path(__file__).parents[2] / "conf", {"hydra", "experiment"}
    for path in conf.rglob("*.yaml"):
        group, text = path.relative_to(conf).parts[0], path.read_text(encoding="utf-8")
        values = yaml.safe_load(text) or {}
        known.update(_dotted(values if path.parent == conf or _package(text, path) == "_global_" else {group: values}))
        for default in values.get("defaults", ()):  # GROUP@PACKAGE makes the key PACKAGE
            known.update(re.findall(r"@(\w+)", str(default)))
    return frozenset(known)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # YAML and JSON tell Unicode encodings apart in the same way
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        number = data[: error.start].count(b"\n") + 1
        raise ConfigError(f"{path}, line {number} is not UTF-8 text. Save the file as UTF-8.") from None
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
