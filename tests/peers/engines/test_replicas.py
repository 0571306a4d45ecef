"""Real servers with two data-parallel replicas. Their checksums cover every rank of both."""

import pytest

from refit.pipeline.errors import InstallError
from tests.peers.engines.rig import rigged
from tests.peers.engines.servers import until

pytestmark = pytest.mark.timeout(900)
FLAGS = {"vllm": ["--data-parallel-size", "2", "--api-server-count", "1"], "sglang": ["--dp-size", "2"]}


@pytest.fixture(scope="module")
def rig(replicated, tmp_path_factory):
    engine, kind, *flags = replicated
    with rigged(tmp_path_factory.mktemp(engine), engine, kind, steps=4, flags=[*FLAGS[engine], *flags]) as rig:
        yield rig


def test_every_replica_follows_three_versions_and_a_rollback_and_a_failure_in_one_changes_none(rig):
    server = rig.server
    assert sorted(answer["replica"] for answer in server.driver().ask("status").answers) == [0, 1]
    with rig.following() as probe:
        for step in (1, 2, 3, 1):
            version = rig.publish(step)
            until(lambda: probe() == 200 and server.version() == version, version)  # noqa: B023
            rig.serves(step, version)
    assert rig.printed().count("100% in place") == 4

    server.fail_once()
    with pytest.raises(InstallError, match=r"Replica \d: .*ran out of memory|Replicas 0, 1: .*memory.*\(on rank \d\)"):
        rig.go_to("v2")
    rig.serves(1, "v4")
    rig.go_to("v2")
    rig.serves(2, "v2")
