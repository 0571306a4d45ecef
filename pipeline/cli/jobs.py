"""From a command line to the config of one job, and running or showing that. A sweep is made of such jobs."""

import io
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from refit.pipeline.config.compose import compose_job, explaining, own_hydra, without_hydra
from refit.pipeline.config.overrides import key_of
from refit.pipeline.config.secrets import hide_in_override, hide_secrets, redact, secret_keys, walk
from refit.pipeline.config.user_files import main_config
from refit.pipeline.errors import ConfigError


@dataclass(frozen=True)
class Invocation:
    """A command with its flags. Launchers send it to the processes that run its jobs."""

    command: str
    config_dir: str | None
    config_name: str | None
    show: str | None  # the part of the config to print in place of running: job, hydra or all
    package: str | None
    resolve: bool
    secrets: set[str]  # values that no message may show; each job that is composed adds its own

    def compose(self, overrides: Sequence[str]) -> DictConfig:
        if "command" in map(key_of, overrides):
            raise ConfigError("config: the command is the first argument, not a key.")
        job = compose_job([f"command={self.command}", *overrides], self.config_dir, self.config_name)
        values = (OmegaConf.select(job, key, throw_on_resolution_failure=False) for key in secret_keys(job))
        self.secrets.update(str(value) for value in values if value)
        return job

    def run(self, job: DictConfig) -> Any:
        """Gives what the command returns, which is the value that a sweeper such as Optuna optimises."""
        with _as_current(job), explaining():
            if self.show:
                return self._print(job)
            config = without_hydra(job)
            self._find_own_modules(config)
            return import_module(f"refit.pipeline.cli.{self.command}").run(config)

    def print_info(self, topic: str, job: DictConfig) -> None:
        overrides = [*job.hydra.overrides.hydra, *_shown_overrides(job)]
        root = logging.getLogger()
        with own_hydra() as composer, explaining(), redirect_stdout(io.StringIO()) as captured, ExitStack() as stack:
            stack.callback(setattr, root, "handlers", root.handlers[:])  # Hydra prints through the root logger
            stack.callback(root.setLevel, root.level)
            composer.show_info(topic, main_config(self.config_name, self.config_dir), overrides)
        print(redact(captured.getvalue(), self.secrets), end="")

    def _print(self, job: DictConfig) -> None:
        shown: Any = OmegaConf.create(OmegaConf.to_container(hide_secrets(job), enum_to_str=True))
        shown.hydra.overrides.task = _shown_overrides(job)
        shown.hydra.job.override_dirname = ",".join(sorted(shown.hydra.overrides.task))
        del shown.hydra.help, shown.hydra.hydra_help
        parts = {"job": without_hydra(shown), "hydra": OmegaConf.masked_copy(shown, "hydra"), "all": shown}
        shown = parts[str(self.show)]
        if self.package not in (None, "_global_"):
            if self.package not in dict(walk(shown)):
                raise ConfigError(f"config: there is no key {self.package}.")
            shown = OmegaConf.select(shown, str(self.package))
        print(OmegaConf.to_yaml(shown, resolve=self.resolve).rstrip() if OmegaConf.is_config(shown) else shown)

    def _find_own_modules(self, config: DictConfig) -> None:
        """A `_target_` may name a module in the working directory or the config folder. Only then are they searched."""
        folders = [os.path.abspath(os.path.expanduser(folder)) for folder in (".", self.config_dir) if folder]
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
