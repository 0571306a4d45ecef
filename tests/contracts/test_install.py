"""The contract of the install stage."""

import pytest

import refit
from tests.contracts.variants import graph, stage
from tests.tools.install_sweep import Engine
from tests.weights import assert_same_bits, cloned, model, step


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """From v1 to v2, one tensor changes everywhere and the others sparsely."""
    uri, old = f"uri={tmp_path_factory.mktemp('history')}", model()
    new = step(cloned(old)) | {"left": -old["left"]}
    with refit.publisher(uri, "chunk_bytes=8192") as publisher:
        publisher.publish(old)
        publisher.publish(new)
    return uri, old, new


@pytest.mark.parametrize("name", ["numba", "torch", "example"])
def test_an_installer_writes_only_in_the_pause_in_place_and_can_undo(name, history):
    uri, old, new = history
    stages = graph().replace(install=stage("install", name)) if name == "example" else graph(f"install.backend={name}")
    engine = Engine(live := cloned(old))
    addresses = [tensor.data_ptr() for tensor in live.values()]
    with refit.subscriber(engine, uri, graph=stages) as subscriber:
        subscriber.sync("v1")
        update = subscriber.stage()
        assert_same_bits(live, old)
        engine.fails = True
        with pytest.raises(refit.InstallError, match="wholly at v1, and serving"):
            update.install()
        assert_same_bits(live, old)
        assert subscriber.sync().version == "v2" and not engine.paused
    assert_same_bits(live, new)
    assert [tensor.data_ptr() for tensor in live.values()] == addresses


def test_the_stage_does_the_writing_and_the_proof_does_not_take_its_word(history):
    uri, old, _ = history

    class Lazy(type(stage("install", "in_place"))):
        def write_patch(self, patch, request):
            patch.writes[0].apply()

    with (
        refit.subscriber(
            live := cloned(old), uri, graph=graph().replace(install=Lazy(check_result=True))
        ) as subscriber,
        pytest.raises(refit.InstallError, match="live memory does not match its digests"),
    ):
        subscriber.sync()
    assert_same_bits(live, old)
