"""The loops over scattered elements have a start, a middle that prefetches, and an end. None may miss an element."""

import numpy as np
import pytest
import torch

import refit
from refit.pipeline.geometry.tensors import ADDRESS, COL_STEP, COLS, ROW_STEP, ROWS, STRIDE, Schema
from refit.pipeline.memory.chunk import Delta, Op
from refit.pipeline.memory.host import HostMemory
from refit.pipeline.memory.resolve import find
from refit.pipeline.runtime.jit import AHEAD
from refit.pipeline.runtime.spool import Spool

SIZE = 2 * int(AHEAD)
OLD, STEPS = np.arange(SIZE, dtype=np.uint16), np.arange(1000, 1000 + SIZE, dtype=np.uint16)


def staged(count):
    """Live bits, and a write that adds to the first `count` of them."""
    live = OLD.copy()
    memory = HostMemory(Schema(("w",), ("I16",), ((SIZE,),)), [refit.Shard("w", torch.from_numpy(live.view("i2")))])
    delta = Delta(SIZE, STEPS[:count], np.arange(count, dtype=np.uint32), Op.ADD)
    return live, memory.resolve(memory.whole_spans(), delta, Spool(1 << 20)).write


def test_a_delta_of_any_length_is_applied_written_and_undone_in_full():
    for count in range(1, SIZE + 1):
        expected, base = OLD + STEPS * (count > OLD), OLD.copy()
        Delta(SIZE, STEPS[:count], np.arange(count, dtype=np.uint32), Op.ADD).apply(base)
        live, write = staged(count)
        write.apply()
        assert np.array_equal(base, expected) and np.array_equal(live, expected)
        write.undo()
        assert np.array_equal(live, OLD)


def test_every_element_of_a_long_write_is_compared_before_it_and_read_back_after_it():
    for place in range(SIZE):
        live, write = staged(SIZE)
        live[place] ^= 0x8000
        with pytest.raises(refit.ConflictError, match="changed between stage and install"):
            write.apply()
    for place in range(SIZE - 1):
        _, write = staged(SIZE)
        write.addresses[place + 1], write.old[place + 1] = write.addresses[place], write.new[place]
        with pytest.raises(refit.InstallError, match="read back"):
            write.apply()


def test_a_delta_with_a_position_outside_its_chunk_writes_nothing():
    base = OLD.copy()
    with pytest.raises(IndexError, match="outside its chunk"):
        Delta(SIZE, STEPS, np.arange(1, SIZE + 1, dtype=np.uint32), Op.ADD).apply(base)
    assert np.array_equal(base, OLD)


@pytest.mark.parametrize("cols", [3, 49, 576, 65537, 2**31 - 1])
def test_rows_are_told_apart_exactly_up_to_the_largest_position(cols):
    rows = 2**32 // cols
    starts = np.unique(np.linspace(1, rows - 1, 500).astype(np.int64)) * cols
    positions = np.sort(np.concatenate([starts - 1, starts]))
    spans = np.zeros((1, COL_STEP + 1), np.int64)
    spans[0, [ROWS, COLS, STRIDE, ADDRESS, ROW_STEP, COL_STEP]] = rows, cols, cols, 0, 2 * cols + 10, 2
    values = np.zeros(len(positions), np.uint16)
    addresses, *_ = find(spans, positions.astype(np.uint32), values)
    assert np.array_equal(addresses, 2 * positions + 10 * (positions // cols))
