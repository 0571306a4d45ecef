import numpy as np
import pytest

from refit.stages.backends.compression import compress, decompress


@pytest.mark.parametrize(
    ("shares", "most_bits"),
    [
        ([0, 0.4, 0.4, 0.1, 0.1], 1.9),  # steps up and down; it takes Huffman coding, which gives 1.8 bits
        ([0.999, 0.001], 0.1),  # their high bytes; it takes matches, as a Huffman code has at least 1 bit
    ],
)
def test_a_plane_packs_well_whether_it_is_skewed_or_nearly_empty(shares, most_bits):
    plane = np.random.default_rng(0).choice(len(shares), 300_000, p=shares).astype(np.uint8)
    packed = np.frombuffer(compress(plane, "zstd", 1, noisy=True), np.uint8)
    assert 8 * len(packed) < most_bits * len(plane)
    assert np.array_equal(decompress(packed, "zstd", len(plane)), plane)
