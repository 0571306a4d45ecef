"""The control plane's own calls: versions, workers, sources of memory and their leases, and small objects.

A handler is a plain function of the database and a request, named after its method. None stands for the empty reply.
"""

from math import isfinite
from typing import Any

from google.protobuf.message import Message

from refit.protos import control_pb2 as pb
from refit.stages.backends.control.connection import MAX_PERIOD_S, Code
from refit.stages.backends.control.server.database import Database
from refit.stages.backends.control.server.listener import Refusal, expect

STAGING, READY, RELEASING = pb.VERSION_STATE_STAGING, pb.VERSION_STATE_READY, pb.VERSION_STATE_RELEASING
_SOURCES = (
    "SELECT adverts.*, incarnation, closed, expires FROM adverts "
    "JOIN workers ON workers.run = adverts.run AND name = worker WHERE adverts.run = ? AND advert IS NOT NULL"
)
NAMES = ("run", "name", "role", "id", "holder", "key")  # the fields that `require` checks in every request
MAX_NAME, PAGE = 1024, 1000


def require(message: Message, *names: str) -> None:
    """These fields must hold a name, wherever `message` or a message in it has them. An optional one may be unset."""
    for field in message.DESCRIPTOR.fields:
        if field.message_type and field.has_presence:  # a single message, as against a list of them
            require(getattr(message, field.name), *names)
        elif field.name in names and (not field.has_presence or message.HasField(field.name)):
            value = getattr(message, field.name)
            sound = value.strip() and len(value) <= MAX_NAME
            expect(sound, f"{field.name} must have 1 to {MAX_NAME} characters, not all blank.")


def require_ttl(ttl_s: float) -> None:
    expect(0 < ttl_s <= MAX_PERIOD_S, f"ttl_s is {ttl_s}; expected seconds above 0 and at most {MAX_PERIOD_S:.0f}.")


def find_version(db: Database, run: str, number: int) -> pb.Version | None:
    row = db.one("SELECT * FROM versions WHERE run = ? AND number = ?", run, number)
    return row and pb.Version(**row)


def newest_version(db: Database, run: str) -> pb.Version | None:
    row = db.one("SELECT * FROM versions WHERE state = ? AND run = ? ORDER BY number DESC LIMIT 1", READY, run)
    return row and pb.Version(**row)


def create_version(db: Database, request: pb.Version) -> pb.Version:
    expect(request.number >= 0 and isfinite(request.committed_s), "number must be 0 or more, and committed_s finite.")
    expect(request.state in (STAGING, READY), "A version starts as staging or ready.")
    if known := find_version(db, request.run, request.number):
        if (known.name, known.digest) == (request.name, request.digest):
            return known
        expect(
            request.committed_s > known.committed_s,
            f"entry {known.number} of run {known.run!r} is already {known.name!r}. Give each history its own run=.",
            Code.ALREADY_EXISTS,
        )
    # Records that are not lower, yet older, are of a history that was deleted. So are the generators that have gone.
    superseded = "DELETE FROM versions WHERE run = ? AND number >= ? AND committed_s < ?"
    if db.run(superseded, request.run, request.number, request.committed_s):
        db.run("DELETE FROM workers WHERE run = ? AND (closed OR expires <= ?)", request.run, db.now)
    values = (request.run, request.number, request.name, request.digest, request.state, request.committed_s)
    db.run("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?)", *values)
    db.changed_runs.add(request.run)
    return request


def get_version(db: Database, request: pb.VersionKey | pb.UpdateVersionRequest) -> pb.Version:
    if known := find_version(db, request.run, request.number):
        return known
    raise Refusal(Code.NOT_FOUND, f"run {request.run!r} has no entry {request.number}.")


def update_version(db: Database, request: pb.UpdateVersionRequest) -> pb.Version:
    expect(request.state in (STAGING, READY, RELEASING), "state must be staging, ready or releasing.")
    version = get_version(db, request)
    expect(
        request.state >= version.state,
        f"{version.name!r} is {pb.VersionState.Name(version.state)}, and cannot go back.",
        Code.FAILED_PRECONDITION,
    )
    db.run("UPDATE versions SET state = ? WHERE run = ? AND number = ?", request.state, request.run, request.number)
    db.changed_runs.add(request.run)
    version.state = request.state
    return version


def release_versions(db: Database, request: pb.VersionKey) -> None:
    db.run("UPDATE versions SET state = ? WHERE run = ? AND number < ?", RELEASING, request.run, request.number)
    db.changed_runs.add(request.run)


def worker_state(db: Database, worker: Any) -> pb.WorkerState:
    if worker["closed"]:
        return pb.WORKER_STATE_CLOSED
    return pb.WORKER_STATE_READY if worker["expires"] > db.now else pb.WORKER_STATE_STALE


