"""The suites that publish and install steps. Contenders take turns, so that all meet the same conditions."""

import copy
import math
import os
import secrets
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path

import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict

from refit.pipeline.addresses import scheme_of
from refit.pipeline.cli.bench import results
from refit.pipeline.cli.bench.sides import Contender, Generator, PlainTorch, Refit, SlowFolder, Trainer
from refit.pipeline.cli.main import own_keys
from refit.pipeline.cli.services import provide_for_trial
from refit.pipeline.cli.workloads import Count, Figures, Hashes, Workload
from refit.pipeline.config.build import needs_uri, open_reader, open_store
from refit.pipeline.config.compose import anchor_paths, compose, compose_like_job, instantiate, key_of, literal
from refit.pipeline.config.values import hide_in_override
from refit.pipeline.errors import ConfigError, IntegrityError, real_number, whole_number
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.rank import Launcher
from refit.pipeline.runtime.threads import default_count
from refit.pipeline.store import Store
from refit.stages.backends.stores.directory import DirectoryStore

_STEPS = 7
_PRIMER = Workload(size=8e6, tensors=4)  # loads the kernels and clients, whose memory no model's size explains


class BenchRunner(ExitStack):
    """A trainer's ranks and a generator's, which can run one benchmark after another."""

    def __init__(self, launcher: Launcher, trainers: int = 1, tensor_parallel: int = 1, device: str = "cpu") -> None:
        def start(side: type, ranks: int) -> Mesh:
            factory, name = partial(side, device=device), side.__name__.lower()
            return starting.enter_context(closing(Mesh(launcher, factory, {"tp": ranks}, name=name)))

        super().__init__()
        self._parts = math.lcm(trainers, tensor_parallel)
        self._facts = {"trainers": trainers, "tensor_parallel": tensor_parallel, "device": device}
        with ExitStack() as starting:
            self._trainer, self._generator = start(Trainer, trainers), start(Generator, tensor_parallel)
            self._trainer.started.result()
            self._generator.started.result()
            self.push(starting.pop_all())

    def run(
        self, workload: Workload, contenders: Sequence[Contender], steps: int, threads: int, warmup: int = 1
    ) -> list[Figures]:
        """A row for each contender and step. The first version, which is full, and `warmup` steps have none."""
        with ExitStack() as stack:
            for side in (self._trainer, self._generator):
                stack.callback(side.ask, "close")
            specs = self._trainer.ask("open", workload, contenders, threads)[0]
            self._generator.ask("open", specs, contenders)
            rows = [row for number in range(1 + warmup + steps) for row in self._step(number, contenders)]
        total = sum(math.prod(shape) * dtype.itemsize for dtype, shape in specs.values())
        facts = self._facts | {"total_bytes": total, "tensors": len(specs), "threads": max(threads, 1)}
        if len(contenders) > 1 or workload.workload != "stepped":  # others' memory would count as this one's
            facts |= {"trainer_memory_bytes": None, "generator_memory_bytes": None}
        return [row | facts for row in rows if row["step"] > warmup]

    def _step(self, number: int, contenders: Sequence[Contender]) -> Iterator[Figures]:
        if number:
            self._trainer.ask("step")
        ranks = self._trainer.ask(lambda trainer: trainer.yardsticks.measure())
        shared = {key: (max if key.endswith("seconds") else sum)(rank[key] for rank in ranks) for key in ranks[0]}
        for name in (contender.name for contender in contenders):
            sent = _slowest(self._trainer.ask("move", name, number))
            received = _slowest(self._generator.ask("move", name, number))
            expected, errors = zip(*self._trainer.ask("published", name, self._parts), strict=True)
            differences = _joined(expected) ^ _joined(self._generator.ask("hashes", name, self._parts))
            if wrong := sorted({tensor for (tensor, _), _ in differences}):
                raise IntegrityError(f"bench: after step {number} of {name}, the generator differs in {listed(wrong)}.")
            for side in (self._trainer, self._generator):
                side.ask("settle" if number else "trim")
            yield {"contender": name, "step": number} | shared | _row(sent, received) | _slowest(errors)


def _joined(ranks: Sequence[Hashes]) -> set[tuple[tuple[str, int], str]]:
    return {item for rank in ranks for item in rank.items()}


def _slowest(ranks: Sequence[Figures]) -> Figures:
    """The largest of each figure over the ranks, and the first rank's times by stage."""
    return {
        key: max(rank[key] for rank in ranks) if isinstance(value, int | float) else value
        for key, value in ranks[0].items()
    }


def _row(sent: Figures, received: Figures) -> Figures:
    row = {"publish_seconds": sent.pop("seconds"), "receive_seconds": received.pop("seconds")}
    row["seconds"] = sum(row.values())
    for side, figures in (("trainer", sent), ("generator", received)):
        row |= {f"{side}_{key}": figures.pop(key) for key in ("cpu_seconds", "memory_bytes", "shard_bytes")}
    return row | {"written_bytes": sent["wire_bytes"]} | sent | received


def measure(config: DictConfig) -> list[Figures]:
    """The job's configuration and those of `compare`, through the same steps."""
    return _measure(config, _compared(config), config.trainers, config.tensor_parallel)


def measure_ranks(config: DictConfig, ranks: tuple[Count, ...] = (1, 2, 4)) -> list[Figures]:
    """The same model on more and more ranks, on both sides."""
    if config.compare or config.workload != "stepped" or not ranks:
        raise ConfigError("bench: suite=ranks counts memory, so it takes workload=stepped, no compare, and some ranks.")
    return [row for count in ranks for row in _measure(config, _compared(config), count, count)]


