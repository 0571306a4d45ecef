import json
from pathlib import Path

import pytest
import yaml

import refit
from refit.pipeline.cli.main import main
from refit.pipeline.cli.servers import ServerList, servers_in
from refit.pipeline.config.compose import compose
from refit.stages.engines.servers.fleet import forwarded
from refit.stages.engines.servers.updater import for_ranks
from tests.weights import model


def test_the_server_gets_absolute_paths_and_none_of_the_followers_own_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    typed = ["command=follow", "uri=run", "seed=base", "engine=sglang", "engine.api_key=k", "version=v1", "workers=3"]
    passed = ["workers=3", "relay.address=near:1", "install.partial=true", "transfer=store"]
    typed += [*passed[1:], "max_stale_s=0"]
    expected = [*passed, f"uri={tmp_path / 'run'}", f"seed={tmp_path / 'base'}"]
    assert for_ranks(forwarded(typed, compose(typed), str(tmp_path / "run"))) == expected


@pytest.mark.parametrize("typed", ["a:1,b:2", "a:1, b:2", "[a:1,b:2]", "[http://a:1, 'b:2/v1']", "'a:1 b:2'"])
def test_several_servers_are_taken_as_people_list_them(typed):
    servers = servers_in(compose(["command=follow", f"engine.url={typed}"]))
    assert [server.url for server in servers] == ["http://a:1", "http://b:2"]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_of_servers_is_read_anew_each_time(tmp_path, encoding, newline):
    path = tmp_path / "my-servers.txt"
    servers = ServerList(compose(["command=follow", f"engine.url=file://{path},c:3"]))
    with pytest.raises(refit.ConfigError, match="my-servers"):
        servers.urls()
    path.write_text("a:1\n\n# b:2\n http://c:3/v1  # again\n", encoding, newline=newline)
    assert servers.changes and servers.urls() == ["http://a:1", "http://c:3"]
    path.write_text("")
    assert servers.urls() == ["http://c:3"]


def test_a_dns_name_stands_for_each_of_its_addresses():
    assert ServerList(compose(["command=follow", "engine.url=dns://localhost:81"])).urls() == ["http://127.0.0.1:81"]
    with pytest.raises(refit.ConfigError, match="dns://NAME:PORT"):
        ServerList(compose(["command=follow", "engine.url=dns://localhost"])).urls()


def test_a_server_that_is_not_there_is_named_with_no_traceback(tmp_path, closed_endpoint, capsys):
    assert main(["follow", f"uri={tmp_path}", f"engine.url={closed_endpoint}", "engine.timeout_s=0.000001"]) == 1
    said = capsys.readouterr().err
    assert f"vLLM at {closed_endpoint} did not answer" in said and "Traceback" not in said


def test_an_unknown_engine_is_a_mistake_that_lists_the_known(tmp_path, capsys):
    assert main(["follow", f"uri={tmp_path}", "engine=tgi"]) == 2
    assert "sglang" in capsys.readouterr().err


def test_a_version_that_clean_up_removed_is_not_waited_for(tmp_path, closed_endpoint, capsys):
    with refit.publisher(f"uri={tmp_path}", "graph=full", "retention.keep=1", "workers=0") as publisher:
        for seed in range(3):
            publisher.publish(model(seed))
    assert main(["follow", f"uri={tmp_path}", f"engine.url={closed_endpoint}", "version=v1"]) == 2
    assert "the oldest kept is v3" in capsys.readouterr().err


def test_settings_that_would_not_reach_the_server_are_refused(tmp_path, closed_endpoint, capsys):
    (tmp_path / "mine.yaml").write_text(f"store:\n  endpoint_url: {closed_endpoint}\n")
    flags = ["--config-dir", str(tmp_path), "--config-name", "mine"]
    assert (
        main(["follow", *flags, f"uri={tmp_path / 'run'}", f"engine.url={closed_endpoint}", "engine.timeout_s=1"]) == 2
    )
    assert "concerns `store`" in capsys.readouterr().err


def test_the_kubernetes_example_gives_keys_that_a_follower_takes_and_probes_the_port_that_it_opens():
    page = (Path(__file__).parents[3] / "docs/guides/production.md").read_text()
    (server,) = yaml.safe_load(page.split("```yaml")[1].split("```")[0])["spec"]["template"]["spec"]["containers"]
    config = compose(["command=follow", {"uri": server["command"][2]}, json.loads(server["args"][1])])
    ports = {server[probe]["httpGet"]["port"] for probe in ("readinessProbe", "livenessProbe")}
    assert [f"0.0.0.0:{port}" for port in ports] == [config.ready_address]
