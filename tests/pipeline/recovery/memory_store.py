"""A store in a dictionary, for tests that make thousands of versions. It passes the store contract."""

import threading
import time

import numpy as np

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError
from refit.pipeline.store import Listed, check_key


class MemoryStore:
    """Tests damage a history by changing `objects`."""

    uri, can_commit = "memory://run", True

    def __init__(self):
        self.objects: dict[str, bytes] = {}
        self.times: dict[str, float] = {}
        self._lock = threading.Lock()

    def put(self, key, parts):
        data = b"".join(map(bytes, parts))
        with self._lock:
            if self.objects.setdefault(check_key(key), data) != data:
                raise ConflictError(f"{self.uri}/{key} exists with other bytes.")
            self.times.setdefault(key, time.time())

    def _find(self, key):
        if (data := self.objects.get(check_key(key))) is None:
            raise MissingError(f"{self.uri}/{key} does not exist.")
        return data

    def get(self, key, limit):
        if len(data := self._find(key)) > limit:
            raise IntegrityError(f"{self.uri}/{key} has over {limit} bytes.")
        return data

    def read_into(self, key, offset, out):
        if offset + len(out) > len(data := self._find(key)):
            raise IntegrityError(f"{self.uri}/{key} is cut off.")
        out[:] = np.frombuffer(data, np.uint8)[offset : offset + len(out)]

    def size(self, key):
        return len(self._find(key))

    def list(self, prefix):
        with self._lock:
            found = [(key, data) for key, data in self.objects.items() if key.startswith(prefix)]
            return iter([Listed(key, len(data), self.times.get(key, 0)) for key, data in found])

    def delete(self, keys):
        for key in keys:
            with self._lock:
                self.objects.pop(check_key(key), None)
                self.times.pop(key, None)

    def sweep(self, older_than_s, dry_run=False):
        return 0

    def close(self):
        pass
