import pytest
import torch

from refit.pipeline.memory.fused import trial
from refit.pipeline.memory.fused.table import kernels
from tests.pipeline.memory.simulated import SimulatedDevice


@pytest.fixture
def interpreted(monkeypatch):
    """Triton's interpreter. A back end that gives way to torch would pass most tests, so that fails the test."""
    if not kernels().INTERPRETED:
        assert torch.cuda.is_available(), "without a GPU, TRITON_INTERPRET=1 must be set before Triton is imported"
        pytest.skip("with a GPU the kernels are compiled, and the gpu tests cover them")
    monkeypatch.setattr(trial, "_failed", failed := set())
    yield
    assert not failed


@pytest.fixture
def device(interpreted, monkeypatch):
    return SimulatedDevice(monkeypatch)


@pytest.fixture
def untried(monkeypatch):
    """Leaves out the trial at first use, which takes the interpreter a second for each element type."""
    monkeypatch.setattr(trial, "trusted", lambda *_: True)
