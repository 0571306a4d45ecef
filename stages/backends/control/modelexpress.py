"""A client of ModelExpress's RefitService."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import Any

from google.protobuf.message import Message

from refit.pipeline.errors import MissingError
from refit.protos import modelexpress_pb2 as pb
from refit.stages.backends.control.client import Control
from refit.stages.backends.control.connection import CALL_S
from refit.stages.backends.control.heartbeat import COURTESY_S, Refresher
from refit.stages.backends.control.settings import MODELEXPRESS

STAGING, READY = pb.WEIGHT_VERSION_STATE_STAGING, pb.WEIGHT_VERSION_STATE_READY
DELTA, WHOLE = pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA, pb.WEIGHT_PAYLOAD_FORMAT_FULL_HF_CHECKPOINT
SEED = pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR  # a record with no objects behind its URI


class Registry:
    """The records of versions on one server. `name` is this process's, for its leases."""

    def __init__(self, control: Control, name: str) -> None:
        self.connection, self._ttl_s = control.connection, ceil(control.ttl_s)
        self._worker = f"{name}-{secrets.token_hex(4)}"

    def get(self, uid: str, timeout_s: float = CALL_S) -> pb.WeightVersion | None:
        try:
            return self._call("GetWeightVersion", pb.GetWeightVersionRequest(uid=uid), timeout_s).version
        except MissingError:
            return None

    def create(self, model: str, uid: str, kind: pb.WeightPayloadFormat, base: str | None, uri: str) -> None:
        """Record a version whose objects are all there."""
        request = pb.CreateWeightVersionRequest(
            model_name=model,
            idempotency_key=uid,
            uid=uid,
            payload_format=kind,
            base_version_id=base,
            object_storage=pb.ObjectStorageSource(uri=uri, storage_type=pb.OBJECT_STORAGE_TYPE_S3),
            state=READY,
        )
        self._call("CreateWeightVersion", request)

    def set_state(self, uid: str, state: pb.WeightVersionState) -> None:
        self._call("UpdateWeightVersionState", pb.UpdateWeightVersionStateRequest(uid=uid, state=state))

    @contextmanager
    def lease(self, uid: str) -> Iterator[None]:
        """Never fails: the objects can be read without it."""
        held: list[pb.VersionLease] = []

        def renew() -> None:
            if (version := self.get(uid, COURTESY_S)) is not None:
                worker = pb.WorkerRegistration(
                    worker_id=self._worker, role=pb.WORKER_ROLE_GENERATOR, model_name=version.model_name
                )
                self._call("RegisterWorker", pb.RegisterWorkerRequest(worker=worker, ttl_seconds=self._ttl_s))
                request = pb.RegisterVersionLeaseRequest(
                    version_id=uid, worker_id=self._worker, ttl_seconds=self._ttl_s
                )
                held[:] = [self._call("RegisterVersionLease", request).lease]

        def release() -> None:
            for lease in held:
                request = pb.DeleteVersionLeaseRequest(version_id=uid, lease_id=lease.lease_id, worker_id=self._worker)
                self._call("DeleteVersionLease", request)

        keeper = Refresher(self.connection, renew, self._ttl_s / 3, None, release)
        try:
            keeper.poke()
            yield
        finally:
            keeper.stop()

    def _call(self, method: str, request: Message, timeout_s: float = CALL_S) -> Any:
        return self.connection.call(method, request, timeout_s, MODELEXPRESS)
