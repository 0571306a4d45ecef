"""ModelExpress's RefitService. Its records are apart from ours: they belong to a model, not a run, and never vanish."""

import hashlib
import re
import secrets
from typing import Any

from refit.protos import modelexpress_pb2 as pb
from refit.stages.backends.control.connection import Code
from refit.stages.backends.control.server.database import Database
from refit.stages.backends.control.server.listener import expect

STAGING, READY = pb.WEIGHT_VERSION_STATE_STAGING, pb.WEIGHT_VERSION_STATE_READY
RELEASING = pb.WEIGHT_VERSION_STATE_RELEASING
DELTA, CHECKPOINT = pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA, pb.WEIGHT_PAYLOAD_FORMAT_FULL_HF_CHECKPOINT
UNMET, TAKEN = Code.FAILED_PRECONDITION, Code.ALREADY_EXISTS
NAMES = (  # the fields that must hold a name, in every request that has them
    *("uid", "model_name", "idempotency_key", "base_version_id", "version_id", "worker_id", "lease_id"),
    *("source_slot_id", "manifest_digest", "manifest_endpoint"),
)

Fields = dict[str, Any]  # of a reply, whose type follows from its method


def create_weight_version(db: Database, request: pb.CreateWeightVersionRequest) -> Fields:
    _check_creation(request)
    if request.HasField("base_version_id"):
        base = _version(db, request.base_version_id)
        expect(base.state == READY, f"the base {base.uid!r} is not ready.", UNMET)
        expect(base.model_name == request.model_name, f"the base {base.uid!r} belongs to another model.", UNMET)
    uid = request.uid
    request.ClearField("uid")
    key = (request.model_name, request.idempotency_key)
    if earlier := db.one("SELECT * FROM mx_versions WHERE model = ? AND key = ?", *key):
        same = type(request).FromString(earlier["request"]) == request and uid in ("", earlier["uid"])
        expect(same, f"the idempotency key {request.idempotency_key!r} was used for another version.", TAKEN)
        return dict(version=pb.WeightVersion.FromString(earlier["record"]))
    expect(not _exists(db, uid), f"the version {uid!r} already exists.", TAKEN)
    while not uid or _exists(db, uid):
        uid = secrets.token_hex(4)
    given: dict[str, Any] = {field.name: value for field, value in request.ListFields()}
    version = pb.WeightVersion(uid=uid, created_at_unix_ms=int(db.now * 1000), **given)
    records = (request.SerializeToString(), version.SerializeToString())
    db.run("INSERT INTO mx_versions VALUES (?, ?, ?, ?, ?)", uid, *key, *records)
    return dict(version=version)


def get_weight_version(db: Database, request: pb.GetWeightVersionRequest) -> Fields:
    return dict(version=_version(db, request.uid))


def delete_weight_version(db: Database, request: pb.DeleteWeightVersionRequest) -> Fields:
    return dict(version=_move(db, _version(db, request.uid), RELEASING))


def update_weight_version_state(db: Database, request: pb.UpdateWeightVersionStateRequest) -> Fields:
    expect(request.state in (STAGING, READY, RELEASING), "state must be staging, ready or releasing.")
    version = _version(db, request.uid)
    stored = version.state == STAGING and version.HasField("object_storage")  # others are made ready by their shards
    expect(
        request.state in (version.state, RELEASING) or stored,
        f"{version.uid!r} cannot go from {pb.WeightVersionState.Name(version.state)} to that state.",
        UNMET,
    )
    return dict(version=_move(db, version, request.state))


def register_worker(db: Database, request: pb.RegisterWorkerRequest) -> Fields:
    worker, ttl = request.worker, request.ttl_seconds
    expect(worker.role in (pb.WORKER_ROLE_TRAINER, pb.WORKER_ROLE_GENERATOR), "role must be trainer or generator.")
    expect(ttl, "ttl_seconds must be above 0.")
    if known := _worker(db, worker.worker_id):
        same = (known["role"], known["model"]) == (worker.role, worker.model_name)
        expect(same, f"{worker.worker_id!r} is registered with another role or model.", TAKEN)
    values = (worker.worker_id, worker.role, worker.model_name, ttl, db.now + ttl)
    db.run("REPLACE INTO mx_workers VALUES (?, ?, ?, ?, ?)", *values)
    worker.expires_at_unix_ms = int((db.now + ttl) * 1000)
    return dict(worker=worker)


def create_weight_version_shard(db: Database, request: pb.CreateWeightVersionShardRequest) -> Fields:
    shard = request.shard
    version = _version(db, shard.version_id)
    _live_worker(db, shard.worker_id, version)
    expect(version.state != RELEASING, f"{version.uid!r} is being released.", UNMET)
    expect(shard.source_slot_id in version.expected_source_slots, f"{version.uid!r} has no such source slot.")
    key = (version.uid, shard.source_slot_id, shard.worker_id)
    db.run("INSERT OR IGNORE INTO mx_shards VALUES (?, ?, ?, ?)", *key, shard.SerializeToString())
    [record] = db.one("SELECT record FROM mx_shards WHERE version = ? AND slot = ? AND worker = ?", *key)
    expect(pb.WeightVersionShard.FromString(record) == shard, "the worker has another shard in that slot.", TAKEN)
    [covered] = db.one("SELECT count(DISTINCT slot) FROM mx_shards WHERE version = ?", version.uid)
    if covered == len(version.expected_source_slots):
        _move(db, version, READY)
    return dict(shard=shard, version=version)


