"""What Refit needs from the inference engine around one rank's model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn


class Host(ABC):
    """An engine loads a model in two steps: its loader copies tensors in, and then it post-processes some modules."""

    name: str  # of the engine
    model: nn.Module  # has load_weights(iterable of (name, tensor))
    checkpoint: Path | None  # what the engine loaded at start-up, if that is on this machine
    local_ranks = 1  # how many ranks share this machine's memory

    def drafts(self) -> Sequence["Host"]:
        """The draft models for speculative decoding. One with the target's checkpoint follows the same versions."""
        return ()

    def unprocessed(self, module: nn.Module) -> Mapping[str, torch.Tensor]:
        """The module's own parameters as the loader expects to find them, if post-processing may have replaced them."""
        return {}

    @abstractmethod
    def processes(self, module: nn.Module) -> bool:
        """Whether the engine post-processes this module."""

    def transforms(self, module: nn.Module) -> str | None:
        """A reason, known beforehand, why this module's weights must not be written in place."""
        return None

    def cannot_reload(self, failure: str) -> bool:
        """Whether a real load would fail as the trace of the loader did, and leave the weights half written."""
        return False

    @abstractmethod
    def reload(self, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        """Pass `weights` to the loader, and post-process `modules` and their children, whose weights are all there."""

    @abstractmethod
    def rederive(self, plain: Collection[nn.Module]) -> None:
        """Recompute what the engine derives from the weights. Only `plain` may be post-processed a second time."""

    def rehearse_reload(self, empty: nn.Module) -> None:  # noqa: B027
        """Make the calls of `reload` on a model with no weights, so that an interface which has changed shows early."""
