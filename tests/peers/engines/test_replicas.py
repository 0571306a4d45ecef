"""Real servers with two data-parallel replicas. Their checksums cover every rank of both."""

import re

import pytest

from refit.pipeline.cli.main import main
from refit.pipeline.errors import InstallError, RefitError
from refit.stages.engines.servers import ServerUpdater
from tests.peers.engines.rig import naming, rigged
from tests.peers.engines.servers import until

pytestmark = pytest.mark.timeout(900)
FLAGS = {"vllm": ["--data-parallel-size", "2", "--api-server-count", "1"], "sglang": ["--dp-size", "2"]}

PACKAGE = {
    "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
    "acme-1.dist-info/entry_points.txt": "[refit.configs]\nacme = acme\n",
    "acme/transfer/noting.yaml": "_target_: acme.Noting\n",
    "acme/transfer/cut_off.yaml": "_target_: acme.CutOff\n",
    "acme/__init__.py": """
import contextlib, os, pathlib, refit

class CutOff(refit.Transferer):
    def __call__(self, request):
        with contextlib.suppress(FileNotFoundError):  # only one process gets the flag
            os.unlink("cut-off")
            raise refit.StoreError("The cable is out.")
        yield from super().__call__(request)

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
    assert server.driver().ask("status").replicas == [0, 1]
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


def test_a_replica_that_cannot_stage_is_named_and_none_installs(rig):
    updater = ServerUpdater(rig.server.driver(), rig.overrides)
    updater.overrides = [*updater.overrides, "transfer=cut_off"]  # of a package that only the server has
    old, new = rig.publish(1), rig.publish(2)
    updater.update(old)
    (rig.folder / "cut-off").touch()
    with pytest.raises(RefitError, match=r"Replica \d: .*cable is out|Replicas 0, 1: .*cable is out.*\(on rank \d\)"):
        updater.update(new)
    rig.serves(1, old)
    updater.update(new)
    rig.serves(2, new)


def test_doctor_describes_the_server_and_changes_nothing(rig, capsys):
    server, driver = rig.server, rig.server.driver()
    rig.go_to(version := rig.publish(1))
    assert main(["doctor", *rig.overrides, *naming(server)]) == 0
    described = rf"ok +engine +{driver.NAME} \d\S+ at {server.url}, weight version '{version}', 2 replicas"
    assert re.search(described, capsys.readouterr().out)
    driver.pause()
    assert "2 replicas, paused" in driver.examine()
    driver.resume()
    rig.serves(1, version)


def test_a_stage_from_another_package_and_the_readers_settings_reach_every_replica(rig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(rig.folder), prepend=":")
    version, settings = rig.publish(3), [f"cache_dir={rig.folder / 'cache'}", "device_bytes=64MiB"]
    with rig.following("transfer=noting", "install.check_result=true", *settings) as probe:
        until(lambda: probe() == 200, "readiness")
    rig.serves(3, version)
    assert len(list(rig.folder.glob("read-by-*"))) == 2
    assert sum(path.stat().st_size for path in (rig.folder / "cache").rglob("*") if path.is_file()) > 10_000


def test_check_never_matches_with_a_random_set_of_stale_tensors_and_a_tied_head(rig):
    rig.assert_check_finds_random_stale_sets()