def register_worker(db: Database, request: pb.RegisterWorkerRequest) -> None:
    key = request.worker
    require_ttl(request.ttl_s)
    db.run("DELETE FROM workers WHERE run = ? AND name = ? AND incarnation != ?", key.run, key.name, key.incarnation)
    db.run(
        "INSERT OR IGNORE INTO workers (run, name, incarnation, role, ttl) VALUES (?, ?, ?, ?, ?)",
        *(key.run, key.name, key.incarnation, request.role, request.ttl_s),
    )
    heartbeat(db, key)


def heartbeat(db: Database, key: pb.WorkerKey) -> None:
    """Also the check that begins each of a worker's other calls."""
    require(key, "incarnation")
    known = db.one("SELECT * FROM workers WHERE run = ? AND name = ?", key.run, key.name)
    if known is None or known["incarnation"] != key.incarnation:
        expect(
            known is None or worker_state(db, known) != pb.WORKER_STATE_READY,
            f"another process has taken the name {key.name!r} in run {key.run!r}. Give each its own name=.",
            Code.ALREADY_EXISTS,
        )
        raise Refusal(Code.NOT_FOUND, f"{key.name!r} is not registered in run {key.run!r}.")
    db.run("UPDATE workers SET expires = ? + ttl WHERE run = ? AND name = ?", db.now, key.run, key.name)


def close_worker(db: Database, key: pb.WorkerKey) -> None:
    require(key, "incarnation")
    worker = (key.run, key.name, key.incarnation)
    db.run("UPDATE workers SET closed = 1 WHERE run = ? AND name = ? AND incarnation = ?", *worker)


def forget_worker(db: Database, key: pb.WorkerKey) -> None:
    db.run("DELETE FROM workers WHERE run = ? AND name = ?", key.run, key.name)


def acknowledge(db: Database, request: pb.AcknowledgeRequest) -> None:
    key, standing = request.worker, request.standing
    heartbeat(db, key)
    expect(standing.ByteSize() <= 65_536, "A standing may take 64 KiB at most.")
    db.run(
        "UPDATE workers SET serial = ?1, standing = ?2 WHERE run = ?3 AND name = ?4 AND serial < ?1",
        *(request.serial, standing.SerializeToString(), key.run, key.name),
    )


def get_status(db: Database, request: pb.Run) -> pb.Status:
    status = pb.Status(newest=newest_version(db, request.run))
    for worker in db.all("SELECT * FROM workers WHERE run = ? AND role = 'generator' ORDER BY name", request.run):
        status.generators.add(
            name=worker["name"],
            state=worker_state(db, worker),
            standing=pb.Standing.FromString(worker["standing"]),
            silent_seconds=max(0.0, db.now - worker["expires"] + worker["ttl"]),
        )
    return status


def advertise(db: Database, request: pb.AdvertiseRequest) -> None:
    key, advert = request.worker, request.advert
    heartbeat(db, key)
    slot = (key.run, key.name, advert.slot)
    known = db.one("SELECT serial FROM adverts WHERE run = ? AND worker = ? AND slot = ?", *slot)
    if known and known["serial"] > request.serial:
        return  # overtaken by a later advertisement, or by its withdrawal
    if advert.HasField("table"):
        db.run("REPLACE INTO tables VALUES (?, ?, ?, ?)", *slot, advert.table)
        advert.ClearField("table")
    values = (request.serial, advert.kind, advert.number, advert.SerializeToString())
    db.run("REPLACE INTO adverts VALUES (?, ?, ?, ?, ?4, ?, ?, ?)", *slot, *values)


def withdraw(db: Database, request: pb.WithdrawRequest) -> pb.Leases:
    """`serial` is that of the slot's latest message, and `offered` that of its advertisement: equal means on offer."""
    key = request.worker
    heartbeat(db, key)
    db.run(
        "INSERT INTO adverts (run, worker, slot, serial) VALUES (?, ?, ?, ?) "
        "ON CONFLICT (run, worker, slot) DO UPDATE SET serial = max(serial, excluded.serial)",
        *(key.run, key.name, request.slot, request.serial),
    )
    return _leases(_readers(db, key.run, key.name, key.incarnation, request.slot))


def list_sources(db: Database, request: pb.ListSourcesRequest) -> list[pb.Source]:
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
        ready = row["serial"] == row["offered"] and worker_state(db, row) == pb.WORKER_STATE_READY
        readers = len(_readers(db, request.run, key.worker, key.incarnation, key.slot))
        sources.append(pb.Source(key=key, ready=ready, readers=readers, advert=advert))
    return sources


def acquire_lease(db: Database, request: pb.Lease) -> None:
    run, lease = request.key.run, request.key.id
    require_ttl(request.ttl_s)
    if _renew(db, request.key):
        return
    number = request.number if request.HasField("number") else None
    version = None if number is None else find_version(db, run, number)
    expect(not version or version.state != RELEASING, f"entry {number} is being released.", Code.NOT_FOUND)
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


