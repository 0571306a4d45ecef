"""What a real optimizer step costs in each quantised format: its bytes, and the time that the trainer is blocked."""

import itertools
import tempfile
import time
from contextlib import ExitStack
from statistics import median

import torch

import refit
from refit.pipeline.cli import workloads
from refit.pipeline.runtime.threads import default_count

_SCHEMES = ("FP8_DYNAMIC", "MXFP8A16", "NVFP4A16", "MXFP4A16")
FORMATS = {
    "bf16": [],
    "Block FP8": ["capture=fp8"],
    "Block FP8, float scales": ["capture=fp8", "capture.scales=float"],
    **{scheme: ["capture=quantized", f"capture.scheme={scheme}"] for scheme in _SCHEMES},
    "W4A16": ["capture=quantized", "capture.scheme=W4A16", "capture.group_size=64"],  # 128 does not divide 576
}
_SETTLE_S = 0.1  # torch's threads spin for a while after their work, and would take the cores


def costs(model: str, steps: int) -> list[dict]:
    """The formats take turns on the same AdamW steps, through a folder. The first delta only warms up."""
    torch.set_num_threads(default_count())
    reports = {name: [] for name in FORMATS}
    with tempfile.TemporaryDirectory(prefix="refit-bench-") as folder, ExitStack() as stack:
        publishers = {
            name: stack.enter_context(refit.publisher(f"uri={folder}/{number}", "snapshot.mode=never", *settings))
            for number, (name, settings) in enumerate(FORMATS.items())
        }
        for weights in itertools.islice(workloads.optimized(model), 2 + steps):
            for name, publisher in publishers.items():
                time.sleep(_SETTLE_S)
                reports[name].append(publisher.stage(weights).publish())
    rows = [
        {"format": name, "total_bytes": found[0].total_bytes}
        | {key: median(getattr(report, key) for report in found[2:]) for key in ("wire_bytes", "stage_seconds")}
        for name, found in reports.items()
    ]
    for row in rows:
        row["against_bf16"] = row["wire_bytes"] / rows[0]["wire_bytes"]
        print(row, flush=True)
    return rows
