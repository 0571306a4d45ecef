"""A window: some device memory with a pinned mirror on the host. All that the kernels need crosses through one."""

import importlib
from functools import cache, partial
from types import ModuleType

import numpy as np
import torch

from refit.pipeline.memory.digest import LANE_KEYS
from refit.pipeline.memory.streams import PATIENCE_S, Lane
from refit.pipeline.runtime.turns import Turns

# Neither Triton's interpreter nor its first compilation is safe from two threads.
_LAUNCHING = Turns(PATIENCE_S, "Triton")


@cache
def kernels() -> ModuleType:
    """Raises `ImportError` without Triton."""
    return importlib.import_module("refit.pipeline.memory.fused.kernels")


class Window:
    """Make and use it inside `lane.run`. Only that lane touches it, which is what torch's allocator assumes.

    `send`, `launch` and `fetch` only queue work. Until `lane.wait()`, the mirror must be neither read nor written.
    """

    def __init__(self, lane: Lane, nbytes: int) -> None:
        self.lane, self.keys = lane, _LAUNCHING.take(partial(_keys, lane.device)).data_ptr()
        self._memory = allocate(nbytes, lane.device)
        self.address = self._memory.data_ptr()
        self.mirror_first(nbytes)

    def mirror_first(self, nbytes: int) -> None:
        """Replace the mirror by one of the first `nbytes`."""
        with torch.inference_mode(False):
            self._mirror = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self._memory.is_cuda)
        self.mirror: np.ndarray = self._mirror.numpy()

    def send(self, start: int, stop: int) -> None:
        self._memory[start:stop].copy_(self._mirror[start:stop], non_blocking=True)

    def fetch(self, start: int, stop: int) -> None:
        self._mirror[start:stop].copy_(self._memory[start:stop], non_blocking=True)

    def launch(self, name: str, programs: int, *arguments: int, **constants: int) -> None:
        _LAUNCHING.take(partial(_launch, name, programs, arguments, constants))


def _launch(name: str, programs: int, arguments: tuple[int, ...], constants: dict[str, int]) -> None:
    with np.errstate(all="ignore"):  # the interpreter computes with numpy, which would warn of the wrapping we intend
        getattr(kernels(), name)[(programs,)](*arguments, **constants, enable_fp_fusion=False)


def allocate(nbytes: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):  # other threads write to it, whatever mode this one is in
        return torch.empty(nbytes, dtype=torch.uint8, device=device)


def rounded(nbytes: int) -> int:
    """Each part of a window starts on 16 bytes, the widest load."""
    return -(-nbytes // 16) * 16


@cache
def _keys(device: torch.device) -> torch.Tensor:
    """Called by one thread at a time: kernels hold only the address, and a racing thread's copy would be freed."""
    return torch.from_numpy(LANE_KEYS.view(np.int32)).to(device, copy=True)  # a blocking copy, so any lane may read it
