"""How many requests a generator makes one after another, and how many at all."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest
import torch

import refit
from refit.pipeline.history import keys
from refit.pipeline.history.history import History
from refit.pipeline.history.log import last_number
from refit.pipeline.runtime.threads import ThreadPools
from refit.stages.announce import PollAnnounce, poll
from refit.stages.backends.stores.directory import DirectoryStore
from tests.faults import Faults, FaultyStore
from tests.round_trips import round_trips


class Trainer:
    def __init__(self, uri):
        self.weights = {"w": torch.randn(256, 256, generator=torch.Generator().manual_seed(0)).bfloat16()}
        self.publisher, self.steps = refit.publisher(f"uri={uri}", "store.fsync=false", "snapshot.mode=inline"), 0

    def step(self, count=1):
        for _ in range(count):
            self.steps += 1
            self.weights["w"].view(torch.int16)[self.steps, :8] ^= 1
            self.publisher.publish(self.weights, f"step-{self.steps}")


@pytest.fixture
def trainer(tmp_path):
    with (trainer := Trainer(tmp_path)).publisher:
        yield trainer


@pytest.fixture
def faults(tmp_path):
    with Faults(tmp_path) as faults:
        yield faults


@pytest.fixture
def generator(tmp_path, faults):
    with refit.subscriber({"w": torch.zeros(256, 256).bfloat16()}, f"uri={tmp_path}", *faults.overrides) as generator:
        yield generator


def test_catching_up_takes_few_round_trips_however_far_behind(tmp_path, trainer, faults, generator):
    for behind, most in ((70, 15), (1, 4), (45, 15)):
        trainer.step(behind)
        assert round_trips(faults, generator.sync, 1 / most) <= most
        assert generator.version == f"step-{trainer.steps}"
    assert set(faults.keys("list")) == {keys.LOG, keys.FLOORS} and faults.keys("list").count(keys.LOG) == 1


def test_the_other_ranks_of_an_engine_add_no_round_trip(tmp_path, trainer, faults):
    store, held = torch.distributed.HashStore(), torch.zeros(256, 256).bfloat16()
    ranks = [
        refit.subscriber(
            [refit.Shard("w", held[:, rank * 128 :][:, :128], (256, 256), (0, rank * 128))],
            f"uri={tmp_path}",
            *faults.overrides,
            group=refit.Group(store, rank, 2),
        )
        for rank in range(2)
    ]
    with ranks[0], ranks[1], ThreadPoolExecutor(2) as pool:
        trainer.step()
        list(pool.map(refit.Subscriber.sync, ranks))
        trainer.step()
        assert round_trips(faults, lambda: list(pool.map(refit.Subscriber.sync, ranks))) == 4
    assert torch.equal(held, trainer.weights["w"])


@pytest.mark.parametrize("last", [7, 8, 9, 52, 5000, 123_456])
@pytest.mark.parametrize("lost", [(), (8, 11, 23), (4103, 4999)])
def test_the_end_of_a_log_is_found_in_a_few_rounds_past_lost_entries(last, lost):
    rounds = []

    def existing(numbers):
        rounds.append(len(numbers))
        return [number for number in numbers if number == last or (number < last and number not in lost)]

    assert last_number(7, existing) == last
    assert len(rounds) <= (5 if not lost else 8) and max(rounds) <= 64


def test_a_newcomer_lists_one_page_of_a_long_log(tmp_path, trainer):
    trainer.step()
    first = History(DirectoryStore(tmp_path), ThreadPools(0, 60)).newest()
    for number in range(2, 2501):
        (tmp_path / keys.numbered(keys.LOG, number)).write_bytes(
            msgspec.json.encode(msgspec.structs.replace(first, number=number))
        )
    listed = []

    class Counting(FaultyStore):
        def list(self, prefix):
            return (listed.append(item) or item for item in self.inner.list(prefix))

    store = Counting(tmp_path)
    assert History(store, ThreadPools(0, 60)).newest().number == 2500
    assert len(listed) == 1000 and len(store.faults.calls) < 200


def test_a_wait_for_the_next_name_reads_only_new_entries_and_an_old_name_is_searched_once(trainer, faults, generator):
    def oldest_read():
        read = {keys.number_in(keys.LOG, key) for key in faults.keys("get") if key.startswith(keys.LOG)}
        faults.calls.clear()
        return min(read)

    trainer.step(66)
    generator.sync()
    trainer.step()
    generator.sync()
    oldest_read()
    (timer := threading.Timer(0.2, trainer.step)).start()
    assert generator.sync("step-68").version == "step-68"
    timer.join()
    assert oldest_read() >= 60
    assert generator.sync("step-2").version == "step-2"


def test_a_name_from_before_a_restart_is_still_found(tmp_path, trainer):
    trainer.publisher.publish(trainer.weights, "step-500")
    trainer.step(12)
    with refit.subscriber({"w": torch.zeros(256, 256).bfloat16()}, f"uri={tmp_path}", "timeout_s=2") as generator:
        assert generator.sync("step-500").version == "step-500"


def test_an_idle_generator_lists_nothing(trainer, faults, generator):
    trainer.step()
    generator.sync()
    faults.calls.clear()
    assert not generator.wait(0.5)
    assert len(faults.keys("get")) > 4 and faults.keys("list") == [keys.FLOORS]  # at the first look


def test_polling_backs_off_and_starts_afresh_after_news(monkeypatch):
    announce, naps = PollAnnounce(), []
    with monkeypatch.context() as patch:
        patch.setattr(time, "sleep", naps.append)
        patch.setattr(time, "monotonic", lambda: sum(naps))
        while sum(naps) < 60:
            announce.wait(1, 5)
        announce.wait(2, 5)
    assert naps[0] == naps[-1] == 0.1 and naps[-2] == 1.0 and len(naps) < 80


@pytest.mark.parametrize(("seen", "stat_s", "late_s", "most_checks"), [(True, 0, 0.011, 900), (False, 0.002, 1.01, 70)])
def test_an_idle_generator_wakes_at_once_in_a_folder_and_at_its_next_look_where_files_show_late(
    tmp_path, monkeypatch, seen, stat_s, late_s, most_checks
):
    """The second case is a network filesystem that hides new files from `stat`, and is slow to answer."""
    weights, uri, clock, checks, exists = {"w": torch.zeros(8)}, f"uri={tmp_path}", [0.0], [], os.path.exists
    with refit.publisher(uri) as publisher, refit.subscriber({"w": torch.ones(8)}, uri) as subscriber:
        publisher.publish(weights)
        subscriber.sync()

        def sleep(seconds):
            if clock[0] < 8.3 <= clock[0] + seconds:
                publisher.publish(weights)
            clock[0] += seconds

        def check(path):
            checks.append(path)
            sleep(stat_s)
            return seen and exists(path)

        monkeypatch.setattr(poll, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: clock[0]))
        monkeypatch.setattr(poll, "_nap", lambda seconds, folder: sleep(seconds))  # as if another host published
        monkeypatch.setattr(poll, "os", SimpleNamespace(path=SimpleNamespace(**vars(os.path) | {"exists": check})))
        assert subscriber.wait(30) and subscriber.sync().version == "v2"
    assert 8.3 <= clock[0] <= 8.3 + late_s and len(checks) <= most_checks


@pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")
def test_a_publisher_on_the_same_host_wakes_a_generator_between_its_checks_of_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(poll, "_GLANCE_S", 3600)
    weights, settings = {"w": torch.zeros(8)}, [f"uri={tmp_path}", "announce.interval_s=3600"]
    with refit.publisher(*settings) as publisher, refit.subscriber({"w": torch.ones(8)}, *settings) as subscriber:
        publisher.publish(weights)
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(subscriber._session.announcer.wait, 1, 60)
            time.sleep(0.2)
            assert not waiting.done()
            publisher.publish(weights)
            waiting.result(30)
