"""Does anything grow with the number of versions? A row for every 256, from a real directory.

python -m tests.tools.long_run [VERSIONS] [OVERRIDE ...]
"""

import gc
import sys
import tempfile
import threading
from pathlib import Path

import psutil

import refit
from tests.faults import Faults
from tests.weights import assert_same_bits, blank, model, step

WINDOW = 256  # long enough to hold several snapshots and clean-ups


def measure(versions, *overrides, weights=None):
    weights, process, rows = weights or model(), psutil.Process(), []
    live = blank(weights)
    with tempfile.TemporaryDirectory() as folder, Faults(folder) as faults:
        overrides = (f"uri={folder}", "retention.keep=10", "store.fsync=false", *faults.overrides, *overrides)
        with refit.publisher(*overrides) as publisher, refit.subscriber(live, *overrides) as subscriber:
            stored = 0
            for number in range(1, versions + 1):
                publisher.publish(step(weights, seed=number))
                subscriber.sync()
                stored = max(stored, _bytes_in(folder))  # at every version, since the peak lasts for only one
                if number % WINDOW == 0:
                    assert_same_bits(live, weights)
                    calls, faults.calls = len(faults.calls), []
                    gc.collect()
                    rows.append(
                        {
                            "version": number,
                            "resident_bytes": process.memory_info().rss,
                            "python_objects": len(gc.get_objects()),
                            "open_files": process.num_fds(),
                            "threads": threading.active_count(),
                            "most_stored_bytes": stored,
                            "calls_a_step": round(calls / WINDOW, 2),
                        }
                    )
                    stored = 0
    return rows


def _bytes_in(folder):
    try:
        return sum(path.stat().st_size for path in Path(folder).rglob("*.*"))
    except FileNotFoundError:  # clean-up is at work
        return 0


if __name__ == "__main__":
    for row in measure(int(sys.argv[1]) if sys.argv[1:] else 2048, *sys.argv[2:]):
        print(*(f"{key}={value:,}" for key, value in row.items()))
