from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from refit.pipeline.errors import MissingError, StoreError
from refit.stages.backends.stores.s3 import S3Store
from tests.stages.stores.s3_contract import S3Contract


@pytest.fixture
def uri(seaweedfs_uri):
    return seaweedfs_uri


class TestSeaweedFS(S3Contract):
    pass


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_credentials_are_named_at_once_and_not_shown(uri, monkeypatch, variable):
    monkeypatch.setenv(variable, "hunter2")
    with closing(S3Store(uri)) as store:
        for call in (lambda: store.put("a", [bytes(3 << 20)]), lambda: store.get("a", 1), lambda: store.size("a")):
            with pytest.raises(StoreError, match="credentials") as caught:
                call()
            assert not isinstance(caught.value, MissingError)
            assert "hunter2" not in str(caught.value)


def test_a_listing_of_more_than_a_page_is_whole(uri):
    names = {f"v{number % 7}/{number}" for number in range(1100)}
    with closing(S3Store(uri)) as store, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: store.put(name, []), names))
        assert sorted(item.key for item in store.list("")) == sorted(names)
