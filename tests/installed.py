"""The package as users get it: from a wheel and from a git URL, beside only the dependencies that it declares.

Building needs the package index, so `make wheel-check` runs this file and `make test` does not.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import Distribution, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.pipeline.cli.commands import held, save

ROOT = Path(__file__).resolve().parents[1]

HOST = """
import hydra
import torch
from hydra.core.hydra_config import HydraConfig

import conf
import pipeline
import refit


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config):
    trainer, generator = {"w": torch.randn(100, 100)}, {"w": torch.zeros(100, 100)}
    uri = f"uri={config.uri}"
    with refit.publisher(uri) as publisher, refit.subscriber(generator, uri) as subscriber:
        for _ in range(2):
            trainer["w"][0] += 1
            publisher.publish(trainer)
            subscriber.sync()
    assert torch.equal(trainer["w"], generator["w"])
    assert hydra.compose("config", ["encode=host"]).encode.owner == "host"
    print(subscriber.version, HydraConfig.get().job.name, conf.OWNER, pipeline.OWNER, refit.__file__)


main()
"""


def call(*command, cwd=None) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the tracked files as they are now."""
    folder = tmp_path_factory.mktemp("repository")
    for name in filter(None, call("git", "ls-files", "-z", cwd=ROOT).split("\0")):
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    call("git", "init", "-q", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module", params=["wheel", "git"])
def venv(request, repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    source = f"git+file://{repository}"
    if request.param == "wheel":  # by way of the source distribution
        call(sys.executable, "-m", "build", "--outdir", folder, repository)
        (source,) = folder.glob("*.whl")
    call(sys.executable, "-m", "venv", "--without-pip", venv := folder / "venv")
    call(sys.executable, "-m", "pip", "--python", venv / "bin" / "python", "install", "--no-deps", source)
    site = Path(sysconfig.get_path("purelib", vars={"base": venv}))
    link_requirements(next(site.glob("rl_refit-*.dist-info")), site)
    return venv


def link_requirements(info: Path, site: Path) -> None:
    """Lend the new environment what the package requires, and nothing else, from the one that runs the tests."""
    pending, done = [(Distribution.at(info), "")], set()
    while pending:
        needy, extra = pending.pop()
        for need in map(Requirement, needy.requires or ()):
            if (need.marker and not need.marker.evaluate({"extra": extra})) or str(need) in done:
                continue
            done.add(str(need))
            found = distribution(need.name)
            assert need.specifier.contains(found.version, prereleases=True), f"{need} is not met by {found.version}"
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not os.path.lexists(site / top):
                    (site / top).symlink_to(found.locate_file(top))
            pending += [(found, own) for own in ("", *need.extras)]


@pytest.fixture
def project(tmp_path):
    """A user's folder, with packages that have the names of ours."""
    for name in ("conf", "pipeline", "stages", "protos"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("OWNER = 'host'\n")
    (tmp_path / "conf" / "config.yaml").write_text("defaults:\n  - _self_\n  - encode: null\nuri: run\n")
    (tmp_path / "conf" / "encode").mkdir()
    (tmp_path / "conf" / "encode" / "host.yaml").write_text("owner: host\n")
    (tmp_path / "train.py").write_text(HOST)
    return tmp_path


def test_every_source_file_is_installed_under_refit_and_nothing_else_is(venv, repository):
    (record,) = venv.glob("lib/*/site-packages/rl_refit-*.dist-info/RECORD")
    installed = {line.partition(",")[0] for line in record.read_text().splitlines()}
    assert {name.partition("/")[0] for name in installed} == {"refit", record.parent.name, ".."}
    sources = call("git", "ls-files", "conf", "pipeline", "protos", "stages", cwd=repository).splitlines()
    assert {f"refit/{name}" for name in sources if not name.endswith(".md")} <= installed


def test_the_commands_run_in_a_folder_with_its_own_conf_and_pipeline(venv, project):
    before = set(os.listdir(project))
    call(venv / "bin" / "refit", "publish", "uri=run", f"checkpoint={save(project / 'saved', 1)}", cwd=project)
    call(venv / "bin" / "python", "-m", "refit.pipeline.cli", "pull", "uri=run", "out=model", cwd=project)
    assert held(project / "model") == 1
    assert set(os.listdir(project)) - before == {"saved", "run", "model"}


def test_it_runs_inside_a_host_that_uses_hydra(venv, project):
    *logged, last = call(venv / "bin" / "python", "train.py", cwd=project).splitlines()
    assert any("Installed v2" in line for line in logged)  # through the host's own logging
    *said, module = last.split()
    assert said == ["v2", "train", "host", "host"]
    assert Path(module).is_relative_to(venv)
