"""From a command line to the config of each job, and running one job or a sweep of them.

Hydra's sweepers and launchers save every job's config and overrides in files. So they are given no secret: each job is
composed again, with its secrets, in the process that runs it.
"""

import io
import logging
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from refit.pipeline.config.compose import (
    compose_job,
    explaining,
    key_of,
    main_config,
    own_hydra,
    quote,
    searching,
    without_hydra,
)
from refit.pipeline.config.values import hide_in_override, hide_secrets, is_secret, secret_keys, walk
from refit.pipeline.errors import MASK, ConfigError, hide_in_urls, log, redact

# Refit prints the lines of Hydra's loggers with its own, so Hydra is told to leave `logging` alone.
_NO_LOGGING_SETUP = ("hydra/hydra_logging=none", "hydra/job_logging=none")


@dataclass(frozen=True)
class Invocation:
    """A command with its flags. Launchers send it to the processes that run its jobs."""

    flags: Namespace
    module: str  # which holds the command's function
    secrets: set[str]  # values that no message may show; each job that is composed adds its own

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        if "command" in map(key_of, overrides):
            raise ConfigError("config: the command is the first argument, not a key.")
        name = main_config(self.flags.config_name, self.flags.config_dir)
        job = compose_job([f"command={self.flags.command}", *overrides], self.flags.config_dir, name)
        values = (OmegaConf.select(job, key, throw_on_resolution_failure=False) for key in secret_keys(job))
        self.secrets.update(str(value) for value in values if value)
        return job

    def run(self, job: DictConfig) -> Any:
        """Gives what the command returns, which is the value that a sweeper such as Optuna optimises."""
        with _as_current(job), explaining():
            if self.flags.cfg:
                return self._print(job)
            config = without_hydra(job)
            self._find_own_modules(config)
            return getattr(import_module(self.module), self.flags.command)(config)

    def print_info(self, job: DictConfig) -> None:
        overrides = [*job.hydra.overrides.hydra, *_shown_overrides(job)]
        root = logging.getLogger()
        with own_hydra() as composer, explaining(), redirect_stdout(io.StringIO()) as captured, ExitStack() as stack:
            stack.callback(setattr, root, "handlers", root.handlers[:])  # Hydra prints through the root logger
            stack.callback(root.setLevel, root.level)
            composer.show_info(self.flags.info, job.hydra.job.config_name, overrides)
        print(redact(captured.getvalue(), self.secrets), end="")

    def _print(self, job: DictConfig) -> None:
        shown: Any = OmegaConf.create(OmegaConf.to_container(hide_secrets(job), enum_to_str=True))
        shown.hydra.overrides.task = _shown_overrides(job)
        shown.hydra.job.override_dirname = ",".join(sorted(shown.hydra.overrides.task))
        del shown.hydra.help, shown.hydra.hydra_help
        parts = {"job": without_hydra(shown), "hydra": OmegaConf.masked_copy(shown, "hydra"), "all": shown}
        shown = parts[self.flags.cfg]
        if self.flags.package not in (None, "_global_"):
            if self.flags.package not in dict(walk(shown)):
                raise ConfigError(f"config: there is no key {self.flags.package}.")
            shown = OmegaConf.select(shown, self.flags.package)
        text = OmegaConf.to_yaml(shown, resolve=self.flags.resolve) if OmegaConf.is_config(shown) else str(shown)
        print(hide_in_urls(text.rstrip()))

    def _find_own_modules(self, config: DictConfig) -> None:
        """A `_target_` may name a module in the working directory or the config folder. Only then are they searched."""
        folders = [os.path.abspath(os.path.expanduser(folder)) for folder in (".", self.flags.config_dir) if folder]
        for key, target in walk(config):
            module = str(target).partition(".")[0]
            if key.endswith("_target_") and module.isidentifier() and not (module in sys.modules or find_spec(module)):
                sys.path += [folder for folder in folders if PathFinder.find_spec(module, [folder])][:1]


def _shown_overrides(job: DictConfig) -> list[str]:
    unresolved: Any = OmegaConf.to_container(job.hydra.overrides.task)  # an interpolation may name a secret
    return [hide_in_override(override) for override in unresolved]


@contextmanager
def _as_current(job: DictConfig) -> Iterator[None]:
    """Commands and `${hydra:...}` find the job's overrides and number through `HydraConfig`."""
    before = HydraConfig.instance().cfg
    for key in ("num", "id"):
        job.hydra.job[key] = before.hydra.job[key] if before else 0  # type: ignore[attr-defined]
    HydraConfig.instance().set_config(job)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = before


