"""`refit check`, for a checkpoint or for running servers."""

import json
from dataclasses import asdict

from omegaconf import DictConfig

from refit.pipeline.cli.servers import names_a_server, rank_overrides, servers_in
from refit.pipeline.cli.terminal import count, plain
from refit.pipeline.config.build import open_subscriber
from refit.pipeline.config.operations import open_reader
from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.report import CheckReport
from refit.stages.backends.weights.checkpoints import open_checkpoint
from refit.stages.engines.servers.updater import ServerUpdater


def check(config: DictConfig) -> None:
    """Compare weights with a published version, bit for bit, and write nothing.

        refit check uri=s3://bucket/run1 checkpoint=out/step-10
        refit check uri=s3://bucket/run1 checkpoint=out/step-10 version=v10 json=true
        refit check uri=s3://bucket/run1 engine=vllm engine.url=http://127.0.0.1:8000

    Only the version's digests are fetched. It names each tensor that differs, with the earlier version that the tensor
    holds if there is one, and then exits 1. It also exits 1 if it could not compare most of the model.
    """
    names_server = names_a_server()
    if bool(config.checkpoint) == names_server:
        raise ConfigError(
            "check: give either checkpoint=DIR (or a file, or a hub id), or engine=vllm|sglang engine.url=URL."
        )
    with open_reader(config) as reader:
        entry = reader.find(reader.history.heads().held if config.version is None else config.version)
        version, uri = reader.name(entry), reader.session.context.store.uri
    reports = _of_servers(config, uri, version) if names_server else {"": _of_checkpoint(config, version)}
    for url, report in reports.items():
        if config.json:
            print(json.dumps(asdict(report) | ({"server": url} if url else {})))
        else:
            print("\n".join(plain(f"{url} {line}" if len(reports) > 1 else line) for line in _lines(report)))
    for url, report in reports.items():
        where = f" in {url}" if url else ""
        if report.differing:
            tensors = count(len(report.differing), "tensor")
            raise WeightsError(f"check: the weights{where} are not {version}, in {tensors}.")
        if not report.matches:
            raise WeightsError(f"check: most of the model could not be compared with {version}{where}.")


def _of_checkpoint(config: DictConfig, version: str) -> CheckReport:
    tensors, _ = open_checkpoint(str(config.checkpoint))
    with open_subscriber(tensors, config, group=ALONE) as subscriber:
        return subscriber.check(version)


def _of_servers(config: DictConfig, uri: str, version: str) -> dict[str, CheckReport]:
    overrides = rank_overrides(config, uri)
    return {server.url: ServerUpdater(server, overrides).check(version) for server in servers_in(config)}


def _lines(report: CheckReport) -> list[str]:
    holds = {name: f" (it holds {version})" for name, version in report.stale.items()}
    return [
        *(f"differs: {name}{holds.get(name, '')}" for name in report.differing),
        *(f"unchecked: {name}" for name in report.unchecked),
        f"{report.version}: {report.checked - len(report.differing):,} matching, {len(report.differing):,} differing, "
        f"{len(report.unchecked):,} unchecked.",
    ]
