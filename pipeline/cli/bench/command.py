"""From a configuration to a suite's rows, saved and shown."""

import inspect
from collections.abc import Callable
from importlib import import_module
from statistics import median
from typing import Any

from omegaconf import DictConfig, OmegaConf

from refit.pipeline.cli.bench import results
from refit.pipeline.cli.bench.results import table_of_ranks, table_of_rows, table_of_steps
from refit.pipeline.cli.bench.workload import Figures
from refit.pipeline.cli.terminal import count, plain
from refit.pipeline.errors import ConfigError, one_of

# Each suite's function, in refit.pipeline.cli. One that has a `config` parameter gets the job's.
_SUITES = {
    "steps": "bench.steps.measure",
    "ranks": "bench.steps.measure_ranks",
    "planning": "bench.planning.measure",
    "watchers": "bench.watchers.measure",
    "nixl": "bench.nixl.measure",
}


def bench(config: DictConfig) -> float | None:
    """Measure a configuration between two processes, check every bit, and save the results as Parquet.

        refit bench                                         a synthetic model at 1% changed: no download or server
        refit bench model=HuggingFaceTB/SmolLM2-135M-Instruct uri=s3://bucket/scratch
        refit bench "compare=['graph=xor_delta','graph=full']"     several configurations, step by step in one run
        refit bench --multirun density=0.002,0.01,0.25,1 workers=1,2
        refit bench workload=pair before=ckpt/step-100 after=ckpt/step-101
        refit bench workload=history history_uri=runs/a link_mbps=100 "compare=['encode=compact']"
        refit bench suite=ranks                             or planning, watchers, nixl

    Times are medians, shown beside an in-memory copy of the model on the same threads. With a uri, the benchmark works
    in a new folder under it, and removes that folder afterwards.
    """
    if not isinstance(config.suite, str) or config.suite not in _SUITES:
        raise ConfigError(f"bench: suite is {config.suite!r}; the suites are {', '.join(_SUITES)}.")
    module, _, name = _SUITES[config.suite].rpartition(".")
    measure = getattr(import_module(f"refit.pipeline.cli.{module}"), name)
    arguments = _arguments(measure, config)
    path = results.reserve(config.out, config.suite)
    rows = measure(**arguments)
    results.save([{"config": results.described(config)} | row for row in rows], path)
    print({"steps": table_of_steps, "ranks": table_of_ranks}.get(config.suite, table_of_rows)(rows))
    print(f"\nSaved {count(len(rows), 'row')} to {plain(path)}.")
    if config.objective is None:
        return None
    first_rows = [row for row in rows if row.get("contender") == rows[0].get("contender")]
    figures = [name for name, value in first_rows[0].items() if isinstance(value, int | float)]
    column = one_of("bench: objective", config.objective, figures)
    return float(median(row[column] for row in first_rows))


def _arguments(measure: Callable[..., list[Figures]], config: DictConfig) -> dict[str, Any]:
    """The options, each of the type of its default."""
    parameters = inspect.signature(measure).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name != "config"}
    if not isinstance(config.options, DictConfig):
        raise ConfigError(f"bench: options is {config.options!r}; give each as +options.NAME=VALUE.")
    options: Any = OmegaConf.to_container(config.options, resolve=True)
    for name, value in options.items():
        if name not in defaults:
            raise ConfigError(f"bench: suite={config.suite} has no option {name}; it has {list(defaults) or 'none'}.")
        kind = type(defaults[name])
        if type(value) not in {float: (int, float), tuple: (list,)}.get(kind, (kind,)):  # type: ignore[call-overload]
            raise ConfigError(f"bench: options.{name} is {value!r}; its default is {defaults[name]!r}.")
    return options | ({"config": config} if "config" in parameters else {})
