"""A store that wraps a real one, records its calls, and fails chosen ones before or after they take effect.

with Faults(uri) as faults, refit.publisher(f"uri={uri}", *faults.overrides) as publisher:
    faults.fail("put", "_refit/log/*", after=True)
    publisher.publish(model)
    assert faults.keys("put")[-1].startswith("_refit/log/")

In another process, give the rules with the overrides: `*OVERRIDES, "+store.schemes.file.fail=[{method:put,skip:1}]"`.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from refit.pipeline.errors import StoreError
from refit.stages.backends.stores.directory import DirectoryStore

OVERRIDES = (
    *(f"store.schemes.{scheme}._target_=tests.faults.FaultyStore" for scheme in ("file", "s3")),
    "snapshot.repair=false",  # its reads in the background would take faults that are meant for others, and be counted
)

_watched: dict[str, "Faults"] = {}


class Crash(BaseException):
    """The process is gone: nothing that it does from here reaches the store."""


class Call(NamedTuple):
    method: str
    key: str  # the prefix of a `list`; a `delete` is one call for each key
    size: int = 0  # bytes written or read


@dataclass
class Rule:
    method: str
    pattern: str
    action: Callable[[Call], object]
    after: bool
    skip: int
    times: int | None
    fired: int = 0


class Faults:
    """The rules and the record for one URI. Inside `with`, each `FaultyStore` made on that URI uses them."""

    overrides = OVERRIDES

    def __init__(self, uri: object = "") -> None:
        self.uri = str(uri)
        self.calls: list[Call] = []  # those that reached the real store, whatever it answered
        self._rules: list[Rule] = []
        self._lock = threading.Lock()

    def __enter__(self) -> "Faults":
        _watched[self.uri] = self
        return self

    def __exit__(self, *_: object) -> None:
        del _watched[self.uri]

    def on(self, method, pattern, action, *, after=False, skip=0, times=1) -> Rule:
        """Call `action(call)` at matching calls, past the first `skip`. Names are globs; `times=None` is always."""
        rule = Rule(method, pattern, action, after, skip, times)
        with self._lock:
            self._rules.append(rule)
        return rule

    def fail(self, method="*", pattern="*", *, after=False, skip=0, times=1, error=StoreError, kill=False) -> Rule:
        """Raise `error` at matching calls, or with `kill` end this process with SIGKILL."""

        def action(call: Call) -> None:
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise error(f"injected fault {'after' if after else 'before'} {call.method} {call.key}")

        return self.on(method, pattern, action, after=after, skip=skip, times=times)

    def heal(self) -> None:
        with self._lock:
            self._rules.clear()

    def keys(self, *methods: str) -> list[str]:
        return [call.key for call in self.calls if call.method in methods]

    @property
    def bytes_read(self) -> int:
        return sum(call.size for call in self.calls if call.method in ("get", "read_into"))

    def run(self, call: Call, effect: Callable[[], Any]) -> Any:
        self._fire(call, after=False)
        try:
            result = effect()
            if call.method == "get":
                call = call._replace(size=len(result))
        finally:
            self.calls.append(call)
        self._fire(call, after=True)
        return result

    def _fire(self, call: Call, after: bool) -> None:
        due = []
        with self._lock:
            for rule in self._rules:
                if (
                    rule.after == after
                    and fnmatchcase(call.method, rule.method)
                    and fnmatchcase(call.key, rule.pattern)
                ):
                    if rule.skip:
                        rule.skip -= 1
                    elif rule.times is None or rule.fired < rule.times:
                        rule.fired += 1
                        due.append(rule)
        for rule in due:
            rule.action(call)


def _open(uri, **settings):
    if not uri.startswith("s3://"):
        return DirectoryStore(uri, **settings)
    from refit.stages.backends.stores.s3 import S3Store  # `make gpu-check` loads this file, and may lack boto3

    return S3Store(uri, **settings)


class FaultyStore:
    """Wraps `inner`, or the store that `uri` and `settings` name. `fail` lists arguments of `Faults.fail`."""

    def __init__(self, uri, inner=None, faults: Faults | None = None, fail: Iterable[Mapping] = (), **settings) -> None:
        self.uri = str(uri)
        self.inner = inner or _open(self.uri, **settings)
        self.can_commit = self.inner.can_commit
        self.faults = faults or _watched.get(self.uri) or Faults(uri)
        for rule in fail:
            self.faults.fail(**rule)

    def put(self, key, parts):
        size = sum(memoryview(part).nbytes for part in parts)
        self.faults.run(Call("put", key, size), lambda: self.inner.put(key, parts))

    def get(self, key, limit):
        return self.faults.run(Call("get", key), lambda: self.inner.get(key, limit))

    def read_into(self, key, offset, out):
        self.faults.run(Call("read_into", key, out.nbytes), lambda: self.inner.read_into(key, offset, out))

    def size(self, key):
        return self.faults.run(Call("size", key), lambda: self.inner.size(key))

    def list(self, prefix):
        return iter(self.faults.run(Call("list", prefix), lambda: tuple(self.inner.list(prefix))))

    def delete(self, keys):
        for key in keys:
            self.faults.run(Call("delete", key), lambda key=key: self.inner.delete([key]))

    def sweep(self, older_than_s, dry_run=False):
        return self.faults.run(Call("sweep", ""), lambda: self.inner.sweep(older_than_s, dry_run))

    def close(self):
        self.faults.run(Call("close", ""), self.inner.close)
