"""Shards whose rows and columns lie wherever an engine has put them, in each of the three back ends."""

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.geometry.tensors import Scatter
from tests.weights import step

SHAPE = (2, 12, 48)


class Scattered(refit.Engine):
    """Holds two halves of each matrix, with the rows shuffled and the columns in shuffled blocks of `run`."""

    def __init__(self, dtype, run, device):
        random, (count, rows, cols) = np.random.default_rng(run), SHAPE
        blocks = random.permutation(cols // 2 // run) * rows * run
        self.scatter = Scatter(random.permutation(rows) * run, (blocks[:, None] + np.arange(run)).ravel())
        self.memory = torch.zeros(2, count, rows * cols // 2, dtype=dtype, device=device)
        views = [half.as_strided((count, rows, cols // 2), (half.stride(0), 0, 0)) for half in self.memory]
        self.held = [
            refit.Shard("w", view, SHAPE, (0, 0, number * cols // 2), scatter=self.scatter)
            for number, view in enumerate(views)
        ]

    def shards(self, schema):
        return self.held

    def values(self):
        return torch.cat(list(self.memory.cpu()[:, :, self.scatter.rows[:, None] + self.scatter.cols]), -1)


FORMS = pytest.mark.parametrize(
    ("dtype", "run"), [(torch.bfloat16, 8), (torch.float32, 1), (torch.float32, 4)], ids=str
)


@FORMS
@pytest.mark.parametrize("backend", ["numba", "torch", "triton"])
def test_full_and_sparse_versions_and_a_repair_reach_scattered_elements(
    interpreted, untried, tmp_path, backend, dtype, run
):
    follow(tmp_path, backend, dtype, run, "cpu")


@FORMS
@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_they_reach_them_on_a_gpu_too(tmp_path, backend, dtype, run):
    follow(tmp_path, backend, dtype, run, "cuda")


def follow(folder, backend, dtype, run, device):
    engine, weights, uri = Scattered(dtype, run, device), {"w": torch.randn(SHAPE).to(dtype)}, f"uri={folder}"
    assert engine.scatter.run == run
    with refit.publisher(uri) as publisher, refit.subscriber(engine, uri, f"install.backend={backend}") as subscriber:
        for _ in range(2):
            report = subscriber.sync(publisher.publish(step(weights)).version)
            assert torch.equal(engine.values(), weights["w"])
        assert 0 < report.changed_bytes < report.total_bytes / 8
        engine.memory[1, 1, 7] += 1
        assert subscriber.sync("v2").repaired == ("w",) and torch.equal(engine.values(), weights["w"])
