"""Trainer, store and two generators, each on a host of its own."""

import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

import refit
from refit.pipeline.errors import DeadlineError, StoreError
from refit.pipeline.launch.local import LocalLauncher
from refit.pipeline.launch.mesh import Mesh
from tests.peers.namespaces import inside, ip, join, namespace
from tests.pipeline.launch.workers import RowParallel, held_by, until, weights
from tests.servers import BUCKET, s3_client

STORE = "10.77.0.1"
OVERRIDES = (f"uri=s3://{BUCKET}/run", f"store.endpoint_url=http://{STORE}:9000", "timeout_s=3")
HOSTS = ("trainer", "near", "far")


@pytest.fixture
def hosts():
    """Cables from the store's host to each other one, named after it."""
    with ExitStack() as stack:
        hosts = {name: stack.enter_context(namespace()) for name in ("store", *HOSTS)}
        ip("-n", hosts["store"], "address", "add", f"{STORE}/32", "dev", "lo")
        for number, name in enumerate(HOSTS, 1):
            join(hosts["store"], hosts[name], name, (f"10.77.{number}.1", f"10.77.{number}.2"))
            ip("-n", hosts[name], "route", "add", STORE, "via", f"10.77.{number}.1")
        with inside(hosts["store"]):
            command = [sys.executable, "-m", "moto.server", "-H", STORE, "-p", "9000"]
            server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT))
            stack.callback(server.kill)
            until(lambda: subprocess.check_output(["ss", "-Hltn", "sport", "9000"]))
            s3_client(f"http://{STORE}:9000").create_bucket(Bucket=BUCKET)
        yield hosts


class Trainer:
    def __init__(self, place):
        self.publisher = refit.publisher(*OVERRIDES)
        self.staged = None

    def publish(self, step):
        self.staged = self.staged or self.publisher.stage(weights(step))
        version, self.staged = self.staged.publish().version, None
        return version


def eventually(call):
    """The short deadline that makes a cut show quickly can also pass on a busy machine, or while a link comes up."""
    for _ in range(20):
        with suppress(StoreError, DeadlineError):
            return call().result()
    return call().result()


def test_all_converge_after_a_partition_and_serve_their_last_version_during_it(hosts):
    def on(name):
        return LocalLauncher(prefix=["ip", "netns", "exec", hosts[name]])

    def cable(name, state):
        ip("-n", hosts["store"], "link", "set", name, state)

    def serves(fleet, step):
        [served] = fleet.call("held").result().values()
        return (served.version, served.value) == (f"v{step}", held_by(0, 1, step))

    trainer = Mesh(on("trainer"), Trainer)
    near, far = (refit.fleet(RowParallel, *OVERRIDES, launcher=on(name)) for name in ("near", "far"))
    with trainer, near, far:
        eventually(lambda: trainer.call("publish", 1))
        eventually(near.refit)
        eventually(far.refit)

        cable("far", "down")
        eventually(lambda: trainer.call("publish", 2))
        eventually(near.refit)
        cable("trainer", "down")
        cut_off = [far.refit(), trainer.call("publish", 3)]
        assert all(isinstance(calls.exception(60), StoreError | DeadlineError) for calls in cut_off)
        eventually(near.refit)
        assert serves(near, 2) and serves(far, 1)

        cable("far", "up")
        cable("trainer", "up")
        eventually(lambda: trainer.call("publish", 3))
        eventually(near.refit)
        eventually(far.refit)
        assert serves(near, 3) and serves(far, 3)
