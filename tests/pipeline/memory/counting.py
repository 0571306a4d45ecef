"""What one step would cost on a GPU, counted at sizes for which Triton's interpreter is too slow.

`TRITON_INTERPRET=1 python -m tests.pipeline.memory.counting` prints the counts in docs/benchmarks.md.
"""

import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.memory.bits import at_address
from refit.pipeline.memory.digest import FOLD, LANE_KEYS, digest_spans, mix
from refit.pipeline.memory.fused import formats as f
from refit.pipeline.memory.fused import trial
from refit.pipeline.memory.fused.table import RECORDS
from tests.pipeline.memory.simulated import SimulatedDevice, table_rows
from tests.weights import assert_same_bits, cloned

_LAYER = {"q": (576, 576), "k": (192, 576), "v": (192, 576), "o": (576, 576), "in": (576,), "post": (576,)}
_LAYER |= {"gate": (1536, 576), "up": (1536, 576), "down": (576, 1536)}
LAYOUTS = {  # both are 269 MB in bf16
    "SmolLM2-135M": {f"layers.{n}.{name}": shape for n in range(30) for name, shape in _LAYER.items()}
    | {"embed": (49152, 576), "norm": (576,)},
    "20,000 tensors": {f"t{n}": (105, 64) for n in range(20_000)},
}


class Totals(NamedTuple):
    """Of both sides together."""

    calls: int  # launches and torch calls
    waits: int
    peak_bytes: int  # of the side that takes more
    crossed: float  # bytes in both directions, in copies of the model


def full_size_costs(shapes, base, folder):
    weights = {name: torch.full(shape, n % 7, dtype=torch.bfloat16) for n, (name, shape) in enumerate(shapes.items())}
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(trial, "trusted", lambda *_: True)
        sides = step_costs(SimulatedDevice(patches, in_numpy), weights, folder, publishing=[f"diff.base={base}"])
    return Totals(
        sum(side.launches + side.torch_calls for side in sides),
        sum(side.waits for side in sides),
        max(side.peak_bytes for side in sides),
        sum(side.sent_bytes + side.fetched_bytes for side in sides) / sum(own.nbytes for own in weights.values()),
    )


def step_costs(device, weights, folder, *overrides, publishing=()):
    """The costs of publishing 1% changed, and of installing it, once both sides are warm."""
    target, shared = cloned(weights), (f"uri={folder}", "workers=0", "snapshot.mode=never", *overrides)
    with (
        refit.publisher(*shared, "diff.backend=triton", *publishing) as sender,
        refit.subscriber(target, *shared, "install.backend=triton") as receiver,
    ):
        sender.publish(weights)
        receiver.sync()
        for number, tensor in enumerate(weights.values()):
            tensor.view(torch.int16).view(-1)[number % 100 :: 100] += 1
        with device.counting() as trainer:
            sender.publish(weights)
        with device.counting() as generator:
            receiver.sync()
    assert_same_bits(target, weights)
    return trainer, generator


def in_numpy(name, programs, table, owners, *arguments, **constants):
    """Does a launch's work a span at a time, for contiguous 16-bit elements. It reports no faults."""
    for span, row in zip(*table_rows(programs, table, owners), strict=True):
        {"walk": _walk, "gather": _gather, "patch": _patch}[name](int(span), row.tolist(), *arguments, **constants)


def _walk(span, row, flat, masks, ends, nan, sums, keys, MODE, **_):
    count, columns = row[f.COUNT], row[f.COLUMNS]
    live, beside = at_address(row[f.LIVE], count, 2), at_address(flat + row[f.FLAT] or row[f.LIVE], count, 2)
    if MODE == f.WRITE:
        live[:] = beside
        return
    place = [0, row[f.TOP], count // columns, row[f.LEFT], columns, 0, 0, 0, 0, row[f.LIVE], row[f.DOWN], 2]
    at_address(sums + 8 * span, 1, 8)[:] += digest_spans(np.array([place]), 2)
    if MODE == f.READ:
        beside[:] = live
    elif MODE == f.COMPARE:
        blocks = -(-count // f.BLOCK)
        counts = np.bincount(np.flatnonzero(live != beside) // f.BLOCK, minlength=blocks)
        at_address(ends + 8 * row[f.MARK], blocks, 8)[:] = 2 * counts


def _gather(span, row, flat, masks, ends, nan, records, room, **_):
    live, beside = (at_address(address, row[f.COUNT], 2) for address in (row[f.LIVE], flat + row[f.FLAT]))
    at, start = np.flatnonzero(live != beside), int(at_address(ends + 8 * row[f.MARK] - 8, 1, 8)[0])
    assert start + 2 * len(at) <= room
    found = at_address(records + 4 * start, len(at), 8).view(RECORDS[2])
    found["position"], found["old"], found["new"] = row[f.POSITION] + at, beside[at], live[at]


def _patch(span, row, sums, faults, keys, flat, to_old, mode, **_):
    at = at_address(flat + row[f.INDICES], row[f.COUNT], 4).astype(np.int64)
    live = at_address(row[f.LIVE], int(at[-1]) + 1, 2)
    given, old = (at_address(flat + row[f.FLAT] + shift, len(at), 2) for shift in (0, to_old))
    if mode == f.RESOLVE:
        old[:] = live[at]
    new = given + old * (row[f.OP] == refit.Op.ADD)
    if mode == f.RESOLVE:
        rows, lanes = (own.astype(np.uint64) for own in np.divmod(at, row[f.COLUMNS]))
        rows, lanes = rows + np.uint64(row[f.TOP]), lanes + np.uint64(row[f.LEFT])
        terms = (new.astype(np.uint64) - old) * LANE_KEYS[lanes % FOLD] * (mix(mix(rows) + lanes // FOLD) | 1)
        at_address(sums + 8 * span, 1, 8)[:] += terms.sum(keepdims=True)
    elif mode != f.VERIFY:
        live[at] = new if mode == f.EXCHANGE else old


if __name__ == "__main__":
    print("| Layout | `diff.base` | Launches and torch calls | Waits | Device memory | Bytes crossing, in copies |")
    print("|---|---|---|---|---|---|")
    for layout, shapes in LAYOUTS.items():
        for base in ("host", "device"):
            with tempfile.TemporaryDirectory() as folder:
                calls, waits, peak_bytes, crossed = full_size_costs(shapes, base, Path(folder))
            print(f"| {layout} | {base} | {calls} | {waits} | {peak_bytes >> 20} MiB | {crossed:.2f} |", flush=True)
