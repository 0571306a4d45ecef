from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class VersionState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERSION_STATE_UNSPECIFIED: _ClassVar[VersionState]
    VERSION_STATE_STAGING: _ClassVar[VersionState]
    VERSION_STATE_READY: _ClassVar[VersionState]
    VERSION_STATE_RELEASING: _ClassVar[VersionState]

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_READY: _ClassVar[WorkerState]
    WORKER_STATE_STALE: _ClassVar[WorkerState]
    WORKER_STATE_CLOSED: _ClassVar[WorkerState]
VERSION_STATE_UNSPECIFIED: VersionState
VERSION_STATE_STAGING: VersionState
VERSION_STATE_READY: VersionState
VERSION_STATE_RELEASING: VersionState
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_READY: WorkerState
WORKER_STATE_STALE: WorkerState
WORKER_STATE_CLOSED: WorkerState

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Run(_message.Message):
    __slots__ = ("run",)
    RUN_FIELD_NUMBER: _ClassVar[int]
    run: str
    def __init__(self, run: _Optional[str] = ...) -> None: ...

class Version(_message.Message):
    __slots__ = ("run", "number", "name", "digest", "state", "committed_s")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_S_FIELD_NUMBER: _ClassVar[int]
    run: str
    number: int
    name: str
    digest: str
    state: VersionState
    committed_s: float
    def __init__(self, run: _Optional[str] = ..., number: _Optional[int] = ..., name: _Optional[str] = ..., digest: _Optional[str] = ..., state: _Optional[_Union[VersionState, str]] = ..., committed_s: _Optional[float] = ...) -> None: ...

class VersionKey(_message.Message):
    __slots__ = ("run", "number")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    run: str
    number: int
    def __init__(self, run: _Optional[str] = ..., number: _Optional[int] = ...) -> None: ...

class UpdateVersionRequest(_message.Message):
    __slots__ = ("run", "number", "state")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    run: str
    number: int
    state: VersionState
    def __init__(self, run: _Optional[str] = ..., number: _Optional[int] = ..., state: _Optional[_Union[VersionState, str]] = ...) -> None: ...

class Newest(_message.Message):
    __slots__ = ("version",)
    VERSION_FIELD_NUMBER: _ClassVar[int]
    version: Version
    def __init__(self, version: _Optional[_Union[Version, _Mapping]] = ...) -> None: ...

class WorkerKey(_message.Message):
    __slots__ = ("run", "name", "incarnation")
    RUN_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    run: str
    name: str
    incarnation: str
    def __init__(self, run: _Optional[str] = ..., name: _Optional[str] = ..., incarnation: _Optional[str] = ...) -> None: ...

class RegisterWorkerRequest(_message.Message):
    __slots__ = ("worker", "role", "ttl_s")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    worker: WorkerKey
    role: str
    ttl_s: float
    def __init__(self, worker: _Optional[_Union[WorkerKey, _Mapping]] = ..., role: _Optional[str] = ..., ttl_s: _Optional[float] = ...) -> None: ...

