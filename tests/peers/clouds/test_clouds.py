import json
import os
import sys
import threading
import uuid
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import refit
from refit.pipeline.errors import ConfigError, MissingError, StoreError
from refit.stages.backends.stores.cloud import CloudStore
from tests.peers.clouds import emulators
from tests.servers import BUCKET
from tests.stages.stores.contract import StoreContract, keys, read
from tests.weights import assert_same_bits, blank, step


@pytest.fixture(autouse=True)
def credentials(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AZURE_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    for name, value in emulators.CREDENTIALS.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="module")
def azure():
    with emulators.azurite() as endpoint:
        yield endpoint


@pytest.fixture
def google(moto_endpoint):
    with emulators.google_front(moto_endpoint) as front:
        yield front


@pytest.fixture(params=["az", "gs"])
def place(request):
    """An empty uri, and its endpoint."""
    endpoint = request.getfixturevalue("azure") if request.param == "az" else request.getfixturevalue("google").endpoint
    return f"{request.param}://{BUCKET}/{uuid.uuid4().hex[:12]}", endpoint


class TestClouds(StoreContract):
    @pytest.fixture
    def store(self, place):
        with closing(CloudStore(*place)) as store:
            yield store

    def test_a_prefix_does_not_cover_a_longer_name(self, store, place):
        (neighbour := CloudStore(place[0] + "v1/", place[1])).put("data", [b"x"])
        assert (keys(store), keys(neighbour)) == ([], ["data"])


def test_a_wrong_bucket_is_named_and_never_taken_for_an_empty_one(place):
    store = CloudStore(place[0].replace(BUCKET, "absent"), place[1])
    for call in (
        lambda: store.get("a", 1),
        lambda: store.size("a"),
        lambda: read(store, "a", 0, 1),
        lambda: keys(store),
    ):
        with pytest.raises(StoreError, match="bucket does not exist") as caught:
            call()
        assert not isinstance(caught.value, MissingError)


@pytest.mark.parametrize("graph", ["sparse_delta", "xor_delta"])
def test_a_history_is_published_followed_and_cleaned_up(place, graph):
    where = f"uri={place[0]}", f"store.endpoint_url={place[1]}", f"graph={graph}"
    weights = {"w": torch.randn(64, 64).bfloat16()}
    with (
        refit.publisher(*where, "retention.keep=1", "snapshot.every=2", "snapshot.mode=inline") as publisher,
        refit.subscriber(held := blank(weights), *where) as subscriber,
    ):
        for seed in range(5):
            publisher.publish(step(weights, 0.1, seed))
            subscriber.sync()
            assert_same_bits(held, weights)
    assert "_refit/log/000000000001.json" not in keys(CloudStore(*place))


def test_a_wrong_key_is_named_and_not_shown(azure, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "hunter22")
    with pytest.raises(StoreError, match="credentials") as caught:
        CloudStore(f"az://{BUCKET}/run", azure).get("a", 1)
    assert "hunter22" not in str(caught.value) and not isinstance(caught.value, MissingError)


def test_a_missing_account_is_named(azure, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_NAME")
    with pytest.raises(ConfigError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        CloudStore(f"az://{BUCKET}/run", azure).get("a", 1)


def test_a_store_that_is_down_fails_with_its_address(closed_endpoint):
    with pytest.raises(StoreError, match=closed_endpoint):
        CloudStore(f"gs://{BUCKET}/run", closed_endpoint, attempts=2).get("a", 1)


def test_throttling_outlasts_the_attempts_and_a_lost_answer_is_settled_by_the_bytes(google):
    store = CloudStore(f"gs://{BUCKET}/{uuid.uuid4().hex}", google.endpoint)
    google.spoil("PUT *", "429 TooManyRequests", times=9)
    google.spoil("PUT *", "lose", times=1)
    store.put("data", [b"x"])
    assert (google.count("PUT *"), store.get("data", 1)) == (11, b"x")


def test_a_server_that_ignores_the_precondition_is_refused(google):
    translate = google.rewrite
    google.rewrite = lambda headers: (headers.pop("x-goog-if-generation-match", None), translate(headers))
    with pytest.raises(ConfigError, match="ignores conditional writes"):
        CloudStore(f"gs://{BUCKET}/{uuid.uuid4().hex}", google.endpoint).put("_refit/a", [b"x"])


def test_a_write_that_breaks_off_is_tried_again(google):
    store = CloudStore(f"gs://{BUCKET}/{uuid.uuid4().hex}", google.endpoint)
    google.spoil("PUT *", "reset", times=1)
    store.put("data", [b"x"])
    assert store.get("data", 1) == b"x"


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_silent_connection_leaves_time_for_another(google, method, monkeypatch):
    monkeypatch.setattr("refit.stages.backends.stores.cloud._SILENCE_S", 1)
    store = CloudStore(f"gs://{BUCKET}/{uuid.uuid4().hex}", google.endpoint, timeout_s=30)
    google.spoil(f"{method} *", "hang", times=1)
    store.put("data", [b"x"])
    assert store.get("data", 1) == b"x" and google.count(f"{method} *") >= 2


def test_a_failed_ranged_read_keeps_its_cause_whatever_the_key_is_called(google):
    store = CloudStore(f"gs://{BUCKET}/orange", google.endpoint, attempts=1)
    google.spoil("GET *", "500 InternalError")
    with pytest.raises(StoreError, match="500"):
        read(store, "data", 0, 1)


def test_workload_identity_federation_gives_the_token(google, tmp_path, monkeypatch):
    class Exchange(BaseHTTPRequestHandler):
        def do_POST(self):
            assert b"subject_token=from-the-pod" in self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b'{"access_token": "exchanged", "expires_in": 3600}')

    translate, sent = google.rewrite, []
    google.rewrite = lambda headers: (sent.append(headers["authorization"]), translate(headers))
    (tmp_path / "token").write_text("from-the-pod")
    with HTTPServer(("127.0.0.1", 0), Exchange) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        account = {
            "type": "external_account",
            "audience": "testing",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"http://127.0.0.1:{server.server_port}/token",
            "credential_source": {"file": str(tmp_path / "token")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "testing")
        CloudStore(f"gs://{BUCKET}/{uuid.uuid4().hex}", google.endpoint, timeout_s=20).put("data", [b"x"])
    assert sent == ["Bearer exchanged"]


def test_a_missing_obstore_is_named_with_its_extra(closed_endpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.delitem(sys.modules, CloudStore.__module__)
    monkeypatch.delattr("refit.stages.backends.stores.cloud")
    with pytest.raises(ConfigError, match=r"needs obstore .*\[cloud\]"):
        refit.publisher(f"uri=gs://{BUCKET}/run", f"store.endpoint_url={closed_endpoint}")
