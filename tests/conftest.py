"""Fixtures for every test, and an environment in which no test reaches a cloud or a metadata service."""

import os
import signal
import socket
import uuid
from collections.abc import Iterator

import pytest

from tests import servers

pytest.register_assert_rewrite(*(f"tests.stages.stores.{kind}contract" for kind in ("", "s3_", "tensor_")))

# Bound but never listening: a cloud client that a test forgot to point at a server is refused here.
_nowhere = socket.socket()
_nowhere.bind(("127.0.0.1", 0))

for _name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[_name]
os.environ.update(
    servers.ENVIRONMENT,
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{_nowhere.getsockname()[1]}",
    AZURE_STORAGE_ENDPOINT=f"http://127.0.0.1:{_nowhere.getsockname()[1]}",
    AZURE_MSI_ENDPOINT=f"http://127.0.0.1:{_nowhere.getsockname()[1]}",
    GCE_METADATA_HOST=f"127.0.0.1:{_nowhere.getsockname()[1]}",
    GCE_METADATA_IP=f"127.0.0.1:{_nowhere.getsockname()[1]}",
    GLOO_SOCKET_IFNAME="lo",
    UCX_NET_DEVICES="lo",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    VLLM_NO_USAGE_STATS="1",
    TOKENIZERS_PARALLELISM="false",
)
if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):  # no GPU driver
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported, which transformers may do first
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # else each process that a test starts compiles torch again
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a shell's background job; some tests send a real Ctrl-C
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def closed_endpoint() -> str:
    """An address of ours that refuses connections."""
    return f"http://127.0.0.1:{_nowhere.getsockname()[1]}"


@pytest.fixture(scope="session")
def moto_endpoint() -> Iterator[str]:
    with servers.moto() as endpoint:
        yield endpoint


@pytest.fixture
def moto_uri(moto_endpoint: str, monkeypatch: pytest.MonkeyPatch) -> str:
    """An empty prefix on moto. This process and its children need no override but `uri`."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_endpoint)
    return f"s3://{servers.BUCKET}/{uuid.uuid4().hex[:12]}"
