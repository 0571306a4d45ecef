import pytest

from refit.pipeline.addresses import Address, http_url, scheme_of
from refit.pipeline.errors import ConfigError, hide_in_urls


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" gpu-1.example:8001\n", "gpu-1.example:8001"),
        ("grpc://GPU_1:0", "gpu_1:0"),
        ("http://127.0.0.1:8001/", "127.0.0.1:8001"),
        ("[::1]:8001", "[::1]:8001"),
    ],
)
def test_an_address_is_read_as_people_paste_it(typed, meant):
    assert str(Address.parse(typed)) == meant


@pytest.mark.parametrize(
    "typed", ["gpu1", ":1", "a:70000", "::1:80", "a :1", "a:1,b:2", "a:1/x", "https://a:1", "u:pw@a:1"]
)
def test_what_is_no_address_is_refused_under_its_key_and_without_its_password(typed):
    with pytest.raises(ConfigError, match=r"upstream is .* expected HOST:PORT") as caught:
        Address.parse(typed, "upstream")
    assert "pw" not in str(caught.value)


def test_a_path_has_the_scheme_file():
    uris = ["S3://b/p", "file:///a", "a:b", "runs/s3://b"]
    assert [scheme_of(uri) for uri in uris] == ["s3", "file", "file", "file"]


@pytest.mark.parametrize(
    "url",
    [
        "http://gpu1:8000/ready?min_version=v7@3",
        "mooncake://10.0.0.1:50051/run@1/v7@3",
        "http://[::1]:8000/path@x",
        "s3://bucket/run@1",
    ],
)
def test_an_at_sign_in_a_path_is_no_secret(url):
    assert hide_in_urls(f"Cannot read {url}.") == f"Cannot read {url}."


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://me:hunter2@gpu1:8000/path@x", "http://***@x"),
        ("http://me:123/ter2@gpu1", "http://***@gpu1"),
        ("http://me:123/ter2@10.0.0.1/v7", "http://***@10.0.0.1/v7"),
        ("http://me:hun@ter:2/x@gpu1", "http://***@gpu1"),
        ("http://me@corp:hun/ter2@gpu1", "http://***@gpu1"),
        ("http://127.0.0.1:1/,http://me:1/ter2@gpu1", "http://127.0.0.1:1/,http://***@gpu1"),
        ("s3://id:123/ter2@456/run", "s3://***@456/run"),
        ("http://me:hun/t@er2@gpu1/path", "http://***@gpu1/path"),
        ("http://me:123/ter2@gpu1:8000", "http://***@gpu1:8000"),
        ("s3://id:123/ter2@bucket/run", "s3://***@bucket/run"),
        ("https://hunter2@gpu1/path", "https://***@gpu1/path"),
    ],
)
def test_a_password_is_hidden_whatever_it_holds(url, shown):
    assert hide_in_urls(url) == shown


def test_a_server_may_have_an_at_sign_in_its_path_unless_that_could_end_a_password():
    for url in ("http://127.0.0.1:8000/team@a", "http://gpu1:8000/team%40a"):
        assert http_url(url, "engine.url", "") == url
    with pytest.raises(ConfigError, match=r"must not hold credentials.*%40"):
        http_url("http://me:123/ter2@gpu1", "engine.url", "")
