import subprocess
import sys

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

import refit
from refit.pipeline.config.compose import compose, hide_secrets

AWKWARD = [
    "/a b/lr=1e-6,x",
    "~/é [1] (2)",
    "1.10",
    "007",
    "true",
    "it's",
    'a"b',
    "C:\\runs\\",
    "a${b}c",
    "a\\${b}",
    "{x}#",
]


@pytest.mark.parametrize("value", AWKWARD)
def test_paths_and_versions_are_taken_as_typed(value):
    config = compose([f"uri={value}", f"seed={value}", f"+version={value}", f"store.endpoint_url={value}"])
    assert [config.uri, config.seed, config.version, config.store.endpoint_url] == [value] * 4


def test_values_that_the_user_quoted_or_interpolated_keep_hydras_meaning():
    config = compose(["uri='a,b'", "seed=${uri}", "run=null"])
    assert (config.uri, config.seed, config.run) == ("a,b", "a,b", None)


def test_a_token_is_not_shown():
    assert "s3cret" not in str(hide_secrets(compose(["control.token=s3cret"])))
    with pytest.raises(refit.ConfigError) as caught:
        compose(["+control.token=s3cret", "control.token.x=s3cret="])
    assert "s3cret" not in str(caught.value) and caught.value.__cause__ is None


def test_a_host_that_uses_hydra_keeps_its_own_state(tmp_path):
    (tmp_path / "own.yaml").write_text("rate: 3\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.2"):
        before = GlobalHydra.instance()
        assert type(refit.graph("graph=full")["diff"]).__name__ == "WholeDiff"
        assert GlobalHydra.instance() is before and hydra.compose("own").rate == 3
        assert str(hydra.version.getbase()) == "1.2"


def test_a_stage_override_wins_over_the_graph():
    graph = refit.graph("checksum=xxh3", "graph=xor_delta")
    assert [type(graph[slot]).__name__ for slot in ("diff", "checksum")] == ["XorDiff", "Xxh3Checksum"]


def test_every_public_name_loads_and_importing_loads_no_torch():
    assert all(getattr(refit, name) for name in refit.__all__)
    code = "import sys, refit, refit.pipeline.config.compose; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_a_misspelt_key_in_a_users_file_is_refused(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").write_text("# @package _global_\nretention:\n  kep: 5\n")
    with pytest.raises(refit.ConfigError, match=r"Did you mean retention\.keep"):
        refit.graph(f"hydra.searchpath=[{tmp_path}]", "experiment=mine")


@pytest.mark.parametrize("key", ["install.check_base", "install.check_result", "transfer.serve"])
def test_a_word_is_no_truth_value(key):
    with pytest.raises(refit.ConfigError, match=f"{key} is 'no'; it must be true or false"):
        refit.graph("graph=nixl", f"{key}=no")


@pytest.mark.parametrize("uri", ["None", "s3:/bucket/run"])
def test_a_mangled_uri_is_not_taken_for_a_folder(uri):
    with pytest.raises(refit.ConfigError, match="looks like a mistake"):
        refit.publisher(f"uri={uri}")
