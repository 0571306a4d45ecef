"""`make bench` on a tiny model. No time is judged here."""

import time
from contextlib import closing

import pytest

from refit.pipeline.cli.bench.runner import BenchRunner
from refit.pipeline.cli.bench.workload import Workload
from refit.pipeline.launch.local import LocalLauncher
from tests.servers import BUCKET, s3_client
from tests.tools.bench.charts import draw
from tests.tools.bench.parts import Parts
from tests.tools.bench.targets import Medians, verdicts
from tests.tools.bench.throttle import throttled


@pytest.fixture(scope="module")
def parts(seaweedfs_endpoint):
    with LocalLauncher() as launcher, BenchRunner(launcher) as arena:
        tiny = Parts(arena, seaweedfs_endpoint, Workload(size=4e6, tensors=4), steps=1)
        return {name: getattr(tiny, name)() for name in ("headline", "checkpoints", "link")}


def test_every_alternative_arrives_exactly_and_its_bytes_are_counted(parts):
    headline, checkpoints = Medians(parts["headline"]), Medians(parts["checkpoints"])
    assert headline("wire_bytes", "ModelExpress") == pytest.approx(headline("xor_bytes"), rel=0.1)
    for name in ("full", "safetensors", "torch.distributed.checkpoint"):
        assert checkpoints("wire_bytes", name) == pytest.approx(checkpoints("total_bytes"), rel=0.01)


def test_each_target_is_met_missed_or_not_run(parts, tmp_path):
    def verdict(rows, claim):
        return next(line for line in verdicts(rows).splitlines() if line.startswith(claim)).split("  ")[-1].strip()

    bloated = [row | {"wire_bytes": 10**6} if row["contender"] == "compact" else row for row in parts["link"]]
    assert verdict(parts, "compact: times fewer bytes") == "met"
    assert verdict({"link": bloated}, "compact: times fewer bytes") == "MISSED"
    assert verdict(parts, "20,000 tensors") == "not run"
    assert [path.read_bytes()[1:4] for path in draw(parts, tmp_path)] == [b"PNG"] * 3


def test_nothing_crosses_the_throttle_faster_than_its_rate(seaweedfs_endpoint):
    data = bytes(range(256)) * 1000
    with throttled(seaweedfs_endpoint, 8e6) as slow, closing(s3_client(slow)) as client:
        start = time.monotonic()
        client.put_object(Bucket=BUCKET, Key="throttled", Body=data)
        assert client.get_object(Bucket=BUCKET, Key="throttled")["Body"].read() == data
        assert time.monotonic() - start > 0.95 * 2 * len(data) / 1e6
