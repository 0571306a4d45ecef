"""Hold every generator that follows the newest version at an older one, or end that hold.

    refit rollback uri=s3://bucket/run1 version=v7
    refit rollback uri=s3://bucket/run1 release=true

Generators go back in place, and stay there while the trainer goes on publishing. One that asks for a version by
name is not held. Clean-up keeps the held version. `refit status` shows which generators have gone back.
"""

from omegaconf import DictConfig

from refit.pipeline.cli.terminal import plain
from refit.pipeline.config.operations import rollback


def run(config: DictConfig) -> None:
    entry = rollback(config, None if config.version is None else str(config.version), config.release)
    if entry is None:
        print("Nothing was held.")
    elif config.release:
        print(plain(f"Released the hold at {entry.version}: followers go to the newest version."))
    else:
        print(plain(f"Followers are held at {entry.version}. To end that, put release=true in place of version=."))
