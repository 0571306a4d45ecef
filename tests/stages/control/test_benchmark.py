from refit.pipeline.cli.bench.watchers import measure


def test_the_benchmark_counts_every_live_watchers_wake_up_with_and_without_stalled_ones():
    rows = measure(watchers=20, rounds=2, stalled=3)
    assert [(row["watchers"], row["stalled"], row["wake_ups"]) for row in rows] == [(20, 0, 40), (20, 3, 40)]
    assert all(0 < row["median_seconds"] <= row["p99_seconds"] for row in rows)
