"""What every launcher must do. A subclass names one; its tests share a fleet, because ranks are slow to start."""

import os
import signal
import sys
import threading
from concurrent.futures import wait
from dataclasses import dataclass

import psutil
import pytest

import refit
from refit.pipeline.errors import ConfigError, DeadlineError, LostError, NotReadyError, WeightsError, WorkerError
from refit.pipeline.launch.fleet import Fleet
from refit.pipeline.launch.replica import Supervision
from tests.pipeline.launch.workers import RowParallel, held_by, until, weights

FROZEN_AFTER_S = 8


@dataclass
class Run:
    publisher: object
    fleet: Fleet
    before_any_version: BaseException | None = None
    step: int = 0

    def publish(self) -> str:
        self.step += 1
        return self.publisher.publish(weights(self.step)).version

    def level(self) -> str:
        """Publish, and bring every replica there."""
        version = self.publish()
        self.fleet.refit().result()
        return version

    def versions(self, fleet: Fleet | None = None) -> list[str]:
        """What each replica serves, checked against the weights that it really holds."""
        served = (fleet or self.fleet).call("held").result().values()
        for one in served:
            size = len(one.values)
            assert one.values == [held_by(rank, size, int(one.version[1:])) for rank in range(size)]
        return [one.version for one in served]

    def two(self) -> tuple[str, str]:
        """The names of two live replicas, after adding what earlier tests took away."""
        if (missing := 2 - len(self.fleet.replicas)) > 0:
            self.fleet.add(missing).result()
        return self.fleet.replicas[0], self.fleet.replicas[1]

    def only(self, name: str) -> Fleet:
        return self.fleet.slice(replica=int(name.rpartition("-")[2]))


