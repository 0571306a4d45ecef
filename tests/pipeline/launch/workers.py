"""What the fleet tests run in ranks. Importable there, and light."""

import os
import time
from pathlib import Path

import torch

from refit.pipeline.geometry.tensors import Shard
from refit.pipeline.stage import Engine

ROWS, COLUMNS = 6, 64


def weights(step: int) -> dict[str, torch.Tensor]:
    """A model that differs from the step before in one column."""
    matrix = torch.arange(ROWS * COLUMNS, dtype=torch.float32).reshape(ROWS, COLUMNS)
    matrix[:, step % COLUMNS] = -step
    return {"matrix": matrix, "norm": torch.full([4], float(step))}


def held_by(rank: int, size: int, step: int) -> dict[str, list]:
    whole = weights(step)
    return {"matrix": whole["matrix"].chunk(size)[rank].tolist(), "norm": whole["norm"].tolist()}


class RowParallel(Engine):
    """Holds its rank's rows. If it is told of a folder, its pause is noted there and lasts until `go` exists."""

    def __init__(self, place) -> None:
        self.place = place
        self.folder: Path | None = None
        self.rows, self.norm = torch.zeros(ROWS // place.size, COLUMNS), torch.zeros(4)
        offset = (place.rank * len(self.rows), 0)
        self._shards = [Shard("matrix", self.rows, (ROWS, COLUMNS), offset), Shard("norm", self.norm)]

    def shards(self, schema):
        return self._shards

    def pause(self) -> None:
        if self.folder:
            (self.folder / self.place.name).touch()
            self.wait_for(self.folder / "go")

    def note_pauses_in(self, folder: Path | None) -> None:
        self.folder = folder

    def held(self) -> dict[str, list]:
        return {"matrix": self.rows.tolist(), "norm": self.norm.tolist()}

    def where(self) -> dict[str, int]:
        return dict(self.place.coordinates)

    def pid(self) -> int:
        return os.getpid()

    def sum_of_ranks(self) -> int:
        total = torch.tensor(self.place.rank + 1)
        torch.distributed.all_reduce(total)
        return int(total)

    def wait_for(self, path: Path) -> str:
        until(path.exists)
        return self.place.name


def until(condition, timeout_s: float = 120) -> None:
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
