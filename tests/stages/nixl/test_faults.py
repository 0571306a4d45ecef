"""graph=nixl over TCP, where a source must answer for each byte, with either side killed, frozen or slow."""

import time

import pytest

import refit
from tests.stages.nixl.actors import DELTAS, Generator, Trainer, freeze, kill, stopped, until

pytestmark = pytest.mark.usefixtures("tcp")
ALONE = "transfer.serve=false"
IMPATIENT = "transfer.stall_s=2"


def test_a_commit_waits_for_the_slower_of_two_readers(scene, plane):
    trainer, quick, slow = scene.remote(Trainer), scene.remote(Generator, ALONE), scene.local(Generator, ALONE)

    def dawdle():
        quick("sync")
        trainer.start("publish", 100)
        until(lambda: not plane.sources(scene.run, "trainer")[0].ready)
        assert not trainer.finished(0.3)

    trainer("publish", 0)
    slow.midway = dawdle
    slow.sync()
    assert slow.serves("v1", 0) and quick("serves", "v1", 0)
    assert trainer.result() == "v2"


def test_a_reader_that_the_trainer_stopped_waiting_for_takes_the_next_version(scene):
    trainer, generator = scene.remote(Trainer, "upload.drain_s=0.1"), scene.local(Generator, ALONE)
    trainer("publish", 0)
    generator.midway = lambda: trainer("publish", 100)
    generator.sync()
    assert generator.serves("v2", 100)


def test_a_trainer_outlives_readers_that_freeze_and_die_and_the_loss_of_its_server(scene):
    trainer, healthy = scene.remote(Trainer, "upload.drain_s=0.3"), scene.local(Generator, ALONE)
    victim = scene.remote(Generator, ALONE)
    trainer("publish", 0)
    victim("stop_midway")
    victim.start("sync")
    stopped(victim.process)
    assert trainer("publish", 100) == "v2"

    # UCX aborts a source that wakes to the request of a reader that has gone.
    freeze(server := trainer.server())
    victim.process.resume()
    time.sleep(0.5)
    kill(victim.process)
    server.resume()
    healthy.sync()
    assert healthy.serves("v2", 100)

    trainer("publish", 200)
    healthy.midway = lambda: kill(trainer.server())
    healthy.sync()
    assert healthy.serves("v3", 200)


def test_a_frozen_or_killed_trainer_leaves_the_old_version_and_a_restart_is_planned_anew(scene):
    options = ("name=trainer", *DELTAS)
    trainer, generator = scene.remote(Trainer, *options), scene.local(Generator, ALONE, IMPATIENT)
    trainer("publish", 0)
    generator.sync()
    trainer("publish", 100)
    trainer("publish", 200)
    family = (trainer.process, trainer.server())

    generator.midway, started = lambda: freeze(*family), time.monotonic()
    with pytest.raises(refit.DeadlineError, match="from trainer/trainer/0 over NIXL failed"):
        generator.sync()
    assert time.monotonic() - started < 30 and generator.serves("v1", 0)

    for process in family:
        process.resume()
    generator.sync()
    assert generator.serves("v3", 200) and not generator.planned

    trainer("publish", 1)
    trainer("publish", 2)
    restarted = scene.remote(Trainer, *options)
    generator.midway = lambda: kill(*family)
    with pytest.raises((refit.StoreError, refit.DeadlineError), match="Nothing was written"):
        generator.sync()
    assert generator.serves("v3", 200)
    assert restarted("publish", 300) == "v6"
    generator.sync()
    assert generator.serves("v6", 300) and generator.planned


def test_a_dead_trainer_falls_back_to_the_store(scene, tmp_path):
    trainer, generator = scene.remote(Trainer, f"uri={tmp_path}"), scene.local(Generator, ALONE, f"uri={tmp_path}")
    trainer("publish", 0)
    generator.midway = lambda: kill(trainer.server(), trainer.process)
    assert generator.sync().keys() == {"trainer", "store"}
    assert generator.serves("v1", 0)


@pytest.fixture
def cast(scene):
    """A peer at v2, and a generator at v1 that would rather read it than the trainer."""
    trainer, peer = scene.local(Trainer), scene.remote(Generator)
    generator = scene.local(Generator, ALONE, IMPATIENT, "transfer.peers_while_serving=true")
    trainer.publish(0)
    generator.sync()
    trainer.publish(100)
    peer("sync")
    return peer, generator


def test_a_peer_that_dies_before_the_first_write_leaves_the_old_version_serving(cast):
    peer, generator = cast
    update = generator.subscriber.stage()
    kill(peer.process)
    with pytest.raises(refit.InstallError, match="wholly at v1, and serving"):
        update.install()
    assert generator.serves("v1", 0)
    assert list(generator.sync()) == ["trainer"] and generator.serves("v2", 100)


@pytest.mark.parametrize("fault", ["killed", "frozen", "drifted"])
def test_a_peer_that_fails_after_the_first_write_leaves_the_engine_out_of_service_until_restored(cast, fault):
    peer, generator = cast
    if fault == "drifted":
        peer("drift")
    else:
        generator.midway = lambda: (kill if fault == "killed" else freeze)(peer.process)
    with pytest.raises(refit.InstallError, match="out of service"):
        generator.sync()
    assert generator.paused and generator.subscriber.version is None
    assert list(generator.sync()) == ["trainer"] and generator.serves("v2", 100)
    if fault == "frozen":  # the read that timed out lands now, and not in the weights
        peer.process.resume()
        assert peer("serves", "v2", 100)
        assert generator.subscriber.sync("v2") is None and generator.serves("v2", 100)
