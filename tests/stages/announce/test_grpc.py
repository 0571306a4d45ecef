import json
import multiprocessing
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import refit
from refit.pipeline.cli.main import main
from refit.pipeline.config.build import open_history
from refit.pipeline.config.compose import compose
from refit.pipeline.errors import ConfigError, DeadlineError, MissingError
from refit.stages.backends.control import Control
from refit.stages.backends.control.server import Server
from tests.faults import Faults
from tests.stages.control.process import ServerProcess
from tests.stages.control.support import entry, eventually
from tests.stages.foreign.writers import bits, model, steps

VERSIONS = steps(6)


@pytest.fixture(scope="module")
def server():
    with Server() as started:
        yield started


@pytest.fixture
def settings(server, tmp_path):
    return using(server.address, tmp_path)


@pytest.fixture
def control(server):
    with Control(server.address) as client:
        yield client


def using(address: str, folder: Path) -> list[str]:
    return [f"uri={folder / 'history'}", "announce=grpc", f"control.address={address}", f"run={folder}"]


def status(settings, capsys) -> dict:
    capsys.readouterr()
    assert main(["status", *settings, "json=true"]) == 0
    return json.loads(capsys.readouterr().out)


def test_an_announcement_ends_a_wait_that_polling_would_not(settings):
    hour = ["announce.interval_s=3600", "announce.connected_interval_s=3600"]
    config = compose([*settings, *hour])
    with (
        ThreadPoolExecutor() as pool,
        open_history(config) as session,
        refit.publisher(*settings) as publisher,
    ):
        waiting = pool.submit(session.announcer.wait, 1, 3600)
        publisher.publish(VERSIONS[1])
        with pytest.raises(TimeoutError):
            waiting.result(0.2)
        publisher.publish(VERSIONS[2])
        waiting.result(60)


def test_of_three_generators_a_killed_and_a_frozen_one_are_named_while_the_third_advances(settings, control, tmp_path):
    target, command = model(), [sys.executable, "-m", "tests.stages.announce.generator", *settings, "control.ttl_s=1"]
    with ExitStack() as stack:
        others = {}
        for name in ("killed", "frozen"):
            others[name] = stack.enter_context(
                subprocess.Popen([*command, f"name={name}"], cwd=Path(__file__).parents[3])
            )
            stack.callback(others[name].kill)
        publisher = stack.enter_context(refit.publisher(*settings))
        healthy = stack.enter_context(refit.subscriber(target, *settings, "name=healthy"))
        publisher.publish(VERSIONS[1])
        healthy.sync()
        assert publisher.wait("v1", quorum=3) == ["frozen", "healthy", "killed"]
        others["killed"].kill()
        others["frozen"].send_signal(signal.SIGSTOP)
        publisher.publish(VERSIONS[3])
        assert (healthy.sync().version, bits(target)) == ("v2", bits(VERSIONS[3]))
        assert publisher.wait(quorum=1) == ["healthy"]
        eventually(
            lambda: [each.state for each in control.status(str(tmp_path)).generators] == ["stale", "ready", "stale"]
        )
        with pytest.raises(
            DeadlineError, match=r"frozen \(at v1, not answering\); killed \(at v1, not answering\)"
        ) as late:
            publisher.wait(quorum=3, timeout_s=0.2)
        assert "healthy" not in str(late.value)
        assert publisher.wait(timeout_s=0) == ["healthy"]  # the dead do not hold up the trainer
        others["frozen"].send_signal(signal.SIGCONT)
        assert publisher.wait(quorum=2) == ["frozen", "healthy"]


def test_a_process_that_exits_without_closing_is_not_waited_for(settings, control, tmp_path):
    code = (
        "import sys; from refit.stages.backends.control import Control\n"
        "from refit.pipeline.stage import GeneratorState\n"
        "Control(sys.argv[1], ttl_s=600).worker(sys.argv[2], 'gone', 'generator')"
        ".acknowledge(GeneratorState('gone', None, None))"
    )
    subprocess.run([sys.executable, "-c", code, str(control.address), tmp_path], check=True, timeout=120)
    assert [(each.name, each.state) for each in control.status(str(tmp_path)).generators] == [("gone", "closed")]


def test_a_generators_name_cannot_act_on_the_trainers_terminal(settings):
    with refit.publisher(*settings) as publisher, refit.subscriber(model(), *settings, "name=\x1b[31mred"):
        publisher.publish(VERSIONS[1])
        with pytest.raises(DeadlineError, match=r"but not \\x1b\[31mred"):
            publisher.wait(timeout_s=0)


