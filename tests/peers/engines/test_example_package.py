"""The example package's stages, chosen by name, inside a real vLLM."""

import os
import subprocess
import sys

import pytest

from tests.example.installing import install, serving
from tests.peers.engines.models import checkpoints
from tests.peers.engines.servers import ENVIRONMENT, Vllm, until

PUBLISH = """
import sys, refit, safetensors.torch
with refit.publisher(*sys.argv[2:]) as publisher:
    report = publisher.publish(safetensors.torch.load_file(f"{sys.argv[1]}/model.safetensors"))
assert report.version == "v1" or report.base == "v1"
"""


@pytest.mark.timeout(900)
def test_vllm_follows_a_history_in_sqlite_over_http(tmp_path):
    steps, path = checkpoints("llama", tmp_path, 2), f"{install(tmp_path)}{os.pathsep}{ENVIRONMENT['PYTHONPATH']}"
    environment, journal = os.environ | {"PYTHONPATH": path}, tmp_path / "log.db.journal"
    with serving() as http, Vllm(tmp_path) as server:
        names = ["graph=example", f"url={http.url}", f"database={tmp_path / 'log.db'}", "run=demo"]
        expected = [server.start(steps[0], PYTHONPATH=path).state()]
        server.reload(steps[1])  # by the engine's own loader, so the first version has to take it back
        expected.append(server.state())
        assert expected[0] != expected[1]
        follow = [sys.executable, "-m", "refit.pipeline.cli", "follow", f"engine.url={server.url}", *names]
        with subprocess.Popen(follow, env=environment) as follower:
            try:
                for version, step, state in zip(("v1", "v2"), steps, expected, strict=True):
                    subprocess.run([sys.executable, "-c", PUBLISH, step, *names], env=environment, check=True)
                    until(lambda v=version: server.version() == v or follower.poll() is not None, version)
                    assert (server.version(), server.state()) == (version, state)
            finally:
                follower.terminate()
    events = {line.partition(":")[0] for line in journal.read_text().splitlines()}
    assert events == {"published v1", "installed v1", "published v2", "installed v2"}
