"""From Hydra overrides to a configuration. Importing this loads neither torch nor any stage."""

import pickle
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import hydra
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from refit.pipeline.config.overrides import keep_unknown_references, key_of, quote
from refit.pipeline.config.plugins import OURS, register_installed
from refit.pipeline.config.secrets import redact, secrets_in, walk
from refit.pipeline.config.user_files import main_config, searching
from refit.pipeline.config.values import settle, similar_keys
from refit.pipeline.errors import ConfigError, RefitError

_PLACE = re.compile(r"(uri|seed|run|name|control\.address|store\.endpoint_url)='(?!(?i:none|true|false)')([^'\\$]+)'")
_HOST_STATE = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)  # the singletons that composing changes
_hydra_lock = threading.RLock()


def compose(overrides: Sequence[str], config_dir: str | None = None) -> DictConfig:
    """Our configuration with `overrides` applied. `config_dir` holds YAML files of the user's own."""
    keys = [key_of(override) for override in quote(overrides)]
    if config_dir is not None or any(key.startswith("hydra") for key in keys):
        return without_hydra(compose_job(overrides, config_dir))
    # Composing takes a quarter of a second. Overrides that only say where a history is cannot change which files are
    # read, so they are applied to a remembered result of the others.
    places = [_PLACE.fullmatch(typed) if keys.count(key_of(typed)) == 1 else None for typed in quote(overrides)]
    others = tuple(given for given, place in zip(overrides, places, strict=True) if not place)
    config = pickle.loads(_remembered(others))
    for place in filter(None, places):
        OmegaConf.update(config, place[1], place[2])
    return config


@lru_cache(maxsize=64)
def _remembered(overrides: tuple[str, ...]) -> bytes:
    return pickle.dumps(without_hydra(compose_job(overrides)))


def compose_job(overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None) -> DictConfig:
    """The checked configuration, with Hydra's own section. `config_name` is a file in `config_dir`, laid over ours."""
    with _hydra_lock, own_hydra() as composer, explaining(overrides):
        name = main_config(config_name, config_dir)
        try:
            job = hydra.compose(name, searching(quote(overrides), config_dir), return_hydra_config=True)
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


def without_hydra(job: DictConfig) -> DictConfig:
    config = OmegaConf.masked_copy(job, [str(key) for key in job if key != "hydra"])
    OmegaConf.set_struct(config, True)
    return config


@contextmanager
def own_hydra() -> Iterator[Hydra]:
    """Hydra, set up for our files. The state of a host program that uses Hydra too is put back afterwards."""
    register_installed()
    hosts = dict(Singleton._instances)
    for kind in _HOST_STATE:
        Singleton._instances.pop(kind, None)
    try:
        with hydra.initialize_config_module(OURS, job_name="refit", version_base="1.3"):
            ours = GlobalHydra.instance().hydra
            assert ours is not None
            yield ours
    finally:
        for kind in _HOST_STATE:
            Singleton._instances.pop(kind, None)
        Singleton._instances.update(hosts)


@contextmanager
def explaining(overrides: Sequence[str] = ()) -> Iterator[None]:
    """Hydra's and OmegaConf's errors as ours, without the secrets in `overrides`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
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
