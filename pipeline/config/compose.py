"""From Hydra overrides to a configuration. Importing this loads neither torch nor any stage."""

import copy
import pickle
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from refit.pipeline.config.user_files import check_keys, searching
from refit.pipeline.errors import ConfigError, RefitError

if TYPE_CHECKING:
    pass

# Keys whose values are text, taken as typed: Hydra's grammar rejects =, ~, accents and brackets, and reads 1.10 as 1.1.
_AS_TYPED = re.compile(
    r"(.+\.)?(uri|seed|run|name|version|checkpoint|before|after|out|model|state|token|url|address|trace"
    r"|\w+_(dir|file|url|address|uri|version))|capture\.files"
)
_PLACE = re.compile(r"(uri|seed|run|name|control\.address|store\.endpoint_url)='([^'\\$]+)'")  # with a plain value
_SECRETS = ("control.token", "engine.api_key")
_HOST_STATE = (GlobalHydra, JobRuntime, VersionBase)  # the singletons that composing changes
_hydra_lock = threading.RLock()


def quote(overrides: Sequence[str]) -> list[str]:
    """The same overrides, with paths, URIs and versions made safe from Hydra's grammar, unless already quoted."""
    quoted = []
    for override in overrides:
        if not isinstance(override, str):
            raise ConfigError(f"An override is a string such as 'uri=/data/run1'; found a {type(override).__name__}.")
        key, equals, value = override.partition("=")
        as_typed = _AS_TYPED.fullmatch(key.lstrip("+")) or key.lstrip("+") in _SECRETS
        flag = key == "capture.files" and value.lower() in ("true", "false")
        if equals and as_typed and not flag and value != "null" and not re.fullmatch(r"""(['"]).*\1|\$\{.*\}""", value):
            literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)  # no interpolation
            override = f"{key}={QuotedString(literal, Quote.single).with_quotes()}"
        quoted.append(override)
    return quoted


def hide_secrets(config: DictConfig) -> DictConfig:
    """A copy that is safe to print or save."""
    hidden = copy.deepcopy(config)
    for key in _SECRETS:
        if OmegaConf.select(config, key, throw_on_resolution_failure=False) is not None:
            OmegaConf.update(hidden, key, "***")
    return hidden


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    """Our configuration, leaving untouched the Hydra state of a host that has its own."""
    typed = quote(overrides)
    keys = {override.partition("=")[0].lstrip("+~") for override in typed}
    if config_dir is not None or any(key.startswith("hydra") for key in keys):
        config = _compose(overrides, typed, config_dir)
        check_keys(config, typed)
        return config
    places = [found for override in typed if (found := _PLACE.fullmatch(override))]
    rest = tuple(given for given, own in zip(overrides, typed, strict=True) if not _PLACE.fullmatch(own))
    if any(override.partition("=")[0].lstrip("+~") == place[1] for override in rest for place in places):
        return _compose(overrides, typed, None)
    config = pickle.loads(_remembered(rest))
    for place in places:
        OmegaConf.update(config, place[1], place[2])
    return config


@lru_cache(maxsize=64)
def _remembered(overrides: tuple[str, ...]) -> bytes:
    """Composing takes a quarter of a second. These use only our files, and none is chosen by a place."""
    return pickle.dumps(_compose(overrides, quote(overrides), None))


def _compose(overrides: Sequence[str], typed: list[str], config_dir: str | None) -> DictConfig:
    with _hydra_lock:
        hosts = dict(Singleton._instances)
        for kind in _HOST_STATE:
            Singleton._instances.pop(kind, None)
        try:
            with (
                _explaining(overrides),
                hydra.initialize_config_module("refit.conf", job_name="refit", version_base="1.3"),
            ):
                return hydra.compose("config", searching(typed, config_dir))
        finally:
            for kind in _HOST_STATE:
                Singleton._instances.pop(kind, None)
            Singleton._instances.update(hosts)


@contextmanager
def _explaining(overrides: Sequence[str] = ()) -> Iterator[None]:
    """Hydra's and OmegaConf's errors as ours, with no secret in them."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, RefitError):
            cause = cause.__cause__
        if cause:
            raise cause from cause.__cause__
        text = (
            str(error)
            .split("\n\nConfig search path")[0]
            .replace(", set env var HYDRA_FULL_ERROR=1 to see chained exception", "")
        )
        for key, _, value in (override.partition("=") for override in overrides):
            text = text.replace(value, "***") if value and key.lstrip("+") in _SECRETS else text
        raise ConfigError(f"config: {text.strip()}") from (None if overrides else error)


def instantiate(node: Any, **arguments: Any) -> Any:
    """Build the object that a node with a `_target_` describes."""
    with _explaining():
        built = hydra.utils.instantiate(node, **arguments, _convert_="all")
        kind = built.func if isinstance(built, partial) else type(built)
        for key, annotation in getattr(kind.__init__, "__annotations__", {}).items():
            if annotation is bool and not isinstance(node.get(key, False), bool):  # "no" would count as true
                raise ConfigError(f"config: {node._get_full_key(key)} is {node[key]!r}; it must be true or false.")
        return built


def resolved(config: DictConfig, key: str) -> Any:
    with _explaining():
        value = OmegaConf.select(config, key)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
