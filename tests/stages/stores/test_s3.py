from contextlib import closing

import pytest
import torch

import refit
from refit.pipeline.errors import ConfigError, ConflictError, StoreError
from refit.stages.backends.stores.s3 import S3Store
from tests.stages.stores.contract import PART, keys, noise, read
from tests.stages.stores.proxy import Proxy
from tests.stages.stores.s3_contract import S3Contract

LARGE = noise(2 * PART + 1)


@pytest.fixture
def uri(moto_uri):
    return moto_uri


@pytest.fixture
def proxy(moto_endpoint):
    with closing(Proxy(moto_endpoint)) as proxy:
        yield proxy


@pytest.fixture
def store(uri, proxy):
    with closing(S3Store(uri, endpoint_url=proxy.endpoint, part_bytes=PART, attempts=3)) as store:
        yield store


class TestMoto(S3Contract):
    pass


def test_a_small_object_costs_one_request_each_way(store, proxy):
    store.put("data", [b"a", b"b"])
    assert (store.get("data", 2), read(store, "data", 1, 1)) == (b"ab", b"b")
    assert [request.split()[0] for request in proxy.requests] == ["PUT", "GET", "GET"]


def test_a_large_object_travels_in_parts_and_a_failed_part_is_sent_again_whole(store, proxy):
    proxy.spoil("PUT *partNumber=2*", "500 InternalError", times=1)
    store.put("large", [LARGE])
    assert read(store, "large", 0, LARGE.size) == LARGE.tobytes()
    assert (proxy.count("PUT *partNumber=*"), proxy.count("GET *")) == (4, 3)


def test_a_listing_follows_its_pages(store, proxy):
    for name in "abcde":
        store.put(name, [b"x"])
    proxy.spoil("GET *list-type=2*", "page")
    assert keys(store) == list("abcde")
    assert proxy.count("GET *") == 3


def test_a_failed_upload_is_aborted(store, proxy):
    proxy.spoil("PUT *partNumber=2*", "500 InternalError")
    with pytest.raises(StoreError, match=r"large.*after 3 attempts.*InternalError"):
        store.put("large", [LARGE])
    assert (keys(store), store.sweep(0)) == ([], 0)