def test_a_forked_child_is_refused_by_name_and_leaves_the_parent_working(settings):
    with refit.publisher(*settings) as publisher, refit.subscriber(model(), *settings, "name=g") as subscriber:
        publisher.publish(VERSIONS[1])
        follower = subscriber.follow()

        def child():
            for call in (subscriber.sync, follower.install, publisher.wait, lambda: publisher.publish(VERSIONS[2])):
                with pytest.raises(refit.ConfigError, match="fork"):
                    call()
            for opened in (follower, subscriber, publisher):
                opened.close()

        forked = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        forked.start()
        forked.join(60)
        assert forked.exitcode == 0
        follower.close()
        subscriber.sync(publisher.publish(VERSIONS[2]).version)
        assert publisher.wait() == ["g"]


def test_a_generator_that_closes_is_no_part_of_a_quorum_and_is_not_waited_for(settings, control, tmp_path):
    with refit.publisher(*settings) as publisher, refit.subscriber(model(), *settings, "name=stays") as stays:
        publisher.publish(VERSIONS[1])
        with refit.subscriber(model(), *settings, "name=leaves") as leaves:
            leaves.sync()
        stays.sync()
        with pytest.raises(refit.DeadlineError, match=r"leaves \(at v1, not answering"):
            publisher.wait(quorum=2, timeout_s=0.1)
        publisher.publish(VERSIONS[3])
        stays.sync()
        assert publisher.wait() == ["stays"]


def test_announcements_that_are_late_repeated_or_false_never_move_a_generator_back(settings, control, tmp_path):
    target = model()
    with refit.publisher(*settings) as publisher, refit.subscriber(target, *settings) as subscriber:
        for weights in VERSIONS[1:4]:
            publisher.publish(weights)
        subscriber.sync()
        for number in (3, 1, 2, 2, 99):  # the later time makes the server pass each of them on
            control.announce(str(tmp_path), entry(number, f"stray {number}", time_s=1e10 + number))
            assert not subscriber.wait(0.05)
            assert (subscriber.sync(), subscriber.version) == (None, "v3")
        publisher.publish(VERSIONS[4])
        assert subscriber.wait()
        assert (subscriber.sync().version, bits(target)) == ("v4", bits(VERSIONS[4]))


@pytest.mark.parametrize("graph", ["sparse_delta", "xor_delta", "full"])
def test_with_no_control_plane_at_its_address_refits_go_on(closed_endpoint, tmp_path, graph, caplog):
    settings, target = using(closed_endpoint, tmp_path), model()
    with (
        refit.publisher(*settings, f"graph={graph}", "retention.keep=1") as publisher,
        refit.subscriber(target, *settings, "name=g") as subscriber,
    ):
        for weights in VERSIONS[1:5]:
            subscriber.sync(publisher.publish(weights).version)
            assert bits(target) == bits(weights)
        with pytest.raises(DeadlineError, match="is unavailable"):
            publisher.wait(timeout_s=0.05)
        subscriber.sync("v1")  # clean-up could not see the leases, so it waited
    assert (caplog.text.count("Cannot announce"), caplog.text.count("g cannot report")) == (1, 1)


def test_refits_go_on_through_a_frozen_then_killed_control_plane_which_catches_up(tmp_path, capsys):
    target = model()
    with ServerProcess(tmp_path) as server:
        settings = using(server.address, tmp_path)
        with refit.publisher(*settings) as publisher, refit.subscriber(target, *settings, "name=g") as subscriber:
            for trouble, weights in zip((server.thaw, server.freeze, server.kill), VERSIONS[3:], strict=False):
                trouble()
                subscriber.sync(publisher.publish(weights).version)
                assert bits(target) == bits(weights)
            server.start()
            assert publisher.wait("v3") == ["g"]
            eventually(lambda: status(settings[1:], capsys)["newest"] == "v3")


def test_clean_up_spares_a_version_that_is_being_read(settings, tmp_path):
    target, reading, go_on = model(), threading.Event(), threading.Event()
    with (
        ThreadPoolExecutor() as pool,
        Faults(str(tmp_path / "history")) as faults,
        refit.subscriber(target, *settings, *faults.overrides) as slow,
    ):
        faults.on("read_into", "v1/*", lambda *_: (reading.set(), go_on.wait(120)))
        with refit.publisher(*settings, "graph=full", "retention.keep=1") as publisher:
            publisher.publish(VERSIONS[1])
            synced = pool.submit(slow.sync, "v1")
            assert reading.wait(120)
            for weights in VERSIONS[2:5]:
                publisher.publish(weights)
        go_on.set()
        assert (synced.result().version, bits(target)) == ("v1", bits(VERSIONS[1]))
        with refit.publisher(*settings, "graph=full", "retention.keep=1") as publisher:
            publisher.publish(VERSIONS[5])
        with pytest.raises(MissingError):
            slow.sync("v2")


