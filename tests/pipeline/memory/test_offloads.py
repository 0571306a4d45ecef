"""Weights that a GPU is still copying to pinned host memory. The copies here end only when the device is waited for."""

import pytest
import torch

import refit
from tests.weights import assert_same_bits


@pytest.fixture
def offload(monkeypatch):
    """Stands in for `tensor.to("cpu", non_blocking=True)` on the second of two GPUs."""
    in_flight = []

    def synchronize(device):
        assert device.index == 1, "this would open a context on a GPU that the trainer does not use"
        while in_flight:
            torch.Tensor.copy_(*in_flight.pop())

    def start(tensor):
        in_flight.append((arriving := torch.zeros_like(tensor), tensor))
        return arriving

    for name, stand_in in {
        "is_initialized": lambda: True,
        "device_count": lambda: 2,
        "synchronize": synchronize,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda number: number == 1, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    return start


@pytest.mark.parametrize("form", [dict, iter])
def test_weights_that_are_still_being_offloaded_are_published_as_they_arrive(offload, tmp_path, form):
    target = {name: torch.zeros(8, 8) for name in "ab"}
    with refit.publisher(f"uri={tmp_path}") as publisher, refit.subscriber(target, f"uri={tmp_path}") as subscriber:
        for step in (1.0, 2.0):
            weights = {name: torch.full((8, 8), step) for name in target}
            publisher.publish(form((name, offload(tensor)) for name, tensor in weights.items()))
            subscriber.sync()
            assert_same_bits(target, weights)
