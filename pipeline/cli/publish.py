"""Add a checkpoint to a history, as its next version.

    refit publish uri=s3://bucket/run1 checkpoint=out/step-10
    refit publish uri=/shared/run1 checkpoint=out/step-20 version=step-20 retention.keep=10

Only what changed since the newest version is stored. The config and tokenizer are published too.
"""

from omegaconf import DictConfig

from refit.pipeline.cli.terminal import plain, progress_bars, share, size
from refit.pipeline.config.build import OpenLog, open_publisher
from refit.pipeline.errors import ConfigError


def run(config: DictConfig) -> None:
    if not config.checkpoint:
        raise ConfigError("publish: give checkpoint=DIR, a file of weights, or a hub id.")
    if config.store.get("segment_bytes", 0) is None:  # what Mooncake kept in this process's memory would end with it
        config.store.segment_bytes = 0
    version = None if config.version is None else str(config.version)
    with progress_bars() as progress, open_publisher(config, progress=progress) as publisher:
        report = publisher.publish(str(config.checkpoint), version)
    kind = (
        "whole"
        if report.base is None
        else f"{share(report.changed_bytes, report.total_bytes)} changed since {report.base}"
    )
    sent = f"sent {size(report.wire_bytes)} of {size(report.total_bytes)}"
    print(plain(f"Published {report.version}: {kind}, {sent} in {report.seconds:.2f} s"))
    with OpenLog(config) as log:
        entry = log.history.find(report.version)
        files = sorted(log.history.manifest(entry).files) if entry else []
    if files:
        print(plain(f"With these files: {', '.join(files)}"))
