"""Commands that touch no tensor start quickly, because they import neither torch nor numba."""

import subprocess
import sys

import torch

import refit

_COMMANDS = """
import sys
from refit.pipeline.cli.main import main
from refit.pipeline.config.compose import compose, instantiate
from refit.stages.backends.control.server import Server
from refit.stages.backends.relay.server import Relay
from refit.pipeline.config.build import open_store

uri = sys.argv[1]
config = compose([uri])
store = instantiate(config.relay, _partial_=True)(open_store(config), cache_dir=sys.argv[2])
with Server() as server, Relay(store, "127.0.0.1:0", 0.1, 10):
    control = ["announce=grpc", f"control.address={server.address}"]
    for command in (
        ["inspect"],
        ["status", *control],
        ["pin", "version=v5"],
        ["rollback", "version=v4"],
        ["gc", "retention.keep=1", *control],
    ):
        assert not main([*command, uri]), command
        assert not {"torch", "numba"} & sys.modules.keys(), command
"""


def test_the_relay_the_control_plane_and_commands_on_the_log_import_neither_torch_nor_numba(tmp_path):
    uri = f"uri={tmp_path / 'run'}"
    with refit.publisher(uri, "snapshot.every=2", "workers=0") as publisher:
        for step in range(5):
            publisher.publish({"w": torch.full((64,), step)})
    command = [sys.executable, "-c", _COMMANDS, uri, tmp_path / "cache"]
    assert "Removed 2 versions" in subprocess.check_output(command, text=True, timeout=120)
