"""A user's own YAML files and stages, through the command line."""

import os
import subprocess
import sys

import pytest
import yaml

import refit
from tests.pipeline.cli.commands import fails, held, ok, run, save

RECIPE = """\
# @package _global_
# Réglages: l\u2019essai « été »
defaults:
  - override /graph: xor_delta
uri: /data/été
retention:
  keep: 5
"""

STAGES = """
import zlib
from pathlib import Path

import numpy as np

import refit


class Deflate(refit.Encoder):
    name = "deflate"

    def __init__(self, level):
        self.level = level

    def __call__(self, delta: refit.Delta) -> refit.Record:
        if not len(delta.values):
            return refit.Record(b"")
        dense = delta.values
        if delta.positions is not None:
            dense = np.zeros(delta.size, delta.values.dtype)
            dense[delta.positions] = delta.values
        return refit.Record(bytes([delta.op]) + zlib.compress(dense.tobytes(), self.level))

    def decode(self, data, size, width, base):
        values = np.frombuffer(zlib.decompress(data[1:]), f"u{width}").copy()
        return refit.Delta(size, values, op=refit.Op(data[0]))


class Journal(refit.Stage):
    def __init__(self, path):
        self.path = Path(path)

    def __call__(self, entry) -> None:
        with self.path.open("a") as file:
            print(entry.version, entry.changed_bytes, file=file)


class Misfit(refit.Stage):
    def __call__(self, chunk: refit.Chunk) -> str:
        return "no delta"
"""


def write(folder, name, data):
    path = folder / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with the user's module, which is not on the path."""
    (tmp_path / "my_stages.py").write_text(STAGES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place not in ("", ".")])
    yield tmp_path
    sys.modules.pop("my_stages", None)


def test_a_users_stage_replaces_ours_and_another_runs_as_a_branch(project):
    write(project / "conf", "encode/deflate", "_target_: my_stages.Deflate\nlevel: 3\n")
    journal = "# @package _global_\nbranches:\n  journal: {_target_: my_stages.Journal, path: journal.txt}\n"
    write(project / "conf", "experiment/journal", journal)
    mine = ["uri=run", "--config-dir", "conf", "encode=deflate"]
    assert "Journal" in ok("graph", *mine, "experiment=journal")
    for step in (1, 2):
        ok("publish", *mine, "experiment=journal", f"checkpoint={save(project / 'saved', step)}")
    assert (project / "journal.txt").read_text().splitlines()[1] == f"v2 {100 * 2 + 4 + 8}"
    assert "'deflate'" in fails("pull", "uri=run", "out=model")
    ok("pull", *mine, "out=model")
    assert held(project / "model") == 2
    assert "Verified 2 versions" in ok("verify", *mine)


def test_stages_that_do_not_fit_are_refused_before_any_byte_moves(project):
    write(project / "conf", "diff/misfit", "_target_: my_stages.Misfit\n")
    checkpoint = f"checkpoint={save(project / 'saved', 1)}"
    assert "must return Delta" in fails("publish", "uri=run", checkpoint, "-cd", "conf", "diff=misfit")
    assert "fit each other" in fails("publish", "uri=run", checkpoint, "encode=xor_zstd")
    assert not (project / "run").exists()


def test_a_users_main_config_builds_on_ours(tmp_path):
    write(tmp_path, "mine", "defaults: [config, _self_]\nuri: /data/run\ncontrol:\n  token: hunter2\n")
    write(tmp_path, "alone", "uri: /data/run\n")
    shown = ok("pull", "-cd", tmp_path, "-cn", "mine", "--cfg", "job")
    assert (yaml.safe_load(shown)["uri"], yaml.safe_load(shown)["follow"]) == ("/data/run", False)
    assert "hunter2" not in shown + ok("pull", "-cd", tmp_path, "-cn", "mine", "--info", "config")
    assert ok("pull", "-cd", tmp_path, "-cn", "alone", "--cfg", "job", "-p", "uri") == "/data/run\n"
    assert "no config 'absent'" in fails("pull", "-cd", tmp_path, "-cn", "absent")


