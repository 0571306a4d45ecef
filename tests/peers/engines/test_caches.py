"""No KV that older weights computed comes back from a cache outside the GPU: it is emptied, or the engine refused."""

import os
import subprocess

import pytest

import refit
from refit.stages.engines.servers import ServerUpdater
from tests.peers.engines.models import checkpoints
from tests.peers.engines.servers import ENVIRONMENT, Sglang, Vllm

pytestmark = pytest.mark.timeout(600)
HOST_TIER = "--enable-hierarchical-cache --hicache-io-backend direct --hicache-mem-layout layer_first"


@pytest.fixture
def steps(tmp_path):
    steps = checkpoints("llama", tmp_path, 3)
    with refit.publisher(f"uri={tmp_path / 'run'}") as publisher:
        publisher.publish(steps[1]), publisher.publish(steps[2])
    return steps


def test_vllm_has_its_connector_emptied_or_is_refused_by_the_connectors_name(steps, tmp_path):
    environment = os.environ | ENVIRONMENT | Vllm(tmp_path).command("", ())[1] | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    command = [Vllm.python(), "-m", "tests.peers.engines.vllm_connectors"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr[-6000:]


def test_sglang_has_its_host_tier_emptied_and_is_refused_while_storage_is_attached(steps, tmp_path):
    with Sglang(tmp_path) as server:
        storage = {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(tmp_path / "kv")}
        server.start(steps[1], *HOST_TIER.split(), FORK_RANKS="1", **storage)
        expected, updater = server.logprobs(), ServerUpdater(server.driver(), [f"uri={tmp_path / 'run'}"])
        updater.update("v2")
        assert server.logprobs() != expected and server.cached_tokens() > 0
        updater.update("v1")
        assert server.logprobs() == expected and server.driver().ask("status").ranks[0].label == "v1"

        server.flush()  # SGLang attaches storage only when it is idle
        server.open("/hicache/storage-backend", {"hicache_storage_backend": "file"}, method="PUT").close()
        with pytest.raises(refit.ConfigError, match="--hicache-storage-backend"):
            updater.update("v2")
        assert server.version() == "v1" and updater.check("v1").matches
