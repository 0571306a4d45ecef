"""Write a version into a folder as a Hugging Face checkpoint, and optionally keep it up to date.

    refit pull uri=s3://bucket/run1 out=model               the newest version
    refit pull uri=s3://bucket/run1 out=model version=v7    that one, older or newer
    refit pull uri=s3://bucket/run1 out=model follow=true   each new one, until interrupted
    refit pull uri=s3://bucket/run1 out=model weights=false only the config and the tokenizer

The folder is a complete checkpoint at every moment, even if the command is killed. If it already holds some version,
only the difference is fetched. Other files in it are left alone.
"""

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from omegaconf import DictConfig

from refit.pipeline.addresses import local_path
from refit.pipeline.cli.terminal import plain, progress_bars, size
from refit.pipeline.config.build import open_subscriber
from refit.pipeline.config.operations import by_metadata, open_reader
from refit.pipeline.errors import ConfigError, DeadlineError, IntegrityError, MissingError, StoreError
from refit.pipeline.history import keys
from refit.pipeline.runtime.report import InstallReport
from refit.pipeline.runtime.threads import backoff_s
from refit.pipeline.subscribing.subscriber import Subscriber
from refit.stages.engines.folder import FolderEngine, FolderFiles, disk_errors

log = logging.getLogger("refit")

_LONGEST_PAUSE_S = 5.0


def run(config: DictConfig) -> None:
    out = _destination(config)
    version = None if config.version is None else by_metadata(config, str(config.version))
    if not config.weights:
        return _pull_documents(config, out, version)
    with progress_bars() as progress, open_subscriber(FolderEngine(out), config, progress=progress) as subscriber:
        if config.follow:
            with suppress(KeyboardInterrupt), _ending_on_sigterm():
                _follow(subscriber, out, config.timeout_s)
        elif report := subscriber.sync(version):
            _say(report, out)
        else:
            raise MissingError(
                f"Nothing is published in {config.uri or config.run}. Check the uri, or add follow=true."
            )


def _pull_documents(config: DictConfig, out: Path, version: str | None) -> None:
    with open_reader(config) as reader:
        history, entry = reader.history, reader.find(version) if version else reader.history.heads().current
        if entry is None or not (files := history.files(history.version(entry))):
            raise MissingError(f"pull: {history.uri} has no version with a config or a tokenizer. Check the uri.")
    with disk_errors(out), closing(FolderFiles(out.absolute())) as folder:
        out.mkdir(parents=True, exist_ok=True)
        folder.open()
        if folder.checkpoint():
            raise ConfigError(f"pull: {out} holds weights, which that config may not fit. Choose another folder.")
        folder.write_documents(files)
    print(plain(f"{out} holds the config and tokenizer of {entry.version}"))


def _destination(config: DictConfig) -> Path:
    if not config.out:
        raise ConfigError("pull: give out=DIR, the folder to keep.")
    if config.follow and config.version is not None:
        raise ConfigError("pull: follow=true goes to each new version. Give it or version=, not both.")
    if not isinstance(config.weights, bool) or (config.follow and not config.weights):
        raise ConfigError("pull: weights is true or false, and follow=true needs it to be true.")
    if "://" in str(config.out).removeprefix("file://"):
        raise ConfigError(f"pull: out={config.out} must be a local folder.")
    out = Path(local_path(str(config.out)))
    for key in ("uri", "seed"):
        if config[key] and Path(local_path(str(config[key]))).resolve() == out.resolve():
            raise ConfigError(f"pull: out and {key} are the same folder, {out}. Choose another for out.")
    if config.uri and "://" not in str(config.uri).removeprefix("file://"):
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
                _say(report, out)
            failing_since, failures, said = None, 0, ""
        except (StoreError, IntegrityError, DeadlineError) as error:
            failing_since, failures = failing_since or time.monotonic(), failures + 1
            if time.monotonic() - failing_since >= timeout_s:
                raise
            if str(error) != said:
                log.warning("%s Trying again for up to %g s (timeout_s).", said := str(error), timeout_s)
            time.sleep(backoff_s(failures, 0.2, min(_LONGEST_PAUSE_S, timeout_s)))


def _say(report: InstallReport, out: Path) -> None:
    fetched = f"fetched {size(report.wire_bytes)} for {size(report.total_bytes)} of weights"
    print(plain(f"{out} holds {report.version}: {fetched} in {report.seconds:.2f} s"), flush=True)


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
