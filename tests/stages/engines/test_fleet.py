"""A follower of several toy servers that come and go, as routers, Prometheus and a trainer see it."""

import json
import re
import shutil
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import refit
from refit.pipeline.config.compose import compose
from refit.stages.backends.control.server import Server as ControlPlane
from refit.stages.engines.servers import following
from refit.stages.engines.servers.fleet import ServerFleet
from refit.stages.engines.servers.http import UnreachableError
from tests.stages.engines.toy_driver import ToyServer
from tests.stages.engines.toy_server import weights

A, B = "http://a:1", "http://b:1"  # never contacted


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Rig:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.servers = folder, stack, {}
        self.shared = [f"uri={folder / 'mount' / 'run'}"]

    def add_control_plane(self):
        control = self.stack.enter_context(ControlPlane("127.0.0.1:0"))
        self.shared += ["announce=grpc", f"control.address={control.address}", "control.ttl_s=1"]

    def publisher(self):
        return self.stack.enter_context(refit.publisher(*self.shared))

    def follow(self, urls, *overrides):
        fleet = ServerFleet(compose(["command=follow", *self.shared, *overrides]), changing=True)
        self.keep(self.stack.enter_context(closing(fleet)), urls)
        return fleet

    def keep(self, fleet, urls):
        for url in urls:
            if url not in self.servers:
                self.servers[url] = ToyServer(self.folder / "model", url=url)
                self.stack.push(lambda *_, url=url: fleet.close() or self.servers[url].close())
        fleet.keep(urls, lambda url: self.servers[url], self.shared)

    def kill(self, url):
        def silence(*_):
            raise UnreachableError(f"{url} did not answer.")

        self.servers[url]._ask = silence


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "CHECK_S", 0.1)
    with ExitStack() as stack:
        yield Rig(tmp_path, stack)


def listed(fleet, query=""):
    rows = json.loads(fleet.page("/servers", query).text)["servers"]
    return {row["url"]: (row["index"], row["version"], row["state"]) for row in rows}


def metric(fleet, name, url):
    return fleet.exporter.registry.get_sample_value(f"refit_server_{name}", {"server": url})


def test_servers_join_and_leave_and_each_keeps_its_index(rig):
    rig.publisher().publish(weights(1), metadata={"reward": 0.5})
    fleet = rig.follow([], "ready_address=0")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as refused:
        opener.open(f"{fleet.pages_url}/ready", timeout=30)
    assert (refused.value.code, refused.value.read()) == (503, b"There are no servers.\n")
    rig.keep(fleet, [A]), rig.keep(fleet, [B, A])
    until(lambda: listed(fleet) == {A: (0, "v1", "ready"), B: (1, "v1", "ready")})
    rig.keep(fleet, [B])
    assert [fleet.page(path).status for path in ("/ready/0", "/ready/1", "/ready", "/live")] == [404, 200, 200, 200]
    with opener.open(f"{fleet.pages_url}/servers", timeout=30) as page:
        (row,) = json.load(page)["servers"]
    assert (row["url"], row["number"], row["metadata"]) == (B, 1, {"reward": 0.5})


def test_a_server_is_ready_for_a_version_only_while_it_holds_that_or_a_later_one(rig):
    publisher = rig.publisher()
    publisher.publish(weights(1)), publisher.publish(weights(2))
    fleet = rig.follow([A])
    until(lambda: fleet.page("/ready/0", "min_version=v2").status == 200)
    assert fleet.page("/ready/0", "min_version=v1").status == 200
    assert "v3 is not published" in fleet.page("/ready/0", "min_version=v3").text
    assert listed(fleet, "min_version=v3") == {A: (0, "v2", "unready")}
    assert fleet.page("/ready/0", "min_version=.hidden").status == 400
    refit.rollback(*rig.shared, version="v1")
    until(lambda: rig.servers[A].serves(1, "v1") and listed(fleet)[A][1] == "v1")
    assert "A rollback holds it at v1" in fleet.page("/ready", "min_version=v2").text


def test_a_version_of_a_deleted_history_does_not_count_for_its_namesake(rig):
    with refit.publisher(*rig.shared) as publisher:
        publisher.publish(weights(1))
    fleet = rig.follow([A])
    until(lambda: fleet.page("/ready", "min_version=v1").status == 200)
    with fleet._turns:  # so that the server cannot catch up yet
        shutil.rmtree(rig.folder / "mount" / "run")
        rig.publisher().publish(weights(2))
        assert fleet.page("/ready", "min_version=v1").status == 503
    until(lambda: fleet.page("/ready", "min_version=v1").status == 200)
    assert rig.servers[A].serves(2, "v1")
    with fleet._turns:  # an earlier run of the same history does count
        rig.publisher().publish(weights(3))
        assert fleet.page("/ready", "min_version=v1").status == 200