def test_a_version_that_a_file_gives_as_a_number_is_a_name(project):
    write(project, "mine", "uri: run\nversion: 7\n")
    assert "Published 7:" in ok("publish", "-cd", ".", "-cn", "mine", f"checkpoint={save(project / 'saved', 1)}")
    assert "7 is pinned" in ok("pin", "-cd", ".", "-cn", "mine")


def test_a_checkpoint_is_checked_though_the_users_file_names_a_server(project, closed_endpoint):
    write(project, "mine", f"uri: run\nengine: {{url: '{closed_endpoint}'}}\n")
    checkpoint = f"checkpoint={save(project / 'saved', 1)}"
    ok("publish", "uri=run", checkpoint)
    assert " 0 differing" in ok("check", "-cd", ".", "-cn", "mine", checkpoint)


def test_a_users_own_keys_and_those_of_other_commands_pass(tmp_path):
    write(tmp_path, "mine", "urls: {mine: /data}\nuri: ${urls.mine}/run\ncheckpoint: x\nnotes: y\n")
    ran = run("graph", "-cd", tmp_path, "-cn", "mine", "+ready_address=here")
    assert (ran.status, ran.err.count("\n")) == (0, 1)
    assert "warning: notes is set, but nothing reads it." in ran.err


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE.encode(),
        RECIPE.replace("\n", "\r\n").encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        RECIPE.replace("\n", "\r").encode(),
        RECIPE.replace("\n", " \t\n\n").replace(": ", ":   ").replace("\n  ", "\n    ").rstrip().encode(),
        ("---\n# My run\n" + RECIPE.replace("# @package ", "#@package\t")).encode(),
    ],
    ids=["clean", "notepad", "powershell", "old mac", "spacing", "title"],
)
def test_yaml_as_people_save_it_means_the_same(tmp_path, saved):
    write(tmp_path / "my conf=é,[1]", "experiment/mine", saved)
    config = yaml.safe_load(ok("graph", "-cd", tmp_path / "my conf=é,[1]", "experiment=mine", "--cfg", "job"))
    assert (config["uri"], config["retention"]["keep"]) == ("/data/été", 5)
    assert config["encode"]["_target_"].endswith("XorZstdEncode")


def test_accents_do_not_fail_a_command_in_an_ascii_locale(tmp_path):
    write(tmp_path, "experiment/mine", RECIPE)
    command = [sys.executable, "-m", "refit.pipeline.cli", "graph", "-cd", tmp_path, "experiment=mine", "--cfg", "job"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert rb"uri: /data/\xe9t\xe9" in subprocess.check_output(command, env=ascii_only, timeout=120)


def test_the_python_api_reads_a_users_yaml_in_the_same_way(tmp_path):
    write(tmp_path, "experiment/mine", RECIPE.encode("utf-8-sig"))
    graph = refit.graph(f"hydra.searchpath=['file://{tmp_path}']", "experiment=mine")
    assert type(graph["encode"]).__name__ == "XorZstdEncode"


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (RECIPE.encode("cp1252"), "is not UTF-8"),
        (RECIPE.replace("  keep", "\tkeep"), "line 7"),
        (RECIPE.replace("  keep", "\u00a0\u00a0keep"), "retention is a section"),
        (RECIPE + "uri: /other\n", "duplicate key uri"),
        (RECIPE + "control: {token: hunter2\n", "is not valid YAML"),
        ("workers: 1\n" + RECIPE, "above the first key"),
        ("- 1\n", "holds a list"),
        (RECIPE.replace("retention:", "retension:"), "Did you mean retention?"),
        (RECIPE + "store: {endpoint: x}\n", "Did you mean store.endpoint_url?"),
        ("uri: /data\n", "# @package _global_"),
    ],
)
def test_yaml_that_is_ambiguous_or_wrong_is_named(tmp_path, saved, words):
    write(tmp_path, "experiment/mine", saved)
    message = fails("graph", "-cd", tmp_path, "experiment=mine")
    assert words in message
    assert "hunter2" not in message
