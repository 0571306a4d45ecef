"""Adapters for TRL's online trainers. Importing this module does not import TRL."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import repeat
from typing import Any, TypeVar

import torch

import refit
from refit.pipeline.config.compose import Override, compose
from refit.pipeline.errors import ConfigError, IntegrityError, log, one_of
from refit.pipeline.geometry.tensors import listed
from refit.stages.backends.weights.sources import use_tokenizer
from refit.stages.engines.servers import VllmServer
from refit.stages.engines.servers.offline import OfflineLlm
from refit.stages.engines.servers.updater import ServerUpdater
from refit.stages.trainers.adapter import Adapter, calling_object, metrics_of

T = TypeVar("T", bound=type)


class TrlSync(Adapter):
    """Every rank publishes its own shard. Then vLLM installs that version, or is compared with it after TRL's sync."""

    def __init__(
        self, trainer: Any, overrides: Sequence[Override], audit: str | None, servers: Sequence[str], **options: Any
    ) -> None:
        self._trainer, self._audit, self._is_main = trainer, audit, trainer.accelerator.is_main_process
        self._step: int | None = None  # the last one published
        super().__init__(*overrides, **options)
        self._updaters, dtype = self._connect(servers)
        if self.graph is None:  # the user's overrides come last, and win
            self.overrides = (f"capture.dtype={dtype}", *(["graph=audit"] if audit else []), *overrides)
        self._opened()  # so that a bad setting is reported before training starts
        self._log_into(trainer)
        use_tokenizer(trainer.model, trainer.processing_class)

    def sync(self, trl_sync: Callable[[], object]) -> None:
        """Return once vLLM samples from the trainer's present weights. Every rank calls this together."""
        start, report = time.perf_counter(), self._publish()
        if self._audit:
            published = time.perf_counter()
            trl_sync()
            start += time.perf_counter() - published  # that time is TRL's
        metrics = {"refit/wire_bytes": report.wire_bytes} if self._audit else metrics_of(report)  # an audit has no diff
        if self._updaters:
            metrics |= self._checked(report.version) if self._audit else self._installed(report.version)
        self._published(report, self._is_main, metrics | {"refit/seconds": time.perf_counter() - start})

    def finish(self) -> None:
        """TRL syncs only before it samples, so the history would lack the last step."""
        moved = self._step != self._trainer.state.global_step or self._trainer.args.load_best_model_at_end
        if moved and not self._audit:
            report = self._publish()
            if self.on_published and self._is_main:
                self.on_published(report)

    def _publish(self) -> Any:
        trainer = self._trainer
        self._step = trainer.state.global_step
        return self._opened().publish(trainer.model_wrapped, metadata={"step": self._step})

    def _installed(self, version: str) -> dict[str, float]:
        """Raises unless every server holds it, since a router may pick any."""
        generation = getattr(self._trainer, "vllm_generation", None)
        if generation and generation.mode == "colocate" and generation.enable_sleep_mode:  # its weights were discarded
            if torch.accelerator.is_available():
                torch.accelerator.empty_cache()  # vLLM needs the memory that training has freed
            generation.llm.wake_up(tags=["weights"])
            generation._llm_weights_sleeping = False
        pauses = [report.pause_seconds for report in self._on_each(ServerUpdater.update, version) if report]
        return {"refit/pause_seconds": max(pauses, default=0), "refit/lag": 0}

    def _checked(self, version: str) -> dict[str, float]:
        """Goes by the server that differs most."""
        reports = self._on_each(ServerUpdater.check, version)
        report = max(reports, key=lambda report: (not report.matches, len(report.differing)))
        if not report.matches:
            faults = (
                f"{name!r} is still {report.stale[name]}'s" if name in report.stale else f"{name!r} differs"
                for name in report.differing
            )
            message = (
                f"After TRL's sync at step {self._step}, vLLM is not shown to hold the trainer's weights, {version}: "
                f"{listed(faults) or 'most of the model could not be compared'}."
            )
            if self._audit == "raise":
                raise IntegrityError(message)
            log.warning("%s", message)
        return {"refit/differing_tensors": len(report.differing), "refit/unchecked_tensors": len(report.unchecked)}

    def _on_each(self, call: Callable[[ServerUpdater, str], Any], version: str) -> list[Any]:
        first, *others = self._updaters
        with ThreadPoolExecutor(max(len(others), 1), "refit-server") as threads:
            rest = threads.map(call, others, repeat(version))
            return [call(first, version), *rest]  # on this thread, where Ctrl-C arrives and a colocated `LLM` runs

    def _connect(self, urls: Sequence[str]) -> tuple[list[ServerUpdater], str]:
        """What this rank updates, and the dtype that vLLM serves. Only the main process talks to servers."""
        from accelerate.utils import broadcast_object_list

        trainer, servers, dtype = self._trainer, [], None
        generation = getattr(trainer, "vllm_generation", None)
        if generation is None and not hasattr(trainer, "rollout_worker"):
            raise ConfigError(
                f"with_refit: this {type(trainer).__name__} does not sample from vLLM through TRL's VLLMGeneration. "
                "Set use_vllm=True, or publish with RefitCallback."
            )
        if generation is not None and generation.mode == "colocate":
            if urls:
                raise ConfigError("with_refit: servers= is for vllm_mode='server', and this trainer is colocated.")
            dtype = generation.llm.llm_engine.model_config.dtype
            return [ServerUpdater(OfflineLlm(generation.llm), self.overrides)], str(dtype).removeprefix("torch.")
        if self._is_main:
            if generation is None:
                trainer.vllm_client.wait_for_server_ready()
            url = trainer.vllm_client.server_url if generation is None else generation.vllm_client.base_url
            servers = [VllmServer(each, timeout_s=compose(self.overrides).timeout_s) for each in urls or [url]]
            dtype = servers[0].settings()["model_config"]["dtype"]
        updaters = [ServerUpdater(server, self.overrides) for server in servers]
        return updaters, broadcast_object_list([dtype])[0].removeprefix("torch.")


