"""A history whose payloads are in Mooncake, and whose log is in the control plane."""

from contextlib import ExitStack, closing

import pytest

import refit
from tests.peers.mooncake.cluster import Cluster
from tests.pipeline.cli import commands
from tests.stages.nixl.actors import TOTAL, Generator, Plane, Remote, Trainer


def test_deltas_travel_old_ones_are_cleaned_up_and_a_lost_holder_leaves_the_old_version_serving(host):
    with Cluster() as cluster, ExitStack() as stack:

        def start(kind, *arguments):
            return stack.enter_context(closing(Remote(kind, *arguments, host=host)))

        holder, uri, address = cluster.holder(64 << 20), cluster.uri(), start(Plane, "127.0.0.1:0")("address")
        overrides = [f"uri={uri}", f"control.address={address}", f"store.admin_port={cluster.admin_port}"]
        trainer = start(Trainer, [*overrides, "retention.keep=2", "snapshot.every=2"])
        generator = start(Generator, overrides)
        for step in range(7):
            version = trainer("publish", step)
            assert generator("sync")["store"] < (TOTAL / 20 if step else TOTAL)
            assert generator("serves", version, step)
        trainer("publish", 7)
        trainer("close")
        keys = [item.key for item in cluster.store(uri).list("")]
        assert keys and all(key.startswith("_refit/data/") for key in keys)
        assert min(int(key.split("/")[2].split("-")[0]) for key in keys) > 1

        holder.kill()
        holder.wait()
        with pytest.raises(refit.MissingError, match=r"lost|evicted"):
            generator("sync")
        assert generator("serves", "v7", 6)


def test_without_a_control_plane_it_says_what_to_add(cluster):
    with pytest.raises(refit.ConfigError, match=r"control\.address"):
        refit.publisher(f"uri={cluster.uri()}")


def test_the_publish_command_does_not_keep_a_version_in_its_own_memory(host, tmp_path):
    with Cluster() as cluster, closing(Remote(Plane, "127.0.0.1:0", host=host)) as plane:
        overrides = [f"uri={cluster.uri()}", f"control.address={plane('address')}", "timeout_s=4"]
        overrides += [f"store.admin_port={cluster.admin_port}", f"checkpoint={commands.save(tmp_path, 0)}"]
        assert "Add holders" in commands.fails("publish", *overrides)
        cluster.holder(64 << 20)
        assert "Published v1" in commands.ok("publish", *overrides, "timeout_s=60")
