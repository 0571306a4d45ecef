"""What a publisher looks at in the weights, and what it stores and tells beside them."""

import json
import logging
import math
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import numpy as np
import pytest
import torch
import torch.distributed as dist

import refit
from tests.pipeline.recovery.world import World, graph_named
from tests.weights import cloned, model, step


def on_two_ranks(work):
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: work(refit.Group(store, rank, 2)), range(2)))


@pytest.mark.parametrize("share", [0, 1], ids=["sparse", "dense"])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_elements_that_become_nonfinite_are_named_and_refused_unless_a_warning_is_asked_for(
    any_world, caplog, bad, share
):
    world = any_world
    world.weights["right"][0, :9] = -math.inf  # a mask
    world.weights["upper_bound"] = torch.tensor(math.inf)
    world.advance(publisher := world.publisher(), 2, share=0)
    diverged = cloned(world.weights)
    diverged["left"] *= 1 + share / 4
    diverged["left"][5, :3] = diverged["router"][2] = bad
    stored = dict(world.objects)
    with pytest.raises(refit.WeightsError, match=r"4 elements of 'left'.* 'router' have become NaN or infinite in v3"):
        publisher.publish(diverged)
    assert world.objects == stored and not caplog.text
    world.assert_rebuilds(world.advance(publisher, share=0).version)

    graph = world.graph.replace(capture=graph_named("full", "capture.nonfinite=warn")["capture"])
    (publisher := world.publisher(graph=graph)).publish(world.weights)
    publisher.publish(diverged)
    publisher.publish(diverged)
    assert caplog.text.count("4 elements of 'left'") == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2fnuz])
def test_nan_is_found_in_each_floating_type_and_the_largest_number_is_not(dtype):
    values = torch.tensor([torch.finfo(dtype).max, torch.finfo(dtype).min, 0, math.nan], dtype=torch.float64).to(dtype)
    with pytest.raises(refit.WeightsError, match="1 elements of 'w' have"):
        World(weights={}).publisher().publish({"w": values, "ints": torch.full((4,), -1, dtype=torch.int16)})


@pytest.mark.parametrize(("policy", "warned"), [("warn", True), ("allow", False)])
def test_a_cast_that_overflows_is_named(world, caplog, policy, warned):
    graph = graph_named("sparse_delta", "capture.dtype=float16", f"capture.nonfinite={policy}")
    world.advance(publisher := world.publisher(graph=graph))
    world.weights["router"][0] = 7e4
    publisher.publish(world.weights)
    assert ("1 elements of 'router'" in caplog.text) == warned


@pytest.mark.parametrize("form", [dict, lambda weights: iter(weights.items())], ids=["in place", "iterator"])
@pytest.mark.parametrize("name", ["router", "embed"])
def test_replicas_that_come_to_differ_in_one_bit_are_named_at_that_step(world, name, form):
    def work(group):
        weights = model()
        with world.publisher(group=group) as publisher:
            for _ in range(2):
                publisher.publish(form(step(weights)))
            drifted = cloned(weights)
            drifted[name].view(-1).view(torch.uint8)[len(drifted[name])] ^= group.rank
            with pytest.raises(refit.WeightsError, match=f"'{name}' differs between ranks 0 and 1"):
                publisher.publish(form(drifted))
            world.truth["v3"] = step(weights)
            return publisher.publish(form(weights)).version

    assert on_two_ranks(work) == ["v3", "v3"]
    world.assert_rebuilds("v3")


def test_an_audit_stores_only_digests_under_any_sharding_and_cannot_be_installed(world):
    def work(group):
        rows = world.weights["embed"].chunk(2)[group.rank]
        shards = [refit.Shard("embed", rows, (300, 64), (150 * group.rank, 0))]
        shards += [refit.Shard(name, tensor) for name, tensor in world.weights.items() if name != "embed"]
        with world.publisher(graph=graph_named("audit"), group=group) as publisher:
            return publisher.publish(shards)

    report = on_two_ranks(work)[0]
    world.store.delete(world.keys("_refit/ended/*"))
    assert report.wire_bytes == world.stored_bytes < 1500
    subscriber = world.subscriber(live := cloned(world.weights))
    assert subscriber.check().matches
    with pytest.raises(refit.ConfigError, match="graph=audit, so it has digests and no weights"):
        subscriber.sync()
    live["embed"][299, 63] += 1
    assert subscriber.check().differing == ("embed",)
    assert world.advance(world.publisher(), share=0).base is None  # no delta can be built on it
    world.assert_rebuilds("v2")


