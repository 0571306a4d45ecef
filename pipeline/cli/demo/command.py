"""The demo's set-up, its loop (publish, refit, sample, check, learn), and what it prints."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from statistics import fmean

from omegaconf import DictConfig

from refit.pipeline.cli.demo.policy import MOST_TOKENS, Sampler, Trainer
from refit.pipeline.cli.services import provide_for_trial
from refit.pipeline.cli.terminal import count, share, size
from refit.pipeline.config.compose import instantiate
from refit.pipeline.errors import ConfigError, IntegrityError, printable, real_number, whole_number
from refit.pipeline.launch.fleet import Fleet, Served
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.runtime.report import PublishReport

_ROW = "{:>4}  {:<8}{:>6}  {:>8}  {:>9}  {:>9}  {:>9}  {}"


def _train(trainer: Mesh, fleet: Fleet, config: DictConfig) -> tuple[list[PublishReport], list[float]]:
    """Print a row for each step. Gives the steps' reports and their mean rewards."""
    print(_ROW.format("step", "version", "reward", "changed", "sent", "of model", "pause", "exact"), flush=True)
    reports, rewards = [], []
    for step in range(1, config.steps + 1):
        reports.append(report := trainer.ask("publish")[0])
        installing, expected = fleet.refit(report.version), trainer.ask("sha256")[0]
        pause_s = max((install.pause_seconds for install in installing.survivors().values() if install), default=0.0)
        sampled = fleet.call("sample", config.rollouts, config.tokens).survivors()
        check(sampled, report.version, expected)
        groups = [served.value for served in sampled.values()]
        rewards.append(mean := fmean(reward for group in groups for reward in group.rewards))

        changed = share(report.changed_bytes, report.total_bytes) if report.base else "whole"
        sent = size(report.wire_bytes), share(report.wire_bytes, report.total_bytes)
        installed = f"{pause_s * 1e3:.1f} ms", f"{len(groups)} of {config.generators}"
        print(_ROW.format(step, printable(report.version), f"{mean:.3f}", changed, *sent, *installed), flush=True)
        if step < config.steps:
            trainer.ask("learn", groups)
    return reports, rewards


def check(sampled: dict[str, Served], version: str, expected: str) -> None:
    for name, served in sampled.items():
        for rank, rollouts in enumerate(served.values):
            if (served.version, rollouts.weights) != (version, expected):
                raise IntegrityError(
                    f"demo: {name} rank {rank} is not exact. It reports {served.version} and its weights have SHA-256 "
                    f"{rollouts.weights[:16]}; the trainer's {version} has {expected[:16]}."
                )


def demo(config: DictConfig) -> None:
    """Run a real RL loop, and check at every step that the generators hold exactly the trainer's weights.

        refit demo                                        a small model of our own: no download, server or GPU
        refit demo model=HuggingFaceTB/SmolLM2-135M-Instruct steps=5
        refit demo uri=runs/demo                          keep the history, for inspect, verify and pull
        refit demo trainers=2 tensor_parallel=2           FSDP2 shards to tensor-parallel ranks
        refit demo graph=nixl                             memory to memory; starts its own control plane
        refit demo launcher=ray generators=3              or torchrun, or monarch

    The trainer takes policy-gradient steps (AdamW, fp32 masters) on rollouts that bf16 generators sample in other
    processes. The reward is the share of digits in the text. A mismatch of one bit fails the command.
    """
    _complete(config)
    kept, control_plane = config.uri, config.control.address
    with ExitStack() as stack:
        provide_for_trial(config, stack)
        if config.control.address != control_plane:
            print(f"Started a control plane on {config.control.address}.")
        print(_introduction(config), flush=True)
        launcher = stack.enter_context(instantiate(config.launcher))
        factory = partial(Trainer, config=config)
        trainer = Mesh(launcher, factory, {"fsdp": config.trainers}, within="fsdp", name="trainer")
        stack.callback(trainer.close)
        shape = {"replica": config.generators, "tp": config.tensor_parallel}
        sampler = partial(Sampler, model=config.model)
        fleet = stack.enter_context(Fleet(config, sampler, shape, lambda worker: worker.module, launcher))
        trainer.started.result()
        reports, rewards = _train(trainer, fleet, config)
    print("\nEvery rollout came from exactly the trainer's weights (SHA-256 of all tensors, on every rank).")
    if config.steps > 1:
        print(_summary(reports, rewards))
    if kept:
        print(f"The history is in {printable(kept)}.")


def _complete(config: DictConfig) -> None:
    """Fill in the defaults that depend on the model, and refuse what cannot run."""
    small = config.model is None
    if config.rollouts is None:
        config.rollouts = 32 if small else 4
    if config.learning_rate is None:
        config.learning_rate = 3e-6 if small else 1e-6
    for key in ("steps", "generators", "tensor_parallel", "trainers", "rollouts", "tokens"):
        whole_number(f"demo: {key}", config[key], most=MOST_TOKENS if key == "tokens" else None)
    real_number("demo: learning_rate", config.learning_rate)
    if config.trainers > config.rollouts:
        raise ConfigError(f"demo: {config.trainers} trainers need rollouts={config.trainers} or more, one for each.")
    if "dtype" not in config.capture or config.capture.dtype not in (None, "bfloat16"):
        raise ConfigError("demo: its generators are bfloat16, so leave capture and capture.dtype at their defaults.")
    config.capture.dtype = "bfloat16"


def _introduction(config: DictConfig) -> str:
    model = printable(config.model or "a small decoder")
    ranks = f" of {config.tensor_parallel} ranks" if config.tensor_parallel > 1 else ""
    return (
        f"Teaching {model} to write digits: {count(config.trainers, 'trainer rank')} (AdamW on fp32, learning rate "
        f"{config.learning_rate:g}), {count(config.generators, 'bf16 generator')}{ranks}.\n"
    )


def _summary(reports: Sequence[PublishReport], rewards: Sequence[float]) -> str:
    part, total = max(len(rewards) // 4, 1), reports[0].total_bytes
    before, after = fmean(rewards[:part]), fmean(rewards[-part:])
    sent = fmean(report.wire_bytes for report in reports[1:])
    return (
        f"Mean reward: {before:.3f} at the start, {after:.3f} at the end ({count(part, 'step')} each).\n"
        f"After the first, a step sent {size(sent)} on average: {share(sent, total)} of the {size(total)} model."
    )
