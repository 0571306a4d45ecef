"""Servers that the peer tests share."""

import uuid
from collections.abc import Iterator

import pytest

from tests import servers


@pytest.fixture(scope="session")
def seaweedfs_endpoint() -> Iterator[str]:
    with servers.seaweedfs() as endpoint:
        yield endpoint


@pytest.fixture
def seaweedfs_uri(seaweedfs_endpoint: str, monkeypatch: pytest.MonkeyPatch) -> str:
    """An empty prefix on SeaweedFS. This process and its children need no override but `uri`."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweedfs_endpoint)
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex[:12]}"