def run_jobs(invocation: Invocation, typed: Sequence[str], multirun: bool) -> None:
    """A sweep is asked for by `multirun`, or by an experiment that sets `hydra.mode`."""
    overrides = [_as_sweep(override) if multirun else quote(override) for override in typed]
    swept = [override for override in overrides if _parsed(override).is_sweep_override()]
    fixed = [override for override in overrides if override not in swept]
    job = invocation.compose(fixed)
    built_in = all(job.hydra[part]._target_.startswith("hydra._internal.") for part in ("sweeper", "launcher"))
    if invocation.flags.info:
        invocation.print_info(job)
    elif not (multirun or job.hydra.mode == RunMode.MULTIRUN):
        if swept:
            key = key_of(swept[0])
            raise ConfigError(f"config: {key} has several values. Add --multirun, or write a list: {key}=[a,b].")
        invocation.run(job)
    elif invocation.flags.cfg and not built_in:  # a plug-in chooses its jobs as it goes
        invocation.run(job)
    elif built_in and (experiments := next((one for one in swept if key_of(one) == "experiment"), None)):
        for choice in _choices(experiments):  # each may have a sweep of its own
            run_jobs(invocation, [choice if one == experiments else one for one in overrides], True)
    else:
        with ExitStack() as stack:
            if built_in and job.hydra.sweep.dir.startswith("multirun/"):  # commands save their results themselves
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-sweep-"))
                overrides = [f"hydra.sweep.dir='{folder}'", *overrides]
            _sweep(invocation, job, overrides)


def _sweep(invocation: Invocation, job: DictConfig, overrides: Sequence[str]) -> None:
    given = {key_of(override) for override in overrides}
    recipe = [f"{key}={values}" for key, values in (job.hydra.sweeper.get("params") or {}).items()]
    texts = [_as_sweep(one) for one in recipe if quote(one) != one and key_of(one) not in given]
    withheld = [override for override in overrides if hide_in_override(override) != override]
    if any(_parsed(override).is_sweep_override() for override in withheld):
        raise ConfigError("config: a value that holds a secret cannot be swept, since sweepers save it in files.")
    masks = [f"++{key}='{MASK}'" for key in secret_keys(job) if not key.startswith("hydra.")]
    shown = [
        *(override for override in _NO_LOGGING_SETUP if key_of(override) not in given),
        f"command={invocation.flags.command}",
        *(_protected(override) for override in (*texts, *overrides) if override not in withheld),
        *masks,
    ]
    task = partial(_run_job, invocation, withheld, masks)
    with own_hydra() as composer, explaining(overrides):
        shown = searching(shown, invocation.flags.config_dir)
        composer.multirun(job.hydra.job.config_name, task, shown, with_log_configuration=False)


def _run_job(invocation: Invocation, withheld: Sequence[str], masks: Sequence[str], masked: DictConfig) -> Any:
    """A sweep's job. `withheld` are the overrides that hold secrets, and `masks` hide the secrets of YAML files."""
    hydra = HydraConfig.get()
    typed: Any = OmegaConf.to_container(hydra.overrides)  # with interpolations left as they are
    chosen = [one for one in typed["hydra"] + typed["task"] if one not in masks and key_of(one) != "command"]
    try:
        return invocation.run(invocation.compose([*chosen, *withheld]))
    except Exception as error:  # the other jobs still run, and Hydra then raises only the first failure
        log.warning("Job %s failed: %s", hydra.job.num, error)
        raise


def _protected(override: str) -> str:
    """Sweepers write each override again, and spoil an interpolation that is not in quotes."""
    parsed = _parsed(override)
    if parsed.is_sweep_override() or not isinstance(value := parsed.value(), str) or "${" not in value:
        return override
    return f"{parsed.get_key_element()}={QuotedString(value, Quote.single).with_quotes()}"


def _as_sweep(override: str) -> str:
    """With --multirun, commas part the values of a text key too, unless the whole is a path that exists."""
    key, _, value = override.partition("=")
    whole = quote(override)
    if whole == override or is_secret(key) or os.path.exists(os.path.expanduser(value)):
        return whole
    if value.startswith("range("):
        values = [choice.partition("=")[2] for choice in _choices(f"number={value}")]
    else:
        values = [part.strip() for part in value.split(",")]
    return f"{key}=" + ",".join(quote(f"{key}={part}").partition("=")[2] for part in values)


def _choices(sweep: str) -> list[str]:
    """The plain overrides that a list or a range stands for."""
    key = sweep.partition("=")[0]
    if not (choices := [f"{key}={value}" for value in _parsed(sweep).sweep_string_iterator()]):
        raise ConfigError(f"config: {sweep} sweeps over nothing.")
    return choices


def _parsed(override: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        key = override.partition("=")[0]
        raise ConfigError(
            f"config: cannot read the value of {key}. If it is text, quote it: \"{key}='...'\"."
        ) from None
