"""Keep a version from being deleted, so that generators can still be rolled back to it.

    refit pin uri=s3://bucket/run1 version=v7               and every later version
    refit pin uri=s3://bucket/run1 version=v7 only=true     as a milestone, without the later ones
    refit pin uri=s3://bucket/run1 version=v7 remove=true

`refit inspect` shows the pins.
"""

from omegaconf import DictConfig

from refit.pipeline.cli.terminal import plain
from refit.pipeline.config.operations import pin


def run(config: DictConfig) -> None:
    entry = pin(config, None if config.version is None else str(config.version), config.remove, config.only)
    if config.remove:
        print(plain(f"{entry.version} is no longer pinned."))
    elif config.only:
        print(plain(f"{entry.version} is a milestone: clean-up keeps it, with what it is rebuilt from."))
    else:
        print(plain(f"{entry.version} is pinned: clean-up keeps it, and all later versions."))
