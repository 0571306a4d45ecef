"""Workers, their heartbeats, and what generators say they serve."""

from typing import Any

from refit.protos import control_pb2 as pb
from refit.stages.control.server import versions
from refit.stages.control.server.database import Database
from refit.stages.control.server.refusal import Code, expect, require, require_ttl


def state(db: Database, worker: Any) -> pb.WorkerState:
    if worker["closed"]:
        return pb.WORKER_STATE_CLOSED
    return pb.WORKER_STATE_READY if worker["expires"] > db.now else pb.WORKER_STATE_STALE


def find(db: Database, run: str, name: str) -> Any:
    return db.one("SELECT * FROM workers WHERE run = ? AND name = ?", run, name)


def register_worker(db: Database, request: pb.RegisterWorkerRequest) -> pb.Empty:
    key = request.worker
    require(key, "run", "name", "incarnation")
    require(request, "role")
    require_ttl(request.ttl_s)
    db.run("DELETE FROM workers WHERE run = ? AND name = ? AND incarnation != ?", key.run, key.name, key.incarnation)
    db.run(
        "INSERT OR IGNORE INTO workers (run, name, incarnation, role, ttl) VALUES (?, ?, ?, ?, ?)",
        *(key.run, key.name, key.incarnation, request.role, request.ttl_s),
    )
    return heartbeat(db, key)


def heartbeat(db: Database, key: pb.WorkerKey) -> pb.Empty:
    """Also the check that begins each of a worker's other calls."""
    require(key, "run", "name", "incarnation")
    known = find(db, key.run, key.name)
    if known is None or known["incarnation"] != key.incarnation:
        expect(
            known is None or state(db, known) != pb.WORKER_STATE_READY,
            f"another process has taken the name {key.name!r} in run {key.run!r}. Give each its own name=.",
            Code.ALREADY_EXISTS,
        )
        expect(False, f"{key.name!r} is not registered in run {key.run!r}.", Code.NOT_FOUND)
    db.run("UPDATE workers SET expires = ? + ttl WHERE run = ? AND name = ?", db.now, key.run, key.name)
    return pb.Empty()


def close_worker(db: Database, key: pb.WorkerKey) -> pb.Empty:
    require(key, "run", "name", "incarnation")
    db.run(
        "UPDATE workers SET closed = 1 WHERE run = ? AND name = ? AND incarnation = ?",
        key.run,
        key.name,
        key.incarnation,
    )
    return pb.Empty()


def forget_worker(db: Database, key: pb.WorkerKey) -> pb.Empty:
    require(key, "run", "name")
    db.run("DELETE FROM workers WHERE run = ? AND name = ?", key.run, key.name)
    return pb.Empty()


def acknowledge(db: Database, request: pb.AcknowledgeRequest) -> pb.Empty:
    key, standing = request.worker, request.standing
    heartbeat(db, key)
    expect(standing.ByteSize() <= 65_536, "A standing may take 64 KiB at most.")
    db.run(
        "UPDATE workers SET serial = ?1, standing = ?2 WHERE run = ?3 AND name = ?4 AND serial < ?1",
        *(request.serial, standing.SerializeToString(), key.run, key.name),
    )
    return pb.Empty()


def get_status(db: Database, request: pb.Run) -> pb.Status:
    require(request, "run")
    status = pb.Status(newest=versions.newest(db, request.run))
    for worker in db.all("SELECT * FROM workers WHERE run = ? AND role = 'generator' ORDER BY name", request.run):
        status.generators.add(
            name=worker["name"],
            state=state(db, worker),
            standing=pb.Standing.FromString(worker["standing"]),
            silent_seconds=max(0.0, db.now - worker["expires"] + worker["ttl"]),
        )
    return status


def tidy(db: Database, forget_after_s: float) -> None:
    db.run("DELETE FROM workers WHERE expires < ?", db.now - forget_after_s)
