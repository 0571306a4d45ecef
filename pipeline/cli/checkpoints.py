"""The commands that move a checkpoint into a history, and out of one."""

import signal
import time
from contextlib import closing, suppress
from pathlib import Path

from omegaconf import DictConfig

from refit.pipeline.addresses import local_path, scheme_of
from refit.pipeline.cli.terminal import on_signals, progress_bars, say, share, size
from refit.pipeline.config.build import open_publisher, open_reader, open_subscriber
from refit.pipeline.errors import ConfigError, DeadlineError, IntegrityError, MissingError, StoreError, log
from refit.pipeline.history import keys
from refit.pipeline.reading.reader import HistoryReader
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.runtime.threads import backoff_s
from refit.pipeline.subscribing.subscriber import Subscriber
from refit.stages.engines.folder import FolderEngine, FolderFiles, disk_errors

_LONGEST_PAUSE_S = 5.0


def publish(config: DictConfig) -> None:
    """Add a checkpoint to a history, as its next version.

        refit publish uri=s3://bucket/run1 checkpoint=out/step-10
        refit publish uri=/shared/run1 checkpoint=out/step-20 version=step-20 retention.keep=10

    Only what changed since the newest version is stored. The config and tokenizer are published too.
    """
    if not config.checkpoint:
        raise ConfigError("publish: give checkpoint=DIR, a file of weights, or a hub id.")
    if config.store.get("segment_bytes", 0) is None:  # what Mooncake kept in this process's memory would end with it
        config.store.segment_bytes = 0
    with progress_bars() as progress, open_publisher(config, progress=progress) as publisher:
        report = publisher.publish(str(config.checkpoint), config.version)
    changed = share(report.changed_bytes, report.total_bytes)
    kind = "whole" if report.base is None else f"{changed} changed since {report.base}"
    sent = f"sent {size(report.wire_bytes)} of {size(report.total_bytes)}"
    say(f"Published {report.version}: {kind}, {sent} in {report.seconds:.2f} s")
    with open_reader(config) as reader:
        entry = reader.logged.find(report.version)
        files = sorted(reader.logged.manifest(entry).files) if entry else []
    if files:
        say(f"With these files: {', '.join(files)}")


def pull(config: DictConfig) -> None:
    """Write a version into a folder as a Hugging Face checkpoint, and optionally keep it up to date.

        refit pull uri=s3://bucket/run1 out=model               the newest version
        refit pull uri=s3://bucket/run1 out=model version=v7    that one, older or newer
        refit pull uri=s3://bucket/run1 out=model follow=true   each new one, until interrupted
        refit pull uri=s3://bucket/run1 out=model weights=false only the config and the tokenizer

    The folder is a complete checkpoint at every moment, even if the command is killed. If it already holds some
    version, only the difference is fetched. Other files in it are left alone.
    """
    out = _destination(config)
    with open_reader(config) as reader:
        if not config.weights:
            return _pull_documents(reader, out, config.version)
        version = reader.by_metadata(config.version)
    with progress_bars() as progress, open_subscriber(FolderEngine(out), config, progress=progress) as subscriber:
        if config.follow:
            with suppress(KeyboardInterrupt), on_signals(signal.default_int_handler, signal.SIGTERM):
                _follow(subscriber, out, config.timeout_s)
        elif report := subscriber.sync(version):
            _say_pulled(report, out)
        else:
            raise MissingError(
                f"Nothing is published in {config.uri or config.run}. Check the uri, or add follow=true."
            )


def _pull_documents(reader: HistoryReader, out: Path, version: str | None) -> None:
    history, entry = reader.history, reader.find(version) if version else reader.history.heads().current
    if entry is None or not (files := history.files(history.version(entry))):
        raise MissingError(f"pull: {history.uri} has no version with a config or a tokenizer. Check the uri.")
    with disk_errors(out), closing(FolderFiles(out.absolute())) as folder:
        out.mkdir(parents=True, exist_ok=True)
        folder.open()
        if folder.checkpoint():
            raise ConfigError(f"pull: {out} holds weights, which that config may not fit. Choose another folder.")
        folder.write_documents(files)
    say(f"{out} holds the config and tokenizer of {entry.version}")


def _destination(config: DictConfig) -> Path:
    if not config.out:
        raise ConfigError("pull: give out=DIR, the folder to keep.")
    if config.follow and config.version is not None:
        raise ConfigError("pull: follow=true goes to each new version. Give it or version=, not both.")
    if config.follow and not config.weights:
        raise ConfigError("pull: follow=true needs weights to be true.")
    if scheme_of(config.out) != "file":
        raise ConfigError(f"pull: out={config.out} must be a local folder.")
    out = Path(local_path(str(config.out)))
    for key in ("uri", "seed"):
        if config[key] and Path(local_path(str(config[key]))).resolve() == out.resolve():
            raise ConfigError(f"pull: out and {key} are the same folder, {out}. Choose another for out.")
    if config.uri and scheme_of(config.uri) == "file":
        history, place = Path(local_path(str(config.uri))).resolve(), out.resolve()
        if place.is_relative_to(history / keys.ROOT) or (place.parent == history and (place / keys.INDEX).exists()):
            raise ConfigError(f"pull: {out} is a part of the history in {history}. Choose another folder for out.")
    return out


def _follow(subscriber: Subscriber, out: Path, timeout_s: float) -> None:
    """Quiet times have no end. A store that fails, or a damaged version, has `timeout_s` to come right."""
    subscriber.wait(0)  # a wrong bucket or wrong credentials end it at once
    failing_since, failures, said = None, 0, ""
    while True:
        try:
            if subscriber.wait(1.0) and (report := subscriber.sync()):
                _say_pulled(report, out)
            failing_since, failures, said = None, 0, ""
        except (StoreError, IntegrityError, DeadlineError) as error:
            failing_since, failures = failing_since or time.monotonic(), failures + 1
            if time.monotonic() - failing_since >= timeout_s:
                raise
            if str(error) != said:
                log.warning("%s Trying again for up to %g s (timeout_s).", said := str(error), timeout_s)
            time.sleep(backoff_s(failures, 0.2, min(_LONGEST_PAUSE_S, timeout_s)))


def _say_pulled(report: InstallReport, out: Path) -> None:
    fetched = f"fetched {size(report.wire_bytes)} for {size(report.total_bytes)} of weights"
    say(f"{out} holds {report.version}: {fetched} in {report.seconds:.2f} s")
