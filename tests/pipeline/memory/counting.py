"""What one step would cost on a GPU, counted at sizes for which Triton's interpreter is too slow.

`TRITON_INTERPRET=1 python -m tests.pipeline.memory.counting` prints the counts in docs/benchmarks.md.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.memory.bits import address_of, at_address
from refit.pipeline.memory.digest import FOLD, LANE_KEYS, digest_spans, mix
from refit.pipeline.memory.fused import formats as f
from refit.pipeline.memory.fused import trial
from refit.pipeline.memory.host import COMPARE, READ, WRITE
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
    if name == "patch":  # its owners come in pairs with milestones, which are not needed here
        spans = at_address(owners, 2 * programs, 4)[::2].copy()
        owners = address_of(spans)
    work = {"walk": _walk, "gather": partial(_gather, {}), "patch": partial(_patch, {})}[name]
    for span, row in zip(*table_rows(programs, table, owners), strict=True):
        work(int(span), row.tolist(), *arguments, **constants)


def _walk(span, row, flat, masks, ends, nan, sums, keys, MODE, **_):
    count, columns = row[f.COUNT], row[f.COLUMNS]
    live, beside = at_address(row[f.LIVE], count, 2), at_address(flat + row[f.FLAT] or row[f.LIVE], count, 2)
    if MODE == WRITE:
        live[:] = beside
        return
    place = [0, row[f.TOP], count // columns, row[f.LEFT], columns, 0, 0, 0, 0, row[f.LIVE], row[f.DOWN], 2]
    at_address(sums + 8 * span, 1, 8)[:] += digest_spans(np.array([place]), 2)
    if MODE == READ:
        beside[:] = live
    elif MODE == COMPARE:
        blocks = -(-count // f.BLOCK)
        counts = np.bincount(np.flatnonzero(live != beside) // f.BLOCK, minlength=blocks)
        at_address(ends + 8 * row[f.MARK], blocks, 8)[:] = 8 * counts


def _gather(last, span, row, flat, masks, ends, nan, changes, room, **_):
    """`last` has each chunk's last change so far."""
    live, beside = (at_address(address, row[f.COUNT], 2) for address in (row[f.LIVE], flat + row[f.FLAT]))
    first, start, stop = (
        int(at_address(ends + 8 * row[n] - 8, 1, 8)[0]) for n in (f.MARK, f.CHUNK_START, f.CHUNK_STOP)
    )
    if stop > room or not len(at := np.flatnonzero(live != beside)):
        return
    gaps = np.diff(row[f.POSITION] + at, prepend=last.get(start, -1)) - 1
    last[start], steps = row[f.POSITION] + at[-1], (live[at] - beside[at]).view(np.int16)
    count, there = (stop - start) // 8, (first - start) // 8 + np.arange(len(at))
    at_address(changes + start, count, 2)[there] = live[at]
    words = (steps << 1 ^ steps >> 15).astype(np.int64) & 0xFFFF | gaps << 16
    planes = at_address(changes + start + 2 * count, 6 * count, 1).reshape(6, count)
    planes[:, there] = words.view(np.uint8).reshape(-1, 8).T[:6]


def _patch(joined, span, row, sums, faults, keys, flat, mode, **_):
    """`joined` has the positions and values of each delta so far."""
    count = row[f.COUNT]
    if (key := row[f.FLAT]) not in joined:
        planes, present = np.zeros((count, 8), np.uint8), [n for n in range(6) if row[f.PRESENT] >> n & 1]
        planes.T[present] = at_address(flat + row[f.PLANES], len(present) * count, 1).reshape(-1, count)
        words = planes.view(np.uint16)[:, 2]
        values = words >> 1 ^ (-(words & 1) if row[f.OP] == refit.Op.ADD else words << 15)
        joined[key] = np.cumsum(planes.view(np.uint32)[:, 0] + 1, dtype=np.int64) - 1, values
    (positions, values), size = joined[key], row[f.HEIGHT] * row[f.COLUMNS]
    there = slice(*np.searchsorted(positions, [row[f.POSITION], row[f.POSITION] + size]))
    at, live = positions[there] - row[f.POSITION], at_address(row[f.LIVE], size, 2)
    given, old = values[there], at_address(flat + row[f.FLAT], count, 2)[there]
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
