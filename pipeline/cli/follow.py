"""Keep a running vLLM or SGLang server on the newest version.

    refit follow uri=s3://bucket/run1 engine=vllm engine.url=http://127.0.0.1:8000
    refit follow uri=/data/run1 engine=sglang engine.mode=abort ready_address=0.0.0.0:8099

The server's own ranks read the store, so it needs rl-refit installed, and the same paths and credentials.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from refit.pipeline.config.build import open_history
from refit.pipeline.config.compose import compose, instantiate
from refit.pipeline.errors import ConfigError
from refit.pipeline.history.entry import Entry
from refit.pipeline.history.keys import version_name
from refit.stages.engines.servers.probe import readiness
from refit.stages.engines.servers.updater import Installed, ServerUpdater

_OURS = ("command", "engine", "version", "ready_address", "hydra")  # the rest is for the server's subscribers
_PATHS = ("seed", "spill_dir", "control.token_file", "control.ca_file")
_READING = ("store", "control.address", "run", "announce", "transfer", "install", "encode", "timeout_s")


def run(config: DictConfig) -> None:
    server = instantiate(config.engine)
    with ExitStack() as stack:
        session = stack.enter_context(open_history(config))
        history, uri = session.stages["transfer"].history(session.history), session.context.store.uri
        held = None if config.version is None else version_name(config.version, uri)
        newest = found = None

        def wanted() -> Entry | None:
            nonlocal newest, found
            if (latest := history.newest()) != newest:
                newest, found = latest, history.find(held, latest) if held else latest
                if held and not found and (oldest := history.outlived_by(held)):
                    raise ConfigError(f"{held} is no longer in {uri}: the oldest kept is {oldest.version}.")
            return found

        def wait(timeout_s: float) -> None:
            session.announcer.wait(newest.number if newest else -1, timeout_s)

        overrides = forwarded(HydraConfig.get().overrides.task, config, uri)
        if HydraConfig.get().searchpath:
            _check_complete(overrides, config)
        follower = ServerUpdater(server, overrides, wanted)
        if config.ready_address is not None:
            probe = stack.enter_context(readiness(config.ready_address, follower.unready))
            print(f"The readiness probe is {probe}", flush=True)

        def stop(*_: object) -> None:
            """An install under way is finished and the engine resumed, unless the user insists."""
            if follower.stop.is_set():
                raise KeyboardInterrupt
            follower.stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            stack.callback(signal.signal, number, signal.signal(number, stop))
        waiting = "" if wanted() else ", once that is published"
        print(f"Keeping {server.url} on {held or 'the newest version'} of {uri}{waiting}", flush=True)
        follower.run(_print, wait)


def forwarded(overrides: Sequence[str], config: DictConfig, uri: str) -> list[str]:
    """The overrides for the server's subscribers, which have another working directory."""
    paths = {key: os.path.expanduser(str(OmegaConf.select(config, key) or "")) for key in _PATHS}
    fixed = {key: os.path.abspath(path) for key, path in paths.items() if os.path.exists(path)}
    fixed |= {"uri": uri} if config.uri else {}
    keyed = ((override.partition("=")[0].lstrip("+"), override) for override in overrides)
    kept = [override for key, override in keyed if key not in fixed and key.partition(".")[0] not in _OURS]
    return [*kept, *(f"{key}={value}" for key, value in fixed.items())]


def _check_complete(overrides: Sequence[str], config: DictConfig) -> None:
    """The server does not have the user's YAML files, and must not quietly fall back to defaults."""
    advice = "The server's ranks cannot see your YAML files: give their settings on the command line."
    try:
        theirs = compose(overrides)
    except ConfigError as error:
        raise ConfigError(f"{advice} ({str(error).splitlines()[0]})") from None
    for key in _READING:
        if OmegaConf.select(theirs, key) != OmegaConf.select(config, key):
            raise ConfigError(f"{advice} That concerns `{key}`.")


def _print(report: Installed) -> None:
    way = f"through the mirror, because {report.mirrored}" if report.mirrored else "in place"
    print(
        f"{report.version}: {report.changed_bytes / max(report.total_bytes, 1):.2%} changed, "
        f"{report.wire_bytes / 1e6:.2f} MB read, paused {report.pause_seconds * 1e3:.0f} ms, "
        f"written in {report.write_seconds * 1e3:.0f} ms {way}",
        flush=True,
    )
