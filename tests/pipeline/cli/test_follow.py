from refit.pipeline.cli.follow import forwarded
from refit.pipeline.cli.main import main
from refit.pipeline.config import compose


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
