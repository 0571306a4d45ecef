import logging
import os
import pty
import subprocess
import sys

import pytest
import yaml

from refit.pipeline.cli.main import command_names, own_keys
from tests.pipeline.cli.commands import fails, ok, run


@pytest.fixture(autouse=True)
def nothing_is_left_in_the_working_directory(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    yield
    assert os.listdir(work) == []


def test_help_lists_every_command_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "refit.pipeline.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    for name in ("demo", "publish", "pull", "inspect", "verify", "gc", "graph", "serve", "status"):
        assert f"\n  {name} " in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "hydra", "numpy", "boto3"}


@pytest.mark.parametrize("command", command_names())
def test_each_commands_help_has_an_example_and_its_keys(command):
    text = ok(command, "--help")
    assert f"refit {command}" in text.split("\n\n", 2)[2].partition("keys that commands share")[0]
    for key in (yaml.safe_load(own_keys(command)) or {}).keys() - {"defaults"}:
        assert f"\n  {key}:" in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Give a command"),
        (["publsh"], "Did you mean publish?"),
        (["publish", "--uri", "x"], "uri=VALUE"),
        (["inspect", "/some/folder"], "key=value"),
        (["inspect", "--cfg", "everything"], "invalid choice"),
        (["inspect", "urii=x"], "Did you mean uri?"),
        (["inspect"], "Give uri="),
        (["inspect", "uri=nosuch://bucket/run"], "scheme"),
        (["graph", "graph=sparse"], "sparse_delta"),
        (["graph", "workers=(1"], "cannot read the value of workers"),
        (["graph", "workers=1,2"], "--multirun"),
        (["graph", "uri=${nowhere}"], "nowhere"),
        (["graph", "uri=s3://"], "s3://BUCKET/PREFIX"),
        (["graph", "encode._target_=no_such_module.Stage"], "no_such_module"),
        (["graph", "--config-dir", "absent"], "absent does not exist"),
        (["pull", "uri=x", "out=y", "follow=no"], "true or false"),
        (["pull", "uri=x", "out=y", "follow=true", "version=v1"], "not both"),
        (["pull", "uri=x", "out=./x/"], "same folder"),
        (["pull", "uri=x"], "out=DIR"),
        (["publish", "uri=x"], "checkpoint=DIR"),
        (["publish", "uri=x", "checkpoint=absent"], "does not exist"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(arguments, words):
    assert words in fails(*arguments)


def test_cfg_prints_paths_and_versions_as_typed_and_runs_nothing():
    config = yaml.safe_load(ok("pull", "uri=~/a b=é,[1]", "--cfg", "job", "version=1.10", "out=x"))
    assert (config["uri"], config["version"], config["follow"]) == ("~/a b=é,[1]", "1.10", False)
    assert "hydra" not in config


def test_cfg_resolves_one_package():
    shown = ok("graph", "timeout_s=7", "--cfg", "job", "--resolve", "--package", "store.schemes.s3")
    assert yaml.safe_load(shown)["timeout_s"] == 7


@pytest.mark.parametrize(
    "more",
    [
        ["--cfg", "all"],
        ["--cfg", "job", "--resolve", "name=${control.token}"],
        ["--info", "config"],
        ["--multirun", "workers=1,2", "--cfg", "hydra"],
        ["uri=${control.token}://x", "control.token=hunter2"],
        ["control.tokn=hunter2"],
        ["--token=hunter2"],
    ],
)
def test_a_secret_is_never_printed(more):
    ran = run("graph", "control.token=hunter2=(x,y", *more)
    assert ran.out + ran.err
    assert "hunter2" not in ran.out + ran.err


def test_multirun_runs_each_combination():
    ran = run("graph", "--multirun", "graph=full,xor_delta", "workers=range(2)")
    assert ran.status == 0
    assert (ran.out.count("RawEncode"), ran.out.count("XorZstdEncode")) == (2, 2)
    assert "#3 : command=graph graph=xor_delta workers=1" in ran.err


def test_multirun_sweeps_over_paths_and_a_recipes_parameters(tmp_path):
    (tmp_path / "experiment").mkdir()
    recipe = "# @package _global_\nhydra:\n  sweeper:\n    params:\n      timeout_s: 1,2\n      workers: 3,4\n"
    (tmp_path / "experiment" / "mine.yaml").write_text(recipe)
    arguments = ["experiment=mine", "workers=5", "uri=a=1,b", "name=${uri}-${timeout_s}-${workers}"]
    shown = ok("graph", "-m", "-cd", tmp_path, *arguments, "--cfg", "job", "-p", "name")
    assert sorted(shown.split()) == ["a=1-1-5", "a=1-2-5", "b-1-5", "b-2-5"]


def test_each_swept_experiment_brings_its_own_sweep():
    shown = ok("bench", "-m", "experiment=threads,graphs", "--cfg", "job", "-p", "workers")
    assert shown.split() == ["1", "2", "4", "8", "None"]


def test_each_job_of_a_sweep_gets_a_folder_of_its_own():
    shown = ok(
        "graph", "-m", "encode.level=1,3", "uri=sweep/${encode.level}-${hydra:job.num}", "-c", "job", "-p", "uri"
    )
    assert shown.split() == ["sweep/1-0", "sweep/3-1"]


def test_a_range_sweeps_a_text_key_too():
    assert ok("publish", "-m", "version=range(1,4)", "--cfg", "job", "-p", "version").split() == ["1", "2", "3"]


def test_info_leaves_the_root_logger_as_it_was():
    root = logging.getLogger()
    before = root.level, root.handlers[:]
    assert "sparse_delta" in ok("graph", "--info", "defaults")
    assert (root.level, root.handlers) == before


def test_graph_names_each_stage_and_draws_them(tmp_path):
    lines = ok("graph", f"uri={tmp_path / 'run'}", f"out={tmp_path / 'graph.svg'}").splitlines()
    slots = ["announce", "capture", "checksum", "diff", "encode", "index", "install", "transfer", "upload"]
    assert sorted(line.split()[0] for line in lines) == slots
    assert all(slot in (tmp_path / "graph.svg").read_text() for slot in slots)
    assert not (tmp_path / "run").exists()


def test_a_terminal_gets_a_progress_bar_and_a_pipe_does_not():
    program = (
        "from refit.pipeline.cli.terminal import progress_bars\n"
        "with progress_bars() as progress: progress('[red]fetch', 500, 1000)"
    )
    command, environment = [sys.executable, "-c", program], os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    assert subprocess.run(command, capture_output=True, timeout=120, check=True, env=environment).stderr == b""
    screen, terminal = pty.openpty()
    try:
        subprocess.run(command, stderr=terminal, timeout=120, check=True, env=environment)
        drawn = os.read(screen, 1 << 16).decode()
    finally:
        os.close(screen)
        os.close(terminal)
    assert "[red]fetch" in drawn
    assert "0.5/1.0 kB" in drawn
