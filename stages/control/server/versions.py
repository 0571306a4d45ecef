"""Versions of a run. The log in the store is the truth; these records exist to be watched and leased."""

from math import isfinite

from refit.protos import control_pb2 as pb
from refit.stages.control.server.database import Database
from refit.stages.control.server.refusal import Code, expect, require

STAGING, READY, RELEASING = pb.VERSION_STATE_STAGING, pb.VERSION_STATE_READY, pb.VERSION_STATE_RELEASING


def find(db: Database, run: str, number: int) -> pb.Version | None:
    row = db.one("SELECT * FROM versions WHERE run = ? AND number = ?", run, number)
    return row and pb.Version(**row)


def newest(db: Database, run: str) -> pb.Version | None:
    row = db.one("SELECT * FROM versions WHERE state = ? AND run = ? ORDER BY number DESC LIMIT 1", READY, run)
    return row and pb.Version(**row)


def create_version(db: Database, request: pb.Version) -> pb.Version:
    require(request, "run", "name")
    expect(request.number >= 0 and isfinite(request.committed_s), "number must be 0 or more, and committed_s finite.")
    expect(request.state in (STAGING, READY), "A version starts as staging or ready.")
    if known := find(db, request.run, request.number):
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
    require(request, "run")
    known = find(db, request.run, request.number)
    expect(known, f"run {request.run!r} has no entry {request.number}.", Code.NOT_FOUND)
    assert known is not None
    return known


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


def release_versions(db: Database, request: pb.VersionKey) -> pb.Empty:
    require(request, "run")
    db.run("UPDATE versions SET state = ? WHERE run = ? AND number < ?", RELEASING, request.run, request.number)
    db.changed_runs.add(request.run)
    return pb.Empty()


def tidy(db: Database) -> None:
    held = "SELECT 1 FROM leases WHERE leases.run = versions.run AND leases.number = versions.number"
    db.run(f"DELETE FROM versions WHERE state = ? AND NOT EXISTS ({held})", RELEASING)
