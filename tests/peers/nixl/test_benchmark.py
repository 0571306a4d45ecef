from refit.pipeline.cli.bench.nixl import measure


def test_the_benchmark_moves_the_whole_model_three_ways_and_a_small_delta():
    rows = {row["method"]: row for row in measure(4e6, 8, steps=1, idle_s=0.1, transports=("tcp",))}
    size = rows["bare read"]["bytes"]
    assert rows["gloo broadcast"]["bytes"] == size < rows["whole"]["bytes"] < size * 1.01
    assert rows["delta"]["bytes"] < size / 20
    assert all(0 < row["wire_seconds"] <= row["seconds"] for row in rows.values())
