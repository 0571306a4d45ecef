"""Checking the top-level settings, and building the context from them."""

import logging
import math
import os
import secrets
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from refit.pipeline.errors import ConfigError
from refit.pipeline.geometry.layout import BandSettings
from refit.pipeline.history.format import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES
from refit.pipeline.runtime.group import Group
from refit.pipeline.runtime.spool import LEAST_DEVICE_BYTES
from refit.pipeline.runtime.threads import ThreadPools, default_count
from refit.pipeline.stage import Context, Progress, slot_of
from refit.pipeline.store import Store

_CHUNKS_IN_BUDGET = 8


def open_context(
    role: Any,
    settings: Mapping[str, Any],
    store: Store | None,
    control: Any,
    stages: Sequence[Any],
    group: Any,
    progress: Progress | None,
    resources: ExitStack,
) -> Context:
    """Among `stages`, a later decoder or checksum replaces an earlier one of its name."""
    timeout_s = settings["timeout_s"]
    if type(timeout_s) not in (int, float) or not 0 < timeout_s < math.inf:
        raise ConfigError(f"config: timeout_s is {timeout_s!r}; it must be a finite number of seconds above 0.")
    timeout_s = min(timeout_s, 1e9)  # thirty years; locks overflow soon after
    group = Group.of(group, role, timeout_s)  # first, so that a rank which fails below stays in step with the others
    resources.callback(group.close)
    count = default_count() if settings["workers"] is None else _whole(settings, "workers", 0, 1024)
    memory_bytes = _whole(settings, "memory_bytes", MIN_CHUNK_BYTES * _CHUNKS_IN_BUDGET, 1 << 60)
    chunk_bytes = min(
        _whole(settings, "chunk_bytes", MIN_CHUNK_BYTES, MAX_CHUNK_BYTES), memory_bytes // _CHUNKS_IN_BUDGET
    )
    spill_dir = settings["spill_dir"] and os.path.expanduser(settings["spill_dir"])
    if spill_dir and not os.path.isdir(spill_dir):
        raise ConfigError(f"config: spill_dir={spill_dir} is not a folder.")
    run = run_name(settings["run"], store)
    catalog = next((stage.catalog(run) for stage in stages if slot_of(stage) == "index"), None)
    if catalog:
        resources.callback(catalog.close)
    elif role == "publisher" and store is None and settings["run"] is None and control is not None:
        logging.getLogger("refit").warning(
            "With no uri and no run=, every such job on this control plane shares one history."
        )
    catalog = catalog or store
    if catalog is None or not catalog.can_commit:
        if control is None:
            needy = f"{catalog.uri} cannot commit safely" if catalog else "this graph has no uri"
            raise ConfigError(
                f"config: {needy}, so its log lives in the control plane. Give control.address=HOST:PORT."
            )
        catalog = control.store(run)
    assert catalog is not None
    workers = ThreadPools(count, timeout_s)
    resources.callback(workers.close)
    return Context(
        role=role,
        store=store or catalog,
        catalog=catalog,
        open_store=settings["open_store"],
        control=control,
        run=run,
        name=str(settings["name"] or f"{socket.gethostname()}-{os.getpid()}-{secrets.token_hex(2)}"),
        seed=settings["seed"] and str(settings["seed"]),
        timeout_s=timeout_s,
        group=group,
        workers=workers,
        chunk_bytes=chunk_bytes,
        memory_bytes=memory_bytes,
        device_bytes=_whole(settings, "device_bytes", LEAST_DEVICE_BYTES, 1 << 60),
        spill_dir=spill_dir,
        band_settings=BandSettings(**settings["layout"]),
        decoders={stage.name: stage for stage in stages if slot_of(stage) == "encode"},
        checksums={stage.name: stage for stage in stages if slot_of(stage) == "checksum"},
        progress=progress or Context.progress,
    )


def run_name(run: object, store: Store | None) -> str:
    """By default the uri names the history, so that two on one control plane stay apart."""
    return str(run) if run is not None else store.uri if store else "default"


def _whole(settings: Mapping[str, Any], key: str, least: int, most: int) -> int:
    value = settings[key]
    if type(value) not in (int, float) or not least <= value <= most or value != int(value):
        raise ConfigError(f"config: {key} is {value!r}; it must be a whole number from {least:,} to {most:,}.")
    return int(value)