def test_a_trainer_waits_for_each_server_but_not_for_one_that_has_left_or_died_or_teaches(rig):
    rig.add_control_plane()
    publisher, dying, teacher = rig.publisher(), "http://c:1", "http://teacher:1"
    publisher.publish(weights(1))
    fleet, held = rig.follow([A, B, dying], "name=rollout"), rig.follow([teacher], "version=v1")
    names = [f"rollout/{url}" for url in (A, B, dying)]
    assert sorted(publisher.wait(quorum=3, timeout_s=60)) == names
    until(lambda: held.page("/ready").status == 200)
    publisher.publish(weights(2))
    assert sorted(publisher.wait(timeout_s=60)) == names
    assert all(rig.servers[url].serves(2, "v2") for url in (A, B, dying))

    rig.keep(fleet, [A, dying]), rig.kill(dying)
    until(lambda: listed(fleet)[dying][2] == "down")
    publisher.publish(weights(3))
    assert publisher.wait(timeout_s=60) == names[:1]
    assert rig.servers[B].serves(2, "v2") and rig.servers[teacher].serves(1, "v1")
    assert [metric(fleet, "lag_versions", url) for url in (A, dying)] == [0, 1]
    assert [metric(fleet, "ready", url) for url in (A, dying)] == [1, 0]
    assert metric(fleet, "errors_total", dying) > 0 and metric(fleet, "stale_seconds", dying) > 0


@pytest.mark.parametrize("mode", ["keep", "wait"])
def test_a_server_that_hangs_in_its_pause_forfeits_its_turn_but_not_one_that_drains(rig, monkeypatch, caplog, mode):
    monkeypatch.setattr("refit.stages.engines.servers.fleet.TURN_S", 0.01)
    publisher, hung, thawed, asked = rig.publisher(), threading.Event(), threading.Event(), []
    fleet = rig.follow([A])
    rig.stack.callback(thawed.set)
    slow = rig.servers[A]
    slow.mode, slow.pause = mode, lambda: (hung.set(), thawed.wait(120))
    slow.answered = lambda command: hung.is_set() and asked.append(command)
    publisher.publish(weights(1))
    assert hung.wait(60)
    rig.keep(fleet, [A, B])
    if mode == "wait":  # it keeps its turn for as long as it answers
        until(lambda: len(asked) > 20)
        assert rig.servers[B].pauses == 0
        rig.kill(A)
    until(lambda: rig.servers[B].serves(1, "v1"))
    assert f"{A} has been paused for over" in caplog.text and not slow.host.holds(weights(1))
    vars(slow).pop("_ask", None), thawed.set()
    until(lambda: slow.serves(1, "v1"))
    fleet.close()
    assert fleet._turns.acquire(timeout=60) and not fleet._turns.acquire(blocking=False)  # none was returned twice


def test_the_guides_alerts_name_metrics_that_a_follower_has(rig):
    rig.publisher().publish(weights(1))
    fleet = rig.follow([A])
    until(lambda: metric(fleet, "pause_seconds", A))
    page = (Path(__file__).parents[3] / "docs/guides/production.md").read_text()
    named = {name for rule in re.findall(r"expr: (.*)", page) for name in re.findall(r"refit_\w+", rule)}
    assert len(named) == 3 and named < {
        each.name for kind in fleet.exporter.registry.collect() for each in kind.samples
    }


def test_a_version_that_is_rolled_back_while_it_is_fetched_is_never_installed(rig):
    publisher = rig.publisher()
    publisher.publish(weights(1))
    fleet, rolled_back = rig.follow([A]), []
    until(lambda: fleet.page("/ready").status == 200)

    def roll_back(command):
        if command == "stage" and not rolled_back:
            rolled_back.append(refit.rollback(*rig.shared, version="v1"))

    rig.servers[A].answered = roll_back
    publisher.publish(weights(2))
    until(lambda: rolled_back and fleet.wanted.entry.version == "v1" and not fleet.members[A].stale_s)
    assert rig.servers[A].serves(1, "v1") and rig.servers[A].pauses == 1


def test_a_teacher_takes_the_first_version_and_then_every_nth(rig):
    publisher, seen = rig.publisher(), []
    fleet = rig.follow([A], "every=3")
    fleet.on_install = lambda url, report: seen.append(report.version)
    for step, expected in enumerate([1, 1, 3, 3, 3, 6, 6], 1):
        fleet.wanted.number_of(publisher.publish(weights(step)).version, time.monotonic())
        assert fleet.wanted.entry.number == expected
        until(lambda: seen[-1:] == [f"v{expected}"])  # noqa: B023
    assert seen == ["v1", "v3", "v6"] and rig.servers[A].serves(6, "v6")


def test_a_server_that_is_kept_at_a_version_stays_ready_after_clean_up_has_removed_it(rig):
    with refit.publisher(*rig.shared, "graph=full", "retention.keep=1", "workers=0") as publisher:
        publisher.publish(weights(1))
        fleet = rig.follow([A], "version=v1")
        until(lambda: fleet.page("/ready").status == 200)
        publisher.publish(weights(2)), publisher.publish(weights(3))
    assert fleet.wanted.number_of("v3", time.monotonic()) == 3 and fleet.wanted.history.find("v1") is None
    assert fleet.wanted.entry.version == "v1" and fleet.page("/ready").status == 200


def test_a_history_that_vanishes_is_an_error_until_it_is_back(rig):
    rig.publisher().publish(weights(1))
    fleet, mount = rig.follow([A], "max_stale_s=0.01"), rig.folder / "mount"
    until(lambda: fleet.page("/ready").status == 200)
    mount.rename(rig.folder / "away"), mount.mkdir()
    until(lambda: "has vanished" in fleet.page("/ready").text)
    assert metric(fleet, "errors_total", A) > 0 and fleet.page("/live").status == 200
    mount.rmdir(), (rig.folder / "away").rename(mount)
    until(lambda: fleet.page("/ready").status == 200)
    assert rig.servers[A].pauses == 1
