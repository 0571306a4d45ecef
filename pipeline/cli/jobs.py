"""From a command line to the configs of its jobs, and running or showing those."""

import argparse
import difflib
import io
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from refit.pipeline.cli.help import own_keys
from refit.pipeline.config.compose import hide_secrets, quote
from refit.pipeline.config.user_files import check_keys, main_config, searching
from refit.pipeline.errors import ConfigError


def run_jobs(flags: argparse.Namespace, secrets: set[str]) -> None:
    """Every job is composed before the first one runs. `secrets` gains the values that no message may show."""
    secrets.update(value for key, _, value in (own.partition("=") for own in flags.overrides) if _is_secret(key, value))
    with hydra.initialize_config_module("refit.conf", job_name="refit", version_base="1.3"), _explaining():
        flags.config_name = main_config(flags.config_name, flags.config_dir) if flags.config_name else "config"
        jobs = list(_jobs(flags))
        for job in jobs:
            secrets.update(_secrets_in(job))
            if job.hydra.searchpath:
                check_keys(job, job.hydra.overrides.task)
        if flags.info:
            return _show_info(flags, jobs[0], secrets)
    for number, job in enumerate(jobs):
        job.hydra.job.num = job.hydra.job.id = number
        if len(jobs) > 1:
            varied = [own for own in job.hydra.overrides.task if any(own not in j.hydra.overrides.task for j in jobs)]
            print(f"# job {number + 1} of {len(jobs)}: {' '.join(_hidden(varied))}", file=sys.stderr, flush=True)
        HydraConfig.instance().set_config(job)
        try:
            with _explaining():
                _show(flags, job) if flags.cfg else _run(flags, _without_hydra(job))
        finally:
            HydraConfig.instance().cfg = None


def _jobs(flags: argparse.Namespace) -> Iterator[DictConfig]:
    choices = [_choices(override, flags.multirun) for override in flags.overrides]
    swept = [own for own in choices if len(own) != 1]
    if not all(choices):
        raise ConfigError(f"config: {flags.overrides[choices.index([])]} sweeps over nothing.")
    for overrides in itertools.product(*choices):
        job = _compose(flags, overrides)
        if not (flags.multirun or job.hydra.mode == RunMode.MULTIRUN):
            if swept:
                key = _key(swept[0][0])
                raise ConfigError(f"config: {key} has several values. Add --multirun, or write a list: {key}=[a,b].")
            yield job
            continue
        if not all(job.hydra[part]._target_.startswith("hydra._internal.") for part in ("sweeper", "launcher")):
            raise ConfigError("config: Hydra's sweeper and launcher plug-ins are not used; jobs run here, in order.")
        given, recipe = set(map(_key, overrides)), job.hydra.sweeper.params or {}
        more = [_choices(f"{key}={values}", True) for key, values in recipe.items() if _key(key) not in given]
        for extra in itertools.product(*more):
            yield _compose(flags, [*extra, *overrides]) if extra else job


def _choices(override: str, multirun: bool) -> list[str]:
    """The plain overrides that a sweep stands for."""
    key, _, value = override.partition("=")
    (quoted,) = quote([override])
    if quoted != override:  # text, taken as typed: only --multirun makes its commas a sweep
        whole = not multirun or _is_secret(key, value) or os.path.exists(os.path.expanduser(value))
        if whole:
            return [quoted]
        counted = value.startswith("range(") and [own.partition("=")[2] for own in _choices(f"n={value}", True)]
        return quote([f"{key}={own.strip()}" for own in (value.split(",") if counted is False else counted)])
    try:
        parsed = OverridesParser.create(GlobalHydra.instance().config_loader()).parse_overrides([override])[0]
    except HydraException:
        raise ConfigError(
            f"config: cannot read the value of {key}. If it is text, quote it: \"{key}='...'\"."
        ) from None
    if not parsed.is_sweep_override():
        return [override]
    if not parsed.is_discrete_sweep():
        raise ConfigError(f"config: {override} is no list of values. Write a,b,c or range(START,STOP).")
    return [f"{key}={own}" for own in parsed.sweep_string_iterator()]


def _compose(flags: argparse.Namespace, overrides: Sequence[str]) -> DictConfig:
    if "command" in map(_key, overrides):
        raise ConfigError("config: the command is the first argument, not a key.")
    typed = searching([f"command={flags.command}", *overrides], flags.config_dir)
    try:
        return hydra.compose(flags.config_name, typed, return_hydra_config=True)
    except HydraException as error:
        unknown = re.match(r"Could not override '([^']*)'", str(error))
        if unknown is None or "Did you mean to override" in str(error):
            raise
    known = hydra.compose(flags.config_name, searching([f"command={flags.command}"], flags.config_dir))
    every = [key for key, _ in _walk(known)]
    close = [key for key in every if key.endswith(f".{unknown[1]}")] or difflib.get_close_matches(
        unknown[1], every, 1, 0.7
    )
    hint = (
        f"Did you mean {' or '.join(close[:3])}?"
        if close
        else f"See `refit {flags.command} --cfg job`; +{unknown[1]}= adds a key."
    )
    raise ConfigError(f"config: `refit {flags.command}` has no key {unknown[1]}. {hint}")


