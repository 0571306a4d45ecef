"""Refit inside a TRL trainer that samples from vLLM: in place of TRL's weight sync, or auditing it."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import refit
from refit.pipeline.config.compose import compose
from refit.pipeline.errors import ConfigError, IntegrityError
from refit.pipeline.geometry.schema import listed
from refit.stages.engines.servers import VllmServer
from refit.stages.engines.servers.updater import ServerUpdater
from refit.stages.trainers.adapter import Adapter, metrics_of

log = logging.getLogger("refit")


class _Server:
    """A vLLM server. Only the main process talks to it."""

    def __init__(self, url: str, overrides: Sequence[str]) -> None:
        updater = ServerUpdater(VllmServer(url, timeout_s=compose(overrides).timeout_s), overrides)
        self.sync, self.check = updater.update, updater.check

    def close(self) -> None:
        """The server keeps its weights, and whatever it needs for the next update."""


class _Colocated:
    """The `LLM` in this process. With sleep mode on, TRL discards its weights after each batch of samples."""

    def __init__(self, generation: Any, overrides: Sequence[str]) -> None:
        self._generation, self._overrides = generation, overrides
        self._subscriber: Any = None

    def sync(self, version: str) -> Any:
        generation = self._generation
        if generation.enable_sleep_mode:
            if torch.accelerator.is_available():
                torch.accelerator.empty_cache()  # vLLM needs the memory that training has freed
            generation.llm.wake_up(tags=["weights"])
            generation._llm_weights_sleeping = False
        return self._opened().sync(version)

    def check(self, version: str) -> Any:
        return self._opened().check(version)

    def close(self) -> None:
        subscriber, self._subscriber = self._subscriber, None
        if subscriber is not None:
            subscriber.close()

    def _opened(self) -> Any:
        if self._subscriber is None:
            self._subscriber = refit.subscriber(self._generation.llm, *self._overrides)
        return self._subscriber


class TrlSync(Adapter):
    """Every rank publishes its own shard. Then vLLM installs that version, or is compared with it after TRL's sync."""

    def __init__(self, trainer: Any, overrides: Sequence[str], audit: str | None, **options: Any) -> None:
        self._trainer, self._audit, self._is_main = trainer, audit, trainer.accelerator.is_main_process
        self._step: int | None = None  # the last one published
        super().__init__(*overrides, **options)
        self._engine, dtype = self._connect()
        if self.graph is None:  # the user's overrides come last, and win
            self.overrides = (f"capture.dtype={dtype}", *(["graph=audit"] if audit else []), *overrides)
        self._opened()  # so that a bad setting is reported before training starts
        self._log.attach(trainer)

    def sync(self, trl_sync: Callable[[], object]) -> None:
        """Return once vLLM samples from the trainer's present weights. Every rank calls this together."""
        start, report = time.perf_counter(), self._publish()
        if self._audit:
            published = time.perf_counter()
            trl_sync()
            start += time.perf_counter() - published  # that time is TRL's
        metrics = {"refit/wire_bytes": report.wire_bytes} if self._audit else metrics_of(report)  # an audit has no diff
        if self._engine is not None:
            metrics |= self._checked(report.version) if self._audit else self._installed(report.version)
        self._published(report, self._is_main, metrics | {"refit/seconds": time.perf_counter() - start})

    def finish(self) -> None:
        """TRL syncs only before it samples, so the history would lack the last step."""
        moved = self._step != self._trainer.state.global_step or self._trainer.args.load_best_model_at_end
        if moved and not self._audit:
            report = self._publish()
            if self.on_published and self._is_main:
                self.on_published(report)

    def close(self) -> None:
        try:
            if self._engine is not None:
                self._engine.close()
        finally:
            super().close()

    def _publish(self) -> Any:
        trainer = self._trainer
        self._step = trainer.state.global_step
        return self._opened().publish(trainer.model_wrapped, metadata={"step": self._step})

    def _installed(self, version: str) -> dict[str, float]:
        report = self._engine.sync(version)
        return {"refit/pause_seconds": report.pause_seconds if report else 0, "refit/lag": 0}

    def _checked(self, version: str) -> dict[str, float]:
        report = self._engine.check(version)
        if not report.matches:
            faults = (
                f"{name!r} is still {report.stale[name]}'s" if name in report.stale else f"{name!r} differs"
                for name in report.differing
            )
            message = (
                f"After TRL's sync at step {self._step}, vLLM is not shown to hold the trainer's weights, {version}: "
                f"{listed(faults) or 'no tensor could be compared'}."
            )
            if self._audit == "raise":
                raise IntegrityError(message)
            log.warning("%s", message)
        return {"refit/differing_tensors": len(report.differing), "refit/unchecked_tensors": len(report.unchecked)}

    def _connect(self) -> tuple[Any, str]:
        """This rank's way to vLLM, if it has one, and the dtype that vLLM serves."""
        from accelerate.utils import broadcast_object_list

        trainer, engine, dtype = self._trainer, None, None
        generation = getattr(trainer, "vllm_generation", None)
        if generation is None and not hasattr(trainer, "rollout_worker"):
            raise ConfigError(
                f"with_refit: this {type(trainer).__name__} does not sample from vLLM through TRL's VLLMGeneration. "
                "Set use_vllm=True, or publish with RefitCallback."
            )
        if generation is not None and generation.mode == "colocate":
            dtype = generation.llm.llm_engine.model_config.dtype
            return _Colocated(generation, self.overrides), str(dtype).removeprefix("torch.")
        if self._is_main:
            if generation is None:
                client, url = trainer.vllm_client, trainer.vllm_client.server_url
                client.wait_for_server_ready()
            else:
                client, url = generation.vllm_client, generation.vllm_client.base_url
            engine = _Server(url, self.overrides)
            dtype = client.get_server_info()["model_config"]["dtype"]
        return engine, broadcast_object_list([dtype])[0].removeprefix("torch.")
