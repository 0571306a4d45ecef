"""Create-only objects, apart for each run."""

from refit.protos import control_pb2 as pb
from refit.stages.control.server.database import Database
from refit.stages.control.server.refusal import Code, expect, require

PAGE = 1000


def put_object(db: Database, request: pb.Object) -> pb.Empty:
    require(request, "run", "key")
    run, key, data = request.run, request.key, request.data
    if not db.run("INSERT OR IGNORE INTO objects VALUES (?, ?, ?, ?)", run, key, db.now, data):
        [same] = db.one("SELECT data = ? FROM objects WHERE run = ? AND key = ?", data, run, key)
        expect(same, f"{key} of run {run!r} already exists, with other bytes.", Code.ALREADY_EXISTS)
    return pb.Empty()


def get_object(db: Database, request: pb.GetObjectRequest) -> pb.Object:
    require(request, "run", "key")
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
    require(request, "run")
    rows = db.all(
        "SELECT key, length(data) AS size, modified_s FROM objects WHERE run = ? AND key >= ? AND key < ?",
        *(request.run, request.prefix, request.prefix + "\U0010ffff"),
    )
    return [pb.Objects(objects=[pb.Object(**row) for row in rows[at : at + PAGE]]) for at in range(0, len(rows), PAGE)]


def delete_objects(db: Database, request: pb.DeleteObjectsRequest) -> pb.Empty:
    require(request, "run")
    for key in request.keys:
        db.run("DELETE FROM objects WHERE run = ? AND key = ?", request.run, key)
    return pb.Empty()
