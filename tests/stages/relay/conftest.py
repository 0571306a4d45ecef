from contextlib import ExitStack, closing

import pytest
import torch

import refit
from refit.stages.backends.relay.server import Relay
from refit.stages.backends.relay.store import ReadThroughStore
from tests.faults import Faults, FaultyStore


class Run:
    """A trainer, and the relays and generators that a test adds. `faults` sees every read that reaches the store."""

    def __init__(self, folder, stack):
        self.uri, self.folder, self._stack = str(folder / "store"), folder, stack
        self.faults = stack.enter_context(Faults(self.uri))
        self._random = torch.Generator().manual_seed(0)
        self.weights = {name: torch.randn(1024, 512, generator=self._random).bfloat16() for name in "ab"}
        self.publisher = self.new_publisher()

    def new_publisher(self, *overrides):
        return self._stack.enter_context(refit.publisher(f"uri={self.uri}", "store.fsync=false", *overrides))

    def step(self):
        for tensor in self.weights.values():
            tensor.view(torch.int16)[torch.rand(tensor.shape, generator=self._random) < 0.2] ^= 1
        return self.publisher.publish(self.weights)

    def generator(self, *overrides):
        held = {name: torch.zeros_like(tensor) for name, tensor in self.weights.items()}
        subscriber = refit.subscriber(held, f"uri={self.uri}", *self.faults.overrides, *overrides)
        subscriber.is_exact = lambda: all(torch.equal(held[name], self.weights[name]) for name in held)
        return self._stack.enter_context(subscriber)

    def relay(self, upstream=None, wrap=lambda store: store, faults=None, interval_s=0.1, **protection):
        cache_dir = self.folder / f"relay-{len(list(self.folder.iterdir()))}"
        store = ReadThroughStore(FaultyStore(self.uri, faults=faults), cache_dir, address=upstream)
        self._stack.enter_context(closing(store))
        return self._stack.enter_context(Relay(wrap(store), interval_s=interval_s, **protection))

    def record_bytes(self):
        return sum(call.size for call in self.faults.calls if call.method == "read_into")


@pytest.fixture
def run(tmp_path):
    with ExitStack() as stack:
        yield Run(tmp_path, stack)
