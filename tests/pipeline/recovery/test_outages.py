"""What a trainer and a generator are told when a real S3 client meets a server that will not serve."""

from contextlib import closing

import pytest

import refit
from tests.stages.stores.proxy import Proxy
from tests.weights import GRAPHS, assert_same_bits, blank, cloned, model, step

CAUSES = {"503 SlowDown": "throttling", "507 XMinioStorageFull": "full", "403 InvalidAccessKeyId": "credentials"}


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_store_that_throttles_is_full_or_refuses_is_named_and_both_sides_go_on_afterwards(
    moto_uri, moto_endpoint, graph
):
    weights = model()
    live = blank(weights)
    with closing(Proxy(moto_endpoint)) as proxy:
        overrides = (f"uri={moto_uri}", f"graph={graph}", f"store.endpoint_url={proxy.endpoint}", "store.attempts=2")
        with refit.publisher(*overrides) as publisher, refit.subscriber(live, *overrides) as subscriber:
            publisher.publish(weights)
            subscriber.sync()
            for answer, cause in CAUSES.items():
                old, staged = cloned(weights), publisher.stage(step(weights))
                proxy.requests.clear()
                proxy.spoil("PUT *", answer)
                with pytest.raises(refit.StoreError, match=cause):
                    staged.publish()
                assert proxy.count("PUT *") == (1 if cause == "full" else 2)  # credentials may have been renewed
                proxy.faults.clear()
                staged.publish()
                proxy.spoil("GET *", answer)
                with pytest.raises(refit.StoreError, match=cause):
                    subscriber.sync()
                assert_same_bits(live, old)
                proxy.faults.clear()
                subscriber.sync()
                assert_same_bits(live, weights)


@pytest.mark.parametrize("trouble", ["down", "bucket"])
def test_a_store_that_is_down_or_a_wrong_bucket_is_never_taken_for_an_empty_history(moto_uri, closed_endpoint, trouble):
    overrides, cause = {
        "down": ((f"uri={moto_uri}", f"store.endpoint_url={closed_endpoint}"), closed_endpoint),
        "bucket": (("uri=s3://no-such-bucket/run",), "bucket"),
    }[trouble]
    with refit.publisher(*overrides, "store.attempts=1") as publisher, pytest.raises(refit.StoreError, match=cause):
        publisher.publish(model())
    with (
        refit.subscriber(blank(model()), *overrides, "store.attempts=1") as subscriber,
        pytest.raises(refit.StoreError, match=cause),
    ):
        subscriber.sync()


def test_a_spill_folder_that_cannot_be_written_is_named_and_loses_nothing(any_world, tmp_path):
    world, spill = any_world, tmp_path / "spill"
    spill.mkdir()
    small = {"memory_bytes": 4096, "spill_dir": str(spill)}
    world.advance(publisher := world.publisher(**small))
    subscriber, live = world.generator(**small)
    spill.rmdir()
    for call in (lambda: publisher.publish(world.step(1)), subscriber.sync):
        with pytest.raises(refit.StoreError, match=r"Cannot spill.*Set spill_dir"):
            call()
    spill.mkdir()
    world.advance(publisher)
    subscriber.sync()
    world.assert_holds(subscriber, live, "v2")
