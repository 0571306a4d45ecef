import itertools

import numpy as np
import pytest

from refit.pipeline.memory.bits import to_torch
from refit.pipeline.memory.chunk import Op
from refit.stages.kernels.scan import differing


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("back_end", [np.asarray, to_torch])
def test_both_back_ends_find_exactly_the_elements_that_differ(width, back_end):
    random = np.random.default_rng(width)
    for size in (1, 63, 64, 65, 1000, 4096):
        for share, op in itertools.product((0, 0.01, 0.2, 1), Op):
            old = random.integers(256, size=size * width, dtype=np.uint8).view(f"u{width}")
            changed = random.random(size) < share
            new = old ^ (changed.astype(old.dtype) << random.integers(8 * width, size=size).astype(old.dtype))
            count, positions, values = differing(back_end(new), back_end(old), size // 2, op)
            at = np.flatnonzero(changed) if changed.sum() <= size // 2 else slice(None)
            assert count == changed.sum()
            assert positions is None if isinstance(at, slice) else positions.tolist() == at.tolist()
            assert values.tolist() == {Op.SET: new, Op.ADD: new - old, Op.XOR: new ^ old}[op][at].tolist()


def test_arrays_that_are_not_alike_are_refused_before_the_kernel_reads_them():
    with pytest.raises(ValueError, match="flat and alike"):
        differing(np.zeros(128, np.uint16), np.zeros(64, np.uint16), 8)
