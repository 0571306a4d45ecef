"""What fan-out costs the store. The part `fanout` is counts, so the machine does not matter; `region` is timed."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import refit
from refit.pipeline.cli import workloads
from tests.faults import Faults
from tests.round_trips import round_trips
from tests.tools.sizing import WAYS, measure

LABELS = {
    "replica_unbanded": "8 trainer ranks to 8 tensor-parallel ranks: deltas read, with `layout.bands=1`",
    "replica": "The same, with the default bands",
    "growth": "The size of a step with bands, over its size without",
    "direct": "16 generators: deltas that the store sends",
    "cache": "The same, through one `cache_dir`",
    "relay": "The same, through a relay",
    "behind_1": "Round trips in a row, one version behind",
    "behind_45": "45 versions behind",
    "behind_200": "A newcomer to 200 versions",
}


def counts(weights, sigma):
    weights = workloads.copied(weights)
    plain, banded = (
        measure(workloads.copied(weights), 8, 8, *bands, sigma=sigma)[1] for bands in (["layout.bands=1"], [])
    )
    row = {"replica_unbanded": plain["store_deltas"], "replica": banded["store_deltas"]}
    row["growth"] = banded["delta_bytes"] / plain["delta_bytes"]
    row |= {way: measure(weights, 1, 1, sigma=sigma, replicas=16, way=way, host=16)[1]["store_deltas"] for way in WAYS}
    return [row | _round_trips()]


def _round_trips():
    weights, found = {"w": torch.randn(256, 256).bfloat16()}, {}
    with (
        tempfile.TemporaryDirectory() as uri,
        Faults(uri) as faults,
        refit.publisher(f"uri={uri}", "store.fsync=false", "snapshot.mode=inline") as publisher,
        refit.subscriber({"w": torch.zeros(256, 256).bfloat16()}, f"uri={uri}", *faults.overrides) as subscriber,
    ):
        for behind in (200, 1, 45):
            for row in range(behind):
                weights["w"].view(torch.int16)[row, :8] += 1
                publisher.publish(weights)
            found[f"behind_{behind}"] = round_trips(faults, subscriber.sync)
    return found


def region():
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "tests.tools.region", "--json", path := Path(folder, "out")], check=True)
        found = json.loads(path.read_text())
    return [{"way": way, "round_trip_seconds": found["round_trip_s"], **found[way]} for way in ("direct", "relay")]
