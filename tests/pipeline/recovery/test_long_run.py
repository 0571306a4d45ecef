import pytest
import torch

from tests.tools.long_run import measure


@pytest.mark.parametrize(("graph", "versions"), [("sparse_delta", 2048), ("xor_delta", 768)])
def test_objects_open_files_stored_bytes_and_store_calls_stay_level(graph, versions):
    weights = {"w": torch.randn(64, 128, generator=torch.Generator().manual_seed(0)).bfloat16()}
    _, early, *_, last = measure(versions, f"graph={graph}", "workers=0", weights=weights)
    assert last["open_files"] <= early["open_files"]
    assert last["python_objects"] <= early["python_objects"] + 200
    assert last["most_stored_bytes"] <= 1.1 * early["most_stored_bytes"]
    assert last["calls_a_step"] <= 1.1 * early["calls_a_step"]
    assert early["calls_a_step"] < 32  # of both sides; a reader also asks ahead, to save round trips
