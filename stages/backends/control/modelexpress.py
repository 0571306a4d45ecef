"""A client of ModelExpress's RefitService, and keeping that server's records in step with our log."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil
from typing import Any

from google.protobuf.message import Message

from refit.pipeline.errors import ConfigError, ConflictError, MissingError, StoreError
from refit.pipeline.history.format import Entry
from refit.pipeline.history.keys import INDEX, version_name
from refit.pipeline.history.log import Log
from refit.pipeline.stage import Context, Reserved
from refit.pipeline.store import check_key
from refit.protos import modelexpress_pb2 as pb
from refit.stages.backends.control.client import Control
from refit.stages.backends.control.heartbeat import CALL_S, COURTESY_S, Refresher, log
from refit.stages.backends.control.settings import MODELEXPRESS

STAGING, READY = pb.WEIGHT_VERSION_STATE_STAGING, pb.WEIGHT_VERSION_STATE_READY
DELTA, WHOLE = pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA, pb.WEIGHT_PAYLOAD_FORMAT_FULL_HF_CHECKPOINT
SEED = pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR  # a record with no objects behind its URI


class Registry:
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
            state=pb.WEIGHT_VERSION_STATE_READY,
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
        return self.connection.call(method, request, timeout_s, service=MODELEXPRESS)


class Recorder:
    """A delta's record needs its base's, so what an outage or a crash left out is made up from the log, in order."""

    def __init__(self, context: Context, model: str | None) -> None:
        self.registry = Registry(context.control, context.name)
        self._store, self._log, self._model = context.store, Log(context.catalog), model
        self._prefix, self._run = context.store.uri.rstrip("/") + "/", context.run
        self._keeper: Refresher | None = None
        self._orchestrated = False
        self._newest: Entry | None = None
        self._floor = 0
        self._next: int | None = None  # the first entry that may have no ready record
        self._recorded: dict[int, str] = {}  # until released

    def reserved(self, version: str, base: str | None) -> Reserved | None:
        """What the server's record, if there is one, asks of a version that can be whole or a delta on `base`."""
        try:
            record = self.registry.get(version, COURTESY_S)
            seed = self.registry.get(base, COURTESY_S) if base == "v0" else None
        except StoreError:
            if self._orchestrated:  # its record may name another folder
                raise
            return None
        if record is None:
            if seed is not None and not self._is_our_seed(seed):
                raise ConflictError(
                    f"publish: on {self.registry.connection.address}, the seed's id 'v0' belongs to the model "
                    f"{seed.model_name!r}. Give that as announce.model if it is this one; else publish without seed=."
                )
            return None
        where, uri = f"publish: {version!r} on {self.registry.connection.address}", record.object_storage.uri
        if record.state != STAGING or record.model_name != (self._model or record.model_name):
            raise ConflictError(
                f"{where} is already a version of the model {record.model_name!r}. Ids are shared by all models on "
                "that server, so give another with publish(version=...)."
            )
        folder = uri.removeprefix(self._prefix).removesuffix(f"/{INDEX}")
        if uri != f"{self._prefix}{folder}/{INDEX}" or "/" in folder or folder[:1] in "._":
            raise ConfigError(f"{where} has the URI {uri!r}; it must be {self._prefix}FOLDER/{INDEX}.")
        if record.payload_format != WHOLE and (record.payload_format, record.base_version_id) != (DELTA, base):
            asked = f"a delta on {record.base_version_id!r}" if record.payload_format == DELTA else "a direct transfer"
            able = f"a delta on {base!r} or a whole checkpoint" if base else "only a whole checkpoint"
            raise ConfigError(f"{where} is recorded as {asked}, and this publisher can now write {able}.")
        self._orchestrated = True
        return Reserved(version_name(folder, self._prefix), whole=record.payload_format == WHOLE)

    def record(self, entry: Entry) -> None:
        self._newest = entry
        if self._keeper is None:
            trouble = "Cannot record versions for ModelExpress, and will go on trying"
            self._keeper = Refresher(self.registry.connection, self._catch_up, 60.0, trouble, self._catch_up)
        self._keeper.poke()

    def release(self, below: int) -> None:
        self._floor = below
        if self._keeper:
            self._keeper.poke()

    def close(self) -> None:
        if self._keeper:
            self._keeper.stop()
        if self._newest and (self._next is None or self._next <= self._newest.number):
            log.warning(
                "%s is stored, but may not be recorded on %s, so ModelExpress's generators may not find it. "
                "The next publish records it.",
                self._newest.version,
                self.registry.connection.address,
            )

    def _is_our_seed(self, record: pb.WeightVersion) -> bool:
        """Runs of one model may share a seed's record, as nothing is stored behind it."""
        return record.model_name == self._model if self._model else record.object_storage.uri.startswith(self._prefix)

    def _catch_up(self) -> None:
        newest = self._newest
        assert newest is not None
        if self._next is None:
            self._next = self._first_unrecorded(newest.number)
        while self._next <= newest.number:
            if entry := newest if self._next == newest.number else self._entry(self._next):
                try:
                    self._record(entry)
                    self._recorded[entry.number] = entry.version
                except (ConflictError, MissingError) as error:  # lasting, and the next whole version gets past it
                    log.warning("ModelExpress's generators cannot install %s: %s", entry.version, error)
            self._next += 1
        for number in [number for number in self._recorded if number < self._floor]:
            self.registry.set_state(self._recorded[number], pb.WEIGHT_VERSION_STATE_RELEASING)
            del self._recorded[number]

    def _first_unrecorded(self, number: int) -> int:
        while number > 0 and (entry := self._entry(number - 1)):
            record = self.registry.get(entry.version)
            if record is not None and record.state != STAGING:
                break
            number -= 1
        return number

    def _entry(self, number: int) -> Entry | None:
        try:
            return self._log.entry(number)
        except MissingError:  # cleaned up, or a history without a seed
            return None

    def _record(self, entry: Entry) -> None:
        record, seed = self.registry.get(entry.version), entry.number == 0
        if record is None:
            base = self.registry.get(entry.parent) if entry.parent and not self._model else None
            model = self._model or (base.model_name if base else self._run)
            key, kind = f"{entry.version}/{INDEX}", SEED if seed else DELTA if entry.parent else WHOLE
            if not seed:
                self._store.size(key)
            self.registry.create(model, entry.version, kind, entry.parent, self._prefix + key)
            return
        uri = record.object_storage.uri
        ours = self._is_our_seed(record) if seed else uri.startswith(self._prefix)
        if not ours or record.base_version_id != (entry.parent or ""):
            raise ConflictError(f"the server has another version of that id, at {uri!r}.")
        if not seed:
            self._store.size(check_key(uri.removeprefix(self._prefix)))
        self.registry.set_state(entry.version, READY)
