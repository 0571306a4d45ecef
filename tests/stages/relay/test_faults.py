"""A relay that is dead, slow or wrong costs time, and never gives wrong weights."""

import threading
from contextlib import closing

import numpy as np
import pytest

from refit.pipeline.cli.main import main
from refit.pipeline.errors import ConfigError, ConflictError
from refit.stages.backends.relay.client import RelayClient
from tests.faults import Faults


def lying(about):
    """Flips a bit of each answer about keys that contain `about`, after the relay's own cache has checked it."""

    def lies(key):
        return about in key and threading.current_thread().name.startswith("refit-relay")  # not to its own watcher

    def wrap(store):
        get, read_into = store.get, store.read_into

        def wrong_get(key, limit):
            data = get(key, limit)
            return bytes([data[0] ^ lies(key)]) + data[1:]

        def wrong_read(key, offset, out):
            read_into(key, offset, out)
            out[len(out) // 2] ^= lies(key)

        store.get, store.read_into = wrong_get, wrong_read
        return store

    return wrap


@pytest.mark.parametrize(
    ("about", "checksum"), [(".bin", "xxh3"), (".bin", "digest"), ("manifest", "xxh3"), ("/log/", "xxh3")]
)
def test_wrong_bytes_from_a_relay_are_read_again_and_do_not_stay_in_the_cache(run, about, checksum, caplog):
    run.publisher, cache = run.new_publisher(f"checksum={checksum}"), f"cache_dir={run.folder / 'cache'}"
    generator = run.generator(f"relay.address={run.relay(wrap=lying(about)).address}", cache)
    for _ in range(2):
        run.step()
        generator.sync()
        assert generator.is_exact()
    assert "failed a check" in caplog.text
    caplog.clear()
    (neighbour := run.generator(cache)).sync()
    assert neighbour.is_exact() and not caplog.text


def test_a_relay_whose_download_hangs_is_gone_round(run, caplog):
    run.step()
    at_relay, release = Faults(), threading.Event()
    at_relay.on("read_into", "*", lambda call: release.wait(60), times=None)
    generator = run.generator(f"relay.address={run.relay(faults=at_relay).address}", "timeout_s=6")
    try:
        generator.sync()
    finally:
        release.set()
    assert generator.is_exact() and "did not fetch" in caplog.text


@pytest.mark.parametrize(("fault", "words"), [("dead", "unavailable"), ("token", "needs a token")])
def test_a_relay_that_cannot_be_used_is_named_and_gone_round(run, closed_endpoint, caplog, fault, words):
    run.step()
    address = closed_endpoint if fault == "dead" else run.relay(token="secret").address
    (generator := run.generator(f"relay.address={address}")).sync()
    assert generator.is_exact() and words in caplog.text and caplog.text.count("without its relay") == 1


def test_a_relay_serves_only_its_own_history(run):
    run.step()
    (run.folder / "store/notes.txt").write_text("private")
    address, entry = run.relay(token="secret").address, "_refit/log/000000000001.json"
    with closing(RelayClient(address, run.uri, 30, 30, token="secret")) as client:
        assert client.get(entry, 10_000) == (run.folder / "store" / entry).read_bytes()
        for key in ("notes.txt", "../store/notes.txt", "_refit/../notes.txt", f"{run.uri}/notes.txt"):
            for call in (client.get, lambda key, size: client.read_into(key, 0, np.empty(size, np.uint8))):
                with pytest.raises(ConfigError, match=r"not an object of this history|not a valid object key"):
                    call(key, 1)
        with pytest.raises(ConfigError):
            client.list("")
    with closing(RelayClient(address, run.uri + "2", 30, 30, token="secret")) as client:
        for call in (lambda: client.get(entry, 10_000), lambda: client.news("", 0)):
            with pytest.raises(ConflictError, match=f"serves {run.uri}, not"):
                call()


def test_a_relay_does_not_listen_beyond_loopback_without_a_token(tmp_path, capsys):
    assert main(["relay", f"uri={tmp_path}", "relay.address=0.0.0.0:0"])
    assert "could read the weights" in capsys.readouterr().err


def test_verify_looks_at_the_store_and_not_at_a_cache(run):
    run.step()
    cache = f"cache_dir={run.folder / 'cache'}"
    run.generator(cache).sync()
    next((run.folder / "store").rglob("*.bin")).unlink()
    assert main(["verify", f"uri={run.uri}", cache])