@contextmanager
def scratch(name: str, config: DictConfig) -> Iterator[Refit]:
    """A contender with a new, empty history, and a control plane if it needs one. Both end with the block."""
    config, unique = copy.deepcopy(config), f"bench-{secrets.token_hex(6)}"
    with ExitStack() as stack:
        if config.uri is not None:
            open_store(config).close()  # a bad uri is refused under its own name
            config.uri = literal(f"{config.uri.rstrip('/')}/{unique}")
            store = stack.enter_context(closing(open_store(config)))
            stack.callback(_remove, store)
        provide_for_trial(config, stack)
        if config.get("link_mbps") is not None:
            _slow_down(config)
        config.run = unique
        yield Refit(name, config)


def _slow_down(config: DictConfig) -> None:
    if real_number("bench: link_mbps", config.link_mbps) == 0:
        raise ConfigError(f"bench: link_mbps is {config.link_mbps!r}; it must be a number above 0, such as 100.")
    if not needs_uri(config) or scheme_of(config.uri) != "file":
        raise ConfigError("bench: link_mbps slows a folder down. Give no bucket as uri, and a graph that uses a store.")
    with open_dict(config):
        config.store.schemes.file._target_ = f"{SlowFolder.__module__}.{SlowFolder.__name__}"
        config.store.schemes.file.link_mbps = config.link_mbps


def _remove(store: Store) -> None:
    store.delete([listed.key for listed in store.list("")])
    if isinstance(store, DirectoryStore):
        with suppress(OSError):
            os.rmdir(store.path)


def _measure(config: DictConfig, configs: dict[str, DictConfig], trainers: int, tensor_parallel: int) -> list[Figures]:
    keys = [field.name for field in fields(Workload) if field.name in config]
    workload = Workload(**{key: config[key] for key in keys}, recorded=_recorded(config))
    _check(config, trainers, tensor_parallel)
    steps = _step_count(config, workload)
    threads = default_count() if config.workers is None else whole_number("workers", config.workers, least=0)
    with ExitStack() as stack:
        contenders = [stack.enter_context(scratch(*named)) for named in configs.items()]
        rivals = []
        if config.device != "cpu" and config.suite == "steps" and trainers == tensor_parallel:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="refit-bench-"))
            rivals.append(PlainTorch(Path(folder), threads))
        launcher = stack.enter_context(instantiate(config.launcher))
        runner = stack.enter_context(BenchRunner(launcher, trainers, tensor_parallel, config.device))
        if len(contenders) == 1:
            with scratch("primer", config) as primer:
                runner.run(_PRIMER, [primer], 1, threads, warmup=0)
        rows = runner.run(workload, [*contenders, *rivals], steps, threads, config.warmup)
    facts = {name: results.facts(contender_config) for name, contender_config in configs.items()}
    return [row | facts.get(row["contender"], {}) for row in rows]


def _recorded(config: DictConfig) -> DictConfig | None:
    """How to read the history that is replayed. The graph under test says nothing of that."""
    if config.history_uri is None:
        return None
    recorded = copy.deepcopy(config)
    recorded.uri, recorded.transfer = literal(config.history_uri), compose([]).transfer
    anchor_paths(recorded)
    return recorded


def _step_count(config: DictConfig, workload: Workload) -> int:
    if config.steps is not None:
        whole_number("bench: steps", config.steps)
    if workload.recorded is None:
        return config.steps or _STEPS
    with open_reader(workload.recorded) as reader:
        versions = len(reader.entries())
    if versions < (needed := 1 + config.warmup + (config.steps or 1)):
        raise ConfigError(f"bench: steps and warmup need {needed:,} versions, and the history has {versions:,}.")
    return config.steps or versions - 1 - config.warmup


def _check(config: DictConfig, trainers: int, tensor_parallel: int) -> None:
    whole_number("bench: trainers", trainers)
    whole_number("bench: tensor_parallel", tensor_parallel)
    whole_number("bench: warmup", config.warmup, least=0)
    try:
        known = torch.device(config.device).type in ("cpu", "cuda") and isinstance(config.device, str)
    except (RuntimeError, TypeError):
        known = False
    if not known:
        raise ConfigError(f"bench: device is {config.device!r}; it must be cpu, cuda or cuda:N.")


def _compared(config: DictConfig) -> dict[str, DictConfig]:
    """Each configuration by name: the job's first, then the job's with each item of `compare` on top."""
    hydra = HydraConfig.get()
    if not OmegaConf.is_list(config.compare) or not all(isinstance(item, str) for item in config.compare):
        raise ConfigError("""bench: compare is a list of overrides, as in "compare=['graph=full','workers=1']".""")
    configs = {str(hydra.runtime.choices["graph"]): config}
    shared = {"launcher", *OmegaConf.create(own_keys("bench"))}
    for item in config.compare:
        try:
            more = shlex.split(item)
        except ValueError as error:
            raise ConfigError(f"bench: cannot read an item of compare: {error}.") from None
        keys = {key_of(override) for override in more}
        if clash := [key for key in keys if key.partition(".")[0] in shared]:
            raise ConfigError(f"bench: all of compare share one {clash[0]}. To vary it, use --multirun.")
        kept = [each for each in hydra.overrides.task if key_of(each) not in keys]
        configs[hide_in_override(item)] = compose_like_job([*kept, *more])
    return configs
