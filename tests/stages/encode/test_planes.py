import numpy as np
import pytest

from refit.pipeline.memory.chunk import Delta, Op
from refit.stages.encode import PlanesEncode

COUNT, WIDTH = 300_000, 2048
random = np.random.default_rng(0)
STEPS = random.choice(np.uint16([1, 65535, 2, 65534]), COUNT, p=[0.4, 0.4, 0.1, 0.1])  # Huffman codes them in 1.8 bits
COLUMNS = np.flatnonzero(np.resize(random.random(WIDTH) < 0.05, 30 * COUNT))[:COUNT]


@pytest.mark.parametrize(
    ("values", "positions", "most_bits"),
    [
        pytest.param(STEPS, np.arange(COUNT), 1.85, id="small steps"),
        pytest.param(np.where(random.random(COUNT) < 0.001, 257, 1), np.arange(COUNT), 0.025, id="rare large steps"),
        pytest.param(np.where(random.random(COUNT) < 0.01, 2, 1), np.arange(COUNT), 0.2, id="nearly equal steps"),
        pytest.param(np.ones(COUNT), COLUMNS, 0.05, id="the same columns of every row"),
    ],
)
def test_a_change_takes_few_bits(values, positions, most_bits):
    delta = Delta(30 * COUNT, values.astype(np.uint16), positions.astype(np.uint32), Op.ADD)
    record = np.frombuffer(PlanesEncode()(delta).data, np.uint8)
    assert 8 * len(record) < most_bits * COUNT
    found = PlanesEncode().decode(record, delta.size, 2, None)
    assert np.array_equal(found.values, delta.values) and np.array_equal(found.positions, delta.positions)
