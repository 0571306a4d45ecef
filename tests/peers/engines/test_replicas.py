"""Real servers with two data-parallel replicas. Their checksums cover every rank of both."""

import pytest

from refit.pipeline.errors import InstallError
from tests.peers.engines.rig import rigged
from tests.peers.engines.servers import until

pytestmark = pytest.mark.timeout(900)
FLAGS = {"vllm": ["--data-parallel-size", "2", "--api-server-count", "1"], "sglang": ["--dp-size", "2"]}

PACKAGE = {
    "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
    "acme-1.dist-info/entry_points.txt": "[refit.configs]\nacme = acme\n",
    "acme/transfer/noting.yaml": "_target_: acme.Noting\n",
    "acme/__init__.py": """
import os, pathlib, refit

class Noting(refit.Transferer):
    def read(self, key, offset, out):
        pathlib.Path(f"read-by-{os.getpid()}").touch()
        super().read(key, offset, out)
""",
}


@pytest.fixture(scope="module")
def rig(replicated, tmp_path_factory):
    engine, kind, *flags = replicated
    folder = tmp_path_factory.mktemp(engine)
    for name, text in PACKAGE.items():  # the server's working folder is on its path
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    with rigged(folder, engine, kind, steps=4, flags=[*FLAGS[engine], *flags]) as rig:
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


def test_a_stage_from_another_package_and_the_readers_settings_reach_every_replica(rig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(rig.folder), prepend=":")
    version, settings = rig.publish(3), [f"cache_dir={rig.folder / 'cache'}", "device_bytes=64MiB"]
    with rig.following("transfer=noting", "install.check_result=true", *settings) as probe:
        until(lambda: probe() == 200, "readiness")
    rig.serves(3, version)
    assert len(list(rig.folder.glob("read-by-*"))) == 2
    assert sum(path.stat().st_size for path in (rig.folder / "cache").rglob("*") if path.is_file()) > 10_000
