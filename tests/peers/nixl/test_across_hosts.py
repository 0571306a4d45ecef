"""graph=nixl between two network namespaces. Weights have a cable of their own, which is cut in mid-read."""

import subprocess
import time
from contextlib import closing

import pytest

import refit
from tests.peers.namespaces import ip, join, namespace
from tests.stages.nixl.actors import DELTAS, Generator, Plane, Remote, Scene, Trainer, stopped


def test_a_cut_link_leaves_the_old_version_serving_and_the_trainer_up(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "data")
    with namespace() as here, namespace() as there:
        join(here, there, "control", ("10.71.0.1", "10.71.0.2"))
        join(here, there, "data", ("10.72.0.1", "10.72.0.2"))
        with closing(Remote(Plane, "10.71.0.1:0", host=here)) as plane, Scene(plane("address"), "run") as scene:
            trainer = scene.remote(Trainer, *DELTAS, host=here)
            generator = scene.remote(Generator, "transfer.stall_s=3", host=there)
            for step in range(2):
                version = trainer("publish", step)
                assert list(generator("sync")) == ["trainer"] and generator("serves", version, step)

            trainer("publish", 100)
            trainer("publish", 200)
            generator("stop_midway")
            generator.start("sync")
            stopped(generator.process)
            ip("-n", here, "link", "set", "data", "down")
            started = time.monotonic()
            generator.process.resume()
            with pytest.raises((refit.DeadlineError, refit.StoreError), match="over NIXL failed"):
                generator.result()
            assert time.monotonic() - started < 30 and generator("serves", "v2", 1)
            assert trainer("publish", 300) == "v5"

            ip("-n", here, "link", "set", "data", "up")
            while True:  # TCP takes a moment to notice
                try:
                    generator("sync")
                    break
                except (refit.DeadlineError, refit.StoreError):
                    assert time.monotonic() - started < 120 and generator("serves", "v2", 1)
            assert generator("serves", "v5", 300)

            trainer("close")
            newcomer = scene.remote(Generator, host=here)
            assert list(newcomer("sync")) == ["peer"] and newcomer("serves", "v5", 300)


def test_with_the_control_plane_on_loopback_nothing_listens_on_another_interface(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")
    with namespace() as here, namespace() as there:
        join(here, there, "data", ("10.72.0.1", "10.72.0.2"))
        with closing(Remote(Plane, "127.0.0.1:0", host=here)) as plane, Scene(plane("address"), "run") as scene:
            trainer, generator = scene.remote(Trainer, host=here), scene.remote(Generator, host=here)
            version = trainer("publish", 0)
            assert list(generator("sync")) == ["trainer"] and generator("serves", version, 0)
            listening = subprocess.check_output(["ss", "-N", here, "-ltnH"], text=True, timeout=30)
    assert listening.count("127.0.0.1") > 1 and "10.72.0.1" not in listening
