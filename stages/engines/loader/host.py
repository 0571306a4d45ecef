"""What Refit needs from the inference engine around one rank's model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from refit.stages.backends.weights.copies import Kind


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

    def post_process(self, spare: nn.Module) -> None:
        """Do to a spare copy of a module what the engine does after loading. It is called while the model serves."""
        raise NotImplementedError

    def cannot_reload(self, kinds: Mapping[str, Kind], modules: Sequence[nn.Module], failure: str | None) -> str | None:
        """Why `reload` would fail for these tensors and modules, and what to do. `failure` is that of the trace."""
        return None

    def lacks_memory(self, modules: Sequence[nn.Module], paused: bool) -> str | None:
        """Why `reload` would run out of device memory, and what to do. Unless `paused`, it may count on a pause."""
        return None

    @abstractmethod
    def reload(self, weights: Iterator[tuple[str, torch.Tensor]], modules: Sequence[nn.Module]) -> None:
        """Pass `weights` to the loader, and post-process `modules` and their children, whose weights are all there."""

    @abstractmethod
    def rederive(self, plain: Collection[nn.Module]) -> None:
        """Recompute what the engine derives from the weights. Only `plain` may be post-processed a second time."""

    def rehearse_reload(self, empty: nn.Module) -> None:  # noqa: B027
        """Make the calls of `reload` on a model with no weights, so that an interface which has changed shows early."""


def free_device_bytes(device: torch.device, capped: bool = True) -> float:
    """What torch can still allocate on `device`, with its cache, and if `capped` within the process's limit."""
    if device.type != "cuda":
        return math.inf
    free, total = torch.cuda.mem_get_info(device)
    limit = torch.cuda.get_per_process_memory_fraction(device) * total if capped else total
    return min(free + torch.cuda.memory_reserved(device), limit) - torch.cuda.memory_allocated(device)
