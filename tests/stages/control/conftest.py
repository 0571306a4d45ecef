import uuid

import grpc
import pytest

from refit.stages.backends.control import Control
from refit.stages.backends.control.server import Server


@pytest.fixture(scope="package")
def server():
    with Server(metrics_address="127.0.0.1:0") as started:
        yield started


@pytest.fixture
def control(server):
    with Control(server.address) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as opened:
        yield opened


@pytest.fixture
def run():
    return uuid.uuid4().hex
