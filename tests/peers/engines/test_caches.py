"""No KV that older weights computed comes back from a cache outside the GPU: it is emptied, or the engine refused."""

import pytest

import refit
from refit.stages.engines.servers import ServerUpdater
from tests.peers.engines.models import checkpoints
from tests.peers.engines.servers import Sglang

pytestmark = pytest.mark.timeout(600)
HOST_TIER = "--enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout layer_first"


@pytest.fixture
def steps(tmp_path):
    steps = checkpoints("llama", tmp_path, 3)
    with refit.publisher(f"uri={tmp_path / 'run'}") as publisher:
        publisher.publish(steps[1]), publisher.publish(steps[2])
    return steps


def test_sglang_has_its_host_tier_emptied_and_is_refused_while_storage_is_attached(steps, tmp_path):
    with Sglang(tmp_path) as server:
        storage = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / "kv")}
        server.start(steps[1], *HOST_TIER.split(), FORK_RANKS="1", **storage)
        expected, updater = server.logprobs(), ServerUpdater(server.driver(), [f"uri={tmp_path / 'run'}"])
        updater.update("v2")
        assert server.logprobs() != expected and server.cached_tokens() > 0
        updater.update("v1")
        assert server.logprobs() == expected and server.driver().current_label() == "v1"

        server.flush()  # SGLang attaches storage only when it is idle
        server.open("/hicache/storage-backend", {"hicache_storage_backend": "file"}, method="PUT").close()
        with pytest.raises(refit.ConfigError, match="--hicache-storage-backend"):
            updater.update("v2")
        assert server.version() == "v1" and updater.check("v1").matches