def _run(flags: argparse.Namespace, config: DictConfig) -> None:
    for key, default in (yaml.safe_load(own_keys(flags.command)) or {}).items():
        if isinstance(default, bool) and not isinstance(config.get(key), bool):  # "no" would count as true
            raise ConfigError(f"config: {key} is {config.get(key)!r}; it must be true or false.")
    _find_own_modules(config, flags.config_dir)
    import_module(f"refit.pipeline.cli.{flags.command}").run(config)


def _find_own_modules(config: DictConfig, config_dir: str | None) -> None:
    """A `_target_` may name a module in the working directory or the config folder. Only then are those searched."""
    folders = [os.path.abspath(os.path.expanduser(own)) for own in (".", config_dir) if own]
    for key, target in _walk(config):
        module = str(target).partition(".")[0]
        if key.endswith("_target_") and module.isidentifier() and module not in sys.modules and not find_spec(module):
            sys.path += [folder for folder in folders if PathFinder.find_spec(module, [folder])][:1]


def _show(flags: argparse.Namespace, job: DictConfig) -> None:
    shown: Any = OmegaConf.create(OmegaConf.to_container(hide_secrets(job), enum_to_str=True))
    shown.hydra.overrides.task = _hidden(job.hydra.overrides.task)
    shown.hydra.job.override_dirname = ",".join(sorted(shown.hydra.overrides.task))
    del shown.hydra.help, shown.hydra.hydra_help
    shown = {"job": _without_hydra(shown), "hydra": OmegaConf.masked_copy(shown, "hydra"), "all": shown}[flags.cfg]
    if flags.package not in (None, "_global_"):
        if flags.package not in dict(_walk(shown)):
            raise ConfigError(f"config: there is no key {flags.package}.")
        shown = OmegaConf.select(shown, flags.package)
    print(OmegaConf.to_yaml(shown, resolve=flags.resolve).rstrip() if OmegaConf.is_config(shown) else shown)


def _show_info(flags: argparse.Namespace, job: DictConfig, secrets: set[str]) -> None:
    overrides = [*job.hydra.overrides.hydra, *_hidden(job.hydra.overrides.task)]
    composer = GlobalHydra.instance().hydra
    assert composer is not None
    root = logging.getLogger()
    with redirect_stdout(io.StringIO()) as captured, ExitStack() as stack:
        stack.callback(setattr, root, "handlers", root.handlers[:])  # Hydra prints through the root logger
        stack.callback(root.setLevel, root.level)
        composer.show_info(flags.info, flags.config_name, overrides)
    text = captured.getvalue()
    for secret in secrets:
        text = text.replace(secret, "***")
    print(text, end="")


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ if isinstance(error.__cause__, OmegaConfBaseException) else ""
        text = re.split(r"\n+(?:Config search path|Search path| +full_key)", f"{error}\n{cause}".strip())[0]
        key = f"{error.full_key}: " if isinstance(error, OmegaConfBaseException) and error.full_key else ""
        raise ConfigError(f"config: {key}{' '.join(text.split())}") from error


def _without_hydra(job: DictConfig) -> DictConfig:
    config = OmegaConf.masked_copy(job, [str(key) for key in job if key != "hydra"])
    OmegaConf.set_struct(config, True)
    return config


def _walk(config: DictConfig) -> Iterator[tuple[str, Any]]:
    """Every dotted key with its value, unresolved."""
    pending: list[tuple[str, Any]] = [("", OmegaConf.to_container(config))]
    while pending:
        prefix, node = pending.pop()
        for key, value in node.items():
            yield f"{prefix}{key}", value
            if isinstance(value, dict):
                pending.append((f"{prefix}{key}.", value))


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _is_secret(key: str, value: str) -> bool:
    """`hide_secrets` is the one place that knows which keys are."""
    probe = OmegaConf.create()
    if not value or not re.fullmatch(r"\w+(\.\w+)*", _key(key)):
        return False
    OmegaConf.update(probe, _key(key), "value")
    return hide_secrets(probe) != probe and value != "null"


def _secrets_in(job: DictConfig) -> Iterator[str]:
    hidden = dict(_walk(hide_secrets(job)))
    for key, value in _walk(job):
        if not isinstance(value, dict) and hidden[key] == "***":
            yield from filter(None, [str(OmegaConf.select(job, key))])


def _hidden(overrides: Sequence[str]) -> list[str]:
    return [
        f"{key}='***'" if _is_secret(key, value) else own for own in overrides for key, _, value in [own.partition("=")]
    ]
