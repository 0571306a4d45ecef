"""From Hydra overrides to a configuration. Importing this loads neither torch nor any stage."""

import io
import json
import os
import pickle
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from importlib.metadata import entry_points
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, TypeAlias

import hydra
import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.hydra import Hydra
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.version import VersionBase
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from refit.pipeline.config.values import is_secret, secrets_in, settle, similar_keys, walk
from refit.pipeline.errors import ConfigError, RefitError, log, redact

# Hydra's grammar rejects =, ~, accents and brackets in a value, and reads 1.10 as 1.1. So the values of keys that hold
# text (paths, URIs, names and versions) are quoted before Hydra sees them.
_TEXT_KEY = re.compile(
    r"(?!hydra[./])(.+\.)?(uri|seed|run|name|version|checkpoint|before|after|out|model|state|url|address|trace"
    r"|\w+_(dir|file|url|address|uri|version))|capture\.files"
)
_LEFT_TO_HYDRA = re.compile(r"""null|(['"]).*\1|\$\{.*\}""", re.DOTALL)
_NOT_A_REFERENCE = re.compile(r"(\\+)\$\{|\$\{(?![\w.]+(:[^{}]*)?\})")
_REFERENCE = re.compile(r"(?<!\\)\$\{(\w+)[\w.]*\}")

Override: TypeAlias = str | Mapping[Any, Any]  # "key=value", or a mapping of keys to values, such as a DictConfig

_OPEN_SECTIONS = ("branches.", "wiring.", "launcher.resources.")  # whose keys users choose

_SCHEME, _ROOT = "refit-file", "refit_with_user_config"
_PACKAGE = re.compile(r"#\s*@package\s+(\S+)\s*(#.*)?")

PATH_KEYS = ("uri", "seed", "spill_dir", "cache_dir", "control.token_file", "control.ca_file")

_PLACE = re.compile(r"(uri|seed|run|name|control\.address|store\.endpoint_url)='(?!(?i:none|true|false)')([^'\\$]+)'")
_HOST_STATE = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)  # the singletons that composing changes
_hydra_lock = threading.RLock()


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def as_strings(overrides: Sequence[Override]) -> list[str]:
    """The same overrides, with a string for each value of a mapping: {"encode": {"level": 3}} is encode.level=3."""
    strings: list[str] = []
    for override in overrides:
        with explaining():  # a DictConfig resolves its interpolations as it is read, within the user's own config
            strings += _assignments(override) if isinstance(override, Mapping) else [override]
    return strings


def _assignments(values: Mapping[Any, Any], section: str = "", may_add: bool = False) -> Iterator[str]:
    """Keys that Refit's config lacks are added only where users choose them, as for their own classes."""
    for name in values:
        key, value = f"{section}{name}", values[name]
        adds = may_add or "_target_" in values or key.startswith(_OPEN_SECTIONS)
        # An argument such as {"lm_head.weight": 2}, or an empty one, cannot be spelled as dotted keys.
        dotted = isinstance(value, Mapping) and value and all(str(inner).isidentifier() for inner in value)
        if dotted or (isinstance(value, Mapping) and "_target_" not in values):
            yield from _assignments(value, f"{key}.", adds)
        else:
            yield f"{'++' if adds else ''}{key}={_spelled(key, value)}"


