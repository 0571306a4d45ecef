"""Keep a version from being deleted, so that generators can still be rolled back to it.

    refit pin uri=s3://bucket/run1 version=v7
    refit pin uri=s3://bucket/run1 version=v7 remove=true

The log has no gaps, so every later version stays too, for as long as the pin does. `refit inspect` shows the pins.
"""

from omegaconf import DictConfig

from refit.pipeline.cli.terminal import plain
from refit.pipeline.config.operations import pin


def run(config: DictConfig) -> None:
    entry = pin(config, None if config.version is None else str(config.version), config.remove)
    if config.remove:
        print(plain(f"{entry.version} is no longer pinned."))
    else:
        print(plain(f"{entry.version} is pinned: clean-up keeps it, and all later versions."))
