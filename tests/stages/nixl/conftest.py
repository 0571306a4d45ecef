import uuid

import pytest

from refit.stages.backends.control import Control
from refit.stages.backends.control.server import Server
from tests.stages.nixl.actors import Scene


@pytest.fixture
def tcp(monkeypatch):
    """Agents started from now on use TCP. Otherwise UCX copies between processes with no help from the source."""
    monkeypatch.setenv("UCX_TLS", "tcp,self")


@pytest.fixture(scope="module")
def plane():
    with Server() as server, Control(server.address) as control:
        yield control


@pytest.fixture
def scene(plane):
    with Scene(plane.address, uuid.uuid4().hex) as scene:
        yield scene
