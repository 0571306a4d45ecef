"""`refit doctor`, and its checks."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import psutil
from omegaconf import DictConfig

from refit.pipeline.addresses import local_path, scheme_of
from refit.pipeline.cli.servers import names_a_server, servers_in
from refit.pipeline.cli.terminal import count, size
from refit.pipeline.config.build import needs_uri, open_reader, open_store
from refit.pipeline.config.compose import instantiate
from refit.pipeline.errors import ConflictError, RefitError, StoreError, printable
from refit.pipeline.runtime.jit import cache_folder
from refit.pipeline.store import Store

_LITTLE_BYTES = 1 << 30


class _Concern(Exception):
    """Something that works now, but may hurt later."""


def doctor(config: DictConfig) -> None:
    """Check in a few seconds what would otherwise fail hours into a run, and say how to fix it.

        refit doctor uri=s3://bucket/run1
        refit doctor uri=s3://bucket/run1 control.address=HOST:PORT engine=vllm engine.url=http://127.0.0.1:8000

    Run it on the host, and with the overrides, of the trainer or the generator. It writes one small object to the store
    and removes it again. It exits 1 if a check fails; a warning is something that works, but may hurt later.
    """
    failed = 0
    for name, check in _Checks(config).each():
        try:
            verdict, text = "ok", check()
        except _Concern as concern:
            verdict, text = "warning", str(concern)
        except RefitError as error:
            verdict, text, failed = "FAILED", str(error), failed + 1
        print(f"{verdict:<8}{name:<17}{printable(text)}", flush=True)
    if failed:
        raise RefitError(f"doctor: {count(failed, 'check')} failed.")


class _Checks:
    """Each check gives a line that says what it found, or raises an error that says how to fix it."""

    def __init__(self, config: DictConfig) -> None:
        self._config = config
        self._model_bytes = 0  # until the history says
        self._store_answers = True

    def each(self) -> Iterator[tuple[str, Callable[[], str]]]:
        config = self._config
        if config.uri is not None or needs_uri(config):
            open_store(config).close()  # a uri that is missing or malformed is a mistake in the command
            if config.write:
                yield "store", self._store
        if config.control.address is not None:
            yield "control plane", self._control_plane
        if self._store_answers:
            yield "history", self._history
        places = {"uri": config.uri, "spill_dir": config.spill_dir or tempfile.gettempdir()}
        for key, path in (places | {"cache_dir": config.cache_dir}).items():
            if path and scheme_of(path) == "file":
                yield f"room: {key}", partial(self._room, key, local_path(path))
        yield "kernel cache", _kernel_cache
        for server in servers_in(config) if names_a_server(config) else ():
            yield "engine", partial(server.examine, config.timeout_s)

    def _store(self) -> str:
        self._store_answers = False
        with closing(open_store(self._config)) as store:
            folder = f"_refit/doctor/{secrets.token_hex(8)}/"
            with _needing("write to", store):
                store.put(f"{folder}probe", [b"first"])
            self._store_answers = True
            try:
                _try_reading(store, folder)
                if store.can_commit:
                    _try_overwriting(store, f"{folder}probe")
            finally:
                with _needing("delete from", store):
                    store.delete([f"{folder}probe"])
            log = "a second write of one key is refused" if store.can_commit else "its log needs the control plane"
            return f"{store.uri} can be written, read, listed and cleaned, and {log}."

    def _control_plane(self) -> str:
        with instantiate(self._config.control) as control:
            control.status("default")
        return f"{control.address} answers, and accepts these credentials."

    def _history(self) -> str:
        with open_reader(self._config) as reader:
            history = reader.history
            if (newest := history.newest()) is None:
                return "No version has been published yet."
            history.version(newest)
        self._model_bytes = newest.total_bytes
        return f"The newest version is {newest.version}, of a {size(newest.total_bytes)} model."

    def _room(self, key: str, path: str) -> str:
        path = os.path.realpath(path)
        while not os.path.exists(path):
            path = os.path.dirname(path)
        if not os.access(path, os.W_OK | os.X_OK) and (key != "uri" or self._config.write):
            raise StoreError(f"{path} cannot be written. Change its permissions, or choose another {key}.")
        free, config = shutil.disk_usage(path).free, self._config
        needed, purpose = {
            "uri": (2 * self._model_bytes, "two full versions"),
            "spill_dir": (self._model_bytes - config.memory_bytes, "the part of a full version beyond memory_bytes"),
            "cache_dir": (config.cache_bytes, "cache_bytes"),
        }[key]
        found = f"{path} has {size(free)} free"
        if free < needed:
            raise _Concern(f"{found}, less than the {size(needed)} of {purpose}. Make room, or choose another {key}.")
        if free < _LITTLE_BYTES:
            raise _Concern(f"{found}. Make room, or choose another {key}.")
        if key == "spill_dir" and _file_system(path) == "tmpfs":
            raise _Concern(f"{path} is in memory, so spilling there saves none. Give spill_dir a folder on a disk.")
        unbounded = key == "uri" and config.retention.keep is None
        return f"{found}." + " Nothing is ever deleted unless you set retention.keep." * unbounded


def _try_reading(store: Store, folder: str) -> None:
    with _needing("read from", store):
        store.read_into(f"{folder}probe", 1, part := np.zeros(3, np.uint8))
    if part.tobytes() != b"irs":
        raise StoreError(f"{store.uri} gave other bytes than were written. Check for a proxy that ignores ranges.")
    with _needing("list", store):
        listed = [found.key for found in store.list(folder)]
    if listed != [f"{folder}probe"]:
        raise StoreError(f"{store.uri} does not list an object that was just written. Use a consistent store.")


def _try_overwriting(store: Store, key: str) -> None:
    try:
        store.put(key, [b"second"])
    except ConflictError:
        return
    raise StoreError(
        f"{store.uri} let an object be overwritten, so two publishers could both commit one version. Use a store, or a "
        "release of this one, that honours create-only writes (If-None-Match on S3)."
    )


@contextmanager
def _needing(action: str, store: Store) -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise StoreError(f"This host must be able to {action} {store.uri}. {error}") from error


def _kernel_cache() -> str:
    advice = "so every process compiles Refit's kernels again. Set NUMBA_CACHE_DIR to a folder with room."
    if (folder := cache_folder()) is None:
        raise _Concern(f"No folder for it can be written, {advice}")
    if (free := shutil.disk_usage(folder).free) < 64 << 20:
        raise _Concern(f"{folder} has {size(free)} free, {advice}")
    return f"Compiled kernels are kept in {folder}."


def _file_system(path: str) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if f"{path}/".startswith(f"{mount.mountpoint}/")]
    return max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
