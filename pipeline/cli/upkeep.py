"""The commands that decide which versions are followed, and which are kept."""

from contextlib import closing

from omegaconf import DictConfig

from refit.pipeline.api import set_hold, set_pin
from refit.pipeline.cli.terminal import count, say, size
from refit.pipeline.config.build import open_reader
from refit.pipeline.config.compose import instantiate
from refit.pipeline.errors import MissingError, printable
from refit.pipeline.history.retention import Retention


def rollback(config: DictConfig) -> None:
    """Hold every generator that follows the newest version at an older one, or end that hold.

        refit rollback uri=s3://bucket/run1 version=v7
        refit rollback uri=s3://bucket/run1 release=true

    Generators go back in place, and stay there while the trainer goes on publishing. One that asks for a version by
    name is not held. Clean-up keeps the held version. `refit status` shows which generators have gone back.
    """
    entry = set_hold(config, config.version, config.release)
    if entry is None:
        print("Nothing was held.")
    elif config.release:
        say(f"Released the hold at {entry.version}: followers go to the newest version.")
    else:
        say(f"Followers are held at {entry.version}. To end that, put release=true in place of version=.")


def pin(config: DictConfig) -> None:
    """Keep a version from being deleted, so that generators can still be rolled back to it.

        refit pin uri=s3://bucket/run1 version=v7               and every later version
        refit pin uri=s3://bucket/run1 version=v7 only=true     as a milestone, without the later ones
        refit pin uri=s3://bucket/run1 version=v7 remove=true

    `refit inspect` shows the pins.
    """
    entry = set_pin(config, config.version, config.remove, config.only)
    if config.remove:
        say(f"{entry.version} is no longer pinned.")
    elif config.only:
        say(f"{entry.version} is a milestone: clean-up keeps it, with what it is rebuilt from.")
    else:
        say(f"{entry.version} is pinned: clean-up keeps it, and all later versions.")


def gc(config: DictConfig) -> None:
    """Delete old versions, and the objects that failed or killed publishers left behind.

        refit gc uri=s3://bucket/run1 retention.keep=10 dry_run=true   say what would be deleted
        refit gc uri=s3://bucket/run1 retention.keep=10

    The newest `retention.keep` versions stay, and so do milestones, which `retention.keep_every=N` adds. All that they
    are rebuilt from stays too. Orphaned objects are deleted once they are `retention.grace_s` old (a day). Without
    `retention.keep` nothing is deleted. Only Refit's own objects are touched.
    """
    retention = Retention(**config.retention)
    dry_run = config.dry_run or retention.keep is None
    with open_reader(config) as reader, closing(instantiate(config.announce).bind(reader.context)) as announcer:
        history, store = reader.logged, reader.context.store
        checksums = reader.context.checksums if instantiate(config.upload).uses_store else None
        cleaned = retention.clean(history, store, announcer.leased(), dry_run, checksums=checksums)
        newest = history.newest()
        if newest is None and not cleaned.objects and not cleaned.debris:
            raise MissingError(
                f"Nothing is published in {history.uri} by Refit, and gc leaves all else. Check the uri."
            )
        if not dry_run:
            announcer.release(cleaned.floor)
        print(
            f"{'Would remove' if dry_run else 'Removed'} {count(cleaned.versions, 'version')}: "
            f"{count(cleaned.objects, 'object')} ({cleaned.debris:,} of them orphaned), {size(cleaned.nbytes)}."
        )
        kept = [entry for entry in history.entries(newest) if entry.number >= cleaned.floor]
    if kept:
        oldest, newest_name = printable(kept[-1].version), printable(kept[0].version)
        older = f", and {count(cleaned.milestones, 'older milestone')}" if cleaned.milestones else ""
        print(f"Keeping {count(len(kept), 'version')}, from {oldest} to {newest_name}{older}.")
        if retention.keep is not None and len(kept) > retention.keep:
            print(f"That is more than {retention.keep}: {oldest} is pinned, held, being read, or the base of others.")
    if retention.keep is None:
        print("Nothing was deleted, as retention.keep is not set.")
