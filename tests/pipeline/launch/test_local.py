"""The local launcher, and what a mesh does under any launcher."""

import os
import subprocess
import sys
import time

import pytest
import torch

import refit
from refit.pipeline.errors import ConfigError, LostError, WorkerError
from refit.pipeline.launch.local import LocalLauncher
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.replica import Supervision
from refit.stages.backends.control.server import Server
from tests.pipeline.launch.contract import FleetContract, gone
from tests.pipeline.launch.workers import until


class TestLocal(FleetContract):
    launcher = ("launcher=local",)


def test_a_factory_that_raises_fails_the_start_and_leaves_no_process(tmp_path):
    def factory(place):
        (tmp_path / "pid").write_text(str(os.getpid()))
        raise KeyError("no such model")

    with pytest.raises(WorkerError, match="replica-0 raised KeyError: 'no such model'"), Mesh(LocalLauncher(), factory):
        pass
    assert gone(int((tmp_path / "pid").read_text()))


def test_a_process_that_exits_before_it_connects_fails_the_start():
    with pytest.raises(LostError, match="exit status 1"), Mesh(LocalLauncher(prefix=["false"]), str):
        pass


def test_a_prefix_that_cannot_run_is_named():
    with pytest.raises(ConfigError, match="'no-such-program'"), Mesh(LocalLauncher(prefix=["no-such-program"]), str):
        pass


def test_a_temporary_folder_too_long_for_a_socket_is_named(tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    with pytest.raises(ConfigError, match="Set TMPDIR"), Mesh(LocalLauncher(), str):
        pass
    assert not list(long.iterdir())


def test_a_start_that_never_ends_is_given_up():
    stuck = LocalLauncher(prefix=["sh", "-c", "sleep 600", "--"])
    began = time.monotonic()
    with pytest.raises(LostError, match=r"in 0\.5 s"), Mesh(stuck, str, supervision=Supervision(call_timeout_s=0.5)):
        pass
    assert time.monotonic() - began < 120


def test_ranks_run_a_scripts_own_functions_and_end_with_a_killed_driver(tmp_path):
    script = tmp_path / "driver.py"
    script.write_text(
        "import os, sys\n"
        "from refit.pipeline.launch.local import LocalLauncher\n"
        "from refit.pipeline.launch.mesh import Mesh\n"
        "def factory(place): return sys.stdin.read() or os.getpid()\n"
        "with Mesh(LocalLauncher(), factory) as mesh:\n"
        "    print(mesh.call(lambda pid: pid).result()['replica-0'][0], flush=True)\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as driver:
        pid = int(driver.stdout.readline())
    until(lambda: gone(pid))


def test_what_cannot_be_sent_is_refused_before_anything_starts(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.raises(ConfigError, match="inside the factory"):
        Mesh(LocalLauncher(), lambda place: log)


def test_a_fleet_opens_on_a_history_whose_weights_went_with_their_trainer():
    with Server() as server:
        settings = ["graph=nixl", "run=restarted", f"control.address={server.address}"]
        with refit.publisher(*settings) as publisher:
            publisher.publish({"w": torch.ones(4)})
        with refit.fleet(lambda _: {"w": torch.zeros(4)}, *settings) as fleet, refit.publisher(*settings) as publisher:
            assert isinstance(fleet.call(len).exception(60), refit.NotReadyError)
            fleet.refit(publisher.publish({"w": torch.ones(4) * 2}).version).result(60)
            assert [served.value for served in fleet.call(lambda own: own["w"].sum()).result(60).values()] == [8]
