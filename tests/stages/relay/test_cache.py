import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refit.pipeline.errors import ConfigError, StoreError
from refit.stages.backends.relay.cache import HostCache
from tests.stages.stores.contract import noise

DATA = noise(1 << 20)
# Stops for good in a download, or with "lock" while it holds the lock of the whole cache.
HOLDER = """
import fcntl, glob, sys
import numpy as np
from refit.stages.backends.relay.cache import HostCache
def stay(*_):
    print("holding", flush=True)
    sys.stdin.read()
cache = HostCache(sys.argv[1], 1 << 30, 60)
if sys.argv[2] == "lock":
    stay(fcntl.flock(ledger := open(glob.glob(sys.argv[1] + "/*/ledger")[0]), fcntl.LOCK_EX))
cache.read_into("object", 0, np.empty(1000, np.uint8), stay)
"""


class Reader:
    def __init__(self, folder, limit=1 << 30):
        self.cache, self.downloaded = HostCache(folder, limit, 60), []

    def read(self, start, stop, name="object"):
        self.cache.read_into(name, start, out := np.empty(stop - start, np.uint8), self._download)
        assert np.array_equal(out, DATA[start:stop])

    def _download(self, offset, out):
        self.downloaded.append((offset, offset + len(out)))
        out[:] = DATA[offset : offset + len(out)]


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.name != "ledger"]


def test_of_overlapping_ranges_read_at_once_each_byte_is_downloaded_once(tmp_path):
    readers = [Reader(tmp_path) for _ in range(8)]
    spans = np.sort(np.random.default_rng(0).choice(len(DATA), (64, 2), replace=False)).tolist()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda number: readers[number % 8].read(*spans[number]), range(len(spans))))
    times = np.zeros(len(DATA), int)
    for start, stop in (span for reader in readers for span in reader.downloaded):
        times[start:stop] += 1
    assert times.max() == 1


@pytest.mark.parametrize("size", [0, 1, 65535, 65536, 65537, 131072])
def test_a_whole_object_is_kept_at_any_length(tmp_path, size):
    cache, data = HostCache(tmp_path, 1 << 30, 60), DATA[:size].tobytes()
    assert cache.get("object", size + 5, lambda: data) == cache.get("object", size, pytest.fail) == data


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:70000] + bytes([b[70000] ^ 1]) + b[70001:], lambda b: b[:-1], lambda b: b"", lambda b: b + b"x" * 8],
    ids=["flipped", "cut", "emptied", "grown"],
)
def test_a_damaged_entry_is_fetched_again(tmp_path, damage):
    reader, data = Reader(tmp_path), DATA[:100_000].tobytes()
    reader.read(0, 100_000)
    reader.cache.get("whole", len(data), lambda: data)
    for path in files(tmp_path):
        path.write_bytes(damage(path.read_bytes()))
    next(tmp_path.glob("*/ledger")).write_bytes(b"\xff")
    for _ in range(2):
        reader.read(0, 100_000)
    assert reader.downloaded == [(0, 100_000)] * 2
    assert reader.cache.get("whole", len(data), lambda: data) == data


def test_the_limit_holds_and_the_oldest_go_first(tmp_path):
    reader = Reader(tmp_path, 1 << 20)
    (tmp_path / "mine").write_text("a file of the user's")
    for number in range(30):
        reader.read(0, 100_000, f"object {number}")
        assert sum(path.stat().st_size for path in files(tmp_path)) <= 1 << 20
    reader.read(0, len(DATA), "too large to keep")
    reader.read(0, 100_000, "object 29")
    assert len(reader.downloaded) == 31 and (tmp_path / "mine").exists()
    reader.read(0, 100_000, "object 0")
    assert len(reader.downloaded) == 32


def test_a_killed_or_frozen_holder_blocks_nobody(tmp_path):
    def outlast(case):
        holds, how = case
        folder = tmp_path / f"{holds}-{how}"
        command = [sys.executable, "-c", HOLDER, folder, holds]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            try:
                assert holder.stdout.readline()
                os.kill(holder.pid, how)
                reader = Reader(folder)
                reader.read(0, 2000)
                return sum(stop - start for start, stop in reader.downloaded), len(files(folder))
            finally:
                holder.kill()

    cases = [("download", signal.SIGKILL), ("download", signal.SIGSTOP), ("lock", signal.SIGSTOP)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(outlast, cases))
    assert [downloaded for downloaded, _ in found] == [2000] * 3
    assert found[0][1] and found[1][1]  # they took the claim over, and did not just wait out their patience


def test_a_failed_download_leaves_no_claim(tmp_path):
    def fail(*_):
        raise StoreError("down")

    with pytest.raises(StoreError):
        HostCache(tmp_path, 1 << 30, 60).read_into("object", 0, np.empty(10, np.uint8), fail)
    assert files(tmp_path) == []


def test_a_folder_that_cannot_be_used_is_named_at_first_and_gone_round_later(tmp_path, caplog):
    reader = Reader(tmp_path / "cache")
    (tmp_path / "cache").rename(tmp_path / "moved")
    (tmp_path / "cache").write_text("")
    reader.read(0, 10)
    assert "without the cache" in caplog.text
    with pytest.raises(ConfigError, match=r"cache_dir=.*cache cannot be used"):
        Reader(tmp_path / "cache")
