"""Delete old versions, and the objects that failed or killed publishers left behind.

    refit gc uri=s3://bucket/run1 retention.keep=10 dry_run=true   say what would be deleted
    refit gc uri=s3://bucket/run1 retention.keep=10

The newest `retention.keep` versions stay, and so do milestones, which `retention.keep_every=N` adds. All that they are
rebuilt from stays too. Orphaned objects are deleted once they are `retention.grace_s` old (a day). Without
`retention.keep` nothing is deleted. Only Refit's own objects are touched.
"""

from contextlib import closing

from omegaconf import DictConfig

from refit.pipeline.cli.terminal import count, plain, size
from refit.pipeline.config.build import OpenLog
from refit.pipeline.config.compose import instantiate
from refit.pipeline.errors import MissingError
from refit.pipeline.history.retention import Retention


def run(config: DictConfig) -> None:
    retention = Retention(**config.retention)
    dry_run = config.dry_run or retention.keep is None
    with OpenLog(config) as opened, closing(instantiate(config.announce).bind(opened.context)) as announcer:
        history, store = opened.history, opened.context.store
        checksums = opened.context.checksums if opened.upload.uses_store else None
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
        oldest, newest_name = plain(kept[-1].version), plain(kept[0].version)
        older = f", and {count(cleaned.milestones, 'older milestone')}" if cleaned.milestones else ""
        print(f"Keeping {count(len(kept), 'version')}, from {oldest} to {newest_name}{older}.")
        if retention.keep is not None and len(kept) > retention.keep:
            print(f"That is more than {retention.keep}: {oldest} is pinned, held, being read, or the base of others.")
    if retention.keep is None:
        print("Nothing was deleted, as retention.keep is not set.")
