"""A run's small objects on the control plane, as a store."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any
from urllib.parse import quote

import numpy as np
from google.protobuf.message import Message

from refit.pipeline.store import Buffer, Listed, check_key
from refit.protos import control_pb2 as pb
from refit.stages.control.connection import Connection


class Catalog:
    """Holds the log and manifests of a history whose weights are not in a durable store. Made by `Control.store`."""

    can_commit = True

    def __init__(self, connection: Connection, run: str, call_s: float) -> None:
        self.uri = f"control://{connection.address}/{quote(run, safe='')}"
        self._connection, self._run, self._call_s = connection, run, call_s

    def put(self, key: str, parts: Sequence[Buffer]) -> None:
        data = b"".join(part.data if isinstance(part, np.ndarray) else part for part in parts)
        self._call("PutObject", pb.Object(run=self._run, key=check_key(key), data=data))

    def get(self, key: str, limit: int) -> bytes:
        return self._get(key, limit=min(limit, 2**63 - 1)).data

    def read_into(self, key: str, offset: int, out: np.ndarray) -> None:
        out[:] = np.frombuffer(self._get(key, offset=offset, length=out.size).data, np.uint8)

    def size(self, key: str) -> int:
        return self._get(key, length=0).size

    def list(self, prefix: str) -> Iterator[Listed]:
        for page in self._call("ListObjects", pb.ListObjectsRequest(run=self._run, prefix=prefix)):
            yield from (Listed(found.key, found.size, found.modified_s) for found in page.objects)

    def delete(self, keys: Iterable[str]) -> None:
        checked = iter([check_key(key) for key in keys])
        while batch := tuple(islice(checked, 1000)):
            self._call("DeleteObjects", pb.DeleteObjectsRequest(run=self._run, keys=batch))

    def sweep(self, older_than_s: float, dry_run: bool = False) -> int:
        return 0  # a put is one transaction, and leaves nothing behind

    def close(self) -> None:
        """The connection belongs to the `Control`."""

    def _get(self, key: str, **extent: int) -> pb.Object:
        return self._call("GetObject", pb.GetObjectRequest(run=self._run, key=check_key(key), **extent))

    def _call(self, method: str, request: Message) -> Any:
        return self._connection.call(method, request, self._call_s, retry=True)
