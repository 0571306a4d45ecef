"""The rules of ModelExpress's RefitService. Its real client is in tests/peers/modelexpress."""

import hashlib

import grpc
import pytest

from refit.stages.backends.control.connection import MODELEXPRESS
from tests.stages.control.support import Raw

TENSORS, DELTA, CHECKPOINT = 1, 2, 3
STAGING, READY, RELEASING = 1, 2, 3
TRAINER, GENERATOR = 1, 2
Code = grpc.StatusCode
INVALID, UNMET, TAKEN = Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION, Code.ALREADY_EXISTS


@pytest.fixture
def raw(channel):
    return Raw(channel, MODELEXPRESS)


@pytest.fixture
def create(raw, run):
    def call(key="key", uri="s3://bucket/index.json", storage_type=1, **fields):
        stored = uri and {"uri": uri, "storage_type": storage_type}
        usual = {"model_name": run, "payload_format": CHECKPOINT, "state": STAGING, "object_storage": stored}
        reply = raw.CreateWeightVersion(idempotency_key=key, **usual | fields)
        return getattr(reply, "version", reply)

    return call


@pytest.fixture
def register(raw, run):
    def call(name, role, model=run):
        return raw.RegisterWorker(worker={"worker_id": run + name, "role": role, "model_name": model}, ttl_seconds=600)

    return call


@pytest.mark.parametrize(
    "fields",
    [
        {"payload_format": 0},
        {"payload_format": 9},
        {"payload_format": DELTA},
        {"base_version_id": "v0"},
        {"uid": " "},
        {"state": RELEASING},
        {"storage_type": 3},
        {"expected_source_slots": ["a"]},
        *({"uri": uri} for uri in (None, "/path", "s3://bucket", "s3://bucket//key", "s3://bucket/a?b", "s3://b/a#b")),
        {"uri": None, "payload_format": TENSORS},
        {"uri": None, "payload_format": TENSORS, "expected_source_slots": ["a", "a"]},
        {"uri": None, "payload_format": TENSORS, "expected_source_slots": ["a"], "state": READY},
    ],
)
def test_an_inconsistent_version_is_refused(create, fields):
    assert create(**fields) == INVALID


def test_creation_is_idempotent_by_model_and_key(create, raw, run):
    first = create()
    assert len(first.uid) == 8
    assert not first.HasField("base_version_id")
    ready = raw.UpdateWeightVersionState(uid=first.uid, state=READY).version
    assert create() == create(uid=first.uid) == ready
    assert create(state=READY) == create(uid="other") == create(uri="s3://bucket/other") == TAKEN
    assert create(model_name=run + "other", uid=first.uid) == TAKEN
    assert create(model_name=run + "other").uid != first.uid


def test_a_delta_needs_a_ready_base_of_its_model(create, raw, run):
    delta = {"key": "delta", "payload_format": DELTA, "base_version_id": run}
    assert create(**delta) == Code.NOT_FOUND
    create(uid=run)
    assert create(**delta) == UNMET
    raw.UpdateWeightVersionState(uid=run, state=READY)
    assert create(**delta, model_name="other") == UNMET
    assert create(**delta).base_version_id == run


def test_states_only_move_forward_and_records_stay(create, raw):
    uid = create(state=READY).uid
    assert raw.UpdateWeightVersionState(uid=uid, state=READY).version.state == READY
    assert raw.UpdateWeightVersionState(uid=uid, state=STAGING) == UNMET
    assert raw.DeleteWeightVersion(uid=uid).version == raw.DeleteWeightVersion(uid=uid).version
    assert raw.UpdateWeightVersionState(uid=uid, state=READY) == UNMET
    assert raw.GetWeightVersion(uid=uid).version.state == RELEASING


def test_a_live_worker_keeps_its_role_and_model(register):
    assert register("a", TRAINER).worker.expires_at_unix_ms <= register("a", TRAINER).worker.expires_at_unix_ms
    assert register("a", GENERATOR) == register("a", TRAINER, "other") == TAKEN


def test_only_a_live_generator_leases_and_only_its_lease_outlasts_a_release(create, raw, register, run):
    uid = create().uid

    def lease(name):
        return raw.RegisterVersionLease(version_id=uid, worker_id=run + name, ttl_seconds=600)

    for name, role in (("a", GENERATOR), ("b", GENERATOR), ("trainer", TRAINER)):
        register(name, role)
    assert lease("a") == UNMET
    raw.UpdateWeightVersionState(uid=uid, state=READY)
    assert lease("unknown") == lease("trainer") == UNMET
    held = lease("a").lease.lease_id
    assert held == hashlib.sha256(f"{uid}\0{run}a".encode()).hexdigest()[:8]
    raw.DeleteWeightVersion(uid=uid)
    assert (lease("a").lease.lease_id, lease("b")) == (held, UNMET)
    assert raw.DeleteVersionLease(version_id=uid, lease_id=held, worker_id=run + "b") == UNMET
    deletions = [raw.DeleteVersionLease(version_id=uid, lease_id=held, worker_id=run + "a").deleted for _ in range(2)]
    assert deletions == [True, False]


def test_shards_make_a_version_ready_and_go_only_after_release_and_leases(create, raw, register, run):
    uid = create(uri=None, payload_format=TENSORS, expected_source_slots=["0", "1"]).uid

    def key(slot):
        return {"version_id": uid, "source_slot_id": slot, "worker_id": run + "trainer"}

    def publish(slot, digest="digest"):
        return raw.CreateWeightVersionShard(shard=key(slot) | {"manifest_digest": digest, "manifest_endpoint": "e"})

    assert publish("1") == raw.UpdateWeightVersionState(uid=uid, state=READY) == UNMET
    register("trainer", TRAINER)
    assert [publish(slot).version.state for slot in "110"] == [STAGING, STAGING, READY]
    assert (publish("2"), publish("1", "other")) == (INVALID, TAKEN)
    assert raw.DeleteWeightVersionShard(**key("0")) == UNMET
    register("g", GENERATOR)
    lease = raw.RegisterVersionLease(version_id=uid, worker_id=run + "g", ttl_seconds=600).lease
    raw.DeleteWeightVersion(uid=uid)
    assert raw.DeleteWeightVersionShard(**key("0")) == publish("0") == UNMET
    assert [shard.source_slot_id for shard in raw.ListWeightVersionShards(version_id=uid).shards] == ["0", "1"]
    raw.DeleteVersionLease(version_id=uid, lease_id=lease.lease_id, worker_id=run + "g")
    assert raw.DeleteWeightVersionShard(**key("0")).deleted
    assert raw.DeleteWeightVersionShard(**key("0")) == Code.NOT_FOUND
