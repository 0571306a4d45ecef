import signal
import time

import pytest
import torch

from refit.pipeline.errors import ConfigError, ConflictError, MissingError, StoreError
from refit.stages.backends.stores.mooncake import MooncakeStore
from refit.stages.backends.stores.tensors import TensorStore
from tests.peers.mooncake.cluster import Cluster
from tests.servers import free_ports
from tests.stages.stores import contract
from tests.stages.stores.contract import keys, noise
from tests.stages.stores.tensor_contract import TensorContract


@pytest.fixture(scope="module")
def shared(cluster):
    return cluster.store()


@pytest.fixture
def store(shared):
    yield shared
    shared.delete(keys(shared))


class TestData(contract.DataContract):
    test_listing = contract.StoreContract.test_a_listing_has_just_the_objects_below_its_folder
    test_writing_again = contract.StoreContract.test_a_deleted_key_leaves_the_listing_and_can_be_written_again


class TestTensors(TensorContract):
    pass


def test_removing_a_leased_key_says_so(store):
    tensors = TensorStore(store)
    tensors.put("w", torch.ones(3))
    tensors.get("w")
    with pytest.raises(ConflictError, match="/w is leased"):
        tensors.remove("w")
    assert tensors.get("w").tolist() == [1, 1, 1]


def test_an_object_outlives_its_writer_and_stays_under_its_prefix(cluster):
    uri, data = cluster.uri(), noise(20 << 20)
    writer = cluster.store(uri)
    writer.put("x/data", [data])
    writer.close()
    assert cluster.store(uri + "/").get("x/data", data.size) == data.tobytes()
    assert keys(cluster.store(uri[:-1])) == []


def test_an_evicted_object_is_missing_and_never_empty():
    with Cluster(lease_s=0.05) as cluster:
        cluster.holder(32 << 20)
        store, found = cluster.store(), []
        for number in range(24):
            store.put(f"o{number}", [noise(2 << 20, number)])
        for number in range(24):
            try:
                found.append(store.get(f"o{number}", 2 << 20) == noise(2 << 20, number).tobytes())
            except MissingError as error:
                assert "evicted" in str(error)
        assert 0 < len(found) <= 16 and all(found)


def test_with_pin_a_full_cluster_refuses_and_loses_nothing():
    with Cluster(lease_s=0.05) as cluster:
        cluster.holder(32 << 20)
        store = cluster.store(pin=True)
        store.put("first", [noise(20 << 20)])
        with pytest.raises(StoreError, match="no room for 'second'"):
            store.put("second", [noise(20 << 20, 1)])
        assert store.get("first", 20 << 20) == noise(20 << 20).tobytes()


def test_a_frozen_holder_ends_in_the_deadline_and_a_dead_one_s_objects_are_missing():
    with Cluster() as cluster:
        holder, store = cluster.holder(32 << 20), cluster.store(timeout_s=4)
        store.put("data", [b"payload"])
        holder.send_signal(signal.SIGSTOP)
        started = time.monotonic()
        with pytest.raises(StoreError, match="stalled"):
            store.get("data", 7)
        assert time.monotonic() - started < 15
        holder.kill()
        holder.wait()
        reader = cluster.store(store.uri)
        for call in (lambda: reader.get("data", 7), lambda: reader.size("data")):
            with pytest.raises(MissingError, match="data"):
                call()


def test_a_writer_lends_memory_to_a_cluster_that_has_none_until_it_closes():
    with Cluster() as cluster:
        writer = cluster.store()
        reader = cluster.store(writer.uri)
        writer.put("data", [b"payload"])
        assert reader.get("data", 7) == b"payload"
        writer.close()
        with pytest.raises(MissingError):
            reader.get("data", 7)


def test_a_frozen_or_dead_master_is_named_within_the_deadline():
    with Cluster() as cluster:
        store = cluster.store(timeout_s=1.5)
        cluster.master.send_signal(signal.SIGSTOP)
        with pytest.raises(StoreError, match=f"{cluster.port} got no answer"):
            store.size("data")
        cluster.master.kill()
        cluster.master.wait()
        with pytest.raises(StoreError, match=f"No Mooncake master answers at 127.0.0.1:{cluster.port}"):
            store.put("data", [b""])


def test_a_wrong_admin_port_is_named(cluster):
    with pytest.raises(StoreError, match=r"store\.admin_port"):
        keys(cluster.store(admin_port=free_ports(1)[0]))


@pytest.mark.parametrize("rest", ["", "127.0.0.1", "127.0.0.1/run", ":1/run", "127.0.0.1:port", "127.0.0.1:1/a/../b"])
def test_a_malformed_uri_is_refused_with_the_right_form(rest):
    with pytest.raises(ConfigError, match="mooncake://HOST:PORT/PREFIX"):
        MooncakeStore(f"mooncake://{rest}")
