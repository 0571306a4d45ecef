"""What the proof and the undo rely on in the numba and torch back ends, tried on single writes."""

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.geometry.tensors import COLS, OFFSET, ROWS, STRIDE, Schema
from refit.pipeline.memory.chunk import Delta, Op
from refit.pipeline.memory.device import DeviceMemory
from refit.pipeline.memory.digest import digest_spans, flat_spans
from refit.pipeline.memory.host import HostMemory
from refit.pipeline.runtime.spool import Spool
from refit.pipeline.runtime.threads import ThreadPools
from tests.interrupts import first_visits, tracing

DTYPES = {"U8": torch.uint8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
SIZE = 300  # enough for each of the host's loops over a sparse write
pytestmark = pytest.mark.parametrize("back_end", [HostMemory, DeviceMemory])


class Rig:
    """One row of zeros, and writes to it of 1, 2, 3 and so on."""

    def __init__(self, back_end):
        tensor = torch.zeros(SIZE, dtype=torch.int16)
        self.memory = back_end(Schema(("w",), ("I16",), ((SIZE,),)), [refit.Shard("w", tensor)])
        self.live, self.spans = tensor.numpy(), self.memory.whole_spans()
        self.new = np.arange(1, SIZE + 1, dtype=np.uint16)

    def staged(self, count=SIZE):
        delta = Delta(SIZE, self.new[:count], np.arange(count, dtype=np.uint32))
        return self.memory.resolve(self.spans, delta, Spool(1 << 20)).write

    def sparse(self, staged=None):
        return self.memory.ready([staged or self.staged()])[0]

    def dense(self, damage=0):
        digests = digest_spans(flat_spans(self.spans, self.new, self.spans[:, STRIDE]), 2)
        return self.memory.dense(self.spans, self.new + damage, digests)


def test_a_rank_whose_share_did_not_change_has_no_writes_and_keeps_its_digests(back_end):
    writes, changes = Rig(back_end).memory.finish([], Spool(1 << 20), ThreadPools(0, 10))
    assert (writes, changes.tolist()) == ([], [0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sparse_delta_foretells_the_digests_that_its_write_gives(back_end, dtype):
    random, width = np.random.default_rng(0), DTYPES[dtype].itemsize
    for op in Op:
        live = random.integers(256, size=(4, 5000 * width), dtype=np.uint8).view(f"u{width}")
        boxes = torch.from_numpy(live.view(np.uint8)).view(DTYPES[dtype]).split(2)
        shards = [refit.Shard("w", box, (9, 9000), (3 + 2 * n, 3001)) for n, box in enumerate(boxes)]
        memory = back_end(Schema(("w",), (dtype,), ((9, 9000),)), shards)
        spans = memory.whole_spans()
        spans[1, OFFSET] = spans[0, ROWS] * spans[0, COLS]
        positions = np.flatnonzero(random.random(live.size) < 0.02).astype(np.uint32)
        values = random.integers(256, size=len(positions) * width, dtype=np.uint8).view(live.dtype)
        expected, old = live.flatten(), live.flat[positions]
        expected[positions] = {Op.SET: values, Op.ADD: old + values, Op.XOR: old ^ values}[op]
        before = memory.digest(spans)
        resolved = memory.resolve(spans, Delta(live.size, values, positions, op), Spool(1 << 20))
        resolved.write.apply()
        assert np.array_equal(live.ravel(), expected)
        assert np.array_equal(before + resolved.changes, memory.digest(spans))


@pytest.mark.parametrize("kind", [Rig.sparse, Rig.dense])
def test_an_undo_does_nothing_unless_a_write_came_before_and_the_write_can_be_tried_again(back_end, kind):
    write = kind(rig := Rig(back_end))
    for _ in range(2):
        rig.live[:] = 7
        write.undo()
        assert set(rig.live) == {7}
        rig.live[:] = 0
        write.apply()
        assert np.array_equal(rig.live, rig.new)
        write.undo()
        assert not rig.live.any()


@pytest.mark.parametrize("kind", [Rig.sparse, Rig.dense])
def test_an_undo_puts_the_old_bits_back_though_the_engine_has_changed_the_new_ones(back_end, kind):
    write = kind(rig := Rig(back_end))
    write.apply()
    rig.live += 1000
    write.undo()
    assert not rig.live.any()


def test_any_one_element_that_changed_after_staging_is_noticed_and_kept(back_end):
    for place in (0, 100, 200, SIZE - 1):
        write = (rig := Rig(back_end)).sparse()
        write.apply()
        write.undo()
        rig.live[place] = -1
        with pytest.raises(refit.ConflictError, match="changed between stage and install"):
            write.apply()
        write.undo()
        assert np.flatnonzero(rig.live).tolist() == [place] and rig.live[place] == -1


def test_any_one_element_that_does_not_read_back_is_noticed(back_end):
    """The write after it lands on the same address, as it would through two mappings of one page."""
    for count, lost in [(2, 0), *((SIZE, lost) for lost in (0, 1, *range(40, 120), SIZE - 2))]:
        staged = (rig := Rig(back_end)).staged(count)
        places = staged.addresses if back_end is HostMemory else staged.parts[0][0][0]
        places[lost + 1] = places[lost]
        if back_end is HostMemory:  # which looks at each element just before it writes it
            staged.old[lost + 1] = staged.new[lost]
        with pytest.raises(refit.InstallError, match="read back"):
            rig.sparse(staged).apply()


def test_a_dense_write_that_does_not_read_back_is_noticed_and_can_be_undone(back_end):
    write = (rig := Rig(back_end)).dense(damage=1)
    with pytest.raises(refit.InstallError, match="read back"):
        write.apply()
    write.undo()
    assert not rig.live.any()


def test_a_dense_write_that_is_interrupted_at_any_line_can_be_undone_and_tried_again(back_end):
    write = (rig := Rig(back_end)).dense()
    write.apply()
    write.undo()
    with tracing() as trace:
        write.apply()
    for at in first_visits(trace.lines, ("pipeline/memory/host", "pipeline/memory/device")):
        write.undo()
        with pytest.raises(KeyboardInterrupt), tracing(KeyboardInterrupt, at):
            write.apply()
        write.undo()
        assert not rig.live.any()
        write.apply()
        assert np.array_equal(rig.live, rig.new)
