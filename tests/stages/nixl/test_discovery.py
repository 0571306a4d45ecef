"""Tables and the quorum, on a real control plane."""

import threading
import time
import uuid

import pytest
from msgspec.msgpack import encode as pack

from refit.pipeline.errors import DeadlineError, MissingError
from refit.pipeline.history.format import Entry, Ref
from refit.protos.control_pb2 import Advert
from refit.stages.backends.control import Control
from refit.stages.backends.control.server import Server
from refit.stages.backends.nixl.discovery import COMING, PEER, TRAINER, Discovery, Note, Table, structure_of
from refit.stages.backends.nixl.transport import Endpoint, Region

SIZES = dict(total_bytes=0, changed_bytes=0, wire_bytes=0, time_s=0)
V7 = Entry(number=7, version="v7", parent=None, counter=7, manifest=Ref("", 0, ""), fingerprint="seven", **SIZES)


class Counting(Control):
    calls: list[bool]  # whether each asked for tables

    def sources(self, run, kind=None, **options):
        self.calls.append(options.get("tables", False))
        return super().sources(run, kind, **options)


class Run:
    def __init__(self, control):
        self.control, self.name, self.workers = control, uuid.uuid4().hex, {}
        self.discovery, control.calls = Discovery(control, self.name), []

    def offer(self, name, rank=0, kind=TRAINER, layout="L", tensors=1, table=None, fingerprint="seven", number=7):
        table = table or table_of(name, kind, layout)
        self.promise(name, rank, kind, number)
        note, structure = pack(Note(fingerprint=fingerprint)), structure_of(table)
        self.workers[name].advertise(
            Advert(
                **dict(kind=kind, number=number, version=f"v{number}", replica=layout, rank=rank),
                **dict(tensor_count=tensors, structure=structure, note=note, table=table),
            )
        )

    def promise(self, name, rank, kind=TRAINER, number=7):
        if name not in self.workers:
            self.workers[name] = self.control.worker(self.name, name)
        if kind == TRAINER:
            self.workers[name].advertise(Advert(slot=COMING, kind=kind, number=number, rank=rank))

    def trainers(self, ranks, wait_s=30):
        found = self.discovery.trainers(V7, "L", range(ranks), wait_s)
        return {rank: each.source.key.worker for rank, each in found.items()}


def table_of(agent, kind=TRAINER, layout="L", address=4096):
    return pack(Table(kind=kind, layout=layout, endpoint=Endpoint(agent, b"", (Region(address, 8, -1),))))


@pytest.fixture(scope="module")
def control():
    with Server() as server, Counting(server.address) as control:
        yield control


@pytest.fixture
def run(control):
    return Run(control)


def test_a_structure_changes_when_an_address_moves_or_the_agent_is_new():
    tables = [table_of("a"), table_of("a"), table_of("a", address=8192), table_of("b"), table_of("a", layout="M")]
    assert len(set(map(structure_of, tables))) == 4


@pytest.mark.parametrize("order", [1, -1])
def test_exactly_the_wanted_ranks_are_found_whatever_order_they_came_in(run, order):
    for name, rank in [("a0", 0), ("b0", 0), ("a1", 1), ("b1", 1), ("a2", 2)][::order]:
        run.offer(name, rank)
    assert run.trainers(2) == {0: "a0", 1: "a1"}


def test_a_promised_rank_is_waited_for(run):
    run.offer("a0", 0)
    run.promise("a1", 1)
    threading.Timer(0.2, run.offer, ("a1", 1)).start()
    assert run.trainers(2) == {0: "a0", 1: "a1"}


def test_sixteen_tables_take_one_call_and_are_not_fetched_again(run):
    for rank in range(16):
        run.offer(f"r{rank}", rank)
    assert len(run.trainers(16)) == len(run.trainers(16)) == 16
    assert run.control.calls == [False, True, False]


def test_a_time_out_counts_the_ready_the_empty_and_the_unreadable(run, caplog):
    run.offer("a0", 0, table=b"\xc1 not a table")
    run.offer("a1", 1)
    run.offer("a2", 2, tensors=0)
    run.offer("a3", 3)
    run.promise("a4", 4)
    with pytest.raises(DeadlineError, match=r"of 5 rank\(s\) needed, 2 ready, 1 empty, 1 unreadable, 1 absent"):
        run.trainers(5, wait_s=0.1)
    assert caplog.text.count("The table of a0 cannot be read, so no plan is made or reused") == 1
    run.offer("b0", 0)
    assert run.trainers(2) == {0: "b0", 1: "a1"}


@pytest.mark.parametrize(
    ("offered", "reason"),
    [
        ({"table": table_of("a", PEER)}, "is a peer, not a trainer"),
        ({"layout": "M"}, "has another layout"),
        ({"fingerprint": "other"}, "has other weights"),
        ({"table": pack({"format": 99})}, "format 99"),
    ],
)
def test_a_source_that_is_not_what_was_asked_for_is_refused(run, offered, reason):
    run.offer("a", **offered)
    with pytest.raises(DeadlineError, match=reason):
        run.trainers(1, wait_s=0)


def test_a_trainer_that_has_moved_on_or_closed_is_not_waited_for(run):
    run.offer("a", number=8)
    with pytest.raises(MissingError, match="rank 0 serves v8"):
        run.trainers(1)
    run.offer("a")
    run.workers["a"].close()
    with pytest.raises(MissingError, match="0 ready"):
        run.trainers(1)


def test_a_source_that_stops_heartbeating_turns_stale(run):
    with Control(run.control.address, ttl_s=1) as own:
        run.workers["a"] = own.worker(run.name, "a")
        run.offer("a")
        own.refreshers.clear()  # so that the worker cannot say that it is leaving
        own.close()
        deadline = time.monotonic() + 30
        with pytest.raises(MissingError, match="0 ready"):
            while time.monotonic() < deadline:
                run.trainers(1)
                time.sleep(0.1)


def test_the_least_busy_peer_of_the_same_layout_is_picked(run):
    run.offer("trainer")
    run.offer("other", kind=PEER, layout="M")
    with pytest.raises(MissingError, match=r"1 rank\(s\) hold it in another layout"):
        run.discovery.peer(V7, "L")
    for name in "abc":
        run.offer(name, kind=PEER)
    picked, leases = [], []
    for _ in range(3):
        picked.append(run.discovery.peer(V7, "L").source)
        leases.append(run.control.lease(run.name, "reader", picked[-1:]))
    assert sorted(source.key.worker for source in picked) == ["a", "b", "c"]