def _spelled(key: str, value: object) -> str:
    """A value in Hydra's grammar. Text stays text, whatever it looks like."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, str | os.PathLike):
        text = literal(os.fspath(value))
        is_word = text.isascii() and text.isidentifier() and text.lower() not in ("null", "true", "false", "inf", "nan")
        return text if is_word else QuotedString(text, Quote.single).with_quotes()
    if isinstance(value, Mapping):
        names = (re.sub(r"[\\()\[\]{}:=,\s]", r"\\\g<0>", str(name)) for name in value)  # keys take no quotes
        pairs = (f"{name}:{_spelled(key, item)}" for name, item in zip(names, value.values(), strict=True))
        return f"{{{','.join(pairs)}}}"
    if isinstance(value, Sequence):
        return f"[{','.join(_spelled(key, item) for item in value)}]"
    raise ConfigError(f"config: {key} is a {type(value).__name__}; give text, a path, a number, a list or a mapping.")


def literal(text: str) -> str:
    """What to put in a config for it to hold `text`, with nothing in that taken for an interpolation."""
    return re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + r"\${", text)


def quote(override: str) -> str:
    """The same override, with text in quotes unless it already is. Quoting twice changes nothing."""
    if not isinstance(override, str):
        raise ConfigError(
            f"An override is a string such as 'uri=/data/run1', or a mapping; found a {type(override).__name__}."
        )
    prefix, equals, value = override.partition("=")
    key = key_of(override)
    if value.strip("'\"") == MISSING:  # OmegaConf cannot hold this as text, and it must not pass as null
        raise ConfigError(f"config: {key} is ???, Hydra's mark for a value yet to be given. Give one, or null.")
    if not (equals and (_TEXT_KEY.fullmatch(key) or is_secret(key))) or _LEFT_TO_HYDRA.fullmatch(value):
        return override
    if key == "capture.files" and value.lower() in ("true", "false"):
        return override
    escaped = literal(value) if is_secret(key) else _NOT_A_REFERENCE.sub(lambda found: literal(found[0]), value)
    return f"{prefix}={QuotedString(escaped, Quote.single).with_quotes()}"


def keep_unknown_references(config: DictConfig, overrides: Sequence[str]) -> None:
    """In text, `${encode.level}` is interpolated. Where no such section or key exists, it is part of the text."""

    def kept(found: re.Match[str]) -> str:
        if found[1] in config:
            return found[0]
        log.warning("%s names no config key, so it is taken as plain text.", found[0])
        return f"\\{found[0]}"

    keys = {key_of(typed) for typed in map(quote, overrides) if "${" in typed and "='" in typed}
    for key, value in walk(config) if keys else ():
        if key in keys and isinstance(value, str) and not _REFERENCE.fullmatch(value):
            OmegaConf.update(config, key, _REFERENCE.sub(kept, value))


class UserConfigSource(FileConfigSource):
    """Hydra's own reader takes only UTF-8, and behind a byte-order mark it silently misses the `# @package` line."""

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
    quoted = (QuotedString(place if "://" in place else f"{_SCHEME}://{place}", Quote.single) for place in places)
    return [f"hydra.searchpath=[{','.join(place.with_quotes() for place in quoted)}]", *rest]


def main_config(name: str | None, config_dir: str | None) -> str:
    """The name of a config that lays the user's file `name` over ours, whether or not that file says to."""
    if name is None:
        return "config"
    source = UserConfigSource("user", os.path.expanduser(config_dir or "."))
    if config_dir is None or not source.is_config(name):
        raise ConfigError(f"There is no config {name!r} in {config_dir or 'reach'}. Give --config-dir its folder.")
    if name.removesuffix(".yaml") == "config":
        raise ConfigError(f"Refit's own config is called config too. Give {config_dir}/config.yaml another name.")
    with explaining():
        defaults = OmegaConf.select(source.load_config(name).config, "defaults") or ()
        includes_ours = {"config", "/config"} & set(map(str, defaults))
    ConfigStore.instance().store(_ROOT, {"defaults": [name] if includes_ours else ["config", name]}, provider="refit")
    return _ROOT


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text, at position {error.start}. Save it as UTF-8.") from None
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


@cache
def _registered() -> dict[str, Traversable]:
    """The folders of YAML files that installed packages name in the entry point group `refit.configs`.

    A name such as `transfer=http` then means the same in a script, on the command line and inside an inference server.
    """
    found = {}
    for entry in sorted(entry_points(group="refit.configs"), key=lambda entry: entry.name):
        try:
            found[entry.module] = files(entry.module)
        except Exception as error:  # one broken package must not stop those who do not use it
            log.warning("The configs of %s cannot be loaded: %r", entry.name, error)
    return found


def compose(given: Sequence[Override]) -> DictConfig:
    """Our configuration with the `given` overrides applied."""
    overrides = as_strings(given)
    keys = [key_of(quote(override)) for override in overrides]
    if any(key.startswith("hydra") for key in keys):  # the user's own files may have changed since the last time
        return without_hydra(compose_job(overrides))
    # Composing takes a quarter of a second. Overrides that only say where a history is cannot change which files are
    # read, so they are applied to a remembered result of the others.
    places = [_PLACE.fullmatch(quote(typed)) if keys.count(key_of(typed)) == 1 else None for typed in overrides]
    others = tuple(typed for typed, place in zip(overrides, places, strict=True) if not place)
    config = pickle.loads(_remembered(others))
    for place in filter(None, places):
        OmegaConf.update(config, place[1], place[2])
    return config


@lru_cache(maxsize=64)
def _remembered(overrides: tuple[str, ...]) -> bytes:
    return pickle.dumps(without_hydra(compose_job(overrides)))


