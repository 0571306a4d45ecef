import pytest

from refit.stages.backends.control.server import Server as ControlServer
from tests.example.installing import serving


@pytest.fixture(scope="package")
def http():
    with serving() as server:
        yield server


@pytest.fixture(scope="package")
def plane():
    with ControlServer() as server:
        yield f"control.address={server.address}"