def list_weight_version_shards(db: Database, request: pb.ListWeightVersionShardsRequest) -> Fields:
    version = _version(db, request.version_id)
    rows = db.all("SELECT record FROM mx_shards WHERE version = ? ORDER BY slot, worker", version.uid)
    return dict(shards=[pb.WeightVersionShard.FromString(record) for [record] in rows])


def delete_weight_version_shard(db: Database, request: pb.DeleteWeightVersionShardRequest) -> Fields:
    version = _version(db, request.version_id)
    key = (version.uid, request.source_slot_id, request.worker_id)
    found = db.run("DELETE FROM mx_shards WHERE version = ? AND slot = ? AND worker = ?", *key)  # a refusal undoes it
    expect(found, f"{version.uid!r} has no such shard.", Code.NOT_FOUND)
    expect(version.state == RELEASING, f"{version.uid!r} is not being released.", UNMET)
    _live_worker(db, request.worker_id, version)
    leased = db.one("SELECT 1 FROM mx_leases WHERE version = ? AND expires > ?", version.uid, db.now)
    expect(not leased, f"{version.uid!r} is under a lease.", UNMET)
    return dict(deleted=True)


def register_version_lease(db: Database, request: pb.RegisterVersionLeaseRequest) -> Fields:
    expect(request.ttl_seconds, "ttl_seconds must be above 0.")
    version, worker, ttl = _version(db, request.version_id), request.worker_id, request.ttl_seconds
    expect(_live_worker(db, worker, version)["role"] == pb.WORKER_ROLE_GENERATOR, "only generators take leases.", UNMET)
    lease = hashlib.sha256(f"{version.uid}\0{worker}".encode()).hexdigest()[:8]
    holder = _holder(db, version.uid, lease)
    expect(holder in (None, worker), "another worker's lease has the same id.", TAKEN)
    expect(version.state == READY or (holder and version.state == RELEASING), f"{version.uid!r} is not ready.", UNMET)
    db.run("REPLACE INTO mx_leases VALUES (?, ?, ?, ?, ?)", version.uid, lease, worker, ttl, db.now + ttl)
    expiry = int((db.now + ttl) * 1000)
    granted = pb.VersionLease(lease_id=lease, version_id=version.uid, worker_id=worker, expires_at_unix_ms=expiry)
    return dict(lease=granted)


def delete_version_lease(db: Database, request: pb.DeleteVersionLeaseRequest) -> Fields:
    holder = _holder(db, _version(db, request.version_id).uid, request.lease_id)
    expect(holder in (None, request.worker_id), "the lease is another worker's.", UNMET)
    db.run("DELETE FROM mx_leases WHERE version = ? AND id = ?", request.version_id, request.lease_id)
    return dict(deleted=holder is not None)


def _check_creation(request: pb.CreateWeightVersionRequest) -> None:
    kind, slots = request.payload_format, request.expected_source_slots
    expect(kind in (pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR, DELTA, CHECKPOINT), "payload_format must be given.")
    expect(request.HasField("base_version_id") == (kind == DELTA), "A delta needs a base, and no other format has one.")
    if request.HasField("object_storage"):
        expect(request.object_storage.storage_type == pb.OBJECT_STORAGE_TYPE_S3, "storage_type must be S3.")
        expect(re.fullmatch(r"s3://[^/?#]+/[^/?#][^?#]*", request.object_storage.uri), "uri must be s3://bucket/key.")
        expect(not slots, "A stored version has no source slots.")
        expect(request.state in (STAGING, READY), "A stored version starts as staging or ready.")
    else:
        expect(kind != CHECKPOINT, "A whole checkpoint needs object_storage.")
        expect(request.state == STAGING, "A version that is not stored starts as staging.")
        distinct = len({slot for slot in slots if slot.strip()})
        expect(0 < distinct == len(slots), "A version that is not stored needs source slots, named and distinct.")


def _exists(db: Database, uid: str) -> bool:
    return bool(db.one("SELECT 1 FROM mx_versions WHERE uid = ?", uid))


def _version(db: Database, uid: str) -> pb.WeightVersion:
    row = db.one("SELECT record FROM mx_versions WHERE uid = ?", uid)
    expect(row, f"there is no version {uid!r}.", Code.NOT_FOUND)
    return pb.WeightVersion.FromString(row["record"])


def _move(db: Database, version: pb.WeightVersion, state: pb.WeightVersionState) -> pb.WeightVersion:
    version.state = state
    db.run("UPDATE mx_versions SET record = ? WHERE uid = ?", version.SerializeToString(), version.uid)
    return version


def _worker(db: Database, name: str) -> Any:
    return db.one("SELECT * FROM mx_workers WHERE id = ? AND expires > ?", name, db.now)


def _live_worker(db: Database, name: str, version: pb.WeightVersion) -> Any:
    worker = _worker(db, name)
    expect(worker and worker["model"] == version.model_name, f"{name!r} is not a live worker of that model.", UNMET)
    return worker


def _holder(db: Database, uid: str, lease: str) -> str | None:
    row = db.one("SELECT worker FROM mx_leases WHERE version = ? AND id = ? AND expires > ?", uid, lease, db.now)
    return row and row["worker"]
