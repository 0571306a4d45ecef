"""Starts the runs of trl_runs.py in vLLM's environment, and judges what they noted."""

import json
import os
import subprocess
from types import SimpleNamespace

from tests.peers.engines.servers import ENVIRONMENT, Vllm, free_port


def run(folder, checkpoint, url, cases):
    """The trainer's process, and what it noted of each case."""
    environment = os.environ | ENVIRONMENT | Vllm(folder).command(checkpoint, ())[1] | {"MASTER_PORT": str(free_port())}
    command = [Vllm.python(), "-m", "tests.peers.trainers.trl_runs", checkpoint, url, *cases]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr[-6000:]
    return {case: SimpleNamespace(**json.loads((folder / f"{case}.json").read_text())) for case in cases}


def held_the_trainers_weights(server, result):
    assert result.error is None, result.error
    expected = []
    for moment in result.moments:
        server.reload(moment["weights"])
        expected.append(server.checksums())
    assert len({json.dumps(checksums) for checksums in expected}) == 3  # each step changed the weights
    return [moment["checksums"] == checksums for moment, checksums in zip(result.moments, expected, strict=True)]
