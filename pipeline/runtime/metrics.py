"""When each stage ran, on which thread, and how many bytes it gave."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


class Metrics:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self._rows: list[tuple[str, int, int, int, int]] = []
        self._epoch_ns = time.time_ns() - time.perf_counter_ns()

    def add(self, stage: str, start_ns: int, nbytes: int = 0) -> None:
        """Record a call that began at `time.perf_counter_ns()` = `start_ns` and has just ended."""
        self._rows.append((stage, threading.get_ident(), start_ns, time.perf_counter_ns(), nbytes))

    @contextmanager
    def timing(self, stage: str, nbytes: int = 0) -> Iterator[None]:
        start_ns = time.perf_counter_ns()
        try:
            yield
        finally:
            self.add(stage, start_ns, nbytes)

    def events(self) -> "pa.Table":
        """A row for each call."""
        import pyarrow as pa

        threads: dict[int, int] = {}
        return pa.table(
            {
                "stage": pa.array([row[0] for row in self._rows], pa.string()),
                "thread": pa.array([threads.setdefault(row[1], len(threads)) for row in self._rows], pa.int32()),
                "start_ns": pa.array([row[2] + self._epoch_ns for row in self._rows], pa.int64()),
                "seconds": pa.array([(row[3] - row[2]) / 1e9 for row in self._rows], pa.float64()),
                "bytes": pa.array([row[4] for row in self._rows], pa.int64()),
            }
        )

    def totals(self) -> "pa.Table":
        """A row for each stage: its calls, their seconds added over threads, and the bytes that they gave."""
        sums = [("seconds", "count"), ("seconds", "sum"), ("bytes", "sum")]
        table = self.events().group_by("stage", use_threads=False).aggregate(sums)
        table = table.select(["stage", "seconds_count", "seconds_sum", "bytes_sum"])
        return table.rename_columns(["stage", "calls", "seconds", "bytes"])
