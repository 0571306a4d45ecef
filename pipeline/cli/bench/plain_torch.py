"""The sparse sync that anyone can write in ten lines of torch, as a contender. It proves nothing and syncs no file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from refit.pipeline.cli.bench.contender import Figures, Move
from refit.pipeline.cli.bench.workload import Held
from refit.pipeline.memory.bits import integers
from refit.pipeline.runtime.group import Group


@dataclass(frozen=True)
class PlainTorch:
    """Positions and values go through a file in `folder`. Each generator rank reads the like trainer rank's file."""

    folder: Path
    threads: int
    name: str = "plain torch"

    @contextmanager
    def sending(self, held: Held, group: Group) -> Iterator[Move]:
        def send(number: int) -> Callable[[], Figures]:
            start, patch = time.perf_counter(), {}
            for name, new in weights.items():
                if not number:  # the first version is whole
                    patch[name] = base[name] = new.clone()
                    continue
                at = (new != base[name]).nonzero().view(-1)
                base[name][at] = patch[name] = new[at]
                patch[f"{name}/at"] = at.int()
            held.synchronize()
            blocked = time.perf_counter() - start
            save_file(patch, path)
            return lambda: {"stage_seconds": blocked, "wire_bytes": path.stat().st_size * held.ranks}

        path, weights = self._begin(held)
        base: dict[str, torch.Tensor] = {}
        yield send

    @contextmanager
    def receiving(self, held: Held, group: Group) -> Iterator[Move]:
        def receive(number: int) -> Callable[[], Figures]:
            patch = load_file(path, str(held.device))
            held.synchronize()
            start = time.perf_counter()
            for name, bits in weights.items():
                bits[patch.get(f"{name}/at", slice(None))] = patch[name]
            held.synchronize()
            pause = time.perf_counter() - start
            return partial(finish, pause)

        def finish(pause: float) -> Figures:
            path.unlink()  # outside the timing: the next step would pay for freeing this file
            return {"pause_seconds": pause}

        path, weights = self._begin(held)
        yield receive

    def _begin(self, held: Held) -> tuple[Path, dict[str, torch.Tensor]]:
        torch.set_num_threads(max(self.threads, 1))
        flat = {name: integers(tensor).view(-1) for name, tensor in held.tensors.items()}
        return self.folder / f"plain-{held.rank}.safetensors", flat
