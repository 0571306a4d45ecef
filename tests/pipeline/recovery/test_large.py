import mmap
import tracemalloc

import numpy as np
import pytest
import torch

import refit
from tests.pipeline.recovery.world import graph_named
from tests.weights import GRAPHS

BUDGET = 4 << 20


def peak_of(call):
    """The most that Python, numpy and zstd hold at once. The base and the weights themselves are torch's."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("graph", GRAPHS)
def test_a_64_mib_tensor_goes_through_a_4_mib_budget_within_three_times_the_budget(tmp_path, graph):
    overrides = (f"graph={graph}", f"memory_bytes={BUDGET}", "workers=2", "store.fsync=false", "snapshot.mode=never")

    def peaks(nbytes):
        """Of publishing and installing a whole version, a sparse step and a dense one."""
        bits, found = torch.from_numpy(np.random.default_rng(0).integers(0, 1 << 14, nbytes // 2, np.int16)), []
        weights, live = {"w": bits.view(torch.bfloat16)}, {"w": torch.zeros(len(bits), dtype=torch.bfloat16)}
        uri = f"uri={tmp_path}/{nbytes}"
        with refit.publisher(uri, *overrides) as publisher, refit.subscriber(live, uri, *overrides) as subscriber:
            for change in (lambda: None, lambda: bits[::97].add_(1), lambda: bits.add_(bits & 1)):
                change()
                found += [peak_of(lambda: publisher.publish(weights)), peak_of(subscriber.sync)]
                assert torch.equal(live["w"].view(torch.int16), bits)
        return found

    peaks(4 << 20)  # loading a kernel takes memory too
    assert max(peaks(64 << 20)) <= 3 * BUDGET


def untouched(count):
    """Zeros that take no memory until they are written."""
    memory = mmap.mmap(-1, count, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def test_positions_past_2_to_the_32_are_exact_and_have_digests_of_their_own(world):
    """With no diff there is no base, and chunks of zeros are stored as a header alone."""
    count, places = 2**32 + 4096, [5, 2**31 + 1, 2**32 - 1, 2**32, 2**32 + 5, 2**32 + 4095]
    weights, live = {"w": untouched(count)}, {"w": untouched(count)}
    weights["w"][places] = torch.tensor([1, 2, 3, 4, 9, 6], dtype=torch.uint8)
    live["w"][places] = torch.tensor([9, 2, 3, 4, 1, 6], dtype=torch.uint8)  # the same, if positions wrapped round
    settings = {"chunk_bytes": 1 << 20, "workers": 2}
    world.publisher(graph=graph_named("sparse_delta", "diff=whole"), **settings).publish(weights)
    assert world.subscriber(live, **settings).sync().changed_bytes == 2
    assert live["w"][places].tolist() == [1, 2, 3, 4, 9, 6]
