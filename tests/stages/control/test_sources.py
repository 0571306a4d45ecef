import gc
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from refit.pipeline.errors import ConfigError, ConflictError, MissingError
from refit.protos.control_pb2 import Advert, ListSourcesRequest
from refit.stages.backends.control import Control
from refit.stages.backends.control.connection import CONTROL
from tests.stages.control.support import Raw, eventually


def test_sources_are_listed_by_rank_with_tables_only_on_request(control, run):
    for name, rank in (("a", 2), ("b", 0), ("c", 1)):
        control.worker(run, name).advertise(Advert(kind="trainer", number=7, rank=rank, note=b"n", table=name.encode()))
    control.worker(run, "peer").advertise(Advert(kind="peer", number=6))
    brief, whole = control.sources(run, "trainer"), control.sources(run, "trainer", tables=True)
    assert [(s.key.worker, s.ready, s.advert.note, s.advert.table) for s in brief] == [
        (n, True, b"n", b"") for n in "bca"
    ]
    assert [source.advert.table for source in whole] == [b"b", b"c", b"a"]
    assert len(control.sources(run)) == 4
    assert len(control.call("ListSources", ListSourcesRequest(run=run, number=7))) == 3
    assert [source.key.worker for source in control.sources(run, workers=["a", "gone"])] == ["a"]
    assert control.sources(run + "other") == []


def test_a_table_is_sent_once_and_again_to_a_server_that_forgot_it(control, run, monkeypatch):
    insist, sent = control.insist, []

    def noting(method, request):
        if method == "Advertise":
            sent.append(request.advert.HasField("table"))
        return insist(method, request)

    def advertise(number):
        worker.advertise(advert := Advert(number=number, table=b"table"))
        assert [source.advert for source in control.sources(run, tables=True)] == [advert]

    monkeypatch.setattr(control, "insist", noting)
    worker = control.worker(run, "a", heartbeat_s=14)
    advertise(1)
    advertise(2)
    assert (sent[0], sent[-1]) == (True, False)
    control.forget(run, "a")
    advertise(3)
    control.forget(run, "a")
    worker.withdraw()  # this registers again, while there is no advertisement to repeat
    advertise(4)


def test_a_source_turns_stale_on_close(control, run):
    with closing(control.worker(run, "a")) as worker:
        worker.advertise(Advert())
        [source] = control.sources(run)
    eventually(lambda: not control.sources(run)[0].ready)
    with pytest.raises(MissingError, match="'a' is stale"):
        control.lease(run, "reader", [source])


def test_a_silent_source_turns_stale_and_is_ready_again_when_it_speaks(control, channel, run):
    raw, key = Raw(channel, CONTROL), {"run": run, "name": "a", "incarnation": "1"}
    raw.RegisterWorker(worker=key, role="trainer", ttl_s=0.05)
    raw.Advertise(worker=key, serial=1, advert={})
    eventually(lambda: not control.sources(run)[0].ready)
    eventually(lambda: raw.Heartbeat(**key) and control.sources(run)[0].ready)


@pytest.mark.parametrize("heartbeat_s", [0, -1, 15, 16, math.nan, math.inf, "3"])
def test_a_bad_heartbeat_period_fails_before_any_call(closed_endpoint, heartbeat_s):
    with Control(closed_endpoint) as control, pytest.raises(ConfigError, match="heartbeat_s"):
        control.worker("run", "a", heartbeat_s=heartbeat_s)


def test_a_withdrawal_refuses_new_readers_and_waits_for_the_old(control, run):
    worker = control.worker(run, "a")
    worker.advertise(Advert())
    sources = control.sources(run)
    lease = control.lease(run, "slow", sources)
    assert worker.withdraw(timeout_s=0.02) == ["slow"]
    assert [(source.ready, source.readers) for source in control.sources(run)] == [(False, 1)]
    with pytest.raises(MissingError):
        control.lease(run, "late", sources)
    lease.check()
    with ThreadPoolExecutor() as pool:
        drained = pool.submit(worker.withdraw, timeout_s=60)
        lease.close()
        assert drained.result() == []


def test_a_lease_is_all_or_nothing(control, run):
    workers = [control.worker(run, name) for name in "ab"]
    for worker in workers:
        worker.advertise(Advert(number=1))
    sources = control.sources(run)
    workers[1].advertise(Advert(number=2))
    with pytest.raises(MissingError, match="'b'"):
        control.lease(run, "reader", sources)
    assert workers[0].withdraw() == []


def test_a_reader_learns_that_its_source_did_not_wait(control, run):
    worker = control.worker(run, "a")
    worker.advertise(Advert(number=1))
    with control.lease(run, "reader", control.sources(run)) as lease:
        worker.advertise(Advert(number=2))
        with pytest.raises(MissingError, match="moved on"):
            lease.check()
        assert worker.withdraw() == ["reader"]


def test_a_dropped_lease_is_released(control, run):
    worker = control.worker(run, "a")
    worker.advertise(Advert())
    with Control(control.address, ttl_s=3600) as reader:
        reader.lease(run, "reader", control.sources(run))
        gc.collect()
        assert worker.withdraw(timeout_s=60) == []


def test_a_dead_readers_lease_expires_and_cannot_be_renewed(control, channel, run):
    raw, worker, key = Raw(channel, CONTROL), control.worker(run, "a"), {"run": run, "id": "1"}
    worker.advertise(Advert())
    [source] = control.sources(run)
    leased = {"worker": "a", "incarnation": source.key.incarnation, "serial": source.key.serial}
    assert not isinstance(raw.AcquireLease(key=key, holder="dead", ttl_s=0.1, sources=[leased]), grpc.StatusCode)
    assert worker.withdraw(timeout_s=60) == []
    assert raw.RenewLease(**key) == grpc.StatusCode.NOT_FOUND


def test_a_restarted_source_takes_over_its_name_and_voids_old_leases(control, run):
    old = control.worker(run, "a")
    old.advertise(Advert(slot="old"))
    lease = control.lease(run, "reader", [first := control.sources(run)[0]])
    new = control.worker(run, "a")
    new.advertise(Advert(slot="new"))
    [second] = control.sources(run)
    assert second.advert.slot == "new" and second.key.incarnation != first.key.incarnation
    with pytest.raises(MissingError):
        lease.check()
    with pytest.raises(ConflictError, match="taken the name 'a'"):
        old.advertise(Advert())
    old.close()
    assert control.sources(run)[0].ready


def test_an_advertisement_that_arrives_after_its_withdrawal_is_ignored(control, channel, run):
    raw, key = Raw(channel, CONTROL), {"run": run, "name": "a", "incarnation": "1"}
    raw.RegisterWorker(worker=key, role="trainer", ttl_s=600)
    raw.Withdraw(worker=key, serial=2)
    raw.Advertise(worker=key, serial=1, advert={})
    assert control.sources(run) == []
    raw.Advertise(worker=key, serial=3, advert={})
    assert control.sources(run)[0].ready
