import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed import HashStore, TCPStore

import refit


def on_ranks(size, work, timeout_s=60, store=None):
    """Each rank's result or error."""
    store = store or HashStore()
    with ThreadPoolExecutor(size) as pool:
        groups = [refit.Group(store, rank, size).channel("test", timeout_s) for rank in range(size)]
        return [future.exception() or future.result() for future in [pool.submit(work, group) for group in groups]]


def test_all_ranks_get_the_leaders_result_and_old_keys_are_cleared():
    def work(group):
        return [group.agree("sum", lambda n=n: group.rank + n, sum) for n in range(50)]

    assert on_ranks(3, work, store=(store := HashStore())) == [[3 + 3 * n for n in range(50)]] * 3
    assert store.num_keys() <= 3


@pytest.mark.parametrize("culprit", [0, 2])
def test_one_ranks_error_is_raised_on_all_and_the_group_goes_on(culprit):
    def work(group):
        def local():
            if group.rank == culprit:
                raise refit.StoreError("disk full")

        with pytest.raises(refit.StoreError, match=rf"disk full \(on rank {culprit}\)"):
            group.agree("publish", local, list)
        return group.gather("next", group.rank)

    assert on_ranks(3, work) == [[0, 1, 2]] * 3


def test_ranks_in_different_calls_are_told_so():
    found = on_ranks(2, lambda group: group.gather(("publish", "wait")[group.rank], None))
    assert [(type(error), "rank 1 is in wait" in str(error)) for error in found] == [(refit.ConfigError, True)] * 2


def test_an_error_of_the_users_stays_itself_on_its_own_rank():
    found = on_ranks(2, lambda group: group.agree("stage", lambda: 1 // (1 - group.rank), list))
    assert type(found[1]) is ZeroDivisionError
    assert isinstance(found[0], refit.RefitError) and "rank 1 raised ZeroDivisionError" in str(found[0])


@pytest.mark.parametrize(("late", "phrase"), [(2, r"rank\(s\) \[2\] of 3"), (0, "the leader")])
def test_a_late_rank_is_named_and_gets_the_same_verdict(late, phrase):
    given_up = threading.Event()

    def work(group):
        if group.rank == late:
            assert given_up.wait(60)
        with pytest.raises(refit.DeadlineError, match=phrase):
            group.gather("publish", None)
        given_up.set()
        group.timeout_s = 60
        return group.gather("next", group.rank)

    assert on_ranks(3, work, timeout_s=0.5) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_abstains_fails_the_others_without_waiting_for_them(culprit):
    def work(group):
        if group.rank == culprit:
            group.abstain(refit.WeightsError("'left' is missing"))
        else:
            with pytest.raises(refit.WeightsError, match="'left' is missing"):
                group.gather("publish", None)
        return group.gather("next", group.rank)

    assert on_ranks(3, work) == [[0, 1, 2]] * 3


def test_values_larger_than_a_tcp_store_takes_arrive():
    server = TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
    stores = [server, TCPStore("127.0.0.1", server.port, 2, False)]
    with ThreadPoolExecutor(2) as pool:
        groups = [refit.Group(store, rank, 2).channel("test", 60) for rank, store in enumerate(stores)]
        found = list(pool.map(lambda group: group.gather("large", bytes([group.rank]) * (9 << 20)), groups))
    assert found == [[b"\0" * (9 << 20), b"\1" * (9 << 20)]] * 2


@pytest.mark.parametrize("graph", ["sparse_delta", "xor_delta"])
def test_ranks_stay_in_step_after_one_fails_to_stage_and_when_they_open_again_on_the_same_store(tmp_path, graph):
    store = HashStore()

    def work(rank):
        outcomes = []
        with refit.publisher(f"uri={tmp_path}", f"graph={graph}", group=refit.Group(store, rank, 2)) as publisher:
            for step in range(3):
                name = "other" if (step, rank) == (1, 1) else "w"
                try:
                    shard = refit.Shard(name, torch.full((4, 8), step + rank / 2), (8, 8), (4 * rank, 0))
                    outcomes.append(publisher.publish([shard]).version)
                except refit.WeightsError:
                    outcomes.append(None)
        return outcomes

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [["v1", None, "v2"]] * 2
        assert list(pool.map(work, range(2))) == [["v3", None, "v4"]] * 2


def test_ranks_get_back_in_step_after_one_published_by_itself(tmp_path):
    store = HashStore()

    def publish(rank, timeout_s):
        group = refit.Group(store, rank, 2)
        with refit.publisher(f"uri={tmp_path}", f"timeout_s={timeout_s}", group=group) as publisher:
            return publisher.publish({"w": torch.ones(4)}).version

    with pytest.raises(refit.DeadlineError):
        publish(0, 0.2)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(publish, range(2), [30, 30])) == ["v1", "v1"]


def test_a_group_past_the_limit_is_refused_before_any_wait():
    with pytest.raises(refit.ConfigError, match="65,537 ranks; the limit is 65,536"):
        refit.Group(HashStore(), 0, 65_537)
