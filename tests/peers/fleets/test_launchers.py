"""The contract on torchrun, Monarch and Ray, and what each has of its own."""

import os
import signal
import subprocess
import sys
import time
import uuid

import pytest
import ray
from monarch.actor import Actor, endpoint, this_host

import refit
from refit.pipeline.errors import ConfigError, DeadlineError, LostError
from refit.pipeline.launch.local import TorchrunLauncher
from refit.pipeline.launch.mesh import Mesh
from refit.pipeline.launch.monarch import MonarchLauncher
from refit.pipeline.launch.ray import RayLauncher
from tests.pipeline.launch.contract import FleetContract, gone
from tests.pipeline.launch.workers import RowParallel, held_by, until, weights


class TestMonarch(FleetContract):
    launcher = ("launcher=monarch",)


class TestRay(FleetContract):
    launcher = ("launcher=ray",)

    def test_a_second_launcher_leaves_the_first_ones_ray_running(self, run):
        with RayLauncher() as second:
            second.open()
        assert ray.is_initialized()

    def test_resources_that_the_cluster_lacks_are_named(self, run):
        with (
            RayLauncher(resources={"GPU": 64}, wait_s=0.5) as launcher,
            pytest.raises(DeadlineError, match=r"no room for 2 rank\(s\) of \{'GPU': 64\} each"),
            Mesh(launcher, dict, {"tp": 2}),
        ):
            pass

    def test_another_program_attaches_by_address_and_reserves_resources(self, run):
        home = ray.get(ray.remote(lambda: os.environ["HOME"]).remote())  # the private one, which has the token
        assert os.path.exists(os.path.join(home, "ray_bootstrap_config.yaml"))
        program = (
            "import sys, ray\n"
            "from refit.pipeline.launch.mesh import Mesh\n"
            "from refit.pipeline.launch.ray import RayLauncher\n"
            "def reserved(place): return ray.get_runtime_context().get_assigned_resources()\n"
            "with RayLauncher(sys.argv[1], {'CPU': 0.5}) as launcher, Mesh(launcher, reserved) as mesh:\n"
            "    print(mesh.call(dict).result())\n"
        )
        private = {**os.environ, "HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        command = [sys.executable, "-c", program, ray.get_runtime_context().gcs_address]
        printed = subprocess.check_output(command, env=private, text=True, timeout=240)
        assert "{'replica-0': [{'CPU': 0.5}]}" in printed
        assert ray.get(ray.remote(lambda: "still there").remote(), timeout=120) == "still there"


def test_torchrun_places_a_replicas_ranks_and_ends_them_together():
    with Mesh(TorchrunLauncher(), RowParallel, {"tp": 2}) as mesh:
        assert mesh.call("sum_of_ranks").result() == {"replica": [3, 3]}
        assert mesh.call(lambda _: "TORCHELASTIC_RUN_ID" in os.environ).result() == {"replica": [True, True]}
        first, second = mesh.pids["replica"]
        os.kill(second, signal.SIGKILL)
        with pytest.raises(LostError, match="died"):
            mesh.call("sum_of_ranks").result()
        until(lambda: gone(first))


class Resident(Actor):
    @endpoint
    def pid(self) -> int:
        return os.getpid()


@pytest.fixture(scope="module")
def procs():
    mesh = this_host().spawn_procs({"gpus": 4})
    yield mesh
    mesh.stop().get(60)


@pytest.mark.parametrize(
    ("view", "within", "placed"),
    [
        (lambda m: m.split(gpus=("dp", "tp"), tp=2), None, {"generator-0": [0, 1], "generator-1": [2, 3]}),
        (lambda m: m.split(gpus=("tp", "dp"), tp=2), None, {"generator-0": [0, 2], "generator-1": [1, 3]}),
        (lambda m: m.slice(gpus=slice(1, 4)).rename(gpus="shard"), "shard", {"generator": [1, 2, 3]}),
        (lambda m: m.split(gpus=("a", "b"), b=2).flatten("all"), None, {f"generator-{n}": [n] for n in range(4)}),
        (lambda m: m.slice(gpus=2), None, {"generator": [2]}),
    ],
    ids=["split", "split-across", "sliced-renamed", "flattened", "indexed"],
)
def test_a_users_monarch_mesh_works_as_it_is_and_stays_theirs(procs, tmp_path, view, within, placed):
    residents = procs.spawn(f"resident_{uuid.uuid4().hex}", Resident)
    pids = list(residents.pid.call().get(120).values())
    launcher = MonarchLauncher(view(procs))
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(weights(1))
    with refit.fleet(RowParallel, f"uri={tmp_path}", launcher=launcher, within=within) as fleet:
        assert fleet.shape == launcher.mesh.sizes
        assert fleet.pids == {name: [pids[number] for number in numbers] for name, numbers in placed.items()}
        for served in fleet.call("held").result().values():
            assert served.values == [held_by(rank, len(served.values), 1) for rank in range(len(served.values))]
        with pytest.raises(ConfigError, match="processes that it was given"):
            fleet.add()
    assert list(residents.pid.call().get(60).values()) == pids


def test_a_death_in_a_users_monarch_mesh_evicts_one_replica_and_spares_the_driver():
    procs = this_host().spawn_procs({"replica": 2})
    with Mesh(MonarchLauncher(procs), lambda place: place.name) as mesh:
        os.kill(mesh.pids["replica-0"][0], signal.SIGKILL)
        until(lambda: mesh.evicted)
        time.sleep(2)  # several of Monarch's polls, at each of which it could interrupt this process
        assert mesh.call(str).result() == {"replica-1": ["replica-1"]}
    procs.stop().get(60)
