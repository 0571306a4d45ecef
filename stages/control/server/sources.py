"""Advertisements of memory that others may read directly, and the leases that readers hold."""

from typing import Any

from refit.protos import control_pb2 as pb
from refit.stages.control.server import versions, workers
from refit.stages.control.server.database import Database
from refit.stages.control.server.refusal import Code, expect, require, require_ttl

_SOURCES = (
    "SELECT adverts.*, incarnation, closed, expires FROM adverts "
    "JOIN workers ON workers.run = adverts.run AND name = worker WHERE adverts.run = ? AND advert IS NOT NULL"
)


def advertise(db: Database, request: pb.AdvertiseRequest) -> pb.Empty:
    key, advert = request.worker, request.advert
    workers.heartbeat(db, key)
    slot = (key.run, key.name, advert.slot)
    known = db.one("SELECT serial FROM adverts WHERE run = ? AND worker = ? AND slot = ?", *slot)
    if known and known["serial"] > request.serial:
        return pb.Empty()  # overtaken by a later advertisement, or by its withdrawal
    if advert.HasField("table"):
        db.run("REPLACE INTO tables VALUES (?, ?, ?, ?)", *slot, advert.table)
        advert.ClearField("table")
    values = (request.serial, advert.kind, advert.number, advert.SerializeToString())
    db.run("REPLACE INTO adverts VALUES (?, ?, ?, ?, ?4, ?, ?, ?)", *slot, *values)
    return pb.Empty()


def withdraw(db: Database, request: pb.WithdrawRequest) -> pb.Leases:
    """`serial` is that of the slot's latest message, and `offered` that of its advertisement: equal means on offer."""
    key = request.worker
    workers.heartbeat(db, key)
    db.run(
        "INSERT INTO adverts (run, worker, slot, serial) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (run, worker, slot) DO UPDATE SET serial = max(serial, excluded.serial)",
        *(key.run, key.name, request.slot, request.serial),
    )
    return _leases(_readers(db, key.run, key.name, key.incarnation, request.slot))


def list_sources(db: Database, request: pb.ListSourcesRequest) -> list[pb.Source]:
    require(request, "run")
    kind, number = (getattr(request, name) if request.HasField(name) else None for name in ("kind", "number"))
    matching = f"{_SOURCES} AND kind = coalesce(?, kind) AND number = coalesce(?, number)"
    wanted, sources = set(request.workers), []
    for row in db.all(matching, request.run, kind, number):
        if wanted and row["worker"] not in wanted:
            continue
        advert, slot = pb.Advert.FromString(row["advert"]), (request.run, row["worker"], row["slot"])
        if request.tables and (
            table := db.one("SELECT data FROM tables WHERE run = ? AND worker = ? AND slot = ?", *slot)
        ):
            advert.table = table["data"]
        key = pb.SourceKey(
            worker=row["worker"], incarnation=row["incarnation"], slot=row["slot"], serial=row["offered"]
        )
        ready = row["serial"] == row["offered"] and workers.state(db, row) == pb.WORKER_STATE_READY
        readers = len(_readers(db, request.run, key.worker, key.incarnation, key.slot))
        sources.append(pb.Source(key=key, ready=ready, readers=readers, advert=advert))
    return sources


def acquire_lease(db: Database, request: pb.Lease) -> pb.Empty:
    run, lease = request.key.run, request.key.id
    require(request.key, "run", "id")
    require(request, "holder")
    require_ttl(request.ttl_s)
    if _renew(db, request.key):
        return pb.Empty()
    number = request.number if request.HasField("number") else None
    version = None if number is None else versions.find(db, run, number)
    expect(not version or version.state != versions.RELEASING, f"entry {number} is being released.", Code.NOT_FOUND)
    db.run("DELETE FROM leases WHERE run = ? AND id = ?", run, lease)
    values = (run, lease, request.holder, number, request.ttl_s, db.now + request.ttl_s)
    db.run("INSERT INTO leases VALUES (?, ?, ?, ?, ?, ?)", *values)
    for key in request.sources:
        source = (key.worker, key.incarnation, key.slot, key.serial)
        row = _unchanged(db, run, *source)
        expect(
            row and row["serial"] == row["offered"],
            f"the source {key.worker!r} is stale, withdrawn or at other weights by now.",
            Code.NOT_FOUND,
        )
        db.run("REPLACE INTO reads VALUES (?, ?, ?, ?, ?, ?)", run, lease, *source)
    return pb.Empty()


def renew_lease(db: Database, key: pb.LeaseKey) -> pb.RenewLeaseResponse:
    require(key, "run", "id")
    expect(_renew(db, key), "the lease has expired or was released.", Code.NOT_FOUND)
    reads = db.all("SELECT worker, incarnation, slot, serial FROM reads WHERE run = ? AND id = ?", key.run, key.id)
    return pb.RenewLeaseResponse(intact=all(_unchanged(db, key.run, *read) for read in reads))


def release_lease(db: Database, key: pb.LeaseKey) -> pb.Empty:
    require(key, "run", "id")
    db.run("DELETE FROM leases WHERE run = ? AND id = ?", key.run, key.id)
    return pb.Empty()


def list_leases(db: Database, request: pb.Run) -> pb.Leases:
    require(request, "run")
    return _leases(db.all("SELECT * FROM leases WHERE run = ? AND expires > ?", request.run, db.now))


def tidy(db: Database) -> None:
    db.run("DELETE FROM leases WHERE expires <= ?", db.now)


def _renew(db: Database, key: pb.LeaseKey) -> int:
    return db.run(
        "UPDATE leases SET expires = ?1 + ttl WHERE run = ?2 AND id = ?3 AND expires > ?1", db.now, key.run, key.id
    )


def _unchanged(db: Database, run: str, worker: str, incarnation: str, slot: str, serial: int) -> Any:
    """The source's row, if it is alive and has advertised nothing since `serial`."""
    same = f"{_SOURCES} AND worker = ? AND incarnation = ? AND slot = ? AND offered = ?"
    row = db.one(same, run, worker, incarnation, slot, serial)
    return row if row and workers.state(db, row) == pb.WORKER_STATE_READY else None


def _readers(db: Database, run: str, worker: str, incarnation: str, slot: str) -> list[Any]:
    return db.all(
        "SELECT leases.* FROM reads JOIN leases USING (run, id) "
        "WHERE run = ? AND worker = ? AND incarnation = ? AND slot = ? AND expires > ?",
        *(run, worker, incarnation, slot, db.now),
    )


def _leases(rows: list[Any]) -> pb.Leases:
    return pb.Leases(
        leases=[
            pb.Lease(
                key=pb.LeaseKey(run=row["run"], id=row["id"]),
                holder=row["holder"],
                ttl_s=row["ttl"],
                number=row["number"],
            )
            for row in rows
        ]
    )
