"""Keeps a LoRA adapter of a running server on a version, under one name, through the server's own adapter routes."""

import json
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import refit
from refit.pipeline.errors import ConfigError, InstallError, RefitError
from refit.pipeline.geometry.tensors import listed
from refit.pipeline.history.format import Entry
from refit.pipeline.runtime.report import InstallReport
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.backends.weights.documents import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from refit.stages.backends.weights.modules import tower_of
from refit.stages.engines.folder import FolderEngine, disk_errors
from refit.stages.engines.servers.http import RefusedError, Server
from refit.stages.engines.servers.protocol import ServerStatus
from refit.stages.engines.servers.updater import AT_ONCE, Installed, ServerUpdater, Serving

# PEFT's options that make an adapter more than the product of two matrices.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config", "kasa_config"),
    *("lora_bias", "trainable_token_indices", "layer_replication"),
)
_APPLIED = re.compile(r"\.(lora_[AB]\.weight|lora_embedding_[AB]|(score|classifier)\.(weight|bias))$")


class AdapterUpdater(ServerUpdater):
    """Servers load adapters only from disk, so this process fetches each version into `folder`, which they must see.

    The digests verify those files. What the server then does with them is not checked.
    """

    def __init__(self, server: Server, overrides: Sequence[str], name: str, folder: str | Path) -> None:
        super().__init__(server, ())
        if (mode := server.ADAPTER_MODE) not in (None, server.mode):
            raise ConfigError(f"{server.NAME} cannot replace an adapter that requests use. Give engine.mode={mode}.")
        self.name = name
        self._folder = Path(folder).expanduser().absolute() / quote(f"{name}@{server.url}", safe="")
        self._subscriber = refit.subscriber(FolderEngine(self._folder / "newest"), *overrides, group=refit.ALONE)
        self._loaded: tuple[str, str] | None = None  # a unique name, and the folder that the server took it from

    def update(self, version: str, turn: AbstractContextManager[object] = AT_ONCE) -> Installed | None:
        start, before = time.perf_counter(), self.server.adapter_folder(self.name)
        fetched = self._subscriber.sync(version)
        entry = self._subscriber.entry
        assert entry is not None  # a sync that is given a name installs that version, or raises
        if fetched is None and self._loaded == (entry.unique_name, before):
            return None
        self.server.check_flush(self.server.ask("status"))
        try:
            load = partial(self._load, entry, self._freeze(entry.version), before)
            _, pause_seconds = self._in_pause(load, turn)
        finally:
            self._tidy(keep={before, self._loaded and self._loaded[1]})
        nothing = dict.fromkeys(["total_bytes", "changed_bytes", "wire_bytes", "wire_seconds", "seconds"], 0)
        return self._report(
            fetched or InstallReport(version=entry.version, pause_seconds=0, **nothing),  # type: ignore[arg-type]
            seconds=time.perf_counter() - start,
            pause_seconds=pause_seconds,
            write_seconds=pause_seconds,
            in_place=0,
            reloaded=("the adapter",),
            mirrored="servers load adapters from files",
        )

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
        config = self._for_server(read_json(newest / ADAPTER_CONFIG))
        if ignored := self._ignored(config, open_checkpoint(newest / ADAPTER_WEIGHTS)[0]):
            raise ConfigError(
                f"{self.server.NAME} would ignore a part of the adapter {version}, so it was not loaded: "
                f"{listed(ignored, 3)}. Publish merged weights, with the default capture."
            )
        with disk_errors(folder):
            folder.mkdir(parents=True)
            (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
            os.link((newest / ADAPTER_WEIGHTS).resolve(), folder / ADAPTER_WEIGHTS)  # it is replaced, never rewritten
        return str(folder)

    def _for_server(self, config: dict[str, Any]) -> dict[str, Any]:
        """rsLoRA only changes the scale from alpha / r to alpha / sqrt(r), which another alpha does too."""
        if config.get("use_rslora") and "use_rslora" in self.server.IGNORED_ADAPTER_OPTIONS:
            return config | {"use_rslora": False, "lora_alpha": config["lora_alpha"] * math.sqrt(config["r"])}
        return config

    def _ignored(self, config: Mapping[str, Any], tensors: Collection[str]) -> list[str]:
        """The options, or else the tensors, that the server would not compute with."""
        if options := [option for option in (*_VARIANTS, *self.server.IGNORED_ADAPTER_OPTIONS) if config.get(option)]:
            return options
        if any(map(tower_of, tensors)) and not self.server.applies_tower_adapters():
            return [repr(name) for name in tensors if tower_of(name)]
        return [repr(name) for name in tensors if not _APPLIED.search(name)]

    def _load(self, entry: Entry, folder: str, before: str | None) -> ServerStatus:
        try:
            self.server.load_adapter(self.name, folder)
        except RefusedError as error:
            if before and self.server.adapter_folder(self.name) != before:
                with suppress(RefitError):  # the readiness probe shows that the adapter is missing
                    self.server.load_adapter(self.name, before)
            kind = InstallError if before else ConfigError
            raise kind(f"{error} The server must be able to read {folder}. {self.server.ADAPTER_SETUP}") from None
        self._loaded = entry.unique_name, folder
        self.server.label(entry.label)
        return self.server.ask("status")

    def _tidy(self, keep: set[str | None]) -> None:
        for folder in self._folder.glob("loaded/*"):
            if str(folder) not in keep:
                shutil.rmtree(folder, ignore_errors=True)
