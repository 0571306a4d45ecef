import sqlite3
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from refit.pipeline.errors import ConfigError, ConflictError, FormatError
from refit.pipeline.stage import GeneratorState
from refit.protos import control_pb2 as pb
from refit.stages.backends.control import Control
from refit.stages.backends.control.connection import CONTROL, MODELEXPRESS
from refit.stages.backends.control.server import Server
from tests.stages.control.process import ServerProcess
from tests.stages.control.support import Raw, entry, eventually

STAGING, READY, RELEASING = pb.VERSION_STATE_STAGING, pb.VERSION_STATE_READY, pb.VERSION_STATE_RELEASING
Code = grpc.StatusCode


def test_a_version_moves_only_forward_and_creating_it_again_is_harmless(control, channel, run):
    raw, version = Raw(channel, CONTROL), {"run": run, "number": 1, "name": "v1", "digest": "d", "state": STAGING}
    assert raw.CreateVersion(**version).state == STAGING
    assert control.status(run).newest is None
    assert raw.UpdateVersion(run=run, number=1, state=READY).state == READY
    assert raw.CreateVersion(**version).state == READY
    assert control.status(run).newest == "v1"
    assert raw.CreateVersion(**version | {"digest": "other"}) == Code.ALREADY_EXISTS
    assert raw.UpdateVersion(run=run, number=1, state=STAGING) == Code.FAILED_PRECONDITION
    assert raw.UpdateVersion(run=run, number=2, state=READY) == Code.NOT_FOUND


def test_a_released_version_lasts_as_long_as_its_lease_and_takes_no_new_one(control, channel, run):
    raw = Raw(channel, CONTROL)
    for number in (0, 1):
        control.announce(run, entry(number))
    with control.lease(run, "reader", number=0):
        eventually(lambda: control.leased(run) == {0})
        control.release(run, below=1)
        assert raw.GetVersion(run=run, number=0).state == RELEASING
        assert raw.AcquireLease(key={"run": run, "id": "late"}, holder="late", ttl_s=9, number=0) == Code.NOT_FOUND
    eventually(lambda: raw.GetVersion(run=run, number=0) == Code.NOT_FOUND)
    assert (control.leased(run), control.status(run).newest) == (set(), "v1")


def test_late_and_repeated_announcements_do_not_move_the_newest_back(control, run):
    for number in (3, 1, 3, 2):
        control.announce(run, entry(number))
        assert control.status(run).number == 3


@pytest.mark.parametrize("kept", [(1, 2, 3), (8, 9)])
def test_a_history_that_starts_again_replaces_the_old_one_and_its_departed_generators(control, run, kept):
    for number in kept:
        control.announce(run, entry(number))
    with closing(control.worker(run, "old", "generator")) as old:
        old.acknowledge(GeneratorState("old", "v1", 1))
    eventually(lambda: control.status(run).generators[0].state == "closed")
    control.announce(run, entry(1, "fresh", time_s=100))
    with pytest.raises(ConflictError, match="its own run="):
        control.announce(run, entry(1))
    assert (control.status(run).newest, control.status(run).generators) == ("fresh", ())


def test_an_announcement_wakes_a_watcher_once_and_only_in_its_run(control, run):
    ours, theirs = control.watch(run), control.watch(run + "other")
    eventually(lambda: ours.connected and theirs.connected)
    control.announce(run, entry(1))
    assert ours.wait(0, 60)
    assert not ours.wait(0, 0.05)
    assert not theirs.wait(-1, 0.05)


