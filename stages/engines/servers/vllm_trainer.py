"""The weight-transfer back end "refit", for frameworks that use vLLM's trainer-side factory or its update routes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import refit
from refit.pipeline.errors import ConfigError
from refit.stages.engines.servers.protocol import importing
from refit.stages.engines.servers.updater import for_ranks
from refit.stages.engines.servers.vllm import rank_of, register, workers

with importing("vLLM"):
    from vllm.distributed.weight_transfer import base

register()  # a trainer's process does not load vLLM's plug-ins by itself


@dataclass
class RefitTrainerInitInfo(base.TrainerInitInfo):
    """`overrides` open the publisher here and the subscribers in the server, so they must name the `uri`."""

    backend: ClassVar[str] = "refit"
    overrides: list[str] = field(default_factory=list)


class RefitTrainerEngine(base.TrainerWeightTransferEngine):
    """Rank 0 publishes the whole tensors that the source gives, and has the server install that version.

    As with vLLM's other back ends, the caller pauses and resumes the server. `report` is the last publish's.
    """

    init_info_cls = RefitTrainerInitInfo
    report: Any = None
    _publisher: Any = None

    @classmethod
    def trainer_init(cls, init_info: RefitTrainerInitInfo, *, client: Any, source: Any = None) -> Self:
        if source is None:
            raise ConfigError("The refit back end publishes a WeightSource. Pass source=ModuleSource(model).")
        if not source.implements_iter_full() or len(source.owned_names(0)) < len(source.metadata):
            raise ConfigError(
                "The refit back end needs a source whose iter_full gives rank 0 every tensor. For other shardings, "
                "publish from every rank with refit.publisher."
            )
        engine = cls(client=client, source=source, is_sender=init_info.is_sender)
        if engine.is_sender:
            client.init_weight_transfer_engine({"overrides": for_ranks(init_info.overrides)})
            engine._publisher = refit.publisher(*init_info.overrides, group=refit.ALONE)
        return engine

    def send_weights(self) -> None:
        weights = self.source.iter_full()
        try:
            if self.is_sender:
                self.report = self._publisher.publish(weights)
        finally:
            for _ in weights:  # every rank must take part in the source's collectives to the end
                pass
        if self.is_sender:
            self.client.start_weight_update()
            self.client.update_weights({"version": self.report.label})
            self.client.finish_weight_update(self.report.label)

    def shutdown(self) -> None:
        if self._publisher:
            self._publisher.close()


# The other half runs in the server's workers.


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    overrides: list[str] = field(default_factory=list)


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    version: str | None = None


class RefitBackend(base.WeightTransferEngine):
    """vLLM's own update routes fetch and install in one call. `refit follow` stages first, through the `refit` RPC."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _overrides: Sequence[str] = ()

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        self._overrides = init_info.overrides

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))  # the base class then needs an accelerator

    def receive_weights(self, update_info: UpdateInfo) -> None:
        worker = next(each for each in workers if each.vllm_config is self.vllm_config)  # vLLM does not say which
        rank_of(worker).sync(self._overrides, update_info.version)

    def start_weight_update(self) -> None:
        """Nothing to do: an install is one transaction, and the subscriber is closed with the worker."""

    finish_weight_update = shutdown = start_weight_update
