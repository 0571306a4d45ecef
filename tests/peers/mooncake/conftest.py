import pytest

from tests.peers.mooncake.cluster import Cluster
from tests.peers.namespaces import inside, namespace
from tests.stages.nixl.actors import start_forkserver


@pytest.fixture(scope="module", autouse=True)
def host():
    """Mooncake's clients listen on every interface, so they get a host that has only loopback."""
    start_forkserver()
    with namespace() as name, inside(name):
        yield name


@pytest.fixture(scope="module")
def cluster(host):
    with Cluster() as cluster:
        cluster.holder(256 << 20)
        yield cluster
