"""Adapters for TRL's online trainers. Importing this module does not import TRL."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import torch

import refit
from refit.pipeline.errors import ConfigError
from refit.pipeline.runtime.checks import one_of
from refit.stages.trainers.adapter import Adapter, calling_object
from refit.stages.trainers.trl_sync import TrlSync

T = TypeVar("T", bound=type)


def with_refit(
    trainer_class: T,
    *overrides: str,
    audit: str | None = None,
    quorum: int | None = None,
    on_published: Callable[[Any], object] | None = None,
    graph: Any = None,
) -> T:
    """A subclass of a TRL trainer, such as `GRPOTrainer`, whose weights reach vLLM through Refit.

    Args:
        overrides: as for `refit.publisher`, and likewise `graph`. `capture.dtype` is by default vLLM's.
        audit: `warn` or `raise`. TRL's own sync stays, and Refit compares vLLM's weights with the trainer's after it.
        quorum: also wait until this many of the generators that the control plane knows serve each version.
        on_published: called with each report on the main process, before vLLM samples.
    """
    if not (isinstance(trainer_class, type) and hasattr(trainer_class, "train")):
        raise ConfigError(
            f"with_refit takes a trainer's class, but got {trainer_class!r:.60}. Write "
            'with_refit(GRPOTrainer, "uri=...")(model, ...).'
        )
    if audit is not None:
        one_of("audit", audit, ("warn", "raise"))
    options = {"quorum": quorum, "on_published": on_published, "graph": graph}
    base: Any = trainer_class

    class WithRefit(base):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            with nullcontext() if audit else _without_nccl():
                super().__init__(*arguments, **keywords)
            self._refit = TrlSync(self, overrides, audit, **options)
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


def _without_nccl() -> Any:
    """TRL's constructor opens an NCCL group with the server, and has no setting against that."""
    return mock.patch("trl.generation.vllm_client.VLLMClient.init_communicator", lambda *_, **__: None)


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
        self._log.attach(getattr(calling_object("_trainer"), "_trainer", None))  # TRL calls from a callback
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
