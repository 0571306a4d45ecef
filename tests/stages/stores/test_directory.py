import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from refit.pipeline.errors import ConfigError, ConflictError, IntegrityError, MissingError, StoreError
from refit.stages.backends.stores.directory import DirectoryStore
from tests.stages.stores.contract import StoreContract, keys

# The kernel stops this write at 1,000 bytes: with an error as on a full disk, or by killing the process.
LIMITED_PUT = """
import resource, signal, sys
from refit.stages.backends.stores.directory import DirectoryStore
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
DirectoryStore(sys.argv[1]).put("v1/data", [bytes(100_000)])
"""


@pytest.fixture
def top(tmp_path):
    return tmp_path / "runs" / "a"


@pytest.fixture
def store(top):
    return DirectoryStore(top)


def limited_put(top, handler):
    return subprocess.run(
        [sys.executable, "-c", LIMITED_PUT, top, handler], capture_output=True, text=True, timeout=120
    )


class TestDirectory(StoreContract):
    pass


def test_nothing_is_created_before_the_first_put(store, tmp_path):
    store.delete(["a/b"])
    assert (keys(store), store.sweep(0)) == ([], 0)
    with pytest.raises(MissingError):
        store.get("a/b", 1)
    assert list(tmp_path.iterdir()) == []


def test_every_spelling_of_a_folder_means_the_same_one(tmp_path, monkeypatch):
    folder = tmp_path / "a b=é,[1]#?"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    spellings = [folder, f"{folder}/", folder.name, f"~/{folder.name}", folder.as_uri(), f"file://localhost{folder}"]
    stores = [DirectoryStore(spelling) for spelling in spellings]
    monkeypatch.chdir("/")
    for number, store in enumerate(stores):
        store.put(str(number), [b"x"])
    assert sorted(os.listdir(folder)) == list("012345")


@pytest.mark.parametrize("uri", ["", "file://", "file://relative/path", "a\0b"])
def test_a_uri_that_names_no_folder_is_refused(uri):
    with pytest.raises(ConfigError):
        DirectoryStore(uri)


def test_a_file_given_as_the_folder_is_named(tmp_path):
    (tmp_path / "file").write_text("x")
    store = DirectoryStore(tmp_path / "file")
    for call in (lambda: store.put("a", [b"x"]), lambda: store.get("a", 1), lambda: keys(store)):
        with pytest.raises(StoreError, match="must be a folder"):
            call()


def test_no_symbolic_link_leads_out_of_the_folder(store, top, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("kept")
    top.mkdir(parents=True)
    (top / "folder").symlink_to(outside)
    (top / "file").symlink_to(outside / "secret")
    for call in (
        lambda: store.get("folder/secret", 10),
        lambda: store.get("file", 10),
        lambda: store.size("file"),
        lambda: store.put("folder/new", [b"x"]),
        lambda: store.put("file", [b"x"]),
        lambda: store.delete(["folder/secret"]),
        lambda: keys(store, "folder/"),
    ):
        with pytest.raises(IntegrityError, match="symbolic link"):
            call()
    assert keys(store) == []
    store.delete(["file"])
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"secret": "kept"}


def test_the_folder_itself_may_be_a_link(store, top, tmp_path):
    store.put("a", [b"x"])
    (tmp_path / "link").symlink_to(top)
    assert DirectoryStore(tmp_path / "link").get("a", 1) == b"x"


def test_a_named_pipe_does_not_hang_a_reader(store, top):
    top.mkdir(parents=True)
    os.mkfifo(top / "pipe")
    with pytest.raises(MissingError, match="not a file"):
        store.get("pipe", 10)


def test_a_folder_is_never_read_replaced_or_deleted_as_an_object(store):
    store.put("v1/data", [b"x"])
    with pytest.raises(ConflictError):
        store.put("v1", [b"y"])
    with pytest.raises(MissingError):
        store.get("v1", 10)
    store.delete(["v1"])
    assert keys(store) == ["v1/data"]


def test_delete_prunes_empty_folders_but_not_the_top(store, top):
    store.put("a/b/c/1", [b"x"])
    store.put("a/2", [b"x"])
    store.delete(["a/b/c/1"])
    assert os.listdir(top / "a") == ["2"]
    store.delete(["a/2"])
    assert os.listdir(top) == []


def test_pruning_does_not_fail_a_put_in_the_same_folder(top):
    store = DirectoryStore(top, fsync=False)

    def churn(name: str) -> None:
        for _ in range(200):
            store.put(f"a/b/{name}", [b"x"])
            store.delete([f"a/b/{name}"])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(churn, "12"))
    assert keys(store) == []


def test_a_write_that_runs_out_of_room_names_the_cause_and_leaves_nothing(top):
    result = limited_put(top, "SIG_IGN")
    assert f"StoreError: Cannot write {top}/v1/data: File too large" in result.stderr
    assert [path for path in top.rglob("*") if path.is_file()] == []


def test_a_killed_put_shows_no_object_and_is_swept_after_its_grace_period(store, top):
    assert limited_put(top, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert keys(store) == []
    store.put("v1/data", [b"whole"])
    assert [store.sweep(3600), store.sweep(0, dry_run=True), store.sweep(0), store.sweep(0)] == [0, 1, 1, 0]
    assert os.listdir(top / "v1") == ["data"]


def test_a_folder_is_local_only_if_it_is_on_a_disk_whether_or_not_it_exists():
    assert not DirectoryStore("/proc/no/such/run").is_local  # like a network filesystem, it has no block device
    for disk in psutil.disk_partitions():
        if disk.fstype in ("ext4", "xfs") and os.path.exists(disk.mountpoint):
            assert DirectoryStore(os.path.join(disk.mountpoint, "no/such/run")).is_local