def gone(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class FleetContract:
    launcher: tuple[str, ...]  # overrides

    @pytest.fixture(scope="class")
    @classmethod
    def run(cls, tmp_path_factory):
        uri = f"uri={tmp_path_factory.mktemp('history')}"
        shape, supervision = {"replica": 2, "tp": 2}, Supervision(frozen_after_s=FROZEN_AFTER_S)
        with (
            refit.publisher(uri) as publisher,
            refit.fleet(RowParallel, uri, *cls.launcher, shape=shape, supervision=supervision) as fleet,
        ):
            run = Run(publisher, fleet, fleet.call("held").exception())
            run.level()
            yield run
            pids = [pid for ranks in fleet.pids.values() for pid in ranks]
        until(lambda: all(map(gone, pids)))

    def test_a_replica_with_no_version_does_not_serve(self, run):
        assert isinstance(run.before_any_version, NotReadyError)

    def test_ranks_know_their_named_place_and_share_a_process_group(self, run):
        name, _ = run.two()
        index = int(name.rpartition("-")[2])
        places = [{"replica": index, "tp": 0}, {"replica": index, "tp": 1}]
        assert run.only(name).call("where").result()[name].values == places
        assert run.only(name).slice(tp=1).call("where").result()[name].values == places[1:]
        assert [served.values for served in run.fleet.call("sum_of_ranks").result().values()] == [[3, 3], [3, 3]]

    def test_a_canary_takes_a_version_before_the_rest(self, run):
        canary, other = run.two()
        old, new = run.level(), run.publish()
        assert run.only(canary).refit().result()[canary].version == new
        assert run.versions() == [new, old]
        reports = run.fleet.refit(new).result()
        assert (reports[canary], reports[other].version) == (None, new)
        run.fleet.refit(old).result()
        assert run.versions() == [old, old]

    def test_a_bad_slice_is_refused_by_name(self, run):
        with pytest.raises(ConfigError, match=r"no dimension 'host'.*'replica'.*'tp'"):
            run.fleet.slice(host=0)
        with pytest.raises(ConfigError, match="tp=2 does not fit: 'tp' has size 2"):
            run.fleet.slice(tp=2)
        with pytest.raises(ConfigError, match="All ranks of a replica move to a version together"):
            run.fleet.slice(tp=0).refit()

    def test_a_rolling_refit_pauses_one_replica_while_the_other_serves(self, run, tmp_path):
        names = run.two()
        old, new = run.level(), run.publish()
        run.fleet.call("note_pauses_in", tmp_path).result()
        rolling = run.fleet.refit(at_once=1)
        until(lambda: any(tmp_path.iterdir()))
        [serving] = [name for name in names if not (tmp_path / name).exists()]
        with pytest.raises(DeadlineError):
            rolling.result(1)
        assert run.versions(run.only(serving)) == [old]
        (tmp_path / "go").touch()
        rolling.result()
        run.fleet.call("note_pauses_in", None).result()
        assert run.versions() == [new, new]

    def test_results_can_be_read_as_they_finish(self, run, tmp_path):
        slow, quick = run.two()
        calls = run.fleet.call(lambda engine: engine.wait_for(tmp_path / engine.place.name))
        with pytest.raises(DeadlineError, match=f"{slow}; {quick}"):
            calls.exception(0.05)
        (tmp_path / quick).touch()
        finishing = calls.as_completed(60)
        name, future = next(finishing)
        assert (name, future.result().value, calls.done(), calls[slow].done()) == (quick, quick, False, False)
        (tmp_path / slow).touch()
        assert [name for name, _ in finishing] == [slow]
        assert calls.done() and calls.exception() is None

    def test_an_exception_in_user_code_is_reported_as_such_and_the_worker_stays(self, run):
        name, _ = run.two()
        pids = run.fleet.pids
        error = run.only(name).call(lambda engine: 1 // (1 - engine.place.rank)).exception()
        assert type(error) is WorkerError and f"{name} rank 1 raised ZeroDivisionError" in str(error)
        assert isinstance(error.__cause__, ZeroDivisionError) and "in <lambda>" in error.__notes__[0]
        for misbehave in (lambda _: sys.exit(3), lambda _: threading.Lock(), "no_such_method"):
            assert type(run.only(name).call(misbehave).exception()) is WorkerError
        assert {name: served.values for name, served in run.fleet.call("pid").result().items()} == pids

    def test_our_own_errors_keep_their_class(self, run):
        def refuse(_):
            raise WeightsError("not these")

        with pytest.raises(WeightsError, match=r"generator-\d+ rank \d: not these"):
            run.fleet.call(refuse).result()

    def test_a_dead_rank_evicts_its_whole_replica_and_the_others_go_on(self, run, tmp_path):
        victim, other = run.two()
        peer, dying = run.fleet.pids[victim]
        calls = run.fleet.call("wait_for", tmp_path / "go")
        os.kill(dying, signal.SIGKILL)
        assert type(calls[victim].exception()) is LostError
        (tmp_path / "go").touch()
        assert list(calls.survivors()) == run.fleet.replicas == [other]
        assert "rank 1 died" in run.fleet.evicted[victim]
        assert [run.level()] == run.versions()
        with pytest.raises(LostError, match=victim):
            run.only(victim).refit()
        until(lambda: gone(peer))

    def test_a_newcomer_serves_nothing_until_it_holds_the_fleets_version_whatever_a_canary_holds(self, run):
        run.level()
        canary = run.fleet.replicas[0]
        others = len(run.fleet.replicas) - 1
        joining = run.fleet.add()
        while not wait(joining.values(), 0.2).done:
            version, ahead = run.level(), run.publish()
            run.only(canary).refit().result()
            assert run.versions() in ([ahead] + [version] * others, [ahead] + [version] * (others + 1))
        joining.result()
        assert run.versions() == [ahead] + [version] * (others + 1)

    def test_a_frozen_replica_is_evicted_and_a_busy_one_is_not(self, run, tmp_path):
        victim, busy = run.two()
        pids = run.fleet.pids[victim]
        waiting = run.only(busy).call("wait_for", tmp_path / "go")
        os.kill(pids[0], signal.SIGSTOP)
        version = run.publish()
        with pytest.raises(LostError, match=victim):
            run.only(victim).refit().result()
        (tmp_path / "go").touch()
        assert waiting.result()[busy].value == busy
        run.fleet.refit().result()
        assert set(run.versions()) == {version}
        until(lambda: all(map(gone, pids)))

    def test_a_removed_replica_ends_and_is_not_counted_as_evicted(self, run):
        name = run.fleet.replicas[0]
        pids = run.fleet.pids[name]
        run.fleet.remove(name)
        assert name not in run.fleet.replicas and name not in run.fleet.evicted
        with pytest.raises(LostError, match=f"{name}: it was removed"):
            run.only(name).call("held")
        until(lambda: all(map(gone, pids)))
