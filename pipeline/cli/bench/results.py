"""Results as Parquet: a file for each job, which a folder's reader sees as one table."""

import json
import os
import re
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from omegaconf import DictConfig, OmegaConf

from refit.pipeline.cli.bench.contender import Figures
from refit.pipeline.config.build import needs_uri
from refit.pipeline.config.secrets import hide_in_override, hide_secrets, hide_user_info
from refit.pipeline.errors import ConfigError, StoreError

_BY_STAGE = ("sending", "receiving")


def reserve(out: object, suite: str) -> Path:
    """Where a job's rows will go. A folder that cannot take them is refused before anything is measured."""
    if not isinstance(out, str) or not out.strip() or "://" in out:
        raise ConfigError(f"bench: out is {out!r}; it must be a local folder.")
    folder = Path(out).expanduser() / suite
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ConfigError(f"bench: cannot write results under {existing}. Give another out=FOLDER.")
    return folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}.parquet"


def save(rows: Sequence[Figures], path: Path) -> None:
    """A column's type follows from its name, so that files agree even where one has no value for it."""
    names = dict.fromkeys(name for row in rows for name in row)
    table = pa.table({name: pa.array([row.get(name) for row in rows], _type(name)) for name in names})
    hidden = path.with_name(f".{path.name}")  # which readers of the folder skip
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with hidden.open("wb") as file:
            pq.write_table(table, file)
        hidden.rename(path)
    except OSError as error:
        raise StoreError(f"bench: cannot write {path}: {error.strerror}.") from None


def described(config: DictConfig) -> str:
    """As JSON. Interpolations stay unresolved, since one may name a secret in the environment."""
    hidden = hide_secrets(config)
    if "compare" in hidden:
        hidden.compare = [hide_in_override(str(item)) for item in hidden.compare]
    return hide_user_info(json.dumps(OmegaConf.to_container(hidden), default=str))


def facts(config: DictConfig) -> Figures:
    """What a sweep most often varies, as columns of their own."""
    scheme = re.match(r"(\w+)://", config.uri or "")
    store = scheme[1].lower() if scheme else "file" if config.uri or needs_uri(config) else "none"
    stages = {slot: config[slot]._target_.rpartition(".")[2] for slot in ("diff", "encode", "upload", "launcher")}
    return stages | {"store": store, "workload": config.workload, "model": config.model, "config": described(config)}


def _type(name: str) -> pa.DataType | None:
    if name in _BY_STAGE:
        return pa.map_(pa.string(), pa.float64())
    return {"seconds": pa.float64(), "bytes": pa.int64(), "model": pa.string()}.get(name.rpartition("_")[2])
