"""The example package uses only public names, and works once it is installed."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import refit
from tests.example.installing import install, serving
from tests.pipeline.cli.commands import held, save

PACKAGE = Path(__file__).with_name("refit_example")
API = "".join((Path(__file__).parents[2] / "docs" / page).read_text() for page in ("api.md", "stages.md"))
DOTTED_NAMES = re.findall(r"`(refit\.(?:stages|pipeline)\.[\w.]+)`", API)
OURS = ("chunk", "base", "delta", "record", "draft", "entry", "request", "patch", "report")  # its names for our objects

PROGRAM = """
import sys, torch, refit
from refit.pipeline.cli.main import main
from refit_example import branches, chunks, install, sqlite, transport

url = sys.argv[1]
names = ["graph=example", f"url={url}", "database=log.db", "run=demo"]
by_name = refit.graph(*names)
assert all(type(stage).__module__.startswith("refit_example.") for stage in by_name.stages.values())
by_hand = refit.Graph(
    capture=chunks.StateDictCapture(),
    diff=chunks.NumpyDiff(),
    encode=chunks.DeflateEncode(),
    checksum=chunks.Crc32Checksum(),
    upload=transport.HttpUpload(url),
    index=sqlite.SqliteIndex("log.db"),
    announce=transport.HttpAnnounce(url),
    transfer=transport.HttpTransfer(url),
    install=install.BackupInstall(),
    published=branches.Published("log.db.journal"),
    installed=branches.Installed("log.db.journal"),
)
assert repr(by_hand) == repr(by_name)

for step, (overrides, graph) in enumerate([(names, None), (["run=demo"], by_hand)]):  # the second continues the first
    generator = {name: torch.zeros_like(tensor) for name, tensor in weights(0).items()}
    with (
        refit.publisher(*overrides, graph=graph) as publisher,
        refit.subscriber(generator, *overrides, graph=graph) as subscriber,
    ):
        for trainer in (weights(2 * step), weights(2 * step + 1)):
            report = publisher.publish(trainer)
            subscriber.sync()
            assert all(torch.equal(trainer[name], generator[name]) for name in trainer)
            assert (report.base is None) == (report.version == "v1")

for command in (["verify"], ["inspect"], ["check", "checkpoint=step3"], ["pull", "out=pulled"]):
    assert main([*command, *names]) == 0, command
"""


def test_it_uses_only_public_names():
    public = {*DOTTED_NAMES, *(f"refit.{name}" for name in refit.__all__)}
    for path in PACKAGE.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Import(names=names):
                    assert not any(alias.name.startswith(("refit.", "tests")) for alias in names), path.name
                case ast.ImportFrom(module=str(module), names=names) if module.startswith(("refit", "tests")):
                    assert {f"{module}.{alias.name}" for alias in names} <= public, path.name
                case ast.Attribute(value=ast.Name(id="refit"), attr=name):
                    assert f"refit.{name}" in public, path.name
                case ast.Attribute(value=ast.Name(id=owner), attr=name) if owner in OURS:
                    documented = re.search(rf"[`.]{name}[`(]|`{owner.title()}\([^`]*\b{name}\b", API)
                    assert documented or f"    {name}: " in path.read_text(), f"{path.name} uses {owner}.{name}"


def test_installed_it_replaces_all_nine_stages_from_yaml_from_python_and_in_commands(tmp_path):
    site = install(tmp_path)
    save(tmp_path / "step3", 3)
    path = os.pathsep.join([str(site), str(Path(refit.__file__).parents[1]), str(Path(__file__).parents[2])])
    program = f"from tests.pipeline.cli.commands import weights\n{PROGRAM}"
    with serving() as server:
        ran = subprocess.run(
            [sys.executable, "-c", program, server.url],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=280,
        )
        assert ran.returncode == 0, ran.stdout + ran.stderr
        assert len(server.objects) == 1 + 4
    assert "Verified 4 versions" in ran.stdout and held(tmp_path / "pulled") == 3
    journal = [line.partition(":")[0] for line in (tmp_path / "log.db.journal").read_text().splitlines()]
    assert journal == [f"{event} v{n}" for n in range(1, 5) for event in ("published", "installed")] + ["installed v4"]
