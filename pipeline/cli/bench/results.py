"""A benchmark's rows: saved as Parquet, one file for each job, and summed up as medians and their ratios."""

import json
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from omegaconf import DictConfig, OmegaConf

from refit.pipeline.addresses import scheme_of
from refit.pipeline.cli.terminal import count, share, size, table
from refit.pipeline.cli.workloads import Figures
from refit.pipeline.config.build import needs_uri
from refit.pipeline.config.values import hide_in_override, hide_secrets
from refit.pipeline.errors import ConfigError, StoreError, hide_in_urls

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
    return hide_in_urls(json.dumps(OmegaConf.to_container(hidden), default=str))


def facts(config: DictConfig) -> Figures:
    """What a sweep most often varies, as columns of their own."""
    store = scheme_of(config.uri) if config.uri or needs_uri(config) else "none"
    stages = {slot: config[slot]._target_.rpartition(".")[2] for slot in ("diff", "encode", "upload", "launcher")}
    return stages | {"store": store, "workload": config.workload, "model": config.model, "config": described(config)}


def _type(name: str) -> pa.DataType | None:
    if name in _BY_STAGE:
        return pa.map_(pa.string(), pa.float64())
    return {"seconds": pa.float64(), "bytes": pa.int64(), "model": pa.string()}.get(name.rpartition("_")[2])


def medians(rows: Sequence[Figures], by: str = "contender") -> dict[Any, Figures]:
    """One row for each value of `by`, with the median of every number, also of those by stage."""
    groups: dict[Any, list[Figures]] = {}
    for row in rows:
        groups.setdefault(row[by], []).append(row)
    return {key: _median(group) for key, group in groups.items()}


def _median(values: Sequence[Any]) -> Any:
    if isinstance(values[0], dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _median([value.get(key, 0) for value in values]) for key in keys}
    return median(values) if isinstance(values[0], int | float) else values[0]


def diff_speedup(row: Figures) -> float | None:
    """How many times faster diff and encode are than whole-tensor XOR + zstd-1 + adler32, in thread time."""
    stages = row.get("sending") or {}
    if not {"diff", "encode"} <= stages.keys() or row["wire_bytes"] >= row["total_bytes"]:  # a full version
        return None
    return row["xor_seconds"] / (stages["diff"] + stages["encode"])


def table_of_steps(rows: Sequence[Figures]) -> str:
    found = medians(rows)
    first = next(iter(found.values()))

    def timed(key: str) -> Callable[[Figures], str]:
        return lambda row: f"{_ms(row[key])} ({row[key] / row['copy_seconds']:.2f} copies)"

    lines: dict[str, Callable[[Figures], str]] = {
        "sent": lambda row: f"{size(row['wire_bytes'])} ({share(row['wire_bytes'], row['total_bytes'])})",
        "with snapshots, in a long run": lambda row: size(row["written_bytes"]),
        "trainer blocked": timed("stage_seconds"),
        "publish, in all": timed("publish_seconds"),
        "generator's pause": timed("pause_seconds"),
        "receive, in all": timed("receive_seconds"),
        "end to end": timed("seconds"),
        "error from the true weights": _error,
        "diff + encode vs XOR": lambda row: f"{ratio:.1f}x as fast" if (ratio := diff_speedup(row)) else "-",
        "trainer's memory": lambda row: _memory(row, "trainer"),
        "generator's memory": lambda row: _memory(row, "generator"),
    }
    cells = [[label, *map(cell, found.values())] for label, cell in lines.items()]
    to_host = f"; to the host {_ms(first['to_host_seconds'])}" if first.get("to_host_seconds") else ""
    return "\n".join(
        [
            f"{size(first['total_bytes'])} in {count(int(first['tensors']), 'tensor')} on {first['device']}, "
            f"{share(first['changed_bytes'], first['total_bytes'])} changed, {count(int(first['threads']), 'thread')}. "
            f"Medians of {count(len(rows) // len(found), 'step')}, each checked bit for bit.",
            f"An in-memory copy takes {_ms(first['copy_seconds'])}{to_host}. Whole-tensor XOR + zstd-1 + adler32 takes "
            f"{_ms(first['xor_seconds'])} of thread time, and gives {size(first['xor_bytes'])}.\n",
            table(["", *found], [line for line in cells if set(line[1:]) != {"-"}]),
            *filter(None, map(_by_stage, found.values())),
        ]
    )


def table_of_ranks(rows: Sequence[Figures]) -> str:
    headers = ["ranks", "shard", "trainer CPU", "trainer memory", "generator CPU", "generator memory"]
    cells = [
        [ranks, size(row["trainer_shard_bytes"])]
        + [cell for side in ("trainer", "generator") for cell in (_ms(row[f"{side}_cpu_seconds"]), _memory(row, side))]
        for ranks, row in medians(rows, "trainers").items()
    ]
    return f"For a step, on the rank that needs most. Memory is the peak beyond the weights.\n\n{table(headers, cells)}"


def table_of_rows(rows: Sequence[Figures]) -> str:
    """Any suite's rows, side by side."""
    names = dict.fromkeys(name for row in rows for name in row)
    lines = [[name.replace("_", " "), *(_cell(name, row.get(name)) for row in rows)] for name in names]
    return table(lines[0], lines[1:])


def _cell(name: str, value: object) -> str:
    if not isinstance(value, int | float):
        return "-" if value is None else str(value)
    if name.endswith(("seconds", "bytes")):
        return _ms(value) if name.endswith("seconds") else size(value)
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def _by_stage(row: Figures) -> str:
    sides = [(side, row.get(side)) for side in ("sending", "receiving")]
    parts = [
        f"  {side}: " + ", ".join(f"{k} {v * 1e3:.1f}" for k, v in times.items()) for side, times in sides if times
    ]
    return "\n".join([f"\n{row['contender']}, in ms of thread time:", *parts]) if parts else ""


def _error(row: Figures) -> str:
    if not row.get("differing_share"):
        return "-"
    return f"{row['relative_error']:.2e}, in {row['differing_share']:.2%} of elements"


def _memory(row: Figures, side: str) -> str:
    extra = row[f"{side}_memory_bytes"]
    return "-" if extra is None else f"{size(extra)} ({extra / max(row[f'{side}_shard_bytes'], 1):.2f} shards)"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f} ms"
