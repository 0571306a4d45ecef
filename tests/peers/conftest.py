"""Servers that the peer tests share."""

import uuid
from collections.abc import Iterator

import pytest

from tests import servers
from tests.peers.engines.servers import Server


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--releases", default="newest", choices=["newest", "oldest", "index"], help="of vLLM and SGLang")


def pytest_configure(config: pytest.Config) -> None:
    Server.releases = config.getoption("--releases", default="newest")


@pytest.fixture(scope="session")
def seaweedfs_endpoint() -> Iterator[str]:
    with servers.seaweedfs() as endpoint:
        yield endpoint


@pytest.fixture
def seaweedfs_uri(seaweedfs_endpoint: str, monkeypatch: pytest.MonkeyPatch) -> str:
    """An empty prefix on SeaweedFS. This process and its children need no override but `uri`."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweedfs_endpoint)
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex[:12]}"
