"""What every store must do. Subclass in a test module, and give a `store` fixture that is empty."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from refit.pipeline.errors import ConflictError, IntegrityError, MissingError

PART = 5 << 20  # stores under test split objects at this size
BAD_KEYS = ["../x", "a/../../x", "/etc/x", "a//b", "a/", "", ".", "a\\b", "a\nb", "a\0b"]


def noise(size: int, seed: int = 0) -> np.ndarray:
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8)


def read(store, key: str, offset: int, size: int) -> bytes:
    out = np.empty(size, np.uint8)
    store.read_into(key, offset, out)
    return out.tobytes()


def keys(store, prefix: str = "") -> list[str]:
    return sorted(item.key for item in store.list(prefix))


class DataContract:
    """For any store of payloads."""

    def test_parts_of_every_buffer_type_are_joined_in_order(self, store):
        store.put("v1/data", [b"ab", bytearray(b"cd"), b"", memoryview(b"ef"), np.frombuffer(b"gh", np.uint8)])
        assert store.get("v1/data", 8) == b"abcdefgh"
        assert store.size("v1/data") == 8

    def test_an_empty_object_is_not_a_missing_one(self, store):
        store.put("empty", [])
        store.put("empty", [b""])
        assert (store.get("empty", 0), store.size("empty"), read(store, "empty", 0, 0)) == (b"", 0, b"")
        with pytest.raises(IntegrityError, match="empty"):
            read(store, "empty", 0, 1)

    def test_a_missing_object_is_named(self, store):
        store.put("v1/data", [b"x"])
        for key in ("v1/absent", "v2/data", "v1/data/below"):
            with pytest.raises(MissingError, match=key):
                store.get(key, 10)
            with pytest.raises(MissingError, match=key):
                store.size(key)
            with pytest.raises(MissingError, match=key):
                read(store, key, 0, 1)

    def test_ranges_are_exact(self, store):
        store.put("data", [b"0123456789"])
        for offset, size in [(0, 10), (0, 1), (3, 4), (9, 1), (10, 0)]:
            assert read(store, "data", offset, size) == b"0123456789"[offset : offset + size]

    @pytest.mark.parametrize(("offset", "size"), [(0, 11), (9, 2), (10, 1), (50, 1)])
    def test_a_range_past_the_end_means_a_cut_off_object(self, store, offset, size):
        store.put("data", [b"0123456789"])
        with pytest.raises(IntegrityError, match="data"):
            read(store, "data", offset, size)

    def test_an_object_over_the_limit_is_refused(self, store):
        store.put("data", [b"0123456789"])
        with pytest.raises(IntegrityError, match="data"):
            store.get("data", 9)

    def test_equal_bytes_again_are_success_and_other_bytes_a_conflict(self, store):
        store.put("data", [b"first"])
        store.put("data", [b"fi", b"rst"])
        for other in (b"firsT", b"firs", b"first!", b""):
            with pytest.raises(ConflictError, match="data"):
                store.put("data", [other])
        assert store.get("data", 100) == b"first"

    def test_a_large_object_is_exact_and_immutable(self, store):
        data = noise(2 * PART + 12345)
        store.put("large", [data[:7], data[7 : PART + 1], data[PART + 1 :]])
        store.put("large", [data])
        with pytest.raises(ConflictError, match="large"):
            store.put("large", [data[:-1], ~data[-1:]])
        assert store.get("large", data.size) == data.tobytes()
        assert read(store, "large", 1001, PART + 77) == data[1001 : PART + 1078].tobytes()
        assert store.sweep(0) == 0

    def test_keys_are_taken_as_typed(self, store):
        names = ["v 1/a+b", "v=2/é,ü", "100%25/x?y#z", "[a]/~b&c"]
        for name in names:
            store.put(name, [name.encode()])
        assert [store.get(name, 100).decode() for name in names] == names

    @pytest.mark.parametrize("key", BAD_KEYS)
    def test_a_key_that_could_leave_the_store_is_refused(self, store, key):
        for call in (
            lambda: store.put(key, [b"x"]),
            lambda: store.get(key, 1),
            lambda: store.size(key),
            lambda: read(store, key, 0, 1),
            lambda: store.delete([key]),
        ):
            with pytest.raises(IntegrityError, match="not a valid object key"):
                call()

    def test_delete_removes_only_its_keys_and_takes_missing_ones(self, store):
        for key in ("a/1", "a/2", "b/1"):
            store.put(key, [b"x"])
        store.delete(iter(["a/1", "b/1", "b/absent", "c/absent"]))
        store.delete([])
        assert store.get("a/2", 1) == b"x"
        for key in ("a/1", "b/1"):
            with pytest.raises(MissingError):
                store.size(key)

    def test_threads_share_one_store(self, store):
        def round_trip(number: int) -> bool:
            data = noise(1000 + number, number)
            store.put(f"v{number % 3}/{number}", [data])
            return store.get(f"v{number % 3}/{number}", 2000) == data.tobytes()

        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(round_trip, range(24)))


class StoreContract(DataContract):
    """For a store that can hold the log."""

    def test_of_racing_writers_one_wins_and_the_rest_are_told(self, store):
        def write(number: int) -> bool:
            try:
                store.put("log/1", [bytes([number]) * 100])
            except ConflictError:
                return False
            return True

        with ThreadPoolExecutor(6) as pool:
            won = list(pool.map(write, range(6)))
        assert store.can_commit
        assert won.count(True) == 1
        assert store.get("log/1", 100) == bytes([won.index(True)]) * 100

    def test_a_listing_has_just_the_objects_below_its_folder(self, store):
        assert keys(store) == []
        names = ["a/1", "a/deep/er/2", "av1/3", "b +é%41/4", "top"]
        for name in names:
            store.put(name, [name.encode()])
        assert keys(store) == names
        assert keys(store, "a/") == names[:2]
        assert keys(store, "absent/") == keys(store, "top/") == []
        for item in store.list(""):
            assert item.size == len(item.key.encode())
            assert abs(item.modified_s - time.time()) < 300

    def test_a_deleted_key_leaves_the_listing_and_can_be_written_again(self, store):
        store.put("v1/data", [b"old"])
        store.delete(["v1/data"])
        assert keys(store) == []
        store.put("v1/data", [b"new"])
        assert store.get("v1/data", 3) == b"new"