def test_ctrl_c_during_an_upload_in_parts_aborts_it(store, proxy, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("refit.stages.backends.stores.s3._Body", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store.put("large", [LARGE])
    assert (proxy.count("DELETE *uploadId=*"), keys(store), store.sweep(0)) == (1, [], 0)


def test_a_failed_abort_is_logged_and_hides_no_outcome(store, proxy, caplog):
    store.put("large", [LARGE])
    proxy.spoil("DELETE *uploadId=*", "403 AccessDenied")
    store.put("large", [LARGE])
    with pytest.raises(ConflictError):
        store.put("large", [~LARGE])
    proxy.spoil("PUT *", "507 QuotaExceeded")
    with pytest.raises(StoreError, match="store is full"):
        store.put("other", [LARGE])
    assert caplog.text.count("Cannot abort the upload of") == 3


@pytest.mark.parametrize(
    ("data", "commit"), [(noise(10), "PUT *"), (LARGE, "POST *uploadId=*")], ids=["small", "large"]
)
def test_a_write_whose_answer_is_lost_succeeds(store, proxy, data, commit):
    proxy.spoil(commit, "lose", times=1)
    store.put("data", [data])
    assert proxy.count(commit) == 2
    assert store.get("data", data.size) == data.tobytes()


def test_a_download_that_breaks_off_is_read_again(store, proxy):
    store.put("data", [b"0123456789"])
    proxy.spoil("GET *", "cut", times=2)
    assert store.get("data", 10) == b"0123456789"
    proxy.spoil("GET *", "cut", times=2)
    assert read(store, "data", 2, 8) == b"23456789"


@pytest.mark.parametrize("answer", ["503 SlowDown", "500 InternalError", "409 ConditionalRequestConflict"])
def test_a_passing_failure_is_retried(store, proxy, answer):
    proxy.spoil("PUT *", answer, times=2)
    store.put("data", [b"x"])
    assert store.get("data", 1) == b"x"


@pytest.mark.parametrize(
    ("answer", "cause", "requests"),
    [
        ("503 SlowDown", "throttling", 3),
        ("507 XMinioStorageFull", "store is full", 1),
        ("403 AccessDenied", "access is denied", 1),
        ("400 ExpiredToken", "credentials have expired", 2),
        ("501 NotImplemented", "conditional writes", 1),
    ],
)
def test_a_lasting_failure_is_named_and_retried_only_if_that_can_help(store, proxy, answer, cause, requests):
    proxy.spoil("*", answer)
    with pytest.raises(StoreError, match=cause):
        store.put("data", [b"x"])
    assert len(proxy.requests) == requests


def test_throttling_is_waited_out_until_the_deadline(uri, proxy, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda *_: 0.001)  # of each pause
    proxy.spoil("PUT *", "503 SlowDown", times=20)
    with closing(S3Store(uri, proxy.endpoint)) as store:
        store.put("data", [b"x"])
    assert proxy.count("PUT *") == 21
    proxy.spoil("GET *", "503 SlowDown", times=10**6)
    with closing(S3Store(uri, proxy.endpoint, timeout_s=0.5)) as store, pytest.raises(StoreError, match="throttling"):
        store.get("data", 1)


def test_an_upload_that_loses_a_race_to_nobody_is_begun_again(store, proxy):
    proxy.spoil("POST *uploadId=*", "409 ConditionalRequestConflict", times=3)
    store.put("large", [LARGE])
    assert (proxy.count("POST *?uploads*"), store.size("large")) == (2, LARGE.size)


def test_a_server_that_ignores_conditional_writes_gets_no_version(store, uri, proxy):
    proxy.rewrite = lambda headers: headers.pop("if-none-match", None)
    with refit.publisher(f"uri={uri}", f"store.endpoint_url={proxy.endpoint}") as publisher:
        for _ in range(2):
            with pytest.raises(ConfigError, match="ignores conditional writes"):
                publisher.publish({"w": torch.ones(4)})
    assert keys(store, "_refit/log/") == []


@pytest.mark.parametrize(("offset", "cause"), [(0, "did not give the range"), (2, "ignores the Range header")])
def test_a_server_that_ignores_ranges_is_at_fault_and_the_object_is_not_called_damaged(store, proxy, offset, cause):
    store.put("data", [b"0123456789"])
    proxy.rewrite = lambda headers: headers.pop("range", None)
    with pytest.raises(StoreError, match=cause):
        read(store, "data", offset, 4)


def test_the_check_of_conditional_writes_costs_one_request_once(store, proxy):
    for name in "ab":
        store.put(f"_refit/{name}", [b"x"])
    assert (proxy.count("*"), keys(store)) == (3, ["_refit/a", "_refit/b"])


def test_a_store_that_is_down_is_named_with_its_address(closed_endpoint):
    with pytest.raises(StoreError, match=f"{closed_endpoint} after 2 attempts: could not connect"):
        S3Store("s3://bucket/run", closed_endpoint, attempts=2).get("data", 1)


def test_a_frozen_store_is_not_tried_again_past_the_deadline(uri, proxy):
    proxy.spoil("*", "hang")
    with closing(S3Store(uri, proxy.endpoint, timeout_s=0.3)) as store, pytest.raises(StoreError, match="timed out"):
        store.get("data", 1)
    assert len(proxy.requests) <= 1


def test_missing_credentials_are_named_and_picked_up_once_they_exist(store, monkeypatch):
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(StoreError, match="no credentials"):
            keys(store)
    assert keys(store) == []


def test_an_unknown_profile_is_named(uri):
    with pytest.raises(StoreError, match="nobody"):
        keys(S3Store(uri, profile="nobody"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"uri": "s3://"}, "s3://BUCKET/PREFIX"),
        ({"uri": "s3://host:9000/bucket"}, "store.endpoint_url"),
        ({"uri": "s3://bucket/a/../b"}, "'..'"),
        ({"uri": "s3://key:hunter2@bucket/a"}, "credentials"),
        ({"uri": "s3://key:hunter2/x@bucket/a"}, "credentials"),
        ({"endpoint_url": "localhost:9000"}, "http://HOST:PORT"),
        ({"endpoint_url": "http://localhost:port"}, "http://HOST:PORT"),
        ({"endpoint_url": "http://key:hunter2@localhost"}, "credentials"),
        ({"part_bytes": 1000}, "store.part_bytes"),
        ({"connections": 0}, "store.connections"),
        ({"attempts": "many"}, "store.attempts"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"addressing_style": "dns"}, "auto, path, virtual"),
    ],
)
def test_bad_settings_are_refused_by_the_constructor_and_show_no_secret(arguments, words):
    with pytest.raises(ConfigError, match=words) as caught:
        S3Store(**{"uri": "s3://bucket/run", **arguments})
    assert "hunter2" not in str(caught.value)


def test_renewed_credentials_are_read_once_the_old_ones_have_expired(uri, proxy, tmp_path, monkeypatch):
    def renew(key):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=x\n")

    renew("FIRST")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    signed = []
    proxy.rewrite = lambda headers: signed.append(headers["authorization"])
    with closing(S3Store(uri, endpoint_url=proxy.endpoint)) as store:
        store.put("data", [b"x"])
        renew("SECOND")
        proxy.spoil("GET *", "400 ExpiredToken", times=1)
        assert store.get("data", 1) == b"x"
    assert "FIRST" in signed[0] and "SECOND" in signed[-1]
