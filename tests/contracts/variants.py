"""The stages under test. To test one of your own, put it in `EXAMPLE`."""

from functools import cache
from pathlib import Path

import refit
from refit.pipeline.config.compose import compose, instantiate
from tests.example.refit_example import chunks, install

CONF = Path(refit.__file__).with_name("conf")
AUDIT = {"none", "digests"}  # the diff and the encoder of graph=audit, which carry no weights by design
EXAMPLE = {
    "capture": chunks.StateDictCapture(),
    "diff": chunks.NumpyDiff(),
    "encode": chunks.DeflateEncode(),
    "checksum": chunks.Crc32Checksum(),
    "install": install.BackupInstall(),
}


def names(slot):
    """Every file in the slot's config group, so that a new built-in stage is tested too."""
    return [*sorted({path.stem for path in (CONF / slot).glob("*.yaml")} - AUDIT), "example"]


@cache
def stage(slot, name):
    return EXAMPLE[slot] if name == "example" else instantiate(compose([f"{slot}={name}"])[slot])


@cache
def graph(*overrides):
    return refit.graph(*overrides)
