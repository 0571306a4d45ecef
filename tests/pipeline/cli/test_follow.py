import refit
from refit.pipeline.cli.follow import forwarded
from refit.pipeline.cli.main import main
from refit.pipeline.config.compose import compose
from tests.weights import model


def test_the_server_gets_absolute_paths_and_none_of_the_followers_own_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    typed = ["command=follow", "uri=run", "seed=base", "engine=sglang", "engine.api_key=k", "version=v1", "workers=3"]
    expected = ["workers=3", f"seed={tmp_path / 'base'}", f"uri={tmp_path / 'run'}"]
    assert forwarded(typed, compose(typed), str(tmp_path / "run")) == expected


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
