"""Queueing work on a device beside an engine's or a trainer's, and waiting for it.

Every call here names its device. A thread that has not chosen one would otherwise open a CUDA context on GPU 0.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import TypeVar

import torch

from refit.pipeline.errors import RefitError
from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.runtime.threads import Turns

T = TypeVar("T")
LANES = 4
PATIENCE_S = 1800  # for another thread that is using a stream, or compiling kernels
_LEAST_BUDGET = 4096


def synchronize(devices: Iterable[torch.device]) -> None:
    """Wait for everything that is queued on the devices, by anyone. Never call it while an engine serves."""
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif device.type != "cpu":
            torch.accelerator.synchronize(device)


def gpus_in_use() -> list[torch.device]:
    """Those that this process has a context on. Waiting for any other would open one there."""
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]  # torch has no public way to ask
    return [torch.device("cuda", number) for number in range(torch.cuda.device_count()) if has_context(number)]


def offloaded(buckets: Iterable[list[Shard]]) -> Iterator[list[Shard]]:
    """Each bucket, once its tensors have arrived. A copy to pinned memory with `non_blocking` returns before that."""
    gpus = gpus_in_use()
    for bucket in buckets:
        if any(shard.tensor.is_cpu and shard.tensor.is_pinned() for shard in bucket):
            synchronize(gpus)
        yield bucket


def finish_current(device: torch.device | None) -> None:
    """Wait for what this thread's current stream holds, and for no other stream."""
    if device is not None and device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.current_stream(device).synchronize()
    elif device is not None:
        synchronize([device])


class Lane:
    """A stream of our own, used by one thread at a time. Without CUDA or ROCm it is the device's usual queue."""

    def __init__(self, device: torch.device, number: int) -> None:
        self.device, self._turns = device, Turns(PATIENCE_S, f"a stream on {device}")
        self._stream = _stream(device, number) if device.type == "cuda" else None

    def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Call `work`, with what it queues going to this lane, behind what the thread's current stream holds."""
        return self._turns.take(partial(self._on_stream, partial(work, *arguments)))

    def run_within(self, work: Callable[[int], T], budget_bytes: int) -> T:
        """`within_memory`, on this lane."""
        return self.run(within_memory, work, budget_bytes, self.device)

    def _on_stream(self, work: Callable[[], T]) -> T:
        try:
            if self._stream is None:
                return work()
            with torch.cuda.device(self.device):  # first, or leaving the stream would select the thread's old device
                self._stream.wait_stream(torch.cuda.current_stream(self.device))
                with torch.cuda.stream(self._stream):
                    return work()
        except BaseException:
            self.wait()  # the caller may now free or rewrite what the queued work uses
            raise

    def wait(self) -> None:
        """Wait for this lane's work, and for nobody else's."""
        if self._stream is None:
            synchronize([self.device])
        else:
            self._stream.synchronize()


class Lanes:
    """One owner's lanes on one device. While one lane copies, another can compute."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.all = device, [Lane(device, number) for number in range(LANES)]
        self._turns = itertools.count()

    def next(self) -> Lane:
        return self.all[next(self._turns) % LANES]


@cache
def _stream(device: torch.device, number: int) -> torch.cuda.Stream:
    """Shared by all owners in the process, because torch caches freed device memory separately for each stream."""
    with torch.cuda.device(device):
        return torch.cuda.Stream(device)


def within_memory(work: Callable[[int], T], budget_bytes: int, device: torch.device) -> T:
    """Call `work` with a budget of device memory, and again with a smaller one each time that the device runs out."""
    while True:
        try:
            return work(budget_bytes)
        except torch.OutOfMemoryError as error:
            if budget_bytes <= _LEAST_BUDGET:
                raise RefitError(
                    f"{device} has no memory left, not even {budget_bytes:,} bytes to stream the weights through. "
                    f"Leave some free, as with a lower gpu_memory_utilization. ({str(error).splitlines()[0]})"
                ) from None
        budget_bytes = max(budget_bytes // 8, _LEAST_BUDGET)