def with_refit(
    trainer_class: T,
    *overrides: Override,
    servers: Sequence[str] = (),
    audit: str | None = None,
    quorum: int | None = None,
    on_published: Callable[[Any], object] | None = None,
    graph: Any = None,
) -> T:
    """A subclass of a TRL trainer, such as `GRPOTrainer`, whose weights reach vLLM through Refit.

    Args:
        overrides: as for `refit.publisher`, and likewise `graph`. `capture.dtype` is by default vLLM's.
        servers: the address of each vLLM server, if TRL samples through a router.
        audit: `warn` or `raise`. TRL's own sync stays, and Refit compares vLLM's weights with the trainer's after it.
        quorum: also wait until this many of the generators that the control plane knows serve each version.
        on_published: called with each report on the main process, before vLLM samples.
    """
    if not (isinstance(trainer_class, type) and hasattr(trainer_class, "train")):
        raise ConfigError(
            f"with_refit takes a trainer's class, but got {trainer_class!r:.60}. Write "
            'with_refit(GRPOTrainer, "uri=...")(model, ...).'
        )
    if isinstance(servers, str) or len(set(servers)) < len(servers):
        raise ConfigError(f"with_refit: servers is {servers!r}, but must be a list of different addresses.")
    if audit is not None:
        one_of("audit", audit, ("warn", "raise"))
    options = {"quorum": quorum, "on_published": on_published, "graph": graph}
    base: Any = trainer_class

    class WithRefit(base):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            with _full_weights_only(through_refit=not audit):
                super().__init__(*arguments, **keywords)
            self._refit = TrlSync(self, overrides, audit, servers, **options)
            if generation := getattr(self, "vllm_generation", None):
                generation.sync_weights = partial(self._refit.sync, generation.sync_weights)
            elif not audit:
                self.weight_transfer = None

        def train(self, *arguments: Any, **keywords: Any) -> Any:
            try:
                output = super().train(*arguments, **keywords)
                self._refit.finish()
                return output
            finally:
                self._refit.close()

        # The asynchronous trainers have no `vllm_generation`, and call these two instead.

        def _init_lora_sync(self, model: Any) -> bool:
            return False  # adapters are merged, even for a server that could load them

        def _sync_weight_merged(self, began: float) -> tuple[float, float, float]:
            """Gives the times at which TRL's pause, barrier and transfer ended. Refit pauses only to install."""
            self._refit.sync(partial(super()._sync_weight_merged, began))
            if not audit and self.accelerator.is_main_process:  # only now, so that no rollout is dated too late
                self.model_version += 1
                self.rollout_worker.update_model_version(self.model_version)
            return began, began, time.time()

    WithRefit.__init__.__wrapped__ = base.__init__  # type: ignore[attr-defined]  # so that it shows TRL's signature
    WithRefit.__name__ = WithRefit.__qualname__ = base.__name__  # TRL writes it into model cards
    return WithRefit  # type: ignore[return-value]


@contextmanager
def _full_weights_only(through_refit: bool) -> Iterator[None]:
    """While a trainer is constructed, leave out those of TRL's steps that no setting turns off.

    TRL would send a LoRA adapter alone to a server that can load one, while a version holds the merged weights. And
    for its own sync, it demands a server that is unquantised and set up for NCCL. Older releases lack some steps.
    """
    from trl.generation import vllm_client, vllm_generation

    steps: list[tuple[object, str]] = [(vllm_generation, "select_adapter_sync")]
    if through_refit:
        steps += [(vllm_client.VLLMClient, name) for name in ("_check_weight_transfer", "init_communicator")]
    with ExitStack() as restore:
        for owner, name in steps:
            if hasattr(owner, name):
                restore.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, lambda *_, **__: False)
        yield


class RefitWeightTransfer(Adapter):
    """The `weight_transfer` of TRL's AsyncGRPOTrainer, for servers that follow the history by themselves.

    It publishes each sync from the main process. Generators go on serving, and pause only for their own install.

    Args:
        overrides: as for `refit.publisher`, and likewise `graph`.
        wait: return to TRL only once the generators serve the version. Needs the control plane.
        quorum: wait for this many generators, instead of all.
        on_published: called with each report before TRL goes on.
    """

    _group = refit.ALONE
    _staged: Any = None

    def init_weight_transfer(self) -> None:
        callback = calling_object("_trainer")  # TRL calls from one of its callbacks
        self._log_into(callback and callback._trainer)
        self._opened()

    def pause(self) -> None:
        """TRL calls this before any byte is ready, which is too early to stop a generator."""

    def send_weights(self, iterator: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Only captures: the other ranks are waiting, and LoRA may be unmerged as soon as this returns."""
        try:
            if self._staged is not None:
                self._staged.discard()
                self._staged = None
            self._staged = self._opened().stage(pair for pair in iterator)
        finally:
            deque(iterator, maxlen=0)  # the other ranks are in its collectives, whatever happened here

    def resume(self) -> None:
        if self._staged is not None:
            report = self._staged.publish()
            self._staged = None
            self._published(report, is_main=True)

    def destroy(self) -> None:
        self._staged = None
        self.close()
