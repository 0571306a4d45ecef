"""Compare weights with a published version, bit for bit, and write nothing.

    refit check uri=s3://bucket/run1 checkpoint=out/step-10
    refit check uri=s3://bucket/run1 checkpoint=out/step-10 version=v10 json=true

Only the version's digests are fetched. It names each tensor that differs, with the earlier version that the tensor
holds if there is one, and then exits 1.
"""

import json
from dataclasses import asdict

from omegaconf import DictConfig

from refit.pipeline.cli.histories import chosen, followed
from refit.pipeline.cli.terminal import count, plain
from refit.pipeline.config.build import open_history, open_subscriber
from refit.pipeline.errors import ConfigError, WeightsError
from refit.pipeline.runtime.group import ALONE
from refit.pipeline.runtime.report import CheckReport
from refit.stages.weights.checkpoints import open_checkpoint


def run(config: DictConfig) -> None:
    if not config.checkpoint:
        raise ConfigError("check: give checkpoint=DIR, a file of weights, or a hub id.")
    with open_history(config) as session:
        version = chosen(followed(session), config).version
    tensors, _ = open_checkpoint(str(config.checkpoint))
    with open_subscriber(tensors, config, group=ALONE) as subscriber:
        report = subscriber.check(version)
    print(json.dumps(asdict(report)) if config.json else "\n".join(map(plain, _lines(report))))
    if report.differing:
        raise WeightsError(f"check: the weights are not {version}, in {count(len(report.differing), 'tensor')}.")
    if not report.matches:
        raise WeightsError(f"check: no tensor of {version} could be checked.")


def _lines(report: CheckReport) -> list[str]:
    holds = {name: f" (it holds {version})" for name, version in report.stale.items()}
    return [
        *(f"differs: {name}{holds.get(name, '')}" for name in report.differing),
        *(f"unchecked: {name}" for name in report.unchecked),
        f"{report.version}: {report.checked - len(report.differing):,} matching, {len(report.differing):,} differing, "
        f"{len(report.unchecked):,} unchecked.",
    ]