class Standing(_message.Message):
    __slots__ = ("version", "number", "pause_seconds", "error", "last_error", "fingerprint")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PAUSE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    version: str
    number: int
    pause_seconds: float
    error: str
    last_error: str
    fingerprint: str
    def __init__(self, version: _Optional[str] = ..., number: _Optional[int] = ..., pause_seconds: _Optional[float] = ..., error: _Optional[str] = ..., last_error: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class AcknowledgeRequest(_message.Message):
    __slots__ = ("worker", "serial", "standing")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    worker: WorkerKey
    serial: int
    standing: Standing
    def __init__(self, worker: _Optional[_Union[WorkerKey, _Mapping]] = ..., serial: _Optional[int] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ...) -> None: ...

class Generator(_message.Message):
    __slots__ = ("name", "state", "standing", "silent_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STANDING_FIELD_NUMBER: _ClassVar[int]
    SILENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    state: WorkerState
    standing: Standing
    silent_seconds: float
    def __init__(self, name: _Optional[str] = ..., state: _Optional[_Union[WorkerState, str]] = ..., standing: _Optional[_Union[Standing, _Mapping]] = ..., silent_seconds: _Optional[float] = ...) -> None: ...

class Status(_message.Message):
    __slots__ = ("newest", "generators")
    NEWEST_FIELD_NUMBER: _ClassVar[int]
    GENERATORS_FIELD_NUMBER: _ClassVar[int]
    newest: Version
    generators: _containers.RepeatedCompositeFieldContainer[Generator]
    def __init__(self, newest: _Optional[_Union[Version, _Mapping]] = ..., generators: _Optional[_Iterable[_Union[Generator, _Mapping]]] = ...) -> None: ...

class Advert(_message.Message):
    __slots__ = ("slot", "kind", "number", "version", "replica", "rank", "tensor_count", "structure", "note", "table")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    STRUCTURE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    slot: str
    kind: str
    number: int
    version: str
    replica: str
    rank: int
    tensor_count: int
    structure: str
    note: bytes
    table: bytes
    def __init__(self, slot: _Optional[str] = ..., kind: _Optional[str] = ..., number: _Optional[int] = ..., version: _Optional[str] = ..., replica: _Optional[str] = ..., rank: _Optional[int] = ..., tensor_count: _Optional[int] = ..., structure: _Optional[str] = ..., note: _Optional[bytes] = ..., table: _Optional[bytes] = ...) -> None: ...

class AdvertiseRequest(_message.Message):
    __slots__ = ("worker", "serial", "advert")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    ADVERT_FIELD_NUMBER: _ClassVar[int]
    worker: WorkerKey
    serial: int
    advert: Advert
    def __init__(self, worker: _Optional[_Union[WorkerKey, _Mapping]] = ..., serial: _Optional[int] = ..., advert: _Optional[_Union[Advert, _Mapping]] = ...) -> None: ...

class WithdrawRequest(_message.Message):
    __slots__ = ("worker", "serial", "slot")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    worker: WorkerKey
    serial: int
    slot: str
    def __init__(self, worker: _Optional[_Union[WorkerKey, _Mapping]] = ..., serial: _Optional[int] = ..., slot: _Optional[str] = ...) -> None: ...

class ListSourcesRequest(_message.Message):
    __slots__ = ("run", "kind", "number", "tables", "workers")
    RUN_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    run: str
    kind: str
    number: int
    tables: bool
    workers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, run: _Optional[str] = ..., kind: _Optional[str] = ..., number: _Optional[int] = ..., tables: bool = ..., workers: _Optional[_Iterable[str]] = ...) -> None: ...

class SourceKey(_message.Message):
    __slots__ = ("worker", "incarnation", "slot", "serial")
    WORKER_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    worker: str
    incarnation: str
    slot: str
    serial: int
    def __init__(self, worker: _Optional[str] = ..., incarnation: _Optional[str] = ..., slot: _Optional[str] = ..., serial: _Optional[int] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("key", "ready", "readers", "advert")
    KEY_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    READERS_FIELD_NUMBER: _ClassVar[int]
    ADVERT_FIELD_NUMBER: _ClassVar[int]
    key: SourceKey
    ready: bool
    readers: int
    advert: Advert
    def __init__(self, key: _Optional[_Union[SourceKey, _Mapping]] = ..., ready: bool = ..., readers: _Optional[int] = ..., advert: _Optional[_Union[Advert, _Mapping]] = ...) -> None: ...

class LeaseKey(_message.Message):
    __slots__ = ("run", "id")
    RUN_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    run: str
    id: str
    def __init__(self, run: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ("key", "holder", "ttl_s", "number", "sources")
    KEY_FIELD_NUMBER: _ClassVar[int]
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    TTL_S_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    key: LeaseKey
    holder: str
    ttl_s: float
    number: int
    sources: _containers.RepeatedCompositeFieldContainer[SourceKey]
    def __init__(self, key: _Optional[_Union[LeaseKey, _Mapping]] = ..., holder: _Optional[str] = ..., ttl_s: _Optional[float] = ..., number: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[SourceKey, _Mapping]]] = ...) -> None: ...

class Leases(_message.Message):
    __slots__ = ("leases",)
    LEASES_FIELD_NUMBER: _ClassVar[int]
    leases: _containers.RepeatedCompositeFieldContainer[Lease]
    def __init__(self, leases: _Optional[_Iterable[_Union[Lease, _Mapping]]] = ...) -> None: ...

class RenewLeaseResponse(_message.Message):
    __slots__ = ("intact",)
    INTACT_FIELD_NUMBER: _ClassVar[int]
    intact: bool
    def __init__(self, intact: bool = ...) -> None: ...

class Object(_message.Message):
    __slots__ = ("run", "key", "data", "size", "modified_s")
    RUN_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODIFIED_S_FIELD_NUMBER: _ClassVar[int]
    run: str
    key: str
    data: bytes
    size: int
    modified_s: float
    def __init__(self, run: _Optional[str] = ..., key: _Optional[str] = ..., data: _Optional[bytes] = ..., size: _Optional[int] = ..., modified_s: _Optional[float] = ...) -> None: ...

class GetObjectRequest(_message.Message):
    __slots__ = ("run", "key", "limit", "offset", "length")
    RUN_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    run: str
    key: str
    limit: int
    offset: int
    length: int
    def __init__(self, run: _Optional[str] = ..., key: _Optional[str] = ..., limit: _Optional[int] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class ListObjectsRequest(_message.Message):
    __slots__ = ("run", "prefix")
    RUN_FIELD_NUMBER: _ClassVar[int]
    PREFIX_FIELD_NUMBER: _ClassVar[int]
    run: str
    prefix: str
    def __init__(self, run: _Optional[str] = ..., prefix: _Optional[str] = ...) -> None: ...

class Objects(_message.Message):
    __slots__ = ("objects",)
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    objects: _containers.RepeatedCompositeFieldContainer[Object]
    def __init__(self, objects: _Optional[_Iterable[_Union[Object, _Mapping]]] = ...) -> None: ...

class DeleteObjectsRequest(_message.Message):
    __slots__ = ("run", "keys")
    RUN_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    run: str
    keys: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, run: _Optional[str] = ..., keys: _Optional[_Iterable[str]] = ...) -> None: ...
