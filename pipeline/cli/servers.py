"""From a command's configuration to the servers that it names, and to the overrides for their ranks."""

from collections.abc import Sequence
from contextlib import suppress

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf

from refit.pipeline.config.compose import compose, instantiate, key_of
from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.http import Server
from refit.stages.engines.servers.updater import PATHS, for_ranks

_READING = (
    *("store", "cache_dir", "relay", "control.address", "run", "announce"),
    *("transfer", "install", "encode", "device_bytes", "timeout_s"),
)


def names_a_server() -> bool:
    """Whether the user asked for one, in a command that also works without."""
    return any(key_of(typed).startswith("engine") for typed in HydraConfig.get().overrides.task)


def servers_in(config: DictConfig) -> list[Server]:
    """A server for each address in `engine.url`, which may be a list, or several with commas between them."""
    urls = config.engine.url
    if not isinstance(urls, ListConfig):
        text = str(urls or "").strip()
        text = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        urls = [url.strip("'\"") for url in text.replace(",", " ").split()]
    make = instantiate(config.engine, _partial_=True)
    servers = [make(url=url) for url in urls or [None]]
    if len({server.url for server in servers}) < len(servers):
        raise ConfigError(f"engine.url names a server twice: {', '.join(server.url for server in servers)}.")
    return servers


def rank_overrides(config: DictConfig, uri: str) -> list[str]:
    """What the user typed for the running command, less that command's own keys."""
    overrides = forwarded(HydraConfig.get().overrides.task, config, uri)
    if HydraConfig.get().searchpath:
        _check_complete(overrides, config)
    return for_ranks(overrides)


def forwarded(typed: Sequence[str], config: DictConfig, uri: str) -> list[str]:
    shared = set(compose([]))
    with suppress(ConfigError):  # an installed package's graph may add keys; one in the user's folder is refused later
        shared |= set(compose([each for each in typed if key_of(each) == "graph"]))
    ours = {"command", "hydra", "metrics_address"} | (set(config) - shared)
    paths = {key: value for key in PATHS if (value := OmegaConf.select(config, key))}
    paths |= {"uri": uri} if config.uri else {}
    kept = [each for each in typed if key_of(each) not in paths and key_of(each).partition(".")[0] not in ours]
    return [*kept, *(f"{key}={value}" for key, value in paths.items())]


def _check_complete(overrides: Sequence[str], config: DictConfig) -> None:
    """The server does not have the user's YAML files, and must not quietly fall back to defaults."""
    advice = "The server's ranks cannot see your YAML files: give their settings on the command line."
    try:
        theirs = compose(overrides)
    except ConfigError as error:
        raise ConfigError(f"{advice} ({str(error).splitlines()[0]})") from None
    for key in _READING:
        if OmegaConf.select(theirs, key) != OmegaConf.select(config, key):
            raise ConfigError(f"{advice} That concerns `{key}`.")
