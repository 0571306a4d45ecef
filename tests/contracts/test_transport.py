"""The contracts of upload and transfer, which are tested as pairs, and of index and announce."""

import threading
import time
import uuid
from contextlib import closing

import numpy as np
import pytest

import refit
from refit.pipeline.config.build import open_session
from refit.pipeline.config.compose import compose
from tests.contracts.variants import graph, names
from tests.example.refit_example import sqlite, transport
from tests.stages.stores.contract import StoreContract
from tests.weights import assert_same_bits, blank, cloned, model, step

SMALL = ("chunk_bytes=8192", "timeout_s=60")


@pytest.fixture
def pair(request, http, plane, tmp_path):
    """A graph with that upload stage and the transfer stage that reads it, and its overrides."""
    overrides = (f"uri={tmp_path}", *SMALL)
    if request.param == "example":
        stages = {"upload": transport.HttpUpload(http.url), "transfer": transport.HttpTransfer(http.url)}
        return graph().replace(**stages), overrides
    if request.param == "nixl":
        return graph("graph=nixl", "diff=sparse", "encode=planes", "transfer.serve=false"), (*overrides, plane)
    return graph({"objects": "graph=sparse_delta", "safetensors": "graph=xor_delta"}[request.param]), overrides


@pytest.mark.parametrize("pair", ["objects", "safetensors", "nixl", "example"], indirect=True)
def test_a_pair_carries_full_sparse_and_empty_versions_and_an_upload_can_be_repeated(pair):
    (stages, overrides), weights, failures = pair, model(), [refit.StoreError("after the upload")]

    def flaky(receipt):
        if failures:
            raise failures.pop()

    with (
        refit.publisher(*overrides, graph=stages.add("flaky", flaky)) as publisher,
        refit.subscriber(live := blank(weights), *overrides, graph=stages) as subscriber,
    ):
        staged = publisher.stage(weights)
        with pytest.raises(refit.StoreError, match="after the upload"):
            staged.publish()
        staged.publish()
        full = subscriber.sync()
        assert_same_bits(live, weights)
        for share in (0.02, 0):
            version = publisher.publish(step(weights, share)).version
            report = subscriber.sync()
            assert report.version == version and report.wire_bytes < full.wire_bytes / 4
            assert_same_bits(live, weights)
        live["norm"][0] += 1
        assert subscriber.sync(version).repaired == ("norm",)
        assert_same_bits(live, weights)


@pytest.mark.parametrize("pair", ["objects", "safetensors", "example"], indirect=True)
def test_read_gives_exact_ranges_and_names_what_is_missing_or_too_short(pair):
    (stages, overrides), uploaded = pair, []
    watched = stages.add("watch", _collecting(uploaded))
    with refit.publisher(*overrides, graph=watched) as publisher:
        publisher.publish(model())
    ((records, part),) = uploaded
    with closing(open_session(compose(overrides), "subscriber", stages)) as session:
        read = session.stages["transfer"].read
        for record, (number, offset, size, _) in zip(records, part.records().tolist(), strict=True):
            read(part.objects[number], offset, out := np.empty(size, np.uint8))
            assert out.tobytes() == record
        for offset in (0, 1 << 20):
            with pytest.raises(refit.IntegrityError):
                read(part.objects[0], offset, np.empty(1 << 20, np.uint8))
        with pytest.raises(refit.MissingError, match="absent"):
            read("absent", 0, np.empty(1, np.uint8))


def _collecting(uploaded):
    def collect(records: list[refit.Record], receipt: refit.Receipt) -> None:
        uploaded.append(([bytes(record.data) for record in records], receipt.part))

    return collect


