"""The follower and a worker in one process. tests/peers/engines has them in real servers."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import refit
from refit.pipeline.config.build import open_history
from refit.pipeline.config.compose import compose
from refit.pipeline.errors import ConfigError, ConflictError, DeadlineError, InstallError, StoreError, WeightsError
from refit.pipeline.subscribing.subscriber import Subscriber
from refit.stages.engines.servers.following import ServerFollower, Wanted
from refit.stages.engines.servers.http import RefusedError, SglangServer, UnreachableError, VllmServer
from refit.stages.engines.servers.rank import ServerRank
from refit.stages.engines.servers.updater import ServerUpdater
from tests.stages.engines.toy_driver import ToyServer
from tests.stages.engines.toy_server import Host, Model, weights


@pytest.fixture
def uri(tmp_path):
    return f"uri={tmp_path / 'run'}"


@pytest.fixture
def publish(uri):
    with refit.publisher(uri) as publisher:
        yield lambda seed, **extra: publisher.publish(weights(seed) | extra)


@pytest.fixture
def server(tmp_path, request):
    server = ToyServer(tmp_path / "model", getattr(request, "param", 1))
    yield server
    server.close()


@pytest.fixture
def follower(server, uri):
    with open_history(compose([uri])) as session:
        wanted = Wanted(session.history)
        wanted.last = wanted  # no thread watches here, so each step looks for itself
        yield ServerFollower(ServerUpdater(server, [uri]), wanted)


def test_an_engine_is_ready_only_once_it_has_caught_up(server, follower, publish):
    assert follower.step() is None and follower.unready() == "Nothing has been published yet."
    publish(1), publish(2)
    assert follower.step().version == "v2"
    assert server.serves(2, "v2") and follower.unready() is None
    assert follower.step() is None and server.pauses == 1


def test_an_engine_is_not_ready_inside_the_pause_of_its_first_install(server, follower, publish):
    publish(1)
    seen = []
    server.label = lambda version: seen.append((version, follower.unready()))
    follower.step()
    assert seen[-1] == ("v1", "The engine has not caught up yet.")


def test_a_version_on_its_way_does_not_take_the_engine_out_of_rotation(follower, publish):
    publish(1), follower.step(), publish(2)
    assert follower.unready() is None


def test_a_restart_is_seen_by_the_probe_before_the_follower_looks(server, follower, publish):
    publish(1), follower.step()
    server.restart()
    assert "restarted" in follower.unready()
    follower.step()
    assert server.serves(1, "v1") and follower.unready() is None


def test_after_a_failed_install_the_old_version_serves_and_the_probe_says_why(server, follower, publish):
    publish(1), follower.step(), publish(2)
    server.host.faults = 1
    with pytest.raises(InstallError):
        follower.step()
    assert server.serves(1, "v1") and "v2 is not installed" in follower.unready()
    follower.step()
    assert server.serves(2, "v2") and follower.unready() is None


def test_an_engine_that_cannot_be_undone_stays_paused_until_an_install_succeeds(server, follower, publish):
    publish(1), follower.step(), publish(2)
    server.host.faults = 2
    with pytest.raises(InstallError):
        follower.step()
    assert server.paused and "out of service" in follower.unready()
    follower.step()
    assert server.serves(2, "v2")


@pytest.mark.parametrize("lost", [["stage"], ["pause"], ["install"], ["install", "status"]], ids=" and ".join)
def test_a_lost_answer_leaves_no_healthy_engine_paused(server, follower, publish, lost):
    publish(1)
    server.lose = list(lost)
    with pytest.raises(UnreachableError):
        follower.step()
    assert server.paused == (len(lost) == 2)
    follower.step()
    assert server.serves(1, "v1") and follower.unready() is None


def test_a_new_follower_resumes_the_engine_that_a_dead_one_left_paused(server, follower, publish):
    publish(1)
    server.lose = ["install", "status"]
    with pytest.raises(UnreachableError):
        follower.step()
    successor = ServerFollower(ServerUpdater(server, follower.updater.overrides), follower.wanted)
    successor.step()
    assert server.serves(1, "v1") and server.pauses == 1 and successor.unready() is None


def test_a_staged_update_is_installed_only_once_and_only_until_another_is_staged(server, follower, publish):
    publish(1), publish(2)
    earlier, later = follower.updater.stage("v1"), follower.updater.stage("v2")
    assert not follower.updater.check("v2").matches  # a check disturbs no update
    with pytest.raises(ConflictError, match="begun another update"):
        earlier()
    assert server.serves(0, "default") and later().version == "v2"
    with pytest.raises(ConflictError, match="already installed"):
        later()
    assert server.serves(2, "v2")


def test_a_server_that_its_operator_paused_is_updated_and_left_paused(server, follower, publish):
    publish(1), follower.step(), publish(2)
    server.paused = True
    ServerFollower(ServerUpdater(server, follower.updater.overrides), follower.wanted).step()
    assert server.paused and server.version == "v2" and server.host.holds(weights(2))
    assert follower.unready() == "The engine is paused."


@pytest.mark.parametrize("call", ["rederive", "rehearse_reload"])
def test_an_engine_whose_interface_has_changed_is_found_before_the_first_pause(server, follower, publish, call):
    publish(1)
    setattr(server.host, call, lambda new, arguments: None)
    with pytest.raises(ConfigError, match=r"cannot work with vLLM.*missing . required"):
        follower.run(print)
    assert server.pauses == 0 and server.serves(0, "default")


def test_a_failed_rehearsal_frees_the_staged_update_at_once(server, follower, publish, monkeypatch):
    def stage(subscriber, version):
        staged.append(original(subscriber, version))
        return staged[-1]

    staged, original = [], Subscriber.stage
    monkeypatch.setattr(Subscriber, "stage", stage)
    publish(1)
    server.host.rederive = lambda new, arguments: None
    with pytest.raises(ConfigError, match="cannot work with vLLM"):
        follower.step()
    with pytest.raises(ConflictError, match="discarded"):
        staged[0].install()


@pytest.mark.parametrize("route", ["label", "resume"])
def test_a_server_that_lacks_a_route_is_found_before_the_first_pause(server, follower, publish, route):
    def missing(*_):
        raise RefusedError("404: Not Found.", 404)

    publish(1)
    setattr(server, route, missing)
    with pytest.raises(ConfigError, match="has not paused it"):
        follower.step()
    assert server.pauses == 0 and server.serves(0, "default")


@pytest.mark.parametrize("server", [2], indirect=True)
def test_a_replica_that_fails_to_stage_is_named_and_none_installs(server, follower, publish, monkeypatch):
    publish(1), follower.step(), publish(2)
    monkeypatch.setattr(server.ranks[1].engine, "shards", lambda schema: [0] * 10**30)
    with pytest.raises(refit.RefitError, match="Replica 1: OverflowError"):
        follower.step()
    assert server.serves(1, "v1") and server.pauses == 1


@pytest.mark.parametrize("server", [2], indirect=True)
def test_when_one_replica_fails_to_install_the_others_go_back(server, follower, publish):
    publish(1), follower.step(), publish(2)
    server.hosts[1].faults = 1
    with pytest.raises(InstallError, match=r"Replica 1: .*out of memory"):
        follower.step()
    assert server.serves(1, "v1")
    follower.step()
    assert server.serves(2, "v2")


@pytest.mark.parametrize("server", [2], indirect=True)
def test_replicas_that_differ_with_no_version_to_go_back_to_claim_none(server, follower, publish):
    def pause():
        server.paused, server.hosts[1].faults = True, 1

    publish(1)
    server.pause = pause
    with pytest.raises(InstallError, match="Replica 1"):
        follower.step()
    assert server.version == "unproven" and not server.paused and follower.unready()


def test_a_sleeping_engine_is_left_alone_and_is_restored_before_it_is_ready(server, follower, publish, caplog):
    publish(1), follower.step()
    server.sleep()
    assert follower.step() is None and server.version == "unproven" and "asleep" in follower.unready()
    with pytest.raises(ConflictError, match="asleep"):
        follower.updater.update("v1")
    with pytest.raises(ConflictError, match="asleep"):
        follower.updater.check("v1")
    server.wake()
    assert "out of service" in follower.unready()
    follower.step()
    assert server.serves(1, "v1") and follower.unready() is None and "drifted" not in caplog.text


@pytest.mark.parametrize("cause", ["sleep", "dummy weights"])
def test_an_engine_without_its_weights_stays_paused_until_they_are_verified(server, follower, publish, cause):
    publish(1), follower.step()
    if cause == "sleep":
        server.sleep(), follower.step(), server.wake()
        assert server.paused
    else:
        server.restart(dummy=True)
    server.host.faults = 1
    with pytest.raises(refit.RefitError):
        follower.step()
    assert server.paused and "out of service" in follower.unready()
    follower.step()
    assert server.serves(1, "v1") and follower.unready() is None


def test_an_engine_whose_follower_has_left_is_not_held_after_a_sleep(server, follower, publish):
    publish(1)
    follower.run(lambda report: follower.stop())
    server.sleep()
    assert server.ask("waking").in_service


def test_an_address_at_which_several_servers_answer_is_refused_before_any_pause(server, follower, publish, tmp_path):
    publish(1), follower.step(), publish(2)
    other = ToyServer(tmp_path / "model")
    backends = itertools.cycle([other._ask, other._ask, other._ask, server._ask])
    server._ask = lambda *request: next(backends)(*request)
    with pytest.raises(ConfigError, match=r"load balancer.*dns://"):
        follower.step()
    assert server.serves(1, "v1") and (server.pauses, other.pauses) == (1, 0)


def test_a_name_that_is_used_again_gets_another_label_and_a_rollback_reaches_the_earlier_one(server, follower, uri):
    for seed in (1, 2):
        with refit.publisher(uri) as publisher:
            publisher.publish(weights(seed), version="step-1")
        follower.step()
    assert server.serves(2, "step-1@2")
    follower.updater.update("step-1@1")
    assert server.serves(1, "step-1")


def test_an_engine_put_to_sleep_in_the_pause_is_not_resumed_until_it_wakes(server, follower, publish):
    publish(1)
    pause, server.pause = server.pause, lambda: (pause(), server.sleep())
    with pytest.raises(ConflictError, match="asleep"):
        follower.step()
    assert server.paused
    server.pause = pause
    server.wake(), follower.step()
    assert server.serves(1, "v1")


def test_a_proven_version_stays_ready_through_a_store_fault_until_it_is_too_stale(follower, publish):
    def broken():
        raise StoreError("the bucket is away")

    publish(1), follower.step()
    follower.wanted.last, follower.max_stale_s = broken, 600
    with pytest.raises(StoreError):
        follower.step()
    assert follower.unready() is None
    follower.max_stale_s = follower.stale_s
    assert "the bucket is away" in follower.unready()
    follower.wanted.last = follower.wanted
    follower.step()
    assert follower.unready() is None


def test_servers_that_share_a_turn_are_paused_one_at_a_time(tmp_path, uri, publish):
    publish(1)
    servers, turn, paused = [ToyServer(tmp_path / "model") for _ in range(3)], threading.Lock(), []

    def update(server):
        def pause():
            server.paused = True
            time.sleep(0.05)  # room for another to pause too
            paused.append(sum(each.paused for each in servers))

        server.pause = pause
        ServerUpdater(server, [uri]).update("v1", turn)
        server.close()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(update, servers))
    assert paused == [1, 1, 1] and all(server.serves(1, "v1") for server in servers)


def test_following_installs_until_it_is_stopped(server, follower, publish):
    publish(1)
    versions = []

    def installed(report):
        versions.append(report.version)
        (publish(2), follower.news.set()) if len(versions) == 1 else follower.stop()

    follower.run(installed)
    assert versions == ["v1", "v2"] and server.serves(2, "v2")


def test_following_ends_when_the_model_does_not_fit(server, follower, publish):
    publish(1, stranger=torch.ones(2))
    with pytest.raises(WeightsError, match="stranger"):
        follower.run(print)
    assert server.pauses == 0


def test_a_server_that_never_answers_is_named_at_the_deadline(closed_endpoint):
    follower = ServerFollower(ServerUpdater(VllmServer(closed_endpoint, timeout_s=0.01), []), wanted=None)
    with pytest.raises(DeadlineError, match=closed_endpoint):
        follower.run(print)


@pytest.mark.parametrize(
    "override", ["install._target_=os.getcwd", "+x=1", "name=${oc.env:HOME}", "hydra.searchpath=[]"]
)
def test_a_server_refuses_overrides_that_could_run_code_or_read_its_environment(server, follower, publish, override):
    publish(1)
    follower.updater.overrides.append(override)
    with pytest.raises(ConfigError, match="only plain"):
        follower.step()


def test_ranks_install_together_when_only_one_of_them_has_no_trace(tmp_path, uri, publish):
    publish(1)
    store, hosts = torch.distributed.HashStore(), [Host(tmp_path / "model", weights(0)) for _ in range(2)]

    def rank(number):
        host, cold = hosts[number], Model(2, number)
        host.model = Model(2, number)
        host.model.load_weights(weights(0).items())
        worker = ServerRank(host, torch.device("cpu"), refit.Group(store, number, 2))
        worker.engine.mirror_whole_tensors("it is odd" if number else None)
        worker.sync([uri], None)
        worker.close()
        cold.load_weights(weights(1).items())
        return all(map(torch.equal, host.model.parameters(), cold.parameters())), worker.engine.mirrored

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(rank, range(2))) == [(True, "it is odd")] * 2


def test_a_follower_of_another_protocol_is_named(server):
    assert "protocol 99" in server.ranks[0].answer({"protocol": 99, "command": "status"})["error"]["message"]


@pytest.mark.parametrize("typed", ["http://gpu1:8000", "gpu1:8000", "http://gpu1:8000/", " http://gpu1:8000/v1/"])
def test_an_address_is_taken_as_people_paste_it(typed):
    assert VllmServer(typed).url == "http://gpu1:8000"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ({"url": "ftp://gpu1"}, "engine.url"),
        ({"url": "gpu1:port"}, "engine.url"),
        ({"url": "me:hunter2@gpu1:8000"}, "engine.url must not hold credentials"),
        ({"url": None}, "engine.url"),
        ({"mode": "keep"}, "retract, in_place, abort"),
        ({"mode": "in_place"}, "engine.flush=false"),
        ({"flush": "no"}, "true or false"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(arguments, advice):
    with pytest.raises(ConfigError, match=advice):
        SglangServer(**{"url": "gpu1:30000"} | arguments)


def test_a_server_with_a_cache_that_no_flush_empties_is_refused_before_any_pause(server, uri, publish):
    server.facts, updater = {"unflushed_cache": "a disk tier"}, ServerUpdater(server, [uri])
    publish(1)
    for call in (server.examine, updater.follow, lambda: updater.update("v1")):
        with pytest.raises(ConfigError, match=r"runs with a disk tier.*engine\.flush=false"):
            call()
    assert server.pauses == 0 and not updater.check("v1").matches
    server.flush = False
    updater.update("v1")
    assert server.serves(1, "v1")
