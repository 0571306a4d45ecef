"""Versions recorded on a ModelExpress server, so that its generators can install what we publish."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from math import ceil
from typing import Any, Self

from refit.pipeline.errors import ConfigError, ConflictError, MissingError, StoreError
from refit.pipeline.history.format import Draft, Entry
from refit.pipeline.history.keys import INDEX, version_name
from refit.pipeline.history.log import Log
from refit.pipeline.stage import Context, Reserved
from refit.pipeline.store import check_key
from refit.protos import modelexpress_pb2 as pb
from refit.stages.announce.poll import PollAnnounce
from refit.stages.backends.control.client import Control
from refit.stages.backends.control.connection import CALL_S, COURTESY_S, MODELEXPRESS, Refresher

log = logging.getLogger("refit.control")

STAGING, READY = pb.WEIGHT_VERSION_STATE_STAGING, pb.WEIGHT_VERSION_STATE_READY
DELTA, WHOLE = pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA, pb.WEIGHT_PAYLOAD_FORMAT_FULL_HF_CHECKPOINT
SEED = pb.WEIGHT_PAYLOAD_FORMAT_FULL_TENSOR  # a record with no objects behind its URI


class ModelExpressAnnounce(PollAnnounce):
    """A version's name is its id there. If an orchestrator has made the record, its URI and format are followed.

    That service has no watch and no acknowledgements, so generators poll the store and `publisher.wait` is refused.
    A delta's record needs its base's, so what an outage or a crash left out is made up from the log, in order.
    """

    _control: Control
    _worker: str  # the name under which this process takes leases
    _log: Log
    _prefix: str  # of the URIs of this history's objects
    _recorded: dict[int, str]  # the names of entries by their numbers, until they are released
    _keeper: Refresher | None = None
    _orchestrated = False
    _newest: Entry | None = None
    _floor = 0
    _next: int | None = None  # the first entry that may have no ready record

    def __init__(self, model: str | None = None, interval_s: float = 0.1) -> None:
        super().__init__(interval_s)
        self.model = model

    def bind(self, context: Context) -> Self:
        if context.control is None:
            raise ConfigError("announce=modelexpress needs control.address=HOST:PORT, the address of its server.")
        if context.role == "publisher" and not context.store.uri.startswith("s3://"):
            raise ConfigError(f"ModelExpress reads only from S3, and uri is {context.store.uri}. Give uri=s3://...")
        bound = self.with_context(context)
        bound._control, bound._log = context.control, Log(context.catalog)
        bound._worker = f"{context.name}-{secrets.token_hex(4)}"
        bound._prefix, bound._recorded = context.store.uri.rstrip("/") + "/", {}
        return bound

    def reserved(self, draft: Draft) -> Reserved | None:
        """What the server's record, if there is one, asks of a version that can be full or a delta on its base."""
        if (draft.encoding, draft.checksum) != ("xor_zstd", "adler32") and draft.encoding != "raw":
            raise ConfigError(
                f"ModelExpress cannot read the encoding {draft.encoding} with the checksum {draft.checksum}. "
                "Use announce=modelexpress with graph=xor_delta or graph=full."
            )
        version, base = draft.version, draft.base
        try:
            record = self._get(version, COURTESY_S)
            seed = self._get(base, COURTESY_S) if base == "v0" else None
        except StoreError:
            if self._orchestrated:  # its record may name another folder
                raise
            return None
        if record is None:
            if seed is not None and not self._is_our_seed(seed):
                raise ConflictError(
                    f"publish: on {self._control.address}, the seed's id 'v0' belongs to the model "
                    f"{seed.model_name!r}. Give that as announce.model if it is this one; else publish without seed=."
                )
            return None
        where, uri = f"publish: {version!r} on {self._control.address}", record.object_storage.uri
        if record.state != STAGING or record.model_name != (self.model or record.model_name):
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

    def __call__(self, entry: Entry) -> None:
        self._newest = entry
        if self._keeper is None:
            trouble = "Cannot record versions for ModelExpress, and will go on trying"
            self._keeper = Refresher(self._control, self._catch_up, 60.0, trouble, self._catch_up)
        self._keeper.poke()

    @contextmanager
    def lease(self, entry: Entry) -> Iterator[None]:
        """Never fails: the objects can be read without it."""
        uid, name, ttl_s, lease_id = entry.version, self._worker, ceil(self._control.ttl_s), None

        def renew() -> None:
            nonlocal lease_id
            if (version := self._get(uid, COURTESY_S)) is not None:
                worker = {"worker_id": name, "role": pb.WORKER_ROLE_GENERATOR, "model_name": version.model_name}
                self._call("RegisterWorker", worker=worker, ttl_seconds=ttl_s)
                granted = self._call("RegisterVersionLease", version_id=uid, worker_id=name, ttl_seconds=ttl_s)
                lease_id = granted.lease.lease_id

        def release() -> None:
            if lease_id:
                self._call("DeleteVersionLease", version_id=uid, lease_id=lease_id, worker_id=name)

        with closing(Refresher(self._control, renew, ttl_s / 3, None, release)) as keeper:
            keeper.poke()
            yield

    def release(self, below: int) -> None:
        self._floor = below
        if self._keeper:
            self._keeper.poke()

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()
        if self._newest and (self._next is None or self._next <= self._newest.number):
            log.warning(
                "%s is stored, but may not be recorded on %s, so ModelExpress's generators may not find it. "
                "The next publish records it.",
                self._newest.version,
                self._control.address,
            )

    def _is_our_seed(self, record: pb.WeightVersion) -> bool:
        """Runs of one model may share a seed's record, as nothing is stored behind it."""
        return record.model_name == self.model if self.model else record.object_storage.uri.startswith(self._prefix)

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
            self._call("UpdateWeightVersionState", uid=self._recorded[number], state=pb.WEIGHT_VERSION_STATE_RELEASING)
            del self._recorded[number]

    def _first_unrecorded(self, number: int) -> int:
        while number > 0 and (entry := self._entry(number - 1)):
            record = self._get(entry.version)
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
        record, seed = self._get(entry.version), entry.number == 0
        if record is None:
            base = self._get(entry.parent) if entry.parent and not self.model else None
            model = self.model or (base.model_name if base else self.context.run)
            key, kind = f"{entry.version}/{INDEX}", SEED if seed else DELTA if entry.parent else WHOLE
            if not seed:
                self.context.store.size(key)
            self._call(
                "CreateWeightVersion",
                model_name=model,
                idempotency_key=entry.version,
                uid=entry.version,
                payload_format=kind,
                base_version_id=entry.parent,
                object_storage=pb.ObjectStorageSource(uri=self._prefix + key, storage_type=pb.OBJECT_STORAGE_TYPE_S3),
                state=READY,
            )
            return
        uri = record.object_storage.uri
        ours = self._is_our_seed(record) if seed else uri.startswith(self._prefix)
        if not ours or record.base_version_id != (entry.parent or ""):
            raise ConflictError(f"the server has another version of that id, at {uri!r}.")
        if not seed:
            self.context.store.size(check_key(uri.removeprefix(self._prefix)))
        self._call("UpdateWeightVersionState", uid=entry.version, state=READY)

    def _get(self, uid: str, timeout_s: float = CALL_S) -> pb.WeightVersion | None:
        try:
            return self._call("GetWeightVersion", timeout_s, uid=uid).version
        except MissingError:
            return None

    def _call(self, method: str, timeout_s: float = CALL_S, **fields: Any) -> Any:
        return self._control.call(method, getattr(pb, f"{method}Request")(**fields), timeout_s, MODELEXPRESS)
