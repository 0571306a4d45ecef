import subprocess
import sys

import hydra
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

import refit
from refit.pipeline.config.compose import compose
from refit.pipeline.config.values import hide_secrets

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
    assert hide_secrets(compose(["control.token=s3cret"])).relay.token == "***"
    assert hide_secrets(compose(["control.token=null"])).relay.token is None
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


def test_a_key_inside_a_path_is_interpolated():
    config = compose(["uri=sweep/a=b/level${encode.level}/${trial}", "encode.level=3", "+trial=7"])
    assert config.uri == "sweep/a=b/level3/7"
    with pytest.raises(refit.ConfigError, match=r"encode\.levle"):
        refit.publisher("uri=sweep/level${encode.levle}")


def test_sizes_and_counts_are_read_alike_under_every_key():
    sizes = ["memory_bytes=4GiB", "upload.object_bytes=1e8", "transfer.range_bytes=1.5 MB", "store.part_bytes=8mib"]
    config = compose([*sizes, "retention.keep=1e1", "+small=64KiB", "chunk_bytes=${small}"])
    found = [config.memory_bytes, config.upload.object_bytes, config.transfer.range_bytes, config.store.part_bytes]
    assert repr([*found, config.retention.keep, config.chunk_bytes]) == repr(
        [4 << 30, 10**8, 1500000, 8 << 20, 10, 65536]
    )


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("retention=5", "retention.keep=VALUE"),
        ("snapshot=never", "snapshot.mode=VALUE"),
        ("+keep=5", "retention.keep"),
        ("+retention.kep=5", "Did you mean retention.keep"),
        ("+timeout=5", "Did you mean timeout_s"),
        ("memory_bytes=4G", "such as 4GiB"),
        ("memory_bytes='1,5GB'", "such as 4GiB"),
        ("memory_bytes='4 GiB each'", "such as 4GiB"),
        ("memory_bytes='inf'", "such as 4GiB"),
        ("seed=???", r"seed is .* yet to be given"),
        ("trace=true", "must be a path"),
    ],
)
def test_a_setting_that_would_do_nothing_or_the_wrong_thing_is_refused(override, words):
    with pytest.raises(refit.ConfigError, match=words):
        compose([override])


def test_a_key_of_a_stage_that_was_not_chosen_is_not_suggested():
    with pytest.raises(refit.ConfigError, match=r"no key encode\.level") as caught:
        compose(["encode=raw", "encode.level=3"])
    assert "mean encode.level" not in str(caught.value)


def test_false_and_none_turn_a_path_off():
    config = compose(["trace=false", "spill_dir=None", "control.address=None"])
    assert [config.trace, config.spill_dir, config.control.address] == [None] * 3


def test_an_installed_package_adds_stages_and_stores_by_name(tmp_path):
    files = {
        "acme-1.dist-info/METADATA": "Name: acme\nVersion: 1\n",
        "acme-1.dist-info/entry_points.txt": "[refit.configs]\nacme = acme\nbroken = acme_missing\n",
        "acme/__init__.py": "",
        "acme/encode/lz4.yaml": "_target_: refit.stages.encode.PlanesEncode\ncompression: lz4\n",
        "acme/encode/planes.yaml": "_target_: acme.TakesABuiltInName\n",
        "acme/store/schemes/acme.yaml": (
            "_target_: refit.stages.backends.stores.directory.DirectoryStore\nfsync: true\n"
        ),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    code = (
        "from refit.pipeline.config.compose import compose\n"
        "config = compose(['encode=lz4', 'store.schemes.acme.fsync=false'])\n"
        "print(config.encode.compression, config.store.schemes.acme.fsync, config.decoders.planes._target_)"
    )
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ran.stdout.split() == ["lz4", "False", "refit.stages.encode.PlanesEncode"], ran.stderr
    assert "broken cannot be loaded" in ran.stderr


@pytest.mark.parametrize("value", [*AWKWARD, "null", "${run}", "'quoted'", "read from a file\n"])
def test_text_in_a_mapping_is_taken_as_it_is(value):
    config = compose([{"uri": value, "store": {"region": value}, "capture.keep": [value]}])
    assert [config.uri, config.store.region, *config.capture.keep] == [value] * 3


def test_a_mapping_keeps_the_keys_that_a_user_chooses():
    branch = {"_target_": "my.Branch", "scales": {"lm_head.weight": 2, r"(a:b)\.*": 3}, "ranks": {0: "a"}, "none": {}}
    config = compose(["launcher=ray", {"branches": {"mine": branch}, "launcher": {"resources": {"GPU": 1}}}])
    assert config.branches.mine == branch and config.launcher.resources == {"GPU": 1}


def test_a_section_of_a_program_s_own_config_stands_for_its_overrides(tmp_path):
    branch = {"_target_": "my.Branch", "limits": {"low": 1e-6}}
    section = {"uri": "${out}/run", "graph": "xor_delta", "seed": None, "retention": {"keep": 3}, "store.fsync": False}
    program = OmegaConf.create({"out": str(tmp_path), "refit": section | {"branches": {"mine": branch}}})
    typed = [f"uri={tmp_path}/run", "graph=xor_delta", "retention.keep=4", "store.fsync=false"]
    expected = compose([*typed, "+branches.mine={_target_:my.Branch,limits:{low:1e-6}}"])
    assert compose([program.refit, "retention.keep=4"]) == expected
    with refit.publisher({"uri": tmp_path / "run"}) as publisher:
        assert publisher.publish({"w": torch.ones(3)}).version == "v1"


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        ({"retention": {"kep": 3}}, "Did you mean retention.keep"),
        ({"capture": {"dtype": torch.bfloat16}}, "capture.dtype is a dtype"),
        (OmegaConf.create({"uri": "???"}), "uri: Missing mandatory value"),
        ({"control": {"token": "???"}}, r"control.token is .* yet to be given"),
        (OmegaConf.create({"uri": "${absent}"}), "absent"),
    ],
)
def test_a_mistake_in_a_mapping_is_named(mapping, words):
    with pytest.raises(refit.ConfigError, match=words):
        compose([mapping])


@pytest.mark.parametrize("typed", ["'4000000'", "'4e6'", "4e6", "4MB", "4mb", "' 4 MB '", "0.004GB", "4_000_000"])
def test_a_size_may_be_a_number_in_quotes(typed):
    assert compose([f"cache_bytes={typed}"]).cache_bytes == 4_000_000
