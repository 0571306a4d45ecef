"""A client of ModelExpress's RefitService."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from math import ceil
from typing import Any

from refit.pipeline.errors import MissingError
from refit.protos import modelexpress_pb2 as pb
from refit.stages.backends.control.client import Control
from refit.stages.backends.control.connection import CALL_S
from refit.stages.backends.control.heartbeat import COURTESY_S, Refresher
from refit.stages.backends.control.settings import MODELEXPRESS

STAGING, READY = pb.WEIGHT_VERSION_STATE_STAGING, pb.WEIGHT_VERSION_STATE_READY
DELTA, WHOLE = pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA, pb.WEIGHT_PAYLOAD_FORMAT_FULL_HF_CHECKPOINT
SEED = pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR  # a record with no objects behind its URI
GENERATOR = pb.WORKER_ROLE_GENERATOR


class Registry:
    """The records of versions on one server. `name` is this process's, for its leases."""

    def __init__(self, control: Control, name: str) -> None:
        self.connection, self._ttl_s = control.connection, ceil(control.ttl_s)
        self._worker = f"{name}-{secrets.token_hex(4)}"

    def get(self, uid: str, timeout_s: float = CALL_S) -> pb.WeightVersion | None:
        try:
            return self._call("GetWeightVersion", timeout_s, uid=uid).version
        except MissingError:
            return None

    def create(self, model: str, uid: str, kind: pb.WeightPayloadFormat, base: str | None, uri: str) -> None:
        """Record a version whose objects are all there."""
        self._call(
            "CreateWeightVersion",
            model_name=model,
            idempotency_key=uid,
            uid=uid,
            payload_format=kind,
            base_version_id=base,
            object_storage=pb.ObjectStorageSource(uri=uri, storage_type=pb.OBJECT_STORAGE_TYPE_S3),
            state=READY,
        )

    def set_state(self, uid: str, state: pb.WeightVersionState) -> None:
        self._call("UpdateWeightVersionState", uid=uid, state=state)

    @contextmanager
    def lease(self, uid: str) -> Iterator[None]:
        """Never fails: the objects can be read without it."""
        name, ttl_s, lease_id = self._worker, self._ttl_s, None

        def renew() -> None:
            nonlocal lease_id
            if (version := self.get(uid, COURTESY_S)) is not None:
                worker = pb.WorkerRegistration(worker_id=name, role=GENERATOR, model_name=version.model_name)
                self._call("RegisterWorker", worker=worker, ttl_seconds=ttl_s)
                granted = self._call("RegisterVersionLease", version_id=uid, worker_id=name, ttl_seconds=ttl_s)
                lease_id = granted.lease.lease_id

        def release() -> None:
            if lease_id:
                self._call("DeleteVersionLease", version_id=uid, lease_id=lease_id, worker_id=name)

        with closing(Refresher(self.connection, renew, ttl_s / 3, None, release)) as keeper:
            keeper.poke()
            yield

    def _call(self, method: str, timeout_s: float = CALL_S, **fields: Any) -> Any:
        return self.connection.call(method, getattr(pb, f"{method}Request")(**fields), timeout_s, MODELEXPRESS)
