"""What `S3Store` must do on any server. Subclass, and give a `uri` fixture that also sets AWS_ENDPOINT_URL."""

import os
from contextlib import closing

import pytest

from refit.pipeline.errors import MissingError, StoreError
from refit.stages.backends.stores.s3 import S3Store
from tests.servers import BUCKET, s3_client
from tests.stages.stores.contract import PART, StoreContract, keys, read


class S3Contract(StoreContract):
    @pytest.fixture
    def store(self, uri):
        with closing(S3Store(uri, part_bytes=PART)) as store:
            yield store

    def test_a_prefix_does_not_cover_a_longer_name(self, store, uri):
        with closing(S3Store(uri + "v1/")) as neighbour:
            neighbour.put("data", [b"x"])
            assert (keys(store), keys(neighbour)) == ([], ["data"])

    def test_a_wrong_bucket_is_named_and_never_taken_for_an_empty_one(self, uri):
        with closing(S3Store("s3://no-such-bucket/run")) as store:
            for call in (
                lambda: store.get("a", 1),
                lambda: store.size("a"),
                lambda: read(store, "a", 0, 1),
                lambda: keys(store),
            ):
                with pytest.raises(StoreError, match=r"no-such-bucket.*bucket does not exist") as caught:
                    call()
                assert not isinstance(caught.value, MissingError)
                assert "attempts" not in str(caught.value)

    def test_sweep_aborts_only_our_own_uploads_after_their_grace_period(self, store, uri):
        client, prefix = s3_client(os.environ["AWS_ENDPOINT_URL"]), uri.rpartition("/")[2]
        for key in (f"{prefix}/v1/data", f"{prefix}-other/v1/data"):
            upload = client.create_multipart_upload(Bucket=BUCKET, Key=key)["UploadId"]
            client.upload_part(Bucket=BUCKET, Key=key, UploadId=upload, PartNumber=1, Body=b"x")
        assert keys(store) == []
        assert [store.sweep(3600), store.sweep(0, dry_run=True), store.sweep(0), store.sweep(0)] == [0, 1, 1, 0]
        with closing(S3Store(f"{uri}-other")) as other:
            assert other.sweep(0) == 1