def test_status_shows_version_lag_pause_and_error(settings, capsys):
    misfit = model() | {"frozen": model()["scale"]}
    with (
        refit.publisher(*settings) as publisher,
        refit.subscriber(model(), *settings, "name=behind") as behind,
        refit.subscriber(misfit, *settings, "name=bad\x1b[2J") as bad,
    ):
        publisher.publish(VERSIONS[1])
        pause = behind.sync().pause_seconds
        for weights in VERSIONS[2:4]:
            publisher.publish(weights)
        with pytest.raises(refit.RefitError) as error:
            bad.sync()
        expected = [(None, None, None, str(error.value)), ("v1", 2, pause, None)]
        keys = ("version", "lag", "pause_seconds", "last_error")
        eventually(lambda: [tuple(map(each.get, keys)) for each in status(settings, capsys)["generators"]] == expected)
        assert main(["status", *settings]) == 0
    title, _, failing, lagging = capsys.readouterr().out.splitlines()
    assert title.endswith("the newest version is v3")
    assert failing.startswith(r"bad\x1b[2J") and "does not fit" in failing
    assert lagging.split()[:4] == ["behind", "ready", "v1", "2"]


def test_by_default_each_uri_is_its_own_run(server, tmp_path, capsys):
    one, other = ([f"uri={tmp_path / name}/", "announce=grpc", f"control.address={server.address}"] for name in "ab")
    with refit.subscriber(model(), *one, "name=g"):
        assert eventually(lambda: status(one, capsys)["generators"])[0]["name"] == "g"
        assert status(other, capsys)["generators"] == []


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        (["announce=grpc"], "control.address"),
        (["announce=modelexpress"], "control.address"),
        (["announce=modelexpress", "control.address=CLOSED"], "only from S3"),
        (["announce.interval_s=0"], "announce.interval_s"),
    ],
)
def test_settings_that_cannot_work_fail_at_start_up(tmp_path, closed_endpoint, overrides, complaint):
    overrides = [override.replace("CLOSED", closed_endpoint) for override in overrides]
    with pytest.raises(ConfigError, match=complaint):
        refit.publisher(f"uri={tmp_path}", *overrides)


def test_a_generator_left_over_from_a_deleted_history_is_not_taken_for_current(settings, tmp_path):
    with refit.subscriber(model(), *settings, "name=old") as subscriber:
        with refit.publisher(*settings) as publisher:
            for weights in VERSIONS[1:4]:
                publisher.publish(weights)
        subscriber.sync()
        shutil.rmtree(next(tmp_path.rglob("_refit")))
        with refit.publisher(*settings) as publisher:
            publisher.publish(VERSIONS[4])
            with pytest.raises(refit.DeadlineError, match=r"not old \(at v3"):
                publisher.wait(timeout_s=0.1)


def test_one_folder_is_one_run_however_it_is_spelt_and_another_folder_is_not(server, tmp_path, monkeypatch):
    shared, weights = ["announce=grpc", f"control.address={server.address}"], {"w": torch.ones(4)}
    monkeypatch.chdir(tmp_path)
    with refit.publisher("uri=run", *shared) as first, refit.subscriber(weights, "uri=./run/", *shared) as subscriber:
        subscriber.sync(first.publish(weights).version)
        assert len(first.wait(timeout_s=30)) == 1
        monkeypatch.chdir(tmp_path / "run")
        with refit.publisher("uri=run", *shared) as second, pytest.raises(DeadlineError, match="0 of 0"):
            second.wait(second.publish(weights).version, timeout_s=0)


def test_the_same_version_of_an_earlier_history_does_not_count(settings, tmp_path):
    with refit.subscriber({"w": torch.zeros(4)}, *settings) as subscriber:
        with refit.publisher(*settings) as publisher:
            subscriber.sync(publisher.publish({"w": torch.ones(4)}).version)
        shutil.rmtree(tmp_path / "history")
        with refit.publisher(*settings) as publisher, pytest.raises(DeadlineError, match="at v1 of another history"):
            publisher.wait(publisher.publish({"w": torch.ones(4) * 2}).version, timeout_s=0)


def test_status_shows_the_generators_while_the_store_is_down(settings, tmp_path, capsys):
    with refit.publisher(*settings) as publisher, refit.subscriber(model(), *settings) as subscriber:
        subscriber.sync(publisher.publish(VERSIONS[1]).version)
        with Faults(tmp_path / "history") as faults:
            faults.fail("list", times=None)
            shown = status([*settings, *faults.overrides], capsys)
    assert (shown["newest"], [own["version"] for own in shown["generators"]]) == ("v1", ["v1"])