def renew_lease(db: Database, key: pb.LeaseKey) -> pb.RenewLeaseResponse:
    expect(_renew(db, key), "the lease has expired or was released.", Code.NOT_FOUND)
    reads = db.all("SELECT worker, incarnation, slot, serial FROM reads WHERE run = ? AND id = ?", key.run, key.id)
    return pb.RenewLeaseResponse(intact=all(_unchanged(db, key.run, *read) for read in reads))


def release_lease(db: Database, key: pb.LeaseKey) -> None:
    db.run("DELETE FROM leases WHERE run = ? AND id = ?", key.run, key.id)


def list_leases(db: Database, request: pb.Run) -> pb.Leases:
    return _leases(db.all("SELECT * FROM leases WHERE run = ? AND expires > ?", request.run, db.now))


def _renew(db: Database, key: pb.LeaseKey) -> int:
    return db.run(
        "UPDATE leases SET expires = ?1 + ttl WHERE run = ?2 AND id = ?3 AND expires > ?1", db.now, key.run, key.id
    )


def _unchanged(db: Database, run: str, worker: str, incarnation: str, slot: str, serial: int) -> Any:
    """The source's row, if it is alive and has advertised nothing since `serial`."""
    same = f"{_SOURCES} AND worker = ? AND incarnation = ? AND slot = ? AND offered = ?"
    row = db.one(same, run, worker, incarnation, slot, serial)
    return row if row and worker_state(db, row) == pb.WORKER_STATE_READY else None


def _readers(db: Database, run: str, worker: str, incarnation: str, slot: str) -> list[Any]:
    return db.all(
        "SELECT leases.* FROM reads JOIN leases USING (run, id) "
        "WHERE run = ? AND worker = ? AND incarnation = ? AND slot = ? AND expires > ?",
        *(run, worker, incarnation, slot, db.now),
    )


def _leases(rows: list[Any]) -> pb.Leases:
    reply = pb.Leases()
    for row in rows:
        key = pb.LeaseKey(run=row["run"], id=row["id"])
        reply.leases.add(key=key, holder=row["holder"], ttl_s=row["ttl"], number=row["number"])
    return reply


def put_object(db: Database, request: pb.Object) -> None:
    run, key, data = request.run, request.key, request.data
    if not db.run("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?)", run, key, db.now, data):
        [same] = db.one("SELECT data = ? FROM objects WHERE run = ? AND key = ?", data, run, key)
        expect(same, f"{key} of run {run!r} already exists, with other bytes.", Code.ALREADY_EXISTS)


def get_object(db: Database, request: pb.GetObjectRequest) -> pb.Object:
    expect(min(request.offset, request.length) >= 0, "offset and length must be 0 or more.")
    where, name = (request.run, request.key), f"{request.key} of run {request.run!r}"
    row = db.one("SELECT length(data), modified_s FROM objects WHERE run = ? AND key = ?", *where)
    expect(row, f"{name} does not exist.", Code.NOT_FOUND)
    size, modified_s = row
    if request.HasField("limit"):
        expect(size <= request.limit, f"{name} has {size} bytes, over the limit of {request.limit}.", Code.OUT_OF_RANGE)
    end = request.offset + request.length if request.HasField("length") else max(size, request.offset)
    expect(end <= size, f"{name} is cut off: it has {size} bytes, and {end} are needed.", Code.OUT_OF_RANGE)
    data = b""
    if end > request.offset:
        extent = (request.offset + 1, end - request.offset)
        [data] = db.one("SELECT substr(data, ?, ?) FROM objects WHERE run = ? AND key = ?", *extent, *where)
    return pb.Object(run=request.run, key=request.key, data=data, size=size, modified_s=modified_s)


def list_objects(db: Database, request: pb.ListObjectsRequest) -> list[pb.Objects]:
    rows = db.all(
        "SELECT key, length(data) AS size, modified_s FROM objects WHERE run = ? AND key >= ? AND key < ?",
        *(request.run, request.prefix, request.prefix + "\U0010ffff"),
    )
    return [pb.Objects(objects=[pb.Object(**row) for row in rows[at : at + PAGE]]) for at in range(0, len(rows), PAGE)]


def delete_objects(db: Database, request: pb.DeleteObjectsRequest) -> None:
    for key in request.keys:
        db.run("DELETE FROM objects WHERE run = ? AND key = ?", request.run, key)


def tidy(db: Database, forget_after_s: float) -> None:
    for table in ("leases", "mx_leases", "mx_workers"):
        db.run(f"DELETE FROM {table} WHERE expires <= ?", db.now)
    held = "SELECT 1 FROM leases WHERE leases.run = versions.run AND leases.number = versions.number"
    db.run(f"DELETE FROM versions WHERE state = ? AND NOT EXISTS ({held})", RELEASING)
    db.run("DELETE FROM workers WHERE expires < ?", db.now - forget_after_s)
