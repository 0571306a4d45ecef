"""What reaches the store when generators read through a cache or a relay."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults import Faults


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("through", ["relay", "two relays and a cache"])
def test_sixteen_generators_draw_one_delta_from_the_store(run, through):
    overrides = [f"cache_dir={run.folder / 'cache'}"] if "cache" in through else []
    if "relay" in through:
        upstream = run.relay(interval_s=1).address if "two" in through else None
        overrides.append(f"relay.address={run.relay(upstream, interval_s=1).address}")
    generators = [run.generator(*overrides) for _ in range(16)]
    with ThreadPoolExecutor(16) as pool:
        for _ in range(2):
            run.faults.calls.clear()
            report = run.step()
            list(pool.map(lambda generator: generator.sync(), generators))
            assert all(generator.is_exact() for generator in generators)
            assert run.record_bytes() <= report.wire_bytes
    assert 0.9 * report.wire_bytes < run.faults.bytes_read <= 1.25 * report.wire_bytes


def test_a_relay_fetches_a_version_before_anyone_asks(run):
    run.step()
    run.relay()
    until(run.record_bytes)
    run.faults.calls.clear()
    report = run.step()
    until(lambda: run.record_bytes() > 0.95 * report.wire_bytes)


def test_a_relay_tells_waiting_generators_what_is_new(run):
    run.step()
    at_relay = Faults()
    generator = run.generator(f"relay.address={run.relay(faults=at_relay).address}", "announce.interval_s=60")
    generator.sync()
    assert not generator.wait(0.3)
    with ThreadPoolExecutor(1) as pool:
        woken = pool.submit(generator.wait, 50)
        time.sleep(0.1)
        run.step()
        assert woken.result()
    assert generator.sync().version == "v2" and generator.is_exact()
    assert run.faults.calls == [] and at_relay.keys("read_into")


@pytest.mark.parametrize("through", ["cache", "relay"])
def test_a_history_begun_again_is_not_mistaken_for_the_old_one(run, through):
    generator = run.generator(
        f"cache_dir={run.folder / 'cache'}" if through == "cache" else f"relay.address={run.relay().address}"
    )
    for _ in range(2):
        run.step(), run.step()
        assert generator.sync().version == "v2" and generator.is_exact()
        shutil.rmtree(run.uri)
        run.publisher = run.new_publisher()


def test_generators_behind_a_relay_survive_clean_up(run):
    run.publisher = run.new_publisher("retention.keep=1", "snapshot.every=2", "snapshot.mode=inline")
    generator = run.generator(f"relay.address={run.relay().address}")
    for steps in (1, 6):
        for _ in range(steps):
            run.step()
        generator.sync()
        assert generator.is_exact()
    assert not (run.folder / "store/_refit/log/000000000001.json").exists()


def test_the_publishers_own_spot_checks_add_little_to_what_the_store_sends(run):
    with run.new_publisher(*run.faults.overrides, "snapshot.repair=true", "chunk_bytes=65536") as run.publisher:
        sizes = [run.step().wire_bytes for _ in range(4)]
    assert 0 < run.record_bytes() < 0.2 * sum(sizes)
