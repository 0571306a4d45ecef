"""From a configuration to a suite's rows, saved and shown."""

import inspect
from collections.abc import Callable
from statistics import median
from typing import Any

import msgspec
from omegaconf import DictConfig

from refit.pipeline.cli.bench import nixl, planning, results, steps, watchers
from refit.pipeline.cli.terminal import count
from refit.pipeline.cli.workloads import Figures
from refit.pipeline.config.compose import resolved
from refit.pipeline.errors import ConfigError, one_of, printable

# Each suite's function, and how its rows are shown. A function that has a `config` parameter gets the job's.
_SUITES: dict[str, tuple[Callable[..., list[Figures]], Callable[[list[Figures]], str]]] = {
    "steps": (steps.measure, results.table_of_steps),
    "ranks": (steps.measure_ranks, results.table_of_ranks),
    "planning": (planning.measure, results.table_of_rows),
    "watchers": (watchers.measure, results.table_of_rows),
    "nixl": (nixl.measure, results.table_of_rows),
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
    measure, tabulate = _SUITES[one_of("bench: suite", config.suite, _SUITES)]
    arguments = _arguments(measure, config)
    path = results.reserve(config.out, config.suite)
    rows = measure(**arguments)
    results.save([{"config": results.described(config)} | row for row in rows], path)
    print(tabulate(rows))
    print(f"\nSaved {count(len(rows), 'row')} to {printable(path)}.")
    if config.objective is None:  # otherwise a sweeper optimises its median for the job's own configuration
        return None
    first_rows = [row for row in rows if row.get("contender") == rows[0].get("contender")]
    figures = [name for name, value in first_rows[0].items() if isinstance(value, int | float)]
    column = one_of("bench: objective", config.objective, figures)
    return float(median(row[column] for row in first_rows))


def _arguments(measure: Callable[..., list[Figures]], config: DictConfig) -> dict[str, Any]:
    """The options, checked against the annotations of the suite's function."""
    parameters = dict(inspect.signature(measure).parameters)
    arguments = {"config": config} if parameters.pop("config", None) else {}
    if not isinstance(config.options, DictConfig):
        raise ConfigError(f"bench: options is {config.options!r}; give each as +options.NAME=VALUE.")
    for name, value in resolved(config, "options").items():
        if (parameter := parameters.get(name)) is None:
            raise ConfigError(f"bench: suite={config.suite} has no option {name}; it has {list(parameters) or 'none'}.")
        try:
            arguments[name] = msgspec.convert(value, parameter.annotation)
        except msgspec.ValidationError as error:
            problem = f"{error}; its default is {parameter.default!r}"
            raise ConfigError(f"bench: options.{name} is {value!r}. {problem}.") from None
    return arguments