def test_a_watcher_that_never_reads_holds_nobody_up_and_skips_to_the_newest(control, server, run):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024), ("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        stalled = channel.unary_stream("/refit.v1.Control/Watch", pb.Run.SerializeToString, pb.Newest.FromString)
        stream, watch = stalled(pb.Run(run=run), timeout=120), control.watch(run)
        next(stream)
        for number in range(1, 201):  # far more than its flow-control window holds
            control.announce(run, entry(number, f"{number:01000}"))
            assert watch.wait(number - 1, 60)
        heard = []
        while heard[-1:] != [200]:
            heard.append(next(stream).version.number)
        assert heard == sorted(heard)
        assert len(heard) < 100


def test_a_late_acknowledgement_does_not_replace_a_newer_one(control, channel, run):
    raw, key = Raw(channel, CONTROL), {"run": run, "name": "g", "incarnation": "1"}
    raw.RegisterWorker(worker=key, role="generator", ttl_s=600)
    for serial in (2, 1):
        raw.Acknowledge(worker=key, serial=serial, standing={"number": serial})
    assert control.status(run).generators[0].number == 2


def test_the_last_pause_and_error_outlast_later_reports(control, run):
    worker = control.worker(run, "g", "generator")
    worker.acknowledge(GeneratorState("g", "v1", 1, pause_seconds=0.5))
    worker.acknowledge(GeneratorState("g", "v1", 1, error="no \udc80" + "x" * 10**6))
    worker.acknowledge(GeneratorState("g", "v2", 2))
    [found] = eventually(lambda: [each for each in control.status(run).generators if each.number == 2])
    assert (found.state, found.pause_seconds, found.error, found.last_error[:5]) == ("ready", 0.5, None, "no ?x")


def test_a_generator_that_has_gone_is_forgotten_in_time():
    with Server(forget_after_s=0.01) as server, Control(server.address, ttl_s=0.3) as control:
        with closing(control.worker("run", "g", "generator")):
            eventually(lambda: control.status("run").generators)
        eventually(lambda: not control.status("run").generators)


def test_a_killed_server_comes_back_with_everything_and_its_downtime_expires_nothing(tmp_path):
    with ServerProcess(tmp_path) as server, Control(server.address, ttl_s=600) as control:
        control.announce("run", entry(1))
        control.store("run").put("log/1", [b"entry"])
        control.worker("run", "source").advertise(pb.Advert(table=b"table"))
        with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
            # No client is left to say these again.
            raw, key = Raw(channel, CONTROL), {"run": "run", "name": "g", "incarnation": "1"}
            raw.RegisterWorker(worker=key, role="generator", ttl_s=600)
            raw.Acknowledge(worker=key, serial=1, standing={"version": "v1", "number": 1})
            raw.AcquireLease(key={"run": "run", "id": "1"}, holder="g", ttl_s=600, number=1)
            stored = {"uri": "s3://bucket/key", "storage_type": 1}
            record = Raw(channel, MODELEXPRESS).CreateWeightVersion(
                model_name="m", idempotency_key="k", payload_format=3, object_storage=stored, state=2
            )
        watch = control.watch("run")
        assert watch.wait(0, 60)
        server.kill()
        with closing(sqlite3.connect(server.state)) as state, state:  # an hour passes
            state.execute("UPDATE clock SET now = now - 3600")
            for table in ("workers", "leases"):
                state.execute(f"UPDATE {table} SET expires = expires - 3600")
        server.start()
        with Control(server.address) as late, grpc.insecure_channel(server.address) as channel:
            assert late.store("run").get("log/1", 9) == b"entry"
            status = late.status("run")
            assert (status.newest, [(g.name, g.state, g.version) for g in status.generators]) == (
                "v1",
                [("g", "ready", "v1")],
            )
            assert [(source.ready, source.advert.table) for source in late.sources("run", tables=True)] == [
                (True, b"table")
            ]
            assert late.leased("run") == {1}
            assert late.watch("run").wait(0, 60)
            assert Raw(channel, MODELEXPRESS).GetWeightVersion(uid=record.version.uid).version == record.version
            late.announce("run", entry(2))
            eventually(lambda: watch.wait(1, 1))


def test_a_catalog_call_waits_for_a_server_that_is_restarting(tmp_path):
    with Server(state=tmp_path / "state") as server:
        address = server.address
    with Control(address) as control, ThreadPoolExecutor() as pool:
        put = pool.submit(control.store("run").put, "key", [b"value"])
        time.sleep(0.1)
        with Server(address, state=tmp_path / "state"):
            put.result()
            assert control.store("run").get("key", 5) == b"value"


def test_a_state_file_that_cannot_be_used_is_named_and_left_alone(tmp_path):
    ours, text, foreign = tmp_path / "ours", tmp_path / "notes.txt", tmp_path / "foreign.sqlite"
    with Server(state=ours), pytest.raises(ConfigError, match="another server"):
        Server(state=ours)
    with closing(sqlite3.connect(ours)) as state:
        state.execute("PRAGMA user_version = 99")
    with pytest.raises(FormatError, match="format 99"):
        Server(state=ours)
    text.write_text("not a database\n" * 100)
    with closing(sqlite3.connect(foreign)) as state:
        state.execute("CREATE TABLE theirs (x)")
    for path, complaint in ((text, "not a database"), (foreign, "another program's")):
        before = path.read_bytes()
        with pytest.raises(ConfigError, match=complaint):
            Server(state=path)
        assert path.read_bytes() == before


def test_health_and_reflection_describe_both_services(channel):
    described = ProtoReflectionDescriptorDatabase(channel)
    for service in (CONTROL, MODELEXPRESS):
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service.name))
        assert reply.status == reply.SERVING
        assert service.name in described.get_services()
        methods = DescriptorPool(described).FindServiceByName(service.name).methods
        assert [method.name for method in methods] == list(service.descriptor.methods_by_name)


def test_metrics_show_each_generators_lag(control, server, run):
    control.announce(run, entry(5))
    control.worker(run, "g", "generator").acknowledge(GeneratorState("g", "v3", 3, pause_seconds=0.25))
    eventually(lambda: control.status(run).generators[0].number == 3)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.metrics_address}/metrics") as reply:
        samples = [s for family in text_string_to_metric_families(reply.read().decode()) for s in family.samples]
    ours = {
        s.name: s.value for s in samples if s.labels.get("run") == run and s.labels.get("state", "ready") == "ready"
    }
    assert ours == {
        "refit_newest_number": 5,
        "refit_leases": 0,
        "refit_generators": 1,
        "refit_generator_lag_versions": 2,
        "refit_generator_pause_seconds": 0.25,
        "refit_generator_failing": 0,
    }
    assert any(s.name == "refit_calls_total" and s.labels["method"].endswith("/CreateVersion") for s in samples)