def test_a_transport_that_has_only_read_goes_round_a_lost_delta(http, tmp_path):
    stages = graph().replace(upload=transport.HttpUpload(http.url), transfer=transport.HttpTransfer(http.url))
    weights, uri = model(), f"uri={tmp_path}"
    with refit.publisher(uri, "snapshot.every=2", graph=stages) as publisher:
        publisher.publish(weights)
        live, before = cloned(weights), set(http.objects)
        publisher.publish(step(weights))
        (lost,) = set(http.objects) - before
        for seed in range(2):
            publisher.publish(step(weights, seed=seed))
    del http.objects[lost]
    with refit.subscriber(live, uri, graph=stages) as subscriber:
        assert subscriber.sync().version == "v4"
    assert_same_bits(live, weights)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (ConnectionResetError("dropped"), refit.StoreError, "Faulty could not read .*: ConnectionResetError: dropped"),
        (refit.StoreError("dropped"), refit.StoreError, "^dropped"),
        (refit.DeadlineError("Too slow."), refit.DeadlineError, "^Too slow"),
        (None, refit.IntegrityError, "as read by the transfer stage Faulty, of v1, has a damaged record: .* not match"),
    ],
)
def test_a_fault_in_a_transport_is_told_in_sentences_and_not_blamed_on_the_store(fault, kind, message, tmp_path):
    class Faulty(refit.Transferer):
        def read(self, key, offset, out):
            if fault:
                raise fault
            super().read(key, offset, out)
            out[0] ^= 1

    weights, uri = model(), f"uri={tmp_path}"
    with refit.publisher(uri) as publisher:
        publisher.publish(weights)
    with (
        refit.subscriber(live := blank(weights), uri, graph=graph().replace(transfer=Faulty())) as subscriber,
        pytest.raises(kind, match=rf"{message}\. Nothing was written") as caught,
    ):
        subscriber.sync()
    assert str(tmp_path) not in str(caught.value)
    assert_same_bits(live, blank(weights))


class TestTheExampleIndexKeepsItsLogInAStore(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return sqlite.SqliteIndex(str(tmp_path / "log.db")).catalog("run")


@pytest.mark.parametrize("name", names("index"))
def test_an_index_gives_each_number_one_winner_and_keeps_snapshots(name, tmp_path):
    index = sqlite.SqliteIndex(str(tmp_path / "log.db")) if name == "example" else graph(f"index={name}")["index"]
    stages, weights, uri = graph().replace(index=index), model(), f"uri={tmp_path / 'run'}"
    with refit.publisher(uri, "snapshot.every=2", graph=stages) as winner, refit.publisher(uri, graph=stages) as loser:
        winner.publish(weights)
        late = loser.stage(model(5))
        winner.publish(step(weights))
        with pytest.raises(refit.ConflictError):
            late.publish()
        for seed in range(2):
            winner.publish(step(weights, seed=seed))
    with closing(open_session(compose([uri]), "subscriber", stages)) as session:
        assert [entry.version for entry in session.history.entries()] == ["v4", "v3", "v2", "v1"]
        assert session.history.snapshots()
    with refit.subscriber(live := blank(weights), uri, graph=stages) as subscriber:
        subscriber.sync()
    assert_same_bits(live, weights)
    assert (tmp_path / "run/_refit/log").exists() == (name != "example")


@pytest.mark.parametrize("name", names("announce"))
def test_an_announcer_s_wait_ends_at_its_deadline_or_with_a_new_version(name, http, plane, tmp_path, request):
    if name == "example":
        stages = graph().replace(announce=transport.HttpAnnounce(http.url))
    else:
        stages = graph("graph=xor_delta", f"announce={name}")
    uri = request.getfixturevalue("moto_uri") if name == "modelexpress" else tmp_path
    overrides, weights = (f"uri={uri}", plane, f"run={uuid.uuid4().hex}", *SMALL), model()
    with (
        refit.publisher(*overrides, graph=stages) as publisher,
        refit.subscriber(live := blank(weights), *overrides, graph=stages) as subscriber,
    ):
        assert not subscriber.wait(0.05)
        (thread := threading.Thread(target=lambda: time.sleep(0.05) or publisher.publish(weights))).start()
        assert subscriber.wait()
        thread.join()
        subscriber.sync()
    assert_same_bits(live, weights)
