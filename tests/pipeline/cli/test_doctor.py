from contextlib import closing

import pytest

import refit
from refit.stages.backends.control.server import Server
from tests.faults import Faults
from tests.pipeline.cli.commands import fails, ok, run, weights
from tests.stages.stores.proxy import Proxy


def line(output, name):
    (found,) = [line for line in output.splitlines() if line[8:].startswith(name)]
    return found


def test_a_sound_set_up_passes_and_the_history_is_left_as_it_was(tmp_path):
    with refit.publisher(f"uri={tmp_path}") as publisher:
        publisher.publish(weights(1))
    before = sorted(tmp_path.rglob("*"))
    with Server() as server:
        output = ok("doctor", f"uri={tmp_path}", f"control.address={server.address}")
    for name in ("store", "control plane", "history", "kernel cache"):
        assert line(output, name).startswith("ok")
    assert "The newest version is v1" in output and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("method", "words"), [("put", "write to"), ("read_into", "read from"), ("list", "list"), ("delete", "delete from")]
)
def test_a_missing_permission_is_named(tmp_path, method, words):
    with Faults(str(tmp_path)) as faults:
        faults.fail(method, "_refit/doctor/*")
        ran = run("doctor", f"uri={tmp_path}", *faults.overrides)
    assert ran.status == 1 and f"must be able to {words}" in line(ran.out, "store")


def test_a_host_that_only_reads_writes_nothing(tmp_path):
    with Faults(str(tmp_path)) as faults:
        ok("doctor", f"uri={tmp_path}", *faults.overrides, "write=false")
        assert faults.keys("put", "delete") == [] != faults.keys("get", "list")


def test_a_store_that_ignores_create_only_writes_fails(moto_endpoint, moto_uri):
    def strip(headers):
        for name in [name for name in headers if name.lower() == "if-none-match"]:
            del headers[name]

    with closing(Proxy(moto_endpoint, strip)) as proxy:
        ran = run("doctor", f"uri={moto_uri}", f"store.endpoint_url={proxy.endpoint}")
    assert ran.status == 1 and "If-None-Match" in line(ran.out, "store")


def test_every_failure_is_reported_and_not_only_the_first(tmp_path, closed_endpoint):
    servers = [f"control.address={closed_endpoint.removeprefix('http://')}", f"engine.url={closed_endpoint}"]
    ran = run("doctor", f"uri={tmp_path}", *servers, "timeout_s=0.2", f"cache_dir={tmp_path}", "cache_bytes=9000TB")
    assert line(ran.out, "control plane").startswith("FAILED") and line(ran.out, "engine").startswith("FAILED")
    assert line(ran.out, "room: cache_dir").startswith("warning") and "2 checks failed" in ran.err


def test_it_needs_a_uri():
    assert "Give uri=" in fails("doctor")


def test_a_server_that_only_a_file_names_is_checked(tmp_path, closed_endpoint):
    (tmp_path / "mine.yaml").write_text(f"uri: {tmp_path}/run\nengine: {{url: '{closed_endpoint}'}}\n")
    ran = run("doctor", "--config-dir", tmp_path, "--config-name", "mine", "timeout_s=1")
    assert ran.status == 1 and "FAILED  engine" in ran.out
