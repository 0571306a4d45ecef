from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RelayRequest(_message.Message):
    __slots__ = ("uri", "kind", "key", "offset", "length")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[RelayRequest.Kind]
        KIND_WHOLE: _ClassVar[RelayRequest.Kind]
        KIND_RANGE: _ClassVar[RelayRequest.Kind]
        KIND_LIST: _ClassVar[RelayRequest.Kind]
    KIND_UNSPECIFIED: RelayRequest.Kind
    KIND_WHOLE: RelayRequest.Kind
    KIND_RANGE: RelayRequest.Kind
    KIND_LIST: RelayRequest.Kind
    URI_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    uri: str
    kind: RelayRequest.Kind
    key: str
    offset: int
    length: int
    def __init__(self, uri: _Optional[str] = ..., kind: _Optional[_Union[RelayRequest.Kind, str]] = ..., key: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class RelayReply(_message.Message):
    __slots__ = ("pending", "data", "objects")
    class Listed(_message.Message):
        __slots__ = ("key", "size", "modified_s")
        KEY_FIELD_NUMBER: _ClassVar[int]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        MODIFIED_S_FIELD_NUMBER: _ClassVar[int]
        key: str
        size: int
        modified_s: float
        def __init__(self, key: _Optional[str] = ..., size: _Optional[int] = ..., modified_s: _Optional[float] = ...) -> None: ...
    PENDING_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OBJECTS_FIELD_NUMBER: _ClassVar[int]
    pending: bool
    data: bytes
    objects: _containers.RepeatedCompositeFieldContainer[RelayReply.Listed]
    def __init__(self, pending: bool = ..., data: _Optional[bytes] = ..., objects: _Optional[_Iterable[_Union[RelayReply.Listed, _Mapping]]] = ...) -> None: ...

class NewsRequest(_message.Message):
    __slots__ = ("uri", "known", "wait_s")
    URI_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    WAIT_S_FIELD_NUMBER: _ClassVar[int]
    uri: str
    known: str
    wait_s: float
    def __init__(self, uri: _Optional[str] = ..., known: _Optional[str] = ..., wait_s: _Optional[float] = ...) -> None: ...

class Stamp(_message.Message):
    __slots__ = ("value",)
    VALUE_FIELD_NUMBER: _ClassVar[int]
    value: str
    def __init__(self, value: _Optional[str] = ...) -> None: ...
