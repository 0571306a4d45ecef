"""Keeps a LoRA adapter of a running server on a version, under one name, through the server's own adapter routes."""

import os
import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import refit
from refit.pipeline.errors import ConfigError, InstallError, RefitError
from refit.stages.backends.weights.documents import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from refit.stages.engines.folder import FolderEngine, disk_errors
from refit.stages.engines.servers.http import RefusedError, Server
from refit.stages.engines.servers.updater import Installed, ServerUpdater, Serving


class AdapterUpdater(ServerUpdater):
    """Servers load adapters only from disk, so this process fetches each version into `folder`, which they must see.

    The digests prove those files. What the server then does with them is not checked.
    """

    def __init__(
        self,
        server: Server,
        overrides: Sequence[str],
        turn: AbstractContextManager[Any] | None = None,
        *,
        name: str,
        folder: str | os.PathLike[str],
    ) -> None:
        super().__init__(server, (), turn)
        server.check_adapter_mode()
        self.name = name
        self._folder = Path(folder).expanduser().absolute() / quote(f"{name}@{server.url}", safe="")
        self._subscriber = refit.subscriber(FolderEngine(self._folder / "newest"), *overrides, group=refit.ALONE)
        self._loaded: tuple[str, str] | None = None  # a version, and the folder that the server took it from

    def update(self, version: str) -> Installed | None:
        start, before = time.perf_counter(), self.server.adapter_folder(self.name)
        update, fetched = self._subscriber.stage(version), None
        version = update.version if update else self._subscriber.version or version
        if update is None and self._loaded == (version, before):
            return None
        try:
            with self._pausing() as pause:
                # In the pause, because a trainer that waits for its generators goes on once this is done.
                fetched = update.install() if update else None
                self._load(folder := self._freeze(version), before)
                self._loaded = version, folder
                self.server.label(version)
                pause.status = self.server.ask("status")
        finally:
            self._tidy(keep={before, self._loaded and self._loaded[1]})
        report = Installed(
            version=version,
            total_bytes=fetched.total_bytes if fetched else 0,
            changed_bytes=fetched.changed_bytes if fetched else 0,
            wire_bytes=fetched.wire_bytes if fetched else 0,
            wire_seconds=fetched.wire_seconds if fetched else 0,
            seconds=pause.ended - start,
            pause_seconds=pause.seconds,
            write_seconds=pause.seconds,
            in_place=0,
            reloaded=("the adapter",),
            mirrored="servers load adapters from files",
        )
        return self._logged(report)

    def serving(self, timeout_s: float | None = None) -> Serving:
        installing, loaded = self._installing, self._loaded
        serving = super().serving(timeout_s)
        there = loaded and (installing or self.server.adapter_folder(self.name, timeout_s) == loaded[1])
        return replace(serving, version=loaded[0] if loaded and there else None)

    def close(self) -> None:
        self._subscriber.close()

    def _freeze(self, version: str) -> str:
        """Give this version a folder that never changes: servers read it again later, and cache by its path."""
        newest, folder = self._folder / "newest", self._folder / "loaded" / uuid.uuid4().hex
        if not (newest / ADAPTER_CONFIG).exists():
            raise ConfigError(f"{version} is not an adapter: it has no {ADAPTER_CONFIG}. Publish with capture=adapter.")
        with disk_errors(folder):
            folder.mkdir(parents=True)
            for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                os.link((newest / name).resolve(), folder / name)  # files there are replaced, and never rewritten
        return str(folder)

    def _load(self, folder: str, before: str | None) -> None:
        try:
            self.server.load_adapter(self.name, folder)
        except RefusedError as error:
            if before and self.server.adapter_folder(self.name) != before:
                with suppress(RefitError):  # the readiness probe shows that the adapter is missing
                    self.server.load_adapter(self.name, before)
            kind = InstallError if before else ConfigError
            raise kind(f"{error} The server must be able to read {folder}. {self.server.ADAPTER_SETUP}") from None

    def _tidy(self, keep: set[str | None]) -> None:
        for folder in self._folder.glob("loaded/*"):
            if str(folder) not in keep:
                shutil.rmtree(folder, ignore_errors=True)
