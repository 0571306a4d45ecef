"""Write one HTML page about a run: change by layer and step, bytes, metadata, runs, holds and snapshots.

    refit report uri=s3://bucket/run1 out=run1.html

The page needs no server and no network. Its heat maps read `columns` versions at most, however long the run is.
"""

import os
from pathlib import Path

from omegaconf import DictConfig

from refit.pipeline.cli.terminal import plain, size
from refit.pipeline.config.operations import open_reader
from refit.pipeline.errors import ConfigError, StoreError


def run(config: DictConfig) -> None:
    out = Path(os.path.expanduser(str(config.out or "")))
    if "://" in str(config.out) or out.is_dir():
        raise ConfigError(f"report: out is {config.out!r}; it must be a local file, such as run1.html.")
    with open_reader(config) as reader:
        page = reader.report(config.columns).html.encode()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_bytes(page)
    except OSError as error:
        raise StoreError(f"report: cannot write {out}: {error.strerror}.") from None
    print(plain(f"Wrote {out} ({size(len(page))})."))