def compose_job(overrides: Sequence[str], config_dir: str | None = None, name: str = "config") -> DictConfig:
    """The checked configuration, with Hydra's own section. `name` comes from `main_config`."""
    with _hydra_lock, own_hydra() as composer, explaining(overrides):
        try:
            job = hydra.compose(name, searching([*map(quote, overrides)], config_dir), return_hydra_config=True)
        except HydraException as error:
            unknown = re.match(r"Could not override '([^']*)'", str(error))
            if unknown is None or "Did you mean to override" in str(error):
                raise
            groups = set(composer.list_all_config_groups())
            chosen = [override for override in overrides if key_of(override) in groups]
            similar = similar_keys(unknown[1], dict(walk(hydra.compose(name, searching(chosen, config_dir)))))
            hint = f"Did you mean {' or '.join(similar)}?" if similar else "`refit COMMAND --cfg job` lists them all."
            raise ConfigError(f"config: there is no key {unknown[1]}. {hint}") from None
        keep_unknown_references(job, overrides)
        settle(job)
        return job


def compose_like_job(overrides: Sequence[str]) -> DictConfig:
    """The configuration from the same files of the user's as that of the running command, with other overrides."""
    job = HydraConfig.get()
    places = [override for override in job.overrides.hydra if key_of(override) == "hydra.searchpath"]
    return without_hydra(compose_job([*places, *overrides], name=str(job.job.config_name)))


def without_hydra(job: DictConfig) -> DictConfig:
    config = OmegaConf.masked_copy(job, [str(key) for key in job if key != "hydra"])
    OmegaConf.set_struct(config, True)
    return config


@contextmanager
def own_hydra() -> Iterator[Hydra]:
    """Hydra, set up for our files. The state of a host program that uses Hydra too is put back afterwards."""
    search_path, schemes = create_config_search_path("pkg://refit.conf"), set()
    for package, folder in _registered().items():  # after ours, so that none can replace a built-in name
        search_path.prepend(package, f"pkg://{package}", anchor="schema")
        if (stores := folder / "store" / "schemes").is_dir():
            schemes |= {file.name.removesuffix(".yaml") for file in stores.iterdir() if file.name.endswith(".yaml")}
    # A uri's scheme picks the store, so every registered one is part of every config.
    defaults = [{f"/store/schemes@store.schemes.{scheme}": scheme} for scheme in sorted(schemes)]
    ConfigStore.instance().store("stores", {"defaults": defaults}, "refit_installed", "_global_", "refit")
    hosts = dict(Singleton._instances)
    for kind in _HOST_STATE:
        Singleton._instances.pop(kind, None)
    try:
        hydra.version.setbase("1.3")
        yield Hydra.create_main_hydra2("refit", search_path)
    finally:
        for kind in _HOST_STATE:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(hosts)


@contextmanager
def explaining(overrides: Sequence[str] = ()) -> Iterator[None]:
    """Hydra's and OmegaConf's errors as ours, without the secrets in `overrides`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, RefitError):
            cause = cause.__cause__
        if cause:
            raise cause from cause.__cause__
        detail = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
        text = re.split(r"\n+(?:Config search path|Search path| +full_key)", f"{error}\n{detail}".strip())[0]
        text = text.replace(", set env var HYDRA_FULL_ERROR=1 to see chained exception", "")
        key = f"{error.full_key}: " if isinstance(error, OmegaConfBaseException) and error.full_key else ""
        message = redact(f"config: {key}{' '.join(text.split())}", secrets_in(overrides))
        raise ConfigError(message) from (None if overrides else error)


def instantiate(node: Any, **arguments: Any) -> Any:
    """Build the object that a node with a `_target_` describes."""
    with explaining():
        built = hydra.utils.instantiate(node, **arguments, _convert_="all")
        kind = built.func if isinstance(built, partial) else type(built)
        for key, annotation in getattr(kind.__init__, "__annotations__", {}).items():
            if annotation is bool and not isinstance(node.get(key, False), bool):  # "no" would count as true
                raise ConfigError(f"config: {node._get_full_key(key)} is {node[key]!r}; it must be true or false.")
        return built


def resolved(config: DictConfig, key: str) -> Any:
    """The value of a dotted key as plain Python objects, with interpolations filled in."""
    with explaining():
        value = OmegaConf.select(config, key)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def absolute_paths(config: DictConfig) -> dict[str, str]:
    """The local paths that a process with another working folder, or another home, needs spelled out; by key."""
    paths = {}
    for key in (*PATH_KEYS, "model"):
        typed = resolved(config, key)
        if isinstance(typed, str) and typed.strip() and "://" not in typed:
            path = os.path.abspath(os.path.expanduser(typed))
            # What is not here may be a hub id, or on the other machine. A history may just not have begun yet.
            if path != typed and (key == "uri" or os.path.exists(path)):
                paths[key] = path
    return paths


def anchor_paths(config: DictConfig) -> None:
    for key, path in absolute_paths(config).items():
        OmegaConf.update(config, key, literal(path))
