"""The `weight_transfer` object of TRL's AsyncGRPOTrainer. It needs nothing from TRL but its calls."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch

import refit


class RefitWeightTransfer:
    """Publishes each sync from the main process. Generators go on serving, and pause only for their own install.

    Args:
        overrides: as for `refit.publisher`, and likewise `graph`.
        wait: return to TRL only once the generators serve the version, so that the staleness it counts is the
            real one. Needs the control plane.
        on_published: called with each report before TRL goes on.
    """

    def __init__(
        self,
        *overrides: str,
        wait: bool = False,
        on_published: Callable[[Any], object] | None = None,
        graph: Any = None,
    ) -> None:
        self.overrides, self.graph = overrides, graph
        self.wait, self.on_published = wait, on_published
        self._publisher: Any = None
        self._staged: Any = None

    def init_weight_transfer(self) -> None:
        if self._publisher is None:
            self._publisher = refit.publisher(*self.overrides, graph=self.graph, group=refit.ALONE)

    def pause(self) -> None:
        """TRL calls this before any byte is ready, which is too early to stop a generator."""

    def send_weights(self, iterator: Iterator[tuple[str, torch.Tensor]]) -> None:
        """Only captures: the other ranks are waiting, and LoRA is unmerged as soon as this returns."""
        try:
            self.init_weight_transfer()  # TRL does not call it again for a second train()
            if self._staged is not None:
                self._staged.discard()
                self._staged = None
            self._staged = self._publisher.stage(pair for pair in iterator)
        finally:
            deque(iterator, maxlen=0)  # the other ranks are in its collectives, whatever happened here

    def resume(self) -> None:
        if self._staged is None:
            return
        report = self._staged.publish()
        self._staged = None
        if self.on_published:
            self.on_published(report)
        if self.wait:
            self._publisher.wait(report.version)

    def destroy(self) -> None:
        publisher, self._publisher, self._staged = self._publisher, None, None
        if publisher is not None:
            publisher.close()