def test_an_audit_keeps_no_base(world):
    class NoRoom(type(world.graph["upload"])):
        def allocate(self, nbytes, device):
            raise MemoryError

    assert world.advance(world.publisher(graph=graph_named("audit").replace(upload=NoRoom())), 2).version == "v2"


def test_metadata_reaches_both_reports_and_is_stored_only_if_given(world):
    publisher = world.publisher()
    given = {"step": np.int64(3), "loss": torch.tensor(0.5), "kl": math.nan, "tags": ("é", None)}
    expected = {"step": 3, "loss": 0.5, "kl": None, "tags": ["é", None]}
    assert publisher.publish_async(world.weights, metadata=given).result().metadata == expected
    assert world.generator()[0].sync().metadata == expected
    assert publisher.stage(world.step()).publish().metadata == {}
    entry = json.loads(world.objects[world.keys("_refit/log/*")[1]])
    assert "metadata" not in entry


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ([1], "must map"),
        ({1: 2}, "must map"),
        ({"a": torch.ones(2)}, "a Tensor"),
        ({"a": "x" * 5000}, "limit is 4,096"),
    ],
)
def test_metadata_that_cannot_be_stored_makes_no_version(world, metadata, cause):
    publisher = world.publisher()
    with pytest.raises(refit.ConfigError, match=cause):
        publisher.publish(world.weights, metadata=metadata)
    assert world.advance(publisher).version == "v1"


def test_each_publish_snapshot_and_clean_up_is_logged_and_counted(tmp_path, caplog):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    caplog.set_level(logging.INFO, "refit")
    options = f"uri={tmp_path}", f"metrics_address={address}", "snapshot.every=1", "retention.keep=1", "workers=0"
    with refit.publisher(*options) as publisher:
        weights = model()
        sent = sum(publisher.publish(step(weights)).wire_bytes for _ in range(2))
        with pytest.raises(refit.WeightsError):
            publisher.publish({"other": torch.ones(1)})
        with urlopen(f"http://{address}/metrics", timeout=10) as answer:
            lines = answer.read().decode().splitlines()
    assert f'refit_wire_bytes_total{{activity="publish"}} {sent}.0' in lines
    assert 'refit_errors_total{activity="publish"} 1.0' in lines
    for activity in ("snapshot", "cleanup"):
        assert f'refit_duration_seconds_count{{activity="{activity}"}} 1.0' in lines
    said = [record.getMessage().partition(":")[0] for record in caplog.records]
    assert said == ["Published v1", "Wrote a snapshot of v2", "Cleaned up 1 version(s)", "Published v2"]


def test_a_forked_child_holds_no_copy_of_the_base():
    """With a private copy it would keep the old bytes, whatever the parent then wrote."""
    base = refit.Uploader().allocate(1 << 16, torch.device("cpu")).numpy()
    base[:] = 1
    written, tell = os.pipe()
    if not (child := os.fork()):
        os.read(written, 1)
        os._exit(int(base[-1]))
    base[:] = 2
    os.write(tell, b".")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, 2)
    os.close(written), os.close(tell)


def test_digests_are_refused_after_weights_and_continue_after_digests(world):
    world.advance(world.publisher(), 2)
    before = dict(world.objects)
    with pytest.raises(refit.ConfigError, match=r"v2 in .* has weights.*another uri"):
        world.advance(world.publisher(keep=1, graph=graph_named("audit")))
    assert world.objects == before
    world.objects.clear()
    for version in ("v1", "v2"):
        assert world.advance(world.publisher(graph=graph_named("audit"))).version == version


def test_an_iterator_follows_the_setting_for_nonfinite_elements(tmp_path):
    with refit.publisher(f"uri={tmp_path}", "capture.nonfinite=allow") as publisher:
        assert publisher.publish(iter([("w", torch.tensor([1.0, float("nan")]))])).version == "v1"
